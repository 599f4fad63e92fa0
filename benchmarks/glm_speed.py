"""The builders' speed as ratios to scikit-learn's linear models, in one process.

python -m benchmarks.glm_speed

Both sides get one BLAS thread: with more, LogisticRegression is several times slower on AthR.
"""

from functools import partial

import numpy as np
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge, RidgeCV
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from bayesdrop.sklearn import BayesianDropoutClassifier
from benchmarks.accuracy_data import NoData, newsgroups
from benchmarks.timing import best_times, report


def normal_glm():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 200))
    y = X @ rng.normal(size=200) + 10 * rng.normal(size=len(X))
    peers = {BayesianRidge(): "< 1", RidgeCV(np.logspace(-3, 5, 50)): "< 1", Ridge(): "none"}
    fits = [partial(peer.fit, X, y) for peer in peers]
    ours, *theirs = best_times(
        lambda: bd.GLM(X, y, progressbar=False).fit(1000), *fits, rounds=2, repeat=1
    )
    for (peer, target), seconds in zip(peers.items(), theirs, strict=True):
        work = f"Normal GLM, 100,000 × 200, rate chosen / {type(peer).__name__}"
        report(work, ours, seconds, "s", target)


def classifier():
    X, y = newsgroups()
    rates = (0.1, 0.5, 0.8)
    models = [LogisticRegression(), *map(BayesianDropoutClassifier, rates)]
    theirs, *ours = best_times(*(partial(model.fit, X, y) for model in models), rounds=4, repeat=1)
    for rate, seconds in zip(rates, ours, strict=True):
        report(
            f"Classifier on AthR, rate {rate} / LogisticRegression", seconds, theirs, "s", "≤ 10"
        )


def main():
    with threadpool_limits(1):
        normal_glm()
        try:
            classifier()
        except NoData as reason:
            print(f"AthR skipped: {reason}")


if __name__ == "__main__":
    main()
