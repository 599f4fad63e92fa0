"""Data on which a fit once went wrong without a word: ties, remote rows, width and weights."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import bayesdrop as bd
from bayesdrop._numerics.rounding import grid_step
from bayesdrop.exceptions import DropoutWarning
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from benchmarks.laplace_means import simulate
from tests.builders.data import draws_of, table

pytestmark = pytest.mark.filterwarnings("ignore:.*Pareto k is")
QUIET = {"random_seed": 0, "progressbar": False}


def ratings(top):
    """From 1 to 5, of which this share is 5."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    liking = X[:, 0] + rng.normal(size=200)
    return X, np.clip(np.floor(5 + liking - np.quantile(liking, 1 - top)), 1, 5)


TIED = {
    "ratings": lambda: (*ratings(0.64), {}),
    "fewer ties": lambda: (*ratings(0.45), {}),
    "in other units": lambda: (ratings(0.64)[0], ratings(0.64)[1] / 7 - 3, {}),
    "on no grid": lambda: (ratings(0.64)[0], np.log(ratings(0.64)[1]), {}),
    "a spike beside amounts": lambda: (
        *(X := ratings(0.64)[0], (ratings(0.64)[1] - 5) * np.exp(X[:, 2] / 9)),
        {},
    ),
    "by their weights": lambda: (
        *ratings(0.3),
        {"weights": np.where(ratings(0.3)[1] == 5, 4, 1)},
    ),
}


@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.parametrize("rate", ["cv", 0.3])
@pytest.mark.parametrize("kind", TIED)
def test_ties_do_not_collapse_a_student_t(kind, rate):
    X, y, others = TIED[kind]()
    glm = bd.GLM(X, y, family="student_t", rate=rate, **others)
    idata = glm.fit(100, method="laplace", **QUIET)
    assert draws_of(idata, "sigma").min() > y.std() / 5
    assert np.quantile(draws_of(idata)[:, 0], 0.01) > 0
    drawn = glm.predict(idata, random_seed=0).posterior_predictive
    assert abs(drawn["y"] - drawn["mu"]).median() > y.std() / 10


@pytest.mark.usefixtures("_brief_pareto_check")
def test_sigma_is_no_finer_than_the_rounding_where_each_arm_has_its_own_ties(tmp_path):
    rng = np.random.default_rng(0)
    arm = np.arange(200) % 4
    y = 2 * arm + rng.choice([-1, 0, 1], 200, p=[0.1, 0.8, 0.1])
    glm = bd.GLM(arm, y, family="student_t", rate=0)
    idata = glm.fit(100, method="laplace", **QUIET)
    assert draws_of(idata, "sigma").min() > 1 / np.sqrt(12)
    glm.save(tmp_path / "fit.nc", idata)
    again = bd.load(tmp_path / "fit.nc")[0].fit(100, method="laplace", **QUIET)
    np.testing.assert_allclose(draws_of(again, "sigma"), draws_of(idata, "sigma"))


def test_the_pymc_model_has_the_same_floors():
    glm = bd.GLM(*ratings(0.64), family="student_t", rate=0)
    for name, floor, law in [
        ("sigma", 1 / np.sqrt(12), stats.lognorm(3, scale=ratings(0.64)[1].std())),
        ("nu", 2 * 0.64 / 0.36, stats.lognorm(1, scale=8)),
    ]:
        assert pm.logp(glm.model[name], floor + 0.7).eval() == pytest.approx(law.logpdf(0.7))


@given(
    step=st.sampled_from([1, 0.1, 0.25, 1 / 3, 1e-4, 500]),
    start=st.floats(-100, 100),
    places=st.sets(st.integers(0, 300), min_size=2),
)
def test_a_grids_step_is_the_greatest_common_divisor(step, start, places):
    places = np.array(sorted(places))
    wanted = step * np.gcd.reduce(np.diff(places))
    assert grid_step(start + step * places) == pytest.approx(wanted, rel=1e-4)


def with_wild_cells(cells):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    y = X[:, 0] + rng.normal(size=300)
    X[: len(cells), 0] = cells
    return X, y


@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.parametrize(
    ("cells", "options", "method"),
    [
        ([1e6], {"rate": 0}, "laplace"),
        ([1e3, -1e4], {"rate": 0}, "laplace"),
        ([99] * 3, {"rate": 0}, "laplace"),
        ([1e6], {"rates": [0]}, "laplace"),
        ([1e6], {"rate": 0, "groups": np.arange(300) % 5}, "laplace"),
        pytest.param([1e6], {"rate": 0}, "nuts", marks=pytest.mark.compiled),
    ],
)
def test_remote_rows_do_not_hold_a_student_t_in_a_lower_mode(cells, options, method):
    X, y = with_wild_cells(cells)
    idata = bd.GLM(X, y, family="student_t", **options).fit(300, method=method, **QUIET)

    def loss(v):
        return -stats.t.logpdf(y, np.exp(v[4]), v[0] + X @ v[1:3], np.exp(v[3])).sum()

    best = optimize.minimize(loss, [0, 1, 0, 0, 1], method="Nelder-Mead").x[1]
    slopes = draws_of(idata)[:, 0]
    assert best > 0.8
    assert abs(slopes.mean() - best) < 2 * slopes.std() < 0.2  # A search narrows the prior.


@pytest.mark.usefixtures("_brief_pareto_check")
def test_a_remote_row_that_agrees_still_counts():
    X, y = with_wild_cells([1e4])
    y[0] = 1e4
    idata = bd.GLM(X, y, family="student_t", rate=0).fit(100, method="laplace", **QUIET)
    np.testing.assert_allclose(draws_of(idata)[:, 0], 1, atol=1e-3)


def totals(glm, idata):
    return glm.predict(idata, noise="posterior").posterior_predictive["mu"].sum("obs")


@pytest.mark.compiled
@pytest.mark.parametrize("shape", [(100, 20), (40, 120)], ids=["tall", "wide"])
@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
@pytest.mark.long
def test_laplaces_means_are_those_of_nuts(family, shape):
    glm = bd.GLM(*simulate(family, *shape), family=family, rate=0.3)
    exact = totals(glm, glm.fit(500, tune=300, chains=2, cores=1, method="nuts", **QUIET))
    by_hand = bd.sample(model=glm.model, method="laplace", **QUIET)
    for idata in (glm.fit(method="laplace", **QUIET), by_hand):
        assert totals(glm, idata).mean() == pytest.approx(exact.mean().item(), rel=0.05)


@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.parametrize(
    ("family", "columns", "others"),
    [
        ("bernoulli", 2000, {}),
        ("bernoulli", 25, {}),
        ("poisson", 25, {}),
        ("poisson", 200, {}),
        ("poisson", 3, {"groups": np.arange(150) // 2}),
        ("binomial", 25, {"trials": 1}),
        ("categorical", 25, {}),
    ],
)
def test_at_rate_zero_laplaces_total_is_the_observed_one(family, columns, others):
    """Under a canonical link and a wide prior, the intercept's score makes the posterior's so."""
    X, y = simulate("poisson" if family == "poisson" else "bernoulli", 150, columns)
    glm = bd.GLM(X, y, family=family, rate=0, **others)
    found = totals(glm, glm.fit(method="laplace", **QUIET))
    found = found.isel({"class": 1}) if family == "categorical" else found
    assert found.mean() == pytest.approx(y.sum(), rel=0.05)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("route", ["builder", "by hand"])
@pytest.mark.parametrize("method", ["laplace", "conjugate"])
def test_one_seed_gives_the_fit_and_its_predictions_different_numbers(method, route, seed):
    X, y, _ = table()
    glm = bd.GLM(X, y, rate=0)
    idata = glm.fit(method=method, random_seed=seed)
    if route == "builder":
        drawn = glm.predict(idata, X[:1], random_seed=seed).predictions
        noise = (drawn["y"] - drawn["mu"]).values.ravel()
    else:
        drawn = bd.predict(idata, model=glm.model, random_seed=seed).posterior_predictive
        noise = (drawn["y"][..., 0].values.ravel() - draws_of(idata) @ X[0]) - draws_of(
            idata, "intercept"
        )
    for values in (draws_of(idata, "sigma"), *draws_of(idata).T):
        assert abs(np.corrcoef(noise, values)[0, 1]) < 4 / np.sqrt(len(noise))


def levels_and_noise(rows, rng):
    return pd.DataFrame({"level": pd.Categorical(rng.integers(60, size=rows), range(60))})


def test_importance_weights_keep_their_rows_whole():
    rng = np.random.default_rng(0)
    X, y = levels_and_noise(200, rng), rng.random(200) < 0.3
    weights = rng.lognormal(size=200)
    fit = BayesianDropoutClassifier().fit(X, y, sample_weight=weights / weights.mean())
    p = fit.predict_proba(X)[:, 1]
    loss = -np.mean(0.3 * np.log(p) + 0.7 * np.log1p(-p))
    assert loss < stats.bernoulli(0.3).entropy() + 0.03


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("route", ["builder", "by hand"])
def test_loo_leaves_out_whole_a_row_whose_weight_is_no_count(route):
    X, y, _ = table()
    weights = np.r_[2.5, np.ones(39)]
    y[0] += 1
    glm = bd.GLM(X, y, rate=0, weights=weights)
    idata = glm.fit(4000, random_seed=0)
    score = glm.loo(idata) if route == "builder" else bd.loo(idata, model=glm.model)
    rest = bd.GLM(X[1:], y[1:], rate=0)
    refit = rest.fit(20_000, random_seed=0)
    mu = draws_of(rest.predict(refit, X[:1]), "mu", "predictions")[:, 0]
    wanted = np.log(stats.norm.pdf(y[0], mu, draws_of(refit, "sigma")).mean())
    assert score.elpd_i[0] / 2.5 == pytest.approx(wanted, abs=0.1)


@pytest.mark.parametrize(("total", "words"), [(40_000, "40,000"), (1, "1")])
def test_weights_that_are_no_counts_say_how_many_rows_they_stand_for(total, words):
    X, y, _ = table()
    weights = np.random.default_rng(0).lognormal(size=40)
    weights *= total / weights.sum()
    message = rf"40 rows stand for {words} rows.*weights?\.mean\(\)"
    with pytest.warns(DropoutWarning, match=message):
        bd.GLM(X, y, rate=0.1, weights=weights)
    with pytest.warns(DropoutWarning, match=message):
        BayesianDropoutRegressor(0.1).fit(X, y, sample_weight=weights)


@pytest.mark.parametrize("weights", [np.arange(40) * 1000, np.arange(40) * 10 + 1e-9])
def test_counts_of_any_size_do_not(weights):
    X, y, _ = table()
    glm = bd.GLM(X[1:], y[1:], rate=0.1, weights=weights[1:])
    assert glm._data.response.are_counts
