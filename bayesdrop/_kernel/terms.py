"""The dropout terms of an affine predictor, merged so that those of a row are independent."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from bayesdrop._kernel.laws import MASK_LAWS, MaskLaw
from bayesdrop._kernel.numba import Layout

type Matrix = np.ndarray | sparse.csr_array


@dataclass(frozen=True, eq=False)
class Terms:
    """hᵢ = μᵢ + Σⱼ matrix[i, j] · weights[j] · (mⱼ/pⱼ − 1), the mⱼ of one row independent.

    μ is the test-stage predictor. ``weights`` is ``mix @ w``, or the model's own ``w`` when
    `mix` is None. Column j is dropped at ``rates[j]``, and every mask follows `law`.
    """

    matrix: Matrix
    rates: np.ndarray
    mix: sparse.csr_array | None = None
    law: MaskLaw = MASK_LAWS["bernoulli"]

    @classmethod
    def build(cls, Z: Any, rates: Any, entries: np.ndarray | None = None) -> "Terms":
        """The terms Z[i, j] · w[j], where columns with equal `entries` share a mask entry.

        A C-contiguous float64 or canonical CSR `Z` is not copied, unless columns must be merged
        or have rate 0.
        """
        if sparse.issparse(Z):
            Z = sparse.csr_array(Z, dtype=float)
            if not Z.has_canonical_format:
                Z = Z.copy()
                Z.sum_duplicates()
        else:
            Z = np.ascontiguousarray(Z, dtype=float)
        n_columns = Z.shape[1]
        rates = np.broadcast_to(np.asarray(rates, dtype=float), n_columns).copy()
        entries = np.arange(n_columns) if entries is None else np.asarray(entries)
        _, entry_of, sizes = np.unique(entries, return_inverse=True, return_counts=True)
        shared = (sizes[entry_of] > 1) & (rates > 0)
        alone = (sizes[entry_of] == 1) & (rates > 0)
        if alone.all():
            return cls(Z, rates)

        identity = sparse.eye_array(n_columns, format="csr")
        if not shared.any():
            kept = Z[:, alone]
            kept = kept if sparse.issparse(kept) else np.ascontiguousarray(kept)
            return cls(kept, rates[alone], identity[alone])
        merged, mix, source = _merge(sparse.csr_array(Z[:, shared]), entry_of[shared])
        columns = np.r_[np.flatnonzero(alone), np.flatnonzero(shared)[source]]
        return cls(
            sparse.hstack([sparse.csr_array(Z[:, alone]), merged], format="csr"),
            rates[columns],
            sparse.vstack([identity[alone], mix @ identity[shared]], format="csr"),
        )

    @cached_property
    def layout(self) -> Layout:
        """The terms as the compiled kernels read them, which take masks for zeros and ones."""
        if not self.law.two_point:
            raise TypeError(f"The kernels do not take terms with {self.law.name} noise.")
        return Layout.of(self.matrix, self.rates)

    @cached_property
    def odds(self) -> np.ndarray:
        """The variance of each m/p."""
        return self.law.variance(self.rates)

    def weights(self, w: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(w if self.mix is None else self.mix @ w, dtype=float)

    def pull_back(self, d_weights: np.ndarray) -> np.ndarray:
        """A gradient with respect to `weights`, as one with respect to ``w``."""
        return d_weights if self.mix is None else d_weights @ self.mix

    def variance(self, w: np.ndarray) -> np.ndarray:
        """The variance of each row's predictor over the masks.

        If `w` has several columns, the result has all the rows for each of them in turn.
        """
        scaled = self.odds * self.weights(w).T ** 2
        if w.ndim == 1 and isinstance(self.matrix, np.ndarray):
            return np.einsum("ij,ij,j->i", self.matrix, self.matrix, scaled)
        return (scaled @ self._squared().T).ravel()

    def variance_gradient(self, w: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
        """The gradient of ``row_weights @ variance(w)``."""
        if w.ndim == 1 and isinstance(self.matrix, np.ndarray):
            totals = np.einsum("ij,ij,i->j", self.matrix, self.matrix, row_weights)
        else:
            totals = row_weights.reshape(*w.shape[1:], -1) @ self._squared()
        return self.pull_back(2 * self.odds * self.weights(w).T * totals).T

    def _squared(self) -> Matrix:
        """A dense one is not kept, as it would be another copy of X."""
        return self.matrix**2 if isinstance(self.matrix, np.ndarray) else self._sparse_squared

    @cached_property
    def _sparse_squared(self) -> sparse.csr_array:
        Z: sparse.csr_array = self.matrix
        return sparse.csr_array((Z.data**2, Z.indices, Z.indptr), shape=Z.shape)


def _merge(
    Z: sparse.csr_array, entries: np.ndarray
) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
    """Write Z as matrix @ mix, with at most one term per row and mask entry in `matrix`.

    Terms that meet in a row get a column of their own, whose weight is their sum. Also returns,
    for each column of `matrix`, a column of Z with the same mask entry.
    """
    n_rows, n_columns = Z.shape
    cells = Z.tocoo()
    stored = cells.data != 0
    row, column, value = cells.row[stored].astype(np.int64), cells.col[stored], cells.data[stored]
    keys = row * (entries.max() + 1) + entries[column]
    _, first, term, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    is_sum = counts > 1
    n_sums, summed = int(is_sum.sum()), is_sum[term]
    sum_index = np.cumsum(is_sum) - 1
    sums = sparse.csr_array(
        (value[summed], (sum_index[term[summed]], column[summed])), shape=(n_sums, n_columns)
    )
    matrix = sparse.csr_array(
        (
            np.where(is_sum, 1.0, value[first]),
            (row[first], np.where(is_sum, n_columns + sum_index, column[first])),
        ),
        shape=(n_rows, n_columns + n_sums),
    )
    mix = sparse.vstack([sparse.eye_array(n_columns), sums], format="csr")
    return matrix, mix, np.r_[np.arange(n_columns), column[first][is_sum]]
