import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from bayesdrop._numerics import regression_vb as module
from bayesdrop._numerics.multivariate_normal import Normal
from bayesdrop._numerics.regression_vb import regression_vb
from bayesdrop.exceptions import ConvergenceWarning, UnsupportedModelError


def standard(size, diagonal):
    return Normal(np.zeros(size), np.ones(size) if diagonal else np.eye(size))


def correlated(size, rng):
    """A normal log density with strong correlations, its mean and its precision."""
    A = rng.normal(size=(3 * size, size)) + rng.normal(size=(3 * size, 1))
    mean, precision = rng.normal(size=size), A.T @ A
    return (
        lambda x: (-(x - mean) @ precision @ (x - mean) / 2, precision @ (mean - x)),
        mean,
        precision,
    )


@given(seed=st.integers(0, 10**6), size=st.sampled_from([1, 2, 7, 20]), diagonal=st.booleans())
def test_a_normal_posterior_is_found_exactly(seed, size, diagonal):
    rng = np.random.default_rng(seed)
    log_density, mean, precision = correlated(size, rng)
    fit = regression_vb(log_density, standard(size, diagonal), rng, tolerance=1e-3)
    sd = np.diag(precision) ** -0.5 if diagonal else np.diag(np.linalg.inv(precision)) ** 0.5
    np.testing.assert_allclose(fit.difference(Normal(mean, sd)), 0, atol=0.01)


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("size", [3, 250])
def test_a_skewed_posterior_gets_its_closed_form_optimum(size, diagonal):
    # For log τ with τ ~ Gamma(a, 1), the ELBO peaks at variance 1/a and mean log a − 1/2a.
    rng = np.random.default_rng(0)
    a = rng.uniform(3, 30, size)
    mix = np.eye(size) if diagonal else np.linalg.qr(rng.normal(size=(size, size)))[0]

    def log_density(x):
        u = mix @ x
        return a @ u - np.exp(u).sum(), (a - np.exp(u)) @ mix

    start = Normal(np.log(a) @ mix, 0.3 * standard(size, diagonal).factor)
    fit = regression_vb(log_density, start, rng)
    best = Normal((np.log(a) - 0.5 / a) @ mix, mix.T / np.sqrt(a))
    assert np.abs(start.difference(best)).max() > 0.15
    np.testing.assert_allclose(fit.difference(best), 0, atol=0.08)


@pytest.mark.slow
def test_a_large_diagonal_fit_needs_no_matrix(monkeypatch):
    monkeypatch.setattr(module, "MAX_SIZE_FOR_MATRICES", 20)
    monkeypatch.setattr(module, "linalg", None)
    rng = np.random.default_rng(0)
    log_density, mean, precision = correlated(30, rng)
    fit = regression_vb(log_density, standard(30, True), rng)
    np.testing.assert_allclose(
        fit.difference(Normal(mean, np.diag(precision) ** -0.5)), 0, atol=0.1
    )


@pytest.mark.parametrize("size", [5, 20])
def test_one_fresh_mask_for_each_pair_of_draws_is_enough(size):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, size))
    y = X[:, 0] + rng.normal(size=200)

    def resample():
        kept = X * (rng.random(X.shape) > 0.3) / 0.7
        return lambda w: (-np.sum((y - kept @ w) ** 2) / 2, (y - kept @ w) @ kept)

    precision = X.T @ X + 0.3 / 0.7 * np.diag(np.sum(X**2, axis=0))
    truth = Normal(np.linalg.solve(precision, X.T @ y), np.diag(np.linalg.inv(precision)) ** 0.5)
    fit = regression_vb(resample(), standard(size, False), rng, resample=resample)
    np.testing.assert_allclose(fit.difference(truth), 0, atol=0.1)


def test_stopping_short_warns():
    rng = np.random.default_rng(0)
    with pytest.warns(ConvergenceWarning, match="not settled after 1 rounds"):
        regression_vb(correlated(3, rng)[0], standard(3, False), rng, max_iterations=1)


def test_a_hard_boundary_is_refused():
    def half(x):
        return special.xlogy(1, x[0]), 1 / x

    with pytest.raises(UnsupportedModelError, match="hard boundary"):
        regression_vb(half, Normal(np.ones(1), np.ones(1)), np.random.default_rng(0))
