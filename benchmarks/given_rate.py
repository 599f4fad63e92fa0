"""What a given rate costs on fresh rows, with the gain and under the paper's test stage.

    python -m benchmarks.given_rate [PART ...]

The tables, texts and splits are those of `benchmarks.accuracy`, and the panels and folds are those
of `benchmarks.panels`.
"""

import sys
import warnings

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss, mean_squared_error

import bayesdrop as bd
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from benchmarks import accuracy_data as data
from benchmarks import features, panels, peers
from benchmarks.accuracy import row, standardised, table_splits, text_splits

RATES = (0.1, 0.3, 0.5)


def regression():
    """Squared error at rate 0.5 over tuned ridge's, and the coverage of a GLM's 90% intervals."""
    row("table", "paper's stage", "GLM", "regressor", "covered")
    found = []
    for name, source in data.REGRESSION_TABLES.items():
        errors, covered = [], []
        for X, X_test, y, y_test in table_splits(*data.table(source), False):
            Z, Z_test = standardised(X, X_test)
            glm = bd.GLM(X, y, rate=0.5)
            drawn = glm.predict(glm.fit(500, chains=2, random_seed=0), X_test, random_seed=0)
            means = [
                peers.linear(Z, y, Z_test, "L2").predictions,
                BayesianDropoutRegressor(0.5, calibrate=False).fit(X, y).predict(X_test),
                drawn.predictions["mu"].mean(("chain", "draw")),
                BayesianDropoutRegressor(0.5).fit(X, y).predict(X_test),
            ]
            errors.append([mean_squared_error(y_test, mean) for mean in means])
            low, high = np.quantile(drawn.predictions["y"], [0.05, 0.95], axis=(0, 1))
            covered.append(100 * np.mean((low <= y_test) & (y_test <= high)))
        ridge, *ours = np.mean(errors, axis=0)
        found.append([*ours / ridge, np.mean(covered)])
        row(name, *found[-1])
    row("**median**", *np.median(found, axis=0))


def classes(sets):
    """The classifier's log loss with the gain over that without."""
    row("set", *RATES)
    found = []
    for name, splits in sets:
        losses = np.zeros((len(RATES), 2))
        for X, X_test, y, y_test in splits:
            for k, rate in enumerate(RATES):
                fits = (BayesianDropoutClassifier(rate, calibrate=c) for c in ("auto", False))
                losses[k] += [log_loss(y_test, f.fit(X, y).predict_proba(X_test)) for f in fits]
        found.append(losses[:, 0] / losses[:, 1])
        row(name, *found[-1])
    row("**mean**", *np.mean(found, axis=0))
    row("**worst**", *np.max(found, axis=0))


def tables():
    sources = data.CLASSIFICATION_TABLES.items()
    classes((name, table_splits(*data.table(each), True, count=5)) for name, each in sources)


def junk():
    X, y = load_breast_cancer(return_X_y=True)
    X = np.hstack([X, np.random.default_rng(0).normal(size=(len(X), 200))])
    classes([("junk features", table_splits(X, y, True, rows=100))])


def text():
    def binary(name):
        counts, test_counts, y, y_test = next(text_splits(name))
        yield *features.KINDS["binary"](counts, y, test_counts), y, y_test

    classes((name, binary(name)) for name in (*data.DOMAINS, "AthR"))


def groups():
    """At group rate 0.5, squared errors over rate 0's; and coverage at rates 0, 0.5 and 0.9."""
    errors = ["seen, paper's stage", "seen", "new, paper's stage", "new"]
    row("panel", *errors, "seen covered", "new covered at 0", "at 0.5", "at 0.9")
    found = []
    for name in panels.PANELS:
        panel, cells, covered = panels.read(name), [], []
        for splitter, rates in (panels.SEEN, [0, 0.5]), (panels.NEW, [0, 0.5, 0.9]):
            fits = [panels.held_out(*panel, splitter, intervals=True, group_rate=f) for f in rates]
            paper = panels.held_out(*panel, splitter, noise="posterior", group_rate=0.5)
            cells += [each.errors.sum() / fits[0].errors.sum() for each in (paper, fits[1])]
            covered += [fit.coverage for fit in fits]
        found.append([*cells, *covered[1:]])
        row(name, *found[-1])
    row("**mean**", *np.mean(found, axis=0))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The model knows none of these groups")
    warnings.filterwarnings("ignore", "The groups parameter is ignored")
    parts = {part.__name__: part for part in (regression, tables, junk, text, groups)}
    for name in sys.argv[1:] or parts:
        print(f"\n{name}")
        parts[name]()
