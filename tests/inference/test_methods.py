"""One test that every method passes, on posteriors known by other means."""

import warnings
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import special

import bayesdrop as bd
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._numerics.laplace import laplace
from benchmarks.reference_posteriors import (
    CASES,
    METHODS,
    RATE,
    Moments,
    diabetes,
    enumerated_factors,
    fit,
    linear,
)


@cache
def fitted(case, method):
    options = METHODS[method][0]
    with warnings.catch_warnings():
        if "covariance" in options:  # Mean-field is too narrow by design, and k may say so.
            warnings.filterwarnings("ignore", ".*Pareto k")
        # Wider limits need fewer draws.
        return fit(CASES[case](), options, 2000 if METHODS[method][1] == 0.1 else 1000)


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
    assert az.rhat(idata)["w"].max() < 1 + mean_limit / 10
    assert idata.posterior.attrs["method"] == options["method"]
    best = "enumerate" if case == "non-affine" else "exact"
    assert idata.posterior.attrs["expectation"] == options.get("expectation", best)


def test_the_step_agrees_with_a_converged_pm_fit():
    learning_rate = pytensor.shared(0.01)
    with bd.average_masks(CASES["Pima"]().model):
        inference = pm.FullRankADVI(random_seed=1)
        adam = pm.adam(learning_rate=learning_rate)
        pm.fit(3000, method=inference, obj_optimizer=adam, progressbar=False)
        for _ in range(3):
            learning_rate.set_value(learning_rate.get_value() / 4)
            inference.refine(3000, progressbar=False)
    advi = Moments(
        inference.approx.mean.get_value(), inference.approx.std.eval(mode="FAST_COMPILE")
    )
    error, ratio = advi.errors(Moments.of(fitted("Pima", "step")[0]))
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


@pytest.mark.parametrize("shortcut", ["a learnt mask", "one fresh mask for each update"])
def test_the_shortcuts_do_not(shortcut):
    """Both are mixtures, over masks, of the posterior given the mask: drawn here exactly."""
    (X, y), rng = diabetes(), np.random.default_rng(1)
    factors, chances = enumerated_factors(np.full(10, RATE))
    precisions = factors[:, :, None] * (X.T @ X / 0.7**2) * factors[:, None, :] + np.eye(10)
    pulls = factors * (X.T @ y / 0.7**2)
    covariances = np.linalg.inv(precisions)
    means = np.einsum("mij,mj->mi", covariances, pulls)
    if shortcut == "a learnt mask":
        evidence = (np.sum(means * pulls, axis=1) - np.linalg.slogdet(precisions)[1]) / 2
        chances = special.softmax(np.log(chances) + evidence)
    masks = rng.choice(len(chances), (2, 2000), p=chances)
    noise = np.linalg.cholesky(covariances)[masks] @ rng.standard_normal((2, 2000, 10, 1))
    idata = az.from_dict({"posterior": {"w": means[masks] + noise[..., 0]}})
    assert not matches_closed_form(idata)
    error, ratio = Moments.of(idata).errors(linear(1.0).truth)
    assert error > 1
    assert ratio > 5
