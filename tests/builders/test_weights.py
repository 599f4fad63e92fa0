"""At a fixed rate and prior, a row of weight k is k rows, and a row of weight 0 is no row."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from sklearn.model_selection import PredefinedSplit

import bayesdrop as bd
from bayesdrop._families.family import FAMILIES
from bayesdrop._regression.fitting.mode import fit_mode
from bayesdrop._regression.fitting.objective import LogPosterior
from bayesdrop._stage.record import amend_record
from tests.builders.data import design_of, draws_of, frame, table

pytestmark = pytest.mark.filterwarnings("ignore::bayesdrop.exceptions.ApproximationWarning")

WEIGHTS = np.random.default_rng(0).integers(0, 4, 60)
KEPT, COPIES = np.flatnonzero(WEIGHTS), np.repeat(np.arange(60), WEIGHTS)
GROUPS = np.where(WEIGHTS, np.arange(60) % 5, 9)  # Only rows of weight 0 are in group 9.


def pair(family="normal", grouped=False, **settings):
    """A weighted model, whose rows of weight 0 are wild, and the model of the repeated rows."""
    X, y, by_row = frame(family)
    X.loc[WEIGHTS == 0, ["year", "dose", "colour"]] = 1e9, np.nan, "pink"
    y = np.where(WEIGHTS, y, -7)
    by_row |= {"groups": GROUPS} if grouped else {}
    by_row |= {} if family == "categorical" else {"offset": np.sin(np.arange(60)) / 4}
    settings = {"family": family, "rate": 0.3} | settings
    repeated = {name: values[COPIES] for name, values in by_row.items()}
    return (
        bd.GLM(X, y, weights=WEIGHTS, **by_row, **settings),
        bd.GLM(X.iloc[COPIES], y[COPIES], **repeated, **settings),
    )


def unmarked(idata):
    """Draws that either model of a pair accepts."""
    idata = idata.copy().drop_nodes("observed_data")
    amend_record(idata, builder=None)
    return idata


@pytest.mark.parametrize(
    ("method", "grouped", "center"),
    [("conjugate", False, "median"), ("laplace", False, "mean"), ("collapsed", True, "median")],
)
def test_the_normal_familys_methods_give_the_same_draws(method, grouped, center):
    models = pair(grouped=grouped, center=center, group_rate=0.2 * grouped)
    found, expected = (glm.fit(20, method=method, chains=1, random_seed=0) for glm in models)
    for name, values in expected.posterior.data_vars.items():
        np.testing.assert_allclose(found.posterior[name], values, rtol=1e-5)
    assert list(found.observed_data["obs"]) == list(KEPT)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "normal"])
def test_every_family_has_the_same_log_density(family):
    weighted, repeated = (LogPosterior(g._problem, g._shrinkage) for g in pair(family))
    _, point = (0.9 * fit_mode(density).point for density in (weighted, repeated))
    assert weighted(point).value == pytest.approx(repeated(point).value, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
def test_laplace_gives_the_same_draws(grouped):
    models = pair("poisson", grouped)
    found, expected = (draws_of(g.fit(20, method="laplace", random_seed=0)) for g in models)
    assert np.all(np.abs(found - expected) < 0.01 * expected.std(axis=0))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pymc_models_have_the_same_averaged_density(family):
    models = [bd.average_masks(glm.model) for glm in pair(family, family == "poisson")]
    assert "monte_carlo" not in models[0].expectations.values()
    rng, start = np.random.default_rng(0), models[0].initial_point(0)
    point = {name: v + 0.3 * rng.normal(size=v.shape) for name, v in start.items()}
    found, expected = (model.compile_logp(mode="FAST_COMPILE")(point) for model in models)
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("method", ["nuts", "step"])
@pytest.mark.compiled
def test_samplers_follow_the_weights(method):
    X, y, _ = table(rows=60, columns=8)
    glm = bd.GLM(X, y, rate=0.3, weights=3 * WEIGHTS)
    idata = glm.fit(500, tune=300, method=method, chains=1, random_seed=0, progressbar=False)
    repeated = bd.GLM(X[COPIES.repeat(3)], y[COPIES.repeat(3)], rate=0.3)
    found, exact = draws_of(idata), draws_of(repeated.fit(20_000, random_seed=0))
    # Four standard errors, at 150 effective draws.
    assert np.all(np.abs(found.mean(axis=0) - exact.mean(axis=0)) < 0.33 * exact.std(axis=0))
    np.testing.assert_allclose(found.std(axis=0), exact.std(axis=0), rtol=0.23)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["normal", "bernoulli"])
def test_leave_one_out_leaves_out_one_copy(family):
    weighted, repeated = pair(family)
    idata = unmarked(repeated.fit(500, method="laplace", chains=2, random_seed=0))
    expected = repeated.loo(idata)
    for found in (weighted.loo(idata), bd.loo(idata, model=weighted.model)):
        for name in ("elpd", "se", "p"):
            assert getattr(found, name) == pytest.approx(getattr(expected, name), rel=1e-5)
        by_row = np.bincount(COPIES, expected.elpd_i)[KEPT]
        np.testing.assert_allclose(found.elpd_i, by_row, rtol=1e-5)
        assert list(found.elpd_i["obs"]) == list(KEPT)
    drawn = bd.predict(idata, model=weighted.model, random_seed=0).posterior_predictive["y"]
    assert drawn.shape == (2, 500, len(KEPT))
    assert pm.sample_prior_predictive(2, model=weighted.model).prior_predictive["y"].size


def test_in_a_table_of_counts_the_noise_of_predictions_is_that_of_the_repeated_rows():
    X, y, _ = frame()
    X, weights, new = X.iloc[np.arange(60) // 2], WEIGHTS + 1, X[:3]
    rows = np.repeat(np.arange(60), weights)
    models = bd.GLM(X, y, weights=weights, rate=0.3), bd.GLM(X.iloc[rows], y[rows], rate=0.3)
    idata = unmarked(models[1].fit(20, random_seed=0))
    found, expected = (g.predict(idata, new, random_seed=0).predictions for g in models)
    np.testing.assert_allclose(found["y"], expected["y"], rtol=1e-6)


def test_the_pits_of_a_table_of_counts_are_uniform():
    counts = np.array([450, 50, 400, 100])
    glm = bd.GLM([0, 0, 1, 1], [0, 1, 0, 1], family="bernoulli", rate=0, weights=counts)
    pit = glm.loo_pit(glm.fit(method="laplace", random_seed=0), random_seed=0).loo_pit["y"]
    assert list(np.bincount(pit["obs"])) == list(counts)
    assert stats.kstest(pit, "uniform").pvalue > 0.001


def test_folds_of_a_pymc_model_count_each_row_by_its_weight():
    X, y, _ = table(rows=60)
    weights, first = WEIGHTS + 1, np.arange(60) < 40
    copies, scores = np.repeat(np.arange(60), weights), []
    for rows, given in [(np.arange(60), weights), (copies, None)]:
        glm, cv = bd.GLM(X[rows], y[rows], rate=0, weights=given), [(first[rows], ~first[rows])]
        how = {"cv": cv, "method": "laplace", "random_seed": 0, "progressbar": False}
        scores.append(bd.select_rate(lambda rate, glm=glm: glm, [0], **how).table["elpd"].item())
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_paths_are_those_of_the_repeated_rows():
    found, expected = ([ax.lines[0].get_xydata() for ax in bd.plot_paths(g)] for g in pair())
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_class_that_has_no_weight_is_no_class():
    X, codes, _ = table("ordinal", rows=60)
    labels = ["poor", "fair", "good", "best", "other"]
    y = pd.Series(pd.Categorical.from_codes(np.where(WEIGHTS, codes, 4), labels, ordered=True))
    assert bd.GLM(X, y, family="ordinal", rate=0, weights=WEIGHTS).classes == labels[:4]


def test_listed_folds_are_positions_in_x():
    X, y, _ = table(rows=60)
    fold, weights = np.arange(60) % 3, WEIGHTS > 0
    expected = bd.GLM(X[KEPT], y[KEPT], cv=PredefinedSplit(fold[KEPT])).rate_selection.table
    for cv in (PredefinedSplit(fold), PredefinedSplit(fold).split()):
        found = bd.GLM(X, y, weights=weights, cv=cv).rate_selection.table
        pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize("shuffled", [False, True])
def test_dask_gives_the_fit_in_memory(shuffled):
    X, y, _ = frame()
    weights = WEIGHTS * (np.arange(60) >= 20)  # A whole partition has none.
    X.loc[weights == 0, ["dose", "colour"]] = np.nan, "pink"
    rows = dd.from_pandas(X.assign(y=y, weight=weights, key=np.arange(60) % 7), 3)
    rows = rows.shuffle("key") if shuffled else rows
    lazy = bd.GLM(rows[list(X)], rows["y"], rate=0.3, weights=rows["weight"])
    plain = bd.GLM(X, y, rate=0.3, weights=weights)
    idata = lazy.fit(5, random_seed=0)
    np.testing.assert_allclose(draws_of(idata), draws_of(plain.fit(5, random_seed=0)), rtol=1e-6)
    index = lazy.predict(idata).posterior_predictive["index"]
    assert sorted(index) == list(np.flatnonzero(weights))


def test_a_sampled_median_takes_the_weights_of_its_own_rows(monkeypatch):
    monkeypatch.setattr("bayesdrop._builders.data.partitions._MOST_SAMPLED_ROWS", 50)
    rows = dd.from_pandas(pd.DataFrame({"x": np.arange(200.0)}), 2)
    weights = np.where(np.arange(200) >= 150, 1000, 1)
    assert design_of(bd.GLM(rows, rows.x, rate=0.3, weights=weights)).center[0] >= 150


def test_a_file_keeps_the_weights_and_the_mark_knows_them(tmp_path):
    glm = pair(grouped=True)[0]
    glm.save(tmp_path / "model.nc", idata := glm.fit(30, random_seed=0))
    again, _ = bd.load(tmp_path / "model.nc")
    assert again.fit(30, random_seed=0).posterior.equals(idata.posterior)
    offset = np.arange(60)
    found, expected = (g.predict(idata, offset=offset, random_seed=0) for g in (again, glm))
    assert found.equals(expected)
    assert list(found.posterior_predictive["obs"]) == list(KEPT)

    X, y, _ = table()
    idata = bd.GLM(X, y, rate=0.3).fit(5)
    bd.GLM(X, y, rate=0.3, weights=np.ones(40)).predict(idata)
    with pytest.raises(ValueError, match="another model"):
        bd.GLM(X, y, rate=0.3, weights=2).predict(idata)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (-WEIGHTS, "negative in"),
        (0 * WEIGHTS, "zero in every row"),
        (WEIGHTS[1:], "each of the 60 rows"),
        (np.where(WEIGHTS, WEIGHTS, np.nan), "weights is missing"),
        (["many"] * 60, "weights must be real numbers"),
        ("count", "values and not its name"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        bd.GLM(*frame()[:2], weights=weights)
