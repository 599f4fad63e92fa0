"""One column of a user's data, as numbers or as labels."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesdrop._builders.data.containers import EXACT_INTEGERS, as_array
from bayesdrop.exceptions import _warn

Label = str | int | float | bool

_NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_INFINITE = (np.inf, -np.inf)


def as_vector(values: Any, name: str, rows: int, gaps: bool = False) -> NDArray:
    """One value for each row, paired by position, with none missing unless `gaps`."""
    array = as_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (rows,):
        found = f"its shape is {array.shape}."
        if not array.ndim or (0 < array.size < 10 and isinstance(array.flat[0], str)):
            found = (
                f"got {array.tolist()!r}. Pass a column's values and not its name, as in "
                "frame[name]; or repeat a value that all rows share, as in [value] * len(X)."
            )
        raise ValueError(f"{name} must hold one value for each of the {rows} rows of X; {found}")
    if not gaps:
        missing = ~np.isfinite(array) if array.dtype.kind == "f" else is_missing(array)
        refuse_missing(name, int(missing.sum()))
    return array


def for_each_row(values: Any, name: str, rows: int) -> NDArray:
    """As `as_vector`, but one number serves every row."""
    array = as_array(values)
    is_shared = not array.ndim and is_numeric(array[None])
    return as_vector(np.full(rows, array) if is_shared else array, name, rows)


def is_missing(values: NDArray) -> NDArray:
    """A null, or a blank."""
    if values.dtype.kind not in "OUST" or pd.api.types.infer_dtype(values) in _NUMERIC:
        return pd.isna(values)
    codes, distinct = pd.factorize(values)
    blank = [isinstance(value, str | bytes) and not value.strip() for value in distinct]
    return np.array([*blank, True])[codes]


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


def factorise(
    values: NDArray, name: str, known: Sequence[Label] = ()
) -> tuple[NDArray, list[Label]]:
    """The one reader of groups, levels and classes: each value's place, and the labels.

    The labels are those `known` to a model, and then the others in sorted order. A missing value
    has the place −1.
    """
    codes, distinct = pd.factorize(values)
    if known and isinstance(known[0], str) and pd.api.types.infer_dtype(distinct) == "decimal":
        distinct = distinct.astype(str)  # as files may hold them
    if not (known and isinstance(known[0], float)):
        _refuse_rounded(distinct, name)
    found = _respelled(_plain_labels(distinct), known)
    held = set(found) - {None}
    if len({isinstance(label, str) for label in held}) > 1:
        raise ValueError(
            f"{name} mixes text and numbers: {_examples(values)}. Convert it to one or the other."
        )
    refuse_missing(name, int(np.isin(codes, np.flatnonzero([v in _INFINITE for v in found])).sum()))
    new = sorted(held.difference(known))
    by_case = {_folded(label): label for label in known} if new else {}
    if twins := [(v, by_case[_folded(v)]) for v in new if _folded(v) in by_case]:
        raise ValueError(
            f"{name} holds {twins[0][0]!r}, which differs only in case from the model's "
            f"{twins[0][1]!r}. Spell it as the model does or, if it is new, give it another name."
        )
    labels = [*known, *new]
    return positions([*found, None], labels)[codes], labels


def warn_of_case(labels: Sequence[Label], name: str) -> None:
    """Only the user knows whether two such labels are a slip, or differ as genotypes do."""
    last = {_folded(label): label for label in labels}
    if twins := [f"{v!r} and {last[_folded(v)]!r}" for v in labels if last[_folded(v)] != v]:
        _warn(
            f"{name} has labels that differ only in case, and are kept apart: "
            f"{'; '.join(twins[:5])}. Spell them alike, or use a categorical dtype if they differ."
        )


def positions(labels: Sequence[Label | None], levels: Sequence[Label]) -> NDArray:
    """The place of each label in `levels`, or −1."""
    place: dict[Any, int] = {level: index for index, level in enumerate(levels)}
    return np.array([place.get(label, -1) for label in labels], dtype=int)


def _respelled(labels: list[Label], known: Sequence[Label]) -> list[Any]:
    """Each as it is `known`, or else trimmed; None for a blank. An exact match comes first."""
    exact = set(known)
    found = [label if label in exact else _trimmed(label) for label in labels]
    if not exact or exact.issuperset(found):
        return found
    by_meaning = {_meaning(_trimmed(label)): label for label in known}
    return [v if v in exact or v is None else by_meaning.get(_meaning(v), v) for v in found]


def _trimmed(label: Label) -> Label | None:
    if isinstance(label, str):
        return unicodedata.normalize("NFC", label).strip() or None
    return label


def _folded(label: Label) -> Label:
    return label.strip().casefold() if isinstance(label, str) else label


def _refuse_rounded(distinct: NDArray, name: str) -> None:
    """Floats that use every digit that they have, and are too large to count in ones."""
    floats: list[Any] = [v for v in distinct if isinstance(v, float | np.floating)]
    for value in (v for v in floats if abs(v) >= 2**24):
        kind = np.finfo(type(value))
        is_round = type(value)(f"{value:.{kind.precision - 1}g}") == value
        if abs(value) >= 2 ** (kind.nmant + 1) and not is_round:
            raise ValueError(
                f"{name} holds ids such as {value:.0f} as floats, which round neighbours to one "
                "value. Read them as text or as integers: pandas' 'Int64' allows missing values."
            )


def _plain_labels(distinct: NDArray) -> list[Label]:
    values: Any = distinct
    if distinct.dtype == object:
        values = [_number(v) if isinstance(v, Decimal | Fraction) else v for v in distinct]
        if any(isinstance(v, int | np.integer) and abs(int(v)) >= EXACT_INTEGERS for v in values):
            return list(map(_plain, values))
        if any(isinstance(v, datetime) for v in values):
            values = [pd.Timestamp(v) if isinstance(v, date) else v for v in values]
    # pandas gives times one spelling, whatever unit or library they came in.
    return [_plain(value) for value in pd.Index(values)]


def _number(value: Any) -> int | float:
    return int(value) if float(value).is_integer() else float(value)


def _meaning(label: Label | None) -> Any:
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
