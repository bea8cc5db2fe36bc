"""The requests and responses of the `/verdicts` routes."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from artifactr.core import FeedbackTarget
from pydantic import BaseModel, Field

from app.db.pagination import MAX_PAGE_SIZE, Page
from app.http.dependencies import MAX_WAIT_SECONDS
from app.http.schemas import RequestBody

WriteBackState = Literal["off", "no_connector", "awaiting", "written", "rejected"]


class RecordedVerdict(BaseModel):
    """One judge version's verdict on one target."""

    id: UUID
    position: int = Field(description="Increases, even after a restore. Valid as a `cursor`")
    workspace_id: str
    evaluator: str = Field(description="The judge's name")
    version: str
    feedback_type: str
    target: FeedbackTarget
    seq: int = Field(description="The log position at which the target was read")
    thread_id: str | None
    run_id: str | None
    value: dict[str, Any]
    confidence: dict[str, float] = Field(description="By field, where the judge gives one")
    cost: float | None = Field(description="In USD, where it is known")
    latency: float | None = Field(description="In seconds")
    input_tokens: int | None
    output_tokens: int | None
    truncated: bool = Field(description="The input was truncated to fit the model")
    answered_by: str | None = Field(description="The member of a `fallback` that answered")
    trace_id: str | None
    span_id: str | None
    write_back: WriteBackState = Field(
        description="`off`: not requested. `no_connector`: requested, and written once the "
        "workspace has a connector. `awaiting`: not in the log yet. `written`: in the log as "
        "feedback. `rejected`: the application rejected it"
    )
    envelope_seq: int | None = Field(description="The `seq` of its feedback, once `written`")
    rejection: str | None = Field(description="Why it was `rejected`")
    created_at: datetime


class VerdictPage(Page[RecordedVerdict]):
    """One page of the verdict feed."""


class VerdictQuery(BaseModel):
    """The query parameters of the verdict feed."""

    cursor: str | None = Field(
        None,
        pattern=r"^[0-9]{0,18}$",
        description="A page's `next_cursor`, or the `position` of the last verdict that you read",
    )
    limit: int = Field(100, ge=1, le=MAX_PAGE_SIZE, description="The size of a page")
    wait: float = Field(
        0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for a first verdict"
    )
    evaluator: str | None = None
    version: str | None = None
    feedback_type: str | None = None
    thread_id: str | None = None
    run_id: str | None = None
    write_back: WriteBackState | None = None


class VerdictRejection(RequestBody):
    """Why the application rejected a verdict as feedback."""

    reason: str = Field(
        min_length=1, max_length=2000, examples=["not_found: no feedback type 'helpfulness'"]
    )
