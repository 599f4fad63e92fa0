"""The search for a rate, a prior and a gain, against fits that share no code with it."""

import numpy as np
import pytest
from scipy import optimize, special
from sklearn.linear_model import Lasso, LassoCV, LogisticRegression, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, cross_val_predict

import bayesdrop as bd
from bayesdrop._regression.fitting import sparse_prior
from bayesdrop._tuning import fold_scorer, search
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor


def few_among_many(rows, columns, count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, X[:, :count] @ np.resize([1.5, -1.5], count) + rng.normal(size=rows)


def test_gaussian_fold_scores_equal_those_of_a_plain_optimiser(monkeypatch):
    monkeypatch.setattr(fold_scorer, "_TOLERANCE_PER_ROW", 1e-10)
    X, h = few_among_many(90, 14, 6)
    y, folds, (z, chances) = h > 0, list(KFold(3).split(X)), special.roots_hermitenorm(40)

    def loss(theta, X, y, rate):
        mu, sd = theta[0] + X @ theta[1:], np.sqrt(rate / (1 - rate) * X**2 @ theta[1:] ** 2)
        mean = np.logaddexp(0, mu[:, None] + sd[:, None] * z) @ chances / chances.sum()
        level = theta[0] + centre @ theta[1:] - special.logit((np.sum(h > 0) + 0.5) / 91)
        return np.sum(mean - y * mu) + theta[1:] @ theta[1:] / 2 + (level / 10) ** 2 / 2

    centre, settings = X.mean(axis=0), {"prior_scale": 1, "center": None, "rates": [0, 0.3]}
    table = bd.GLM(X, y, family="bernoulli", cv=folds, **settings).rate_selection.table
    assert set(table["expectation"]) == {"gaussian"}
    for rate in table.index:
        total = 0.0
        for train, test in folds:
            theta = optimize.minimize(loss, np.full(15, 0.1), (X[train], y[train], rate)).x
            total += special.log_expit((2 * y[test] - 1) * (theta[0] + X[test] @ theta[1:])).sum()
        assert table["elpd"][rate] == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
def test_the_sparse_prior_tends_to_the_lasso(family, monkeypatch):
    monkeypatch.setattr(sparse_prior, "_IDLE_SHARE", 1e-4)
    X, y = few_among_many(80, 20, 3)
    settings = {"rate": 0, "prior": "sparse", "prior_scale": 0.2}
    if family == "normal":
        ours, peer = BayesianDropoutRegressor(**settings), Lasso(y.std() / 0.2 / 80, tol=1e-10)
    else:
        y, peer = y > 0, LogisticRegression(alpha=5, l1_ratio=1, solver="auto", tol=1e-10)
        ours = BayesianDropoutClassifier(**settings)
    assert np.sum(peer.fit(X, y).coef_ == 0) > 10
    np.testing.assert_allclose(ours.fit(X, y).coef_, peer.coef_, atol=2e-3)


def test_few_true_features_are_found_and_the_intervals_hold():
    errors, covered = [], []
    for seed in range(4):
        X, y = few_among_many(1080, 400, 4, seed)
        glm = bd.GLM(X[:80], y[:80], rates=[0, 0.2])
        assert glm.prior == "sparse"
        idata = glm.fit(200, method="conjugate", chains=2, random_seed=0)
        drawn = glm.predict(idata, X[80:], random_seed=0).predictions
        lasso = LassoCV().fit(X[:80], y[:80]).predict(X[80:])
        means = drawn["mu"].mean(("chain", "draw")).to_numpy(), lasso
        errors.append([np.sqrt(np.mean((y[80:] - mean) ** 2)) for mean in means])
        low, high = np.quantile(drawn["y"], [0.05, 0.95], axis=(0, 1))
        covered.append(np.mean((low < y[80:]) & (y[80:] < high)))
    assert np.divide(*np.mean(errors, axis=0)) < 1.15
    # An sd from 80 rows errs by 8%, which moves the coverage by 0.027; four such halve that.
    assert abs(np.mean(covered) - 0.9) < 3.5 * 0.027 / 2


@pytest.mark.parametrize(("count", "prior"), [(3, "sparse"), (400, "normal")])
def test_giving_up_on_hopeless_settings_changes_no_choice(count, prior, monkeypatch):
    X, y = few_among_many(600, 400, count)
    hasty = bd.GLM(X, y, rates=[0, 0.3])
    monkeypatch.setattr(search, "_HOPELESS", np.inf)
    assert hasty.setting == bd.GLM(X, y, rates=[0, 0.3]).setting
    assert hasty.prior == prior


def test_a_given_rate_or_prior_keeps_the_normal_prior():
    X, y = few_among_many(60, 100, 2)
    for settings in ({"rate": 0.1}, {"prior": "normal"}, {"prior_scale": 1.0}):
        assert BayesianDropoutRegressor(**settings).fit(X, y).prior_ == "normal"
    assert BayesianDropoutRegressor().fit(X, y).prior_ == "sparse"


@pytest.mark.parametrize("family", ["normal", "poisson", "ordinal", "categorical"])
def test_the_sparse_prior_serves_other_families_and_groups(family):
    X, h = few_among_many(150, 12, 2)
    y = {"normal": h, "poisson": np.floor(np.exp(h / 3))}.get(family, np.digitize(h, [-1, 1]))
    groups = None if family == "categorical" else np.arange(150) % 5
    glm = bd.GLM(X, y, family=family, rate=0.1, prior="sparse", groups=groups, cv=2)
    sd = glm._shrinkage.prior_sd[1:13]
    assert (glm.prior, glm.rate_selection) == ("sparse", None)
    assert set(np.argsort(sd)[-2:]) == {0, 1}


def test_noise_seldom_moves_the_search_from_ridge():
    fits = [BayesianDropoutRegressor().fit(*few_among_many(60, 20, 0, seed)) for seed in range(30)]
    tempted = sum(fit.rate_selection_.table["elpd"].idxmax() > 0 for fit in fits)
    moved = sum(fit.rate_ > 0 or fit.prior_ == "sparse" for fit in fits)
    # A lead of 2 nats by chance has a probability below exp(−2).
    assert moved <= 30 * np.exp(-2) < tempted


def errors_in_own_units(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1100, 150)) * np.geomspace(1, 0.05, 150)
    y = X @ rng.normal(size=150) + rng.normal(size=1100)
    models = BayesianDropoutRegressor(prior="normal"), RidgeCV(np.logspace(-4, 3, 30))
    errors = [np.mean((y[100:] - m.fit(X[:100], y[:100]).predict(X[100:])) ** 2) for m in models]
    # Under a very wide prior, leave-one-out would score better than the noise allows.
    assert models[0].rate_selection_.table["elpd"].max() < -50 * np.log(2 * np.pi * np.e)
    return errors


def test_columns_whose_sizes_carry_meaning_keep_them():
    ours, ridge = np.mean([errors_in_own_units(seed) for seed in range(6)], axis=0)
    assert ours < 1.05 * ridge


def test_smooth_spectra_get_as_wide_a_prior_as_ridge_gives_them():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(60, 60)))[0]
    parts = rng.normal(size=(1100, 60))
    X, y = parts * np.geomspace(1, 1e-5, 60) @ basis, parts[:, :45].sum(axis=1)
    models = BayesianDropoutRegressor(prior="normal"), RidgeCV(np.logspace(-8, 0, 30))
    ours, ridge = (
        np.mean((y[100:] - m.fit(X[:100], y[:100]).predict(X[100:])) ** 2) for m in models
    )
    assert ours < 1.1 * ridge


@pytest.mark.parametrize("units", [[1, 1], [1000, 1, 1, 1, 1, 1]])
def test_a_sample_that_is_separable_by_luck_does_not_make_the_classifier_certain(units):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, len(units)))
    y = rng.logistic(size=5000) < 6 * X[:, 0]
    lucky = np.flatnonzero(y == (X[:, 0] > 0))[:60]
    lucky = lucky[np.abs(X[lucky, 0]) > 0.2]
    model = BayesianDropoutClassifier().fit(units * X[lucky], y[lucky])
    ideal = log_loss(y, special.expit(6 * X[:, 0]))
    assert log_loss(y, model.predict_proba(units * X)) < 1.25 * ideal


def test_the_gain_is_the_best_multiple_of_the_held_out_predictor():
    X, h = few_among_many(300, 5, 5)
    y, cv = h > 0, KFold(3)
    plain = BayesianDropoutClassifier(0, prior_scale=0.1, cv=cv).fit(X, y)
    scaled = BayesianDropoutClassifier(0, prior_scale=0.1, cv=cv, calibrate=True).fit(X, y)
    held = cross_val_predict(LogisticRegression(alpha=100), X, y, cv=cv, method="decision_function")
    best = optimize.minimize_scalar(
        lambda x: (
            log_loss(y, special.expit(np.exp(x) * held), normalize=False) + (x / np.log(2)) ** 2 / 2
        )
    )
    assert scaled.gain_ == pytest.approx(np.exp(best.x), rel=0.02)
    assert (plain.gain_, scaled.gain_ > 3) == (1, True)
    np.testing.assert_allclose(scaled.coef_, scaled.gain_ * plain.coef_)
    np.testing.assert_allclose(scaled.decision_function(X), X @ scaled.coef_[0] + scaled.intercept_)


def test_the_regressors_gain_undoes_dropouts_shrinkage_wherever_y_sits():
    X, y = few_among_many(2000, 4, 4)
    model = BayesianDropoutRegressor(0.5, calibrate=True).fit(X, y + 1000)
    assert model.gain_ == pytest.approx(2, rel=0.05)  # Uncorrelated columns shrink by 1 − rate.
    mean, sd = model.predict(X, return_std=True)
    assert np.mean((y + 1000 - mean) ** 2) == pytest.approx(1, abs=4 * np.sqrt(2 / 2000))
    assert sd.mean() == pytest.approx(1, abs=4 / np.sqrt(2 * 2000))


def test_separable_classes_are_predicted_by_the_mode():
    X, _ = few_among_many(200, 3, 0)
    y = X[:, 0] > 0
    X[:, 0] += y
    model = BayesianDropoutClassifier(prior="normal").fit(X, y)
    np.testing.assert_allclose(model.decision_function(X), X @ model.coef_[0] + model.intercept_)
