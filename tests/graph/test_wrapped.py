"""Truncated, censored, mixed and hurdle likelihoods, at extreme parameters, against enumeration."""

import warnings
from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bayesdrop as bd
from bayesdrop._graph.expectations.kernel_op import RowMeans
from bayesdrop._graph.expectations.rowwise.stable import stabilised
from bayesdrop._kernel import reference
from bayesdrop.exceptions import ApproximationWarning
from tests.oracles import (
    all_masks,
    expectation,
    interpreted,
    numerical_gradient,
    rows_and_gradient,
)

ROWS, RATES = 6, np.array([0.05, 0.1, 0.3, 0.3, 0.5, 0.8])
REAL, POSITIVE = np.array([0.3, -1, 2, 0, 1.5, -0.4]), np.array([0.3, 1, 2, 0.1, 4, 0.7])
COUNTS, SPENT = np.array([0, 3, 0, 1, 7, 2]), np.array([0, 1, 2, 0, 4, 0.7])
normal, below = stats.norm.logpdf, special.log_ndtr


def log1mexp(x):
    return np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def between(log_cdf, low, high):
    """The log probability of an interval, for a law that is symmetric about 0."""
    low, high = np.where(low > 0, -high, low), np.where(low > 0, -low, high)
    return log_cdf(high) + log1mexp(log_cdf(low) - log_cdf(high))


def logistic(y, h, k):
    return special.log_expit((y - h) / k) + special.log_expit((h - y) / k) - np.log(k)


def poisson(y, h):
    return y * h - np.exp(h) - special.gammaln(y + 1)


def negative_binomial(y, h, k):
    ways = special.gammaln(y + k) - special.gammaln(k) - special.gammaln(y + 1)
    return ways + k * special.log_expit(np.log(k) - h) + y * special.log_expit(h - np.log(k))


def hurdle(y, positive):
    return np.where(y == 0, np.log(0.3), np.log(0.7) + positive)


def mixed(*components):
    return special.logsumexp(np.broadcast_arrays(*components), axis=0)


def truncated(dist, low, high):
    return lambda h, k, **y: pm.Truncated("y", dist(h, k), low, high, **y)


def censored(dist, low, high):
    return lambda h, k, **y: pm.Censored("y", dist(h, k), low, high, **y)


# name -> (its PyMC spelling, its log density, observations), where k is a scale or a dispersion
CASES = {
    "normal above -20": (
        truncated(pm.Normal.dist, -20, None),
        lambda y, h, k: normal(y, h, k) - below((h + 20) / k),
        REAL,
    ),
    "normal below 2": (
        truncated(pm.Normal.dist, None, 2),
        lambda y, h, k: normal(y, h, k) - below((2 - h) / k),
        REAL,
    ),
    "normal between": (
        truncated(pm.Normal.dist, -1, 3),
        lambda y, h, k: normal(y, h, k) - between(below, (-1 - h) / k, (3 - h) / k),
        REAL,
    ),
    "logistic between": (
        truncated(pm.Logistic.dist, -1, 3),
        lambda y, h, k: logistic(y, h, k) - between(special.log_expit, (-1 - h) / k, (3 - h) / k),
        REAL,
    ),
    "lognormal between": (
        truncated(pm.LogNormal.dist, 0.1, 5),
        lambda y, h, k: (
            normal(np.log(y), h, k)
            - np.log(y)
            - between(below, (np.log(0.1) - h) / k, (np.log(5) - h) / k)
        ),
        POSITIVE,
    ),
    "exponential above": (
        truncated(lambda h, k: pm.Exponential.dist(k * pt.exp(h)), 0.05, None),
        lambda y, h, k: h + np.log(k) - k * np.exp(h) * (y - 0.05),
        POSITIVE,
    ),
    "positive Poisson": (
        truncated(lambda h, k: pm.Poisson.dist(k * pt.exp(h)), 1, None),
        lambda y, h, k: poisson(y, h + np.log(k)) - log1mexp(-k * np.exp(h)),
        COUNTS + 1,
    ),
    "censored normal": (
        censored(pm.Normal.dist, -1, 2),
        lambda y, h, k: np.select(
            [y <= -1, y >= 2], [below((y - h) / k), below((h - y) / k)], normal(y, h, k)
        ),
        REAL,
    ),
    "censored logistic": (
        censored(pm.Logistic.dist, -1, 2),
        lambda y, h, k: np.select(
            [y <= -1, y >= 2],
            [special.log_expit((y - h) / k), special.log_expit((h - y) / k)],
            logistic(y, h, k),
        ),
        REAL,
    ),
    "censored lognormal": (
        censored(pm.LogNormal.dist, None, 2),
        lambda y, h, k: np.where(
            y < 2, normal(np.log(y), h, k) - np.log(y), below((h - np.log(y)) / k)
        ),
        np.minimum(POSITIVE, 2),
    ),
    "outliers": (
        lambda h, k, **y: pm.Mixture(
            "y", [0.9, 0.1], [pm.Normal.dist(h, k), pm.Normal.dist(0, 3)], **y
        ),
        lambda y, h, k: mixed(np.log(0.9) + normal(y, h, k), np.log(0.1) + normal(y, 0, 3)),
        REAL,
    ),
    "two scales": (
        lambda h, k, **y: pm.NormalMixture(
            "y", [0.5, 0.5], h[:, None] + np.array([1, 0]), pt.stack([k, 3.0]), **y
        ),
        lambda y, h, k: np.log(0.5) + mixed(normal(y, h + 1, k), normal(y, h, 3)),
        REAL,
    ),
    "by hand": (
        lambda h, k, observed: pm.Potential(
            "y", pt.log(0.1 + pt.exp(-(((observed - h) / k) ** 2)))
        ),
        lambda y, h, k: np.log(0.1 + np.exp(-(((y - h) / k) ** 2))),
        REAL,
    ),
    "counts or outliers": (
        lambda h, k, **y: pm.Mixture(
            "y", [0.9, 0.1], [pm.Poisson.dist(pt.exp(h + 7)), pm.Geometric.dist(1e-3)], **y
        ),
        lambda y, h, k: mixed(
            np.log(0.9) + poisson(y, h + 7), np.log(0.1) + stats.geom.logpmf(y, 1e-3)
        ),
        500 * COUNTS + 1,
    ),
    "inflated counts": (
        lambda h, k, **y: pm.ZeroInflatedNegativeBinomial("y", 0.7, mu=pt.exp(h), alpha=k, **y),
        lambda y, h, k: mixed(
            np.log(0.7) + negative_binomial(y, h, k), np.where(y == 0, np.log(0.3), -np.inf)
        ),
        COUNTS,
    ),
    "hurdle Poisson": (
        lambda h, k, **y: pm.HurdlePoisson("y", 0.7, k * pt.exp(h), **y),
        lambda y, h, k: hurdle(y, poisson(y, h + np.log(k)) - log1mexp(-k * np.exp(h))),
        COUNTS,
    ),
    "hurdle counts": (
        lambda h, k, **y: pm.HurdleNegativeBinomial("y", 0.7, mu=pt.exp(h), alpha=k, **y),
        lambda y, h, k: hurdle(
            y, negative_binomial(y, h, k) - log1mexp(negative_binomial(0, h, k))
        ),
        COUNTS,
    ),
    "hurdle gamma": (
        lambda h, k, **y: pm.HurdleGamma("y", 0.7, alpha=1 / k, beta=pt.exp(-h) / k, **y),
        lambda y, h, k: hurdle(y, stats.gamma.logpdf(y, 1 / k, scale=k * np.exp(h))),
        SPENT,
    ),
    "hurdle lognormal": (
        lambda h, k, **y: pm.HurdleLogNormal("y", 0.7, h, k, **y),
        lambda y, h, k: hurdle(y, normal(np.log(y), h, k) - np.log(y)),
        SPENT,
    ),
}


@cache
def evaluator(name, terms):
    """Each row has a rate and parameters of its own, so the sum's gradient is that of each row."""
    spelling, _, y = CASES[name]
    with pm.Model():
        a, b, k = pm.Flat("a", shape=(ROWS, terms)), pm.Flat("b", shape=ROWS), pm.Flat("k")
        spelling(b + bd.Dropout("a_tilde", a, RATES[:, None]).sum(axis=1), k, observed=y)
        model = bd.average_masks(expectation="exact")
    [rows] = model.logp(vars=[model["y"]], sum=False)
    gradients = pytensor.grad(rows.sum(), model.value_vars, disconnected_inputs="ignore")
    inexact = [node.outputs[-1] for node in RowMeans.calls_in([rows])]
    return interpreted(model, [rows, *gradients, *inexact])


def enumerated(name, a, b, k):
    """The rows' values, and the gradients of their sum in a, b and k."""
    _, density, y = CASES[name]
    masks, _ = all_masks([0.5] * a.shape[1])
    rates = RATES[:, None, None]
    z, chances = masks / (1 - rates), np.where(masks, 1 - rates, rates).prod(axis=2)
    h = b[:, None] + np.matvec(z, a)

    def weighted(dh=0.0, dk=0.0):
        return chances * density(y[:, None], h + dh, k + dk)

    def slope(along, step):
        near, far = (weighted(**{along: s}) - weighted(**{along: -s}) for s in (step, 2 * step))
        return (8 * near - far) / (12 * step)

    by_mask = slope("dh", 1e-3 * min(k, 1))
    return weighted().sum(1), np.vecmat(by_mask, z), by_mask.sum(1), slope("dk", 1e-3 * k).sum()


def errors(name, terms, norm, k, shift, seed):
    """Each row's error in value and in gradient, that in k, and the rows that own to an error."""
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(ROWS, terms))
    a *= norm / np.linalg.norm(a, axis=1, keepdims=True)
    point = {"a": a, "b": shift + rng.normal(size=ROWS) - a.sum(axis=1), "k": k}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", ApproximationWarning)
        value, d_a, d_b, d_k, *inexact = evaluator(name, terms)(point)
        wanted = enumerated(name, **point)
    size = np.maximum(1, np.abs(wanted[0]))
    slopes, true = np.c_[d_a, d_b], np.c_[wanted[1], wanted[2]]
    # A slope is a change in value over a length, which a small scale k shortens.
    steepest = np.maximum(np.abs(true).max(axis=1), size / min(k, 1))
    return (
        np.abs(value - wanted[0]) / size,
        np.abs(slopes - true).max(axis=1) / steepest,
        np.abs(d_k - wanted[3]) / max(abs(wanted[3]), size.sum() / k),
        sum(inexact),
    )


# Rows of three terms are summed over their masks, and those of nine go to the quadrature.
@pytest.mark.parametrize("terms", [3, 9])
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    norm=st.floats(-3, 1.5).map(np.exp),
    k=st.floats(-5, 2).map(np.exp),
    shift=st.floats(-2, 2) | st.floats(-40, 40),
    seed=st.integers(0, 2**32),
)
@example(norm=0.2, k=0.5, shift=0.0, seed=0)
@example(norm=0.9, k=0.04, shift=-1.0, seed=0)
@example(norm=0.1, k=0.1, shift=-35.0, seed=0)
@example(norm=0.1, k=0.1, shift=35.0, seed=0)
def test_a_row_that_is_called_exact_has_enumerations_value_and_gradient(
    name, terms, norm, k, shift, seed
):
    value, slope, slope_in_k, inexact = errors(name, terms, norm, k, shift, seed)
    assert (~((value <= 1e-6) & (slope <= 3e-5))).sum() <= inexact
    assert inexact or slope_in_k <= 3e-5
    assert not inexact or norm > 0.2 or k < 0.1  # Giving up is for hard rows only.


def regression(name, k, features, rate):
    """A model, a point, and the point's expected log-likelihood as a function."""
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(40, features)), 0.3 * rng.normal(size=features)
    spelling, density, _ = CASES[name]
    y = rng.normal(X @ w, k)
    with pm.Model() as model:
        spelling(X @ bd.Dropout("w_tilde", pm.Flat("w", shape=features), rate), k, observed=y)
    return model, w, lambda w: expectation(lambda z: density(y, X @ (w * z), k), [rate] * features)


@pytest.mark.parametrize("how", ["exact", "enumerate"])
def test_an_open_bound_leaves_the_gradient_finite(how):
    model, w, wanted = regression("normal above -20", 1.0, 2, 0.1)
    rows, gradient = rows_and_gradient(bd.average_masks(model, expectation=how), {"w": w})
    np.testing.assert_allclose(rows, wanted(w), atol=1e-6)
    np.testing.assert_allclose(gradient, numerical_gradient(wanted, w).sum(0), atol=1e-5)


def test_the_normal_approximation_has_a_gradient_far_inside_two_bounds():
    model, w, _ = regression("normal between", 0.01, 2, 0.1)
    averaged = bd.average_masks(model, expectation="gaussian")
    [rows] = averaged.logp(vars=[averaged["y"]], sum=False)
    inside = pt.where(pt.isinf(rows), 0, rows).sum()
    evaluate = interpreted(averaged, [inside, pytensor.grad(inside, averaged.value_vars[0])])
    with np.errstate(all="ignore"):
        wanted = numerical_gradient(lambda w: evaluate({"w": w})[0], w, 1e-6)
        np.testing.assert_allclose(evaluate({"w": w})[1], wanted, rtol=1e-5)


def test_a_normal_tail_keeps_its_log_and_slope_however_far_out():
    x, at = pt.dvector("x"), np.array([-20, -1, 0, 24.9, 25, 25.1, 1e3, 1e9, 1e11, 1e100])
    log = stabilised(pt.log(pt.erfc(x)))
    value, slope = pytensor.function([x], [log, pt.grad(log.sum(), x)], mode="FAST_COMPILE")(at)
    np.testing.assert_allclose(value, np.log(2) + special.log_ndtr(-np.sqrt(2) * at), 1e-12, 1e-15)
    np.testing.assert_allclose(slope, -2 / np.sqrt(np.pi) / special.erfcx(at), 1e-10)


def test_a_narrow_component_is_not_lost_between_the_nodes():
    model, w, wanted = regression("outliers", 0.02, 9, 0.3)
    averaged = bd.average_masks(model)
    assert averaged.expectations == {"y": "exact"}
    rows, gradient = rows_and_gradient(averaged, {"w": w})
    np.testing.assert_allclose(rows, wanted(w), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(gradient, numerical_gradient(wanted, w, 1e-5).sum(0), atol=1e-2)


def test_the_array_form_that_jax_runs_sees_a_narrow_component_too():
    terms, zero = np.full((1, 9), 0.3), np.zeros(1)
    noise = reference.DenseNoise(np, zero, zero, terms, np.zeros((1, 9), int), np.array([0.3]))

    def is_exact(**options):
        def g(h):
            return CASES["outliers"][1](0.0, h, 1e-3)

        return reference.expectation(g, [noise], 18, **options)[1].item()

    assert is_exact()
    assert not is_exact(components=lambda h: [normal(0.0, h, 1e-3)])
