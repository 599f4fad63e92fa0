"""The Gram matrix of [1, Z], split so that the effects of one factor can be eliminated.

A row lies in one group of a factor, so the factor's own block of the matrix is diagonal.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._regression.design.matrix import Design, uncentred_gram
from bayesdrop._regression.design.row_blocks import Matrix, scale_rows

_MOST_PAIRS = 10_000_000


class Parts:
    """[[inner, crossᵀ], [cross, diag(sizes)]], for the places `rest` and then `own` of θ."""

    def __init__(self, design: Design, weights: NDArray) -> None:
        gram = sparse.csr_array(design.rows.sum(uncentred_gram, weights))
        self.own = slice(design.largest_factor.start + 1, design.largest_factor.stop + 1)
        self.rest = np.delete(np.arange(gram.shape[0]), self.own)
        self.inner = gram[self.rest][:, self.rest].toarray()
        self.cross = gram[self.own][:, self.rest].sorted_indices()
        self.crossed = self.cross.T
        self.sizes = gram.diagonal()[self.own]

    def complement(self, diagonal: NDArray) -> NDArray:
        """inner − crossᵀ diag(`diagonal`)⁻¹ cross. Only its lower triangle is sure to be right."""
        if self._pairs is None:
            result = (self.crossed @ scale_rows(self.cross, -1 / diagonal)).toarray(order="C")
        else:
            result = (self._pairs @ (-1 / diagonal)).reshape(self.inner.shape)
        result += self.inner
        return result

    @cached_property
    def _pairs(self) -> Matrix:
        """Each row of `cross` times itself, as a column: several times faster than the product."""
        cross, side = self.cross, len(self.inner)
        lengths = np.diff(cross.indptr).astype(np.int64)
        starts = np.cumulative_sum(lengths * (lengths + 1) // 2, include_initial=True)
        if starts[-1] > _MOST_PAIRS:
            return None
        entries = np.arange(cross.nnz)
        later = np.repeat(cross.indptr[1:], lengths) - entries
        first = np.repeat(entries, later)
        second = np.arange(starts[-1]) - np.repeat(np.cumsum(later) - later - entries, later)
        places = cross.indices[second] * side + cross.indices[first]
        products = cross.data[first] * cross.data[second]
        indices = places.astype(np.int32), starts.astype(np.int32)
        return sparse.csc_array((products, *indices), shape=(side**2, len(lengths)))
