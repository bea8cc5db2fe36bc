"""The filters and responses of the `/scores` routes."""

from datetime import datetime
from typing import Literal, Self
from uuid import UUID

from artifactr.core import FeedbackTarget
from pydantic import BaseModel, Field, model_validator

from app.base.times import Timestamp
from app.db.pagination import MAX_PAGE_SIZE, Page
from app.http.dependencies import MAX_WAIT_SECONDS
from app.http.schemas import RequestBody

DEFAULT_WAIT_SECONDS = 5

DataType = Literal["NUMERIC", "BOOLEAN", "CATEGORICAL", "TEXT"]
Source = Literal["people", "judge", "other"]
DeliveryState = Literal["delivered", "pending", "refused", "awaiting_write_back", "unattached"]


class ScoreFilter(RequestBody):
    """The query parameters that the list and the aggregates share."""

    workspace: list[str] = Field([], description="May be repeated. Default: all workspaces")
    name: list[str] = Field([], description="Such as `helpfulness.rating`. May be repeated")
    source: Source | None = Field(None, description="`other` is agents and the application")
    evaluator: str | None = Field(None, description="A judge's name")
    version: str | None = Field(None, description="A judge's version")
    thread_id: str | None = None
    run_id: str | None = None
    since: Timestamp | None = Field(None, description="Given at or after this time")
    until: Timestamp | None = Field(None, description="Given before this time")
    wait: float = Field(
        DEFAULT_WAIT_SECONDS,
        ge=0,
        le=MAX_WAIT_SECONDS,
        description="Seconds to wait for `settled`, at most",
    )

    @model_validator(mode="after")
    def _validate_time_range(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("`since` must not be after `until`")
        return self


class ScoreQuery(ScoreFilter):
    """The query parameters of the list."""

    superseded: bool | None = Field(
        None, description="`false` selects the scores that are aggregated"
    )
    langfuse: DeliveryState | None = None
    limit: int = Field(100, ge=1, le=MAX_PAGE_SIZE, description="The size of a page")
    cursor: str | None = Field(None, description="A page's `next_cursor`")


class ScoreSeries(BaseModel):
    """The fields that identify a group of scores that are aggregated together."""

    name: str = Field(description="`{type}.{field}`")
    data_type: DataType
    source: Source
    evaluator: str | None = Field(description="For a judge, its name")
    version: str | None


class StoredScore(ScoreSeries):
    """One field of a piece of feedback, or of a verdict."""

    id: UUID = Field(
        description="Also its id in Langfuse. It changes when its verdict is written back"
    )
    value: bool | float | str
    confidence: float | None
    inferred: bool = Field(
        description="Its feedback type has no matching field, so `data_type` comes from its JSON"
    )
    workspace_id: str
    feedback_type: str
    target: FeedbackTarget
    thread_id: str | None
    run_id: str | None
    trace_id: str | None
    session_id: str | None = Field(description="Its thread's id, if it has no trace")
    actor: str = Field(description="Such as `user:alice` or `evaluator:helpful@v1`")
    timestamp: datetime = Field(description="When it was given")
    seq: int | None = Field(description="Its envelope's `seq`, if it was scored from one")
    verdict_id: UUID | None
    superseded: bool = Field(
        description="Its actor gave later feedback on the target, so it is not aggregated"
    )
    langfuse: DeliveryState = Field(
        description="`delivered`: Langfuse confirmed it. `pending`: not yet. `refused`: Langfuse "
        "found it invalid. `awaiting_write_back`: it is sent once its verdict is in the log. "
        "`unattached`: it has neither a trace nor a session, and Langfuse needs one"
    )
    langfuse_error: str | None = Field(description="Why Langfuse last rejected this score")


class _SettledResponse(BaseModel):
    settled: bool = Field(description="False while acknowledged feedback is still being scored")


class ScorePage(Page[StoredScore], _SettledResponse):
    """One page of scores."""


class ScoreCount(BaseModel):
    """The number and share of the scores that have one value."""

    value: str
    n: int
    share: float


class ScoreAggregate(ScoreSeries):
    """The scores of one name from people, or from one version of one judge."""

    n: int
    mean: float | None = Field(description="For `NUMERIC` scores")
    share: float | None = Field(description="For `BOOLEAN` scores: the fraction that are true")
    distribution: list[ScoreCount] | None = Field(
        description="For `CATEGORICAL` and `BOOLEAN` scores, and integers from -100 to 100"
    )


class ScoreAggregates(_SettledResponse):
    """The aggregates of the scores that match a filter."""

    items: list[ScoreAggregate]


class ConfigsStatus(BaseModel):
    """A mirror's last success and last error."""

    last_success_at: datetime | None = None
    last_error: str | None = Field(None, description="Not cleared by a later success")
    last_error_at: datetime | None = None
    retry_at: datetime | None = Field(None, description="After a failure, the next attempt")


class MirrorStatus(ConfigsStatus):
    """The state of the delivery of scores to one destination."""

    configured: bool
    pending: int = Field(description="Scores that the destination has not confirmed yet")
    refused: int = Field(description="Scores that it found invalid, which are not sent again")
    lag: float | None = Field(
        description="Seconds that the oldest pending score has waited; `null` unless `configured`"
    )


class UnregisteredType(BaseModel):
    """A feedback type that has feedback but is not registered."""

    feedback_type: str
    feedback: int = Field(description="How much feedback will be scored once it is registered")


class ScoreStatus(_SettledResponse):
    """What is not scored or mirrored yet."""

    awaiting_write_back: int = Field(description="Scores whose verdicts are not in the log yet")
    awaiting_type: list[UnregisteredType]
    langfuse: MirrorStatus
    langfuse_configs: ConfigsStatus
    opentelemetry: MirrorStatus
