"""The log density, its mode and Laplace's approximation, against brute force."""

import itertools

import numpy as np
import pytest
from scipy import optimize, sparse, special

import bayesdrop as bd
from bayesdrop._families.family import FAMILIES
from bayesdrop._families.softmax import LargestApart, expected_log_softmax
from bayesdrop._kernel.terms import Terms
from bayesdrop._regression.design import row_blocks as rows
from bayesdrop._regression.drawing import laplace_draws as laplace
from bayesdrop._regression.drawing import row_sample
from bayesdrop._regression.fitting import mode
from bayesdrop._regression.fitting.objective import LogPosterior
from bayesdrop.exceptions import ConvergenceWarning
from tests.builders.data import frame, table
from tests.oracles import expectation, numerical_gradient

NOT_NORMAL = [name for name, family in FAMILIES.items() if not family.conjugate]


def density_of(X, y, family, rate=0.3, **arguments):
    glm = bd.GLM(X, y, family=family, rate=rate, **arguments)
    return LogPosterior(glm._problem, glm._shrinkage)


def differences(function, point, step=1e-5):
    axes = step * np.eye(len(point))
    return np.array([function(point + e) - function(point - e) for e in axes]) / (2 * step)


@pytest.mark.parametrize("family", NOT_NORMAL)
def test_gradient_and_mode(family, monkeypatch):
    monkeypatch.setattr(rows, "_BLOCK_VALUES", 1)
    monkeypatch.setattr(rows, "_FEWEST_BLOCK_ROWS", 25)
    X, y, arguments = frame(family)
    density = density_of(X.assign(dose=X.dose * 1e6, year=X.year / 5), y, family, **arguments)
    peak = mode.fit_mode(density).point
    point = density.start + 0.3 * np.random.default_rng(0).normal(size=len(density.start))
    expected = differences(lambda x: density(x).value, point)
    np.testing.assert_allclose(density(point).gradient, expected, atol=1e-3)

    def loss(x):
        value, gradient, *_ = density(x)
        return -value, -gradient

    other = optimize.minimize(loss, density.start, jac=True, method="BFGS", tol=1e-7)
    np.testing.assert_allclose(peak, other.x, atol=1e-3)


@pytest.fixture
def _at_the_mode(monkeypatch):
    monkeypatch.setattr(laplace, "centred", lambda density, peak: (density, peak))


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in NOT_NORMAL if name != "student_t"])
@pytest.mark.parametrize("rate", [0, 0.3])
def test_under_the_centred_normal_the_gradient_averages_to_zero(family, rate, monkeypatch):
    monkeypatch.setattr(laplace, "pareto_draws", lambda *sizes: 40)
    X, y, arguments = table(family, rows=80)
    density = density_of(X, y, family, rate, **arguments)
    points = laplace.draw_laplace(density, 20_000, np.random.default_rng(0)).points
    centre, factor = points.mean(axis=0), np.linalg.cholesky(np.cov(points.T))
    # These points have the normal's first three moments, so the gradients' mean needs no more.
    steps = np.sqrt(len(centre)) * np.vstack([factor.T, -factor.T])
    gradient = density.at_many(centre + steps).gradient.mean(axis=0) @ factor
    # In sds, for the coefficients. Several classes' noises are taken as independent.
    assert np.abs(gradient[: 4 * density.likelihood.outputs]).max() < 0.15


@pytest.mark.slow
@pytest.mark.usefixtures("_at_the_mode")
@pytest.mark.parametrize("family", NOT_NORMAL)
@pytest.mark.parametrize("rate", [0, 0.3])
def test_laplace_has_the_inverse_hessian_as_covariance(family, rate):
    X, y, arguments = table(family, rows=80)
    density = density_of(X, y, family, rate, **arguments)
    peak, count = mode.fit_mode(density).point, 20_000
    hessian = -differences(lambda x: density(x).gradient, peak)
    draws = laplace.draw_laplace(density, count, np.random.default_rng(0))
    standard = (draws.points - peak) @ np.linalg.cholesky((hessian + hessian.T) / 2)
    assert draws.hessian == "exact"
    assert np.abs(standard.T @ standard / count - np.eye(len(peak))).max() < 5 * np.sqrt(2 / count)


@pytest.mark.slow
@pytest.mark.usefixtures("_at_the_mode")
@pytest.mark.parametrize("family", ["bernoulli", "negative_binomial"])
def test_row_curvature_is_near_the_exact_hessian(family, monkeypatch):
    rng = np.random.default_rng(0)
    X = sparse.random_array((150, 250), density=0.05, rng=rng, format="csr")
    density = density_of(X, rng.integers(2, size=150), family, prior_scale=1.0)
    exact = laplace.draw_laplace(density, 4000, rng)
    monkeypatch.setattr(laplace, "MOST_FOR_EXACT_HESSIAN", 10)
    rough = laplace.draw_laplace(density, 4000, rng)
    assert (exact.hessian, rough.hessian) == ("exact", "row curvature")
    np.testing.assert_allclose(rough.points.std(axis=0), exact.points.std(axis=0), rtol=0.1)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_a_sample_of_rows_gives_the_hessian_and_the_ratios_of_all(family, monkeypatch):
    X, y, arguments = table(family, rows=50_000)
    rare = np.isin(np.arange(len(y)), np.argsort(y)[:4])  # All agree, so its posterior is skewed.
    density = density_of(np.column_stack([X, rare]), y, family, **arguments)
    monkeypatch.setattr(laplace, "pareto_draws", lambda *sizes: 40)
    rough = laplace.draw_laplace(density, 2000, np.random.default_rng(0))
    monkeypatch.setattr(row_sample, "_LEAST_SAVING", np.inf)
    exact = laplace.draw_laplace(density, 2000, np.random.default_rng(0))
    assert (exact.hessian, rough.hessian) == ("exact", "sampled rows")
    # A mean of 10,000 rows errs by 1%, so three errors in the whole Hessian move an sd by 1.5%.
    np.testing.assert_allclose(rough.points.std(axis=0), exact.points.std(axis=0), rtol=0.015)
    assert np.std(rough.log_ratios - exact.log_ratios) < 0.1 + 0.1 * np.std(exact.log_ratios)


def test_the_iterative_guide_reaches_the_same_mode(monkeypatch):
    X, y, _ = frame("bernoulli")
    density = density_of(X, y, "bernoulli")
    full = mode.fit_mode(density).point
    monkeypatch.setattr(mode, "_WIDEST_FACTORISED", 0)
    assert np.abs((mode.fit_mode(density).point - full) / density.prior_sd).max() < 1e-3


def test_stopping_short_warns(monkeypatch):
    monkeypatch.setattr(mode, "_MOST_STEPS", 1)
    X, y, _ = table("poisson")
    with pytest.warns(ConvergenceWarning, match="stopped short"):
        mode.fit_mode(density_of(X, y, "poisson"))
    with pytest.warns(ConvergenceWarning, match="search's fits"):
        bd.GLM(X, y, family="poisson", prior="normal")


@pytest.mark.parametrize("size", [0.2, 1.0])
def test_categorical_approximation_against_enumeration(size):
    rng = np.random.default_rng(0)
    Z, w, y = rng.normal(size=(200, 8)), size * rng.normal(size=(8, 4)), rng.integers(4, size=200)
    exact = 0.0
    for mask in map(np.array, itertools.product([0, 1], repeat=8)):
        log_p = special.log_softmax(Z * mask / 0.7 @ w, axis=1)[np.arange(200), y]
        exact += np.prod(np.where(mask, 0.7, 0.3)) * log_p
    found = expected_log_softmax(y, Z @ w, Terms.build(Z, 0.3), w, np.ones(200)).rows
    plain = expected_log_softmax(y, Z @ w, None, w, np.ones(200)).rows
    # It is an approximation: what is asked is that it capture most of dropout's effect.
    assert np.abs(found - exact).mean() < np.abs(plain - exact).mean() / 5
    apart = LargestApart.of(Terms.build(Z, 0.3), w)
    better = expected_log_softmax(y, Z @ w, apart, w, np.ones(200)).rows
    assert np.abs(better - exact).mean() < np.abs(found - exact).mean()


@pytest.mark.parametrize(("count", "size"), [(20, 8), (200, 24), (500, 56), (5000, 64)])
def test_a_very_wide_matrix_is_cut_into_whole_tiles_and_no_block_is_much_of_it(count, size):
    sizes = rows.Rows.split(np.broadcast_to(0.0, (count, 100_000))).sizes
    assert (set(sizes[:-1]), sum(sizes)) == ({size}, count)


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
def test_a_softmax_of_two_terms_a_row_is_enumerated_and_has_its_own_gradient(as_matrix):
    rng, rates = np.random.default_rng(0), np.array([0.05, 0.3, 0.5, 0.8])
    Z = rng.permuted(rng.normal(size=(30, 4)) * (np.arange(4) < np.arange(30)[:, None] % 5), axis=1)
    w, y, weights = 3 * rng.normal(size=(4, 3)), rng.integers(3, size=30), rng.random(30)
    terms = LargestApart.of(Terms.build(as_matrix(Z), rates), w)

    def at(w):
        return expected_log_softmax(y, Z @ w, terms, w, weights)

    exact = expectation(lambda z: special.log_softmax(Z * z @ w, axis=1)[np.arange(30), y], rates)
    is_short = np.count_nonzero(Z, axis=1) <= 2
    # All that is left is the variance that keeps the covariance regular.
    np.testing.assert_allclose(at(w).rows[is_short], exact[is_short], atol=0.005 / 2)
    gradient = Z.T @ (weights[:, None] * at(w).d_mu) + at(w).d_w
    wanted = numerical_gradient(lambda w: weights @ at(w).rows, w)
    np.testing.assert_allclose(gradient, wanted, atol=1e-7)


def test_equal_columns_keep_equal_coefficients_in_a_softmax():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))[:, [0, 1, 1]]
    y = np.argmax(
        np.outer(X[:, 0], [4, -4, 0]) + np.outer(X[:, 1], [1, 1, -2]) + rng.gumbel(size=(100, 3)), 1
    )
    glm = bd.GLM(X, y, family="categorical", rate=0.3)
    density = LogPosterior(glm._problem, glm._shrinkage)
    w = density.likelihood.split(mode.fit_mode(density).point)[0][1:]
    np.testing.assert_allclose(w[1], w[2], rtol=1e-6)
    assert density.likelihood.problem.pilot is not None
