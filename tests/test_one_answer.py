"""One model gives one calibrated answer, by hand, through `GLM` and through Bambi."""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import bayesdrop as bd
from bayesdrop.sklearn import BayesianDropoutRegressor

GROUPS, EACH, RATE = 40, 6, 0.5
rng = np.random.default_rng(0)
EFFECTS = stats.norm.ppf((rng.permutation(GROUPS) + 0.5) / GROUPS)


def rows(groups, effects):
    x = rng.normal(size=len(groups))
    y = 1 + 0.8 * x + effects + rng.normal(0, 0.6, len(groups))
    return pd.DataFrame({"x": x, "g": groups, "y": y})


TRAIN, SEEN = (rows(g := np.arange(GROUPS * EACH) % GROUPS, EFFECTS[g]) for _ in range(2))
NEW = rows(GROUPS + np.arange(100), stats.norm.ppf((np.arange(100) + 0.5) / 100))
FRESH = pd.concat([SEEN, NEW], ignore_index=True)
OPTIONS = {"random_seed": 0, "progressbar": False}


def by_hand(glm, idata):
    with pm.Model(coords={"group": range(GROUPS), "feature": ["x"]}) as model:
        x, group = pm.Data("x", TRAIN[["x"]].to_numpy()), pm.Data("g", TRAIN["g"].to_numpy())
        w, centre = pm.Normal("w", 0, 10, dims="feature"), TRAIN["x"].mean()
        effect = pm.Normal("group_effect", 0, pm.HalfNormal("group_sd", 2), dims="group")
        h = pm.Normal("intercept", 0, 10) + centre * w[0] + (x - centre) @ bd.Dropout("t", w, RATE)
        h += bd.Dropout("u", effect, RATE)[group]
        pm.Normal("y", h, pm.HalfNormal("sigma", 2), observed=TRAIN["y"], shape=h.shape)
    names = [rv.name for rv in bd.without_dropout(model).free_RVs]
    draws = az.from_dict(
        {"posterior": {name: idata.posterior[name].values for name in names}},
        coords={dim: list(labels) for dim, labels in model.coords.items()},
        dims={"w": ["feature"], "group_effect": ["group"]},
    )
    data = {"x": FRESH[["x"]].to_numpy(), "g": FRESH["g"].to_numpy()}
    new = {"model": model, "coords": {"group": range(GROUPS + len(NEW))}, "random_seed": 0}
    y = bd.predict(draws, data=data, **new).predictions["y"]
    return y, bd.score(draws, data, FRESH["y"], **new)


def by_glm(glm, idata):
    new = {"groups": FRESH["g"], "random_seed": 0}
    y = glm.predict(idata, FRESH[["x"]], **new).predictions["y"]
    return y, glm.score(idata, FRESH[["x"]], FRESH["y"], **new)


def by_bambi(glm, idata):
    effect = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=2))
    model = bmb.Model("y ~ x + (1|g)", TRAIN, priors={"1|g": effect}, noncentered=False)
    idata = bd.bambi.fit(model, RATE, group_rate=RATE, chains=1, draws=2000, tune=300, **OPTIONS)
    how = {"inplace": False, "sample_new_groups": True, "random_seed": 0}
    y = model.predict(idata, "response", FRESH, **how).posterior_predictive["y"]
    return y, bd.bambi.score(model, idata, FRESH)


def summary(y, score):
    """By seen and new groups: the means, the mean width of 90% intervals, and the mean score."""
    y, parts = np.concatenate(y.values), (slice(len(SEEN)), slice(len(SEEN), None))
    widths = np.ptp(np.quantile(y, [0.05, 0.95], axis=0), axis=0)
    return [(y.mean(0)[s], widths[s].mean(), score.elpd_i.values[s].mean()) for s in parts]


@pytest.fixture(scope="module")
def fitted():
    given = {"groups": TRAIN["g"], "rate": RATE, "group_rate": RATE, "center": "mean"}
    glm = bd.GLM(TRAIN[["x"]], TRAIN["y"], **given)
    return glm, glm.fit(1000, chains=2, **OPTIONS)


@pytest.mark.parametrize("route", [by_hand, pytest.param(by_bambi, marks=pytest.mark.compiled)])
def test_the_routes_agree_on_seen_and_new_groups(fitted, route):
    for ours, wanted in zip(summary(*route(*fitted)), summary(*by_glm(*fitted)), strict=True):
        # The mean of 2,000 predictive draws errs by 0.7% of their interval's width.
        assert np.std(ours[0] - wanted[0]) < 0.03 * wanted[1]
        assert ours[1:] == pytest.approx(wanted[1:], rel=0.03)


def test_a_score_is_the_log_of_the_calibrated_draws_mean_density(fitted):
    glm, idata = fitted
    draws = {k: np.concatenate(v.values) for k, v in glm.calibrated(idata).posterior.items()}
    h = draws["intercept"][:, None] + draws["w"] * SEEN["x"].values
    h += draws["group_effect"][:, SEEN["g"]]
    terms = stats.norm.logpdf(SEEN["y"], h, draws["sigma"][:, None])
    score = glm.score(idata, SEEN[["x"]], SEEN["y"], groups=SEEN["g"])
    np.testing.assert_allclose(score.elpd_i, special.logsumexp(terms, 0) - np.log(len(terms)))
    plain = glm.score(idata, SEEN[["x"]], SEEN["y"], groups=SEEN["g"], noise="posterior")
    assert az.compare({"plain": plain, "gained": score}).index[0] == "gained"


def test_calibrated_draws_predict_and_score_as_the_fit_does(fitted):
    glm, idata = fitted
    before, once = idata.copy(deep=True), glm.calibrated(idata)
    assert idata.identical(before)
    assert glm.calibrated(once).identical(once)
    for noise in "loo", "posterior":
        a, b = (glm.predict(each, noise=noise, random_seed=0) for each in (idata, once))
        np.testing.assert_allclose(a.posterior_predictive["y"], b.posterior_predictive["y"])
        np.testing.assert_allclose(*(glm.loo(each, noise=noise).elpd_i for each in (idata, once)))


def test_the_regressor_is_the_glm():
    X = np.random.default_rng(1).normal(size=(300, 4))
    y = X @ [1, -1, 0.5, 0] + np.random.default_rng(2).normal(size=300)
    glm, regressor = bd.GLM(X, y, rate=RATE), BayesianDropoutRegressor(RATE).fit(X, y)
    drawn = np.concatenate(
        glm.predict(glm.fit(**OPTIONS), X, random_seed=0).predictions["y"].values
    )
    mean, sd = regressor.predict(X, return_std=True)
    assert np.std(mean - drawn.mean(axis=0)) < 0.03 * y.std()
    assert sd.mean() == pytest.approx(drawn.std(axis=0).mean(), rel=0.03)
    plain = BayesianDropoutRegressor(RATE, calibrate=False).fit(X, y)
    np.testing.assert_allclose(regressor.coef_, regressor.gain_ * plain.coef_)
