"""What a good practitioner would fit instead: L2, L1 and elastic net, each tuned on folds.

A peer's `loss` is its held-out loss on its training rows, by which the best of them is picked.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNetCV, Ridge, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict

L1_RATIOS = {"L2": 0.0, "L1": 1.0, "elastic net": 0.5}


class _OrSaga:
    """scikit-learn's fast solvers for L1 give up on some nearly separable tables."""

    def fit(self, X, y):
        try:
            return super().fit(X, y)
        except ConvergenceWarning:
            self.set_params(solver="saga", max_iter=1000, random_state=0)
            return super().fit(X, y)


class LogisticRegression(_OrSaga, linear_model.LogisticRegression):
    pass


class LogisticRegressionCV(_OrSaga, linear_model.LogisticRegressionCV):
    pass


class Peer(NamedTuple):
    predictions: np.ndarray  # for the test rows: means, or the probability of each class
    loss: float


def picked(peers):
    return min(peers, key=lambda peer: peer.loss)


def folds_for(X, y, splitter):
    """As many as bayesdrop's own search has."""
    return list(splitter(10 if len(y) < 500 else 5, shuffle=True, random_state=0).split(X, y))


def linear(X, y, X_test, penalty):
    folds = folds_for(X, y, KFold)
    if penalty == "L2":
        model = RidgeCV(np.logspace(-6, 6, 50)).fit(X, y)
        loss = np.mean((y - cross_val_predict(Ridge(model.alpha_), X, y, cv=folds)) ** 2)
    else:
        depth = 1e-4 if X.shape[0] > X.shape[1] else 1e-2  # as in glmnet
        model = ElasticNetCV(l1_ratio=L1_RATIOS[penalty], eps=depth, cv=folds, max_iter=3000)
        loss = model.fit(X, y).mse_path_.mean(axis=1).min()
    return Peer(model.predict(X_test), loss)


def logistic(X, y, X_test, penalty, refolded=()):
    """Two peers: as it is usually fitted, and with a gain tuned together with its penalty.

    Features that were learned from y flatter the folds. Then `refolded` holds splits of the
    training rows with features of their own, and the loss is measured on those.
    """
    ratio, folds = L1_RATIOS[penalty], folds_for(X, y, StratifiedKFold)
    classes, codes = np.unique(y, return_inverse=True)
    how = {"solver": "auto", "max_iter": 2000 if not ratio else 100}
    grids = [np.logspace(4, -4, 17)]
    if ratio:  # From where the first coefficient enters, as in glmnet.
        indicators = np.eye(len(classes))[codes]
        largest = np.abs(X.T @ (indicators - indicators.mean(axis=0))).max() / ratio
        depth = 2.4 if sparse.issparse(X) else 3.2
        grids = [largest * np.logspace(0, -depth * k / 16, k + 1) for k in (16, 24)]
        how |= {"solver": "newton-cd"} if sparse.issparse(X) else {}
    for alphas in grids:  # The second goes on to weaker penalties, if the weakest was best.
        search = LogisticRegressionCV(
            alphas=alphas, l1_ratios=[ratio], cv=folds, scoring="neg_log_loss", refit=False, **how
        ).fit(X, codes)
        if search.scores_.mean(axis=0).argmax() < len(alphas) - 1:
            break
    paths = search.coefs_paths_[:, 0]  # folds × alphas × outputs × (features, then the intercept)
    held_out = np.empty((len(y), *paths.shape[1:3]))
    for (_, test), path in zip(folds, paths, strict=True):
        flat = path.reshape(-1, path.shape[-1])
        held_out[test] = (X[test] @ flat[:, :-1].T + flat[:, -1]).reshape(-1, *path.shape[:2])

    def loss(h, log_gain):
        return -_log_probabilities(np.exp(log_gain) * h)[np.arange(len(y)), codes].mean()

    def best_gain(h):  # with the same weak prior as the estimators'
        return optimize.minimize_scalar(
            lambda x: loss(h, x) + (x / 0.7) ** 2 / (2 * len(y)), bounds=(-5, 5)
        )

    by_alpha = held_out.swapaxes(0, 1)
    plain = [(loss(h, 0.0), 0.0) for h in by_alpha]
    peers = []
    for options in (plain, [(found.fun, found.x) for found in map(best_gain, by_alpha)]):
        value, log_gain = min(options)
        alpha = alphas[options.index((value, log_gain))]
        model = LogisticRegression(alpha=alpha, l1_ratio=ratio, **how)
        predict = partial(_probabilities, model, np.exp(log_gain))
        peers.append(Peer(predict(X, X_test, y), refolded_loss(predict, refolded) or value))
    return peers


def refolded_loss(predict, splits):
    return sum(log_loss(y, predict(*rest)) / len(splits) for *rest, y in splits)


def _probabilities(model, gain, X, X_test, y):
    h = gain * model.fit(X, y).decision_function(X_test).reshape(X_test.shape[0], -1)
    return np.exp(_log_probabilities(h))


def _log_probabilities(h):
    return special.log_softmax(np.hstack([0 * h, h]) if h.shape[1] == 1 else h, axis=1)
