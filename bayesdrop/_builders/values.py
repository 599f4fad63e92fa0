"""One column of a user's data, whatever holds it, as numbers or as labels."""

from collections.abc import Sequence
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
    array = np.asarray(values)
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
        return np.asarray(values, dtype=object)
    return array


def as_vector(values: Any, name: str, rows: int) -> NDArray:
    """One value for each row, paired by position, with none missing."""
    array = as_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (rows,):
        raise ValueError(
            f"{name} must hold one value for each of the {rows} rows of X; its shape is "
            f"{array.shape}."
        )
    return complete(array, name)


def complete(values: NDArray, name: str) -> NDArray:
    missing = ~np.isfinite(values) if values.dtype.kind == "f" else pd.isna(values)
    refuse_missing(name, int(missing.sum()))
    return values


def refuse_missing(name: str, count: int) -> None:
    if count:
        rows = "1 row" if count == 1 else f"{count} rows"
        raise ValueError(
            f"{name} is missing or infinite in {rows}. Drop those rows or fill the values in."
        )


def is_numeric(values: NDArray) -> bool:
    if values.dtype.kind == "O":
        return pd.api.types.infer_dtype(values) in _NUMERIC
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
    # pandas gives dates one spelling, whatever unit or library they came in.
    labels = [
        _plain(value) for value in pd.Index(found.tolist() if found.dtype == object else found)
    ]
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


def declared_order(values: Any) -> list[Label] | None:
    """The levels of an ordered categorical, lowest first."""
    if isinstance(values, pd.Categorical):
        values = pd.Series(values)
    column = nw.from_native(values, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(column, nw.DataFrame):
        column = column[:, 0]
    if isinstance(column, nw.Series) and isinstance(column.dtype, nw.Enum):
        return [_plain(level) for level in column.dtype.categories]
    return None


_INFINITE = (np.inf, -np.inf)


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
