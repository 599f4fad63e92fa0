"""Calling the kernel from Python."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bayesdrop._kernel.numba.curves import form_of

# Rows are reordered within windows of this size, so any whole number of windows is a valid range.
_WINDOW = 256
# Terms in one call. Python sees Ctrl-C between calls.
_CHUNK_TERMS = 2**20


class Layout(NamedTuple):
    """A matrix of terms as the kernel reads it."""

    values: np.ndarray  # float64, row after row
    columns: np.ndarray  # int32, one per value; empty for a dense matrix
    starts: np.ndarray  # int64, where each row begins, then the end
    order: np.ndarray  # int64, rows of like length side by side, so that lanes finish together
    rates: np.ndarray  # float64, one per column
    series_rate: np.ndarray  # 0-d: the commonest rate, whose small terms are summed as a series

    @classmethod
    def of(cls, matrix: Any, rates: np.ndarray) -> "Layout":
        n_rows, n_columns = matrix.shape
        rows = np.arange(n_rows, dtype=np.int64)
        if sparse.issparse(matrix):
            values, starts = matrix.data, matrix.indptr.astype(np.int64)
            columns = np.ascontiguousarray(matrix.indices, dtype=np.int32)
            order = np.lexsort((np.diff(starts), rows // _WINDOW)).astype(np.int64)
            use = np.bincount(columns, minlength=n_columns)
        else:
            values, columns, order, use = matrix.ravel(), np.empty(0, np.int32), rows, None
            starts = np.arange(n_rows + 1, dtype=np.int64) * n_columns
        distinct, which = np.unique(rates, return_inverse=True)
        commonest = distinct[np.bincount(which, use).argmax()] if n_columns else 0.5
        return cls(_floats(values), columns, starts, order, _floats(rates), np.asarray(commonest))

    @classmethod
    def empty(cls, n_rows: int) -> "Layout":
        return cls.of(np.empty((n_rows, 0)), np.empty(0))


class Means(NamedTuple):
    """Each row's mean and its derivatives, then the gradient of their weighted sum."""

    value: np.ndarray
    d_mu: np.ndarray
    d_variance: np.ndarray
    d_w: np.ndarray  # zero without row weights
    capped: int  # how many rows were past the cost cap


def evaluate(
    curve: str,
    layout: Layout,
    mu: np.ndarray,
    variance: Any,
    w: np.ndarray,
    row_weights: Any = None,
    sizes: Any = 1.0,
) -> Means:
    """Run the kernel. Without `row_weights` it skips the gradient in `w`, and is faster.

    `sizes` are the coefficients by which the results will be multiplied. "softplus_gap" works to
    as many more digits as they need.
    """
    # Imported here because numba is slow to load, and the normal family never needs it.
    from bayesdrop._kernel.numba.sweep import compiled

    n_rows, differentiate = len(layout.order), row_weights is not None
    if len(w) != len(layout.rates):
        raise ValueError(f"Terms of {len(layout.rates)} columns were given {len(w)} weights.")
    # Finding an array's address takes as long as the kernel does on a few rows, so these share one.
    by_row = np.empty((7, n_rows))
    by_row[0], by_row[1], by_row[2] = mu, variance, sizes
    by_row[3] = row_weights if differentiate else 0.0
    by_column = np.zeros((2, len(w)))
    by_column[0] = w
    rows, columns = _addresses(by_row), _addresses(by_column)
    arguments = (
        len(w),
        differentiate,
        float(layout.series_rate),
        *[array.ctypes.data for array in layout[:5]],
        *rows[:2],
        columns[0],
        *rows[2:],
        columns[1],
    )

    # Each call also walks over the columns, so it should hold many more terms than that.
    chunk_terms = max(_CHUNK_TERMS, 16 * len(w))
    step = _WINDOW * max(1, chunk_terms * n_rows // (_WINDOW * max(1, len(layout.values))))
    sweep = compiled(curve, form_of(len(layout.values), len(layout.columns))).ctypes
    capped = sum(
        sweep(first, min(first + step, n_rows), *arguments) for first in range(0, n_rows, step)
    )
    return Means(by_row[4], by_row[5], by_row[6], by_column[1], capped)


def _addresses(matrix: np.ndarray) -> list[int]:
    """Of each of its rows."""
    first, size = matrix.ctypes.data, matrix.shape[1] * matrix.itemsize
    return [first + k * size for k in range(len(matrix))]


def _floats(values: Any) -> np.ndarray:
    return np.ascontiguousarray(values, dtype=np.float64)
