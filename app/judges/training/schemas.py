"""The requests and responses of the `/judges/{name}/trainings` routes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from app.budgets.schemas import Spending
from app.datasets.records import Split
from app.db.pagination import Page
from app.http.schemas import RequestBody
from app.jobs.schemas import JobStatus
from app.judges.agreement.schemas import AgreementInterval, AgreementReport
from app.judges.measurements.schemas import OutcomeCounts


class TrainingRequest(RequestBody):
    """The dataset to train a judge on, and the limits of the run."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"dataset": "rated-turns", "max_cost": 5}]}
    )

    dataset: str = Field(description="`name@version`, or a name for its latest version")
    max_calls: int = Field(
        default=600,
        ge=20,
        le=100_000,
        description="Requests to models, tests included. It also limits the number of examples",
    )
    max_cost: float | None = Field(default=None, ge=0, description="In USD, tests included")
    reflection_model: str | None = Field(
        default=None,
        description="`llm`: the model that rewrites instructions. By default, the judge's",
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="`llm`: GEPA's random seed")
    target_agreement: float = Field(
        default=0.9,
        ge=0,
        le=1,
        description="`decision`: the agreement to reach on the inputs that it does not hand off",
    )


class HeldOutAgreement(AgreementReport):
    """The agreement on the `test` split, which the optimizer never reads."""

    counts: OutcomeCounts


class TrainingReport(BaseModel):
    """What a training changed, and the judge's agreement before and after."""

    optimizer: Literal["gepa", "thresholds"]
    learned: dict[str, Any] = Field(description="The thresholds. Instructions are in the version")
    changed: bool = Field(description="False if no candidate did better than the base version")
    stopped_by: str | None = Field(description="The failure or limit that ended the search early")
    examples: dict[Split, int] = Field(description="How many of each split it used")
    before: HeldOutAgreement
    after: HeldOutAgreement
    improvement: float | None = Field(
        description="The mean change in score, on the examples that both versions judged"
    )
    improvement_interval: AgreementInterval | None


class TrainingSummary(BaseModel):
    """A run that fits a new version of a judge to a dataset."""

    id: str
    judge: str
    base_version: str
    version: str | None = Field(description="The version that it made, which it does not select")
    dataset: str
    dataset_version: str
    max_calls: int
    max_cost: float | None
    job_id: str
    status: JobStatus
    created_at: datetime


class TrainingDetails(TrainingSummary):
    """A training with its spending and its report."""

    spent: Spending = Field(description="So far, even if it fails or is cancelled")
    report: TrainingReport | None = Field(description="Once it has succeeded")


class TrainingPage(Page[TrainingSummary]):
    """One page of trainings."""


class TrainingExample(BaseModel):
    """An example that a training used, and the thread that it came from."""

    example_id: str
    split: Split
    workspace_id: str | None
    thread_id: str | None


class TrainingExamplePage(Page[TrainingExample]):
    """One page of a training's examples."""
