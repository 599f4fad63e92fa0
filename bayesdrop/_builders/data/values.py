"""One column of a user's data, whatever holds it, as numbers or as labels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray

Label = str | int | float | bool

_NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


def is_dask(values: Any) -> bool:
    return hasattr(values, "to_delayed")


def as_array(values: Any) -> NDArray:
    """As ``np.asarray``, but numbers beside text stay numbers and masked values are missing."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float if values.dtype.kind in "biuf" else object), np.nan)
    if hasattr(values, "drop_null") and len(values.drop_null()) < len(values):
        values = values.to_pandas()  # Arrow would fill a chunked dictionary's gaps with a level.
    array = np.asarray(values)
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
        return np.asarray(values, dtype=object)
    return array


def as_vector(values: Any, name: str, rows: int, gaps: bool = False) -> NDArray:
    """One value for each row, paired by position, with none missing unless `gaps`."""
    array = as_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (rows,):
        raise ValueError(
            f"{name} must hold one value for each of the {rows} rows of X; its shape is "
            f"{array.shape}."
        )
    return array if gaps else complete(array, name)


def complete(values: NDArray, name: str) -> NDArray:
    missing = ~np.isfinite(values) if values.dtype.kind == "f" else pd.isna(values)
    refuse_missing(name, int(missing.sum()))
    return values


def refuse_missing(name: str, count: int) -> None:
    if count:
        raise ValueError(
            f"{name} is missing or infinite in {rows_of(count)}. Drop those rows or fill the "
            "values in."
        )


def rows_of(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def is_numeric(values: NDArray) -> bool:
    if values.dtype.kind == "O":
        kinds = Real | Decimal | np.bool_
        return pd.api.types.infer_dtype(values) in _NUMERIC or all(
            isinstance(value, kinds) and not isinstance(value, np.timedelta64) for value in values
        )
    return values.dtype.kind in "biuf"


def as_numbers(values: NDArray, name: str) -> NDArray:
    """A finite float64 copy."""
    if not is_numeric(values):
        raise ValueError(f"{name} must be real numbers, but holds {_examples(values)}.")
    numbers = values.astype(float)
    refuse_missing(name, int(np.sum(~np.isfinite(numbers))))
    return numbers


def as_counts(values: NDArray, name: str) -> NDArray:
    numbers = as_numbers(values, name)
    wrong = (numbers < 0) | (numbers != np.round(numbers))
    if wrong.any():
        raise ValueError(
            f"{name} must be counts: whole numbers, not negative. {wrong.sum()} of its values "
            f"are not, such as {numbers[wrong][0]:g}."
        )
    return numbers


def factorise(values: NDArray, name: str) -> tuple[NDArray, list[Label]]:
    """Each value's place among the distinct ones, and those in sorted order."""
    codes, found = pd.factorize(values)
    labels = _labels(found)
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError(
            f"{name} mixes text and numbers: {_examples(values)}. Convert it to one or the other."
        )
    refuse_missing(
        name, int(np.isin(codes, np.flatnonzero([v in _INFINITE for v in labels])).sum())
    )
    levels = sorted(set(labels))
    return positions(labels, levels)[codes], levels


def positions(labels: Sequence[Label], levels: Sequence[Label]) -> NDArray:
    """The place of each label in `levels`, or −1."""
    place = {level: index for index, level in enumerate(levels)}
    return np.array([place.get(label, -1) for label in labels], dtype=int)


def match(values: NDArray, known: list[Label], name: str) -> tuple[NDArray, list[Label], NDArray]:
    """As `factorise`, and each label's place in `known` under any of its spellings, or −1."""
    if isinstance(known[0], str) and pd.api.types.infer_dtype(values) == "decimal":
        values = values.astype(str)  # as files may hold them
    codes, labels = factorise(values, name)
    places = positions(labels, known)
    if np.any(places < 0):
        respelled = positions(list(map(_meaning, labels)), list(map(_meaning, known)))
        places = np.where(places < 0, respelled, places)
    return codes, labels, places


def declared_order(values: Any) -> list[Label] | None:
    """The levels of an ordered categorical, lowest first."""
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        values = pd.Series(values)
    elif hasattr(values, "dictionary"):  # narwhals takes Arrow's arrays only in chunks
        return _labels(np.asarray(values.dictionary)) if values.type.ordered else None
    column = nw.from_native(values, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(column, nw.DataFrame):
        column = column[:, 0]
    if not isinstance(column, nw.Series):
        return None
    if isinstance(column.dtype, nw.Enum):
        return _labels(np.fromiter(column.dtype.categories, object))
    native = column.to_native()
    arrow_type = getattr(getattr(native, "dtype", None), "pyarrow_dtype", None)
    if getattr(arrow_type or getattr(native, "type", None), "ordered", False):
        arrow = column.to_arrow()
        return declared_order(arrow.combine_chunks() if hasattr(arrow, "chunks") else arrow)
    return None


_INFINITE = (np.inf, -np.inf)


def _labels(distinct: NDArray) -> list[Label]:
    values: Any = distinct
    if distinct.dtype == object:
        values = distinct.tolist()
        if is_numeric(distinct) and all(abs(v) < 2**53 or v in _INFINITE for v in values):
            values = [v if isinstance(v, int | float | np.generic) else _number(v) for v in values]
        elif any(isinstance(v, datetime) for v in values):
            values = [pd.Timestamp(v) if isinstance(v, date) else v for v in values]
    # pandas gives times one spelling, whatever unit or library they came in.
    return [_plain(value) for value in pd.Index(values)]


def _number(value: Any) -> int | float:
    return int(value) if float(value).is_integer() else float(value)


def _meaning(label: Label) -> Any:
    """The same for a day and its midnight, a time in any zone, and 0.1 in either precision."""
    if isinstance(label, str) and re.fullmatch(r"\d{4}-\d\d-\d\d( [\d:.+-]+)?", label):
        with suppress(ValueError):
            return pd.Timestamp(label)
    if isinstance(label, float) and not label.is_integer() and float(np.float32(label)) == label:
        return float(str(np.float32(label)))
    return label


def _plain(value: Any) -> Label:
    """A label that a file can hold."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, str | int | float | bool) else str(value)


def _examples(values: NDArray) -> str:
    one_of_each_type = {type(value): value for value in values[::-1].tolist()}
    return " and ".join(map(repr, one_of_each_type.values()))
