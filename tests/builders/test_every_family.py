"""Every registered family goes through the whole workflow, and nothing else knows its name."""

import ast
import pickle
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pymc.blocking import DictToArrayBijection, RaveledVars
from scipy import special, stats

import bayesdrop as bd
from bayesdrop._families.family import FAMILIES, Curve, Expansion, Family, Parameter
from bayesdrop._families.response import LOG, POSITIVE
from bayesdrop._inference.methods import OPTIONS
from bayesdrop._regression.fitting.objective import Likelihood, LogPosterior
from tests.builders.data import draws_of, table
from tests.oracles import interpreted, numerical_gradient

# The reciprocal of a gamma variable with the mean exp(−h). Its shape is written as a product, to
# have two further parameters, one on each scale.
INVERSE_GAMMA = Family(
    "inverse_gamma",
    POSITIVE,
    LOG,
    log_density=lambda xp, y, h, size, share: (
        size * share * (xp.log(size * share) + h - xp.log(y) - xp.exp(h) / y)
        - xp.gammaln(size * share)
        - xp.log(y)
    ),
    draw=lambda rng, m, size, share: m * size * share / rng.gamma(size * share, 1 + 0 * m),
    observe=lambda pm, h, size, share, **data: pm.InverseGamma(
        "y", size * share, size * share * pm.math.exp(h), **data
    ),
    parameters=lambda response: [Parameter("size", 2, 1), Parameter("share", 0.5, 0.3, "logit")],
    expand=lambda xp, y, size, share: Expansion(
        size * share, [Curve("exp", -size * share, -xp.log(y))]
    ),
    distribution="invgamma",
    read=lambda xp, a, b: (xp.log(b) - xp.log(a), {"size": a, "share": a**0}),
)
NAMES = [*FAMILIES, INVERSE_GAMMA.name]
QUICK = {"chains": 1, "random_seed": 0, "progressbar": False}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, INVERSE_GAMMA.name, INVERSE_GAMMA)


def data(family, rows=150, columns=2):
    return table("gamma" if family == INVERSE_GAMMA.name else family, rows, columns)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:method='.*' approximates", "ignore:.*Gaussian approximation")
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.parametrize("family", NAMES)
def test_search_fit_predict_loo_and_save(family, tmp_path):
    X, y, arguments = data(family)
    glm = bd.GLM(X, y, family=family, prior="normal", **arguments)
    idata = glm.fit(500, method="laplace", **QUICK)
    scores = glm.rate_selection.table
    is_clear = -scores.elpd_diff[0] > max(2, scores.dse[0])
    assert glm.rate == (scores.elpd.idxmax() if is_clear else 0) < 0.7
    assert {0, 0.02, 0.05} < set(scores.index)
    # The two differ by the noise of the folds, and by averaging over the posterior.
    assert glm.loo(idata).elpd == pytest.approx(scores.elpd[glm.rate], rel=0.03)
    glm.save(tmp_path / "model.nc", idata)
    expected = glm.predict(idata, X, random_seed=0, **arguments)
    for other, draws in (bd.load(tmp_path / "model.nc"), (pickle.loads(pickle.dumps(glm)), idata)):
        xr.testing.assert_equal(other.predict(draws, X, random_seed=0, **arguments), expected)
    drawn = draws_of(expected, "y", "predictions")
    assert np.all(FAMILIES[family].support.contains(drawn))
    low, high = np.quantile(drawn, [0.05, 0.95], axis=0)
    assert np.mean((low <= y) & (y <= high)) > 0.9 - 4 * np.sqrt(0.09 / len(y))


@pytest.mark.parametrize("family", [name for name in NAMES if name != "normal"])
def test_the_folds_of_a_wide_search_get_together_what_each_gets_alone(family):
    X, y, arguments = data(family, rows=60, columns=12)
    glm = bd.GLM(X, y, family=family, rates=[0.2], prior_scale=0.3, cv=2, **arguments)
    problem, shrinkage = glm._problem, glm._shrinkage
    likelihood = Likelihood(problem, shrinkage.rates, gaussian=True)
    start, rng = LogPosterior(problem, shrinkage).start, np.random.default_rng(0)
    points, direction = start + rng.normal(0, 0.1, (3, len(start))), rng.normal(size=len(start))
    together = likelihood.evaluate(points, problem.response.weights)
    below, here, above = (
        likelihood.pointwise(points + step * direction).sum(axis=1) for step in (-1e-4, 0, 1e-4)
    )
    np.testing.assert_allclose(together.value, here, atol=1e-6 * len(y))
    np.testing.assert_allclose(together.gradient @ direction, (above - below) / 2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", NAMES)
def test_the_density_that_every_method_runs_on_is_that_of_enumeration(family):
    X, y, arguments = data(family, rows=20)
    model = bd.GLM(X, y, family=family, rate=0.2, prior_scale=1, **arguments).model
    averaged, enumerated = (bd.average_masks(model, expectation=e) for e in ("auto", "enumerate"))
    vector, places = DictToArrayBijection.map(averaged.initial_point())
    vector = vector + np.random.default_rng(0).normal(0, 0.3, len(vector))

    def at(function, vector):
        return function(DictToArrayBijection.rmap(RaveledVars(vector, places)))

    both = averaged.compile_fn([averaged.logp(), averaged.dlogp()], inputs=averaged.value_vars)
    value, gradient = at(both, vector)
    wanted = partial(at, interpreted(enumerated, enumerated.logp()))
    assert value == pytest.approx(wanted(vector), abs=1e-6 * len(y))
    np.testing.assert_allclose(gradient, numerical_gradient(wanted, vector), atol=1e-5 * len(y))


# Between them: the compiled kernel, closed forms, quadrature, and further parameters of each kind.
FITS = {
    "nuts": INVERSE_GAMMA.name,
    "step": "student_t",
    "split_hmc": "negative_binomial",
    "regression_vb": "ordinal",
    "advi": "normal",
}


def test_no_method_is_left_out():
    assert {"laplace", *FITS} == set(OPTIONS)


@pytest.mark.filterwarnings("ignore:method='laplace' approximates")
@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.parametrize(("method", "family"), FITS.items())
@pytest.mark.compiled
@pytest.mark.long
def test_a_method_finds_the_coefficients_of_the_fast_path(method, family):
    X, y, arguments = data(family, rows=600)
    glm = bd.GLM(X, y, family=family, rate=0.2, prior_scale=1, **arguments)
    reference = draws_of(glm.fit(20_000, method="laplace", **QUICK))
    short = {"tune": 300} if "tune" in OPTIONS[method] else {}
    idata = glm.fit(1000, method=method, **short, **QUICK)
    assert idata.posterior.attrs["method"] == method
    w, sd = draws_of(idata), reference.std(0)
    for moment, gap in (("mean", w.mean(0) - reference.mean(0)), ("sd", w.std(0) - sd)):
        # With so many rows a normal is within 0.1 sd of the posterior.
        limit = 0.1 * sd + 4 * az.mcse(idata, var_names="w", method=moment)["w"].to_numpy()
        assert np.all(abs(gap) < limit)
        assert np.all(limit < 0.4 * sd)  # A chain that hardly moves must not pass.


def test_parameters_on_both_scales_have_one_density_in_the_fast_path_and_the_model():
    X, y, _ = data(INVERSE_GAMMA.name)
    glm = bd.GLM(X, y, family=INVERSE_GAMMA.name, rate=0, prior_scale=1)
    density = LogPosterior(glm._problem, glm._shrinkage)
    model = pm.model.transform.conditioning.remove_value_transforms(bd.without_dropout(glm.model))
    logp = model.compile_logp(mode="FAST_COMPILE")

    def by_hand(point):
        h, size, share = point[0] + (X - X.mean(0)) @ point[1:3], np.exp(point[3]), point[4]
        a = size * special.expit(share)
        prior = stats.norm.logpdf(point, [np.log(y.mean()), 0, 0, 2, 0.5], [10, 1, 1, 1, 0.3])
        return stats.invgamma.logpdf(y, a, scale=a * np.exp(h)).sum() + prior.sum()

    gaps = []
    for point in np.random.default_rng(0).normal(size=(3, 5)):
        steps = 1e-6 * np.eye(5)
        slopes = [(by_hand(point + e) - by_hand(point - e)) / 2e-6 for e in steps]
        np.testing.assert_allclose(density(point).gradient, slopes, rtol=1e-5)
        size, share = np.exp(point[3]), special.expit(point[4])
        named = {"w": point[1:3], "intercept": point[0] - X.mean(0) @ point[1:3]}
        in_model = logp(named | {"size": size, "share": share}) + np.log(size * share * (1 - share))
        assert in_model == pytest.approx(by_hand(point))
        gaps.append(density(point).value - by_hand(point))
    assert np.ptp(gaps) < 1e-6


def compared_names(source):
    tests = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Compare | ast.MatchValue))
    constants = (n.value for test in tests for n in ast.walk(test) if isinstance(n, ast.Constant))
    return [value for value in constants if value in FAMILIES]


def test_nothing_outside_the_families_compares_a_familys_name():
    assert compared_names("a = f.name == 'gamma' or f in ('poisson', 3)") == ["gamma", "poisson"]
    paths = [p for p in Path(bd.__file__).parent.rglob("*.py") if "_families" not in p.parts]
    found = {path.name: compared_names(path.read_text(encoding="utf-8")) for path in paths}
    assert "glm.py" in found
    assert {name: names for name, names in found.items() if names} == {}
