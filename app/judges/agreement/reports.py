"""Compares a judge's verdicts with people's labels, by evalr's statistics.

Building a report or an interval is CPU-bound, and the first one imports SciPy, so a caller on a
shared event loop uses a thread.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from evalr.core import (
    FieldKind,
    Verdict,
    VerdictField,
    agreement,
    calibration,
    field_agreement,
    verdict_fields,
)
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from app.judges.agreement.schemas import (
    AgreementInterval,
    AgreementIntervals,
    AgreementReport,
    ConfusionCell,
    FieldIntervals,
)


@dataclass(frozen=True)
class LabelledVerdict:
    """A judge's verdict on an example, with a person's label of the same example."""

    label: BaseModel
    verdict: BaseModel
    confidence: Mapping[str, float] = field(default_factory=dict)
    cluster: Hashable = None
    """Identifies the correlated examples that are resampled together, usually a thread's."""

    @cached_property
    def field_scores(self) -> dict[str, float]:
        """The agreement, from 0 to 1, on each compared field that the label has."""
        return field_agreement(self.label, self.verdict)

    @property
    def score(self) -> float | None:
        """The mean of `field_scores`, or `None` if there are none."""
        scores = self.field_scores
        return sum(scores.values()) / len(scores) if scores else None


def parse_feedback_value(verdict_type: type[BaseModel], value: Any) -> BaseModel | None:
    """Return a stored label or verdict as a `verdict_type`, or `None` if it is absent or invalid.

    A value that was stored before its feedback type changed may be invalid.
    """
    try:
        return verdict_type.model_validate(value, extra="ignore")
    except ValidationError:
        return None


def build_agreement_report(
    verdict_type: type[BaseModel], pairs: Sequence[LabelledVerdict]
) -> AgreementReport:
    """Compute the agreement, its intervals, the calibration and the confusion counts of `pairs`."""
    fields = [field for field in verdict_fields(verdict_type) if field.compared]
    pairs_with_confidence = [pair for pair in pairs if pair.confidence]
    verdicts_with_confidence = [
        Verdict(value=pair.verdict, confidence=dict(pair.confidence), evaluator="", version="")
        for pair in pairs_with_confidence
    ]
    return AgreementReport(
        agreement=agreement(
            [pair.label for pair in pairs],
            [pair.verdict for pair in pairs],
            verdict_type=verdict_type,
        ),
        intervals=AgreementIntervals(
            score=build_mean_interval([(pair.score, pair.cluster) for pair in pairs]),
            fields={field.name: _build_field_intervals(field, pairs) for field in fields},
        ),
        calibration=calibration(
            [pair.label for pair in pairs_with_confidence],
            verdicts_with_confidence,
            verdict_type=verdict_type,
        ),
        confusion={
            field.name: _count_confusion_cells(field.name, pairs)
            for field in fields
            if field.kind is not FieldKind.NUMERIC
        },
    )


def build_mean_interval(
    samples: Sequence[tuple[float | None, Hashable]],
) -> AgreementInterval | None:
    """Return the bootstrap interval of the mean of `(value, cluster)` pairs, ignoring `None`."""
    from app.stats.bootstrap import compute_mean_interval

    values = [value for value, _ in samples if value is not None]
    clusters = [cluster for value, cluster in samples if value is not None]
    interval = compute_mean_interval(values, clusters)
    return AgreementInterval(**interval._asdict()) if interval else None


def _build_field_intervals(field: VerdictField, pairs: Sequence[LabelledVerdict]) -> FieldIntervals:
    """Compute the confidence intervals of one verdict field's agreement statistics."""
    from app.stats.agreement import (
        Observation,
        compute_categorical_intervals,
        compute_numeric_intervals,
    )

    name = field.name
    rated_pairs = [pair for pair in pairs if name in pair.field_scores]
    observations = [
        Observation(getattr(pair.label, name), getattr(pair.verdict, name), pair.field_scores[name])
        for pair in rated_pairs
    ]
    is_categorical = field.kind in (FieldKind.BINARY, FieldKind.CATEGORICAL)
    compute_intervals = (
        compute_categorical_intervals if is_categorical else compute_numeric_intervals
    )
    intervals = compute_intervals(observations, [pair.cluster for pair in rated_pairs])
    return FieldIntervals.model_validate(intervals, from_attributes=True)


def _count_confusion_cells(name: str, pairs: Sequence[LabelledVerdict]) -> list[ConfusionCell]:
    """Count each pair of label and verdict values of the field `name`, most frequent first."""
    counts = Counter(
        (getattr(pair.label, name), getattr(pair.verdict, name))
        for pair in pairs
        if name in pair.field_scores
    )
    return [
        ConfusionCell(
            people=to_jsonable_python(label), judge=to_jsonable_python(prediction), count=count
        )
        for (label, prediction), count in counts.most_common()
    ]
