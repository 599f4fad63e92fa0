"""A builder's calibrated test stage, and how its results reach ArviZ."""

import json

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special, stats

import bayesdrop as bd
from bayesdrop._numerics.spread import at_spread, best_spread, over_normal
from bayesdrop._stage.calibration import Calibration
from bayesdrop._stage.record import FitRecord, amend_record
from tests.builders.data import draws_of, table

pytestmark = [
    pytest.mark.filterwarnings("ignore:method='laplace' approximates"),
    pytest.mark.usefixtures("_brief_pareto_check"),
]
RESPONSES = {
    "normal": lambda rng, h: rng.normal(h, 0.3),
    "student_t": lambda rng, h: h + 0.3 * rng.standard_t(4, len(h)),
    "gamma": lambda rng, h: rng.gamma(30, np.exp(h / 3) / 30),
    "beta": lambda rng, h: rng.beta(60 * special.expit(h / 3), 60 * special.expit(-h / 3)),
    "negative_binomial": lambda rng, h: rng.poisson(rng.gamma(20, np.exp(3 + h / 3) / 20)),
}


def fit(glm, draws=200):
    method = "auto" if glm._family.conjugate else "laplace"
    how = "gaussian" if glm._family.per_class else "auto"
    return glm.fit(draws, chains=2, method=method, expectation=how, random_seed=0)


def log_spread(glm, idata, X, y, **options):
    """The log of the sd of fresh rows' normal scores, which is 0 if they are calibrated."""
    drawn = draws_of(glm.predict(idata, X, random_seed=0, **options), "y", "predictions")
    ties = np.random.default_rng(0).random(len(y)) * (np.sum(drawn == y, axis=0) + 1)
    return np.log(stats.norm.ppf((np.sum(drawn < y, axis=0) + ties) / (len(drawn) + 1)).std())


@pytest.mark.slow
@pytest.mark.parametrize("family", RESPONSES)
def test_every_family_with_noise_is_calibrated(family):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2400, 4))
    y = RESPONSES[family](rng, X @ [2, -1, 1, 0.5])
    glm = bd.GLM(X[:400], y[:400], family=family, rate=0.3)
    idata, error = fit(glm), np.sqrt(1 / 800 + 1 / 4000)
    assert abs(log_spread(glm, idata, X[400:], y[400:])) < 3 * error
    assert log_spread(glm, idata, X[400:], y[400:], noise="posterior") < -6 * error
    assert glm.loo(idata).elpd > glm.loo(idata, noise="posterior").elpd + 20


@pytest.mark.parametrize(("family", "source"), [("normal", "folds"), ("gamma", "folds")])
def test_a_wide_model_is_calibrated(family, source):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2100, 80))
    y = RESPONSES[family](rng, X @ rng.normal(size=80) * 0.3)
    glm = bd.GLM(X[:100], y[:100], family=family, rate=0.1)
    idata = fit(glm)
    assert json.loads(idata.posterior.attrs["calibration"])["source"] == source
    # Held-out rows share their fits, which about halves their number.
    assert abs(log_spread(glm, idata, X[100:], y[100:])) < 3 * np.sqrt(1 / 100)


def test_a_predictor_wider_than_its_errors_is_narrowed():
    rng, groups = np.random.default_rng(0), np.arange(400) % 100
    X, effects = rng.normal(size=400), 6 * rng.normal(size=100)
    y, fresh = rng.normal(X + effects[groups], 0.1, (2, 400))
    glm = bd.GLM(X, y, groups=groups, rate=0, group_rate=0.1)
    # A group's rows share their error, so 100 groups set the tolerance.
    assert abs(log_spread(glm, fit(glm), X, fresh, groups=groups)) < 3 * np.sqrt(1 / 200)


@pytest.mark.filterwarnings("ignore:The model knows none")
@pytest.mark.parametrize("family", ["normal", "gamma"])
def test_new_groups_are_calibrated_on_groups_that_are_held_out(family):
    rng, groups = np.random.default_rng(0), np.r_[np.arange(400) % 100, 100 + np.arange(1000)]
    X = rng.normal(size=len(groups))
    y = RESPONSES[family](rng, X + 2 * rng.normal(size=1100)[groups])
    glm = bd.GLM(X[:400], y[:400], family=family, groups=groups[:400], rate=0, group_rate=0.5)
    idata, new, error = fit(glm), {"groups": groups[400:]}, np.sqrt(1 / 200 + 1 / 2000)
    assert abs(log_spread(glm, idata, X[400:], y[400:], **new)) < 3 * error


def test_the_spread_of_a_normal_predictor_matches_its_closed_form():
    y = np.random.default_rng(0).normal(0, 3, 200)
    grid = over_normal(lambda h: stats.norm.logpdf(y, h, 0.5), np.zeros(200), np.ones(200))
    np.testing.assert_allclose(at_spread(grid, 2), stats.norm.logpdf(y, 0, np.hypot(2, 0.5)), 1e-6)
    assert best_spread(grid, np.ones(200)) == pytest.approx((np.mean(y**2) - 0.25) ** 0.5, rel=0.01)


@pytest.mark.parametrize("groups", [3, 4])
@pytest.mark.parametrize("group_rate", [0.5, 0.9])
def test_a_handful_of_groups_gives_a_new_one_no_wilder_a_spread_than_the_prior(groups, group_rate):
    rng = np.random.default_rng(0)
    X, labels = rng.normal(size=(15 * groups, 2)), np.repeat(range(groups), 15)
    y = rng.poisson(np.exp(1 + np.linspace(-3, 3, groups)[labels]))
    glm = bd.GLM(X, y, family="poisson", rate=0, groups=labels, group_rate=group_rate)
    idata = glm.fit(method="laplace", random_seed=0)
    found = glm.predict(idata, X[:2], groups=[0, 9], random_seed=0)
    # The largest group's log mean is 4. At the prior's 95% point, an sd of 4.9, it could be 12.
    assert 4 < np.log(np.quantile(found["predictions"]["y"][..., 1], 0.95)) < 4 + 1.645 * 4.9


@pytest.mark.parametrize("rates", [{"rate": 0.05}, {"rate": 0, "group_rate": 0.3}])
def test_one_huge_group_does_not_set_a_new_groups_level(rates):
    rng, groups = np.random.default_rng(0), np.repeat(range(5), 10)
    X, y = rng.normal(size=(50, 2)), rng.poisson(np.array([0, 0, 1, 2, 500])[groups])

    def top(**rates):
        glm = bd.GLM(X, y, family="poisson", groups=groups, **rates)
        drawn = glm.predict(fit(glm, 1000), X[:2], groups=[0, 9], random_seed=0)
        return np.quantile(drawn.predictions["y"][..., 1], 0.95)

    assert 0.1 < top(**rates) / top(rate=0) < 10


def test_the_calibration_survives_saving_and_thinning(tmp_path):
    X, y, _ = table("gamma")
    glm = bd.GLM(X, y, family="gamma", rate=0.3)
    glm.save(tmp_path / "model.nc", idata := fit(glm))
    loaded, kept = bd.load(tmp_path / "model.nc")
    one = {"chain": [0], "draw": [7]}
    found = (g.predict(i.isel(one), X, random_seed=0) for g, i in [(glm, idata), (loaded, kept)])
    xr.testing.assert_identical(*found)
    assert "alpha" in kept.isel(one).posterior.attrs["calibration"]


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("family", ["normal", "negative_binomial", "ordinal", "categorical"])
@pytest.mark.parametrize("weights", [None, [0.5, 1, 3, 0]])
def test_az_loo_is_loo(family, weights):
    X, y, _ = table(family)
    glm = bd.GLM(X, y, family=family, rate=0.3, weights=weights and np.resize(weights, len(y)))
    idata = glm.compute_log_likelihood(fit(glm, 100))
    np.testing.assert_allclose(az.loo(idata, pointwise=True).elpd_i, glm.loo(idata).elpd_i, 1e-8)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.slow
def test_the_sparse_prior_is_scored_on_folds():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2080, 150))
    y = X[:, :3].sum(axis=1) + rng.normal(size=len(X))
    glm = bd.GLM(X[:80], y[:80], prior="sparse", rate=0)
    idata = glm.compute_log_likelihood(fit(glm))
    drawn = draws_of(glm.predict(idata, X[80:], random_seed=0), "y", "predictions")
    fresh = stats.norm.logpdf(y[80:], drawn.mean(axis=0), drawn.std(axis=0)).mean()
    score = glm.loo(idata)
    with pytest.warns(bd.exceptions.ApproximationWarning, match="flatter"):
        assert glm.loo(idata, noise="posterior").elpd > score.elpd + score.se
    assert score.elpd == pytest.approx(80 * fresh, abs=2 * score.se)
    assert az.loo(idata).elpd == pytest.approx(score.elpd, abs=1e-6)
    assert stats.kstest(glm.loo_pit(idata, random_seed=0)["loo_pit"]["y"], "uniform").pvalue > 1e-3
    assert len(az.compare({"folds": score, "weights": az.loo(idata, pointwise=True)})) == 2


def test_the_log_prior_is_that_of_the_model():
    X, y, _ = table("poisson")
    glm = bd.GLM(X, y, family="poisson", rate=0.3, prior_scale=0.7)
    idata = glm.compute_log_prior(fit(glm, 20))
    np.testing.assert_allclose(
        idata.log_prior["w"], stats.norm.logpdf(idata.posterior["w"], 0, 0.7)
    )


@pytest.mark.parametrize(
    ("family", "plot"),
    [
        ("normal", az.plot_ppc_dist),
        ("normal", az.plot_loo_pit),
        ("poisson", az.plot_ppc_rootogram),
        ("bernoulli", az.plot_ppc_pava),
        ("categorical", lambda idata: az.plot_ppc_pava(idata, data_type="categorical")),
        ("ordinal", lambda idata: az.plot_ppc_pava(idata, data_type="ordinal")),
    ],
)
def test_arviz_plots_predictions_as_they_are(family, plot):
    X, y, _ = table(family)
    glm = bd.GLM(
        pd.DataFrame(X).rename(index="row {}".format), np.asarray(y), family=family, rate=0.1
    )
    idata = fit(glm, 100)
    drawn = glm.predict(idata, random_seed=0)
    assert (
        list(drawn.posterior_predictive.data_vars) == list(drawn.observed_data.data_vars) == ["y"]
    )
    if plot is az.plot_loo_pit:
        assert glm.predict(idata, extend_inferencedata=True) is idata
        drawn = glm.compute_log_likelihood(idata)
    plot(drawn)
    plt.close("all")


@pytest.mark.parametrize(
    ("index", "wanted"),
    [
        (pd.Index([5, 3, 9, 1]), [5, 3, 9, 1]),
        (pd.Index(["größe", "a/b", "$x$", "d"]), ["größe", "a/b", "$x$", "d"]),
        (pd.CategoricalIndex(list("abcd")), list("abcd")),
        (pd.date_range("2020", periods=4), pd.date_range("2020", periods=4).to_numpy()),
        (pd.period_range("2020", periods=4, freq="Y"), ["2020", "2021", "2022", "2023"]),
        (pd.Index([1, 1, 2, 3]), range(4)),
        (pd.MultiIndex.from_product([[1, 2], [1, 2]]), range(4)),
    ],
)
def test_a_frames_index_labels_the_rows(index, wanted, tmp_path):
    X = pd.DataFrame({"x": [0.0, 1, 2, 4]}, index)
    glm = bd.GLM(X, [0.0, 2, 1, 5], rate=0.1, weights=[1, 0, 1, 1])
    glm.save(tmp_path / "model.nc", fit(glm, 5))
    glm, idata = bd.load(tmp_path / "model.nc")
    np.testing.assert_array_equal(glm.predict(idata, X).predictions["obs"], wanted)
    for group in idata["observed_data"], glm.predict(idata)["posterior_predictive"]:
        np.testing.assert_array_equal(group["obs"], np.delete(wanted, 1))


def test_a_typical_group_has_no_effect():
    X, y, _ = table()
    glm = bd.GLM(X, y, groups=np.arange(len(y)) % 5, rate=0.1, group_rate=0.1)
    idata = glm.calibrated(fit(glm, 20))
    wanted = draws_of(idata) @ X.T + draws_of(idata, "intercept")[:, None]
    for given, group in (X, "predictions"), (None, "posterior_predictive"):
        found = glm.predict(idata, given, group_effects=False)
        np.testing.assert_allclose(draws_of(found, "mu", group), wanted)


def test_the_search_scores_the_calibrated_noise_and_so_understates_a_rate():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 4))
    y = RESPONSES["gamma"](rng, X @ [2, -1, 1, 0.5])
    glm = bd.GLM(X, y, family="gamma", rates=[0.3], prior_scale=1.0)
    idata, found = fit(glm), glm.rate_selection.table["elpd"][0.3]
    calibration = FitRecord.of(idata).calibration
    assert glm.loo(idata, noise="posterior").elpd + 40 < found < glm.loo(idata).elpd
    scores = []
    for by in np.linspace(0, 1.5, 16):
        amend_record(
            idata,
            calibration=Calibration(shifts={"alpha": calibration.shifts["alpha"]._replace(by=by)}),
        )
        scores.append(glm.loo(idata).elpd)
    # Folds and leave-one-out differ by about the number of parameters.
    assert found == pytest.approx(max(scores), abs=6)
