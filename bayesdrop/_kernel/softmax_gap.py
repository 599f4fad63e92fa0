"""The gap E log Σₖ exp hₖ − log Σₖ exp μₖ, for classes with independent masks.

This runs `gumbel`'s rule on compiled loops. `reference.softmax_gap` is the same in plain arrays.
"""

import numpy as np
from numpy.typing import NDArray

from bayesdrop._kernel.gumbel import LEVELS, Accuracy, Windows, rule
from bayesdrop._kernel.numba import Layout, Means
from bayesdrop._kernel.quadrature import CompiledNoise, _compiled


def softmax_gap(
    layout: Layout,
    mu: NDArray,
    variance: NDArray,
    w: NDArray,
    accuracy: Accuracy,
    row_weights: NDArray | None = None,
) -> Means:
    """`mu` and `variance` are (rows, classes), and `layout` has the terms of each cell in turn.

    The derivatives are all those of the rows' weighted sum, and are 0 without `row_weights`.
    """
    noise = CompiledNoise(mu, variance.ravel(), w, layout, np.arange(mu.size))
    with np.errstate(all="ignore"):
        # NumPy is slow along a short axis, so it is given each class's rows side by side.
        mu, limits, proxy = (
            np.asfortranarray(each.reshape(*mu.shape, *rest))
            for each, rest in zip((mu, *noise.bounds()), ((), (2,), ()), strict=True)
        )
        mu = mu - mu.max(axis=1, keepdims=True)
        windows = Windows.of(np, mu, limits, proxy, accuracy)
        if ((scale := windows.scale(np)) != 1).any():
            smaller = mu / scale, limits / scale[..., None], proxy / scale**2
            windows = Windows.of(np, *smaller, accuracy)
        lags = np.nan_to_num(windows.lags, posinf=0).astype(np.int64, order="C")
        chances = np.exp(mu)
    totals = chances.sum(axis=1)
    weights = np.empty(0) if row_weights is None else np.array(row_weights, float)
    first, variance = (np.ascontiguousarray(a) for a in (windows.first, variance / scale**2))
    by_row = scale[:, 0], variance, first, lags, weights
    found, d_jumps = np.full(len(mu), np.nan), np.zeros(len(w))
    d_mu, d_variance = np.zeros((2, *mu.shape))
    levels = np.searchsorted(LEVELS, windows.nodes)
    for level in np.flatnonzero(np.bincount(levels)[: len(LEVELS)]):
        rows, constants = np.flatnonzero(levels == level), rule(int(LEVELS[level]), accuracy.step)
        found[rows] = _compiled("maximum", "sweep")(
            noise._matrix(), rows, by_row, tuple(constants), d_mu, d_variance, d_jumps
        )
    if row_weights is not None:
        d_mu -= chances * (weights / totals)[:, None]
    gap, d_w = scale[:, 0] * (windows.start + found) - np.log(totals), d_jumps / (1 - layout.rates)
    return Means(gap, d_mu, d_variance / scale, d_w, int(np.count_nonzero(scale != 1)))
