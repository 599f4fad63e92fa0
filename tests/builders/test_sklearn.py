import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn import clone, config_context
from sklearn.datasets import load_iris
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayesdrop as bd
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from tests.builders.data import conjugate_of, draws_of, frame, table


@parametrize_with_checks(
    [BayesianDropoutRegressor(), BayesianDropoutRegressor(0.2, missing="center")]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks([BayesianDropoutClassifier()])
def test_scikit_learns_own_checks_of_the_classifier(estimator, check):
    check(estimator)


def test_rate_zero_is_ridge():
    X, y, _ = table()
    ours, ridge = BayesianDropoutRegressor(0, prior_scale=0.5).fit(X, y), Ridge(4).fit(X, y)
    np.testing.assert_allclose(ours.predict(X), ridge.predict(X), atol=1e-9)


@pytest.mark.parametrize("family", ["bernoulli", "categorical"])
def test_rate_zero_is_penalised_logistic_regression(family):
    X, y, _ = table(family, rows=200)
    ours = BayesianDropoutClassifier(0, prior_scale=0.5).fit(X, y)
    peer = LogisticRegression(alpha=4, tol=1e-8).fit(X, y)
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=1e-4)
    np.testing.assert_allclose(ours.intercept_, peer.intercept_, atol=1e-4)


@pytest.mark.parametrize("columns", [3, 250])
def test_the_regressor_agrees_with_glm(columns):
    X, y, _ = table(rows=60, columns=columns)
    fitted = BayesianDropoutRegressor(0.2).fit(X[:50], y[:50])
    estimator, glm = pickle.loads(pickle.dumps(fitted)), bd.GLM(X[:50], y[:50], rate=0.2)
    predictions = glm.predict(glm.fit(4000, chains=1, random_seed=0), X[50:], random_seed=1)
    draws = draws_of(predictions, "y", "predictions")
    mean, sd = estimator.predict(X[50:], return_std=True)
    assert np.all(np.abs(draws.mean(axis=0) - mean) < 0.15 * sd)
    # Folds set one width, and weights the other. A width from 50 rows errs by 10%.
    assert draws.std(axis=0).mean() == pytest.approx(sd.mean(), rel=0.1)


@pytest.mark.filterwarnings("ignore:method='laplace' approximates")
@pytest.mark.parametrize(("rate", "columns"), [(0.1, 3), (0, 300)])
def test_the_classifier_averages_over_laplace_at_any_width(rate, columns):
    X, y, _ = table("bernoulli", rows=30, columns=columns)
    new, glm = 3 * X[:, ::-1], bd.GLM(X, y, family="bernoulli", rate=rate)
    idata = glm.fit(10_000, method="laplace", random_seed=0)
    averaged = draws_of(glm.predict(idata, new, noise="posterior"), "mu", "predictions").mean(
        axis=0
    )
    found = BayesianDropoutClassifier(rate, calibrate=False).fit(X, y).predict_proba(new)
    np.testing.assert_allclose(found[:, 1], averaged, atol=0.025)


def test_sparse_multiclass_data_in_a_grid_search():
    X, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(MaxAbsScaler(), BayesianDropoutClassifier())
    grid = {"bayesiandropoutclassifier__rate": [0.02, 0.95]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3)
    search.fit(sparse.csr_array(X), y)
    assert search.best_estimator_[-1].rate_ == 0.02
    dense = BayesianDropoutClassifier(0.02).fit(X, y)
    np.testing.assert_allclose(search.predict_proba(X), dense.predict_proba(X), atol=1e-4)


def test_the_classifier_chooses_a_rate_with_weights():
    X, y, _ = table("bernoulli", rows=80)
    wrong = np.arange(80) >= 60
    weighted = BayesianDropoutClassifier().fit(X, y ^ wrong, sample_weight=~wrong)
    plain = BayesianDropoutClassifier().fit(X[:60], y[:60])
    assert weighted.rate_ == plain.rate_selection_.rate
    np.testing.assert_allclose(weighted.coef_, plain.coef_)


@pytest.mark.parametrize("hold", [pd.DataFrame, pl.from_pandas])
def test_a_frame_is_read_as_glm_reads_it(hold):
    data, y, _ = frame()
    glm, estimator = bd.GLM(data, y, rate=0.3), BayesianDropoutRegressor(0.3).fit(hold(data), y)
    assert list(estimator.coef_names_) == list(glm.fit(2).posterior["feature"])
    assert list(estimator.feature_names_in_) == list(data)
    assert estimator.n_features_in_ == 4
    np.testing.assert_allclose(estimator.coef_ / estimator.gain_, conjugate_of(glm).mean[1:])
    expected = estimator.predict(hold(data))
    np.testing.assert_array_equal(estimator.predict(hold(data.assign(z=1).iloc[:, ::-1])), expected)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        np.testing.assert_array_equal(estimator.predict(data.to_numpy()), expected)
    with pytest.raises(ValueError, match=r"(?s)lacks.*'year'.*'pink'"):
        estimator.predict(hold(data.drop(columns="year").assign(colour="pink")))


def test_a_level_that_has_no_weight_is_no_level():
    data, y, _ = frame("categorical")
    weights = (data.colour != "red") * (1 + np.arange(60) % 3)
    copies = np.repeat(np.arange(60), weights)
    weighted = BayesianDropoutClassifier(0.3, calibrate=False).fit(data, y, weights)
    repeated = BayesianDropoutClassifier(0.3, calibrate=False).fit(data.iloc[copies], y[copies])
    assert "colour[red]" not in weighted.coef_names_
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, rtol=1e-6)


def stores(dtype="category"):
    rng = np.random.default_rng(0)
    store, x = rng.integers(8, size=200), rng.normal(size=(200, 2))
    data = pd.DataFrame({"junk": x[:, 0], "store": 10_000 + store, "x": x[:, 1]})
    y = np.array([3, -3, -2, 2, 2, -2, -3, 3])[store] + 0.5 * x[:, 1] + 0.5 * rng.normal(size=200)
    return data.astype({"store": dtype}), y


@pytest.mark.parametrize("dtype", ["category", str])
def test_levels_that_look_like_numbers_are_levels(dtype):
    data, y = stores(dtype)
    estimator = BayesianDropoutRegressor(0).fit(data, y)
    assert list(estimator.coef_names_[1:9]) == [f"store[{10_000 + k}]" for k in range(8)]
    assert estimator.score(data, y) > 0.95
    assert BayesianDropoutClassifier(0).fit(data, y > 0).score(data, y > 0) > 0.95


@pytest.mark.parametrize("kind", [BayesianDropoutRegressor, BayesianDropoutClassifier])
def test_a_selector_picks_whole_columns(kind):
    data, y = stores()
    y = y if kind is BayesianDropoutRegressor else np.digitize(y, [-2.5, 0, 2.5])
    selector = SelectFromModel(kind(0), threshold=-np.inf, max_features=2)
    chosen = selector.set_output(transform="pandas").fit_transform(data, y)
    pd.testing.assert_frame_equal(chosen, data[["store", "x"]])
    with pytest.raises(AttributeError, match=r"each level.*feature_importances_"):
        selector.set_params(importance_getter="coef_").fit_transform(data, y)


def test_the_estimators_ignore_an_index_as_scikit_learn_does():
    data, y = stores()
    found, expected = (
        BayesianDropoutRegressor(0).fit(data, held) for held in (pd.Series(y, data.index[::-1]), y)
    )
    np.testing.assert_array_equal(found.coef_, expected.coef_)


def test_a_frame_of_sparse_columns_stays_sparse():
    X, y, _ = table()
    data = pd.DataFrame(X * (X > 0), columns=["a", "b", "c"]).astype(pd.SparseDtype(float, 0.0))
    estimator = BayesianDropoutRegressor(0.3).fit(data, y)
    assert sparse.issparse(estimator._new_rows(data))
    expected = BayesianDropoutRegressor(0.3).fit(X * (X > 0), y).predict(X * (X > 0))
    np.testing.assert_allclose(estimator.predict(data[["c", "a", "b"]]), expected)


@pytest.mark.slow
def test_the_estimators_work_without_pymc():
    code = (
        "import sys; from bayesdrop.sklearn import *\n"
        "for kind in BayesianDropoutRegressor, BayesianDropoutClassifier:\n"
        "    kind().fit([[0.], [1], [2], [3]], [0, 1, 0, 1]).predict([[1.]])\n"
        "assert not {'pymc', 'pytensor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("rows", "used"), [(100, "exact"), (150, "gaussian")])
def test_the_classifier_says_which_expectation_it_used(rows, used):
    X, y = load_iris(return_X_y=True)
    assert BayesianDropoutClassifier(0.2).fit(X[:rows], y[:rows]).expectation_ == used


@pytest.mark.parametrize("cv", [None, 3, KFold(3), GroupKFold(3)], ids=str)
@pytest.mark.parametrize("kind", [BayesianDropoutRegressor, BayesianDropoutClassifier])
def test_routing_gives_groups_just_to_a_splitter_that_uses_them(kind, cv):
    X, y, _ = table("bernoulli")
    groups, estimator = np.arange(40) % 8, kind(rates=[0, 0.3], cv=cv, prior="normal")
    how = {"cv": GroupKFold(2), "params": {"groups": groups}, "error_score": "raise"}
    with config_context(enable_metadata_routing=True):
        found = cross_validate(estimator, X, y, return_estimator=True, return_indices=True, **how)
        refusing = clone(estimator).set_fit_request(groups=False)
        assert not refusing.get_metadata_routing().consumes("fit", ["groups"])
    rows = found["indices"]["train"][0]
    wanted = estimator.fit(X[rows], y[rows], groups=groups[rows] if "Group" in str(cv) else None)
    assert found["estimator"][0].rate_selection_.table.equals(wanted.rate_selection_.table)
