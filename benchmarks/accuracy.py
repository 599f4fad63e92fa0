"""Held-out accuracy of the defaults beside scikit-learn's self-tuning linear models.

    python -m benchmarks.accuracy [PART ...]

Every model is tuned on its training rows alone, and all meet the same splits.
"""

import argparse
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import BayesianRidge, LogisticRegressionCV, RidgeCV
from sklearn.metrics import accuracy_score, log_loss, mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import bayesdrop as bd
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from benchmarks import accuracy_data as data


def regressors(text):
    # Counts of words are left unscaled and tables are standardised, as is usual for these peers.
    prepare = FunctionTransformer(sparse.csr_array.toarray) if text else StandardScaler()
    # A rotation onto the training rows' span changes no prediction, and spares BayesianRidge
    # a words × words matrix.
    rotate = PCA(svd_solver="full") if text else "passthrough"
    return {
        "dropout": BayesianDropoutRegressor(),
        "RidgeCV": make_pipeline(prepare, RidgeCV(np.logspace(-4, 5, 50))),
        "BayesianRidge": make_pipeline(prepare, rotate, BayesianRidge()),
    }


def classifiers(text):
    # alpha is 1/C. This is half the step of its default grid.
    peer = LogisticRegressionCV(
        alphas=np.logspace(4, -4, 17), scoring="neg_log_loss", max_iter=2000
    )
    return {
        "dropout": BayesianDropoutClassifier(),
        "LogisticRegressionCV": peer if text else make_pipeline(StandardScaler(), peer),
    }


METRICS = {
    "squared error": lambda model, X, y: mean_squared_error(y, model.predict(X)),
    "log loss": lambda model, X, y: log_loss(y, model.predict_proba(X)),
    "accuracy": lambda model, X, y: accuracy_score(y, model.predict(X)),
}


def mean_and_error(values):
    return np.mean(values), np.std(values, ddof=1) / np.sqrt(len(values))


def compare(name, splits, models, metrics):
    """Print a table row for each metric; a change is paired, and relative to the peer."""
    scores, rates = {(metric, model): [] for metric in metrics for model in models}, []
    for X, X_test, y, y_test in splits:
        for label, model in models.items():
            model.fit(X, y)
            for metric in metrics:
                scores[metric, label].append(METRICS[metric](model, X_test, y_test))
        rates.append(models["dropout"].rate_)
    for metric in metrics:
        ours = np.array(scores[metric, "dropout"])
        cells = [
            name,
            metric,
            f"{np.median(rates):g}",
            "{:.4g} ± {:.2g}".format(*mean_and_error(ours)),
        ]
        for peer in list(models)[1:]:
            theirs = np.array(scores[metric, peer])
            change = mean_and_error(100 * (ours - theirs) / theirs.mean())
            cells += [f"{peer} {theirs.mean():.4g}", "{:+.1f}% ± {:.1f}".format(*change)]
        print("|", " | ".join(cells), "|", flush=True)


def splits_of(X, y, count, train_size, stratify):
    for seed in range(count):
        strata = y if stratify else None
        yield train_test_split(X, y, train_size=train_size, random_state=seed, stratify=strata)


def bags_of_words(splits):
    for train, test, y, y_test in splits:
        words = CountVectorizer(binary=True, min_df=2, dtype=float).fit(train)
        yield *(sparse.csr_array(words.transform(texts)) for texts in (train, test)), y, y_test


def amazon(domain):
    texts, stars = data.reviews(domain)
    splits = bags_of_words(splits_of(texts, stars, 5, 0.5, stratify=False))
    compare(domain, splits, regressors(text=True), ["squared error"])
    splits = bags_of_words(splits_of(texts, stars > 3, 5, 0.5, stratify=True))
    compare(domain, splits, classifiers(text=True), ["log loss"])


def athr():
    splits = splits_of(*data.newsgroups(), 10, 0.5, stratify=True)
    compare("AthR", splits, classifiers(text=True), ["accuracy", "log loss"])


def junk():
    X, y = data.table("breast-cancer")
    X = np.hstack([X, np.random.default_rng(0).normal(size=(len(X), 200))])
    splits = splits_of(X, y, 20, 100, stratify=True)
    compare("breast cancer, junk", splits, classifiers(text=False), ["log loss"])


def regression_tables():
    for name in data.REGRESSION_TABLES:
        splits = splits_of(*data.table(name), 20, 0.8, stratify=False)
        compare(name, splits, regressors(text=False), ["squared error"])


def classification_table(name):
    splits = splits_of(*data.table(name), 20, 0.8, stratify=True)
    compare(name, splits, classifiers(text=False), ["log loss"])


def coverage():
    for name in ("concrete", "wine-quality-red", "diabetes"):
        inside = []
        for X, X_test, y, y_test in splits_of(*data.table(name), 20, 0.8, stratify=False):
            glm = bd.GLM(X, y)
            drawn = glm.predict(glm.fit(chains=2, random_seed=0), X_test, random_seed=1)
            low, high = np.quantile(drawn.predictions["y"], [0.05, 0.95], axis=(0, 1))
            inside.append(100 * np.mean((low <= y_test) & (y_test <= high)))
        print(
            "| {} | 90% intervals cover | {:.1f}% ± {:.1f} |".format(name, *mean_and_error(inside))
        )


PARTS = {
    **{domain: partial(amazon, domain) for domain in data.DOMAINS},
    "athr": athr,
    "junk": junk,
    "regression-tables": regression_tables,
    **{name: partial(classification_table, name) for name in data.CLASSIFICATION_TABLES},
    "coverage": coverage,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="all of them by default")
    for part in parser.parse_args().parts or PARTS:
        try:
            PARTS[part]()
        except data.NoData as reason:
            print(f"{part} skipped: {reason}")
