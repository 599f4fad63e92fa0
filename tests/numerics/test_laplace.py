import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

from bayesdrop._numerics.laplace import laplace
from bayesdrop._numerics.multivariate_normal import Normal
from bayesdrop.exceptions import ConvergenceWarning, UnsupportedModelError


def logistic(X, y, prior_sd):
    def log_density(w):
        h = X @ w
        value = y @ h - np.logaddexp(0, h).sum() - 0.5 * np.sum((w / prior_sd) ** 2)
        return value, X.T @ (y - special.expit(h)) - w / prior_sd**2

    return log_density


@given(seed=st.integers(0, 10**6), decades=st.integers(0, 8), shift=st.sampled_from([0, 2000]))
def test_the_fit_does_not_depend_on_units_or_origins(seed, decades, shift):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(200), rng.normal(size=(200, 3))])
    y = rng.random(200) < special.expit(X @ [0.3, 1, -1, 0])
    plain = logistic(X, y, 3.0)
    mode = optimize.root(lambda w: plain(w)[1], np.zeros(4)).x
    p = special.expit(X @ mode)
    precision = X.T * (p * (1 - p)) @ X + np.eye(4) / 9
    change = np.eye(4)
    change[0, 1] = shift  # as a calendar year does to the intercept
    change = change * 10.0 ** rng.uniform(-decades, decades, 4)

    def rescaled(u):
        value, gradient = plain(change @ u)
        return value, gradient @ change

    fit = laplace(rescaled, np.zeros(4))
    error, factor = change @ fit.mean - mode, change @ fit.factor
    assert error @ precision @ error < 2e-3**2
    np.testing.assert_allclose(factor.T @ precision @ factor, np.eye(4), atol=2e-3)


def test_the_diagonal_form_is_the_mean_field_optimum_of_a_normal():
    precision = np.array([[4e6, 1.5], [1.5, 1e-6]])
    centre = np.array([1.0, -5e3])

    def log_density(x):
        return -0.5 * (x - centre) @ precision @ (x - centre), precision @ (centre - x)

    fit = laplace(log_density, np.zeros(2), diagonal=True)
    np.testing.assert_allclose(fit.sd, np.diag(precision) ** -0.5, rtol=1e-5)
    np.testing.assert_allclose((fit.mean - centre) / fit.sd, 0, atol=0.01)


def test_a_start_on_a_saddle_is_left():
    def double_well(x):
        value = -((x[0] ** 2 - 1) ** 2) - x[1] ** 2 / 2
        return value, np.array([-4 * x[0] * (x[0] ** 2 - 1), -x[1]])

    fit = laplace(double_well, np.zeros(2))
    np.testing.assert_allclose(np.abs(fit.mean), [1, 0], atol=1e-3)
    np.testing.assert_allclose(fit.sd, [8**-0.5, 1], rtol=1e-3)


def test_the_search_backs_away_from_where_the_density_is_undefined():
    def gamma(x):
        return (2 * np.log(x[0]) - 1e5 * x[0], 2 / x - 1e5) if x[0] > 0 else (-np.inf, x * np.nan)

    fit = laplace(gamma, np.array([0.5]))
    np.testing.assert_allclose([fit.mean[0], fit.sd[0]], [2e-5, 2**0.5 * 1e-5], rtol=2e-3)


@pytest.mark.parametrize(
    "log_density",
    [
        lambda x: (-(x[0] ** 2), np.array([-2 * x[0], 0.0])),
        lambda x: (x[1] - x[0] ** 2, np.array([-2 * x[0], 1.0])),
        lambda x: (-(x.sum() ** 2), np.full(2, -2 * x.sum())),
    ],
    ids=["flat", "unbounded", "ridge"],
)
def test_a_density_with_no_peak_is_refused(log_density):
    with pytest.raises(UnsupportedModelError, match="no smooth peak"):
        laplace(log_density, np.ones(2))


def test_stopping_short_warns():
    def inconsistent(x):  # The gradient promises a rise that the value never delivers.
        return -0.5 * x @ x, 1 - x

    with pytest.warns(ConvergenceWarning, match="short of it"):
        laplace(inconsistent, np.zeros(2))


def test_an_impossible_start_is_refused():
    with pytest.raises(ValueError, match="starting point"):
        laplace(lambda x: (-np.inf, x), np.zeros(1))


@pytest.mark.parametrize("factor", [np.array([2.0, 0.5]), np.array([[2.0, 1.0], [0.0, 0.5]])])
def test_draws_have_the_stated_moments_and_densities(factor):
    normal = Normal(np.array([1.0, -1.0]), factor)
    covariance = np.diag(factor**2) if factor.ndim == 1 else factor @ factor.T
    points, log_q = normal.draw(40_000, np.random.default_rng(0))
    np.testing.assert_allclose(np.cov(points.T), covariance, rtol=0.05, atol=0.02)
    np.testing.assert_allclose(normal.sd**2, np.diag(covariance))
    centred = points - normal.mean
    np.testing.assert_allclose(
        log_q, -0.5 * np.sum(centred @ np.linalg.inv(covariance) * centred, 1)
    )
