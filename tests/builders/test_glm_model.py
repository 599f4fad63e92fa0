"""`GLM.model` and the fast paths are the same posterior."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import sparse, stats

import bayesdrop as bd
from bayesdrop._builders.transforms import PartlyCentred, Standardised, Whitened
from bayesdrop._families.family import FAMILIES
from bayesdrop._regression.fitting.objective import LogPosterior
from tests.builders.data import EXACT_FAMILIES, conjugate_of, draws_of, frame, table

pytestmark = pytest.mark.filterwarnings("ignore:method='laplace' approximates")


def model_log_densities(glm, variables):
    """In the units of the data, but of the log or logit of each bounded variable."""
    averaged = bd.average_masks(glm.model, expectation="exact")
    for rv in averaged.free_RVs:  # PyMC's edits refuse a model that has starting values.
        averaged.set_initval(rv, None)
    model = pm.model.transform.conditioning.remove_value_transforms(averaged)
    logp = model.compile_logp(mode="FAST_COMPILE")
    names = [rv.name for rv in model.free_RVs]
    values = [logp({name: variables[name][i] for name in names}) for i in range(3)]
    for name in {"sigma", "alpha", "cutpoint_gaps", "nu", "kappa", "psi"} & set(names):
        values += np.log(variables[name]).reshape(3, -1).sum(axis=1)
    if "psi" in names:
        values += np.log1p(-variables["psi"])
    return np.array(values)


@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.parametrize("family", EXACT_FAMILIES[1:])
def test_fast_log_density_equals_the_averaged_models(family):
    X, y, arguments = frame(family)
    glm = bd.GLM(X, y, family=family, rate=0.3, offset=np.linspace(0, 1, len(y)), **arguments)
    variables = glm._draws(glm.fit(3, chains=1, method="laplace", random_seed=0))
    density = LogPosterior(glm._problem, glm._shrinkage)
    fast = density.at_many(glm._problem.as_points(variables)).value
    assert np.ptp(fast - model_log_densities(glm, variables)) < 1e-5 < np.ptp(fast)


@pytest.mark.parametrize("hold", ["frame", "sparse"])
def test_conjugate_density_equals_the_averaged_models(hold):
    X, y, _ = frame()
    if hold == "sparse":
        X = sparse.random_array((len(y), 5), density=0.4, rng=np.random.default_rng(0))
    glm = bd.GLM(X, y, rate=0.3, offset=np.linspace(0, 1, len(y)))
    variables = glm._draws(glm.fit(3, chains=1))
    fit, sigma = conjugate_of(glm), variables["sigma"]
    theta = glm._problem.as_points(variables)[:, :-1]
    standard = np.linalg.solve(fit.precision.root, (theta - fit.mean).T)
    fast = stats.norm.logpdf(standard, scale=sigma).sum(axis=0)
    fast += stats.invgamma.logpdf(sigma**2, fit.shape, scale=fit.rate) + 2 * np.log(sigma)
    assert np.ptp(fast - model_log_densities(glm, variables)) < 1e-6


def test_categorical_density_equals_the_models_at_rate_zero():
    X, y, _ = frame("categorical")
    glm = bd.GLM(X, y, family="categorical", rate=0)
    variables = glm._draws(glm.fit(3, chains=1, method="laplace", random_seed=0))
    density = LogPosterior(glm._problem, glm._shrinkage)
    fast = density.at_many(glm._problem.as_points(variables)).value
    assert np.ptp(fast - model_log_densities(glm, variables)) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_model_is_generative_with_one_mask_entry_for_a_categorical(family):
    X, y, arguments = frame(family)
    model = bd.GLM(X, y, family=family, rate=0.3, prior_scale=0.01, **arguments).model
    prior = pm.sample_prior_predictive(
        3, model, random_seed=0, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    assert prior.prior["w_tilde_mask"].shape == (1, 3, 4)
    assert prior.prior["w"].shape[2] == 6
    assert prior.prior_predictive["y"].shape == (1, 3, len(y))


ROOT = np.triu(np.arange(1.0, 10).reshape(3, 3))


@pytest.mark.parametrize(
    ("transform", "shape", "prior_sd"),
    [
        (Standardised(0.3), (3,), 2.0),
        (Standardised(0.3, free_shift=True), (3,), 2.0),
        (Whitened(ROOT, free_shift=False), (3,), 2.0),
        (Whitened(ROOT, free_shift=True), (3, 4), [[2.0], [0.1], [5.0]]),
        (PartlyCentred(np.array([0.1, 1, 7]), free_shift=True), (3,), 2.0),
    ],
)
def test_a_transform_has_its_inverse_and_jacobian(transform, shape, prior_sd):
    z, inputs = pt.tensor(shape=shape), (pt.as_tensor(0.5), pt.as_tensor(np.array(prior_sd)))
    x = transform.backward(z, *inputs)
    outputs = [x, transform.forward(x, *inputs), transform.log_jac_det(z, *inputs).sum()]
    evaluate = pytensor.function([z], outputs, mode="FAST_COMPILE")
    point = np.random.default_rng(0).normal(size=shape)
    at, back, log_det = evaluate(point)
    jacobian = [(evaluate(point + e.reshape(shape))[0] - at).ravel() for e in np.eye(point.size)]
    np.testing.assert_allclose(back, point)
    assert log_det == pytest.approx(np.linalg.slogdet(jacobian)[1])


@pytest.mark.compiled
def test_conjugate_draws_match_nuts_on_the_model():
    X, y, _ = frame()
    glm = bd.GLM(X, 1e4 * y, rate=0.3)
    exact = glm.fit(20_000, chains=2, random_seed=0)
    nuts = glm.fit(1500, chains=2, method="nuts", random_seed=0, progressbar=False)
    assert exact.posterior.attrs["method"] == "conjugate"
    assert set(nuts.posterior) == set(exact.posterior) == {"intercept", "w", "sigma"}
    assert not nuts.sample_stats["diverging"].any()
    for name in exact.posterior:
        assert nuts.posterior[name].dims == exact.posterior[name].dims
        assert az.rhat(nuts, var_names=name)[name].max() < 1.01
        a, b = draws_of(exact, name), draws_of(nuts, name)
        assert np.all(np.abs(a.mean(axis=0) - b.mean(axis=0)) < 0.1 * a.std(axis=0))
        np.testing.assert_allclose(b.std(axis=0), a.std(axis=0), rtol=0.1)


@pytest.mark.slow
@pytest.mark.compiled
def test_laplace_matches_nuts_on_the_model():
    X, y, _ = frame("poisson", rows=200)
    glm = bd.GLM(X, y, family="poisson", rate=0.3)
    laplace = glm.fit(4000, chains=2, method="laplace", random_seed=0)
    nuts = glm.fit(chains=2, random_seed=0, progressbar=False)
    assert laplace.posterior.attrs["pareto_k"] < 0.7
    for name in ("intercept", "w"):
        a, b = draws_of(nuts, name), draws_of(laplace, name)
        assert np.all(np.abs(a.mean(axis=0) - b.mean(axis=0)) < 0.4 * a.std(axis=0))
        np.testing.assert_allclose(b.std(axis=0), a.std(axis=0), rtol=0.2)
    ours, generic = glm.loo(nuts), bd.loo(nuts, model=glm.model)
    np.testing.assert_allclose(ours.elpd_i, generic.elpd_i, atol=1e-3)


def test_normal_laplace_is_near_the_conjugate_posterior():
    X, y, _ = table(rows=400)
    glm = bd.GLM(X, y, rate=0.3)
    exact, laplace = (glm.fit(5000, method=m, random_seed=0) for m in ("conjugate", "laplace"))
    assert laplace.posterior.attrs["pareto_k"] < 0.7
    for name in exact.posterior:
        a, b = draws_of(exact, name), draws_of(laplace, name)
        assert np.all(np.abs(a.mean(axis=0) - b.mean(axis=0)) < 0.4 * a.std(axis=0))
        np.testing.assert_allclose(b.std(axis=0), a.std(axis=0), rtol=0.1)
