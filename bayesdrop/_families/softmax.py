"""The categorical log-likelihood, averaged over masks by a Gaussian approximation.

No exact form is known. Each row's vector of predictors is replaced by a normal one with the same
mean and covariance, and the average is taken over fixed quasi-random points.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from bayesdrop._families.family import Expected
from bayesdrop._kernel.laws import spread_uniforms
from bayesdrop._kernel.numba import Layout, evaluate
from bayesdrop._kernel.terms import Terms

# Added to every variance, so that a singular covariance has a smooth Cholesky factor. It lowers
# a row's log-likelihood by less than half its own size.
_ADDED_VARIANCE = 0.005
_VALUES_AT_ONCE = 2**17


def expected_log_softmax(
    y: NDArray, mu: NDArray, terms: Terms | None, w: NDArray, row_weights: NDArray
) -> Expected:
    """As `expected_loglik`, with a column of `mu` and of `w` for each class."""
    chosen = y[:, None] == np.arange(mu.shape[1])
    if terms is None:
        log_p = special.log_softmax(mu, axis=1)
        p = np.exp(log_p)
        return Expected(log_p[chosen], chosen - p, p * (1 - p), np.zeros_like(w), {}, 0)

    contrasts, points = _contrasts_and_points(mu.shape[1])
    size = len(contrasts)
    u = terms.weights(w) @ contrasts.T
    squares = terms.matrix**2
    products = (terms.odds[:, None, None] * u[:, :, None] * u[:, None, :]).reshape(len(u), -1)
    step = max(_VALUES_AT_ONCE // points.size, 1)
    covariance = (squares @ products).reshape(-1, size, size)
    parts = [
        _normal_means(mu[start : start + step], covariance[start : start + step])
        for start in range(0, len(mu), step)
    ]
    log_sum, p, bend, d_covariance = (np.concatenate(part) for part in zip(*parts, strict=True))
    d_products = squares.T @ (row_weights[:, None] * d_covariance.reshape(len(mu), -1))
    d_u = 2 * terms.odds[:, None] * np.einsum("tkl,tl->tk", d_products.reshape(-1, size, size), u)
    d_w = -terms.pull_back((d_u @ contrasts).T).T
    return Expected(mu[chosen] - log_sum, chosen - p, bend, d_w, {}, 0)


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


def _normal_means(mu: NDArray, covariance: NDArray) -> tuple[NDArray, ...]:
    """E logsumexp, E softmax, its own-class curvature, and the first's slope in `covariance`."""
    contrasts, points = _contrasts_and_points(mu.shape[1])
    identity = np.eye(len(contrasts))
    largest = covariance.max(axis=(1, 2), keepdims=True)
    factor = np.linalg.cholesky(covariance + (_ADDED_VARIANCE + 1e-12 * largest) * identity)
    p = ((contrasts.T @ factor).reshape(mu.size, -1) @ points.T).reshape(*mu.shape, -1)
    p += mu[:, :, None]
    top = p.max(axis=1, keepdims=True)
    p -= top
    np.exp(p, out=p)
    total = p.sum(axis=1, keepdims=True)
    p /= total
    count = len(points)
    d_factor = contrasts @ (p.reshape(mu.size, -1) @ points / count).reshape(*mu.shape, -1)
    # The reverse-mode derivative of a Cholesky factorisation.
    inverse = np.linalg.inv(factor)
    slope = inverse.mT @ ((factor.mT @ d_factor) * (np.tri(len(identity)) - identity / 2)) @ inverse
    mean = p.mean(axis=2)
    bend = np.maximum(mean - np.einsum("ikq,ikq->ik", p, p) / count, 0.0)
    return (top + np.log(total)).mean(axis=(1, 2)), mean, bend, (slope + slope.mT) / 2


@cache
def _contrasts_and_points(classes: int) -> tuple[NDArray, NDArray]:
    """A basis of the differences between classes, and points with a standard normal's first
    three moments in it."""
    half = max(32, 1 << (2 * classes - 1).bit_length())
    points = special.ndtri(spread_uniforms(half, classes - 1, np.random.default_rng(0)))
    points = linalg.polar(points)[0] * np.sqrt(half)
    return linalg.helmert(classes), np.vstack([points, -points])
