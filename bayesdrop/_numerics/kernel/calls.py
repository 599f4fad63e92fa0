"""Calling the kernel from Python."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

CURVES = {"softplus": 0, "exp": 1}

# Rows are reordered within windows of this size, so any whole number of windows is a valid range.
_WINDOW = 256
# Terms per call: their partials stay in cache, and Python sees Ctrl-C between calls.
_CHUNK_TERMS = 2**17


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


class Means(NamedTuple):
    """Each row's mean and its derivatives. `capped` counts the rows past the cost cap."""

    value: np.ndarray
    d_mu: np.ndarray
    d_variance: np.ndarray
    capped: int


def run(
    curve: str, layout: Layout, mu: np.ndarray, variance: np.ndarray, w: np.ndarray
) -> tuple[Means, np.ndarray]:
    """The means, and ∂meanᵢ/∂wⱼ for every stored term, laid out like ``layout.values``."""
    out, partials = np.empty((3, len(mu))), np.empty(len(layout.values))
    inputs = [_floats(a) for a in (mu, variance, w)]
    capped = _call(curve, layout, 0, len(mu), inputs, out, partials)
    return Means(out[0], out[1], out[2], capped), partials


def evaluate(
    curve: str, layout: Layout, mu: np.ndarray, variance: Any, w: np.ndarray, row_weights: Any
) -> tuple[Means, np.ndarray]:
    """The means, and the gradient in `w` of their weighted sum, in bounded memory."""
    n_rows, starts = len(layout.order), layout.starts
    inputs = [_floats(np.broadcast_to(a, n_rows)) for a in (mu, variance)] + [_floats(w)]
    row_weights = _floats(np.broadcast_to(row_weights, n_rows))
    out, gradient, capped = np.empty((3, n_rows)), np.zeros(len(w)), 0
    # Each sparse chunk adds up a whole gradient, so it should hold more terms than that has.
    chunk_terms = max(_CHUNK_TERMS, 4 * len(w))
    step = _WINDOW * max(1, chunk_terms * n_rows // (_WINDOW * max(1, int(starts[-1]))))
    for first in range(0, n_rows, step):
        last = min(first + step, n_rows)
        partials = np.empty(starts[last] - starts[first])
        capped += _call(curve, layout, first, last, inputs, out, partials)
        shape = (last - first, len(w))
        if len(layout.columns):
            pattern = layout.columns[starts[first] : starts[last]]
            offsets = (starts[first : last + 1] - starts[first]).astype(np.int32)
            gradient += row_weights[first:last] @ sparse.csr_array(
                (partials, pattern, offsets), shape=shape
            )
        elif partials.size:
            gradient += row_weights[first:last] @ partials.reshape(shape)
    return Means(out[0], out[1], out[2], capped), gradient


def _floats(values: Any) -> np.ndarray:
    return np.ascontiguousarray(values, dtype=np.float64)


def _call(
    curve: str,
    layout: Layout,
    first: int,
    last: int,
    inputs: list[np.ndarray],
    out: np.ndarray,
    partials: np.ndarray,
) -> int:
    # Imported here because numba is slow to load, and the normal family never needs it.
    from bayesdrop._numerics.kernel.sweep import compiled

    mu, variance, w = inputs
    if not (len(mu) == len(variance) == len(layout.order) and len(w) == len(layout.rates)):
        raise ValueError("The predictor or the weights do not have the shape of the terms.")
    arrays = (*layout[:5], mu, variance, w, *out, partials)
    dense, rate = len(layout.columns) == 0, float(layout.series_rate)
    return compiled().ctypes(
        CURVES[curve], first, last, dense, rate, *(a.ctypes.data for a in arrays)
    )
