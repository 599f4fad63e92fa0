"""`never_drop`, `rates` and `prior`, and what a model says of itself and of its data."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesdrop as bd
from bayesdrop.exceptions import ApproximationWarning, DropoutWarning
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from tests.builders.data import draws_of, frame, table

DATA, Y, _ = frame()


def test_a_column_that_is_never_dropped_has_no_penalty():
    X, y, _ = table()
    X, y = X - X.mean(axis=0), y - y.mean()
    penalty = np.diag(np.array([0, 1, 1]) * np.sum(X**2, axis=0) + 0.5**-2)
    fit = BayesianDropoutRegressor(
        0.5, prior_scale=0.5, center=None, never_drop=[0], calibrate=False
    ).fit(X, y)
    np.testing.assert_allclose(fit.coef_, np.linalg.solve(X.T @ X + penalty, X.T @ y))


@pytest.mark.parametrize("columns", [["colour", "year"], (0, 2), np.array([-2, 0]), {"year", 2}])
def test_columns_are_given_by_name_or_position_and_cover_their_levels(columns):
    glm = bd.GLM(DATA, Y, rate=0.3, never_drop=columns)
    assert list(glm._shrinkage.rates) == [0, 0.3, 0, 0, 0, 0.3]


def test_masks_spare_the_columns_that_are_never_dropped():
    glm = bd.GLM(DATA, Y, rate=0.5, never_drop="colour")
    assert list(glm.model["w_tilde_mask"].owner.inputs[2].eval()) == [0.5, 0.5, 0, 0.5]
    idata = glm.fit(200, random_seed=0)
    typical = DATA[:2].assign(year=DATA.year.median(), dose=DATA.dose.median(), flag=False)
    new = typical.assign(colour="red", flag=[False, True])
    plain, thinned = (
        draws_of(
            glm.predict(idata, new, dropout=on, noise="posterior", random_seed=0),
            "mu",
            "predictions",
        )
        for on in (False, True)
    )
    np.testing.assert_allclose(thinned[:, 0], plain[:, 0])
    assert not np.isclose(thinned[:, 1], plain[:, 1]).any()
    assert bd.loo(idata, model=glm.model).elpd == pytest.approx(glm.loo(idata).elpd)


def test_with_no_column_to_drop_every_rate_is_rate_zero():
    X, y, _ = table("categorical")
    spared = BayesianDropoutClassifier(0.5, never_drop=range(3)).fit(X, y)
    np.testing.assert_allclose(spared.coef_, BayesianDropoutClassifier(0).fit(X, y).coef_)
    assert spared.expectation_ == "exact"
    left, _ = bd.plot_paths(bd.GLM(X, y, rate=0.5, never_drop=range(3)))
    assert np.ptp(left.lines[0].get_ydata()) == 0


def test_rates_are_the_grid_of_the_search():
    assert list(bd.GLM(DATA, Y, rates=[0.4, 0, 0.4]).rate_selection.table.index) == [0, 0.4]
    assert BayesianDropoutRegressor(rates=np.array([0.15])).fit(DATA, Y).rate_ == 0.15
    with pytest.warns(DropoutWarning, match="no effect with rate=0.1"):
        bd.GLM(DATA, Y, rate=0.1, rates=[0.2])


@pytest.mark.parametrize("build", [bd.GLM, lambda *a, **k: BayesianDropoutRegressor(**k).fit(*a)])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"never_drop": ["colour[red]"]}, "no column of X.*covers all its levels"),
        ({"never_drop": [4]}, "positions from 0 to 3"),
        ({"never_drop": [True, False, False, False]}, "holds True"),
        ({"rates": []}, "must list the rates"),
        ({"rates": 0.3}, "must list the rates"),
        ({"rates": [(0, 0.1), (0.2, 0.3)]}, "must list the rates"),
        ({"rates": [0, 1]}, r"`rates`.*\[0, 1\)"),
        ({"prior": "lasso"}, "prior must be one of 'auto'"),
    ],
)
def test_bad_settings_are_named(build, arguments, message):
    with pytest.raises(ValueError, match=message):
        build(DATA, Y, **arguments)


def test_a_number_that_names_another_column_is_refused():
    with pytest.raises(ValueError, match="position or the name"):
        bd.GLM(DATA.set_axis([1, 2, 3, 4], axis=1), Y, never_drop=[1])


@pytest.mark.parametrize(
    "change",
    [{"prior": "sparse"}, {"own_units": True}, {"width": 0.1}, {"prior_scale": 2}, {"rate": 0.2}],
    ids=lambda change: next(iter(change)),
)
def test_each_part_of_a_setting_is_saved_and_marked(change, tmp_path):
    setting = bd.Setting(**{"rate": 0.3, "noise": 0.4} | change)
    glm = bd.GLM(DATA, Y, setting=setting, never_drop=[0])
    glm.save(tmp_path / "model.nc", idata := glm.fit(5, random_seed=0))
    again, _ = bd.load(tmp_path / "model.nc")
    assert again.setting == setting
    refit = again.fit(5, random_seed=0)
    xr.testing.assert_allclose(refit.posterior.dataset, idata.posterior.dataset)
    before, after = (each.predict(idata, random_seed=0).to_dict() for each in (glm, again))
    assert before.keys() == after.keys()
    for group in before:
        xr.testing.assert_allclose(before[group], after[group])
    for other in (bd.GLM(DATA, Y, rate=0.3, never_drop=[0]), bd.GLM(DATA, Y, setting=setting)):
        with pytest.raises(ValueError, match="another model"):
            other.predict(idata)


def test_auto_is_the_normal_prior_at_a_given_rate():
    glm = bd.GLM(DATA, Y, rate=0.3)
    assert glm.prior == BayesianDropoutRegressor(0.3).fit(DATA, Y).prior_ == "normal"
    bd.GLM(DATA, Y, rate=0.3, prior="normal").predict(glm.fit(2))


@pytest.mark.slow
def test_uncorrected_leave_one_out_warns_that_it_flatters_the_sparse_prior():
    glm = bd.GLM(DATA, Y, rate=0.1, prior="sparse")
    idata = glm.fit(random_seed=0)
    for check in (glm.loo, glm.loo_pit):
        with pytest.warns(ApproximationWarning, match="flatter"):
            check(idata, noise="posterior")


def test_a_printed_model_shows_its_settings():
    data = DATA.rename(columns={"flag": "<b>"})
    settings = {"never_drop": ["colour", "<b>"], "missing": "center", "groups": np.arange(60) % 4}
    glm = bd.GLM(data, Y, rate=0.3, weights=np.arange(60) % 3, **settings)
    assert str(glm).splitlines() == [
        "bayesdrop GLM",
        "  family          normal",
        "  rows            40, of total weight 60; 20 more of weight 0 were removed",
        "  features        6, from 4 columns",
        "  missing values  take their column's centre",
        "  never dropped   'colour', '<b>'",
        "  prior           normal, with the scale 10 σ",
        "  rate            0.3",
        "  group effects   4 groups",
        "  group rate      0",
        "  to report       call .effects(), since this setting shrinks the coefficients",
    ]
    assert "&lt;b&gt;" in glm._repr_html_()
    assert "normal, in the columns' own units" in str(
        bd.GLM(DATA, Y, setting=bd.Setting(own_units=True))
    )


@pytest.mark.parametrize(
    ("rates", "rate", "gap", "verdict"),
    [
        ([0, 0.3], 0.3, -2.1, " clearly helped: rate 0 scores 2.1 ± 1 less"),
        ([0, 0.3], 0.3, -1.9, "did not clearly help: rate 0"),
        ([0, 0.3], 0.0, -0.5, "did not clearly help, so the search kept rate 0"),
        ([0.1, 0.3], 0.3, -5.0, "not compared with rate 0"),
    ],
)
def test_a_printed_model_says_whether_dropout_clearly_helped(rates, rate, gap, verdict):
    glm = bd.GLM(DATA, Y, rates=rates, prior="normal")
    glm._setting = bd.Setting(rate=rate)
    glm.rate_selection.table[["elpd_diff", "dse"]] = [[gap, 1.0], [0.0, 0.0]]
    assert verdict in str(glm)
    assert f"{rate:g}, chosen by cross-validation" in str(glm)


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.parametrize(
    ("labels", "fitting"), [("ab", "'bernoulli'.*'probit'"), ("abc", "'ordinal'.*'categorical'")]
)
def test_a_text_response_names_the_families_that_fit(family, labels, fitting):
    with pytest.raises(ValueError, match=f"holds text.*{fitting}") as error:
        bd.GLM(DATA, pd.Series(list(labels) * 30)[:60], family=family)
    assert ("bernoulli" in str(error.value)) == (len(labels) == 2)


def test_text_with_a_level_for_nearly_every_row_is_warned_of():
    data = DATA.assign(day=[f"visit {k % 55}" for k in range(60)])
    with pytest.warns(DropoutWarning, match="'day' of X has 55 levels in 60 rows"):
        bd.GLM(data, Y, rate=0.3)
    bd.GLM(data.astype({"day": "category"}), Y, rate=0.3)
