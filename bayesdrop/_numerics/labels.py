"""The labels that a container carries along its axes, and matching them to known ones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray


class Labelled(NamedTuple):
    """Values of any dtype, with each axis's labels, or None where the container has none."""

    values: NDArray
    labels: list[pd.Index | None]

    @classmethod
    def read(cls, values: Any, dims: Sequence[str | None] = ()) -> Self:
        """An axis that is named after one of the `dims` is moved to that dim's place."""
        if isinstance(values, xr.DataArray):
            if values.ndim == len(dims):
                others = (dim for dim in values.dims if dim not in dims)
                values = values.transpose(*(d if d in values.dims else next(others) for d in dims))
            return cls(values.to_numpy(), [values.indexes.get(dim) for dim in values.dims])
        values = as_pandas(values)
        if not isinstance(values, pd.DataFrame) and nw.dependencies.is_into_dataframe(values):
            columns = nw.from_native(values, eager_only=True).iter_columns()
            values = pd.DataFrame({column.name: column.to_numpy() for column in columns})
        if isinstance(values, pd.Series | pd.DataFrame):
            return cls(values.to_numpy(), list(values.axes))
        array = np.asarray(values)
        return cls(array, [None] * array.ndim)

    def take(self, places: NDArray | None, axis: int) -> Self:
        """Some entries of one axis; None takes all."""
        if places is None:
            return self
        labels = list(self.labels)
        own = labels[axis]
        labels[axis] = None if own is None else own[places]
        return type(self)(self.values.take(places, axis), labels)


def as_pandas(values: Any) -> Any:
    """A DataArray or a list of rows as pandas holds it, if it has labels; all else as it is."""
    if isinstance(values, xr.DataArray):
        if values.ndim == 1 and values.indexes:
            return values.to_series()
        if values.ndim == 2 and values.dims[1] in values.indexes:
            frame = values.to_pandas()
            return values if is_numbered(frame.columns) else frame
    elif isinstance(values, list | tuple) and values:
        if not isinstance(values[0], pd.Series | xr.DataArray | Mapping):
            return values
        rows = [pd.Series(row) if isinstance(row, Mapping) else as_pandas(row) for row in values]
        if all(isinstance(row, pd.Series) for row in rows):
            if all(is_numbered(row.index) for row in rows):
                return values
            return pd.DataFrame(rows).reset_index(drop=True).infer_objects()
    return values


def index_of(values: Any) -> pd.Index | None:
    """The labels of a container's rows, if it has any."""
    if isinstance(values, xr.DataArray):
        return values.indexes.get(values.dims[0]) if values.ndim else None
    index = getattr(values, "index", None)
    return index if isinstance(index, pd.Index) else None


def as_index(labels: Any) -> pd.Index:
    """With one level, whose labels are tuples if there were several."""
    return (labels if isinstance(labels, pd.Index) else pd.Index(list(labels))).to_flat_index()


def check_single_level(labels: Any, dim: str) -> None:
    """PyMC would fail on these too, but only when it comes to label its draws."""
    if labels is not None and any(isinstance(label, tuple) for label in labels):
        raise ValueError(
            f"The labels of {dim!r} are a MultiIndex or tuples, which results cannot hold. Give "
            f"each entry one label, as in coords={{{dim!r}: [str(label) for label in index]}}."
        )


def is_numbered(labels: pd.Index) -> bool:
    """Whether they only count from 0, as a container's do when it is given none."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def is_reordering(labels: pd.Index, others: pd.Index) -> bool:
    """Whether both hold the same labels, as often, but in different orders."""
    if len(labels) != len(others) or labels.equals(others):
        return False
    both = np.concatenate([labels.to_numpy(object), others.to_numpy(object)])
    codes = pd.factorize(both)[0].reshape(2, -1)
    return not np.array_equal(*codes) and np.array_equal(*np.sort(codes))


def places_of(labels: Any, known: Any) -> NDArray | None:
    """Where each label is among the `known`, or −1; None if they are the same labels in order.

    308 and "308" are one label, since an array or a file that holds any text holds only text.
    """
    own, fitted = as_index(labels), as_index(known)
    if own.equals(fitted) or not fitted.is_unique:
        return None
    as_text = {str(label): place for place, label in enumerate(fitted)}
    places = fitted.get_indexer(own)
    places[places < 0] = [as_text.get(str(label), -1) for label in own[places < 0]]
    return None if np.array_equal(places, range(len(fitted))) else places


def order_of(wanted: Any, held: pd.Index | None, title: str, cure: str) -> NDArray | None:
    """Which of the entries `held` to take for the `wanted` labels; None pairs them by position.

    A default index labels nothing. Nor do the row numbers that are left in a table's index say
    anything of labels that are not numbers.
    """
    if wanted is None or held is None or (isinstance(held, pd.RangeIndex) and is_numbered(held)):
        return None
    wanted, held = as_index(wanted), as_index(held)
    if wanted.equals(held):
        return None
    is_single = ~held.duplicated(keep=False)
    places = places_of(wanted, held[is_single]) if is_single.any() else np.full(len(wanted), -1)
    places = np.arange(len(wanted)) if places is None else places
    if places.min(initial=0) >= 0:
        return np.flatnonzero(is_single)[places]
    are_row_numbers = held.dtype.kind in "iu" and wanted.dtype.kind not in "iuf"
    if is_numbered(wanted) or is_numbered(held) or (are_row_numbers and places.max() < 0):
        return None
    raise ValueError(f"{title} {wanted[places < 0].to_list()[:10]}, or repeats them. {cure}")
