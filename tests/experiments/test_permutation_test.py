"""Seeded simulations of the paired permutation test, on threads whose turns are correlated."""

import numpy as np
import pytest
from scipy.stats import permutation_test

from app.stats.interval import Interval
from app.stats.paired import (
    DECIMAL_PLACES,
    MIN_RESAMPLE_COUNT,
    SIGNIFICANCE_LEVEL,
    PairedTestResult,
    run_permutation_test,
)

TRIAL_COUNT = 300
SAMPLING_TOLERANCE = 2.5 * (SIGNIFICANCE_LEVEL * (1 - SIGNIFICANCE_LEVEL) / TRIAL_COUNT) ** 0.5


def simulate_ratings(rng, thread_sizes, repetitions=1):
    """Return each turn's mean rating from 1 to 5. Most of the variance is between threads."""
    thread_effects = np.repeat(rng.normal(size=len(thread_sizes)), thread_sizes)
    ratings = 3 + thread_effects + 0.4 * rng.normal(size=(repetitions, thread_sizes.sum()))
    return ratings.round().clip(1, 5).mean(axis=0)


def simulate_rare_failures(rng, thread_sizes, repetitions=1):
    """Return 1 for most turns, and 0 for the few with the lowest rating."""
    return (simulate_ratings(rng, thread_sizes, repetitions) > 1.5).astype(float)


def sum_by_thread(differences, thread_sizes):
    """Return each thread's sum of differences, and each thread's number of pairs."""
    thread_starts = np.cumsum(thread_sizes) - thread_sizes
    return np.add.reduceat(differences, thread_starts).tolist(), thread_sizes.tolist()


@pytest.mark.parametrize(
    ("thread_count", "simulate_scores", "test_count", "repetitions"),
    [
        (6, simulate_ratings, 1, 1),
        (20, simulate_ratings, 1, 1),
        (11, simulate_ratings, 1, 5),
        (11, simulate_rare_failures, 1, 1),
        (10, simulate_ratings, 4, 1),
    ],
)
def test_false_positive_rate_is_within_the_significance_level(
    thread_count, simulate_scores, test_count, repetitions
):
    rng = np.random.default_rng(thread_count)
    false_positive_count = 0
    for _ in range(TRIAL_COUNT):
        sizes = rng.geometric(0.25, thread_count)
        results = []
        for _ in range(test_count):
            differences = simulate_scores(rng, sizes, repetitions) - simulate_scores(rng, sizes)
            clusters = sum_by_thread(differences, sizes)
            results.append(run_permutation_test(*clusters, test_count=test_count))
        false_positive_count += any(result.p_value <= SIGNIFICANCE_LEVEL for result in results)
        for interval, p_value in results:
            assert (p_value <= SIGNIFICANCE_LEVEL) != (interval.low <= 0 <= interval.high)
    assert false_positive_count / TRIAL_COUNT <= SIGNIFICANCE_LEVEL + SAMPLING_TOLERANCE


def test_interval_covers_a_true_difference_and_excludes_zero():
    rng = np.random.default_rng(1)
    covered_count = detected_count = 0
    for _ in range(TRIAL_COUNT):
        sizes = rng.geometric(0.25, 12)
        differences = np.repeat(rng.normal(-1.5, 1, len(sizes)), sizes)
        interval = run_permutation_test(*sum_by_thread(differences, sizes)).interval
        covered_count += interval.low <= -1.5 <= interval.high
        detected_count += interval.high < 0
    assert covered_count / TRIAL_COUNT >= 1 - SIGNIFICANCE_LEVEL - SAMPLING_TOLERANCE
    assert detected_count / TRIAL_COUNT > 0.9


@pytest.mark.parametrize("thread_count", [6, 12, 13, 40, 400])
@pytest.mark.parametrize("repetitions", [1, 3])
def test_p_value_equals_scipys(thread_count, repetitions):
    rng = np.random.default_rng(thread_count)
    sizes = rng.geometric(0.25, thread_count)
    differences = simulate_ratings(rng, sizes, repetitions) - simulate_ratings(rng, sizes)
    sums, pair_counts = sum_by_thread(differences.round(DECIMAL_PLACES), sizes)
    expected = permutation_test(
        (np.round(np.multiply(sums, repetitions)),),  # Integers, so that SciPy detects every tie.
        np.sum,
        permutation_type="samples",
        n_resamples=MIN_RESAMPLE_COUNT,
        rng=0,
    )
    assert run_permutation_test(sums, pair_counts).p_value == expected.pvalue


def test_constant_difference_gives_a_point_interval_and_the_exact_p_value():
    constant = run_permutation_test([-4, -8, -4, -4, -4, -12], [1, 2, 1, 1, 1, 3])
    assert constant == PairedTestResult(Interval(-4, -4), p_value=2 / 2**6)
    assert run_permutation_test([0] * 6, [1] * 6) == PairedTestResult(Interval(0, 0), p_value=1)


def test_too_few_clusters_give_no_result_for_any_number_of_pairs():
    assert run_permutation_test([-400] * 5, [100] * 5) is None
    assert run_permutation_test([-4] * 7, [1] * 7, test_count=4) is None


def test_result_is_deterministic():
    sums = np.random.default_rng(0).normal(size=40).tolist()
    assert run_permutation_test(sums, [1] * 40) == run_permutation_test(sums, [1] * 40)


def test_rounded_thirds_tie_like_exact_ones():
    numerators = [-1, -1, 2, 2, 2, 3, 3, 4]
    thirds = [round(numerator / 3, DECIMAL_PLACES) for numerator in numerators]
    expected = run_permutation_test(numerators, [1] * 8).p_value
    assert run_permutation_test(thirds, [1] * 8).p_value == expected
