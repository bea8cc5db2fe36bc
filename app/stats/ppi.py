"""Prediction-powered estimation of a population's mean label, from a random sample of labels.

The estimate is PPI++ (Angelopoulos, Duchi and Zrnic 2023, arXiv:2311.01453). Each label is adjusted
by the distance of its item's score from the population's mean score, times a weight that is 0 for
uninformative scores. The labelled items are part of the population, so the weight here is the
paper's divided by the unlabelled fraction, which gives the same estimate.

The paper's normal interval has no width when every score equals its label, and is too narrow for
rare outcomes. Here each limit allows for one more worst-case label, as the Clopper-Pearson interval
does. For binary labels and a weight of 0, the two intervals are equal.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import hypot, sqrt
from typing import NamedTuple

from app.stats.interval import Interval

_UPPER_QUANTILE = 0.975
_Z_SCORE = 1.959964
"""The standard normal distribution's `_UPPER_QUANTILE`."""

type _WeightedValues = Sequence[tuple[float, float]]
"""Pairs of a weight and a value."""


class Observation(NamedTuple):
    """One sampled item."""

    weight: float
    """How many items of the population it represents."""
    score: float
    """The judge's prediction of the label."""
    label: float | None
    """`None` if it is missing. The interval then allows for any label."""


class ScoreSummary(NamedTuple):
    """Summary statistics of the judge's scores of `size` items."""

    size: int
    mean: float
    variance: float
    minimum: float
    maximum: float


class MeanEstimate(NamedTuple):
    """An estimate of the mean label, with its 95% interval."""

    mean: float
    interval: Interval
    score_weight: float
    """From 0, if the scores are uninformative, to 1."""
    labels_to_halve: int | None
    """How many more labels would halve the interval; `None` if the population has too few."""


def estimate_mean(
    sample: Sequence[Observation], population: ScoreSummary, *, use_scores: bool = True
) -> MeanEstimate:
    """Estimate the population's mean label by PPI++, or without `use_scores` from labels alone.

    Labels and scores must be between 0 and 1, and at least one observation must have a label.
    """
    labelled = [(weight, score, label) for weight, score, label in sample if label is not None]
    score_weight = _compute_score_weight(labelled, population) if use_scores else 0.0

    def adjust_label(label: float, score: float) -> float:
        return label - score_weight * (score - population.mean)

    def adjust_sample(imputed_label: float) -> _WeightedValues:
        return [
            (weight, adjust_label(imputed_label if label is None else label, score))
            for weight, score, label in sample
        ]

    adjusted = [(weight, adjust_label(label, score)) for weight, score, label in labelled]
    mean = _clip_to_unit(_compute_weighted_mean(adjusted))
    # The mean score has an error too, which matters once much of the population is labelled.
    score_margin = _Z_SCORE * score_weight * sqrt(population.variance / population.size)
    upper = _UpperLimit(adjust_sample(1), adjust_label(1, population.minimum), score_margin)
    # The lower limit is the negated upper limit of the negated values.
    negated = [(weight, -value) for weight, value in adjust_sample(0)]
    lower = _UpperLimit(negated, -adjust_label(0, population.maximum), score_margin)

    def compute_interval(sample_size: int) -> Interval:
        size_factor = sample_size / len(sample)
        return Interval(
            low=min(_clip_to_unit(-lower.compute_limit(size_factor)), mean),
            high=max(_clip_to_unit(upper.compute_limit(size_factor)), mean),
        )

    interval = compute_interval(len(sample))

    def is_width_halved(sample_size: int) -> bool:
        low, high = compute_interval(sample_size)
        return high - low <= (interval.high - interval.low) / 2

    sample_sizes = range(len(sample), population.size + 1)
    extra_count = bisect_left(sample_sizes, True, key=is_width_halved)
    labels_to_halve = extra_count if extra_count < len(sample_sizes) else None
    return MeanEstimate(mean, interval, score_weight, labels_to_halve)


def _compute_score_weight(
    labelled: Sequence[tuple[float, float, float]], population: ScoreSummary
) -> float:
    """Return the regression slope of label on score, clipped to the range 0 to 1."""
    if population.minimum == population.maximum or not population.variance:
        return 0.0
    mean_label = _compute_weighted_mean([(weight, label) for weight, _, label in labelled])
    mean_score = _compute_weighted_mean([(weight, score) for weight, score, _ in labelled])
    covariance = _compute_weighted_mean(
        [(weight, (score - mean_score) * (label - mean_label)) for weight, score, label in labelled]
    )
    return _clip_to_unit(covariance / population.variance)


class _UpperLimit:
    """The upper confidence limit of a weighted mean of values that cannot exceed `maximum`.

    One value is added at `maximum`, and the weights vary as in a Bayesian bootstrap. The limit is a
    quantile of the beta distribution with the resulting mean and variance. `extra_margin` is an
    independent error, which is added in quadrature.
    """

    def __init__(self, values: _WeightedValues, maximum: float, extra_margin: float) -> None:
        total_weight = sum(weight for weight, _ in values)
        self._minimum = min(value for _, value in values)
        self._span = maximum - self._minimum
        self._extra_margin = extra_margin
        normalized = [
            (weight / total_weight, (value - self._minimum) / (self._span or 1))
            for weight, value in values
        ]
        self._mean = _compute_weighted_mean(normalized)
        self._max_weight = max(weight for weight, _ in normalized)
        self._power_sums = [
            sum(weight * weight * value**power for weight, value in normalized)
            for power in range(3)
        ]

    def compute_limit(self, size_factor: float) -> float:
        """Return the limit for a sample with the same distribution, `size_factor` times as big."""
        from scipy.special import betaincinv

        if self._span < 1e-9:
            return self._minimum + self._span + self._extra_margin
        added_weight = self._max_weight / size_factor
        mean = (self._mean + added_weight) / (1 + added_weight)
        weight_sum, value_sum, square_sum = (
            (power_sum / size_factor + added_weight**2) / (1 + added_weight) ** 2
            for power_sum in self._power_sums
        )
        variance = (square_sum - 2 * mean * value_sum + mean**2 * weight_sum) / (1 + weight_sum)
        concentration = mean * (1 - mean) / variance - 1
        alpha, beta = mean * concentration, (1 - mean) * concentration
        quantile = float(betaincinv(alpha, beta, _UPPER_QUANTILE))
        margin = hypot((quantile - self._mean) * self._span, self._extra_margin)
        return self._minimum + self._mean * self._span + margin


def _compute_weighted_mean(values: _WeightedValues) -> float:
    """Return the weighted mean of `(weight, value)` pairs."""
    return sum(weight * value for weight, value in values) / sum(weight for weight, _ in values)


def _clip_to_unit(value: float) -> float:
    """Clip `value` to the range 0 to 1."""
    return min(max(value, 0.0), 1.0)
