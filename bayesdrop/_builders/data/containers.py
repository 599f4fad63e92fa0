"""Whatever holds a column: its values as an array, and what it declares about them."""

from itertools import combinations
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesdrop._numerics.labels import index_of, is_reordering

EXACT_INTEGERS = 2**53  # Past this, a float64 takes neighbouring integers for each other.


def has(values: Any, attribute: str) -> bool:
    """Asked of the type, since a frame also answers to the names of its columns."""
    return hasattr(type(values), attribute)


def is_dask(values: Any) -> bool:
    return has(values, "to_delayed")


def as_array(values: Any) -> NDArray:
    """As ``np.asarray``, but no value is changed to suit its neighbours, and masks are gaps."""
    if isinstance(values, np.ma.MaskedArray):
        fits = values.dtype.kind in "biuf" and not _is_large(values)
        return np.ma.filled(values.astype(float if fits else object), np.nan)
    column = _column(values)
    if column is None:
        array = np.asarray(values)
        changed = array.dtype.kind == "U" or (array.dtype.kind == "f" and _is_large(array))
        return np.asarray(values, object) if changed and not has(values, "dtype") else array
    if column.dtype in (nw.Int128, nw.UInt128):
        return np.fromiter(column.to_list(), object)
    if not column.null_count():
        return column.to_numpy()
    if not (column.dtype.is_integer() or is_categorical(values)):
        return np.asarray(column.to_native())
    # A gap would turn integers into floats, and Arrow would fill a dictionary's with a level.
    array = np.full(len(column), None)
    array[~column.is_null().to_numpy()] = pd.Series(column.drop_nulls().to_numpy(), dtype=object)
    return array


def is_categorical(values: Any) -> bool:
    return (column := _column(values)) is not None and column.dtype in (nw.Categorical, nw.Enum)


def declared_order(values: Any) -> NDArray | None:
    """The levels of an ordered categorical, lowest first."""
    if (column := _column(values)) is None:
        return None
    if isinstance(column.dtype, nw.Enum):
        return np.fromiter(column.dtype.categories, object)
    native = column.to_native()
    arrow_type = getattr(getattr(native, "dtype", None), "pyarrow_dtype", None)
    if not getattr(arrow_type or getattr(native, "type", None), "ordered", False):
        return None
    arrow = column.to_arrow()
    return np.asarray((arrow.combine_chunks() if has(arrow, "chunks") else arrow).dictionary)


def check_indexes(index: Any, given: dict[str, Any], cure: str = "") -> None:
    """Rows pair by position, which is a mistake if X's `index` or an argument's says otherwise."""
    indexes = [*((name, index_of(values)) for name, values in given.items()), ("X", index)]
    held = [(name, own) for name, own in indexes if own is not None]
    for (name, own), (other_name, other) in combinations(held, 2):
        if is_reordering(own, other):
            cure = cure or (
                f"To pair them by label, pass {name}.loc[{other_name}.index]; to pair them by "
                f"position, pass {name}.to_numpy()."
            )
            raise ValueError(
                f"{name} and {other_name} hold the same index labels in different orders, so their "
                f"rows cannot be paired. {cure}"
            )


def _column(values: Any) -> Any:
    """As a narwhals Series, if it is any library's column or a frame of one."""
    arrow = nw.dependencies.get_pyarrow()
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        values = pd.Index(values).to_series()
    elif arrow and isinstance(values, arrow.Array):  # narwhals takes them only in chunks
        values = arrow.chunked_array([values])
    column = nw.from_native(values, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(column, nw.DataFrame) and column.shape[1] == 1:
        column = column[:, 0]
    return column if isinstance(column, nw.Series) else None


def _is_large(numbers: NDArray) -> bool:
    return bool(np.any((numbers >= EXACT_INTEGERS) | (numbers <= -EXACT_INTEGERS)))
