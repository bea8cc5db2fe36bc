"""The definition of each kind of judge. Its fields, in order, are hashed into the version."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field

from app.http.schemas import RequestBody

MAX_INSTRUCTIONS_LENGTH = 100_000
MAX_CHAIN_MEMBERS = 10
MAX_CHAIN_DEPTH = 3

FeedbackTypeName = Annotated[str, Field(description="The feedback type of its verdicts")]
InputName = Annotated[
    str | None, Field(description="The input that it reads. By default, a dataset's, unchanged")
]
ModelName = Annotated[str, Field(description="A model in the operator's configuration")]
Instructions = Annotated[
    str | None,
    Field(
        max_length=MAX_INSTRUCTIONS_LENGTH, description="By default, made from the feedback type"
    ),
]
MinConfidence = Annotated[
    float | None, Field(ge=0, le=1, description="Hand off when any field's confidence is lower")
]


def _build_example_config(**fields: Any) -> ConfigDict:
    """Return a Pydantic config that gives `fields` as the model's JSON Schema example."""
    return ConfigDict(json_schema_extra={"examples": [fields]})


class LlmJudgeRequest(RequestBody):
    """A language model, through evalr's `DspyJudge`."""

    model_config = _build_example_config(
        kind="llm", feedback_type="task_completion", input="transcript", model="small"
    )

    kind: Literal["llm"]
    feedback_type: FeedbackTypeName
    input: InputName = None
    model: ModelName
    instructions: Instructions = None
    reasoning: bool = Field(default=False, description="Whether it reasons before its verdict")
    temperature: float | None = Field(
        default=None,
        ge=0,
        le=2,
        description="By default the provider's; some models accept no other",
    )


class DecisionJudgeRequest(RequestBody):
    """A decision model, which gives a confidence with each field, through `DecisionEvaluator`."""

    model_config = _build_example_config(
        kind="decision", feedback_type="helpfulness", input="turn", model="jev", min_confidence=0.7
    )

    kind: Literal["decision"]
    feedback_type: FeedbackTypeName
    input: InputName = None
    model: ModelName
    instructions: Instructions = None
    min_confidence: MinConfidence = None
    boolean_threshold: float = Field(
        default=0.5, gt=0, lt=1, description="The probability from which a yes-or-no field is yes"
    )


class FallbackJudgeRequest(RequestBody):
    """A chain, in which each judge evaluates the inputs that the previous one handed off."""

    model_config = _build_example_config(kind="fallback", judges=["quick", "careful"])

    kind: Literal["fallback"]
    feedback_type: str | None = Field(default=None, description="By default, its members'")
    input: str | None = Field(default=None, description="By default, its members'")
    judges: list[str] = Field(
        min_length=1,
        max_length=MAX_CHAIN_MEMBERS,
        description="In order, as `name` or `name@version`. The chain pins their versions",
    )
    min_confidence: MinConfidence = None


class ExpressionJudgeRequest(RequestBody):
    """CEL expressions over the input's fields."""

    model_config = _build_example_config(
        kind="expression",
        feedback_type="helpfulness",
        input="turn",
        fields={"rating": "size(reply) > 20 ? 5 : 2"},
    )

    kind: Literal["expression"]
    feedback_type: FeedbackTypeName
    input: InputName = None
    fields: dict[str, str] = Field(min_length=1, description="The CEL of each verdict field")
    hand_off_when: str | None = Field(
        default=None, description="CEL that is true for the inputs to hand off"
    )


class RemoteJudgeRequest(RequestBody):
    """An evalr evaluator in the application, behind its `evaluation_router`."""

    model_config = _build_example_config(
        kind="remote", feedback_type="helpfulness", input="turn", endpoint="chat-app", name="brief"
    )

    kind: Literal["remote"]
    feedback_type: FeedbackTypeName
    input: InputName = None
    endpoint: str = Field(description="An endpoint in the operator's configuration")
    name: str = Field(description="The evaluator's name in the application")


_MODELS_BY_KIND: dict[str, type[RequestBody]] = {
    "llm": LlmJudgeRequest,
    "decision": DecisionJudgeRequest,
    "fallback": FallbackJudgeRequest,
    "expression": ExpressionJudgeRequest,
    "remote": RemoteJudgeRequest,
}


def _parse_by_kind(body: Any) -> RequestBody:
    """Validate `body` as the model of its `kind`, so that errors name `model`, not `llm.model`."""
    kind = str(body.get("kind")) if isinstance(body, dict) else ""
    if kind not in _MODELS_BY_KIND:
        raise ValueError(f"needs a `kind`, one of {', '.join(_MODELS_BY_KIND)}")
    return _MODELS_BY_KIND[kind].model_validate(body)


Definition = Annotated[
    LlmJudgeRequest
    | DecisionJudgeRequest
    | FallbackJudgeRequest
    | ExpressionJudgeRequest
    | RemoteJudgeRequest,
    Discriminator("kind"),
    BeforeValidator(_parse_by_kind),
]
