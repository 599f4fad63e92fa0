"""Missing values in a matrix, and filling them with the columns' centres.

A gap is a NaN. Columns that share a mask entry are missing together: the first holds the NaN and
the others hold 0, so that a categorical with many levels stays sparse.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._regression.design.row_blocks import Matrix, Rows


def find_gaps(X: Matrix, entries: NDArray) -> Matrix | None:
    """A sparse matrix of rows × mask entries with a 1 for each gap; None if there is no gap."""
    is_gap = np.isnan(X.data if sparse.issparse(X) else X)
    if not is_gap.any():
        return None
    if sparse.issparse(X):
        rows = np.searchsorted(X.indptr, np.flatnonzero(is_gap), side="right") - 1
        columns = X.indices[is_gap]
    else:
        rows, columns = np.nonzero(is_gap)
    shape = (X.shape[0], entries[-1] + 1)
    return sparse.csr_array((np.ones(len(rows)), (rows, entries[columns])), shape)


def all_gaps(X: Rows, entries: NDArray) -> Matrix:
    """As `find_gaps`, for every block, and never None."""
    found = zip(X.map(partial(find_gaps, entries=entries)), X.sizes, strict=True)
    parts = [sparse.csr_array((n, entries[-1] + 1)) if gaps is None else gaps for gaps, n in found]
    return sparse.vstack(parts, format="csr")


def replace_nan(X: Matrix, value: float) -> Matrix:
    if not sparse.issparse(X):
        return np.where(np.isnan(X), value, X)
    return sparse.csr_array((replace_nan(X.data, value), X.indices, X.indptr), X.shape)


def fill_gaps(X: Matrix, center: NDArray, entries: NDArray) -> Matrix:
    if (gaps := find_gaps(X, entries)) is None:
        return X
    used = np.flatnonzero(center)
    centres = sparse.csr_array((center[used], (entries[used], used)), (gaps.shape[1], len(center)))
    filling = gaps @ centres
    return replace_nan(X, 0.0) + (filling.sorted_indices() if sparse.issparse(X) else filling)
