"""The categorical log-likelihood, averaged approximately over masks that its classes share.

No exact form is known. Each row is summed over the masks of its two largest terms. The rest of its
vector of predictors is replaced by a normal one with the same covariance, and averaged over fixed
quasi-random points.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse, special

from bayesdrop._families.family import Expected
from bayesdrop._kernel.laws import spread_uniforms
from bayesdrop._kernel.numba import Layout, evaluate
from bayesdrop._kernel.terms import Terms

# Added to every variance, so that a singular covariance has a smooth Cholesky factor. It lowers
# a row's log-likelihood by less than half its own size.
_ADDED_VARIANCE = 0.005
_VALUES_AT_ONCE = 2**17
# The masks of a row's largest terms.
_MASKS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@dataclass(frozen=True, eq=False)
class LargestApart(Terms):
    """Terms that lack each row's two largest, whose `columns` and `values` are held apart."""

    columns: Any = None
    values: Any = None

    @classmethod
    def of(cls, terms: Terms, w: NDArray) -> Terms:
        """The largest at `w`. They stay apart as w moves, which keeps the expectation smooth."""
        Z = sparse.csr_array(terms.matrix, copy=True)
        if not Z.nnz:
            return terms
        sizes = np.abs(Z.data) * (terms.weights(w).std(axis=1) * terms.odds**0.5)[Z.indices]
        counts = np.diff(Z.indptr)
        order, ranks = np.lexsort((-sizes, np.repeat(np.arange(len(counts)), counts))), np.arange(3)
        at = order[np.minimum(Z.indptr[:-1, None] + ranks, Z.nnz - 1)]
        top = np.where(ranks < counts[:, None], sizes[at], 0)
        # Rounding must not choose between equals, so one that ties with the third stays.
        is_apart, at = top[:, :2] > (1 + 1e-6) * top[:, 2:], at[:, :2]
        values, columns = is_apart * Z.data[at], Z.indices[at]
        Z.data[at[is_apart]] = 0.0
        rest = Z if sparse.issparse(terms.matrix) else Z.toarray()
        return cls(rest, terms.rates, terms.mix, terms.law, columns, values)


def expected_log_softmax(
    y: NDArray,
    mu: NDArray,
    terms: Terms | None,
    w: NDArray,
    row_weights: NDArray,
    variance: NDArray | None = None,
) -> Expected:
    """As `expected_loglik`, with a column of `mu`, of `w` and of `variance` for each class.

    All the terms are taken as normal unless they are `LargestApart`.
    """
    chosen = y[:, None] == np.arange(mu.shape[1])
    if terms is None and variance is None:
        log_p = special.log_softmax(mu, axis=1)
        p = np.exp(log_p)
        return Expected(log_p[chosen], chosen - p, p * (1 - p), np.zeros_like(w), {}, 0)

    contrasts, _ = _contrasts_and_points(mu.shape[1])
    size = len(contrasts)
    added: Any = 0.0 if variance is None else (contrasts * variance[:, None]) @ contrasts.T
    if terms is None:
        centres = np.repeat(mu[:, :, None], len(_MASKS), axis=2)
        chances = np.full((len(mu), len(_MASKS)), 1 / len(_MASKS))
        log_sum, p, bend, _ = _in_parts(centres, chances, added)
        return Expected(mu[chosen] - log_sum, chosen - p.sum(axis=2), bend, np.zeros_like(w), {}, 0)

    weights, (columns, noise, chances) = terms.weights(w), _largest(terms)
    centres = mu[:, :, None] + weights[columns].mT @ noise.mT
    u = weights @ contrasts.T
    squares = terms.matrix**2
    products = (terms.odds[:, None, None] * u[:, :, None] * u[:, None, :]).reshape(len(u), -1)
    covariance = added + (squares @ products).reshape(-1, size, size)
    log_sum, p, bend, d_covariance = _in_parts(centres, chances, covariance)
    d_products = squares.T @ (row_weights[:, None] * d_covariance.reshape(len(mu), -1))
    d_u = 2 * terms.odds[:, None] * np.einsum("tkl,tl->tk", d_products.reshape(-1, size, size), u)
    d_weights = d_u @ contrasts
    np.add.at(d_weights, columns, row_weights[:, None, None] * (p @ noise).mT)
    d_w = -terms.pull_back(d_weights.T).T
    return Expected(mu[chosen] - log_sum, chosen - p.sum(axis=2), bend, d_w, {}, 0)


def _largest(terms: Terms) -> tuple[NDArray, NDArray, NDArray]:
    """The columns of the terms apart; each one's factor under each mask; the masks' chances."""
    n_rows = terms.matrix.shape[0]
    columns, values = np.zeros((n_rows, 2), int), np.zeros((n_rows, 2))
    if isinstance(terms, LargestApart):
        columns, values = terms.columns, terms.values
    rates = np.where(values, terms.rates[columns], 0.5)[:, None]
    chances = np.where(_MASKS, 1 - rates, rates).prod(axis=2)
    return columns, values[:, None] * (_MASKS / (1 - rates) - 1), chances


def rough_log_softmax(
    y: NDArray, mu: NDArray, terms: Terms, w: NDArray, row_weights: NDArray
) -> Expected:
    """As `expected_log_softmax`, at a cost that is linear in the classes, for a search's folds.

    The classes' noises are taken as independent, and their effects as adding up. Each effect is
    then the gap of a softplus, at the log odds of that class against the rest.
    """
    (rows, classes), log_p = mu.shape, special.log_softmax(mu, axis=1)
    p, is_top = np.exp(log_p), mu.argmax(axis=1)[:, None] == np.arange(classes)
    others = np.where(is_top, -np.inf, log_p)
    log_rest = special.logsumexp(others, axis=1, keepdims=True)
    rest = np.where(is_top, 1.0, 1 - p)  # The likeliest class's would lose its digits.
    log_odds = log_p - np.where(is_top, log_rest, np.log(rest))
    stretch = np.sqrt(classes / (classes - 1))  # so that two classes' difference keeps its variance
    apart = stretch * (w - w.mean(axis=1, keepdims=True))
    noise = Layout.empty(mu.size), log_odds.T.ravel(), terms.variance(apart), np.empty(0)
    found = evaluate("softplus", *noise, None, 1.0)
    mean, slope, bend = (
        a.reshape(classes, rows).T for a in (found.value, found.d_mu, found.d_variance)
    )
    gaps, slope = mean + np.where(is_top, log_rest, np.log(rest)), slope - p
    pull = np.where(is_top, 0.0, slope / rest)
    d_gaps = slope - p * (pull.sum(axis=1, keepdims=True) - pull)
    d_gaps -= slope[is_top][:, None] * np.exp(others - log_rest)
    d_w = stretch * terms.variance_gradient(apart, (row_weights * bend.T).ravel())
    chosen = y[:, None] == np.arange(classes)
    value, d_w = log_p[chosen] - gaps.sum(axis=1), d_w.mean(axis=1, keepdims=True) - d_w
    return Expected(value, chosen - p - d_gaps, 2 * bend, d_w, {}, found.capped)


def _in_parts(centres: NDArray, chances: NDArray, covariance: NDArray) -> list[NDArray]:
    """`_normal_means`, a few rows at a time."""
    _, points = _contrasts_and_points(centres.shape[1])
    step = max(_VALUES_AT_ONCE // points.size, 1)
    parts = [
        _normal_means(*(each[start : start + step] for each in (centres, chances, covariance)))
        for start in range(0, len(centres), step)
    ]
    return [np.concatenate(part) for part in zip(*parts, strict=True)]


def _normal_means(centres: NDArray, chances: NDArray, covariance: NDArray) -> tuple[NDArray, ...]:
    """Under a mixture of normals about `centres`, which are by (row, class, component).

    Returns E logsumexp, its slopes in the centres, its own-class curvature, and its slope in
    `covariance`.
    """
    rows, classes, _ = centres.shape
    contrasts, points = _contrasts_and_points(classes)
    identity, count = np.eye(len(contrasts)), len(points) // len(_MASKS)
    largest = covariance.max(axis=(1, 2), keepdims=True)
    factor = np.linalg.cholesky(covariance + (_ADDED_VARIANCE + 1e-12 * largest) * identity)
    p = ((contrasts.T @ factor).reshape(rows * classes, -1) @ points.T).reshape(*centres.shape, -1)
    p += centres[..., None]
    top = p.max(axis=1, keepdims=True)
    p -= top
    np.exp(p, out=p)
    total, shares = p.sum(axis=1, keepdims=True), chances[:, None] / count
    p *= shares[..., None] / total
    d_factor = contrasts @ (p.reshape(rows * classes, -1) @ points).reshape(rows, classes, -1)
    # The reverse-mode derivative of a Cholesky factorisation.
    inverse = np.linalg.inv(factor)
    slope = inverse.mT @ ((factor.mT @ d_factor) * (np.tri(len(identity)) - identity / 2)) @ inverse
    means = p @ np.ones(count)
    bend = np.maximum((means - np.einsum("ikmq,ikmq->ikm", p, p) / shares).sum(axis=2), 0.0)
    log_sum = ((top + np.log(total)).sum(axis=3) * shares).sum(axis=(1, 2))
    return log_sum, means, bend, (slope + slope.mT) / 2


@cache
def _contrasts_and_points(classes: int) -> tuple[NDArray, NDArray]:
    """A basis of the differences between classes, and a set of points in it for each of `_MASKS`.

    Each set has a standard normal's first three moments.
    """
    half = max(16, 1 << (classes - 1).bit_length())
    points = special.ndtri(spread_uniforms(4 * half, classes - 1, np.random.default_rng(0)))
    # Masks that keep as many terms share a set, so that the order of the terms does not matter.
    sets = [linalg.polar(each)[0] for each in points.reshape(4, half, -1)[_MASKS.sum(axis=1)]]
    return linalg.helmert(classes), np.vstack([np.r_[each, -each] for each in sets]) * np.sqrt(half)
