"""The builders' speed as ratios to scikit-learn's linear models, in one process.

python -m benchmarks.glm_speed
"""

import time
from functools import partial

import numpy as np
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge, RidgeCV

import bayesdrop as bd
from bayesdrop.sklearn import BayesianDropoutClassifier
from benchmarks.accuracy_data import NoData, newsgroups


def seconds(work, repeats):
    """The best of several runs; the first also pays for imports."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def report(work, ours, peer, theirs):
    print(f"| {work} | {ours:.3f} s | {peer} | {theirs:.3f} s | {ours / theirs:.2f}× |", flush=True)


def normal_glm():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 200))
    y = X @ rng.normal(size=200) + 10 * rng.normal(size=len(X))
    ours = seconds(lambda: bd.GLM(X, y, progressbar=False).fit(1000), 3)
    for peer in (BayesianRidge(), RidgeCV(np.logspace(-3, 5, 50)), Ridge()):
        theirs = seconds(partial(peer.fit, X, y), 3)
        report("Normal GLM, 100,000 × 200, rate chosen", ours, type(peer).__name__, theirs)


def classifier():
    X, y = newsgroups()
    theirs = seconds(partial(LogisticRegression().fit, X, y), 7)
    for rate in (0.1, 0.5, 0.8):
        ours = seconds(partial(BayesianDropoutClassifier(rate).fit, X, y), 7)
        report(f"Classifier on AthR, rate {rate}", ours, "LogisticRegression", theirs)


def main():
    normal_glm()
    try:
        classifier()
    except NoData as reason:
        print(f"AthR skipped: {reason}")


if __name__ == "__main__":
    main()
