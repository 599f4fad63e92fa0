"""Where each column of a design sits and how widely it ranges."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._numerics.rounding import is_constant
from bayesdrop._regression.design.gaps import find_gaps, replace_nan
from bayesdrop._regression.design.row_blocks import Matrix, Rows, dense

_COLUMNS_AT_ONCE = 16
_CONSTANT_UNIT = 1e-4  # of its size, or a huge constant would cancel the intercept's digits
_WILD = 30.0  # In a normal column that is 16 sds.
_ROUNDING = 1e-12
LARGEST_VALUE = 1e140  # Sums of squares, and their reciprocals, must fit a float64.


@dataclass(frozen=True)
class Moments:
    """Weighted summaries of every column's observed values, which add across blocks of rows."""

    weight: NDArray
    missing: NDArray  # the weight of the gaps
    mean: NDArray
    squares: NDArray  # about the mean
    low: NDArray
    high: NDArray
    at_low: NDArray  # the weight of the rows that hold the lowest value
    at_high: NDArray

    @classmethod
    def of(cls, rows: Rows, weights: NDArray, entries: NDArray) -> "Moments":
        with np.errstate(over="ignore", invalid="ignore"):  # Callers check the scale.
            return reduce(cls._merge, rows.map(partial(_block_moments, entries), weights))

    def _merge(self, other: "Moments") -> "Moments":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        share = other.weight / np.where(weight > 0, weight, 1.0)
        return Moments(
            weight,
            self.missing + other.missing,
            self.mean + gap * share,
            self.squares + other.squares + gap * share * gap * self.weight,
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
        weight = np.where(self.weight > 0, self.weight, 1.0)
        tied = np.maximum(self.at_low, self.at_high) / weight
        low, high = (np.where(self.weight > 0, end, 0.0) for end in (self.low, self.high))
        varies = ~is_constant(low, high) & (tied < 1)
        share = np.where(varies, (1 - tied) * np.maximum(tied, 1 - tied), 1.0)
        constant = np.maximum(_CONSTANT_UNIT * np.abs(self.mean), 1.0)
        return np.where(varies, np.sqrt(self.squares / weight / share), constant)


def tamed(moments: Moments, X: Matrix, median: NDArray, weights: NDArray) -> Any:
    """A function that puts a block's wild values at their medians; None if `X` has none.

    A wild value dwarfs the geometric mean of its column's deviations, which it barely moves, and
    is one row in twenty or fewer. Rows at the median count for neither side, so that a rare count
    is not wild.
    """

    def beyond(least: NDArray, block: Matrix, counts: NDArray) -> NDArray:
        sizes = abs(shifted(block, median))
        logs = _by_cell(sizes, lambda size, at: np.log(np.where(size > least[at], size, 1.0)))
        return np.array(
            [counts @ _by_cell(sizes, lambda size, at: size > least[at]), counts @ logs]
        )

    rows, counts = Rows.split(X), np.maximum(weights, 1.0)
    differing, logs = rows.sum(partial(beyond, _ROUNDING * np.abs(median)), counts)
    bound = _WILD * np.exp(logs / np.maximum(differing, 1.0))
    reach = np.maximum(moments.high - median, median - moments.low)
    is_wild = (bound < reach) & (reach < LARGEST_VALUE)  # Callers refuse larger ones.
    if is_wild.any():
        is_wild &= differing >= 20 * rows.sum(partial(beyond, bound), counts)[0] - 10
    return partial(_tame, median, np.where(is_wild, bound, np.inf)) if is_wild.any() else None


def shifted(X: Matrix, center: NDArray) -> Matrix:
    """X − center, in float64."""
    if not sparse.issparse(X):
        return np.subtract(X, center, dtype=float, order="C")
    if not center.any():
        return X.astype(float)
    ones = sparse.csr_array(np.ones((X.shape[0], 1)))
    return (X - sparse.kron(ones, sparse.csr_array(center[None]), format="csr")).tocsr()


def _tame(median: NDArray, bound: NDArray, X: Matrix) -> Matrix:
    median = np.where(bound < np.inf, median, 0.0)
    deviations = _by_cell(shifted(X, median), lambda x, at: np.where(abs(x) > bound[at], 0.0, x))
    return shifted(deviations, -median)


def _by_cell(X: Matrix, function: Callable[[NDArray, Any], NDArray]) -> Matrix:
    """``function(values, their columns)``, which must leave 0 as it is."""
    if not sparse.issparse(X):
        return function(X, slice(None))
    return sparse.csr_array((function(X.data, X.indices), X.indices, X.indptr), X.shape)


@np.errstate(over="ignore", invalid="ignore")  # The caller's setting does not reach Dask's workers.
def _block_moments(entries: NDArray, X: Matrix, weights: NDArray) -> Moments:
    X, (n, d) = X.astype(float, copy=False), X.shape
    missing, observed, lows, highs = np.zeros(d), np.full(d, n), X, X
    if (gaps := find_gaps(X, entries)) is not None:
        missing, observed = (weights @ gaps)[entries], n - gaps.sum(axis=0)[entries]
        lows, highs = replace_nan(X, np.inf), replace_nan(X, -np.inf)
    weight = np.where(observed > 0, weights.sum() - missing, 0.0)
    low, high = dense(lows.min(axis=0)), dense(highs.max(axis=0))
    total = weights @ (X if gaps is None else replace_nan(X, 0.0))
    # The clip keeps a constant column exact.
    mean = np.where(weight > 0, np.clip(total / weight, low, high), 0.0)
    if not sparse.issparse(X):
        if gaps is not None:
            X = np.where(gaps.astype(bool).toarray()[:, entries], np.nan, X)
        deviations = X - mean if gaps is None else replace_nan(X - mean, 0.0)
        squares = weights @ np.square(deviations, out=deviations)
        at_low, at_high = weights @ (low == X), weights @ (high == X)
        return Moments(weight, missing, mean, squares, low, high, at_low, at_high)

    stored = slice(None) if gaps is None else ~np.isnan(X.data)
    data, columns = X.data[stored], X.indices[stored]
    stored_weights = np.repeat(weights, np.diff(X.indptr))[stored]

    def by_column(values: NDArray | float) -> NDArray:
        return np.bincount(columns, stored_weights * values, d)

    full = np.bincount(columns, minlength=d) == observed
    zeros = np.where(full, 0.0, np.maximum(weight - by_column(1.0), 0.0))
    squares = by_column((data - mean[columns]) ** 2) + zeros * mean**2
    at_low, at_high = (by_column(data == v[columns]) + zeros * (v == 0) for v in (low, high))
    return Moments(weight, missing, mean, squares, low, high, at_low, at_high)


def medians(X: Matrix, weights: NDArray) -> NDArray:
    """Of each column's observed values, or NaN. A row of weight k counts as k rows."""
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
    if not n:
        return np.full(len(values), np.nan)
    if np.isnan(values).any():
        pairs = zip(values, ~np.isnan(values), strict=True)
        return np.concatenate([_row_medians(v[None, held], weights[held]) for v, held in pairs])
    if np.ptp(weights) > 0:
        lower, negated_upper = (
            np.quantile(v, 0.5, axis=1, weights=weights, method="inverted_cdf")
            for v in (values, -values)
        )
        return (lower - negated_upper) / 2
    values.partition(n // 2, axis=1)  # np.median asks for two ranks, which is not vectorised.
    upper = values[:, n // 2]
    return upper if n % 2 else (values[:, : n // 2].max(axis=1) + upper) / 2
