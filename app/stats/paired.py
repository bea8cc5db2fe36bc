"""A paired permutation test for clustered differences, and its confidence interval.

The pairs of one cluster, such as the turns of one thread, are not independent, so their differences
change sign together. The test is exact for any number of clusters and any distribution, whereas a
bootstrap or a t-test is overconfident on few clusters or on rare differences.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from app.stats.interval import Interval

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SIGNIFICANCE_LEVEL = 0.05
"""The highest probability that any of several tests reports a difference where there is none."""

DECIMAL_PLACES = 12
"""Mean differences are rounded to this precision, so that rounding errors hide no tie."""

MIN_RESAMPLE_COUNT = 4999
_RESAMPLE_BATCH_SIZE = 500


class PairedTestResult(NamedTuple):
    """The interval and the p-value of a mean difference. They agree on whether 0 is rejected."""

    interval: Interval
    p_value: float


def compute_min_cluster_count(test_count: int) -> int:
    """Return the fewest clusters with which one of `test_count` tests can be significant."""
    return math.ceil(math.log2(2 * max(test_count, 1) / SIGNIFICANCE_LEVEL))


def run_permutation_test(
    difference_sums: Sequence[float], pair_counts: Sequence[int], *, test_count: int = 1
) -> PairedTestResult | None:
    """Test whether the mean paired difference is 0, or return `None` for too few clusters.

    Each cluster contributes the sum of its differences and its number of pairs. The result is
    two-sided, deterministic, and Bonferroni-corrected for `test_count` simultaneous tests. The
    function is CPU-bound, so call it off the event loop.
    """
    if len(difference_sums) < compute_min_cluster_count(test_count):
        return None
    if not any(difference_sums):
        return PairedTestResult(Interval(0.0, 0.0), p_value=1.0)
    import numpy as np

    clusters = np.array([difference_sums, pair_counts], dtype=float)
    resample_count = max(MIN_RESAMPLE_COUNT, round(10 * test_count / SIGNIFICANCE_LEVEL))
    is_exhaustive = 2 ** len(difference_sums) <= resample_count
    batches = (
        [_enumerate_flips(len(difference_sums))]
        if is_exhaustive
        else _sample_flips(len(difference_sums), resample_count)
    )
    flipped_sums, flipped_counts = np.concatenate(
        [(flips[:, np.newaxis] * clusters).sum(axis=-1) for flips in batches]
    ).T

    # A resample is below the observed result if the mean of the clusters that it flips is positive.
    has_flips = flipped_counts > 0
    means = np.sort(flipped_sums[has_flips] / flipped_counts[has_flips]).round(DECIMAL_PLACES)
    means += 0.0  # Turns -0.0 into 0.0.
    # A random sample of the resamples must also count the observed signs.
    total_count = len(flipped_sums) + (0 if is_exhaustive else 1)
    tail_count = total_count - int(max((means > 0).sum(), (means < 0).sum()))
    p_value = 2 * tail_count / total_count

    # The interval holds each difference that the test would not reject. A resample changes tails
    # where the difference equals its mean (Hartigan, 1969).
    excluded_count = max(int((len(means) + 1) * SIGNIFICANCE_LEVEL / test_count / 2) - 1, 0)
    interval = Interval(float(means[excluded_count]), float(means[-1 - excluded_count]))
    return PairedTestResult(interval, min(p_value * test_count, 1.0))


def _enumerate_flips(cluster_count: int) -> NDArray[np.int64]:
    """Return one row for each subset of the clusters, with 1 for a cluster whose sign flips."""
    import numpy as np

    return (np.arange(2**cluster_count)[:, np.newaxis] >> np.arange(cluster_count)) & 1


def _sample_flips(cluster_count: int, resample_count: int) -> Iterator[NDArray[np.int64]]:
    """Yield batches of random flips: those of SciPy's `permutation_test` with `rng=0`."""
    import numpy as np

    rng = np.random.default_rng(0)
    for start in range(0, resample_count, _RESAMPLE_BATCH_SIZE):
        batch_size = min(_RESAMPLE_BATCH_SIZE, resample_count - start)
        yield rng.permuted(np.tile([0, 1], (batch_size, cluster_count, 1)), axis=-1)[..., 0]
