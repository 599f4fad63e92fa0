"""Looking over every column of a table, so that one message can name all that is wrong with it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders.data.encoding import Encoding
from bayesdrop._builders.data.misread import misread
from bayesdrop._builders.data.table import Table
from bayesdrop._builders.data.values import (
    Label,
    as_numbers,
    factorise,
    is_missing,
    is_numeric,
    rows_of,
    warn_of_case,
)
from bayesdrop._numerics.arguments import check_choice
from bayesdrop._regression.design.row_blocks import Matrix
from bayesdrop.exceptions import _warn

MOST_LEVELS = 2000
_MOST_LISTED = 200
_FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE = 10, 0.8


@dataclass
class _Column:
    """What one column holds. Findings add across blocks of rows."""

    title: str
    missing: int = 0
    infinite: int = 0
    levels: Counter[Label] = field(default_factory=Counter)  # in new rows, only the unseen ones
    has_numbers: bool = False
    has_blanks: bool = False
    declared: bool = False  # categorical
    fault: str = ""

    def add(self, other: "_Column") -> None:
        self.missing += other.missing
        self.infinite += other.infinite
        self.levels += other.levels
        self.has_numbers |= other.has_numbers
        self.has_blanks |= other.has_blanks
        self.declared |= other.declared
        self.fault = self.fault or other.fault


class Survey:
    """Of training rows, or of new rows for a model with this `encoding`."""

    def __init__(self, table: Table, encoding: Encoding | None = None) -> None:
        self._encoding, self._rows = encoding, table.rows
        self._names, self._named = encoding.columns if encoding else table.names, table.named
        order = encoding.find_columns(table) if encoding else np.arange(len(table.names))
        self._absent = [self._names[place] for place in np.flatnonzero(order < 0)]
        self._is_one_column = len(table.names) == 1
        levels, empty = (encoding.levels, set(encoding.empty)) if encoding else ({}, set())
        self._columns: dict[int, _Column] = {}  # by place; a matrix's clean columns are left out
        if table.matrix is not None and not levels:
            missing, infinite = _count_gaps(table.matrix)
            for place in np.flatnonzero((missing + infinite)[order] * (order >= 0)).tolist():
                index = int(order[place])
                self._columns[place] = _Column(table.title(index), missing[index], infinite[index])
            return
        for place, (name, index) in enumerate(zip(self._names, order.tolist(), strict=True)):
            if index >= 0 and name not in empty:
                self._columns[place] = self._look(table, index, levels.get(name))

    def _look(self, table: Table, index: int, known: list[Label] | None) -> _Column:
        values, title = table.column(index), table.title(index)
        found = _Column(title, declared=index in table.categorical)
        is_training = self._encoding is None
        try:
            if known:
                codes, labels = factorise(values, title, known)
                found.missing = int(np.sum(codes < 0))
                found.levels.update(labels[k] for k in codes[codes >= len(known)])
                return found
            gaps = is_missing(values)
            found.missing, found.has_blanks = int(gaps.sum()), not pd.isna(values[gaps]).all()
            if not len(values := values[~gaps] if found.missing else values):
                return found
            if is_numeric(values) and not (is_training and found.declared):
                found.has_numbers, found.infinite = True, int(np.isinf(values.astype(float)).sum())
            elif is_training:
                found.levels.update(_levels(values, title, found.declared))
            else:
                as_numbers(values, title)
        except ValueError as error:
            found.fault = str(error)
        return found

    @staticmethod
    def merge(parts: Sequence["Survey"]) -> "Survey":
        """Of all the blocks of one table. It takes the place of the first."""
        total, *others = parts
        for other in others:
            total._rows += other._rows
            for place, column in other._columns.items():
                total._columns.setdefault(place, _Column(column.title)).add(column)
        return total

    def conclude(self, missing: str = "raise") -> Encoding:
        """Raise every fault at once, give the warnings, and return the encoding to read with."""
        missing = self._encoding.missing if self._encoding else missing
        fills = check_choice("missing", missing, ("raise", "center")) == "center"
        if not self._encoding and not (self._rows and self._names):
            shape = (self._rows, len(self._names))
            raise ValueError(f"X needs at least one row and one column; its shape is {shape}.")
        columns = {self._names[place]: self._columns[place] for place in sorted(self._columns)}
        self._refuse(columns, fills)
        if self._encoding:
            if unseen := [_unseen(column) for column in columns.values() if column.levels]:
                _warn(f"{' '.join(unseen)} Each such value takes its column's centre.")
            return self._encoding
        levels = {name: sorted(column.levels) for name, column in columns.items() if column.levels}
        for name in (name for name in levels if not columns[name].declared):
            warn_of_case(levels[name], columns[name].title)
            _warn_of_identifier(columns[name], self._rows)
        if empty := [name for name, column in columns.items() if column.missing == self._rows]:
            _warn(
                f"X has no value at all in the columns {empty[:_MOST_LISTED]}. Nothing can be "
                "learned of them, so predictions ignore them too."
            )
        return Encoding(self._names, levels, self._named, missing, empty)

    def _refuse(self, columns: dict[str, _Column], fills: bool) -> None:
        faults, cures = [], []
        if self._absent:
            faults.append(f"X lacks columns that the model was built on: {self._absent[:10]}.")
            if self._is_one_column:
                cures = ["A Series is read as a column. For one row, pass X.iloc[[i]]."]
        for name, column in columns.items():
            if count := column.infinite + (0 if fills else column.missing):
                what = "infinite" if fills else "missing or infinite"
                faults.append(f"{column.title} is {what} in {rows_of(count)}.")
                cures = ["Drop those rows or fill the values in."]
            if fault := column.fault or ("" if self._encoding else _level_fault(column)):
                faults.append(fault)
            if self._encoding and column.levels and not fills:
                known = self._encoding.levels[name][:5]
                faults.append(f"{_unseen(column)} Recode them to its levels, such as {known}.")
        if not fills and any(c.missing or (self._encoding and c.levels) for c in columns.values()):
            cures.append(
                "If the model is built with missing='center', a missing value or an unseen level "
                "takes its column's centre, as a dropped feature does."
            )
        if len(faults) == 1:
            raise ValueError(" ".join([*faults, *cures]))
        if faults:
            listed = [f"- {fault}" for fault in faults[:_MOST_LISTED]]
            listed += [f"- And {len(faults) - _MOST_LISTED:,} more."] * (len(faults) > _MOST_LISTED)
            lines = [f"X has {len(faults):,} faults:", *listed, " ".join(cures)]
            raise ValueError("\n".join(lines).rstrip())


def _count_gaps(X: Matrix) -> tuple[NDArray, NDArray]:
    """How many values of each column are missing, and how many are infinite."""
    values, none = X.data if sparse.issparse(X) else X, np.zeros(X.shape[1], int)
    if np.isfinite(values).all():
        return none, none
    missing, infinite = (
        np.bincount(X.indices[where], minlength=len(none)) if sparse.issparse(X) else where.sum(0)
        for where in (np.isnan(values), np.isinf(values))
    )
    return missing, infinite


def _levels(values: NDArray, title: str, declared: bool) -> dict[Label, int]:
    """Each with its number of rows."""
    kind = pd.api.types.infer_dtype(values)
    if not declared and kind not in ("string", "bytes") and not kind.startswith("mixed"):
        raise ValueError(
            f"{title} holds {kind} values. Convert it to numbers, such as days since a start "
            "date, or give a frame's column a categorical dtype if categories are meant."
        )
    codes, labels = factorise(values, title)
    return dict(zip(labels, np.bincount(codes).tolist(), strict=True))


def _level_fault(column: _Column) -> str:
    kinds = {isinstance(level, str) for level in column.levels}
    if kinds and (len(kinds) > 1 or column.has_numbers):  # in different blocks of rows
        return f"{column.title} mixes text and numbers. Convert it to one or the other."
    if kinds == {True} and not column.declared:
        rows = {str(level): count for level, count in column.levels.items()}
        if fault := misread(column.title, rows | ({" ": 1} if column.has_blanks else {})):
            return fault
    if len(column.levels) <= MOST_LEVELS:
        return ""
    return (
        f"{column.title} has {len(column.levels):,} levels; the limit is {MOST_LEVELS:,}. Drop it "
        "if it is an identifier, or pass it as groups."
    )


def _unseen(column: _Column) -> str:
    return (
        f"{column.title} has levels that the model was not built on: "
        f"{sorted(column.levels, key=str)[:10]}, in {rows_of(column.levels.total())}."
    )


def _warn_of_identifier(column: _Column, rows: int) -> None:
    count, rows = len(column.levels), rows - column.missing
    if count >= max(_FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE * rows):
        _warn(
            f"{column.title} has {count:,} levels in {rows:,} rows, such as "
            f"{min(column.levels)!r}, so it can say little of new rows. Drop it if it is an "
            "identifier, or give it a categorical dtype if categories are meant."
        )
