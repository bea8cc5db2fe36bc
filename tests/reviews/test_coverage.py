"""The coverage and the width of the corrected interval, by simulation."""

import numpy as np
import pytest
from evalr.core import FieldKind, VerdictField
from pytest import approx
from scipy.stats import binomtest

from tests.reviews.simulation import (
    QUALITY_FIELD,
    SCENARIOS,
    build_stratum,
    estimate_score,
    simulate_scenario,
)

LENIENT_SCENARIOS = ("20 points too generous", "The same, and wrong both ways")


def get_interval_width(result):
    return result.interval.high - result.interval.low


@pytest.mark.parametrize("name", LENIENT_SCENARIOS)
def test_interval_with_a_lenient_judge_covers_and_is_no_wider_than_labels_only(name):
    result = simulate_scenario(SCENARIOS[name], trial_count=1000)
    assert min(result.coverage, result.finite_population_coverage) >= 0.93
    assert result.judge_only_coverage == 0
    assert result.width <= result.labels_only_width
    assert abs(result.bias) < 0.01  # Estimating the weight adds a bias of order 1/n.


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in LENIENT_SCENARIOS])
def test_interval_covers_in_every_other_scenario(name):
    result = simulate_scenario(SCENARIOS[name], trial_count=1000 if name == "Useless" else 300)
    assert min(result.coverage, result.finite_population_coverage) >= 0.93


def test_interval_covers_the_mean_of_a_skewed_rating():
    rng, covered_count = np.random.default_rng(9), 0
    for _ in range(300):
        labels = rng.choice([1, 4, 5], 2000, p=[0.04, 0.06, 0.9])
        scores = np.clip(labels + rng.integers(0, 4, 2000), 1, 5)
        interval = estimate_score([build_stratum(labels, scores, 30)], QUALITY_FIELD).interval
        covered_count += interval.low <= 4.78 <= interval.high
    assert covered_count / 300 >= 0.95


@pytest.mark.parametrize("successes", [0, 1, 17, 39, 40])
def test_interval_with_a_constant_judge_equals_clopper_pearson(successes):
    result = estimate_score([build_stratum(np.arange(1000) < successes, np.ones(1000), 40)])
    assert result.mean == approx(successes / 40)
    expected = binomtest(successes, 40).proportion_ci()
    assert (result.interval.low, result.interval.high) == approx(tuple(expected))


def test_interval_with_full_agreement_allows_for_unsampled_errors():
    labels = np.arange(5000) % 5 < 3
    result = estimate_score([build_stratum(labels, labels * 1.0, 100)])
    error_bound = binomtest(0, 100).proportion_ci().high
    assert result.interval.low <= 0.6 - error_bound < 0.6 + error_bound <= result.interval.high


@pytest.mark.parametrize("false_positives_in_five", [0, 1, 2])
def test_labels_to_halve_halves_the_interval(false_positives_in_five):
    remainders = np.arange(20_000) % 5
    labels, scores = remainders < 3, (remainders < 3 + false_positives_in_five) * 1.0
    before = estimate_score([build_stratum(labels, scores, 100)])
    after = estimate_score([build_stratum(labels, scores, 100 + before.labels_to_halve)])
    assert get_interval_width(after) / get_interval_width(before) == approx(0.5, abs=0.03)
    assert estimate_score([build_stratum(labels[:120], scores[:120], 100)]).labels_to_halve is None


def test_interval_is_finite_contains_the_mean_and_respects_the_bounds():
    rng = np.random.default_rng(9)
    for _ in range(500):
        maximum = float(rng.choice([1e-30, 1, 7, 1e90]))
        lower, upper = [(0, maximum), (0, None), (None, None)][rng.integers(3)]
        field = VerdictField("x", FieldKind.NUMERIC, lower=lower, upper=upper)
        strata = []
        for size in rng.choice([1, 2, 25, 3000], rng.integers(1, 4)):
            fractions = rng.random((2, size)).round(rng.integers(3))
            labels, scores = maximum * fractions ** rng.choice([1, 50])
            sample_size = int(rng.choice([1, 25]))
            strata.append(build_stratum(labels, scores, sample_size, skipped=rng.random(25) < 0.1))
        result = estimate_score(strata, field)
        assert (result.mean is None) == (result.labels_needed > 0)
        if interval := result.interval:
            assert interval.low <= result.mean <= interval.high
            assert 0 < get_interval_width(result) < np.inf
            assert lower is None or lower <= interval.low
            assert upper is None or interval.high <= upper
