"""Matching new data to a model by their labels. What cannot be matched is an error.

An axis of *rows* may bring labels of its own, on which all the data along it must agree. Any other
axis, as of features or groups, must hold the labels that the model or `coords` give its dim.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import NDArray
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.entries import Entries, over
from bayesdrop._graph.evaluation import current_value, shape_of
from bayesdrop._graph.mask import parameters_of
from bayesdrop._numerics.labels import (
    Labelled,
    as_index,
    check_single_level,
    is_numbered,
    is_reordering,
    order_of,
    places_of,
)
from bayesdrop._stage.predictions import index_labels

type Coords = Mapping[str, Sequence[Any]]

_BY_POSITION = "To pair the values by position, pass them as an array, with `.to_numpy()`."


def matched(model: pm.Model, data: Any, coords: Coords) -> tuple[dict[str, NDArray], Coords]:
    """The `data` as arrays in the model's order, and `coords` with the labels that those bring."""
    if not isinstance(data, Mapping):
        raise TypeError("`data` must map names of pm.Data to new values, as in {'X': X_new}.")
    coords = {dim: _read_labels(model, dim, labels) for dim, labels in coords.items()}
    given = {name: _read(model, name, values) for name, values in data.items()}
    rows: dict[str, pd.Index] = {}
    for name in given:
        var = model[name]
        for axis, dim in enumerate(dims_of(model, var)):
            own = given[name].labels[axis]
            if own is None:
                continue
            if axis != row_axis(model, var) or _is_fitted(model, dim):
                places = _order_of_entries(model, var, axis, own, coords)
            else:
                places = _order_of_rows(model, var, own, rows, coords, given)
                rows[name] = own if places is None else own[places]
            given[name] = given[name].take(places, axis)
    for name, own in sorted(rows.items(), key=lambda pair: is_numbered(pair[1])):
        dim = _row_dim(model, model[name])
        if dim is not None and (labels := index_labels(own)) is not None:
            coords.setdefault(dim, labels)
    return {name: _as_numbers(model[name], each.values) for name, each in given.items()}, coords


def row_axis(model: pm.Model, var: Variable) -> int:
    """Of a `pm.Data`: the axis with the first dim of an observed variable, or else the first."""
    row_dims = {dims_of(model, rv)[0] for rv in model.observed_RVs if rv.ndim} - {None}
    return next((k for k, dim in enumerate(dims_of(model, var)) if dim in row_dims), 0)


def _row_dim(model: pm.Model, var: Variable) -> str | None:
    return dims_of(model, var)[row_axis(model, var)]


def dims_of(model: pm.Model, var: Variable) -> list[str | None]:
    dims = model.named_vars_to_dims.get(var.name, ())
    return [*dims, *[None] * (var.ndim - len(dims))]


def _is_fitted(model: pm.Model, dim: str | None) -> bool:
    return dim is not None and bool(over(model, dim, parameters_of(model)))


def _read_labels(model: pm.Model, dim: str, labels: Any) -> Any:
    if dim not in model.dim_lengths:
        raise ValueError(f"`coords`: {[dim]} not among the dims {list(model.coords)}.")
    labels = labels.values if isinstance(labels, xr.DataArray) else labels
    if isinstance(labels, str) or not np.iterable(labels):
        raise TypeError(f"`coords`: {dim!r} must be a list of labels; got {labels!r}.")
    check_single_level(labels, dim)
    index = as_index(labels)
    if _is_fitted(model, dim) and (not len(index) or not index.is_unique or index.hasnans):
        raise ValueError(
            f"`coords`: {dim!r} must name each group once, and none may be missing. For a column "
            "of labels, `pd.factorize` gives the index and the labels."
        )
    return labels


def _read(model: pm.Model, name: str, values: Any) -> Labelled:
    settable = [var.name for var in model.data_vars if isinstance(var, SharedVariable)]
    if name not in settable:
        raise ValueError(f"`data`: {name!r} is not among the model's pm.Data, {settable}.")
    try:
        given = Labelled.read(values, dims_of(model, model[name]))
    except ValueError as error:
        raise TypeError(f"`data`: {name!r} must be an array or a table: {error}") from None
    if given.values.ndim != model[name].ndim:
        raise ValueError(
            f"`data`: {name!r} must have {model[name].ndim} axes, but has shape "
            f"{given.values.shape}."
        )
    return given


def _as_numbers(var: Variable, values: NDArray) -> NDArray:
    name = var.name
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`data`: {name!r} must hold numbers, with none missing: {error}") from None
    if bad := np.count_nonzero(~np.isfinite(array)):
        raise ValueError(f"`data`: {name!r} has {bad} values that are NaN or infinite.")
    with np.errstate(invalid="ignore"):
        converted = array.astype(var.dtype)
    if converted.dtype.kind != "f" and (array != converted).any():
        raise ValueError(
            f"`data`: the model holds {name!r} as {var.dtype}, which values such as "
            f"{array[array != converted][0]:g} do not fit. Unless it is an index or a count, "
            f"declare it with floats, as in pm.Data({name!r}, np.asarray(values, float))."
        )
    return converted


def _order_of_entries(
    model: pm.Model, var: Variable, axis: int, own: pd.Index, coords: dict[str, Any]
) -> NDArray | None:
    """Along an axis whose labels the model sets. A response's other dims may take new ones."""
    dim = dims_of(model, var)[axis]
    if dim is None:
        _check_unnamed_axis(model, var, own)
        return None
    wanted = coords.get(dim, model.coords[dim])
    is_of_response = bool(over(model, dim, model.observed_RVs))
    if is_of_response and _is_fitted(model, dim):
        return _order_of_row_effects(model, var, dim, own, coords)
    is_open = is_of_response and dim not in coords and own.inferred_type != "string"
    if is_open and not (wanted is None or is_numbered(own) or is_reordering(own, as_index(wanted))):
        coords[dim] = own
        return None
    what = "columns" if axis else "labels"
    cure = f"Give it each label of {dim!r} once, or name others in `coords`. {_BY_POSITION}"
    return order_of(wanted, own, f"`data`: {var.name!r} lacks the {what}", cure)


def _order_of_row_effects(
    model: pm.Model, var: Variable, dim: str, own: pd.Index, coords: Coords
) -> NDArray | None:
    """Where each row has an effect of its own, other labels are other groups."""
    labels = coords.get(dim, model.coords[dim])
    wanted = as_index(range(len(own)) if labels is None else labels)
    title = f"`data`: each row of {var.name!r} has an effect of its own, but it lacks the {dim}"
    cure = (
        f"If its rows are new groups, name them, as in coords={{{dim!r}: values.index}}. "
        f"{_BY_POSITION}"
    )
    are_fits_rows = is_numbered(own) or (labels is not None and is_reordering(own, wanted))
    if is_numbered(wanted) and dim not in coords and not are_fits_rows:
        raise ValueError(f"{title} numbers of the fit. {cure}")
    return order_of(wanted, own, title, cure)


def _check_unnamed_axis(model: pm.Model, var: Variable, own: pd.Index) -> None:
    for dim, labels in model.coords.items():
        if labels is None or is_numbered(own) or is_numbered(as_index(labels)):
            continue
        if _is_fitted(model, dim) and is_reordering(as_index(own), as_index(labels)):
            raise ValueError(
                f"`data`: {var.name!r} holds the labels of {dim!r} in another order, but its "
                f"pm.Data does not have that dim. Declare it with `dims`, or put it in the order "
                f"{list(labels[:10])}."
            )


def _order_of_rows(
    model: pm.Model,
    var: Variable,
    own: pd.Index,
    earlier: Mapping[str, pd.Index],
    coords: Coords,
    given: Mapping[str, Labelled],
) -> NDArray | None:
    """That of `coords`, of the data that stay as they are, or of the `earlier` new data."""
    dim = _row_dim(model, var)
    if not is_numbered(own) and (paired := _paired_dim(model, var, len(own), coords)):
        return _order_of_row_effects(model, var, paired, own, coords)
    named = as_index(coords[dim] if dim is not None and dim in coords else ())
    if not is_numbered(own) and is_reordering(own, named):
        return places_of(named, own)
    if staying := _staying_data(model, dim, given):
        title = f"`data`: {staying} keep the model's rows, but {var.name!r} lacks the labels"
        cure = f"Give those new values too. {_BY_POSITION}"
        known = as_index(model.coords[dim])
        if len(own) == len(known) and not is_numbered(known):
            return order_of(known, own, title, cure)
    for name, other in earlier.items():
        if len(other) != len(own) or own.equals(other) or not _share_rows(model, var, model[name]):
            continue
        is_plain = is_numbered(own) or is_numbered(other)
        is_reordered = is_reordering(own, other)
        if is_reordered and own.is_unique and not is_plain:
            return places_of(other, own)
        if is_reordered or not is_plain:
            raise ValueError(
                f"`data`: the rows of {name!r} and {var.name!r} cannot be paired, as their labels "
                f"differ{' in order' * is_reordered}. Give both one index. {_BY_POSITION}"
            )
    return None


def _staying_data(model: pm.Model, dim: str | None, given: Mapping[str, Labelled]) -> list[str]:
    """The data along a labelled dim that predictions read, and that get no new values."""
    if dim is None or model.coords[dim] is None:
        return []
    observations = {model.rvs_to_values[rv] for rv in model.observed_RVs}
    read = set(ancestors(model.basic_RVs)) - observations
    along = over(model, dim, model.data_vars)
    return [var.name for var in along if var in read and var.name not in given]


def _share_rows(model: pm.Model, first: Variable, second: Variable) -> bool:
    dims = _row_dim(model, first), _row_dim(model, second)
    if None not in dims:
        return dims[0] == dims[1]
    lengths = {shape_of(var)[row_axis(model, var)] for var in (first, second)}
    readers = (set(ancestors([rv])) for rv in model.observed_RVs)
    return len(lengths) == 1 and any(first in read and second in read for read in readers)


def _paired_dim(model: pm.Model, var: Variable, length: int, coords: Coords) -> str | None:
    """A dim of effects with which the model pairs the rows of `var` one to one."""
    for dim in model.coords:
        if not _is_fitted(model, dim):
            continue
        old_length = int(current_value(model.dim_lengths[dim]))
        new_length = len(coords[dim]) if dim in coords else old_length
        if (old_length, new_length) != (shape_of(var)[row_axis(model, var)], length):
            continue
        # The sizes may disagree after `pm.set_data`, which is reported with the other sizes.
        with suppress(AssertionError, IndexError, ValueError):
            if var in ancestors(Entries(model, dim).companions):
                return dim
    return None
