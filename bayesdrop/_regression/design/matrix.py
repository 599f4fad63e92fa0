"""The design matrix as dropout sees it, and its products.

Z = X − center holds what a mask multiplies. Fitting uses A = [1, X − mean], whose coefficients θ
are the predictor at the mean row, then w; A is never formed, so a sparse Z stays sparse.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._regression.design.columns import Moments, medians, shifted, tamed
from bayesdrop._regression.design.gaps import fill_gaps
from bayesdrop._regression.design.row_blocks import Matrix, Rows, dense, scale_rows, stack


@dataclass(frozen=True)
class Design:
    rows: Rows  # the blocks of Z
    center: NDArray
    mean: NDArray  # of X, with its gaps filled, and its wild values at their medians
    scale: NDArray
    entries: NDArray  # each column's mask entry; those that share one are adjacent
    largest_factor: range = range(0)  # the columns of the factor with the most groups, if any

    @classmethod
    def build(
        cls,
        X: Matrix,
        center: Any = "median",
        entries: Any = None,
        weights: NDArray | None = None,
        rows: Rows | None = None,
        sampled: NDArray | None = None,
    ) -> "Design":
        """From a matrix, dense or canonical CSR, of any real dtype. A gap takes the centre.

        Given `rows`, it is those that make the design, and `X` holds the ones that are `sampled`,
        for the medians and for what counts as a wild value.
        """
        rows, center = rows or Rows.split(X), _check_center(center, X.shape[1], sparse.issparse(X))
        weights = np.ones(rows.count) if weights is None else weights
        entries = np.arange(X.shape[1]) if entries is None else entries
        moments = Moments.of(rows, weights, entries)
        held = weights if sampled is None else weights[sampled]
        median = medians(X, held)
        median = np.where(np.isnan(median), moments.mean, median)
        if tame := tamed(moments, X, median, held):  # One value must not set a column's unit.
            moments = Moments.of(rows.apply(tame), weights, entries)
        if isinstance(center, str) and center == "median":
            center = _commonest_levels(median, moments.mean, entries)
        center = moments.mean if isinstance(center, str) else center
        mean, gaps = moments.mean.copy(), np.flatnonzero(moments.missing)
        share = moments.weight[gaps] / weights.sum()
        mean[gaps] = center[gaps] + share * (mean[gaps] - center[gaps])
        Z = rows.apply(partial(_subtract, center, entries))
        return cls(Z, center, mean, moments.scale(), entries)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.count, len(self.center)

    @property
    def uneliminated(self) -> int:
        """How many columns there are besides the largest factor's."""
        return self.shape[1] - len(self.largest_factor)

    @cached_property
    def shift(self) -> NDArray:
        """The mean row of Z."""
        return self.mean - self.center

    @cached_property
    def shared(self) -> list[slice]:
        """The runs of columns that share a mask entry."""
        return _runs(self.entries)

    def by_entry(self, values: NDArray) -> NDArray:
        """One for each mask entry, from one for each column."""
        return values[np.unique(self.entries, return_index=True)[1]]

    def matrix(self) -> Matrix:
        """Z in one piece."""
        return stack(self.rows.blocks)

    def at(self, X: Rows) -> "Design":
        """The same columns, with new rows."""
        return replace(self, rows=X.apply(partial(_subtract, self.center, self.entries)))

    def with_groups(self, codes: NDArray, weights: NDArray) -> "Design":
        """With an indicator column for each group, dropped to zero."""
        sizes = np.bincount(codes, weights)
        count = len(sizes)
        return Design(
            self.rows.apply(partial(_append_indicators, count), codes),
            np.r_[self.center, np.zeros(count)],
            np.r_[self.mean, sizes / sizes.sum()],
            np.r_[self.scale, np.ones(count)],
            np.r_[self.entries, self.entries[-1] + 1 + np.arange(count)],
            max(self.largest_factor, range(self.shape[1], self.shape[1] + count), key=len),
        )

    def dot(self, theta: NDArray) -> NDArray:
        """A θ, for one θ or one in each column."""
        w = np.ascontiguousarray(theta[1:])
        result = self.rows.join(lambda Z: Z @ w)
        result += theta[0] - self.shift @ w
        return result

    def tdot(self, values: NDArray) -> NDArray:
        """Aᵀ values."""
        total = values.sum(axis=0)
        sums = self.rows.sum(lambda Z, part: Z.T @ part, values)
        return np.concatenate([total[None], sums - np.multiply.outer(self.shift, total)])

    def gram(self, weights: NDArray) -> NDArray:
        """AᵀWA."""
        return self.rows.sum(partial(_block_gram, self.shift), weights)

    def penalty(self, weights: NDArray) -> tuple[NDArray, list[NDArray]]:
        """ZᵀWZ where columns share a mask entry: its diagonal, and a block for each run."""
        runs = self.shared
        parts = list(self.rows.map(partial(_block_penalty, runs), weights))
        diagonal, *blocks = (np.sum(same, axis=0) for same in zip(*parts, strict=True))
        return diagonal, blocks


def _check_center(center: Any, columns: int, is_sparse: bool) -> Any:
    """``"median"``, ``"mean"``, or one number for each column."""
    if center is None:
        return np.zeros(columns)
    if isinstance(center, str) and center in ("median", "mean"):
        if center == "mean" and is_sparse:
            raise ValueError(
                "center='mean' would make a sparse design dense. Use center='median' or None."
            )
        return center
    values = np.asarray(center)
    is_vector = values.dtype.kind in "biuf" and values.shape == (columns,)
    if not (is_vector and np.isfinite(values).all()):
        raise ValueError(
            f"center must be 'median', 'mean', None or {columns} finite numbers, one for each "
            f"feature; got {center!r}."
        )
    return values.astype(float)


def _runs(entries: NDArray) -> list[slice]:
    _, starts, counts = np.unique(entries, return_index=True, return_counts=True)
    several = counts > 1
    return [slice(s, s + c) for s, c in zip(starts[several], counts[several], strict=True)]


def _commonest_levels(median: NDArray, mean: NDArray, entries: NDArray) -> NDArray:
    """No level where several tie, or the fit would depend on the order of their labels."""
    center = median.copy()
    for run in _runs(entries):
        is_commonest = mean[run] >= mean[run].max() - 1e-12
        center[run] = is_commonest & (is_commonest.sum() == 1)
    return center


def _subtract(center: NDArray, entries: NDArray, X: Matrix) -> Matrix:
    return shifted(fill_gaps(X, center, entries), center)


def indicators(count: int, codes: NDArray) -> Matrix:
    """Rows × groups."""
    n = len(codes)
    return sparse.csr_array((np.ones(n), codes, np.arange(n + 1)), shape=(n, count))


def uncentred_gram(Z: Matrix, weights: NDArray) -> Matrix:
    """Of [1, Z], as a sparse matrix."""
    A = sparse.hstack([sparse.csr_array(np.ones((len(weights), 1))), Z], format="csr")
    return A.T @ scale_rows(A, weights)


def _append_indicators(count: int, Z: Matrix, codes: NDArray) -> Matrix:
    return sparse.hstack([sparse.csr_array(Z), indicators(count, codes)], format="csr")


def _block_gram(shift: NDArray, Z: Matrix, weights: NDArray) -> NDArray:
    if not sparse.issparse(Z):
        A = np.hstack([np.ones((len(Z), 1)), Z])
        A[:, 1:] -= shift
        A *= np.sqrt(weights)[:, None]
        return A.T @ A
    gram = uncentred_gram(Z, weights).toarray()
    gram[1:] -= np.outer(shift, gram[0])
    gram[:, 1:] -= np.outer(gram[:, 0], shift)
    return gram


def _block_penalty(runs: list[slice], Z: Matrix, weights: NDArray) -> list[NDArray]:
    levels = (Z[:, run] for run in runs)
    return [weights @ Z**2, *(dense(z.T @ scale_rows(z, weights)) for z in levels)]
