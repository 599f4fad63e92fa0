"""A user's X, opened: an array, a sparse matrix or any library's data frame."""

from copy import copy
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders.data.containers import as_array, is_categorical
from bayesdrop._numerics.labels import as_pandas
from bayesdrop._regression.design.row_blocks import Matrix


class Table:
    """A numeric `matrix`, or else `columns` of any kind. Nothing is checked but the shape."""

    def __init__(self, X: Any) -> None:
        self.matrix: Matrix = None
        self.columns: list[NDArray] = []
        self.categorical: set[int] = set()  # declared so, even if the levels are numbers
        X = as_pandas(X)
        frame = nw.from_native(X, eager_only=True, allow_series=True, pass_through=True)
        if isinstance(frame, nw.Series):
            frame = frame.to_frame()
        self.named = isinstance(frame, nw.DataFrame)
        if self.named:
            self._open_frame(frame)
        else:
            self._open_array(X if sparse.issparse(X) else as_array(X))

    def _open_frame(self, frame: Any) -> None:
        self.rows, self.names = len(frame), [str(name) for name in frame.columns]
        columns = list(frame.iter_columns())
        self.columns = list(map(as_array, columns))
        self.categorical = {k for k, column in enumerate(columns) if is_categorical(column)}

    def _open_array(self, X: Matrix) -> None:
        if X.ndim == 1:
            X = X.reshape(-1, 1)
        if X.ndim != 2:
            raise ValueError(
                "X must be a data frame, or an array or sparse matrix of rows × features; got "
                f"one with the shape {X.shape}."
            )
        self.rows, self.names = X.shape[0], [f"x{index}" for index in range(X.shape[1])]
        if X.dtype.kind in "biuf":
            self.matrix = canonical_csr(X) if sparse.issparse(X) else X
        elif sparse.issparse(X):
            raise ValueError(f"X must hold real numbers, not {X.dtype}.")
        else:
            self.columns = list(X.T)

    def title(self, index: int) -> str:
        return f"Column {self.names[index] if self.named else index!r} of X"

    def column(self, index: int) -> NDArray:
        if self.matrix is None:
            return self.columns[index]
        values = self.matrix[:, [index]]
        return (values.toarray() if sparse.issparse(values) else values)[:, 0]

    def take(self, rows: NDArray | None) -> "Table":
        """Some rows, by a mask or by position; None takes all."""
        if rows is None:
            return self
        taken = copy(self)
        taken.rows = len(np.arange(self.rows)[rows])
        taken.columns = [column[rows] for column in self.columns]
        taken.matrix = None if self.matrix is None else self.matrix[rows]
        return taken


def canonical_csr(X: Any) -> Matrix:
    """Sorted, with no repeated entries, and without touching `X`."""
    X = sparse.csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X.astype(float, copy=False)
