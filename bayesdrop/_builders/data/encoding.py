"""From arrays, sparse matrices and data frames to a numeric matrix with named columns."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders.data.values import (
    Label,
    as_array,
    as_numbers,
    complete,
    factorise,
    is_numeric,
    match,
    positions,
    refuse_missing,
)
from bayesdrop._regression.rows import Matrix, dense
from bayesdrop.exceptions import _warn

MOST_LEVELS = 2000
_MOST_DENSE_LEVELS = 100  # With more indicator columns than this, the matrix is sparse.
_FEWEST_MEASUREMENTS = 5
_WRITTEN_NUMBER = re.compile(r"\s*[-+−$€£]{0,2}[.,]?\d[\d.,' ]*([eE][-+]?\d+)?\s*[%€]?\s*")


class Table:
    """A user's X, opened: a numeric `matrix`, or else `columns` of any kind."""

    def __init__(self, X: Any) -> None:
        self.matrix: Matrix = None
        self.columns: list[NDArray] = []
        self.categorical: set[int] = set()  # declared so, even if the levels are numbers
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
        for index, column in enumerate(frame.iter_columns()):
            if column.dtype in (nw.Categorical, nw.Enum):
                self.categorical.add(index)
            values = column.to_native() if column.null_count() else column.to_numpy()
            self.columns.append(as_array(values))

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
            self._check_finite()
        elif sparse.issparse(X):
            raise ValueError(f"X must hold real numbers, not {X.dtype}.")
        else:
            self.columns = list(X.T)

    def _check_finite(self) -> None:
        X = self.matrix
        if sparse.issparse(X):
            counts = np.bincount(X.indices[~np.isfinite(X.data)], minlength=1)
        else:
            counts = np.zeros(1, int) if np.isfinite(X).all() else np.sum(~np.isfinite(X), axis=0)
        first = int(np.argmax(counts > 0))
        if counts[first]:
            refuse_missing(self.title(first), counts[first])

    def title(self, index: int) -> str:
        return f"Column {self.names[index] if self.named else index!r} of X"

    def levels(self, index: int) -> list[Label] | None:
        """Of a categorical column; None for a numeric one."""
        column = complete(self.columns[index], self.title(index))
        if index not in self.categorical:
            if is_numeric(column):
                return None
            kind = pd.api.types.infer_dtype(column)
            if kind not in ("string", "bytes") and not kind.startswith("mixed"):
                raise ValueError(
                    f"{self.title(index)} holds {kind} values. Convert it to numbers, such as "
                    "days since a start date, or to text if it is a category."
                )
        return factorise(column, self.title(index))[1]


@dataclass(frozen=True)
class Encoding:
    """The columns that a model was built on, and how each becomes features."""

    columns: list[str]
    levels: dict[str, list[Label]]  # of the categorical columns
    named: bool

    def __post_init__(self) -> None:
        for column, levels in self.levels.items():
            if len(levels) > MOST_LEVELS:
                raise ValueError(
                    f"Column {column!r} of X has {len(levels):,} levels; the limit is "
                    f"{MOST_LEVELS:,}. Drop it if it is an identifier, or pass it as groups. "
                    + _misread(column, levels)
                )
        repeated = [name for name, count in Counter(self.names).items() if count > 1]
        if repeated:
            raise ValueError(f"Two features of X would be named {repeated[0]!r}. Rename a column.")

    @classmethod
    def learn(cls, table: Table) -> "Encoding":
        if not table.rows or not table.names:
            shape = (table.rows, len(table.names))
            raise ValueError(f"X needs at least one row and one column; its shape is {shape}.")
        found = {table.names[index]: table.levels(index) for index in range(len(table.columns))}
        return cls(table.names, {k: v for k, v in found.items() if v is not None}, table.named)

    def warn_of_misread_numbers(self, declared: Collection[str]) -> None:
        """In the columns that are not `declared` categorical."""
        for column, levels in self.levels.items():
            if column not in declared and (message := _misread(column, levels)):
                _warn(message)

    def by_name(self, center: Any) -> Any:
        """A Series that is labelled by the features, in their order."""
        if isinstance(center, pd.Series) and sorted(map(str, center.index)) == sorted(self.names):
            return center.rename(str)[self.names]
        return center

    @property
    def names(self) -> list[str]:
        names = []
        for column in self.columns:
            levels = self.levels.get(column)
            names += [column] if levels is None else [f"{column}[{level}]" for level in levels]
        return names

    @property
    def entries(self) -> NDArray:
        """Each feature's mask entry: the levels of a column are dropped together."""
        widths = [len(self.levels.get(column, [0])) for column in self.columns]
        return np.repeat(np.arange(len(widths)), widths)

    def encode(self, table: Table) -> Matrix:
        order = self._find_columns(table)
        if table.matrix is not None and not self.levels:
            return table.matrix
        columns = table.columns or list(dense(table.matrix).T)
        entries = self.entries
        values = np.ones((table.rows, len(order)), order="F")
        codes = {}
        for place, (name, index) in enumerate(zip(self.columns, order, strict=True)):
            title = table.title(index)
            column = complete(columns[index], title)
            if name in self.levels:
                codes[place] = _codes(column, self.levels[name], title)
            else:
                values[:, place] = as_numbers(column, title)
        if not codes:
            return values
        indices = np.tile(np.searchsorted(entries, np.arange(len(order))), (table.rows, 1))
        indices[:, list(codes)] += np.column_stack(list(codes.values()))
        starts = np.arange(table.rows + 1) * len(order)
        X = sparse.csr_array((values.ravel(), indices.ravel(), starts), (table.rows, len(entries)))
        few = sum(map(len, self.levels.values())) <= _MOST_DENSE_LEVELS
        return X.toarray() if few else canonical_csr(X)

    def _find_columns(self, table: Table) -> list[int]:
        """By name if both sides have names, and otherwise by position."""
        if self.named and table.named:
            places = positions(self.columns, table.names)
            if missing := [name for name, i in zip(self.columns, places, strict=True) if i < 0]:
                raise ValueError(f"X lacks columns that the model was built on: {missing[:10]}.")
            return list(places)
        if len(table.names) != len(self.columns):
            raise ValueError(
                f"X has {len(table.names)} columns, but the model was built on "
                f"{len(self.columns)}. A single row needs the shape (1, {len(self.columns)})."
            )
        return list(range(len(self.columns)))


def canonical_csr(X: Any) -> Matrix:
    """Sorted, with no repeated entries, and without touching `X`."""
    X = sparse.csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X.astype(float, copy=False)


def _misread(column: str, levels: list[Label]) -> str:
    """What to say of text that is mostly numbers. Digits alone are codes, such as postcodes."""
    text = [level for level in levels if isinstance(level, str)]
    others = [level for level in text if not _WRITTEN_NUMBER.fullmatch(level)]
    numbers = len(text) - len(others)
    if numbers < max(_FEWEST_MEASUREMENTS, 4 * len(others)) or all(map(str.isdigit, text)):
        return ""
    unread = others or [level for level in text if pd.isna(pd.to_numeric(level, errors="coerce"))]
    cause = f"{unread[0]!r} is not a number" if unread else f"holds them as text, like {text[0]!r}"
    return (
        f"Column {column!r} of X looks like measurements, but {cause}, so each of its {len(text)} "
        "values is a category. Convert it to numbers (see na_values= and decimal= of "
        "pandas.read_csv), or to a categorical dtype if categories are meant."
    )


def _codes(column: NDArray, levels: list[Label], title: str) -> NDArray:
    codes, found, places = match(column, levels, title)
    if unseen := [level for level, place in zip(found, places, strict=True) if place < 0]:
        raise ValueError(
            f"{title} has levels that the model was not built on: {unseen[:10]}. Recode them "
            f"to one of its levels, such as {levels[:5]}, or drop those rows."
        )
    return places[codes]
