"""Held-out accuracy of the estimators beside L2, L1 and elastic net, all tuned by cross-validation.

    python -m benchmarks.accuracy [PART ...] [--cache FOLDER]

Every model is tuned on its training rows alone, and all meet the same splits. Each part prints the
tables of docs/accuracy.md. With a cache, a second run fits only bayesdrop's side.
"""

import argparse
import warnings
from collections import defaultdict
from functools import partial

import joblib
import numpy as np
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import IterativeImputer, SimpleImputer
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler

import bayesdrop as bd
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from benchmarks import accuracy_data as data
from benchmarks import features, peers

TABLE_SPLITS, TEXT_SPLITS, TRAINING_ROWS, MOST_TEST_ROWS = 10, 3, 200, 2000
MISSING_SHARE = 0.3

cached = joblib.Memory(None).cache


class Losses(defaultdict):
    """For each model, its loss on each split."""

    def __init__(self):
        super().__init__(list)

    def add(self, **losses):
        for name, loss in losses.items():
            self[name].append(loss)

    def mean(self, name):
        return np.mean(self[name])

    def ratio(self, name, peer):
        """Of the mean losses, with the standard error of the paired differences."""
        gaps = np.subtract(self[name], self[peer]) / self.mean(peer)
        return 1 + gaps.mean(), gaps.std(ddof=1) / np.sqrt(len(gaps))


def row(*cells):
    def text(cell):
        if isinstance(cell, tuple):
            return "{:.3f} ± {:.3f}".format(*cell)
        return cell if isinstance(cell, str) else f"{cell:.3g}"

    print("|", " | ".join(map(text, cells)), "|", flush=True)


def averages(all_losses, pairs):
    return [f"{np.mean([each.ratio(*pair)[0] for each in all_losses]):.3f}" for pair in pairs]


def table_splits(X, y, stratify, rows=TRAINING_ROWS, count=TABLE_SPLITS):
    rows = min(rows, int(0.7 * len(y)))
    sizes = {"train_size": rows, "test_size": min(len(y) - rows, MOST_TEST_ROWS)}
    for seed in range(count):
        yield train_test_split(X, y, random_state=seed, stratify=y if stratify else None, **sizes)


def standardised(X, X_test):
    scaler = StandardScaler().fit(X)
    return scaler.transform(X), scaler.transform(X_test)


def table_losses(splits, classes):
    estimator = BayesianDropoutClassifier if classes else BayesianDropoutRegressor
    loss, losses = log_loss if classes else mean_squared_error, Losses()
    for X, X_test, y, y_test in splits:
        Z, Z_test = standardised(X, X_test)
        fit = cached(peers.logistic if classes else peers.linear)
        theirs = {penalty: fit(Z, y, Z_test, penalty) for penalty in peers.L1_RATIOS}
        theirs = {penalty: peer[0] if classes else peer for penalty, peer in theirs.items()}
        theirs["picked"] = peers.picked(theirs.values())
        losses.add(**{name: loss(y_test, peer.predictions) for name, peer in theirs.items()})
        family = ("bernoulli", "categorical")[len(set(y)) > 2] if classes else "normal"
        cautious = bd.GLM(X, y, family=family, progressbar=False).setting
        ours = {"ours": estimator(), "zero": estimator(rates=[0])}
        ours["GLM"] = estimator(setting=cautious)
        for name, model in ours.items():
            predict = model.fit(X, y).predict_proba if classes else model.fit(X, y).predict
            losses.add(**{name: loss(y_test, predict(X_test))})
        losses.add(drops=ours["ours"].rate_ > 0, sparse=ours["ours"].prior_ == "sparse")
    return losses


def tables(sources, classes):
    row("table", *peers.L1_RATIOS, "ours", "÷ picked", "÷ rate 0", "GLM ÷ ours", "drops", "sparse")
    found, pairs = [], [("ours", "picked"), ("ours", "zero"), ("GLM", "ours")]
    for name, source in sources.items():
        try:
            found.append(each := table_losses(table_splits(*data.table(source), classes), classes))
        except data.NoData as reason:
            print(f"{name} skipped: {reason}")
            continue
        means = map(each.mean, [*peers.L1_RATIOS, "ours"])
        ratios = [each.ratio(*pairs[0]), *averages([each], pairs[1:])]
        row(name, *means, *ratios, *(sum(each[k]) for k in ("drops", "sparse")))
    row("**average**", "", "", "", "", *averages(found, pairs), "", "")


def junk():
    X, y = data.table(data.CLASSIFICATION_TABLES["breast cancer"])
    X = np.hstack([X, np.random.default_rng(0).normal(size=(len(X), 200))])
    each = table_losses(table_splits(X, y, True, rows=100, count=20), True)
    row("100 rows, 200 junk columns", *peers.L1_RATIOS, "ours", "÷ picked", "÷ rate 0")
    ratios = each.ratio("ours", "picked"), each.ratio("ours", "zero")
    row("breast cancer", *map(each.mean, [*peers.L1_RATIOS, "ours"]), *ratios)


def text_splits(name):
    """Counts of the words that are in two training texts or more."""
    texts, y = data.newsgroups() if name == "AthR" else data.reviews(name)
    y = y > (0 if name == "AthR" else 3)
    for seed in range(TEXT_SPLITS):
        *both, y_train, y_test = train_test_split(
            texts, y, train_size=0.5, random_state=seed, stratify=y
        )
        if name == "AthR":
            both = [part[:, both[0].sum(axis=0) >= 2] for part in both]
        else:
            both = map(CountVectorizer(min_df=2, dtype=float).fit(both[0]).transform, both)
        yield *map(sparse.csr_array, both), y_train, y_test


def text_models(kind, counts, test_counts, y):
    """By name, each model as a `Peer`."""
    X, X_test = kind(counts, y, test_counts)
    refolded = [
        (*kind(counts[train], y[train], counts[test]), y[train], y[test])
        for train, test in (peers.folds_for(counts, y, StratifiedKFold))
        if kind is features.naive_bayes
    ]
    models = {}
    for penalty in peers.L1_RATIOS:
        fitted = cached(peers.logistic)(X, y, X_test, penalty, refolded)
        models[penalty], models[f"{penalty}, gain"] = fitted
    for name, settings in {"ours": {}, "zero": {"rates": [0]}}.items():
        model = BayesianDropoutClassifier(**settings).fit(X, y)
        again = BayesianDropoutClassifier(setting=model.setting_)
        loss = peers.refolded_loss(partial(probabilities, again), refolded)
        loss = loss or -model.rate_selection_.table["elpd"][model.rate_] / len(y)
        models[name] = peers.Peer(model.predict_proba(X_test), loss)
    return models


def probabilities(model, X, X_test, y):
    return model.fit(X, y).predict_proba(X_test)


def text():
    row("set", "features", *peers.L1_RATIOS, "ours", "÷ best peer", "at rate 0")
    choosing = {}
    for name in (*data.DOMAINS, "AthR"):
        by_kind, choosing[name] = defaultdict(Losses), Losses()
        for *split, y_test in text_splits(name):
            options = defaultdict(list)
            for label, kind in features.KINDS.items():
                for model, peer in text_models(kind, *split).items():
                    by_kind[label].add(**{model: log_loss(y_test, peer.predictions)})
                    side = "peer, gain" if model.endswith(", gain") else model
                    options["peer" if model in peers.L1_RATIOS else side].append(peer)
            for side, fitted in options.items():
                choosing[name].add(**{side: log_loss(y_test, peers.picked(fitted).predictions)})
        for label, each in by_kind.items():
            means = [f"{each.mean(k):.3f}" for k in (*peers.L1_RATIOS, "ours", "zero")]
            ratio = each.ratio("ours", min(peers.L1_RATIOS, key=each.mean))
            row(name, label, *means[:4], ratio, *means[4:])
    row("set", "peer", "peer with a gain", "ours", "÷ peer", "÷ with a gain", "÷ rate 0")
    pairs = [("ours", "peer"), ("ours", "peer, gain"), ("ours", "zero")]
    for name, each in choosing.items():
        means = [f"{each.mean(side):.3f}" for side in ("peer", "peer, gain", "ours")]
        row(name, *means, *(each.ratio(*pair) for pair in pairs))
    row("**average**", "", "", "", *averages(choosing.values(), pairs))


def covered(glm, X_test, y_test):
    """The test rows' predictive means, and the share of them inside 90% intervals."""
    drawn = glm.predict(glm.fit(500, chains=2, random_seed=0), X_test, random_seed=1).predictions
    low, high = np.quantile(drawn["y"], [0.05, 0.95], axis=(0, 1))
    return drawn["mu"].mean(("chain", "draw")), np.mean((low <= y_test) & (y_test <= high))


def few_features():
    row("true features", "mean", "ridge", "lasso", "ours", "÷ lasso", "÷ mean", "sparse", "cover")
    for count, size in ((5, 2.0), (5, 1.0), (5, 0.5), (0, 0.0)):
        each = Losses()
        for seed in range(20):
            rng = np.random.default_rng(seed)
            X = rng.normal(size=(600, 2000))
            y = X[:, :count] @ (size * rng.choice([-1, 1], count)) + rng.normal(size=600)
            (X, X_test), (y, y_test) = np.split(X, [100]), np.split(y, [100])
            glm = bd.GLM(X, y, progressbar=False)
            ours, share = covered(glm, X_test, y_test)
            means = {"mean": y.mean(), "ours": ours}
            means["lasso"] = cached(fitted)(LassoCV(), X, y).predict(X_test)
            means["ridge"] = RidgeCV(np.logspace(-2, 7, 50)).fit(X, y).predict(X_test)
            each.add(**{k: np.sqrt(np.mean((y_test - v) ** 2)) for k, v in means.items()})
            each.add(sparse=glm.prior == "sparse", cover=100 * share)
        means = map(each.mean, ("mean", "ridge", "lasso", "ours"))
        ratios = each.ratio("ours", "lasso"), each.ratio("ours", "mean")
        label = f"{count} of size {size:g}" if count else "none"
        row(label, *means, *ratios, sum(each["sparse"]), f"{each.mean('cover'):.1f}%")


def fitted(model, X, y):
    return model.fit(X, y)


def imputing_peers(X, X_test, y):
    predictions = {
        "boosting": probabilities(HistGradientBoostingClassifier(**BOOSTING), X, X_test, y)
    }
    Z, Z_test = standardised(X, X_test)
    for name, imputer in (("mean", SimpleImputer()), ("iterative", IterativeImputer(max_iter=3))):
        filled, test = standardised(imputer.fit_transform(Z), imputer.transform(Z_test))
        predictions[name] = peers.logistic(filled, y, test, "L2")[0].predictions
    return predictions


# Small trees, stopped early: the defaults overfit a few hundred rows badly.
BOOSTING = {
    "learning_rate": 0.05,
    "max_depth": 3,
    "min_samples_leaf": 10,
    "max_iter": 400,
    "early_stopping": True,
    "validation_fraction": 0.2,
    "random_state": 0,
}


def with_gaps(origins, rng, X):
    """The indicators of one categorical column go missing together."""
    return np.where((rng.random((len(X), origins[-1] + 1)) < MISSING_SHARE)[:, origins], np.nan, X)


def missing():
    pairs = [(name, "mean") for name in ("ours", "iterative", "boosting")]
    row("table", *["mean imputation", "ours", "iterative", "boosting"] * 2)
    found = {False: [], True: []}
    for name, source in data.CLASSIFICATION_TABLES.items():
        whole = data.table(source)
        if whole[0].shape[1] > 60:  # IterativeImputer fits a regression for each column.
            continue
        cells = []
        for both_sides, by_table in found.items():
            by_table.append(each := Losses())
            for seed, (X, X_test, y, y_test) in enumerate(table_splits(*whole, True, count=5)):
                gaps = partial(with_gaps, data.origins(source), np.random.default_rng(seed))
                X, X_test = gaps(X) if both_sides else X, gaps(X_test)
                model = BayesianDropoutClassifier("cv" if both_sides else 0.3, missing="center")
                ours = {"ours": probabilities(model, X, X_test, y)}
                predictions = ours | cached(imputing_peers)(X, X_test, y)
                each.add(**{k: log_loss(y_test, p) for k, p in predictions.items()})
            cells += [f"{each.mean('mean'):.3f}", *averages([each], pairs)]
        row(name, *cells)
    row("**average**", *(cell for each in found.values() for cell in ["", *averages(each, pairs)]))


def coverage():
    for name, source in data.REGRESSION_TABLES.items():
        shares = [
            covered(bd.GLM(X, y, progressbar=False), X_test, y_test)[1]
            for X, X_test, y, y_test in table_splits(*data.table(source), False)
        ]
        row(name, f"{100 * np.mean(shares):.1f}%")


PARTS = {
    "text": text,
    "classification": partial(tables, data.CLASSIFICATION_TABLES, True),
    "regression": partial(tables, data.REGRESSION_TABLES, False),
    "clean-classification": partial(tables, data.CLEAN_CLASSIFICATION_TABLES, True),
    "clean-regression": partial(tables, data.CLEAN_REGRESSION_TABLES, False),
    "junk": junk,
    "few-features": few_features,
    "missing": missing,
    "coverage": coverage,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="all of them by default")
    parser.add_argument("--cache", help="a folder in which to keep the peers' results")
    options = parser.parse_args()
    cached = joblib.Memory(options.cache, verbose=0).cache
    # The peers stop short at the weak end of their grids, which cross-validation rejects anyway.
    warnings.simplefilter("ignore", ConvergenceWarning)
    for part in options.parts or PARTS:
        print(f"\n{part}")
        try:
            PARTS[part]()
        except data.NoData as reason:
            print(f"{part} skipped: {reason}")
