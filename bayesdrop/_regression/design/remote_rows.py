"""Rows that lie so far from the rest that they could set a coefficient by themselves."""

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.design.row_blocks import Matrix

_FURTHER = 25.0  # squared units, beyond twice the median squared distance


def remote_rows(design: Design, weights: NDArray) -> NDArray:
    """Whether each row is remote. None is, unless they hold most of some column's squares."""
    precision, shift = design.scale**-2, design.shift
    distances = design.rows.join(lambda Z: Z**2 @ precision - 2 * (Z @ (shift * precision)))
    distances += shift**2 @ precision
    is_remote = distances > 2 * np.median(distances) + _FURTHER
    held, whole = (design.penalty(counts)[0] for counts in (weights * is_remote, weights))
    return is_remote & np.any(held > whole / 2)


def lone_rows(design: Design, weights: NDArray) -> NDArray:
    """Whether each row holds most of the squares of the columns that set it apart."""
    precision = design.scale**-2
    squares = np.maximum(design.penalty(weights)[0] * precision, 1e-100)

    def is_lone(Z: Matrix) -> NDArray:
        own = Z**2 * precision
        return (own * (own * (1 / squares))).sum(axis=1) > own.sum(axis=1) / 2

    return design.rows.join(is_lone)
