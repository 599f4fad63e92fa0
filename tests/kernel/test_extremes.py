"""Every exact family against enumeration in 50 digits, at the ends of its parameters' ranges."""

import itertools
from functools import cache

import mpmath as mp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.graph import graph_replace
from scipy import sparse, special, stats

import bayesdrop as bd
from bayesdrop._families.likelihood import expected_loglik
from bayesdrop._kernel import numba as kernel
from bayesdrop._kernel.terms import Terms
from tests.oracles import LIKELIHOODS, expectation, rows_and_gradient

mp.mp.dps = 50
ROWS, TERMS = 8, 4


def softplus(x):
    return mp.log1p(mp.exp(x))


def log_choose(a, b):
    return mp.loggamma(a + b + 1) - mp.loggamma(a + 1) - mp.loggamma(b + 1)


def ordinal(y, h, gap):
    edges = [-mp.inf, -gap, 0, gap, mp.inf]
    lower, upper = edges[int(y)] - h, edges[int(y) + 1] - h
    lower, upper = (-upper, -lower) if lower > 0 else (lower, upper)
    return mp.log(mp.sigmoid(upper) - mp.sigmoid(lower))


# family -> (its log density at y, h and a parameter k; its PyMC spelling; k for the numerics)
CASES = {
    "normal": (
        lambda y, h, k: -(((y - h) / k) ** 2) / 2 - mp.log(k * mp.sqrt(2 * mp.pi)),
        lambda h, k, **y: pm.Normal("y", h, k, **y),
        lambda k: {"sigma": k},
    ),
    "bernoulli": (
        lambda y, h, k: y * h - softplus(h),
        lambda h, k, **y: pm.Bernoulli("y", logit_p=h, **y),
        lambda k: {},
    ),
    "binomial": (
        lambda y, h, k: log_choose(y, k - y) + y * h - k * softplus(h),
        lambda h, k, **y: pm.Binomial("y", k.astype("int64"), logit_p=h, **y),
        lambda k: {"trials": k},
    ),
    "poisson": (
        lambda y, h, k: y * h - mp.exp(h) - mp.loggamma(y + 1),
        lambda h, k, **y: pm.Poisson("y", pt.exp(h), **y),
        lambda k: {},
    ),
    "negative_binomial": (
        lambda y, h, k: (
            log_choose(y, k - 1) + y * (h - mp.log(k)) - (y + k) * softplus(h - mp.log(k))
        ),
        lambda h, k, **y: pm.NegativeBinomial("y", pt.exp(h), k, **y),
        lambda k: {"alpha": k},
    ),
    "gamma": (
        lambda y, h, k: k * (mp.log(k * y) - h - y * mp.exp(-h)) - mp.log(y) - mp.loggamma(k),
        lambda h, k, **y: pm.Gamma("y", k, k / pt.exp(h), **y),
        lambda k: {"alpha": k},
    ),
    "exponential": (
        lambda y, h, k: -h - y * mp.exp(-h),
        lambda h, k, **y: pm.Exponential("y", pt.exp(-h), **y),
        lambda k: {},
    ),
    "ordinal": (
        ordinal,
        lambda h, k, **y: pm.OrderedLogistic("y", h, k * np.r_[-1, 0, 1], compute_p=False, **y),
        lambda k: {"cutpoints": k * np.r_[-1, 0, 1]},
    ),
}


def log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def hard_rows(family, rng):
    """Half the responses are likely at their predictor, which is where large parts cancel."""
    k, b = log_uniform(rng, 1e-8, 1e12), rng.uniform(-40, 40, ROWS) * rng.choice([0.1, 1], ROWS)
    a = rng.normal(size=(ROWS, TERMS)) * log_uniform(rng, 1e-8, 10, (ROWS, 1))
    # On a binary grid, so that adding them up rounds nothing.
    a, b = (np.round(values * 2.0**42) / 2.0**42 for values in (a, b))
    mu, z = b + a.sum(axis=1), rng.normal(size=ROWS)
    counts = np.floor(log_uniform(rng, 0.5, 1e12, ROWS))
    if family == "binomial":
        k = np.floor(log_uniform(rng, 1, 1e12))
        likely, counts = rng.binomial(int(k), special.expit(mu)), np.minimum(counts, k)
    elif family in ("poisson", "negative_binomial"):
        likely = rng.poisson(np.minimum(np.exp(mu), 1e12))
    elif family in ("bernoulli", "ordinal"):
        likely = counts = rng.integers(2 if family == "bernoulli" else 4, size=ROWS)
        k = min(k, 40.0)
    elif family == "normal":
        likely = mu + k * z
    else:
        likely, counts = np.exp(mu + z / np.sqrt(max(k, 1))), counts + 1e-8
    return np.where(np.arange(ROWS) % 2, counts, likely).astype(float), b, a, k


def enumerated(family, y, b, a, k, rates):
    total, rates = 0, [mp.mpf(rate) for rate in rates]
    for mask in itertools.product([0, 1], repeat=TERMS):
        chance = mp.fprod(1 - f if m else f for m, f in zip(mask, rates, strict=True))
        h = b + mp.fsum(m * mp.mpf(x) / (1 - f) for m, x, f in zip(mask, a, rates, strict=True))
        total += chance * CASES[family][0](mp.mpf(y), h, mp.mpf(k))
    return total


def assert_exact(found, family, y, b, a, k, rates, weight=1):
    wanted = [weight * enumerated(family, *row, k, rates) for row in zip(y, b, a, strict=True)]
    wanted = np.array(wanted, dtype=float)
    error = np.abs(found - wanted) / np.maximum(1, np.abs(wanted))
    assert error.max() <= 1e-6, (y, b, a, k, error)


def test_every_family_is_covered():
    assert set(CASES) == set(LIKELIHOODS)


@pytest.mark.slow
@pytest.mark.parametrize("family", CASES)
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32), rate=st.sampled_from([1e-4, 0.05, 0.3, 0.5, 0.8]))
def test_the_numerics_are_exact_at_extremes(family, seed, rate):
    rng = np.random.default_rng(seed)
    y, b, a, k = hard_rows(family, rng)
    rates = np.r_[[rate] * (TERMS - 1), rng.choice([rate, 0.4])]
    weight = log_uniform(rng, 1, 1e12) if family == "bernoulli" else 1.0
    terms = Terms.build(sparse.csr_array(a) if seed % 2 else a, rates)
    arguments = y, b + a.sum(axis=1), CASES[family][2](k), terms, np.ones(TERMS)
    found = expected_loglik(family, *arguments, row_weights=np.full(ROWS, weight))
    assert found.capped == 0
    assert_exact(weight * found.rows, family, y, b, a, k, rates, weight)


@cache
def compiled_rows():
    """Compiled as for a sampler, since PyTensor's rewrites could undo a careful formula."""
    rates = np.array([0.3, 0.3, 0.3, 0.8])
    inputs = pt.tensor("y", shape=(ROWS,)), pt.dvector("b"), pt.dmatrix("a"), pt.dscalar("k")
    outputs = []
    for _, spelling, _ in CASES.values():
        with pm.Model():
            b, a, k = pm.Flat("b", shape=ROWS), pm.Flat("a", shape=(ROWS, TERMS)), pm.Flat("k")
            h = b + bd.Dropout("a_tilde", a, rates, mask_shape=TERMS).sum(axis=1)
            spelling(h, k, observed=np.ones(ROWS))
            model = bd.average_masks(expectation="exact")
        rows = pm.logp(model["y"], inputs[0].astype(model["y"].dtype))
        given = {
            model[name]: model[name].type.filter_variable(v)
            for name, v in zip("bak", inputs[1:], strict=True)
        }
        outputs.append(graph_replace(rows, given, strict=False))
    return pm.compile(inputs, outputs), rates


@pytest.mark.compiled
@pytest.mark.parametrize("family", CASES)
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32))
def test_compiled_models_are_exact_at_extremes(family, seed):
    function, rates = compiled_rows()
    rows = hard_rows(family, np.random.default_rng(seed))
    assert_exact(function(*rows)[list(CASES).index(family)], family, *rows, rates)


@pytest.mark.parametrize(
    ("b", "size", "alpha"), [(1, 0.5, 1e12), (1, 0.5, 1e7), (27, 1e-6, 1e12), (-25, 8, 1e12)]
)
def test_gradients_keep_their_digits_too(b, size, alpha):
    a, rates, y = size * np.array([1, -0.5, 0.7, 0.2]), [0.3] * TERMS, np.round(np.exp(b))

    def slope(function):
        return float((function(mp.mpf("1e-15")) - function(mp.mpf("-1e-15"))) / 2e-15)

    def at(a=a, alpha=alpha):
        return enumerated("negative_binomial", y, b, a, alpha, rates)

    arguments = [y], [b + a.sum()], {"alpha": alpha}, Terms.build(a[None], rates), np.ones(TERMS)
    found = expected_loglik("negative_binomial", *arguments)
    d_w = [slope(lambda e, row=row: at(a=a * (1 + e * row))) for row in np.eye(TERMS)]
    np.testing.assert_allclose(found.d_w + found.d_mu * a, d_w, rtol=1e-5, atol=1e-5)
    d_log_alpha = slope(lambda e: at(alpha=alpha * (1 + e)))
    assert alpha * found.d_params["alpha"] == pytest.approx(d_log_alpha, rel=1e-5, abs=1e-5)


rng = np.random.default_rng(0)
X, W = rng.normal(size=(300, 2)), np.array([0.5, -0.25])
COUNTS = rng.poisson(np.exp(X @ W))


def averaged_rows(likelihood, **point):
    with pm.Model():
        likelihood(X @ bd.Dropout("w_tilde", pm.Flat("w", shape=2), 0.3))
        return rows_and_gradient(bd.average_masks(expectation="exact"), {"w": W, **point})


@pytest.mark.parametrize(
    "likelihood",
    [
        *(
            lambda h, alpha=alpha: pm.NegativeBinomial("y", pt.exp(h), alpha, observed=COUNTS)
            for alpha in (1e8, 1e12, 1e22, 1e60)
        ),
        lambda h: pm.Binomial("y", 10**8, logit_p=h - np.log(1e8), observed=COUNTS),
    ],
)
def test_the_poisson_limits(likelihood):
    wanted = expectation(lambda z: stats.poisson.logpmf(COUNTS, np.exp(X @ (W * z))), [0.3] * 2)
    assert averaged_rows(likelihood)[0].sum() == pytest.approx(wanted.sum(), abs=1e-4)


@pytest.mark.parametrize(
    "counts",
    [
        lambda mu, **y: pm.NegativeBinomial("y", mu, 2.0, **y),
        lambda mu, **y: pm.Poisson("y", mu, **y),
    ],
)
def test_a_zero_exposure_allows_only_a_zero_count(counts):
    exposure, y = np.r_[0.0, 0.0, np.ones(298)], np.r_[0, 3, COUNTS[2:]]
    rows, _ = averaged_rows(lambda h: counts(exposure * pt.exp(h), observed=y))
    assert list(rows[:2]) == [0, -np.inf]
    with pm.Model():
        h = X @ bd.Dropout("w_tilde", pm.Flat("w", shape=2), 0.3)
        counts(pm.Flat("level") * exposure * pt.exp(h), observed=y * exposure)
        model = bd.average_masks(expectation="exact")
    for name in ("w", "level"):
        assert np.isfinite(rows_and_gradient(model, {"w": W, "level": 1.5}, name)[1]).all()


def test_infinite_outer_cutpoints_are_classes_that_never_occur():
    y = COUNTS.clip(0, 2)

    def ordered(cutpoints, y):
        return averaged_rows(lambda h: pm.OrderedLogistic("y", h, np.array(cutpoints), observed=y))

    padded = [-np.inf, -1, 1, np.inf]
    for found, wanted in zip(ordered(padded, y + 1), ordered(padded[1:-1], y), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert (ordered(padded, 2 * y)[0][y != 1] == -np.inf).all()


@pytest.mark.parametrize("trials", [1e3, 3e5, 1e8, 1e12])
@pytest.mark.parametrize("mu", [-35, -12, 0, 20])
@pytest.mark.parametrize("jump", [1e-7, 0.02, 0.26, 0.54, 2])
def test_many_terms_with_many_trials(trials, mu, jump):
    count, y = 100, np.round(trials * special.expit(mu))
    wanted = mp.fsum(
        mp.binomial(count, kept)
        * CASES["binomial"][0](mp.mpf(y), mu + (kept - count / 2) * mp.mpf(jump), mp.mpf(trials))
        for kept in range(count + 1)
    )
    terms, w = Terms.build(np.ones((1, count)), 0.5), np.full(count, jump / 2)
    [found] = expected_loglik("binomial", [y], [mu], {"trials": trials}, terms, w).rows
    assert found == pytest.approx(float(wanted / 2**count), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("size", [np.nan, np.inf, 0])
def test_any_coefficient_is_safe_to_pass(size):
    layout = kernel.Layout.of(np.ones((1, 2)), np.full(2, 0.5))
    found = kernel.evaluate("softplus_gap", layout, np.zeros(1), 0, np.ones(2), 1, size)
    wanted = expectation(lambda z: np.logaddexp(0, z.sum() - 2), [0.5] * 2) - np.log(2)
    assert found.value[0] == pytest.approx(wanted)


def test_a_glm_warns_at_the_cost_cap():
    x, y = np.r_[X[:, 0], 1e5], np.r_[COUNTS > 0, True]
    options = {"family": "bernoulli", "rate": 1e-6, "prior_scale": 10, "center": None}
    with pytest.warns(bd.exceptions.ApproximationWarning) as caught:
        bd.GLM(x, y, **options).fit(10, method="laplace", random_seed=0)
    assert any("cost cap" in str(warning.message) for warning in caught)
