"""The request and response bodies of the `/experiments` routes."""

from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from app.base.identifiers import Name
from app.base.times import Duration
from app.budgets.schemas import BudgetLimits, Spending
from app.datasets.records import Split
from app.db.pagination import Page
from app.http.schemas import RequestBody
from app.inputs.built_in import ArtifactText, Proposal, Question, ToolUse
from app.jobs.schemas import JobStatus
from evalr_connector.protocol import ReplayStatus

MAX_ITEMS = 1_000_000
MAX_JUDGES = 20
MAX_TIMEOUT = timedelta(hours=6)


def _validate_timeout(timeout: timedelta) -> timedelta:
    """Return `timeout`, or raise `ValueError` unless it is positive and at most `MAX_TIMEOUT`."""
    if not timedelta() < timeout <= MAX_TIMEOUT:
        raise ValueError("must be more than 0, and 6 hours at most")
    return timeout


JudgeNames = Annotated[
    list[str],
    Field(min_length=1, max_length=MAX_JUDGES, description="Each `name` or `name@version`"),
]


class RecordedCandidate(RequestBody):
    """The turns as production recorded them. No agent runs."""

    kind: Literal["recorded"]


class RemoteCandidate(RequestBody):
    """The application's own agent, with its tools, types and write policies."""

    kind: Literal["remote"]
    endpoint: str = Field(description="The name of a configured endpoint")
    name: str = Field(min_length=1, description="Its name in the endpoint's `evaluation_router`")


class ModelCandidate(RequestBody):
    """A model with artifactr's generic tools, run inside the service."""

    kind: Literal["model"]
    model: str = Field(description="The name of a configured model")
    instructions: str = ""


class ExperimentRequest(RequestBody):
    """The dataset, candidate and judges of a new experiment."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "name": "new-prompt",
                    "dataset": "turns",
                    "candidate": {"kind": "remote", "endpoint": "chat-app", "name": "new-prompt"},
                    "judges": ["helpful"],
                }
            ]
        }
    )

    name: str = Field(min_length=1, max_length=200, description="Need not be unique")
    dataset: str = Field(description="`name` for its latest version, or `name@version`")
    split: Split | None = Field(None, description="Use only this split of the dataset")
    candidate: RecordedCandidate | RemoteCandidate | ModelCandidate = Field(discriminator="kind")
    judges: JudgeNames
    repetitions: int = Field(1, ge=1, le=100, description="How often each example is replayed")
    concurrency: int = Field(
        8, ge=1, le=256, description="The limit on concurrent replays, across all workers"
    )
    timeout: Annotated[Duration, AfterValidator(_validate_timeout)] = Field(
        timedelta(seconds=120), description="The time limit of each replay"
    )
    budget: BudgetLimits | None = Field(
        None, description="Limits the judges' evaluations, and the service's spending on models"
    )
    labels: dict[Name, Annotated[str, Field(max_length=200)]] = Field(
        {}, max_length=50, description="Free-form metadata, such as a commit"
    )


class RetryRequest(RequestBody):
    """The options of a retry."""

    budget: BudgetLimits | None = Field(
        default=None,
        description="New limits. Earlier spending counts against them",
        examples=[{"max_cost": 10}],
    )


class JudgingRequest(RetryRequest):
    """The judges that are to score an experiment's stored outputs."""

    judges: JudgeNames = Field(examples=[["strict"]])


class CandidateDetails(BaseModel):
    """A candidate as the experiment pinned it. Fields of other kinds are `null`."""

    kind: Literal["recorded", "remote", "model"]
    endpoint: str | None = None
    name: str | None = None
    version: str | None = Field(None, description="The version that the endpoint reported")
    model: str | None = None
    provider_model: str | None = Field(None, description="The provider's model behind `model`")
    instructions: str | None = None
    artifact_types: list[dict[str, Any]] | None = Field(
        None, description="The registered artifact types when the experiment started"
    )


class ExperimentJudge(BaseModel):
    """A judge version that the experiment uses."""

    name: str
    version: str


class ExperimentLimits(BaseModel):
    """The limits of an experiment's budget. `null` means no limit."""

    max_evaluations: int | None = None
    max_cost: float | None = None


class ExperimentSetup(BaseModel):
    """An experiment's configuration and status."""

    id: str
    name: str
    status: JobStatus = Field(description="The status of its latest job")
    job_id: str
    dataset: str
    dataset_version: str
    split: Split | None
    candidate: CandidateDetails
    judges: list[ExperimentJudge]
    repetitions: int
    concurrency: int
    timeout: float = Field(description="In seconds")
    budget: ExperimentLimits
    labels: dict[str, str]
    created_at: datetime


class ExperimentPage(Page[ExperimentSetup]):
    """A page of experiments."""


class ItemCounts(BaseModel):
    """The number of ended items with each status."""

    completed: int = 0
    paused: int = Field(default=0, description="The agent paused for a person's input")
    failed: int = 0
    timed_out: int = 0


class ExperimentScore(BaseModel):
    """The mean of one of a judge's scores, over the `n` items that have it."""

    judge: str
    version: str
    name: str = Field(description="`{type}.{field}`, or `{type}.{field}={choice}` for a choice")
    mean: float | None = Field(description="For a boolean or a choice, its share")
    n: int


class ItemUsage(BaseModel):
    """The candidate's usage, without the judges'. An unknown value is `null`."""

    latency: float | None = Field(
        default=None, description="In seconds, excluding waits for rate limits"
    )
    input_tokens: float | None = None
    output_tokens: float | None = None
    cost: float | None = Field(default=None, description="In USD")


class ExperimentDetails(ExperimentSetup):
    """An experiment's configuration and its results so far."""

    total: int = Field(description="Examples times repetitions: `counts` and `pending` together")
    counts: ItemCounts
    pending: int = Field(description="Items that have not ended")
    unscored: int = Field(description="Items that completed or paused, and lack a judge's verdict")
    scores: list[ExperimentScore]
    usage: ItemUsage = Field(description="The mean per item")
    spending: Spending = Field(description="On judges, and on a `model` candidate")
    notes: list[str] = Field(description="Caveats about the results")


class ItemOutput(BaseModel):
    """What the agent did in the turn, whatever the item's status."""

    request: str
    message: str | None = Field(description="The agent's last message")
    tool_calls: list[ToolUse] = []
    questions: list[Question] = []
    proposals: list[Proposal] = []
    changes: list[ArtifactText] = Field(
        default=[], description="The artifacts that it wrote, in their final state"
    )


class ItemVerdict(BaseModel):
    """A judge's verdict on an item."""

    judge: str
    version: str
    value: dict[str, Any]
    confidence: dict[str, float] = {}
    latency: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    truncated: bool = Field(default=False, description="The input was truncated to fit the model")
    answered_by: str | None = Field(
        default=None, description="The member of a chain that gave the verdict"
    )


class ItemError(BaseModel):
    """The error of an item's replay, or of one of its judges."""

    judge: str | None = Field(default=None, description="`null` for the replay's own error")
    version: str | None = None
    code: str
    detail: str
    raw: str | None = Field(default=None, description="The model's or the endpoint's response")


class ExperimentItem(BaseModel):
    """The result of one repetition of one example."""

    position: int
    example_id: str
    repetition: int = Field(description="Starts at 1")
    workspace_id: str | None
    thread_id: str | None
    status: ReplayStatus
    output: ItemOutput | None
    usage: ItemUsage
    verdicts: list[ItemVerdict]
    errors: list[ItemError]


class ExperimentItemPage(Page[ExperimentItem]):
    """A page of an experiment's items."""


class ExperimentItemDetails(ExperimentItem):
    """An item with the events of its replay."""

    events: list[dict[str, Any]] | None = Field(description="The replayed run's envelopes")


Direction = Literal["higher", "lower"]
Conclusion = Literal["better", "worse", "different", "no_clear_difference", "too_few_pairs"]


class ComparisonQuery(BaseModel):
    """The query parameters of a comparison."""

    baseline: str = Field(description="The id of an experiment on the same dataset version")
    margin: list[Annotated[str, StringConstraints(max_length=500)]] = Field(
        [],
        description="How much worse a mean may be: `0.1` for every score, or `name:0.1` for one. "
        "A score without a margin may be worse by what chance explains",
    )
    lower_is_better: list[str] = Field([], description="Scores, by name")
    higher_is_better: list[str] = Field(
        [], description="Choices, which have no direction by default"
    )
    judges: list[str] = Field([], description="Compare only these judges' scores")
    allow_shared_failures: bool = Field(
        False, description="Pass although some examples fail, if they fail in the baseline too"
    )
    regressions: int = Field(10, ge=0, le=100, description="The number of regressions to return")


class DifferenceInterval(BaseModel):
    """The confidence interval of a mean difference."""

    low: float
    high: float


class PairedDifference(BaseModel):
    """The mean difference in one value between two experiments, paired by example."""

    name: str
    pairs: int = Field(description="Examples with a value on both sides")
    threads: int = Field(description="The number of threads that the pairs come from")
    baseline: float | None = Field(description="The mean over the pairs")
    candidate: float | None
    difference: float | None = Field(description="The candidate's mean minus the baseline's")
    interval: DifferenceInterval | None = Field(description="95%; `null` with too few pairs")
    p_value: float | None


class ScoreComparison(PairedDifference):
    """One score's difference. Its interval and p-value are corrected for the number of scores."""

    judge: str
    version: str
    better_when: Direction | None
    margin: float | None
    better: int | None = Field(
        description="The number of pairs that improved; `null` for a choice with no direction"
    )
    worse: int | None
    conclusion: Conclusion


class FailureComparison(BaseModel):
    """The items and examples that failed in each experiment."""

    baseline: ItemCounts
    candidate: ItemCounts
    newly_failing: int = Field(
        description="Examples that fail or time out more often than in the baseline"
    )
    fixed: int = Field(description="Examples that fail or time out less often")


class Regression(BaseModel):
    """An example that got worse, with the candidate's worst item beside the baseline's best."""

    example_id: str
    judge: str | None = Field(description="`null`, like `name`, where the candidate failed")
    name: str | None
    difference: float | None
    baseline: ExperimentItem
    candidate: ExperimentItem


class GateFailure(BaseModel):
    """One reason why the candidate fails the gate."""

    code: Literal["worse", "more_failures", "missing_scores", "unfinished"]
    detail: str


class Comparison(BaseModel):
    """A candidate's experiment compared with a baseline's, and the gate's decision."""

    candidate: str
    baseline: str
    passed: bool = Field(description="Whether the candidate passes the gate")
    reasons: list[GateFailure] = Field(description="Why it fails the gate")
    scores: list[ScoreComparison]
    failures: FailureComparison
    usage: list[PairedDifference] = Field(description="Latency, tokens and cost per item")
    regressions: list[Regression] = Field(description="The worst first")
    notes: list[str]
