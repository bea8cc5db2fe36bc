"""The requests and responses of the `/judges/{name}/measurements` routes."""

from datetime import datetime
from typing import Any

from evalr.core import EvaluatorStats
from pydantic import BaseModel, ConfigDict, Field

from app.budgets.schemas import BudgetLimits
from app.datasets.records import Split
from app.db.pagination import Page
from app.http.schemas import RequestBody
from app.jobs.schemas import JobStatus
from app.judges.agreement.schemas import AgreementInterval, AgreementReport, Scalar
from app.judges.schemas import Evaluation


class MeasurementRequest(RequestBody):
    """The dataset to measure a judge on, and the limits of the run."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"dataset": "rated-turns"}]})

    dataset: str = Field(description="`name@version`, or a name for its latest version")
    split: Split | None = Field(default=None, description="By default, every example")
    concurrency: int = Field(default=16, ge=1, le=256, description="Concurrent evaluations")
    budget: BudgetLimits | None = None


class OutcomeCounts(BaseModel):
    """The number of evaluated examples with each status."""

    judged: int = 0
    failed: int = 0
    handed_off: int = 0
    over_budget: int = 0


class Disagreement(BaseModel):
    """An example on which judge and people differ. Its item also has their text fields."""

    example_id: str
    agreement: float
    people: dict[str, Scalar]
    judge: dict[str, Scalar]


class MeasurementReport(AgreementReport):
    """A judge's agreement with people on a dataset, with its failures, latency and cost."""

    counts: OutcomeCounts
    unlabelled: int = Field(description="Examples that were skipped for lack of a valid label")
    truncated: int = Field(description="Inputs that were truncated to fit the model")
    answered_by: dict[str, int] = Field(description="A chain's verdicts, by member")
    stats: list[EvaluatorStats] = Field(description="The verdicts' latency and cost")
    mean_latency_interval: AgreementInterval | None
    mean_cost_interval: AgreementInterval | None
    cost: float | None = Field(description="In USD, failures and hand-offs included")
    disagreements: list[Disagreement] = Field(
        description="Lowest agreement first, and then highest confidence"
    )
    errors: dict[str, str] = Field(description="Why there is no verdict, by example; up to 1,000")


class MeasurementSummary(BaseModel):
    """A run of one version of a judge over a dataset."""

    id: str
    judge: str
    version: str
    dataset: str
    dataset_version: str
    split: Split | None
    job_id: str
    status: JobStatus
    score: float | None = Field(description="The agreement over all fields, once it is known")
    created_at: datetime


class MeasurementDetails(MeasurementSummary):
    """A measurement with its report."""

    report: MeasurementReport | None = Field(description="Once it has succeeded")


class MeasurementPage(Page[MeasurementSummary]):
    """One page of measurements."""


class MeasurementItem(Evaluation):
    """The evaluation of one example, with its label."""

    example_id: str
    expected: dict[str, Any] = Field(description="People's verdict")
    agreement: float | None = Field(description="From 0 to 1, if it was judged")


class MeasurementItemPage(Page[MeasurementItem]):
    """One page of a measurement's items."""
