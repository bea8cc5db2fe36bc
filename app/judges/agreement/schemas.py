"""The agreement reports of measurements, trainings and `/judges/{name}/agreement`."""

from evalr.core import Agreement, FieldCalibration
from pydantic import BaseModel, Field

from app.base.times import Timestamp

Scalar = bool | int | float | str | None


class AgreementInterval(BaseModel):
    """A 95% interval. Whole threads are resampled, since a thread's turns are correlated."""

    low: float
    high: float


class FieldIntervals(BaseModel):
    """Each is `null` if its statistic is, or if the examples are too few or all identical."""

    score: AgreementInterval | None = None
    accuracy: AgreementInterval | None = None
    kappa: AgreementInterval | None = None
    mean_absolute_error: AgreementInterval | None = None
    spearman: AgreementInterval | None = None


class AgreementIntervals(BaseModel):
    """The intervals of the overall score, and of each field's statistics."""

    score: AgreementInterval | None
    fields: dict[str, FieldIntervals]


class ConfusionCell(BaseModel):
    """How many examples have one combination of people's value and the judge's."""

    people: Scalar
    judge: Scalar
    count: int


class AgreementReport(BaseModel):
    """A judge's verdicts compared with people's. Examples that got no verdict are excluded."""

    agreement: Agreement
    intervals: AgreementIntervals
    calibration: dict[str, FieldCalibration] = Field(
        description="For the fields that have a confidence"
    )
    confusion: dict[str, list[ConfusionCell]] = Field(description="For choices and ratings")


class LiveAgreementQuery(BaseModel):
    """Selects the people's feedback that a judge's verdicts are compared with."""

    workspace: list[str] = Field(default=[], description="Repeatable. By default, all workspaces")
    since: Timestamp | None = Field(default=None, description="The time of people's feedback")
    until: Timestamp | None = None


class VersionAgreement(AgreementReport):
    """The agreement of one version of a judge."""

    version: str


class LiveAgreement(BaseModel):
    """A judge's agreement with people in production."""

    judge: str
    items: list[VersionAgreement] = Field(description="One for each version, newest first")
