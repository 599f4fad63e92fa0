"""How far its approximate expectation moves a categorical GLM, whose classes share their masks.

python -m benchmarks.shared_masks

It sets the approximation's mode beside that of the dropout posterior itself, which is found with
512 masks for each row. The data are split in half, to fit and to predict.
"""

from unittest.mock import patch

import numpy as np
from scipy import sparse, special
from sklearn import datasets
from sklearn.feature_extraction.text import CountVectorizer

import bayesdrop as bd
from bayesdrop._families.family import Expected
from bayesdrop._regression.fitting.mode import find_mode, fit_mode
from bayesdrop._regression.fitting.objective import LogPosterior
from benchmarks.accuracy_data import DOMAINS, NoData, reviews, table

MASKS, ROUNDS = 512, 3


def by_sampling(seed):
    """`expected_log_softmax` without bias. Each term is dropped from an even share of the masks."""

    def expected(y, mu, terms, w, row_weights):
        Z, u = sparse.csr_array(terms.matrix), terms.weights(w)
        rng, chosen = np.random.default_rng(seed), np.eye(mu.shape[1])[y.astype(int)]
        rows, d_mu, d_u = np.empty(len(y)), np.empty(mu.shape), np.zeros(u.shape)
        for i in range(len(y)):
            own = slice(*Z.indptr[i : i + 2])
            columns, rates = Z.indices[own], terms.rates[Z.indices[own]]
            levels = (np.arange(MASKS) + rng.random((len(columns), 1))) / MASKS
            noise = Z.data[own] * ((rates <= rng.permuted(levels, axis=1).T) / (1 - rates) - 1)
            log_p = special.log_softmax(mu[i] + noise @ u[columns], axis=1)
            errors = (chosen[i] - np.exp(log_p)) / MASKS
            rows[i], d_mu[i] = log_p.mean(axis=0) @ chosen[i], errors.sum(axis=0)
            d_u[columns] += row_weights[i] * noise.T @ errors
        return Expected(rows, d_mu, 0 * mu, terms.pull_back(d_u.T).T, {}, 0)

    return patch("bayesdrop._families.likelihood.expected_log_softmax", expected)


class Tilted(LogPosterior):
    tilt = 0.0

    def log_prior(self, point):
        value, gradient = super().log_prior(point)
        return value + np.sum(self.tilt * point), gradient + self.tilt


def true_mode(density, whole, mode, seed):
    """Tilt the approximation until its gradient at its mode is the true one, that of `whole`."""
    found = mode
    for _ in range(ROUNDS):
        density.tilt = 0.0
        with by_sampling(seed):
            truth = whole(found).gradient
        density.tilt = truth - density(found).gradient
        found = find_mode(density, 1e-4, found)[0]
    density.tilt = 0.0
    return found


def compare(name, X, y, rate):
    order = np.random.default_rng(0).permutation(len(y))
    fit, new = order[::2], order[1::2]
    glm = bd.GLM(X[fit], y[fit], family="categorical", rate=rate, progressbar=False)
    density, whole = (kind(glm._problem, glm._shrinkage) for kind in (Tilted, LogPosterior))
    mode = fit_mode(density).point
    first, second = (true_mode(density, whole, mode, seed) for seed in (0, 1))
    # Two independent runs, so that the masks' noise adds nothing to the squared distance.
    squared = (first - mode) @ (density(mode).gradient - density(second).gradient)
    found = density.likelihood.variables(np.stack([mode, (first + second) / 2]))
    log_p = [
        special.log_softmax(X[new] @ w + b, axis=1)
        for w, b in zip(found["w"], found["intercept"], strict=True)
    ]
    moves = np.abs(np.exp(log_p[0]) - np.exp(log_p[1])).max(axis=1)
    labels = np.searchsorted(glm.classes, y[new])
    losses = [-each[np.arange(len(new)), labels].mean() for each in log_p]
    distance = max(squared, 0) ** 0.5
    print(
        f"{name:<14} rate {rate}: mode moves {distance / len(mode) ** 0.5:.3f} sd typically, "
        f"{distance:.2f} at most; probabilities {moves.mean():.4f} on average, "
        f"{moves.max():.3f} at most; log loss {losses[0]:.4f} for {losses[1]:.4f}",
        flush=True,
    )


def texts(words):
    """Which of four kinds of product a review is of, from its first so many words."""
    parts = [reviews(domain)[0][::2] for domain in DOMAINS]
    documents = [" ".join(text.split()[:words]) for text in np.concatenate(parts)]
    X = CountVectorizer(binary=True, min_df=5, dtype=float).fit_transform(documents)
    return X, np.repeat(np.arange(4), list(map(len, parts)))


SETS = {
    "glass": lambda: table(("MASS", "fgl", "type")),
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "penguins": lambda: table(("modeldata", "penguins", "species")),
    "job lengths": lambda: table(("modeldata", "hpc_data", "class")),
    "short reviews": lambda: texts(15),
    "reviews": lambda: texts(100),
}

if __name__ == "__main__":
    for name, load in SETS.items():
        try:
            data = load()
        except NoData as why:
            print(f"{name}: {why}")
            continue
        for rate in (0.1, 0.5):
            compare(name, *data, rate)
