"""The intervals of the measures' rates."""

import pytest
from scipy.stats import binomtest

from app.stats.proportions import compute_clopper_pearson_interval


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (5, 5), (3, 10), (480, 1000)])
def test_clopper_pearson_interval_equals_scipy(successes, trials):
    expected = binomtest(successes, trials).proportion_ci()
    assert compute_clopper_pearson_interval(successes, trials) == pytest.approx(expected)
