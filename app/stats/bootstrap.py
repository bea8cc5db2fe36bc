"""The percentile bootstrap over clusters of observations. It imports SciPy, which is slow.

A resample only changes the weights of the distinct observations, so a statistic is a function of
those weights, and costs far less than a pass over all observations.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from scipy import sparse, stats

from app.stats.interval import Interval

RESAMPLE_COUNT = 1000
MAX_BATCH_ELEMENTS = 1_000_000

type Array = np.ndarray[Any, Any]
type WeightedStatistics = Callable[[Array], dict[str, float]]
"""Computes named statistics from the weights of the distinct observations, in first-seen order."""


def compute_bootstrap_intervals(
    observations: Sequence[Hashable],
    clusters: Sequence[Hashable],
    compute_statistics: WeightedStatistics,
) -> dict[str, Interval]:
    """Return the 95% interval of each statistic, by resampling whole clusters with a fixed seed.

    `clusters` has the cluster of each observation. A statistic is omitted if it never varies, and
    all are if there are fewer than two clusters or distinct observations.
    """
    cluster_count = len(set(clusters))
    if cluster_count < 2 or len(set(observations)) < 2:
        return {}
    counts_by_cluster = sparse.csr_array(
        (np.ones(len(observations)), (encode_values(observations), encode_values(clusters)))
    )

    def compute_for_resample(cluster_indices: Array) -> Array:
        weights = counts_by_cluster @ np.bincount(cluster_indices, minlength=cluster_count)
        return np.array(list(compute_statistics(weights).values()))

    # A statistic, such as a correlation, may be undefined in a resample that has no variance.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        names = compute_statistics(counts_by_cluster @ np.ones(cluster_count)).keys()
        distribution = stats.bootstrap(
            (np.arange(cluster_count),),
            compute_for_resample,
            n_resamples=RESAMPLE_COUNT,
            batch=max(1, MAX_BATCH_ELEMENTS // cluster_count),
            vectorized=False,
            method="percentile",
            rng=0,
        ).bootstrap_distribution
        lows, highs = np.nanpercentile(distribution, [2.5, 97.5], axis=-1)
    return {
        name: Interval(float(low), float(high))
        for name, low, high in zip(names, lows, highs, strict=True)
        if low < high and not np.isclose(low, high, atol=0)
    }


def compute_mean_interval(values: Sequence[float], clusters: Sequence[Hashable]) -> Interval | None:
    """Return the 95% bootstrap interval of the mean of `values`, or `None` if it never varies."""
    distinct_values = np.array(list(dict.fromkeys(values)))
    intervals = compute_bootstrap_intervals(
        values, clusters, lambda weights: {"mean": compute_weighted_mean(distinct_values, weights)}
    )
    return intervals.get("mean")


def compute_weighted_mean(values: Array, weights: Array) -> float:
    """Return the weighted mean of `values`, which is NaN if all `weights` are zero."""
    return values @ weights / weights.sum()


def encode_values(values: Sequence[Hashable]) -> Array:
    """Replace each value with its index among the distinct values, in first-seen order."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(value, len(indices)) for value in values])
