"""The model that predicts: each mask at its gained value, and room for the predictor's spread."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import (
    ModelObservedRV,
    ModelValuedVar,
    model_deterministic,
    model_free_rv,
)
from pymc.pytensorf import toposort_replace
from pytensor.graph import FunctionGraph, Variable

from bayesdrop._graph.entries import over, sources
from bayesdrop._graph.evaluation import shape_of
from bayesdrop._graph.mask import SUFFIX, is_mask, mask_mean, rates_of
from bayesdrop._graph.model_graph import mask_outputs, named_outputs, to_graph, to_model
from bayesdrop._graph.rates import thinned_variables
from bayesdrop._routes.model.dispersion import shift_of
from bayesdrop._routes.model.predictors import predictors_of
from bayesdrop._stage.calibration import Calibration, Gains, gain_factor

# The Deterministic that holds a predictor, and the free variable that is added to it.
PREDICTOR, NUDGE = "the stage's predictor ", "the stage's nudge "


def with_gains(model: pm.Model, gains: Gains, nudged: Calibration | None = None) -> pm.Model:
    """A copy with no masks, whose nodes are Deterministics at the test stage.

    Given a calibration that is `nudged`, each predictor gets a `PREDICTOR` and a `NUDGE`.
    """
    graph = to_graph(model)
    if nudged is not None:
        _add_nudges(graph, model, nudged.shifts)
    outputs = named_outputs(graph)
    for node, name in thinned_variables(model).items():
        if np.any(gains.get(node, 0.0)) and model[name] in model.free_RVs:
            _keep_in_support(graph, outputs[node].owner.inputs[0], outputs[name], model, name)
    values = []
    for name, marked in mask_outputs(graph).items():
        factor = gain_factor(gains.get(name.removesuffix(SUFFIX), 0.0), rates_of(model[name]))
        value = mask_mean(marked.owner.inputs[0]) * factor
        graph.remove_output(graph.outputs.index(marked))
        values.append((marked, marked.type.filter_variable(value.astype(marked.dtype))))
    toposort_replace(graph, [pair for pair in values if pair[0] in graph.variables], reverse=True)
    return to_model(graph, model)


def gains_of(model: pm.Model, calibration: Calibration, new: Mapping[str, Any]) -> Gains:
    """With their own gain for the entries of groups that are `new`, by dim."""
    gains: dict[str, Any] = dict(calibration.gains)
    for mask in filter(is_mask, model.free_RVs):
        node = mask.name.removesuffix(SUFFIX)
        for dim, is_new in new.items() if node in gains else ():
            if (axis := _axis_of_groups(model, mask, dim, len(is_new))) is not None:
                is_new = is_new.reshape(-1, *[1] * (mask.ndim - axis - 1))
                own = calibration.new_group_gains[node]
                gains[node] = np.where(is_new, own, np.broadcast_to(gains[node], shape_of(mask)))
    return gains


def _axis_of_groups(model: pm.Model, mask: Variable, dim: str, length: int) -> int | None:
    """By the mask's dims, or if it has none by the dim of a variable that its node thins."""
    if dims := model.named_vars_to_dims.get(mask.name):
        return list(dims).index(dim) if dim in dims else None
    thinned = sources(model.free_RVs, model[mask.name.removesuffix(SUFFIX)])
    shape = shape_of(mask)
    return shape.index(length) if length in shape and over(model, dim, thinned) else None


def _add_nudges(graph: FunctionGraph, model: pm.Model, late: Collection[str]) -> None:
    outputs = named_outputs(graph)
    masks = [var for name, var in mask_outputs(graph).items() if rates_of(model[name]).any()]
    given = [var for var in outputs.values() if isinstance(var.owner.op, ModelValuedVar)]
    shifted = [outputs[name] for name in late if name in outputs]
    predictors = {
        h: None
        for var in given
        if isinstance(var.owner.op, ModelObservedRV)
        for h in predictors_of(var.owner.inputs[0], masks, shifted, given)
    }
    for k, h in enumerate(predictors):
        users, name = list(graph.clients[h]), f"{NUDGE}{k}"
        flat = pm.Flat.dist(shape=shape_of(h))
        nudge = model_free_rv(flat, flat.type(name=name), None, name)
        graph.add_output(nudge, import_missing=True)
        graph.add_output(model_deterministic(h, f"{PREDICTOR}{k}"), import_missing=True)
        _reroute(graph, users, h.type.filter_variable((h + nudge).astype(h.dtype)))


def _keep_in_support(
    graph: FunctionGraph, thinned: Variable, plain: Variable, model: pm.Model, name: str
) -> None:
    """An entry that the gain would take past its bounds keeps its own value."""
    bounds = shift_of(model, model[name])
    if bounds is None or bounds.lower is bounds.upper is None:
        return
    lower = -np.inf if bounds.lower is None else np.asarray(bounds.lower)
    upper = np.inf if bounds.upper is None else np.asarray(bounds.upper)
    kept = pt.where((thinned > lower) & (thinned < upper), thinned, plain)
    _reroute(graph, list(graph.clients[thinned]), thinned.type.filter_variable(kept))


def _reroute(graph: FunctionGraph, users: list[Any], new: Variable) -> None:
    for node, position in users:
        graph.change_node_input(node, position, new, import_missing=True)
