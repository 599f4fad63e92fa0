"""Every form of the conjugate fit against the formula, written out densely."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import bayesdrop as bd
from bayesdrop._families.family import FAMILIES
from bayesdrop._families.normal import sigma_rate
from bayesdrop._families.response import Response
from bayesdrop._regression.design import row_blocks as rows
from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.fitting import conjugate
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.shrinkage import shrinkage_of
from bayesdrop._regression.model.blocks import Features, Predictor
from bayesdrop._regression.model.problem import Problem
from bayesdrop._regression.model.setting import Setting
from bayesdrop._regression.precision import tall as precision
from bayesdrop._regression.precision import wide
from bayesdrop.exceptions import ConvergenceWarning

RATE, SCALE = 0.3, 0.7
FORMS = [precision.Tall, wide.Wide, wide.Iterative]


def make_data(n=30, d=8):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.3)
    X[:, 0] = 50 + rng.normal(size=n)
    X[:, 2:5] = np.eye(3)[rng.integers(3, size=n)]
    entries = np.r_[0, 1, 2, 2, 2, 3 + np.arange(d - 5)]
    return X, X[:, 0] - X[:, 3] + rng.normal(size=n), entries


def make_fit(X, y, entries, monkeypatch, form, weights=None):
    monkeypatch.setattr(rows, "_BLOCK_VALUES", 1)
    monkeypatch.setattr(rows, "_FEWEST_BLOCK_ROWS", 7)
    monkeypatch.setattr(Problem, "form", form)
    weights = np.ones(len(y)) if weights is None else weights
    design = Design.build(X, "median", entries, weights)
    predictor = Predictor(Features(design, entries))
    response = Response(y, weights, 0 * y)
    problem = Problem(FAMILIES["normal"], response, predictor, design, 10, np.minimum(weights, 1))
    return problem, Conjugate(problem, shrinkage_of(problem, Setting(rate=RATE, prior_scale=SCALE)))


def formula(X, y, entries, center):
    """A, D and the centred response."""
    Z = X - center
    D = np.diag(np.r_[1e-4, np.full(X.shape[1], SCALE**-2)])
    D[1:, 1:] += 0.3 / 0.7 * (Z.T @ Z) * (entries[:, None] == entries)
    return np.c_[np.ones(len(y)), X - X.mean(axis=0)], D, y - y.mean()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("d", [8, 45])
def test_posterior_equals_the_formula(form, hold, d, monkeypatch):
    X, y, entries = make_data(d=d)
    problem, fit = make_fit(hold(X), y, entries, monkeypatch, form)
    A, D, target = formula(X, y, entries, problem.design.center)
    full = A.T @ A + D
    mean = np.linalg.solve(full, A.T @ target)
    np.testing.assert_allclose(fit.mean - np.eye(d + 1)[0] * y.mean(), mean, atol=1e-5)
    rate = sigma_rate(problem.response) + (target @ target - mean @ full @ mean) / 2
    np.testing.assert_allclose([fit.shape, fit.rate], [15.5, rate], rtol=1e-7)

    count = 5000
    draws, lengths = fit.precision.draw(count, np.random.default_rng(1))
    standard = draws @ np.linalg.cholesky(full)
    np.testing.assert_allclose(lengths, np.sum(standard**2, axis=1), rtol=1e-6)
    assert np.abs(standard.T @ standard / count - np.eye(d + 1)).max() < 5 * np.sqrt(2 / count)


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_leave_one_out_equals_refits_at_the_same_penalty(form, hold, monkeypatch):
    X, y, entries = make_data()
    problem, fit = make_fit(hold(X), y, entries, monkeypatch, form)
    A, D, target = formula(X, y, entries, problem.design.center)
    errors, variances = [], []
    for i, a in enumerate(A):
        rest = np.arange(len(y)) != i
        covariance = np.linalg.inv(A[rest].T @ A[rest] + D)
        errors.append((target[i] - a @ covariance @ A[rest].T @ target[rest]) ** 2)
        variances.append(1 + a @ covariance @ a)
    errors = np.array(errors)
    np.testing.assert_allclose(fit.loo_errors() ** 2, errors, rtol=1e-6)
    assert fit.calibrated_variance() == pytest.approx(np.mean(errors / variances))


@pytest.mark.parametrize("form", FORMS)
def test_variance_at_new_rows_and_mean_leverage(form, monkeypatch):
    X, y, entries = make_data(n=300, d=60)
    problem, fit = make_fit(sparse.csr_array(X), y, entries, monkeypatch, form)
    A, D, _ = formula(X, y, entries, problem.design.center)
    leverage = np.sum(A @ np.linalg.inv(A.T @ A + D) * A, axis=1)
    # The iterative form estimates these from 64 draws and from 4 probes.
    sampled = form is wide.Iterative
    found = fit.precision.predictor_variance()(X[:20])
    np.testing.assert_allclose(found, leverage[:20], rtol=4 * np.sqrt(2 / 64) if sampled else 1e-6)
    error = 4 * np.sqrt(2 / (4 * leverage.sum())) if sampled else 1e-6
    assert fit.precision.mean_leverage() == pytest.approx(leverage.mean(), rel=error)


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_weight_counts_rows(form, monkeypatch):
    X, y, entries = make_data()
    counts = np.random.default_rng(2).integers(1, 4, len(y))
    _, weighted = make_fit(X, y, entries, monkeypatch, form, counts.astype(float))
    _, repeated = make_fit(X.repeat(counts, 0), y.repeat(counts), entries, monkeypatch, form)
    np.testing.assert_allclose(weighted.mean, repeated.mean, atol=1e-7)
    np.testing.assert_allclose(weighted.loo_errors().repeat(counts), repeated.loo_errors(), 1e-6)


def test_pooled_leverage_agrees_with_each_rows_own(monkeypatch):
    X, y, entries = make_data(n=12_000)
    _, pooled = make_fit(X, y, entries, monkeypatch, precision.Tall)
    monkeypatch.setattr(conjugate, "_MANY_ROWS", 10**6)
    _, own = make_fit(X, y, entries, monkeypatch, precision.Tall)
    nats = len(y) * np.log(pooled.typical_error() / np.sqrt(np.mean(own.loo_errors() ** 2)))
    assert 0 < abs(nats) < 0.5


@pytest.mark.parametrize("options", [{}, {"cv": 5}, {"prior": "sparse"}])
@pytest.mark.filterwarnings("error")
def test_a_fold_may_train_on_a_constant_response(options):
    X, *_ = make_data()
    glm = bd.GLM(X, np.eye(len(X))[0], **options)
    assert np.isfinite(glm.rate_selection.table["elpd"]).all()


def test_unconverged_conjugate_gradients_warn(monkeypatch):
    monkeypatch.setattr(wide, "_CG_STEPS", 2)
    with pytest.warns(ConvergenceWarning, match="Conjugate gradients"):
        make_fit(*make_data(), monkeypatch, wide.Iterative)


@given(st.integers(0, 10**6), st.integers(1, 25), st.floats(0.05, 1))
def test_centres_and_scales_do_not_depend_on_how_rows_are_held(seed, n, density):
    rng = np.random.default_rng(seed)
    X = rng.integers(-2, 4, (n, 4)) * (rng.random((n, 4)) < density) * 1.0
    X[:, 0] = X[:, 0] > 0
    counts = rng.integers(1, 4, n)
    repeated = X.repeat(counts, axis=0)
    plain = Design.build(repeated)
    np.testing.assert_array_equal(plain.center, np.median(repeated, axis=0))
    assert plain.scale[0] == pytest.approx(1)
    for hold in (np.asarray, sparse.csr_array):
        other = Design.build(hold(X), weights=counts * 1.0)
        np.testing.assert_array_equal(other.center, plain.center)
        np.testing.assert_allclose(other.scale, plain.scale)
        np.testing.assert_allclose(other.mean, repeated.mean(axis=0), atol=1e-12)
    varies = np.ptp(X, axis=0) > 0
    moved = Design.build(7 - 3 * repeated)
    np.testing.assert_allclose(moved.scale[varies], 3 * plain.scale[varies])


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_row_of_slight_weight_or_none_spoils_no_leverage_or_draw(form):
    X, _, entries = make_data(d=45)
    weights = np.r_[0.0, 10.0 ** -np.arange(len(X) - 1)]
    design = Design.build(X, "median", entries)
    curvature = precision.Curvature(design, weights)
    found = form(curvature, np.zeros(45), np.full(46, SCALE))
    A = np.c_[np.ones(len(X)), X - X.mean(axis=0)]
    covariance = np.linalg.inv(A.T * weights @ A + np.eye(46) / SCALE**2)
    np.testing.assert_allclose(found.leverage(), np.sum(A @ covariance * A, axis=1), rtol=1e-9)
    draws, _ = found.draw(5000, np.random.default_rng(0))
    np.testing.assert_allclose(draws.var(axis=0), np.diag(covariance), rtol=5 * np.sqrt(2 / 5000))
