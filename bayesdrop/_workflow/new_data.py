"""Putting new data into a copy of a model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort

from bayesdrop._graph.evaluation import current_value, is_draw, shape_of, shapes_of, substitute
from bayesdrop._graph.indices import check_indices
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
    check_indices(changed)

    graph = to_graph(changed)
    outputs, sizes = named_outputs(graph), {}
    for rv in model.observed_RVs:
        marker = outputs[rv.name].owner
        sizes[rv.name] = size = _implied_size(rv, changed[rv.name])
        if size != shape_of(changed[rv.name])[: len(size)]:
            resized = _resized(_distribution(marker.inputs[0]), size)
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


def _distribution(rv: Variable) -> Variable:
    """`rv` without the factor of `total_size`, which scales its density and not its draws."""
    return rv.owner.inputs[0] if isinstance(rv.owner.op, MinibatchRandomVariable) else rv


def _resized(rv: Variable, size: tuple[int, ...]) -> Variable:
    resized = change_dist_size(rv, size)
    # PyMC rebuilds a CustomDist on the parameters of the model that it was first made in.
    current = {type(node.op): node for node in toposort([rv])}
    stale = {
        old: new
        for node in toposort([resized])
        if isinstance(node.op, CustomSymbolicDistRV) and (own := current.get(type(node.op)))
        for old, new in zip(node.op.dist_params(node), own.op.dist_params(own), strict=True)
        if old is not new
    }
    return substitute(resized, stale)


def _implied_size(old: Variable, new: Variable) -> tuple[int, ...]:
    """The batch shape of `new`, with each axis following the parameters whose length changed."""
    name, old, new = old.name, _distribution(old), _distribution(new)
    disagree = ValueError(
        f"`data`: the sizes do not agree in the parameters of {name!r}. Everything that has a "
        "value for each row must be a pm.Data, and be given new values."
    )
    parameters = [list(_parameters(rv)) for rv in (old, new)]
    try:
        before, after = (
            shapes_of([rv, *(var for var, _ in each)])
            for rv, each in zip((old, new), parameters, strict=True)
        )
    except (AssertionError, ValueError) as error:
        raise disagree from error
    batch = new.ndim - (getattr(new.owner.op, "ndim_supp", 0) or 0)
    changed: list[set[int]] = [set() for _ in range(batch)]
    kept = set()
    for was, now, (var, core) in zip(before[1:], after[1:], parameters[0], strict=True):
        own = len(was) - (core or 0)
        for axis, k in zip(reversed(range(batch)), reversed(range(own)), strict=False):
            # `pm.set_data` may have changed a parameter and left the observations behind.
            is_ahead = core is not None and var.type.shape[k] is None and was[k] != before[0][axis]
            if was[k] != now[k] or is_ahead:
                changed[axis].add(now[k])
            elif core is not None and was[k] == before[0][axis] > 1:
                kept.add(axis)
        # If the distribution does not declare its core axes, a matrix with one row for each
        # observation may feed it, and then its first axis is the one to follow.
        if core is None and own > batch > 0 and was[0] == before[0][0] != now[0]:
            changed[0].add(now[0])
    if any(len(lengths) + (axis in kept) > 1 for axis, lengths in enumerate(changed)):
        raise disagree
    return tuple(min(lengths, default=n) for lengths, n in zip(changed, after[0], strict=False))


def _parameters(rv: Variable, extra: int = 0) -> Iterator[tuple[Variable, int | None]]:
    """Each parameter, through mixtures and censoring, with its number of core axes if known."""
    op = rv.owner.op
    cores = getattr(op, "ndims_params", None)
    inputs = rv.owner.inputs if cores is None else op.dist_params(rv.owner)
    for var, core in zip(inputs, cores or [None] * len(inputs), strict=True):
        if not isinstance(var, pt.TensorVariable):
            continue
        if is_draw(var) and not var.name:
            support = var.owner.op.ndim_supp or 0
            yield from _parameters(var, extra + (0 if core is None else core - support))
        else:
            yield var, None if core is None else core + extra
