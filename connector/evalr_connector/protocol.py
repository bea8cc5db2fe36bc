"""The request and response models of an application's evaluation endpoint.

Paths are relative to the endpoint's URL, and every request is signed with Standard Webhooks:

| Route                     | Request      | Response          |
|---------------------------|--------------|-------------------|
| `GET /`                   |              | `EndpointListing` |
| `POST /judges/{name}`     | `JudgeCall`  | `JudgeReply`      |
| `POST /candidates/{name}` | `ReplayCall` | `ReplayReply`     |

Every response other than a 200 is an `EndpointProblem`. Both sides ignore unknown fields, so that
the service and the application can be upgraded independently.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

ReplayStatus = Literal["completed", "paused", "failed", "timed_out"]
ProblemCode = Literal[
    "invalid_signature",
    "not_found",
    "too_large",
    "invalid_request",
    "version_changed",
    "invalid_input",
    "judge_failed",
]


class ServedJudge(BaseModel):
    """A judge that the application serves."""

    name: str
    version: str = Field(description="Changes whenever the judge's behaviour may have changed.")
    feedback_type: str | None = Field(
        default=None, description="The artifactr feedback type of its verdicts, if any."
    )
    input_schema: dict[str, Any] = Field(description="The JSON Schema of its input.")
    verdict_schema: dict[str, Any] = Field(description="The JSON Schema of a verdict's value.")


class ServedCandidate(BaseModel):
    """An agent that the application can replay turns against."""

    name: str
    version: str | None = Field(default=None, description="The application's version label.")


class EndpointListing(BaseModel):
    """The judges and candidates that an evaluation endpoint serves."""

    judges: list[ServedJudge]
    candidates: list[ServedCandidate]


class JudgeCall(BaseModel):
    """A request to evaluate one input."""

    input: dict[str, Any] = Field(examples=[{"request": "Plan a trip", "reply": "Here it is."}])
    version: str = Field(
        description="The judge version that the caller expects. A mismatch is `version_changed`.",
        examples=["1"],
    )


class RemoteVerdict(BaseModel):
    """A judge's verdict on one input."""

    value: dict[str, Any]
    confidence: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(
        default={}, description="The probability that each field is correct, if known."
    )
    version: str = Field(description="The version of the judge that was called.")
    cost: float | None = Field(default=None, ge=0, allow_inf_nan=False, description="In USD.")
    answered_by: str | None = Field(
        default=None,
        description="For a fallback chain, `name@version` of the member that produced the verdict.",
    )


class JudgeReply(BaseModel):
    """A judge's response: either a verdict, or its reason for handing the input off."""

    verdict: RemoteVerdict | None = None
    hand_off: str | None = None

    @model_validator(mode="after")
    def _require_exactly_one_field(self) -> Self:
        if (self.verdict is None) == (self.hand_off is None):
            raise ValueError("exactly one of `verdict` and `hand_off` must be set")
        return self


class SeedMessage(BaseModel):
    """A message that precedes the replayed turn in its thread."""

    role: Literal["person", "agent", "system"]
    text: str


class SeedArtifact(BaseModel):
    """An artifact as it was before the turn."""

    id: str
    kind: str
    data: dict[str, Any]


class ReplaySeed(BaseModel):
    """A thread as it was before a turn, and the message that starts the turn."""

    prompt: str = Field(examples=["Add a day in Porto."])
    messages: list[SeedMessage] = Field(default=[], description="Oldest first.")
    artifacts: list[SeedArtifact] = Field(default=[], description="The thread follows them all.")
    title: str = ""
    mode: Literal["edit", "suggest"] = "edit"


class ReplayCall(BaseModel):
    """A request to replay one turn."""

    example_id: str
    seed: ReplaySeed
    timeout: float = Field(
        default=120, gt=0, allow_inf_nan=False, description="Seconds until the run is cancelled."
    )


class ReplayUsage(BaseModel):
    """The model usage of a replayed run, reported for every status."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = Field(
        default=None, ge=0, allow_inf_nan=False, description="In USD, if known."
    )


class ReplayReply(BaseModel):
    """The status, usage and log of a replayed turn."""

    status: ReplayStatus
    run_id: str | None = Field(default=None, description="Null if the run never started.")
    error: str | None = Field(default=None, description="Why the run failed or timed out.")
    usage: ReplayUsage = ReplayUsage()
    latency: float = Field(ge=0, allow_inf_nan=False, description="In seconds.")
    envelopes: list[dict[str, Any]] = Field(
        default=[],
        description="The isolated workspace's whole log, including the seed, in the ingest format.",
    )


class EndpointProblem(BaseModel):
    """The problem details (RFC 9457) of a request that an endpoint rejected or failed."""

    title: str
    status: int
    code: ProblemCode
    detail: str
