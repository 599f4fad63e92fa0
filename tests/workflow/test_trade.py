"""The errors on seen and new groups, against closed forms and real refits."""

import bambi as bmb
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

import bayesdrop as bd
from bayesdrop._stage.calibration import Calibration
from bayesdrop._workflow.trade import Panel

rng = np.random.default_rng(0)
GROUP = np.arange(96) // 8
X = rng.normal(size=96)
Y = X + rng.normal(size=12)[GROUP] + rng.normal(size=96)
FOLDS = Panel.split(GROUP, np.ones(96), 2).folds
LAPLACE = {"method": "laplace", "chains": 1, "random_seed": 0, "progressbar": False}


def by_kind(errors):
    """From a function that gives a fold's squared errors."""
    frames = [
        pd.DataFrame(
            {
                "kind": np.where(np.isin(GROUP[test], GROUP[train]), "seen", "new"),
                "group": GROUP[test],
                "error": errors(train, test),
            }
        )
        for train, test in FOLDS
    ]
    return pd.concat(frames).groupby(["kind", "group"])["error"].mean()


def closed_form(rate):
    design, odds = np.c_[X, np.eye(12)[GROUP]], np.r_[0, [rate / (1 - rate)] * 12]

    def errors(train, test):
        A = design[train]
        mean = np.linalg.solve(A.T @ A + np.diag(1 + odds * (A**2).sum(0)), A.T @ Y[train])
        return (Y[test] - design[test] @ mean) ** 2

    return by_kind(errors)


def written():
    with pm.Model() as model:
        a = pm.Normal("a", shape=12)[pm.Data("group", GROUP)]
        pm.Normal("y", X * pm.Normal("w") + a, observed=Y)
    return model


def in_bambi():
    pinned = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("LogNormal", mu=0, sigma=1e-4))
    priors = {"sigma": 1.0, "x": bmb.Prior("Normal", mu=0, sigma=1), "1|g": pinned}
    return bmb.Model("y ~ 0 + x + (1|g)", pd.DataFrame({"y": Y, "x": X, "g": GROUP}), priors=priors)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [(written, {"groups": "group", "rates": {"a": [0, 0.7]}}), (in_bambi, {"rates": [0, 0.7]})],
)
def test_both_errors_match_the_closed_form(make, arguments, monkeypatch):
    gained = bd.compute_trade(make(), cv=2, **arguments, **LAPLACE)
    monkeypatch.setattr(
        "bayesdrop._workflow.held_out._calibrations", lambda *_: [Calibration()] * len(FOLDS)
    )
    trade = bd.compute_trade(make(), cv=2, **arguments, **LAPLACE)
    wanted = {rate: closed_form(rate) for rate in trade.index}
    for kind in ("seen", "new"):
        # A group's mean of 1,000 draws has an sd of up to 0.03, so the mean of 12 errors has 0.02.
        means = [own[kind].mean() for own in wanted.values()]
        np.testing.assert_allclose(trade[kind], means, atol=0.08)
    assert gained["seen"][0.7] - gained["seen"][0] < (trade["seen"][0.7] - trade["seen"][0]) / 2
    gaps = (wanted[0.7] - wanted[0])["seen"]
    np.testing.assert_allclose(trade["seen_dse"], [0, gaps.sem()], atol=0.02)


@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.filterwarnings("ignore:.*Pareto k")
@pytest.mark.parametrize("family", ["normal", "bernoulli", "ordinal"])
def test_a_glm_matches_fits_to_each_folds_rows(family):
    y = {"normal": Y, "bernoulli": 1 * (Y > 0), "ordinal": np.digitize(Y, [-1, 1])}[family]
    how = {"family": family, "rate": 0, "prior_scale": 2.0}

    def errors(train, test):
        glm = bd.GLM(X[train, None], y[train], groups=GROUP[train], group_rate=0.3, **how)
        idata = glm.fit(**LAPLACE | {"method": "auto"} if family == "normal" else LAPLACE)
        new = glm.predict(idata, X[test, None], groups=GROUP[test], random_seed=0)
        means = new.predictions.to_dataset().mean(("chain", "draw"))
        if family == "ordinal":
            return ((np.eye(3)[y[test]] - means["p"].values) ** 2).sum(axis=1)
        return (y[test] - means["mu"].values) ** 2

    trade = bd.compute_trade(bd.GLM(X[:, None], y, groups=GROUP, **how), rates=[0.3], cv=2)
    # The folds hold the groups' sd at its mode, where a fit averages over it.
    wanted = by_kind(errors).groupby("kind").mean()
    np.testing.assert_allclose(trade.loc[0.3, ["new", "seen"]], wanted, rtol=0.1)


@pytest.mark.parametrize("kind", ["Bernoulli", "Categorical"])
def test_a_response_with_no_location_is_scored_by_its_mean(kind):
    hits = 1 * (Y > 0)
    with pm.Model() as model:
        p = pm.math.invlogit(X + 1e-6 * pm.Normal("a", shape=12)[GROUP])
        p = p if kind == "Bernoulli" else pm.math.stack([1 - p, p], axis=1)
        getattr(pm, kind)("y", p=p, observed=hits)
    trade = bd.compute_trade(model, GROUP, {"a": [0]}, cv=2, **LAPLACE)
    wanted = np.mean((hits - 1 / (1 + np.exp(-X))) ** 2) * (1 if kind == "Bernoulli" else 2)
    # Each of 96 rows is the mean of 1,000 draws, which gives an sd of 0.0013.
    assert trade["new"][0] == pytest.approx(wanted, abs=0.006)


@given(st.lists(st.integers(1, 25), min_size=3, max_size=9).filter(lambda sizes: max(sizes) > 1))
def test_every_row_is_new_once_and_every_seen_group_keeps_rows(sizes):
    groups = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    as_new = []
    for train, test in Panel.split(groups, np.ones(len(groups)), 3).folds:
        assert sorted([*train, *test]) == list(range(len(groups)))
        as_new += list(test[~np.isin(groups[test], groups[train])])
        for group in set(groups[train]):
            assert np.sum(groups[test] == group) == -(-sizes[group] // 10) * (sizes[group] > 1)
    assert sorted(as_new) == list(range(len(groups)))


def test_the_plot_draws_the_table():
    glm = bd.GLM(X[:, None], Y, groups=GROUP, rate=0)
    ax = bd.plot_trade(glm, rates=[0, 0.1, 0.5])
    pd.testing.assert_frame_equal(ax.trade, bd.compute_trade(glm, rates=[0, 0.1, 0.5]))
    for line in bd.plot_trade(ax.trade, ax=ax).lines:
        wanted = ax.trade[line.get_label().split()[0]].reset_index()
        np.testing.assert_array_equal(line.get_xydata(), wanted)
    plt.close(ax.figure)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (written, {"rates": {"a": [0]}}, "`groups` must give"),
        (written, {"rates": {"a": [0], "w": [0.1]}}, "same grid"),
        (written, {"rates": {"a": [0]}, "groups": np.arange(96)}, "No group has a second row"),
        (written, {"rates": {"a": [0]}, "groups": GROUP, "cv": KFold(5).split(X)}, "whole groups"),
        (in_bambi, {"groups": "h"}, r"which has \['g'\]"),
        (lambda: bd.GLM(X[:, None], Y, rate=0), {}, "it has none"),
    ],
)
def test_bad_arguments_are_named(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        bd.plot_trade(make(), **arguments)
