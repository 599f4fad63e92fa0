"""`select_rate` follows the search's rule, on scores that can be trusted."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from sklearn.model_selection import KFold

import bayesdrop as bd

OPTIONS = {"random_seed": 0, "progressbar": False, "draws": 300, "chains": 2}


def test_folds_take_over_where_leave_one_out_is_unreliable():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 25))
    y = rng.normal(X.sum(axis=1) / 5)

    def build(rate):
        with pm.Model() as model:
            pm.Normal("y", X @ bd.Dropout("w_tilde", pm.Normal("w", shape=25), rate), observed=y)
        return model

    by_default, on_folds = (
        bd.select_rate(build, [0, 0.5], cv=cv, method="laplace", **OPTIONS).table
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
