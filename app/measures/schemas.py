"""The query parameters and the responses of the measures' routes."""

from datetime import datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field, PlainValidator, WithJsonSchema

from app.base.times import DateOrTimestamp, Duration, Timestamp
from app.db.pagination import MAX_PAGE_SIZE, Page, PageRequest
from app.http.dependencies import MAX_WAIT_SECONDS
from app.http.schemas import RequestBody
from app.labels.reviews import SubjectKind

Period = Literal["hour", "day", "week", "month"]
TurnStatus = Literal["running", "paused", "completed", "failed", "stopped"]
ThreadOutcome = Literal["continued", "pending", "no_reply", "unresolved_proposal"]
DraftOutcome = Literal["kept", "rewritten", "unmeasured", "rejected"]
UnjudgedCause = Literal[
    "filtered", "sampled_out", "over_budget", "failed", "handed_off", "queued", "not_selected"
]

DROPPED_OUTCOMES = ("no_reply", "unresolved_proposal")


def _parse_time_zone(name: object) -> ZoneInfo:
    """Parse an IANA time zone's name, or raise `ValueError`. A space is read as a URL's `+`."""
    try:
        return ZoneInfo(str(name).replace(" ", "+"))  # An unescaped plus sign arrives as a space.
    except KeyError, ValueError, OSError:
        raise ValueError("must be an IANA time zone, such as Europe/Berlin") from None


TimeZone = Annotated[ZoneInfo, PlainValidator(_parse_time_zone), WithJsonSchema({"type": "string"})]


class MeasuresQuery(RequestBody):
    """The query parameters that all the measures' routes share."""

    workspace: list[str] = Field([], description="Repeatable. By default, every workspace")
    window: Duration = Field(
        "1h",  # pyright: ignore[reportAssignmentType]
        validate_default=True,
        description="How long a person has to reply, or to rewrite",
    )
    threshold: float = Field(
        0.2, ge=0, le=1, description="The smallest changed share of a text that counts as a rewrite"
    )
    since: DateOrTimestamp | None = Field(
        None, description="Selects threads by their start and revisions by their time"
    )
    until: DateOrTimestamp | None = Field(None, description="The exclusive end of that period")
    now: Timestamp | None = Field(
        None,
        description="The time to measure at. By default, when each log was last known complete",
    )
    tz: TimeZone = Field(
        "UTC",  # pyright: ignore[reportAssignmentType]
        validate_default=True,
        description="The time zone of dates and periods",
    )
    agent: str | None = Field(None, description="Only this agent's work")
    artifact_kind: str | None = Field(None, description="Only work on this kind of artifact")
    label: list[Annotated[str, Field(pattern=":")]] = Field(
        [], max_length=10, description="Only turns with this label, as `name:value`. Repeatable"
    )
    wait: float = Field(
        0, ge=0, le=MAX_WAIT_SECONDS, description="The maximum seconds to wait for `settled`"
    )


class SeriesQuery(MeasuresQuery):
    """The query parameters of a time series."""

    interval: Period = Field("day", description="Weeks start on Monday")


class BreakdownQuery(MeasuresQuery):
    """The query parameters of a breakdown."""

    by: str = Field(
        pattern=r"^(workspace|agent|artifact_kind|label:.+)$",
        description="`workspace`, `agent`, `artifact_kind` or `label:NAME`",
        examples=["label:release"],
    )


class PaginatedQuery(MeasuresQuery):
    """Adds pagination, since FastAPI cannot combine a query model with `RequestedPage`."""

    limit: int = Field(100, ge=1, le=MAX_PAGE_SIZE)
    cursor: str | None = None

    @property
    def page_request(self) -> PageRequest:
        """The requested page."""
        return PageRequest(self.limit, self.cursor)


class ThreadsQuery(PaginatedQuery):
    """The query parameters of a list of threads."""

    outcome: Literal[ThreadOutcome, "dropped"] | None = None
    last_turn: TurnStatus | None = None
    completed: bool | None = Field(
        None, description="The latest feedback from people, or from `evaluator` if set"
    )
    evaluator: str | None = Field(
        None, pattern="@", description="Only threads that this `name@version` judged"
    )


class RevisionsQuery(PaginatedQuery):
    """The query parameters of a list of revisions."""

    outcome: DraftOutcome | None = None


class RateInterval(BaseModel):
    """A 95% Clopper-Pearson interval."""

    low: float
    high: float


class Rate(BaseModel):
    """A proportion and its interval."""

    rate: float | None = Field(description="`null` when the denominator is 0")
    interval: RateInterval | None


class LastTurns(BaseModel):
    """Threads by how their last turn ended."""

    completed: int = 0
    paused: int = 0
    failed: int = 0
    stopped: int = 0
    running: int = Field(0, description="It never ended, as after a crash")
    none: int = Field(0, description="The thread had no turn")


class DropOff(Rate):
    """The share of dropped threads among those that are dropped or continued."""

    continued: int
    dropped: int
    pending: int = Field(description="The window has not passed yet")
    no_reply: int
    unresolved_proposal: int
    dropped_but_completed: int = Field(description="Dropped, though people said it was completed")
    dropped_by_last_turn: LastTurns


class Rewrites(Rate):
    """The share of agents' revisions that people rewrote."""

    agent_revisions: int = Field(description="The revisions that could be measured")
    rewritten: int
    rejected_proposals: int = Field(description="They are not revisions, and not in the rate")
    unmeasured: int = Field(description="Too large or not interpretable, and not in the rate")


class MeanInterval(BaseModel):
    """A 95% interval, which allows for any label on the items that are `unanswered`."""

    low: float
    high: float


class Population(BaseModel):
    """What an estimate applies to. `size`, `unjudged` and `unreviewed` add up to `selected`."""

    on: SubjectKind
    whole: bool = Field(description="It is everything that the query selects, in its current state")
    size: int = Field(description="How many selected items the labels are a random sample of")
    selected: int = Field(description="How many items the query selects")
    unjudged: int = Field(description="How many have no verdict from this judge version")
    unreviewed: int = Field(
        description="How many have a verdict but are outside every sample's frame"
    )
    judged_again: int = Field(
        description="How many of `size` were judged again; their sampled verdict counts"
    )
    narrowed_by: list[UnjudgedCause] = Field(
        description="Why some items had no verdict when the reviews were sampled"
    )
    reviews: list[str]
    description: str = Field(description="These counts as text")


class Correction(BaseModel):
    """The interval of a corrected mean, and the labels that it is based on."""

    interval: MeanInterval | None = None
    labels: int
    unanswered: int = Field(description="Skipped, or open though later items have been answered")
    labels_needed: int = Field(description="How many more labels an estimate needs")
    labels_to_halve: int | None = Field(
        default=None,
        description="Additional labels needed to halve the interval; `null` if impossible",
    )
    judge_alone: float | None = Field(
        default=None, description="The judge's mean over this population"
    )
    labels_alone: float | None = Field(default=None, description="The mean of the labels")
    labels_alone_interval: MeanInterval | None = None
    judge_weight: float | None = Field(
        default=None, description="From 0, for an uninformative judge, to 1"
    )
    simulated: bool = Field(description="Some of the labels are not from people")
    population: Population


class CorrectedRate(Correction):
    """The prediction-powered estimate (PPI++) of the rate that reviewers would give."""

    rate: float | None = Field(description="`null` while `labels_needed` is not 0")


class CorrectedScore(Correction):
    """The prediction-powered estimate (PPI++) of the mean of a boolean or numeric field."""

    name: str = Field(description="`{type}.{field}`")
    mean: float | None = Field(description="`null` while `labels_needed` is not 0")


class CorrectedScores(BaseModel):
    """The corrected mean of each boolean or numeric field of a judge version."""

    judge: str
    version: str
    items: list[CorrectedScore]


class CompletionRate(Rate):
    """The share of completed threads among those with a verdict. The latest verdict counts."""

    threads: int
    completed: int


class EvaluatorCompletion(CompletionRate):
    """The completion rate according to one evaluator version."""

    name: str
    version: str
    corrected: CorrectedRate | None = Field(
        description="The rate corrected by reviews' labels; `null` if the judge has no review"
    )


class Completions(BaseModel):
    """The completion rate according to people, and to each evaluator version."""

    people: CompletionRate
    evaluators: list[EvaluatorCompletion]


class Metrics(BaseModel):
    """The three measures of one group of threads and revisions."""

    drop_off: DropOff
    rewrites: Rewrites
    completion: Completions


class Freshness(BaseModel):
    """How up to date a result is."""

    settled: bool = Field(description="False while acknowledged envelopes are not counted yet")
    as_of: datetime | None = Field(
        description="The time measured at; with several workspaces, the earliest"
    )


class Measures(Metrics, Freshness):
    """The measures of everything that the query selects."""


class SeriesItem(Metrics):
    """The measures of one period."""

    start: datetime
    end: datetime
    provisional: bool = Field(description="The window has not passed for all of the period")


class Series(Freshness):
    """The measures of consecutive periods."""

    items: list[SeriesItem]


class BreakdownItem(Metrics):
    """The measures for one value of a dimension."""

    value: str | None = Field(description="`null` for threads and revisions without a value")


class Breakdown(Freshness):
    """The measures for each value of the dimension `by`."""

    by: str
    items: list[BreakdownItem]


class MeasuredThread(BaseModel):
    """A thread, with its drop-off outcome and its completion."""

    workspace_id: str
    thread_id: str
    title: str | None
    started_at: datetime
    outcome: ThreadOutcome
    last_turn: TurnStatus | None
    completed: bool | None = Field(description="The latest feedback from people")
    agent: str | None
    artifact_kind: str | None


class MeasuredThreadPage(Page[MeasuredThread]):
    """A page of threads."""


class MeasuredRevision(BaseModel):
    """An agent's revision or rejected proposal, and whether a person rewrote it."""

    workspace_id: str
    artifact_id: str
    artifact_kind: str | None
    version: int | None = Field(description="`null` for a rejected proposal")
    as_proposed: bool = Field(description="The agent's text is the version's `proposed_text`")
    at: datetime
    thread_id: str | None
    agent: str | None
    outcome: DraftOutcome
    edit_version: int | None = Field(description="The person's version that counts, if any")
    share_changed: float | None


class MeasuredRevisionPage(Page[MeasuredRevision]):
    """A page of revisions."""
