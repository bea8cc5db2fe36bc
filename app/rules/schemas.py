"""The requests and responses of the `/rules` routes."""

from datetime import datetime, timedelta
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from app.base.identifiers import ForeignId
from app.base.times import Duration, Timestamp
from app.budgets.schemas import BudgetLimits, Spending
from app.db.pagination import Page
from app.http.schemas import RequestBody
from app.log.schemas import TurnOutcome

JudgeStatus = Literal["judged", "failed", "handed_off", "over_budget"]
DecidedStatus = Literal[JudgeStatus, "filtered", "sampled_out"]
RuleStatus = Literal["queued", DecidedStatus]

DEFAULT_QUIET_FOR = timedelta(minutes=5)
MAX_JUDGES = 20


class RuleBudget(BudgetLimits):
    """Limits for each period, which are never exceeded, whatever the number of workers."""

    period: Duration = Field(
        default=timedelta(days=1),
        description="Starts at the first evaluation after the previous period",
    )

    @model_validator(mode="after")
    def _validate_period(self) -> Self:
        """Reject a `period` of zero."""
        if not self.period:
            raise ValueError("`period` must be longer than 0")
        return self


class RuleDefinition(RequestBody):
    """Which turns a rule judges, with which judges, and within which budget."""

    judges: list[Annotated[str, StringConstraints(min_length=1, max_length=200)]] = Field(
        min_length=1,
        max_length=MAX_JUDGES,
        description="Each is `name@version`, or `name` for the version selected at evaluation time",
    )
    on: Literal["turn", "thread"] = Field("turn", description="The target of the verdicts")
    outcomes: list[TurnOutcome] = Field(
        ["completed"], min_length=1, description="The turns to judge, by how they ended"
    )
    sample_rate: float = Field(1.0, ge=0, le=1, description="The share of runs or threads to judge")
    salt: str = Field(
        "artifactr-online", max_length=200, description="Seeds the sample, as in evalr"
    )
    workspaces: list[ForeignId] | None = Field(
        None, min_length=1, max_length=10_000, description="By default all, new ones included"
    )
    filter: str | None = Field(
        None, description="CEL over the context's variables, `labels`, `agent` and `workspace_id`"
    )
    quiet_for: Duration | None = Field(
        None, description="How long a thread must be quiet to be judged; by default five minutes"
    )
    budget: RuleBudget | None = None
    write_back: bool = Field(True, description="Write the verdicts back as feedback")

    @model_validator(mode="after")
    def _resolve_quiet_for(self) -> Self:
        """Give a rule on threads the default `quiet_for`, and reject one on a rule on turns."""
        if self.on == "turn" and self.quiet_for is not None:
            raise ValueError('`quiet_for` is for rules with `"on": "thread"`')
        if self.on == "thread" and self.quiet_for is None:
            self.quiet_for = DEFAULT_QUIET_FOR
        return self


class RuleRequest(RuleDefinition):
    """A rule to save or to preview."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"judges": ["helpfulness"], "sample_rate": 0.1, "budget": {"max_cost": 5.0}}
            ]
        }
    )

    since: Timestamp | None = Field(
        None,
        description="Judge the turns that end after this, stored ones included. By default it is "
        "the rule's creation, and a replacement leaves it unchanged",
    )
    paused: bool | None = Field(None, description="By default a replacement leaves it unchanged")

    @property
    def definition(self) -> RuleDefinition:
        """The request without `since` and `paused`."""
        return RuleDefinition(**{name: getattr(self, name) for name in RuleDefinition.model_fields})


class RuleRetry(RequestBody):
    """Which outcomes to requeue."""

    statuses: list[DecidedStatus] = Field(
        default=["failed", "over_budget"],
        min_length=1,
        description="The statuses to requeue. Use `judged` to apply a new judge to the same turns",
        examples=[["failed"]],
    )
    since: Timestamp | None = Field(
        default=None, description="Only the turns that ended after this"
    )


class RuleRetried(BaseModel):
    """How many turns or threads a retry requeued."""

    queued: int


class JudgeResult(BaseModel):
    """The result of one of a rule's judges on a turn."""

    judge: str
    version: str
    status: JudgeStatus
    verdict_id: UUID | None = None
    reason: str | None = Field(default=None, description="Why there is no verdict")
    raw: str | None = Field(default=None, description="The response that could not be parsed")


class RuleOutcome(BaseModel):
    """What a rule did with a turn, or with its thread, and why."""

    rule: str
    on: Literal["turn", "thread"]
    workspace_id: str
    thread_id: str
    run_id: str = Field(description="For a thread, its latest turn that the rule selects")
    status: Literal[RuleStatus, "skipped"] = Field(
        description="`skipped` is outside the rule's workspaces, outcomes or time, and not counted"
    )
    reason: str = Field(description="A human-readable explanation of the status")
    results: list[JudgeResult] = []
    ended_at: datetime | None = Field(default=None, description="When the turn ended")
    updated_at: datetime | None = Field(default=None, description="When it got this status")
    due_at: datetime | None = Field(default=None, description="If `queued`, its earliest start")


class RuleOutcomePage(Page[RuleOutcome]):
    """One page of a rule's outcomes."""


class RuleCounts(BaseModel):
    """Turns or threads by current status. With several judges, the most severe status counts."""

    queued: int = 0
    judged: int = 0
    failed: int = 0
    handed_off: int = 0
    filtered: int = 0
    sampled_out: int = 0
    over_budget: int = 0


class RuleBudgetDetails(BaseModel):
    """A rule's limits for each period."""

    max_evaluations: int | None
    max_cost: float | None
    period: Duration


class RuleDetails(BaseModel):
    """A rule, with its counts, spending and lag."""

    name: str
    judges: list[str]
    on: Literal["turn", "thread"]
    outcomes: list[TurnOutcome]
    sample_rate: float
    salt: str
    workspaces: list[str] | None
    filter: str | None
    since: datetime
    quiet_for: Duration | None
    budget: RuleBudgetDetails | None
    write_back: bool
    paused: bool
    counts: RuleCounts
    settled: bool = Field(description="False while some stored turns are not in `counts` yet")
    spending: Spending = Field(description="In the current period: a day, without a budget")
    total_evaluations: int = Field(description="Since the rule was created")
    total_cost: float = Field(description="In USD, as far as it is known")
    lag: float = Field(description="Seconds since the oldest queued turn became due")
    live_lag: float = Field(description="`lag`, excluding backfills and retries")
    last_error: RuleOutcome | None = Field(description="The latest `failed` outcome")
    created_at: datetime
    updated_at: datetime


class RulePage(Page[RuleDetails]):
    """One page of rules."""


class RulePreview(BaseModel):
    """What a rule would do with the stored turns, or threads, if it had no budget."""

    selected: int = Field(default=0, description="By workspace, outcome and time")
    sampled_out: int = 0
    filtered: int = 0
    failed: int = Field(default=0, description="The filter fails, or an input cannot be built")
    would_judge: int = 0
    evaluations: int = Field(default=0, description="One per judge, excluding stored verdicts")
    estimated_cost: float | None = Field(default=0, description="In USD; `null` if it is unknown")
    first_error: str | None = None
