"""`select_rate` follows the search's rule, on scores that can be trusted."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from sklearn.model_selection import KFold

import bayesdrop as bd
from bayesdrop._workflow import model_calibration, model_scorer

OPTIONS = {"random_seed": 0, "progressbar": False, "draws": 300, "chains": 2}


def test_folds_take_over_where_leave_one_out_is_unreliable(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 25))
    y = rng.normal(X.sum(axis=1) / 5)

    def build(rate):
        with pm.Model() as model:
            pm.Normal("y", X @ bd.Dropout("w_tilde", pm.Normal("w", shape=25), rate), observed=y)
        return model

    monkeypatch.setattr(model_calibration, "_refitted", lambda *_: pytest.fail("folds twice"))
    by_default, on_folds = (
        bd.select_rate(build, [0.02, 0.5], cv=cv, method="laplace", **OPTIONS).table
        for cv in (None, 5)
    )
    assert by_default["refitted"].all()
    pd.testing.assert_frame_equal(by_default, on_folds)


def test_a_lead_that_chance_allows_keeps_rate_zero():
    X, y = np.split(np.random.default_rng(0).normal(size=(200, 3)), [2], axis=1)
    choice = bd.select_rate(lambda rate: bd.GLM(X, y, rate=rate), [0, 0.5], **OPTIONS)
    assert 0 < -choice.table["elpd_diff"][0.0] < 1.5
    assert (choice.rate, choice.table["refitted"].any()) == (0, False)


def test_pairs_are_no_grid():
    with pytest.raises(ValueError, match="must list the rates"):
        bd.select_rate(lambda rate: pytest.fail("built"), [(0, 0.1), (0.2, 0.3)])


def test_a_splitter_that_ignores_the_groups_is_refused():
    X, y = np.split(np.random.default_rng(0).normal(size=(20, 3)), [2], axis=1)
    with pytest.raises(ValueError, match="KFold ignores `groups`"):
        bd.select_rate(lambda rate: bd.GLM(X, y, rate=rate), cv=KFold(4), groups=np.arange(20) % 5)


def regression():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    with pm.Model(coords={"column": ["$a^$", "<b>"]}) as model:
        mu = X @ pm.Normal("w", dims="column")
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=rng.normal(X @ [1, -1]))
    return model


@pytest.mark.filterwarnings("ignore:.*Pareto k")
@pytest.mark.parametrize("cv", [None, 2])
def test_the_winners_draws_are_those_of_sample(cv, monkeypatch):
    model, fits = regression(), []
    own = model_scorer.draw_posterior
    monkeypatch.setattr(
        model_scorer, "draw_posterior", lambda **k: fits.append(own(**k)) or fits[-1]
    )
    choice = bd.select_rate(model, {"w": [0.2, 0.7]}, cv=cv, caution=0, method="laplace", **OPTIONS)
    best = choice.table["elpd"].idxmax()
    assert (choice.rate, choice.rates, "w_tilde" in model) == (best, {"w": best}, False)
    assert cv or any(choice.idata is idata for idata, _ in fits)
    wanted = bd.sample(model=bd.add_dropout(model, choice.rates), method="laplace", **OPTIONS)
    xr.testing.assert_allclose(choice.idata["posterior"].dataset, wanted["posterior"].dataset)
    assert choice.idata.posterior.attrs["calibration"] == wanted.posterior.attrs["calibration"]
    assert bd.loo(choice.idata, model=choice.model).elpd_i.size == 60


def test_several_grids_are_walked_and_all_shown():
    rng, tried = np.random.default_rng(0), []
    X = rng.normal(size=(200, 2))
    y = rng.normal(X @ [1, -1])

    def build(**rates):
        tried.append(tuple(rates.values()))
        # Each name costs the fit its rate's distance from a best one.
        return bd.GLM(X, y, rate=abs(rates["$a^$"] - 0.4) + abs(rates["<b>"] - 0.3))

    grids = {"$a^$": [0, 0.1, 0.4], "<b>": [0, 0.1, 0.3]}
    choice = bd.select_rate(build, grids, noise="posterior", **OPTIONS)
    assert choice.rates == choice.rate == {"$a^$": 0.4, "<b>": 0.3}
    assert (choice.model.rate, choice.idata.posterior["w"].shape) == (0, (2, 300, 2))
    # Two paths, the first once more, and the winner's model.
    assert len(tried) - 1 == len(set(tried)) == 7
    assert list(choice.searches["$a^$"].table["rate of <b>"]) == [0.3] * 3
    assert repr(choice).count("elpd_diff") == choice._repr_html_().count("<table") == 2
    assert "<b>: " not in choice._repr_html_()
    ax = choice.plot()
    ax.figure.canvas.draw()
    for bars, search in zip(ax.containers, choice.searches.values(), strict=True):
        np.testing.assert_array_equal(bars.lines[0].get_ydata(), search.table["elpd_diff"])
    plt.close(ax.figure)


def test_a_glm_shows_its_group_search_too():
    X, y = np.split(np.random.default_rng(0).normal(size=(40, 3)), [2], axis=1)
    glm = bd.GLM(X, y, groups=np.arange(40) % 8, rates=[0, 0.5], group_rate="cv")
    assert list(glm.rate_selection.searches) == ["rate", "group_rate"]
    assert repr(glm.rate_selection).count("elpd_diff") == 2


@pytest.mark.parametrize(
    ("build", "arguments", "error", "message"),
    [
        (lambda rate: None, {"rates": {"w": [0.1]}}, TypeError, r"keywords \['w'\]"),
        (regression(), {"rates": {}}, ValueError, "must map names to grids"),
        (regression(), {"rates": {"w": 0.1}}, ValueError, r"rates\['w'\]` must list"),
        (regression(), {"rates": {"w": [0]}, "cv": 2, "groups": "g"}, ValueError, "pm.Data"),
        ("model", {}, TypeError, "must be a pm.Model, or a function"),
    ],
)
def test_what_cannot_be_searched_is_named(build, arguments, error, message):
    with pytest.raises(error, match=message):
        bd.select_rate(build, **arguments)
