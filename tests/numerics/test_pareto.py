import numpy as np
import pytest

from bayesdrop._numerics.pareto import pareto_k, report_pareto_k
from bayesdrop.exceptions import ApproximationWarning


@pytest.mark.parametrize("k", [0.2, 0.5, 1.0])
def test_k_recovers_the_tail_of_pareto_ratios(k):
    log_ratios = k * np.random.default_rng(0).exponential(size=100_000)
    # The fit uses 3 √n ratios, and its standard error is (1 + k) over the root of that.
    assert pareto_k(log_ratios - 1e4) == pytest.approx(k, abs=3 * (1 + k) / 948**0.5)


def test_an_exact_approximation_has_no_tail_and_no_warning():
    rounding = 1e-9 * np.random.default_rng(0).standard_cauchy(2000)
    assert report_pareto_k(rounding - 50, "laplace") == 0


@pytest.mark.parametrize(
    "log_ratios",
    [
        1.5 * np.random.default_rng(0).exponential(size=2000),
        1e5 * np.random.default_rng(0).normal(size=2000),
        30 * np.random.default_rng(0).normal(size=40),
        np.where(np.arange(2000) < 1500, np.nan, 0.0),
    ],
    ids=["heavy", "one draw holds all the weight", "only a pilot", "mostly impossible"],
)
def test_a_poor_approximation_warns(log_ratios):
    with pytest.warns(ApproximationWarning, match="'advi'.*Pareto k"):
        assert report_pareto_k(log_ratios, "advi") > 0.7


def test_a_slight_skew_about_the_right_centre_is_no_heavy_tail():
    z = np.random.default_rng(0).normal(size=2000)
    assert report_pareto_k(0.02 * (z**3 - 3 * z), "laplace") < 0.2
