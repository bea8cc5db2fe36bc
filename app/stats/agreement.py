"""Intervals for the agreement between labels and predictions. It imports SciPy, which is slow.

A property test checks that these weighted forms of the statistics equal evalr's.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from app.stats.bootstrap import (
    Array,
    WeightedStatistics,
    compute_bootstrap_intervals,
    compute_weighted_mean,
    encode_values,
)
from app.stats.interval import Interval
from app.stats.proportions import compute_clopper_pearson_interval


class Observation(NamedTuple):
    """A person's and a judge's value for one field of one example."""

    label: Any
    prediction: Any
    """`None` if the judge gave the field no value."""
    score: float
    """How far the two agree, from 0 to 1."""


def compute_categorical_intervals(
    observations: Sequence[Observation], clusters: Sequence[Hashable]
) -> dict[str, Interval]:
    """Return the 95% intervals of `accuracy`, `kappa` and `score`, which equals the accuracy.

    Accuracy's is at least as wide as the Clopper-Pearson interval, which is exact for independent
    observations, and has a width even if every prediction is correct.
    """
    if not observations:
        return {}
    statistics = build_categorical_statistics(list(dict.fromkeys(observations)))
    intervals = compute_bootstrap_intervals(observations, clusters, statistics)
    correct_count = sum(label == prediction for label, prediction, _ in observations)
    accuracy = compute_clopper_pearson_interval(correct_count, len(observations))
    is_clustered = len(set(clusters)) < len(clusters)
    if is_clustered and (resampled := intervals.get("accuracy")):
        accuracy = Interval(min(accuracy.low, resampled.low), max(accuracy.high, resampled.high))
    return intervals | {"accuracy": accuracy, "score": accuracy}


def compute_numeric_intervals(
    observations: Sequence[Observation], clusters: Sequence[Hashable]
) -> dict[str, Interval]:
    """Return the 95% intervals of `score`, `mean_absolute_error` and `spearman`, if they vary."""
    if not observations:
        return {}
    statistics = build_numeric_statistics(list(dict.fromkeys(observations)))
    return compute_bootstrap_intervals(observations, clusters, statistics)


def build_categorical_statistics(observations: Sequence[Observation]) -> WeightedStatistics:
    """Return a function from the observations' weights to the accuracy and Cohen's kappa."""
    codes = encode_values(
        [value for label, prediction, _ in observations for value in (label, prediction)]
    )
    labels, predictions, category_count = codes[::2], codes[1::2], codes.max() + 1

    def compute_statistics(weights: Array) -> dict[str, float]:
        accuracy = compute_weighted_mean(labels == predictions, weights)
        label_totals = np.bincount(labels, weights, category_count)
        prediction_totals = np.bincount(predictions, weights, category_count)
        chance = label_totals @ prediction_totals / weights.sum() ** 2
        return {"accuracy": accuracy, "kappa": (accuracy - chance) / (1 - chance)}

    return compute_statistics


def build_numeric_statistics(observations: Sequence[Observation]) -> WeightedStatistics:
    """Return a function from the observations' weights to the mean score, MAE and Spearman's rho.

    An observation without a prediction counts only in the mean score.
    """
    labels, predictions, scores = np.array(observations, dtype=float).T
    has_prediction = ~np.isnan(predictions)
    absolute_errors = np.abs(labels - predictions)[has_prediction]
    _, label_ranks = np.unique(labels[has_prediction], return_inverse=True)
    _, prediction_ranks = np.unique(predictions[has_prediction], return_inverse=True)

    def compute_statistics(weights: Array) -> dict[str, float]:
        pair_weights = weights[has_prediction]
        x = _compute_centered_ranks(label_ranks, pair_weights)
        y = _compute_centered_ranks(prediction_ranks, pair_weights)
        scale = np.sqrt((x * x @ pair_weights) * (y * y @ pair_weights))
        return {
            "score": compute_weighted_mean(scores, weights),
            "mean_absolute_error": compute_weighted_mean(absolute_errors, pair_weights),
            "spearman": (x * y) @ pair_weights / scale,
        }

    return compute_statistics


def _compute_centered_ranks(dense_ranks: Array, weights: Array) -> Array:
    """Convert dense ranks to weighted mid-ranks, minus their mean."""
    tie_weights = np.bincount(dense_ranks, weights)
    return (np.cumsum(tie_weights) - tie_weights / 2 - weights.sum() / 2)[dense_ranks]
