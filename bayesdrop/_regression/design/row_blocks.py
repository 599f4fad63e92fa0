"""A tall matrix held as blocks of rows, so that no pass needs a second copy of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Matrix = Any  # A two-dimensional ndarray or a CSR array.

LARGEST_FACTOR = 4000  # The side of the largest dense matrix that is factorised.
_BLOCK_VALUES = 2**19
_FEWEST_BLOCK_ROWS = 256  # Where each block may return a d × d matrix.
_WIDE_BLOCK_ROWS = 64  # Where each still returns, or walks over, vectors of d values.


class Rows:
    """Blocks of consecutive rows, in this process.

    Each method calls ``function(block, *slices)``, where the slices are the block's share of
    `row_arrays`, which have one entry per row or are None.
    """

    in_memory = True

    def __init__(self, blocks: Sequence[Any], sizes: Sequence[int]) -> None:
        self.blocks = list(blocks)
        self.sizes = list(sizes)
        self.count = int(sum(sizes))

    @classmethod
    def split(cls, X: Matrix) -> "Rows":
        n, d = X.shape
        if sparse.issparse(X):
            # Each block returns a vector of d sums, which must stay cheap beside its own work.
            step = int(n * max(_BLOCK_VALUES, 20 * d) / max(X.nnz, 1))
        else:
            step = _BLOCK_VALUES // max(d, 1)
        # Whole tiles of the kernel, and an eighth of X at most, since a pass may copy its block.
        wide = min(_WIDE_BLOCK_ROWS, 8 * max(1, n // 64))
        step = max(step, _FEWEST_BLOCK_ROWS if d < LARGEST_FACTOR else wide)
        blocks = [X] if step >= n else [X[start : start + step] for start in range(0, n, step)]
        return cls(blocks, [block.shape[0] for block in blocks])

    def apply(self, function: Callable[..., Any], *row_arrays: Any) -> "Rows":
        """New blocks, one from each of these."""
        return type(self)(list(self._calls(function, row_arrays)), self.sizes)

    def map(self, function: Callable[..., Any], *row_arrays: Any) -> Iterable[Any]:
        return self._calls(function, row_arrays)

    def sum(self, function: Callable[..., Any], *row_arrays: Any) -> Any:
        return reduce(lambda a, b: a + b, self.map(function, *row_arrays))

    def join(self, function: Callable[..., Any], *row_arrays: Any) -> NDArray:
        return np.concatenate(list(self.map(function, *row_arrays)))

    def _calls(self, function: Callable[..., Any], row_arrays: Sequence[Any]) -> Iterator[Any]:
        for block, (start, stop) in zip(
            self.blocks, pairwise(np.cumsum([0, *self.sizes])), strict=True
        ):
            yield function(block, *(a if a is None else a[start:stop] for a in row_arrays))


def stack(blocks: Sequence[Matrix]) -> Matrix:
    if len(blocks) == 1:
        return blocks[0]
    return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)


def dense(matrix: Matrix) -> NDArray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def scale_rows(matrix: Matrix, factors: NDArray) -> Matrix:
    if not sparse.issparse(matrix):
        return matrix * factors[:, None]
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)
