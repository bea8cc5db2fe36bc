"""Estimates a population's mean label from a stratified sample and a judge's scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from app.stats.interval import Interval
from app.stats.ppi import Observation, ScoreSummary, estimate_mean

_MIN_RANGE_WIDTH = 1e-100
"""A narrower range counts as a single value, since its square would lose all precision."""


class SampledItem(NamedTuple):
    """One item of a stratum's sample."""

    score: float | None
    """`None` if the judge left the field empty."""
    label: float | None
    """`None` if the item is unanswered, or its reviewer left the field empty."""
    is_answered: bool


@dataclass(frozen=True)
class Stratum:
    """A part of the population, and a uniform random sample of it."""

    size: int
    scores: ScoreSummary
    """Covers only the items that have a score."""
    sample: Sequence[SampledItem]


@dataclass(frozen=True)
class StratifiedEstimate:
    """A mean label. If the values have no range, it has no intervals and no weight."""

    mean: float
    labels_only_mean: float
    score_mean: float | None
    """`None` if no item has a score."""
    interval: Interval | None = None
    labels_only_interval: Interval | None = None
    score_weight: float | None = None
    labels_to_halve: int | None = None


class _ValueRange(NamedTuple):
    low: float
    high: float

    def normalize_value(self, value: float) -> float:
        """Map `value` linearly from this range to the range 0 to 1."""
        return (value - self.low) / (self.high - self.low)

    def restore_value(self, fraction: float) -> float:
        """Map `fraction` linearly from the range 0 to 1 back to this range."""
        return self.low + fraction * (self.high - self.low)

    def restore_interval(self, interval: Interval) -> Interval:
        """Map both ends of `interval` from the range 0 to 1 back to this range."""
        return Interval(self.restore_value(interval.low), self.restore_value(interval.high))


def estimate_stratified_mean(
    strata: Sequence[Stratum], *, lower_bound: float | None, upper_bound: float | None
) -> StratifiedEstimate:
    """Estimate the mean label over all `strata` by PPI++, weighting each stratum by its size.

    Every stratum must have a sample, and at least one item a label. A missing score is imputed
    with the mean score. Without a bound, values are assumed to extend beyond those observed by no
    more than their range.
    """
    scores = _pool_scores(strata)
    has_scores = any(stratum.scores.size for stratum in strata)
    score_mean = scores.mean if has_scores else None
    sample = [
        (stratum.size / len(stratum.sample), item) for stratum in strata for item in stratum.sample
    ]
    observed_values = [item.label for _, item in sample if item.label is not None]
    if has_scores:
        observed_values += [scores.minimum, scores.maximum]
    value_range = _infer_range(observed_values, lower_bound, upper_bound)
    if value_range.low == value_range.high:
        return StratifiedEstimate(value_range.low, value_range.low, score_mean)

    normalize_value = value_range.normalize_value
    observations = [
        Observation(
            weight=weight,
            score=normalize_value(scores.mean if item.score is None else item.score),
            label=None if item.label is None else normalize_value(item.label),
        )
        for weight, item in sample
        if item.label is not None or not item.is_answered
    ]
    population = ScoreSummary(
        size=scores.size,
        mean=normalize_value(scores.mean),
        variance=scores.variance / (value_range.high - value_range.low) ** 2,
        minimum=normalize_value(scores.minimum),
        maximum=normalize_value(scores.maximum),
    )
    # If reviewers left the field empty, the mean is over a subpopulation with unknown scores.
    estimate = estimate_mean(observations, population, use_scores=len(observations) == len(sample))
    labels_only = estimate_mean(observations, population, use_scores=False)
    return StratifiedEstimate(
        mean=value_range.restore_value(estimate.mean),
        labels_only_mean=value_range.restore_value(labels_only.mean),
        score_mean=score_mean,
        interval=value_range.restore_interval(estimate.interval),
        labels_only_interval=value_range.restore_interval(labels_only.interval),
        score_weight=estimate.score_weight,
        labels_to_halve=estimate.labels_to_halve,
    )


def _pool_scores(strata: Sequence[Stratum]) -> ScoreSummary:
    """Summarize the scores of all strata, imputing missing scores with the mean."""
    size = sum(stratum.size for stratum in strata)
    summaries = [stratum.scores for stratum in strata if stratum.scores.size]
    if not summaries:
        return ScoreSummary(size, mean=0, variance=0, minimum=0, maximum=0)
    score_count = sum(summary.size for summary in summaries)
    mean = sum(summary.size * summary.mean for summary in summaries) / score_count
    sum_of_squares = sum(
        summary.size * (summary.variance + (summary.mean - mean) ** 2) for summary in summaries
    )
    return ScoreSummary(
        size=size,
        mean=mean,
        variance=sum_of_squares / size,
        minimum=min(summary.minimum for summary in summaries),
        maximum=max(summary.maximum for summary in summaries),
    )


def _infer_range(
    values: Sequence[float], lower_bound: float | None, upper_bound: float | None
) -> _ValueRange:
    """Return the range between the bounds, inferring a missing bound from `values`.

    An inferred bound lies beyond `values` by their own range. A range that is no wider than
    `_MIN_RANGE_WIDTH` becomes the single point `min(values)`.
    """
    minimum, maximum = min(values), max(values)
    low = 2 * minimum - maximum if lower_bound is None else lower_bound
    high = 2 * maximum - minimum if upper_bound is None else upper_bound
    if high - low > _MIN_RANGE_WIDTH:
        return _ValueRange(low, high)
    return _ValueRange(minimum, minimum)
