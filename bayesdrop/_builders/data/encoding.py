"""From a table to a numeric matrix with named columns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders.data.table import Table, canonical_csr
from bayesdrop._builders.data.values import Label, factorise, is_missing, positions
from bayesdrop._numerics.labels import as_pandas, order_of
from bayesdrop._regression.design.row_blocks import Matrix

_MOST_DENSE_LEVELS = 100  # With more indicator columns than this, the matrix is sparse.


@dataclass(frozen=True)
class Encoding:
    """The columns that a model was built on, and how each becomes features."""

    columns: list[str]
    levels: dict[str, list[Label]]  # of the categorical columns
    named: bool
    missing: str = "raise"
    empty: list[str] = field(default_factory=list)  # Training held no value, so none is ever read.

    def __post_init__(self) -> None:
        repeated = [name for name, count in Counter(self.names).items() if count > 1]
        if repeated:
            raise ValueError(f"Two features of X would be named {repeated[0]!r}. Rename a column.")

    def by_name(self, center: Any) -> Any:
        """In the features' order, if it has labels. Those of unnamed columns say nothing."""
        center = as_pandas(pd.Series(center) if isinstance(center, Mapping) else center)
        if not isinstance(center, pd.Series):
            return center
        labels = center.index.map(str)
        if not self.named and sorted(labels) != sorted(self.names):
            return center
        labels = labels if set(self.names) <= set(labels) else center.index
        cure = "Label it as the model labels its features, or pass an array."
        places = order_of(self.names, labels, "center lacks the features", cure)
        return center if places is None else center.iloc[places]

    @cached_property
    def names(self) -> list[str]:
        names = []
        for column in self.columns:
            levels = self.levels.get(column)
            names += [column] if levels is None else [f"{column}[{level}]" for level in levels]
        return names

    @cached_property
    def entries(self) -> NDArray:
        """Each feature's mask entry: the levels of a column are dropped together."""
        widths = [len(self.levels.get(column, [0])) for column in self.columns]
        return np.repeat(np.arange(len(widths)), widths)

    def features_of(self, columns: Any, argument: str) -> tuple[int, ...]:
        """The places of the features of `columns`: one or several, by name or by position."""
        several = np.iterable(columns) and not isinstance(columns, str)
        given = [] if columns is None else list(columns) if several else [columns]
        known = {name: place for place, name in enumerate(self.columns)}
        chosen = [self._place(column, known, argument) for column in given]
        return tuple(np.flatnonzero(np.isin(self.entries, chosen)).tolist())

    def _place(self, column: Any, known: dict[str, int], argument: str) -> int:
        if isinstance(column, str) and column in known:
            return known[column]
        if isinstance(column, Integral) and not isinstance(column, bool):
            place, count = int(column), len(known)
            if known.get(str(place), place) != place:
                raise ValueError(
                    f"{argument} holds {place}, which could be a position or the name of another "
                    f"column. Give names as text, as in {str(place)!r}."
                )
            if -count <= place < count:
                return place % count
        raise ValueError(
            f"{argument} holds {column!r}, which is no column of X. Give positions from 0 to "
            f"{len(known) - 1}, or names such as {self.columns[:10]}. The name of a categorical "
            "column covers all its levels."
        )

    def encode(self, table: Table) -> Matrix:
        """Of a table that has been surveyed. A gap is NaN, in the first feature of its column."""
        order = self.find_columns(table)
        if table.matrix is not None and not self.levels:
            is_in_order = np.array_equal(order, np.arange(len(table.names)))
            return self._blanked(table.matrix if is_in_order else table.matrix[:, order])
        entries, empty = self.entries, set(self.empty)
        values = np.full((table.rows, len(order)), np.nan, order="F")
        codes = {}
        for place, (name, index) in enumerate(zip(self.columns, order, strict=True)):
            column = table.column(index)
            if known := self.levels.get(name):
                found = factorise(column, table.title(index), known)[0]
                held = (found >= 0) & (found < len(known))
                values[held, place], codes[place] = 1.0, found * held
            elif name not in empty and (held := ~is_missing(column)).any():
                rows = slice(None) if held.all() else held
                values[rows, place] = column[rows]
        if not codes:
            return values
        indices = np.tile(np.searchsorted(entries, np.arange(len(order))), (table.rows, 1))
        indices[:, list(codes)] += np.column_stack(list(codes.values()))
        starts = np.arange(table.rows + 1) * len(order)
        X = sparse.csr_array((values.ravel(), indices.ravel(), starts), (table.rows, len(entries)))
        few = sum(map(len, self.levels.values())) <= _MOST_DENSE_LEVELS
        return X.toarray() if few else canonical_csr(X)

    def _blanked(self, X: Matrix) -> Matrix:
        if self.empty:
            blanks = np.where(np.isin(self.columns, self.empty), np.nan, 0.0)
            if not sparse.issparse(X):
                return X + blanks
            X = X + sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(blanks[None])
        return canonical_csr(X) if sparse.issparse(X) else X

    def find_columns(self, table: Table) -> NDArray:
        """By name, with −1 for one that is absent; by position if one side's names say nothing."""
        if (self.named and table.named) or sorted(self.columns) == sorted(table.names):
            return positions(self.columns, table.names)
        if len(table.names) != len(self.columns):
            raise ValueError(
                f"X has {len(table.names)} columns, but the model was built on "
                f"{len(self.columns)}. A single row needs the shape (1, {len(self.columns)})."
            )
        return np.arange(len(self.columns))
