"""Models as graphs and back, keeping what PyMC's own round trip refuses."""

import warnings
from collections.abc import Iterable
from typing import Any

import pymc as pm
from pymc.model.fgraph import (
    ModelDeterministic,
    ModelFreeRV,
    ModelVar,
    fgraph_from_model,
    model_from_fgraph,
)
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc.pytensorf import toposort_replace
from pytensor.compile import view_op
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.traversal import ancestors

from bayesdrop._compat.pymc import without_initvals
from bayesdrop._graph.evaluation import current_value
from bayesdrop._graph.mask import SUFFIX, is_mask, mask_mean


def resolve_model(model: pm.Model | None) -> pm.Model:
    """`model`, or that of the enclosing ``with`` block; for `pymc.dims`, its ordinary twin."""
    if model is not None and not isinstance(model, pm.Model):
        raise TypeError(f"`model` must be a pm.Model; got {type(model).__name__}.")
    model = pm.modelcontext(model)
    lowering = lowering_of(model, model.named_vars.values())
    return model if lowering is None else lowering.model


def lowering_of(model: pm.Model, values: Iterable[Any]) -> Any:
    """The model's `Lowering`, if any of the values is built from variables with named dims."""
    variables = [value for value in values if isinstance(value, Variable)]
    if not any(hasattr(var.type, "dims") for var in ancestors(variables)):
        return None
    # Importing `pymc.dims` adds rewrites to every model's density, so only its users pay for it.
    from bayesdrop._graph.lowering import Lowering

    return Lowering(model.root)


def to_graph(model: pm.Model, *, frozen: bool = False, inlined: bool = False) -> FunctionGraph:
    """A copy of `model` as a graph, with data and dims as constants if `frozen`.

    A Deterministic's marker is a side branch, unless `inlined` puts it before its users.
    """
    bare = without_initvals(model)
    with warnings.catch_warnings():
        # The GP's own model is left alone, and `predict` refuses a GP that strays into a copy.
        warnings.filterwarnings("ignore", "Detected variables likely created by GP objects")
        return fgraph_from_model(freeze_dims_and_data(bare) if frozen else bare, inlined)[0]


def to_model(graph: FunctionGraph, original: pm.Model) -> pm.Model:
    """Turn `graph`, which this consumes, into a model with the settings of `original`."""
    _separate_namesakes(graph)
    model = model_from_fgraph(graph, mutate_fgraph=True)
    model.check_bounds = original.check_bounds
    # The graph lists variables in an order of its own, which differs from one copy to the next.
    listed = [*original.free_RVs, *original.observed_RVs, *original.deterministics]
    place = {var.name: k for k, var in enumerate(listed)}
    for variables in (model.free_RVs, model.observed_RVs, model.deterministics):
        variables.sort(key=lambda var: place.get(var.name, len(place)))
    for rv, initval in original.rvs_to_initial_values.items():
        if initval is not None and rv.name in model.named_vars:
            value: Any = current_value(initval) if isinstance(initval, Variable) else initval
            model.set_initval(model[rv.name], value)
    return model


def _separate_namesakes(graph: FunctionGraph) -> None:
    """PyMC would give one variable two names, where a Deterministic only renames another."""
    markers = [node for node in graph.toposort() if isinstance(node.op, ModelVar)]
    named = {node.inputs[0] for node in markers if not isinstance(node.op, ModelDeterministic)}
    for node in markers:
        if isinstance(node.op, ModelDeterministic):
            inner = node.inputs[0]
            if inner in named or isinstance(inner.owner_op, ModelVar):
                graph.change_node_input(node, 0, view_op(inner))
            named.add(inner)


def named_outputs(graph: FunctionGraph) -> dict[str, Variable]:
    """The model's variables by name, each inside the marker that says what it is."""
    return {var.owner.op.name: var for var in graph.outputs if isinstance(var.owner_op, ModelVar)}


def mask_outputs(graph: FunctionGraph) -> dict[str, Variable]:
    return {
        name: var
        for name, var in named_outputs(graph).items()
        if isinstance(var.owner.op, ModelFreeRV) and is_mask(var.owner.inputs[0])
    }


def remove_nodes(graph: FunctionGraph) -> None:
    """Put every mask at its mean, and take it and its thinned variable out of the model."""
    masks = mask_outputs(graph)
    gone = {*masks, *(name.removesuffix(SUFFIX) for name in masks)}
    for name, var in named_outputs(graph).items():
        if name in gone:
            graph.remove_output(graph.outputs.index(var))
    means = [(var, mask_mean(var.owner.inputs[0])) for var in masks.values()]
    toposort_replace(graph, [pair for pair in means if pair[0] in graph.variables], reverse=True)
