"""The requests and responses of the `/judges` routes. `definitions.py` has the body of a `PUT`."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from artifactr.core import FeedbackTarget
from pydantic import BaseModel, ConfigDict, Field, model_validator

from app.db.pagination import Page
from app.http.schemas import RequestBody

JudgeRef = Annotated[str, Field(description="`name@version`, or a name for its selected version")]
JudgeKind = Literal["llm", "decision", "fallback", "expression", "remote"]
EvaluationStatus = Literal["judged", "handed_off", "failed", "over_budget"]


class JudgePins(BaseModel):
    """What the names in a definition referred to when the version was saved."""

    model: str | None = Field(default=None, description="Such as `openai:gpt-5-mini`")
    server: str | None = Field(
        default=None, description="A hash of the model's `base_url`, if it is not the default"
    )
    max_input_tokens: int | None = Field(default=None, description="A longer input is truncated")
    remote_version: str | None = Field(default=None, description="As the application reported it")
    training: str | None = Field(default=None, description="The training that made it")


class JudgeDetails(BaseModel):
    """One version of a judge, which never changes. Fields of other kinds are `null`."""

    name: str
    version: str
    selected: bool = Field(description="Whether the name alone means this version")
    kind: JudgeKind
    feedback_type: str
    input: str | None
    model: str | None = None
    instructions: str | None = None
    reasoning: bool | None = None
    temperature: float | None = None
    min_confidence: float | None = None
    boolean_threshold: float | None = None
    judges: list[str] | None = Field(default=None, description="Each as `name@version`")
    fields: dict[str, str] | None = None
    hand_off_when: str | None = None
    endpoint: str | None = None
    remote_name: str | None = Field(default=None, description="Its name in the application")
    pins: JudgePins
    created_at: datetime


class JudgePage(Page[JudgeDetails]):
    """One page of judges' versions."""


class SelectionRequest(RequestBody):
    """The version to select."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"version": "3f9c1a7b52de"}]})

    version: str


class EvaluationError(BaseModel):
    """Why an evaluation has no verdict."""

    code: str = Field(description="Stable, such as `unreadable`, `cut_off` or `wrong_key`")
    detail: str = Field(description="The cause, and what to do")
    raw: str | None = Field(default=None, description="The model's or endpoint's response")


class Evaluation(BaseModel):
    """The result of evaluating one input with a judge."""

    status: EvaluationStatus
    value: dict[str, Any] | None = Field(default=None, description="The verdict, if `judged`")
    confidence: dict[str, float] = Field(default={}, description="By field, where known")
    answered_by: str | None = Field(default=None, description="A chain's member: `name@version`")
    error: EvaluationError | None = Field(default=None, description="Set unless `judged`")
    truncated: bool = Field(default=False, description="Whether the input was truncated")
    latency: float = Field(default=0, description="In seconds, without waits and failed attempts")
    cost: float | None = Field(
        default=0, description="In USD, hand-offs included; `null` if unknown"
    )
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    trace_id: str | None = None


class TrialRequest(RequestBody):
    """Either an input, or a target in a workspace to build the judge's input from."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"workspace_id": "trips", "target": {"kind": "thread", "thread_id": "t1"}}]
        }
    )

    input: dict[str, Any] | None = None
    workspace_id: str | None = None
    target: FeedbackTarget | None = None

    @model_validator(mode="after")
    def _require_input_or_target(self) -> Self:
        is_set = [value is not None for value in (self.input, self.workspace_id, self.target)]
        if is_set not in ([True, False, False], [False, True, True]):
            raise ValueError("give either `input`, or `workspace_id` and `target`")
        return self


class Trial(Evaluation):
    """An evaluation that was not recorded."""

    judge: str
    version: str
    input: dict[str, Any] = Field(description="The input that the judge read")
