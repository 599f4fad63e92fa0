"""Putting new data into a copy of a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.fg import Output
from pytensor.graph.traversal import ancestors, toposort

from bayesdrop._graph.entries import axis_of, distribution_parameters, over, sources
from bayesdrop._graph.evaluation import current_value, shape_of, shapes_of, substitute
from bayesdrop._graph.indices import check_indices
from bayesdrop._graph.mask import parameters_of
from bayesdrop._graph.model_graph import named_outputs, to_graph, to_model
from bayesdrop._numerics.labels import places_of
from bayesdrop._workflow.matching import Coords
from bayesdrop._workflow.new_groups import follow_groups


def with_data(model: pm.Model, data: Mapping[str, np.ndarray], coords: Coords) -> pm.Model:
    """A copy of `model` on `matched` data, whose observed variables take the size they imply."""
    changed = to_model(to_graph(model), model)
    groups = [dim for dim in coords if over(model, dim, parameters_of(model))]
    for dim in coords.keys() - groups:
        is_used = over(model, dim, model.observed_RVs + model.data_vars)
        if not is_used and places_of(coords[dim], model.coords[dim] or ()) is not None:
            raise ValueError(
                f"`coords`: no free variable, data or observed variable has the dim {dim!r}. To "
                f"predict other groups, declare their effects with dims={dim!r}."
            )
    for dim in groups:
        _resize_dim(changed, dim, len(coords[dim]), coords)
    arrays = dict(data)
    for dim in groups:
        arrays |= _relabelled(model, dim, coords[dim], arrays, data)
    for name, values in arrays.items():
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


def given_observed_parents(model: pm.Model) -> pm.Model:
    """`model`, in which an observed variable that feeds another does so by its observations."""
    parents = [
        rv
        for rv in model.observed_RVs
        if any(sources([rv], other) for other in model.observed_RVs if other is not rv)
    ]
    if not parents:
        return model
    graph = to_graph(model)
    for marked in (named_outputs(graph)[rv.name] for rv in parents):
        observed = marked.type.filter_variable(marked.owner.inputs[1].astype(marked.dtype))
        for node, position in list(graph.clients[marked]):
            if not isinstance(node.op, Output):
                graph.change_node_input(node, position, observed)
    return to_model(graph, model)


def _relabelled(
    model: pm.Model, dim: str, labels: Sequence[Any], arrays: dict[str, Any], given: Mapping
) -> dict[str, np.ndarray]:
    """The groups' own data in the order of `labels`. Nothing else may keep to the old order."""
    known = model.coords[dim] or range(int(current_value(model.dim_lengths[dim])))
    if (places := places_of(labels, known)) is None:
        return {}
    entries = follow_groups(model, dim, labels, known)
    labelled = over(model, dim, model.data_vars)
    renewed = {*labelled, *(model[name] for name in given)}
    is_appended = np.array_equal(places[: len(known)], range(min(len(known), len(places))))
    for index in () if is_appended else entries.indices:
        if renewed.isdisjoint(ancestors([index])):
            raise ValueError(
                f"`coords` change the labels of {dim!r}, but {_described(model, index)} still "
                "picks groups by their old positions. Hold each row's group in a pm.Data, and "
                "pass it in `data` as positions among the new labels."
            )
    for var in entries.companions:
        # A mask takes its size from what it thins, and so needs no dims of its own.
        roots = ancestors([var], [*parameters_of(model), *model.observed_RVs])
        if {*renewed, model.dim_lengths[dim]}.isdisjoint(roots):
            raise ValueError(
                f"`coords` change the labels of {dim!r}, but {_described(model, var)} has a value "
                f"for each of the old ones. Declare it with dims={dim!r} and no `shape`, and data "
                "with pm.Data."
            )
    used, moved = set(ancestors(model.basic_RVs)), {}
    for var in (var for var in labelled if var.name not in given):
        if places.min() < 0 and var in used:
            raise ValueError(
                f"`data` must give {var.name!r} for each label of {dim!r}, since some are new."
            )
        old = arrays.get(var.name, current_value(var))
        moved[var.name] = old.take(places, axis_of(model, var, dim))
    return moved


def _described(model: pm.Model, var: Variable) -> str:
    named = sources(model.data_vars + model.free_RVs, var)
    shaped = [other for other in named if other.ndim >= min(var.ndim, 1)]
    return " and ".join(repr(other.name) for other in shaped) or "a constant of the model"


def _follow(graph: Any, old: Variable, new: Variable) -> None:
    if old not in graph.variables:
        return
    if not old.type.is_super(new.type):
        raise ValueError(
            f"{old.name!r} would change in size, but other variables depend on it. Declare it "
            "with dims, or with its observations in a pm.Data."
        )
    graph.replace(old, new)


def _resize_dim(model: pm.Model, dim: str, length: int, coords: Coords) -> None:
    if dim in coords:
        if len(labels := coords[dim]) != length:
            raise ValueError(f"`coords`: {dim!r} has {len(labels)} labels for {length} values.")
        model.coords[dim] = tuple(labels)
    elif len(model.coords[dim] or ()) != length:
        # With no labels, no draws are taken for those of the entries that now have their numbers.
        model.coords[dim] = None
    # Any other length is the shape of the data that first named the dim.
    if isinstance(model.dim_lengths[dim], SharedVariable):
        model.dim_lengths[dim].set_value(length)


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
    parameters = [list(distribution_parameters(rv)) for rv in (old, new)]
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
