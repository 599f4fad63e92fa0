"""One test that every method passes, on posteriors known by other means."""

import warnings
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest

import bayesdrop as bd
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._numerics.laplace import laplace
from benchmarks.reference_posteriors import CASES, METHODS, RATE, Moments, diabetes, fit, linear


@cache
def fitted(case, method):
    options = METHODS[method][0]
    with warnings.catch_warnings():
        if "covariance" in options:  # Mean-field is too narrow by design, and k may say so.
            warnings.filterwarnings("ignore", ".*Pareto k")
        return fit(CASES[case](), options)


@pytest.mark.parametrize(
    ("case", "method"),
    [(case, name) for case in CASES for name in METHODS if case in METHODS[name][3]],
)
def test_every_method_keeps_its_limits(case, method):
    options, mean_limit, sd_limit, _ = METHODS[method]
    idata, truth = fitted(case, method)
    error, ratio = Moments.of(idata).errors(truth)
    assert error < mean_limit
    assert abs(ratio - 1) < sd_limit
    assert az.rhat(idata)["w"].max() < 1.01
    assert idata.posterior.attrs["method"] == options["method"]
    best = "enumerate" if case == "non-affine" else "exact"
    assert idata.posterior.attrs["expectation"] == options.get("expectation", best)


@pytest.mark.parametrize("case", ["linear", "Pima"])
def test_the_step_agrees_with_converged_advi(case):
    step, advi = (Moments.of(fitted(case, method)[0]) for method in ("step", "ADVI"))
    error, ratio = advi.errors(step)
    assert error < 0.2
    assert abs(ratio - 1) < 0.2


@pytest.mark.parametrize("case", ["linear", "Pima"])
def test_laplaces_mode_is_that_of_an_independent_optimiser(case):
    case = CASES[case]()
    flat = FlatDensity(MaskedDensity(case.model), {"y": "exact"})
    normal = laplace(flat.under([]), np.zeros(flat.size))
    np.testing.assert_allclose((normal.mean - case.mode) / normal.sd, 0, atol=1e-3)


def test_the_papers_laplace_is_judged_against_the_exact_posterior():
    case = CASES["Pima"]()
    idata, _ = fit(case, {"method": "laplace", "expectation": "gaussian"})
    assert idata.posterior.attrs["expectation"] == "gaussian"
    assert Moments.of(idata).errors(case.truth)[0] < 0.4
    assert (
        idata.posterior.attrs["pareto_k"]
        != fitted("Pima", "Laplace")[0].posterior.attrs["pareto_k"]
    )


def matches_closed_form(idata):
    error, ratio = Moments.of(idata).errors(linear(1.0).truth)
    return error < 0.1 and abs(ratio - 1) < 0.1 and az.rhat(idata, var_names="w")["w"].max() < 1.01


def test_the_default_method_matches_the_closed_form():
    idata = bd.sample(2000, model=linear(1.0).model, random_seed=1, progressbar=False)
    assert idata.posterior.attrs["method"] == "nuts"
    assert matches_closed_form(idata)


def test_a_learnt_mask_does_not():
    X, y = diabetes()
    with pm.Model():
        w, mask = pm.Normal("w", shape=10), pm.Bernoulli("mask", 1 - RATE, shape=10)
        pm.Normal("y", X @ (w * mask / (1 - RATE)), 0.7, observed=y)
        idata = pm.sample(300, tune=200, chains=2, cores=1, random_seed=1, quiet=True)
    assert not matches_closed_form(idata)
    assert Moments.of(idata).errors(linear(1.0).truth)[1] > 5


def test_updating_under_one_fresh_mask_at_a_time_does_not():
    (X, y), rng, draws = diabetes(), np.random.default_rng(1), []
    for _ in range(4000):
        kept = X * (rng.random(10) > RATE) / (1 - RATE)
        covariance = np.linalg.inv(kept.T @ kept / 0.49 + np.eye(10))
        draws.append(rng.multivariate_normal(covariance @ kept.T @ y / 0.49, covariance))
    idata = az.from_dict({"posterior": {"w": np.reshape(draws, (2, 2000, 10))}})
    assert not matches_closed_form(idata)
    assert Moments.of(idata).errors(linear(1.0).truth)[1] > 5
