"""Sampling where the expectation is a quadrature: guided by a surrogate, and under JAX."""

from functools import partial
from itertools import product

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import bayesdrop as bd
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.flat import FlatDensity
from tests.graph.test_quadrature import CASES, COUNTS, PAIRS, STEPS
from tests.oracles import interpreted

pytestmark = pytest.mark.usefixtures("_quadrature_from_seven_terms")
QUIET = {"random_seed": 0, "progressbar": False, "quiet": True}


def simulated(name, h, g, rng):
    noise, waits = rng.normal(size=len(h)), np.exp(h) * rng.weibull(1.4, len(h))
    counts = rng.poisson(np.exp(h + 1)) * (rng.random(len(h)) < special.expit(g + 1))
    return {
        "probit": h > noise,
        "cloglog": rng.exponential(size=len(h)) < np.exp(h),
        "Beta": rng.beta(6 * special.expit(h), 6 * special.expit(-h)),
        "ZeroInflatedPoisson": counts,
        "count and inflation": counts,
        "Censored Normal": np.clip(h + 0.7 * noise, -1, 2),
        "Weibull": waits,
        "OrderedProbit": np.digitize(h + noise, 0.7 * STEPS),
        "mean and log scale": h + 0.7 * np.exp(g / 2) * noise,
    }.get(name, h + 0.5 * rng.standard_t(4, len(h)))


def regression(name, observe, rows, y=None, features=30):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    truth = 0.1 * rng.normal(size=(2, features)) @ X.T
    with pm.Model() as model:
        shape = (1 + (name in PAIRS), features)
        w_tilde = bd.Dropout("w_tilde", pm.Normal("w", 0, 0.3, shape=shape), 0.3)
        predictors = [X @ w_tilde[j] for j in range(shape[0])]
        y = simulated(name, *truth, rng) if y is None else y
        observe(*predictors, pm.Beta("k", 7, 3), observed=y)
    return model


def spelling(name):
    return (CASES | PAIRS)[name][0]


@pytest.mark.parametrize(
    ("name", "rows", "method"),
    [("StudentT", 400, "split_hmc"), ("ZeroInflatedPoisson", 100, "step")],
)
@pytest.mark.compiled
def test_thirty_features_converge_by_default(name, rows, method):
    model = regression(name, spelling(name), rows)
    idata = bd.sample(model=model, chains=2, cores=1, **QUIET)
    assert (idata.posterior.attrs["method"], idata.posterior.attrs["expectation"]) == (
        method,
        "exact",
    )
    assert az.rhat(idata).to_dataset().max().to_dataarray().max() < 1.01
    assert not idata.sample_stats["diverging"].any()


@pytest.mark.parametrize("method", ["split_hmc", "step", "nuts"])
@pytest.mark.compiled
def test_draws_follow_the_exact_posterior_and_not_the_surrogate(method):
    """Eight equal terms share one weight, so the posterior has one dimension."""
    rate, y = 0.1, 3 + 0.3 * np.random.default_rng(0).standard_t(4, 300)
    with pm.Model() as model:
        terms = bd.Dropout("terms", pm.Normal("w", 0.3, 0.1) * np.ones(8), rate)
        pm.StudentT("y", nu=4, mu=terms.sum(), sigma=0.3, observed=y)
    grid, kept = np.linspace(0.25, 0.5, 501), np.arange(9)

    def moments(values, chances):
        by_row = stats.t.logpdf(y[:, None, None], 4, np.outer(grid, values), 0.3) @ chances
        weights = special.softmax(by_row.sum(axis=0) + stats.norm.logpdf(grid, 0.3, 0.1))
        return weights @ grid, np.sqrt(weights @ (grid - weights @ grid) ** 2)

    mean, sd = moments(kept / (1 - rate), stats.binom.pmf(kept, 8, 1 - rate))
    nodes, weights = special.roots_hermitenorm(16)
    rough, _ = moments(8 + nodes * np.sqrt(8 * rate / (1 - rate)), weights / weights.sum())
    idata = bd.sample(600, tune=200, chains=1, model=model, method=method, **QUIET)
    w = idata.posterior["w"]
    errors = [float(az.mcse(idata, method=kind)["w"]) for kind in ("mean", "sd")]
    assert abs(rough - mean) > 8 * errors[0]
    assert abs(w.mean() - mean) < 4 * errors[0]
    assert abs(w.std() - sd) < 4 * errors[1]


def sketched_model(predictors):
    """Few enough terms to enumerate, in rows that are scaled; its density, and the true value."""
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=(41, 7)), rng.standard_t(4, 41), 0.15 * rng.normal(size=7)
    with pm.Model() as model:
        free = pm.Flat("w", shape=7)
        mu, log_sigma = (X @ bd.Dropout(name, free, 0.3) for name in ("mean", "scale"))
        sigma = pt.exp(log_sigma / 2) if predictors == 2 else 1.0
        pm.Potential("y", 10 * pm.logp(pm.StudentT.dist(4, mu=mu, sigma=sigma), y).sum())
    masks = np.array(list(product([0, 1], repeat=7)))
    h, chances = masks * w / 0.7 @ X.T, np.where(masks, 0.7, 0.3).prod(axis=1)
    by_masks = stats.t.logpdf(y, 4, h[:, None], np.exp(h / 2 * (predictors - 1))).sum(axis=-1)
    flat = FlatDensity(Plan(MaskedDensity(model), "exact"), is_pooled=True)
    return flat, w, 10 * chances @ by_masks @ chances


@pytest.mark.parametrize("predictors", [1, 2])
def test_a_sketch_nears_the_sum_over_masks_which_pooled_rows_reach(predictors):
    flat, w, truth = sketched_model(predictors)
    errors = [abs(flat.sketch(count, w) / truth - 1) for count in (4, 8, 18)]
    assert errors[0] > 10 * errors[1] > 100 * errors[2]
    assert errors[2] < 1e-6
    assert flat.value(w) == pytest.approx(truth, rel=1e-6)
    assert flat.value(w) == pytest.approx(flat.under([])(w)[0], rel=1e-12)


def test_a_sketch_changes_no_draw(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 7))
    with pm.Model() as model:
        h = X @ bd.Dropout("w_tilde", pm.Normal("w", shape=7), 0.3)
        y = X @ np.full(7, 0.3) + rng.standard_t(4, 100)
        pm.StudentT("y", nu=4, mu=h, sigma=pm.HalfNormal("sigma"), observed=y)
    calls, value = [], FlatDensity.value
    monkeypatch.setattr(FlatDensity, "value", lambda *given: calls.append(1) or value(*given))
    fit = partial(bd.sample, 200, chains=1, model=model, **QUIET)
    sketched, heard = fit(), len(calls)
    # The judge now hears every case of the same chain.
    monkeypatch.setattr("bayesdrop._numerics.split_hmc._DOUBT_MARGIN", 1e9)
    monkeypatch.setattr("bayesdrop._inference.split._MOST_DOUBT", np.inf)
    judged = fit()
    assert heard < 40 < 250 < len(calls) - heard
    np.testing.assert_array_equal(sketched.posterior["w"], judged.posterior["w"])


SPECIAL = {"Poisson": (lambda h, k, **y: pm.Poisson("y", k * pt.exp(h), **y), COUNTS)}


@pytest.mark.parametrize("name", ["Poisson", "Censored Weibull"])
def test_jax_finds_the_same_value_and_gradient(name):
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    observe, *_, y = (SPECIAL | CASES)[name]
    model = bd.average_masks(regression(name, observe, len(y), y))
    under_jax = jax.jit(jax.value_and_grad(get_jaxified_logp(model)))
    compiled = interpreted(model, [model.logp(), model.dlogp()])
    # From no noise at all to rows that need a large grid.
    for size in (0, 0.05, 0.5):
        w = size * np.random.default_rng(0).normal(size=(1, 30))
        value, (d_w, d_k) = under_jax([w, np.array(0.5)])
        wanted = compiled({"w": w, "k_logodds__": np.array(0.5)})
        np.testing.assert_allclose(value, wanted[0], rtol=1e-6)
        np.testing.assert_allclose(np.append(d_w, d_k), wanted[1], rtol=1e-4, atol=1e-4)


def test_numpyro_samples_the_dropout_posterior():
    with pm.Model() as model:
        w_tilde = bd.Dropout("w_tilde", pm.Normal("w"), 0.5)
        pm.Bernoulli("y", logit_p=w_tilde, observed=np.ones(6))
    idata = bd.sample(500, tune=200, chains=1, model=model, nuts_sampler="numpyro", **QUIET)
    grid = np.linspace(-6, 6, 1201)
    mean = special.softmax(3 * special.log_expit(2 * grid) - grid**2 / 2) @ grid
    assert abs(idata.posterior["w"].mean() - mean) < 4 * float(az.mcse(idata)["w"])
