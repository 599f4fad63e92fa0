"""Where each column of a design sits and how widely it ranges."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._numerics.rounding import is_constant
from bayesdrop._regression.rows import Matrix, Rows, dense

_COLUMNS_AT_ONCE = 16
_CONSTANT_UNIT = 1e-4  # of its size, or a huge constant would cancel the intercept's digits
_DWARFED, _DWARFED_IF_RARE = 6, 30  # A few dozen counts vary more by chance.
_RARE = 100


@dataclass(frozen=True)
class Moments:
    """Weighted summaries of every column, which add across blocks of rows."""

    weight: float
    mean: NDArray
    squares: NDArray  # about the mean
    low: NDArray
    high: NDArray
    at_low: NDArray  # the weight of the rows that hold the lowest value
    at_high: NDArray

    @classmethod
    def of(cls, rows: Rows, weights: NDArray) -> "Moments":
        with np.errstate(over="ignore", invalid="ignore"):  # Callers check the scale.
            return reduce(cls._merge, rows.map(_block_moments, weights))

    def _merge(self, other: "Moments") -> "Moments":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(
            weight,
            self.mean + gap * (other.weight / weight),
            self.squares + other.squares + gap**2 * (self.weight * other.weight / weight),
            low,
            high,
            self.at_low * (self.low == low) + other.at_low * (other.low == low),
            self.at_high * (self.high == high) + other.at_high * (other.high == high),
        )

    def scale(self) -> NDArray:
        """A unit for each column that follows any rescaling and ignores any shift.

        It is the sd of a continuous column, 1 for a 0/1 column, and about the size of a
        non-zero value for sparse counts, whose sd would mostly measure how rare they are.
        """
        tied = np.maximum(self.at_low, self.at_high) / self.weight
        varies = ~is_constant(self.low, self.high) & (tied < 1)
        share = np.where(varies, (1 - tied) * np.maximum(tied, 1 - tied), 1.0)
        constant = np.maximum(_CONSTANT_UNIT * np.abs(self.mean), 1.0)
        return np.where(varies, np.sqrt(self.squares / self.weight / share), constant)


def dwarfed(X: Matrix, scale: NDArray) -> NDArray:
    """Whether each column's scale comes from one row in twenty or fewer, and dwarfs the rest.

    Rows at the median count for neither side, so a rare indicator is not dwarfed.
    """
    X = X if X.shape[0] % 2 else X[1:]  # so that the median is one of the values
    n, d = X.shape
    median = medians(X, np.ones(n))
    if sparse.issparse(X):
        zeros = n - np.bincount(X.indices, minlength=d)
        values, columns = np.r_[X.data, np.zeros(d)], np.r_[X.indices, np.arange(d)]
        counts = np.r_[np.ones(X.nnz), zeros]
    else:
        values, columns, counts = X.ravel(), np.tile(np.arange(d), n), 1
    middle = median[columns]
    gaps = np.abs(values - middle)
    rare = np.bincount(columns, counts * (gaps > 0), d) < _RARE
    is_far = gaps > (scale / np.where(rare, _DWARFED_IF_RARE, _DWARFED))[columns]
    is_near = ~is_far & (gaps > 0)
    is_near[is_near] = ~is_constant(*np.sort([values[is_near], middle[is_near]], axis=0))
    near, far = (np.bincount(columns, counts * rows, d) for rows in (is_near, is_far))
    return near >= 9 + 19 * np.maximum(far - 1, 0)


def _block_moments(X: Matrix, weights: NDArray) -> Moments:
    X = X.astype(float, copy=False)
    weight = float(weights.sum())
    low, high = dense(X.min(axis=0)), dense(X.max(axis=0))
    mean = np.clip(weights @ X / weight, low, high)  # The clip keeps a constant column exact.
    if not sparse.issparse(X):
        deviations = X - mean
        squares = weights @ np.square(deviations, out=deviations)
        return Moments(
            weight, mean, squares, low, high, weights @ (low == X), weights @ (high == X)
        )

    stored_weights = np.repeat(weights, np.diff(X.indptr))

    def by_column(values: NDArray | float) -> NDArray:
        return np.bincount(X.indices, stored_weights * values, X.shape[1])

    full = np.bincount(X.indices, minlength=X.shape[1]) == X.shape[0]
    zeros = np.where(full, 0.0, np.maximum(weight - by_column(1.0), 0.0))
    squares = by_column((X.data - mean[X.indices]) ** 2) + zeros * mean**2
    at_low, at_high = (by_column(X.data == v[X.indices]) + zeros * (v == 0) for v in (low, high))
    return Moments(weight, mean, squares, low, high, at_low, at_high)


def medians(X: Matrix, weights: NDArray) -> NDArray:
    """Each column's median, with a row of weight k counting as k rows."""
    columns = np.arange(X.shape[1])
    if sparse.issparse(X):
        stored = np.bincount(X.indices, np.repeat(weights, np.diff(X.indptr)), X.shape[1])
        columns = columns[stored >= 0.499 * weights.sum()]
        result, X = np.zeros(X.shape[1]), X[:, columns].tocsc()
    else:
        result = np.empty(X.shape[1])
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        some = slice(start, start + _COLUMNS_AT_ONCE)
        # Gathering first and transposing after is several times kinder to the cache.
        values = np.array(np.array(dense(X[:, some]), dtype=float).T, order="C")
        result[columns[some]] = _row_medians(values, weights)
    return result


def _row_medians(values: NDArray, weights: NDArray) -> NDArray:
    n = values.shape[1]
    if np.ptp(weights) > 0:
        lower, negated_upper = (
            np.quantile(v, 0.5, axis=1, weights=weights, method="inverted_cdf")
            for v in (values, -values)
        )
        return (lower - negated_upper) / 2
    values.partition(n // 2, axis=1)  # np.median asks for two ranks, which is not vectorised.
    upper = values[:, n // 2]
    return upper if n % 2 else (values[:, : n // 2].max(axis=1) + upper) / 2
