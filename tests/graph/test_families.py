"""Hand-written models of every exact family, against enumeration and against the numerics."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import bayesdrop as bd
from bayesdrop._families.family import FAMILIES
from bayesdrop._families.likelihood import expected_loglik
from bayesdrop._kernel.terms import Terms
from tests.oracles import (
    LIKELIHOODS,
    expectation,
    interpreted,
    normal_expectation,
    numerical_gradient,
    rows_and_gradient,
)

rng = np.random.default_rng(1)
X, W = rng.normal(size=(5, 4)), np.array([0.5, -0.8, 0.1, 0.02])
RATES = np.array([0.3, 0.5, 0.3, 0.3])
EXPOSURE = np.arange(1.0, 6.0)
EXACT = [name for name, family in FAMILIES.items() if family.expand]
sigmoid = pm.math.sigmoid

# "family: how it is written" -> (h, parameters, observed=) -> the observed variable
WRITTEN = {
    "normal": lambda h, sigma, **y: pm.Normal("y", h, sigma, **y),
    "normal: precision": lambda h, sigma, **y: pm.Normal("y", h, tau=sigma**-2, **y),
    "bernoulli": lambda h, **y: pm.Bernoulli("y", logit_p=h, **y),
    "bernoulli: p": lambda h, **y: pm.Bernoulli("y", pm.Deterministic("p", sigmoid(h)), **y),
    "bernoulli: by hand": lambda h, **y: pm.Bernoulli("y", 1 / (1 + pt.exp(-h)), **y),
    "bernoulli: odds": lambda h, **y: pm.Bernoulli("y", 1 - pt.exp(-h) / (pt.exp(-h) + 1), **y),
    "binomial": lambda h, trials, **y: pm.Binomial("y", trials, logit_p=h, **y),
    "poisson": lambda h, **y: pm.Poisson("y", pt.exp(h), **y),
    "poisson: exposure": lambda h, **y: pm.Poisson(
        "y", EXPOSURE * pt.exp(h - np.log(EXPOSURE))[np.arange(5)], **y
    ),
    "negative_binomial": lambda h, alpha, **y: pm.NegativeBinomial("y", pt.exp(h), alpha, **y),
    "negative_binomial: n, p": lambda h, alpha, **y: pm.NegativeBinomial(
        "y", n=alpha, p=alpha / (alpha + pt.exp(h)), **y
    ),
    "gamma": lambda h, alpha, **y: pm.Gamma("y", alpha, alpha / pt.exp(h), **y),
    "exponential": lambda h, **y: pm.Exponential("y", pt.exp(-h), **y),
    "exponential: scale": lambda h, **y: pm.Exponential("y", scale=pt.exp(h), **y),
    "ordinal": lambda h, cutpoints, **y: pm.OrderedLogistic("y", h, cutpoints, **y),
}


def averaged_model(written, expectation="exact", **node):
    _, y, params = LIKELIHOODS[written.split(":")[0]]
    with pm.Model():
        free = {k: v if k == "trials" else pm.Flat(k, shape=np.shape(v)) for k, v in params.items()}
        h = 0.2 + X @ bd.Dropout("w_tilde", pm.Flat("w", shape=4), RATES, **node)
        WRITTEN[written](h, **free, observed=y)
        return bd.average_masks(expectation=expectation)


def test_every_family_is_covered():
    assert set(EXACT) == set(LIKELIHOODS) <= set(WRITTEN)


@pytest.mark.parametrize("written", WRITTEN)
def test_value_and_every_gradient_equal_enumeration(written):
    family = written.split(":")[0]
    loglik, y, params = LIKELIHOODS[family]
    y, point = np.array(y), {"w": W, **params}

    def oracle(w, **params):
        return expectation(lambda z: loglik(y, 0.2 + X @ (w * z), **params), RATES)

    model = averaged_model(written)
    [rows] = model.logp(vars=[model["y"]], sum=False)
    found, *gradients = interpreted(model, [rows, *pytensor.grad(rows.sum(), model.value_vars)])(
        point
    )
    fast = expected_loglik(family, y, 0.2 + X @ W, params, Terms.build(X, RATES), W)
    fast_gradients = {"w": fast.d_w + fast.d_mu @ X, **fast.d_params}

    np.testing.assert_allclose(found, oracle(**point), atol=1e-6, rtol=0)
    np.testing.assert_allclose(found, fast.rows, atol=1e-10, rtol=0)
    for var, gradient in zip(model.value_vars, gradients, strict=True):
        name = var.name
        wanted = numerical_gradient(lambda x, n=name: oracle(**{**point, n: x}).sum(), point[name])
        np.testing.assert_allclose(gradient, wanted, atol=1e-6, rtol=0)
        np.testing.assert_allclose(fast_gradients[name], wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize("family", EXACT)
@pytest.mark.parametrize(
    ("expectation", "noise"), [("gaussian", "bernoulli"), ("exact", "gaussian")]
)
def test_a_normal_predictor_equals_quadrature(family, expectation, noise):
    loglik, y, params = LIKELIHOODS[family]

    def oracle(w):
        sd = np.sqrt(X**2 @ (w**2 * RATES / (1 - RATES)))
        return normal_expectation(lambda h: loglik(np.array(y), h, **params), 0.2 + X @ w, sd)

    model = averaged_model(family, expectation, noise=noise)
    rows, gradient = rows_and_gradient(model, {"w": W, **params})
    np.testing.assert_allclose(rows, oracle(W), atol=1e-6, rtol=0)
    np.testing.assert_allclose(gradient, numerical_gradient(oracle, W).sum(0), atol=1e-6, rtol=0)


def test_both_mask_laws_in_one_predictor():
    with pm.Model():
        w = pm.Flat("w", shape=4)
        noisy = bd.Dropout("b", w[3], 0.6, noise="gaussian")
        pm.Bernoulli(
            "y", logit_p=X[:, :3] @ bd.Dropout("a", w[:3], 0.3) + 50 * noisy, observed=[1] * 5
        )
        rows, _ = rows_and_gradient(bd.average_masks(expectation="exact"), {"w": W})

    def given_mask(z):
        mean = X[:, :3] @ (W[:3] * z) + 1
        return normal_expectation(lambda h: -np.logaddexp(0, -h), mean, np.sqrt(1.5))

    np.testing.assert_allclose(rows, expectation(given_mask, [0.3] * 3), atol=1e-6)


def test_a_zero_exposure_with_a_zero_count_has_probability_one():
    with pm.Model():
        rate = pt.exp(X @ bd.Dropout("w_tilde", pm.Flat("w", shape=4), 0.3))
        pm.Poisson("y", (EXPOSURE - 1) * rate, observed=[0, 1, 1, 1, 1])
        rows, gradient = rows_and_gradient(bd.average_masks(expectation="exact"), {"w": W})
    assert rows[0] == 0
    assert np.isfinite(gradient).all()


def test_total_size_scales_the_expected_density():
    y = np.arange(5.0)
    with pm.Model():
        h = X @ bd.Dropout("w_tilde", pm.Flat("w", shape=4), RATES)
        pm.Normal("y", h, observed=y, total_size=50)
        rows, _ = rows_and_gradient(bd.average_masks(expectation="exact"), {"w": W})
    np.testing.assert_allclose(
        rows, 10 * expectation(lambda z: stats.norm.logpdf(y, X @ (W * z)), RATES)
    )


def test_minibatches_keep_rows_and_responses_together():
    x = np.arange(1.0, 51.0)
    with pm.Model():
        x_batch, y_batch = pm.Minibatch(x, 2 * x, batch_size=5)
        h = x_batch * bd.Dropout("w_tilde", pm.Flat("w"), 1e-12)
        pm.Normal("y", h, observed=y_batch, total_size=50)
        logp = bd.average_masks(expectation="exact").compile_logp(mode="FAST_COMPILE")
    for _ in range(3):
        assert logp({"w": 2.0}) == pytest.approx(50 * stats.norm.logpdf(0), abs=1e-5)


@pytest.mark.parametrize(
    ("likelihood", "observed"),
    [
        (lambda h, **y: pm.Poisson("y", pt.exp(h), **y), [1, -2, 0, 0, 0]),
        (lambda h, **y: pm.Binomial("y", 3, logit_p=h, **y), [1, 4, 0, 0, 0]),
        (lambda h, **y: pm.Bernoulli("y", logit_p=h, **y), [1, -1, 1, 1, 1]),
        (lambda h, **y: pm.OrderedLogistic("y", h, pm.Flat("c", shape=2), **y), [1, 3, 0, 0, 0]),
    ],
)
def test_impossible_observations_are_refused(likelihood, observed):
    with pm.Model():
        likelihood(X @ bd.Dropout("w_tilde", pm.Flat("w", shape=4), 0.3), observed=observed)
        with pytest.raises(ValueError, match=f"'y' has 1 observed value.*such as {observed[1]}"):
            bd.average_masks()
