"""The requests and responses of the reviews' routes."""

from datetime import datetime, timedelta
from typing import Annotated, Any, Literal
from uuid import UUID

from artifactr.core import FeedbackTarget
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import to_json

from app.base.errors import InvalidRequest, convert_validation_errors
from app.base.identifiers import ForeignId
from app.base.times import Duration, Timestamp
from app.catalog.feedback_types import FeedbackType
from app.catalog.schemas import JsonSchema
from app.db.pagination import Page
from app.http.schemas import RequestBody
from app.inputs import built_in
from app.labels.reviews import SubjectKind
from app.measures.schemas import MeasuresQuery, UnjudgedCause

MAX_SAMPLE_SIZE = 10_000

ItemStatus = Literal["open", "labelled", "skipped"]
JudgeRef = Annotated[
    str,
    Field(
        min_length=1,
        max_length=200,
        description="`name`, for the version that is selected now, or `name@version`",
    ),
]


class ReviewRequest(RequestBody):
    """The sample to draw for a new review."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"judge": "completion", "size": 100, "since": "2026-11-01"}]
        }
    )

    judge: JudgeRef
    size: int = Field(
        ge=1, le=MAX_SAMPLE_SIZE, description="How many to draw; all, if there are fewer"
    )
    on: SubjectKind | None = Field(None, description="Needed only if the version has judged both")
    since: Timestamp | None = Field(
        None,
        description="Selects threads by their start, as /measures does, and turns by their end",
    )
    until: Timestamp | None = Field(None, description="The exclusive end of that period")
    workspaces: list[ForeignId] | None = Field(
        None, min_length=1, max_length=10_000, description="By default, every workspace"
    )
    hold_for: Duration = Field(
        default=timedelta(minutes=15),
        description="How long a reviewer holds an item before it returns to the queue",
    )
    simulated: bool = Field(False, description="Marks its labels as a program's, not people's")

    @field_validator("hold_for")
    @classmethod
    def _validate_hold_duration(cls, hold_for: timedelta) -> timedelta:
        if hold_for < timedelta(seconds=1):
            raise ValueError("must be a second or longer")
        return hold_for


class ReviewCounts(BaseModel):
    """A review's items by state. All fields but `skips` add up to the review's `size`."""

    waiting: int
    held: int = Field(description="Unanswered, and currently held by a reviewer")
    labelled: int
    skipped: int = Field(description="Skipped, and not labelled since")
    skips: int = Field(description="The total number of skips")


class ReviewedType(BaseModel):
    """The judge version's copy of its feedback type."""

    name: str
    json_schema: JsonSchema


class Review(BaseModel):
    """A random sample of what one judge version has judged, for people to label."""

    id: str
    judge: str
    version: str
    feedback_type: ReviewedType
    on: SubjectKind
    since: datetime | None
    until: datetime | None
    workspaces: list[str] | None
    size: int = Field(description="The number of items drawn, minus those erased since")
    population: int = Field(description="How many of the period's threads or turns had been judged")
    left_out: dict[UnjudgedCause, int] = Field(description="How many had not been judged, by cause")
    counts: ReviewCounts
    hold_for: Duration
    simulated: bool
    created_at: datetime


class ReviewPage(Page[Review]):
    """A page of reviews."""


class NextItemRequest(RequestBody):
    """Which item to take."""

    skipped: bool = Field(False, description="Take a skipped item instead of an open one")


class HoldRequest(RequestBody):
    """The token that proves that the caller holds an item."""

    hold: str = Field(max_length=100, description="The item's `hold`", examples=["hold_0651f3"])


class LabelRequest(HoldRequest):
    """A label for a held item."""

    value: dict[str, Any] = Field(
        description="A value of the feedback type", examples=[{"completed": True, "quality": 4}]
    )

    def validate_value(self, feedback_type: FeedbackType) -> dict[str, Any]:
        """Return `value` with the defaults of `feedback_type`, or raise `InvalidRequest`."""
        try:
            label = feedback_type.model.model_validate_json(
                to_json(self.value), strict=True, extra="forbid"
            )
        except ValidationError as error:
            field_errors = convert_validation_errors(error.errors(), "value")
            raise InvalidRequest.for_fields(field_errors) from None
        return label.model_dump(mode="json")


class SkipRequest(HoldRequest):
    """A request to skip a held item."""

    reason: str | None = Field(None, max_length=2000)


class ShownMessage(BaseModel):
    """A message, as a reviewer sees it."""

    role: Literal["person", "agent", "system"]
    text: str
    in_question: bool = Field(description="False if it precedes the turn under review")


class ShownArtifact(BaseModel):
    """An artifact, as a reviewer sees it."""

    id: str
    kind: str
    text: str | None = Field(description="`null` if the log does not determine it")
    text_before: str | None = Field(description="For a turn, the text at its start, if any")
    archived: bool


class ShownToolUse(built_in.ToolUse):
    """A tool call, as a reviewer sees it."""


class ShownQuestion(built_in.Question):
    """An agent's question, as a reviewer sees it."""


class ShownProposal(built_in.Proposal):
    """A proposal, as a reviewer sees it."""


class Exhibit(BaseModel):
    """A thread or a turn in its state when it was judged, without anyone's feedback."""

    title: str
    messages: list[ShownMessage]
    artifacts: list[ShownArtifact]
    tool_calls: list[ShownToolUse] = Field(
        description="This field and the following ones are for turns"
    )
    questions: list[ShownQuestion]
    proposals: list[ShownProposal]
    status: str | None


class HeldItem(BaseModel):
    """An item that the caller holds."""

    position: int
    hold: str = Field(description="The token to send with the answer")
    held_until: datetime
    value: dict[str, Any] | None = Field(description="Your own label, if you have given one")
    exhibit: Exhibit


class Handout(BaseModel):
    """The caller's item, and the review's progress."""

    item: HeldItem | None = Field(description="`null` when no item is available")
    counts: ReviewCounts


class ReviewItem(BaseModel):
    """A sampled thread or turn, with its label and its verdict."""

    position: int
    workspace_id: str
    thread_id: str
    target: FeedbackTarget
    seq: int = Field(description="The log position that the judge and the reviewer saw")
    status: ItemStatus
    value: dict[str, Any] | None = Field(description="The label")
    verdict_id: UUID
    verdict: dict[str, Any] | None = Field(
        description="The judge's verdict; `null` until there is a label"
    )
    skips: int
    skip_reason: str | None
    reviewer: str | None = Field(description="The id of the key that answered")
    answered_at: datetime | None
    simulated: bool


class ReviewItemPage(Page[ReviewItem]):
    """A page of a review's items."""


class CorrectedScoresQuery(MeasuresQuery):
    """The query parameters of a judge's corrected means."""

    judge: JudgeRef
