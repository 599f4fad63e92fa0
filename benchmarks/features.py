"""Three usual ways to turn counts of words into features, each learned on training rows alone."""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import normalize


def binary(counts, y, test_counts):
    return counts.sign(), test_counts.sign()


def tf_idf(counts, y, test_counts):
    weights = TfidfTransformer().fit(counts)
    return weights.transform(counts), weights.transform(test_counts)


def naive_bayes(counts, y, test_counts):
    """Each word's log ratio of frequencies in the two classes, as in Wang and Manning (2012).

    A training row gets the ratios of the other folds. With its own label in them, every later
    cross-validation would be flattered, and would choose too weak a penalty.
    """
    X, folds = counts.sign(), list(StratifiedKFold(10, shuffle=True, random_state=0).split(y, y))
    parts = [_scaled(X[test], X[train], y[train]) for train, test in folds]
    order = np.argsort(np.concatenate([test for _, test in folds]))
    return sparse.vstack(parts, "csr")[order], _scaled(test_counts.sign(), X, y)


def _scaled(rows, X, y):
    first, second = (1 + X[y == label].sum(axis=0) for label in np.unique(y))
    ratios = np.log(second / second.sum()) - np.log(first / first.sum())
    return normalize(sparse.csr_array(rows * np.abs(ratios)))


KINDS = {"binary": binary, "tf-idf": tf_idf, "naive Bayes": naive_bayes}
