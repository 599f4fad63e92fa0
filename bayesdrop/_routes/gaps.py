"""A gap in X takes its column's centre, and so adds the spread of what is missing to its row."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayesdrop._regression.model.blocks import Features


def gap_variances(features: Features, w: NDArray, weights: NDArray) -> NDArray:
    """For each mask entry, the mean square of its term in the rows that have its value."""
    design = features.design
    diagonal, blocks = design.penalty(weights)
    squares = np.bincount(design.entries, diagonal * w**2)
    for run, block in zip(design.shared, blocks, strict=True):
        squares[design.entries[run.start]] = w[run] @ block @ w[run]
    observed = weights.sum() - weights @ features.gaps
    return np.divide(squares, observed, out=np.zeros(len(squares)), where=observed > 0)


def even_normals(count: int) -> NDArray:
    """Quantiles in a fixed shuffle, which stand for normal draws and have a mean of exactly 0."""
    return np.random.default_rng(0).permutation(special.ndtri((np.arange(count) + 0.5) / count))
