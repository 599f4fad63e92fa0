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
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._inference.methods import OPTIONS
from bayesdrop._numerics.laplace import laplace
from bayesdrop.exceptions import UnsupportedModelError
from benchmarks.reference_posteriors import (
    CASES,
    METHODS,
    RATE,
    Case,
    Moments,
    conjugate,
    diabetes,
    enumerated_factors,
    fit,
    limits,
    linear,
)
from tests.oracles import numerical_gradient

pytestmark = pytest.mark.usefixtures("_quadrature_from_seven_terms")
# On these cases, how far a full normal may lie from the posterior itself.
FROM_THE_POSTERIOR = {"best_normal": (0.2, 0.2), "laplace": (0.2, 0.2)}
# The slowest methods meet the cases that tell most about them. `make bench` has every pair, and
# test_step.py has sampled masks on a linear model and on a network.
ONLY_ON = {
    "step, sampled masks": ["logistic"],
    "regression VB, sampled masks": ["logistic", "Pima"],
    "ADVI": ["logistic", "non-affine"],
    "ADVI, diagonal": ["linear"],
}
PAIRS = [
    (case, method) for case in CASES for method in METHODS if case in ONLY_ON.get(method, CASES)
]


@cache
def fitted(case, method):
    options = METHODS[method].options
    with warnings.catch_warnings():
        # A diagonal normal is too narrow by design, and two posteriors are skewed. k may say so.
        if "covariance" in options or case in ("logistic", "non-affine"):
            warnings.filterwarnings("ignore", ".*Pareto k")
        return fit(CASES[case](), options)


def assert_within(found, reference, bounds):
    error, ratio = found.errors(reference)
    assert error < bounds[0]
    assert abs(ratio - 1) < bounds[1]


@pytest.mark.parametrize(("case", "method"), PAIRS)
@pytest.mark.compiled
def test_every_method_keeps_its_limits(case, method):
    (options, target, bounds), idata = METHODS[method], fitted(case, method)
    assert_within(Moments.of(idata), getattr(CASES[case](), target), bounds)
    if target in FROM_THE_POSTERIOR:
        assert_within(Moments.of(idata), CASES[case]().truth, FROM_THE_POSTERIOR[target])
    assert az.rhat(idata)["w"].max() < 1 + bounds[0] / 10
    assert idata.posterior.attrs["method"] == options["method"]
    assert idata.posterior.attrs["expectation"] == options.get("expectation", "exact")


def test_no_method_is_left_out():
    assert {method.options["method"] for method in METHODS.values()} == set(OPTIONS)


def test_the_conjugate_method_keeps_its_limits():
    idata, truth = conjugate()
    assert_within(Moments.of(idata), truth, limits())


@pytest.mark.parametrize("case", CASES)
def test_a_method_that_does_not_apply_is_refused(case):
    with pytest.raises(ValueError, match=r"method must be one of.*'conjugate'"):
        fit(CASES[case](), {"method": "conjugate"})
    with pytest.raises(UnsupportedModelError, match="samples no masks"):
        fit(CASES[case](), {"method": "split_hmc", "expectation": "monte_carlo"})
    with pytest.raises(ValueError, match="correction an approximation"):
        fit(CASES[case](), {"method": "step", "expectation": "gaussian"})


def test_the_references_agree_with_closed_forms_and_quadrature():
    normal, skewed = CASES["linear"](), CASES["logistic"]()
    for found in (normal.laplace, normal.best_normal):
        assert_within(found, normal.truth, (1e-3, 1e-3))
    assert_within(normal.mean_field, normal.diagonal_laplace, (1e-3, 1e-3))
    assert_within(Case(skewed.model, skewed.log_density).truth, skewed.truth, (0.01, 0.01))


@pytest.mark.parametrize("case", CASES)
def test_a_references_gradient_is_that_of_its_density(case):
    case = CASES[case]()
    wanted = numerical_gradient(lambda w: case.log_density(w)[0], case.mode + 0.2)
    np.testing.assert_allclose(case.log_density(case.mode + 0.2)[1], wanted, rtol=1e-6)


@pytest.mark.compiled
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
    error, ratio = advi.errors(Moments.of(fitted("Pima", "step")))
    assert error < 0.2
    assert abs(ratio - 1) < 0.2


@pytest.mark.parametrize("case", CASES)
def test_laplaces_normal_is_that_of_an_independent_optimiser(case):
    case, how = CASES[case](), "enumerate" if case == "non-affine" else "exact"
    flat = FlatDensity(Plan(MaskedDensity(case.model), {"y": how}))
    normal = laplace(flat.under([]), np.zeros(flat.size))
    assert_within(
        Moments(normal.mean, normal.sd), Moments(case.mode, case.laplace.sd), (1e-3, 1e-3)
    )


@pytest.mark.compiled
def test_the_papers_laplace_is_judged_against_the_exact_posterior():
    case = CASES["Pima"]()
    idata = fit(case, {"method": "laplace", "expectation": "gaussian"})
    assert idata.posterior.attrs["expectation"] == "gaussian"
    assert Moments.of(idata).errors(case.truth)[0] < 0.4
    assert (
        idata.posterior.attrs["pareto_k"] != fitted("Pima", "Laplace").posterior.attrs["pareto_k"]
    )


def matches_closed_form(idata):
    error, ratio = Moments.of(idata).errors(linear(1.0).truth)
    return error < 0.1 and abs(ratio - 1) < 0.1 and az.rhat(idata, var_names="w")["w"].max() < 1.01


@pytest.mark.compiled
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
