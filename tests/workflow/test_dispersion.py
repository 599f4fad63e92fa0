"""Which variables the test stage shifts."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymc.initial_point import make_initial_point_fn

import bayesdrop as bd
from bayesdrop._routes.model.dispersion import find_dispersions
from bayesdrop._stage.calibration import Shift

X = np.linspace(-1, 1.5, 8)
Z, GROUP, exp = np.c_[X, np.ones(8)], np.arange(8) % 2, pm.math.exp
POSITIVE, COUNTS = {"observed": np.linspace(0.1, 0.8, 8)}, {"observed": np.arange(8)}


def scale(name="s", **options):
    return pm.HalfNormal(name, **options)


def by_mean(h):
    k = scale()
    pm.Weibull("y", k, exp(h) / pt.gamma(1 + 1 / k), **POSITIVE)


def varying(h):
    spread = scale("tau") * pm.Normal("z", shape=2)
    pm.Normal("y", h, exp(pm.Normal("s") + spread[GROUP]), **POSITIVE)


def correlated(h):
    chol, _, _ = pm.LKJCholeskyCov("s", n=2, eta=2, sd_dist=pm.HalfNormal.dist(shape=2))
    pm.MvNormal("y", pt.stack([h, h], 1), chol=chol, observed=Z)


def in_two(h):
    pm.Normal("y", h, s := scale(), **POSITIVE)
    pm.Normal("other", s, **POSITIVE)


def ordered(h):
    cuts = pm.Normal("c", [0, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", h, cuts, observed=GROUP, compute_p=False)


CASES = {
    "t": (lambda h: pm.StudentT("y", scale("nu"), mu=h, sigma=scale(), **POSITIVE), {"s", "nu"}),
    "precision": (lambda h: pm.Normal("y", h, tau=scale(), **POSITIVE), {"s"}),
    "by group": (lambda h: pm.Normal("y", h, scale(shape=2)[GROUP], **POSITIVE), {"s"}),
    "own predictor": (
        lambda h: pm.Normal("y", h, exp(pm.Normal("s") + pm.Normal("g") * X), **POSITIVE),
        {"s"},
    ),
    "thinned predictor": (
        lambda h: pm.Normal("y", pm.Normal("mu"), exp(h), **POSITIVE),
        {"intercept"},
    ),
    "varying": (varying, {"s"}),
    "gamma": (lambda h: pm.Gamma("y", mu=exp(h), sigma=scale(), **POSITIVE), {"s"}),
    "beta": (lambda h: pm.Beta("y", mu=pm.math.sigmoid(h), nu=scale(), **POSITIVE), {"s"}),
    "lognormal": (lambda h: pm.LogNormal("y", h, scale(), **POSITIVE), {"s"}),
    "Weibull by its mean": (by_mean, {"s"}),
    "zero-inflated": (
        lambda h: pm.ZeroInflatedNegativeBinomial(
            "y", pm.Beta("psi", 2, 2), exp(h), scale(), **COUNTS
        ),
        {"s"},
    ),
    "hurdle": (
        lambda h: pm.HurdleNegativeBinomial("y", pm.Beta("psi", 2, 2), exp(h), scale(), **COUNTS),
        {"s"},
    ),
    "censored": (
        lambda h: pm.Censored("y", pm.Weibull.dist(scale(), exp(h)), None, 0.8, **POSITIVE),
        {"s"},
    ),
    "mixture": (
        lambda h: pm.Mixture(
            "y",
            pm.Dirichlet("weights", [1, 1]),
            [pm.Normal.dist(h, scale()), pm.Normal.dist(0, 3)],
            **POSITIVE,
        ),
        {"s"},
    ),
    "custom": (
        lambda h: pm.CustomDist(
            "y", h, scale(), logp=lambda y, h, s: -abs(y - h) / s - pt.log(2 * s), **POSITIVE
        ),
        {"s"},
    ),
    "custom intercept": (
        lambda h: pm.CustomDist(
            "y", h, pm.Normal("b", 1), logp=lambda y, h, b: y * (h + b) - exp(h + b), **COUNTS
        ),
        {"b"},  # It might be a log scale, and as it is not, its shift is the level.
    ),
    "custom baseline": (
        lambda h: pm.CustomDist(
            "y",
            h,
            scale(),
            dist=lambda h, b, size: pm.Poisson.dist(b * exp(h), size=size),
            **COUNTS,
        ),
        set(),
    ),
    "autoregression": (
        lambda h: pm.AR("y", h[:1], scale(), init_dist=pm.Normal.dist(), **POSITIVE),
        {"s"},
    ),
    "matrix": (
        lambda h: pm.MatrixNormal(
            "y", pt.stack([h, h], 1), np.eye(8), colcov=scale() ** 2 * np.eye(2), observed=Z
        ),
        {"s"},
    ),
    "multivariate": (correlated, {"s"}),
    "fixed noise": (lambda h: pm.Normal("y", h, 0.1 * exp(h), **POSITIVE), set()),
    "psi": (lambda h: pm.ZeroInflatedPoisson("y", pm.Beta("p", 2, 2), exp(h), **COUNTS), set()),
    "cutpoints": (ordered, set()),
    "no mask": (lambda h: pm.Normal("y", 0, scale(), **POSITIVE), set()),
}


def found_in(likelihood):
    with pm.Model() as model:
        effect = scale("sd") * pm.Normal("a", [1, -2])[GROUP]
        likelihood(pm.Normal("intercept") + effect + X * bd.Dropout("t", pm.Normal("w", 1), 0.3))
    point = make_initial_point_fn(model=bd.without_dropout(model), return_transformed=False)(0)
    return find_dispersions(model, {name: value[None] for name, value in point.items()})


@pytest.mark.parametrize("case", CASES)
def test_only_what_sets_the_dispersion_is_shifted(case):
    likelihood, wanted = CASES[case]
    found = found_in(likelihood)
    assert set(found.shifts) == wanted
    assert not found.entangled


def test_an_intercept_among_coefficients_moves_alone():
    found = found_in(lambda h: pm.Normal("y", h, exp(Z @ pm.Normal("g", shape=2)), **POSITIVE))
    assert found.shifts == {"g": Shift(0.0, None, None, 1)}


def test_a_shift_keeps_to_the_bounds():
    found = found_in(lambda h: pm.Normal("y", h, pm.Uniform("s", 1, 3), **POSITIVE))
    assert found.shifts == {"s": Shift(0.0, 1.0, 3.0)}


@pytest.mark.parametrize("case", [in_two, lambda h: pm.Gamma("y", scale(), exp(-h), **POSITIVE)])
def test_a_dispersion_that_is_also_a_location_is_named(case):
    assert found_in(case) == ({}, ["s"])


@given(st.floats(-5, 5), st.sampled_from([None, 1.0]), st.sampled_from([None, 3.0]))
def test_a_shift_is_a_step_on_pymcs_unconstrained_scale(by, lower, upper):
    values = np.array([1.5, 2.5])
    moved = Shift(by, lower, upper)(values)

    def free(x):
        ends = [np.log(abs(x - bound)) for bound in (lower, upper) if bound is not None]
        return x if not ends else ends[0] - ends[1] if len(ends) == 2 else ends[0]

    # PyMC's scale under an upper bound alone runs the other way.
    sign = -1 if lower is None and upper is not None else 1
    np.testing.assert_allclose(free(moved) - free(values), sign * by, atol=1e-9)
