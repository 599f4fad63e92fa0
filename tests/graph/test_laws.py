"""Every mask law through every expectation: the answer is right, or the law is refused."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayesdrop as bd
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.expectations.sampled import SampledTerms
from bayesdrop._kernel.laws import MASK_LAWS, MaskLaw
from bayesdrop.exceptions import ApproximationWarning, UnsupportedModelError
from tests import oracles


class Uniform(MaskLaw):
    """Neither two-point nor normal, and with a variance of its own."""

    name = "uniform"

    def quantile(self, uniform, rate, xp=special):
        return (1 - rate) * (1 + 2 * rate * (2 * uniform - 1))

    def variance(self, rate):
        return 4 * rate**2 / 3


RATE, W, Y = 0.4, np.array([0.9, -0.7]), np.array([1, 0, 1])
X = np.array([[1.0, 0.5], [-0.4, 1.3], [0.8, -1.1]])
_hermite, _legendre = special.roots_hermitenorm(80), special.roots_legendre(80)
# law -> values of m/p and their weights
RULES = {
    "bernoulli": (np.array([0, 1 / (1 - RATE)]), np.array([RATE, 1 - RATE])),
    "gaussian": (1 + np.sqrt(RATE / (1 - RATE)) * _hermite[0], _hermite[1] / _hermite[1].sum()),
    "uniform": (1 + 2 * RATE * _legendre[0], _legendre[1] / 2),
}
# One likelihood for each curve of the exact forms, and one that has none.
LIKELIHOODS = {
    "normal": (lambda h: pm.Normal("y", h, observed=Y), lambda h: stats.norm.logpdf(Y, h)),
    "logistic": (
        lambda h: pm.Bernoulli("y", logit_p=h, observed=Y),
        lambda h: oracles.bernoulli_loglik(Y, h),
    ),
    "poisson": (
        lambda h: pm.Poisson("y", pm.math.exp(h), observed=Y),
        lambda h: stats.poisson.logpmf(Y, np.exp(h)),
    ),
    "student": (
        lambda h: pm.StudentT("y", 7, mu=h, observed=Y),
        lambda h: stats.t.logpdf(Y, 7, h),
    ),
}


@pytest.fixture(params=[*MASK_LAWS, "uniform"])
def law(request, monkeypatch):
    monkeypatch.setitem(MASK_LAWS, "uniform", Uniform())
    return MASK_LAWS[request.param]


def model_of(law, likelihood):
    with pm.Model() as model:
        thinned = bd.Dropout("t", pm.Normal("w", shape=2), RATE, noise=law.name)
        LIKELIHOODS[likelihood][0](X @ thinned)
    return model


def expected(law, likelihood, as_normal=False):
    (values, weights), loglik = RULES[law.name], LIKELIHOODS[likelihood][1]
    if as_normal:
        sd = np.sqrt(weights @ (values - 1) ** 2 * (X**2 @ W**2))
        return oracles.normal_expectation(loglik, X @ W, sd)
    masks = np.stack(np.meshgrid(values, values), axis=-1).reshape(-1, 2)
    return np.outer(weights, weights).ravel() @ loglik(masks * W @ X.T)


def is_refused(law, likelihood, expectation):
    if expectation == "exact":
        known = law.name in ("bernoulli", "gaussian")
        return not (known or likelihood == "normal")
    return expectation == "enumerate" and law.name != "bernoulli"


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("expectation", ["exact", "gaussian", "enumerate", "monte_carlo"])
def test_every_law_through_every_expectation(law, likelihood, expectation):
    model = model_of(law, likelihood)
    if is_refused(law, likelihood, expectation):
        with pytest.raises(UnsupportedModelError, match="does not apply to 'y'"):
            bd.average_masks(model, expectation=expectation)
        return
    averaged = bd.average_masks(model, expectation=expectation, n_masks=4096)
    rows, _ = oracles.rows_and_gradient(averaged, {"w": W})
    wanted = expected(law, likelihood, as_normal=expectation == "gaussian")
    if expectation == "monte_carlo":
        assert abs(rows.sum() - wanted.sum()) < 6 * averaged.expectation_error({"w": W}) + 1e-3
    else:
        np.testing.assert_allclose(rows, wanted, atol=1e-6)


def test_fresh_masks_are_unbiased(law):
    density = MaskedDensity(model_of(law, "logistic"))
    sampled = SampledTerms(density.terms)
    masks = sampled.draw(np.random.default_rng(0), count=16, batches=200)
    values = {var: W if var.name == "w" else Y for var in density.parents}
    values |= dict(zip(sampled.inputs, masks, strict=True))
    draws = sampled.estimates.eval(values, mode=oracles.INTERPRETED)
    batches = draws.reshape(200, 16).mean(axis=1)
    assert abs(batches.mean() - expected(law, "logistic").sum()) < 4 * stats.sem(batches)


def test_a_law_agrees_with_its_definition(law):
    values, weights = RULES[law.name]
    assert law.variance(RATE) == pytest.approx(weights @ (values - 1) ** 2)
    spread = law.quantile((np.arange(10**5) + 0.5) / 10**5, RATE) / (1 - RATE)
    assert [spread.mean(), spread.var()] == pytest.approx([1, law.variance(RATE)], abs=1e-4)
    if law.name != "uniform":
        t = np.array([0, 0.7, -2.0, 1 - 0.5j])
        wanted = np.exp(1j * np.outer(t, values - 1)) @ weights
        np.testing.assert_allclose(law.characteristic(t, RATE), wanted, atol=1e-12)


@pytest.mark.parametrize("law", ["uniform"], indirect=True)
def test_what_a_law_lacks_is_refused(law):
    model = model_of(law, "logistic")
    with pytest.warns(ApproximationWarning, match="uniform noise has no exact form"):
        assert bd.average_masks(model).expectations == {"y": "monte_carlo"}
    with pytest.raises(UnsupportedModelError, match="no density"):
        bd.learn_masks(model)
    with pytest.raises(UnsupportedModelError, match="no characteristic function"):
        law.characteristic(1.0, RATE)
