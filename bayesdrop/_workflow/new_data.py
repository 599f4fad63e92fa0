"""Putting new data into a copy of a model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import narwhals as nw
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesdrop._graph.evaluation import NotApplicable, current_value, shape_of, shapes_of
from bayesdrop._graph.model_graph import named_outputs, to_graph, to_model

type Coords = Mapping[str, Sequence[Any]]


def with_data(model: pm.Model, data: Mapping[str, Any], coords: Coords) -> pm.Model:
    """A copy of `model` on new data, whose observed variables take the size that those imply."""
    if not isinstance(data, Mapping):
        raise TypeError("`data` must map names of pm.Data to new values, as in {'X': X_new}.")
    if unknown := set(coords) - set(model.dim_lengths):
        raise ValueError(f"`coords`: {sorted(unknown)} not among the dims {list(model.coords)}.")
    changed = to_model(to_graph(model), model)
    for name, values in data.items():
        values = _as_array(model, name, values)
        for dim, length in zip(model.named_vars_to_dims.get(name, ()), values.shape, strict=False):
            _resize_dim(changed, dim, length, coords)
        changed[name].set_value(values)
    _check_indices(changed)

    graph = to_graph(changed)
    outputs, sizes = named_outputs(graph), {}
    for rv in model.observed_RVs:
        marker = outputs[rv.name].owner
        sizes[rv.name] = size = _implied_size(rv, changed[rv.name])
        if size != shape_of(changed[rv.name])[: len(size)]:
            resized = change_dist_size(marker.inputs[0], size)
            new = marker.op(resized, pt.constant(np.zeros(shape_of(resized), resized.dtype)))
            # The size is part of the variable's type, so its marker is swapped, not edited.
            graph.remove_output(graph.outputs.index(outputs[rv.name]))
            graph.add_output(new, import_missing=True)
            _follow(graph, outputs[rv.name], new)
    result = to_model(graph, model)
    for name, size in sizes.items():
        for dim, length in zip(result.named_vars_to_dims.get(name, ()), size, strict=False):
            _resize_dim(result, dim, length, coords)
    return result


def _follow(graph: Any, old: Variable, new: Variable) -> None:
    if old not in graph.variables:
        return
    if not old.type.is_super(new.type):
        raise ValueError(
            f"{old.name!r} would change in size, but other variables depend on it. Declare it "
            "with dims, or with its observations in a pm.Data."
        )
    graph.replace(old, new)


def _as_array(model: pm.Model, name: str, values: Any) -> np.ndarray:
    settable = [var.name for var in model.data_vars if isinstance(var, SharedVariable)]
    if name not in settable:
        raise ValueError(f"`data`: {name!r} is not among the model's pm.Data, {settable}.")
    old, frame = model[name].get_value(borrow=True), nw.from_native(values, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        dims = model.named_vars_to_dims.get(name, (None,))
        values = _in_model_order(frame, model.coords.get(dims[-1]), name).to_numpy()
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`data`: {name!r} must hold numbers, with none missing: {error}") from None
    if array.ndim != old.ndim:
        raise ValueError(
            f"`data`: {name!r} must have {old.ndim} axes, but has shape {array.shape}."
        )
    if bad := np.count_nonzero(~np.isfinite(array)):
        raise ValueError(f"`data`: {name!r} has {bad} values that are NaN or infinite.")
    if old.dtype.kind != "f" and (array != array.astype(old.dtype)).any():
        raise ValueError(
            f"`data`: the model holds {name!r} as {old.dtype}, which these values do not fit."
        )
    return array.astype(old.dtype)


def _in_model_order(frame: Any, labels: Sequence[Any] | None, name: str) -> Any:
    if labels is None or not all(isinstance(c, str) for c in [*labels, *frame.columns]):
        return frame
    if missing := [label for label in labels if label not in frame.columns]:
        raise ValueError(f"`data`: {name!r} lacks the columns {missing}.")
    return frame.select([str(label) for label in labels])


def _resize_dim(model: pm.Model, dim: str, length: int, coords: Coords) -> None:
    if dim in coords:
        if len(coords[dim]) != length:
            raise ValueError(
                f"`coords`: {dim!r} has {len(coords[dim])} labels for {length} values."
            )
        model.set_dim(dim, length, coords[dim])
    elif current_value(model.dim_lengths[dim]) != length:
        model.set_dim(dim, length, range(length))


def _implied_size(old: Variable, new: Variable) -> tuple[int, ...]:
    """The batch shape of `new`, with each axis following a parameter whose length changed."""
    op = new.owner.op
    size = list(shape_of(new)[: new.ndim - getattr(op, "ndim_supp", 0)])
    if getattr(op, "ndims_params", None) is None:
        return tuple(size)
    try:
        before, after = (shapes_of(op.dist_params(rv.owner)) for rv in (old, new))
    except (AssertionError, ValueError) as error:
        raise ValueError(
            f"`data`: the sizes do not agree in the parameters of {old.name!r}. Give new values "
            "for every pm.Data that has one for each row."
        ) from error
    for was, now, core in zip(before, after, op.ndims_params, strict=True):
        for axis in range(1, min(len(now) - core, len(size)) + 1):
            if was[-axis - core] != now[-axis - core]:
                size[-axis] = now[-axis - core]
    return tuple(size)


def _check_indices(model: pm.Model) -> None:
    """Compiled indexing does not check bounds, so an unknown group would pass for another."""
    for node in toposort(model.observed_RVs + model.deterministics):
        if not isinstance(node.op, Subtensor | AdvancedSubtensor):
            continue
        indexed, *indices = node.inputs
        names = [v.name for v in ancestors(indices) if v in model.data_vars]
        with suppress(NotApplicable):
            inputs = [np.broadcast_to(0, shape_of(indexed)), *map(current_value, indices)]
            try:
                node.op.perform(node, inputs, [[None]])
            except IndexError as error:
                raise ValueError(
                    f"`data`: {names} index past the end of a variable: {error}."
                ) from None
