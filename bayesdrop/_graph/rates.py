"""A model's rates as dials: which entries of which node a name means, and a copy at other rates."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.model.fgraph import ModelDeterministic
from pytensor import scalar as ps
from pytensor.compile import ViewOp
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle

from bayesdrop._graph.evaluation import downstream, is_elemwise, shape_of
from bayesdrop._graph.mask import SUFFIX, MaskRV, is_mask, rates_of
from bayesdrop._graph.model_edits import add_dropout
from bayesdrop._graph.model_graph import named_outputs, to_graph, to_model


class Part(NamedTuple):
    node: str
    entries: NDArray  # booleans, which broadcast against its mask


class Dials:
    """The rates that the `names` stand for. None stands for every node.

    A name is that of a node or of the variable that it thins, with labels in brackets for some of
    its entries. A variable that has no node gets one.
    """

    def __init__(self, model: pm.Model, names: Collection[str | None]) -> None:
        wanted = {name: _split(model, name) for name in names if name is not None}
        nodes = {variable: _node_of(model, variable) for variable, _ in wanted.values()}
        bare = [variable for variable, node in nodes.items() if node is None]
        self._model = model = add_dropout(model, dict.fromkeys(bare, 0.0))
        self._own = rates_by_node(model)
        if not self._own:
            raise ValueError(
                "The model has no dropout node. Name the variables that are to have one, as in "
                "rates={'w': [0, 0.1, 0.3]}."
            )
        self._parts: dict[str | None, list[Part]] = {}
        if None in names:
            self._parts[None] = [Part(node, np.array(True)) for node in self._own]
        for name, (variable, labels) in wanted.items():
            node = nodes[variable] or f"{variable}_tilde"
            entries = _entries(model, node, labels, name) if labels else np.array(True)
            for other, [part, *_] in self._parts.items():
                if part.node == node and (part.entries & entries).any():
                    raise ValueError(f"`rates`: {other!r} and {name!r} name the same entries.")
            self._parts[name] = [Part(node, entries)]

    def at(self, rates: Mapping[str | None, float]) -> pm.Model:
        """A copy of the model. Entries whose rates differ keep their proportions to the highest."""
        changed: dict[str, NDArray] = {}
        for name, rate in rates.items():
            for node, entries in self._parts[name]:
                own = changed.get(node, self._own[node])
                highest = np.max(own * entries)
                changed[node] = np.where(entries, rate * (own / highest) if highest else rate, own)
        return _with_rates(self._model, changed)

    def untouched(self) -> dict[str, Any]:
        """The rates of the nodes that no name reaches."""
        reached = {part.node for parts in self._parts.values() for part in parts}
        return {node: rate for node, rate in self._own.items() if node not in reached}


def rates_by_node(model: pm.Model) -> dict[str, Any]:
    """A float, or an array where a node has a rate for each entry."""
    found = {m.name.removesuffix(SUFFIX): rates_of(m) for m in filter(is_mask, model.free_RVs)}
    return {node: rate.copy() if rate.ndim else float(rate) for node, rate in found.items()}


def thinned_variables(model: pm.Model) -> dict[str, str]:
    """For each node that thins a variable of the model, that variable's name."""
    outputs = named_outputs(to_graph(model))
    names = {_bare(outputs[var.name]): var.name for var in model.deterministics + model.free_RVs}
    thinned = {node: _thinned_by(outputs, node) for node in rates_by_node(model)}
    return {node: names[var] for node, var in thinned.items() if var in names}


def _with_rates(model: pm.Model, rates: Mapping[str, NDArray]) -> pm.Model:
    graph = to_graph(model)
    outputs, former = named_outputs(graph), set()
    for node, value in rates.items():
        marked, rate = outputs[node + SUFFIX], pt.constant(value, dtype="float64")
        old = marked.owner.inputs[0].owner
        mask = MaskRV.rv_op(rate, noise=old.op.noise, size=old.inputs[1], rng=old.inputs[0])
        mask.owner.op.found_parent = old.op.found_parent
        former |= set(ancestors([old.inputs[2]]))
        inside = set(ancestors([outputs[node]]))
        for user in [user.outputs[0] for user, _ in graph.clients[marked] if user.outputs]:
            if user in inside and is_elemwise(user, ps.TrueDiv):  # m/p
                quotient = user.type.filter_variable(marked / (1.0 - rate))
                graph.replace(user, quotient, import_missing=True)
        graph.change_node_input(marked.owner, 0, mask, import_missing=True)
    # A pm.Data that held a rate, and that nothing reads now, would seem to set it still.
    for var in (outputs[each.name] for each in model.data_vars):
        if (data := var.owner.inputs[0]) in former and len(graph.clients[data]) == 1:
            graph.remove_output(graph.outputs.index(var))
    return to_model(graph, model)


def _split(model: pm.Model, name: Any) -> tuple[str, str]:
    """``"b[:, slope]"`` as the variable, and what is in the brackets."""
    if not isinstance(name, str):
        raise TypeError(f"The keys of `rates` must be names, such as 'w' or 'b[x]'; got {name!r}.")
    if name in model.named_vars or not (found := re.fullmatch(r"(.+?)\[(.+)\]", name)):
        return name, ""
    return found[1], found[2]


def _node_of(model: pm.Model, name: str) -> str | None:
    """The node that has this name, or that thins the variable which has."""
    nodes = list(rates_by_node(model))
    if name in nodes:
        return name
    if name not in model.named_vars:
        return None
    outputs = named_outputs(to_graph(model))
    thinning = [node for node in nodes if _thinned_by(outputs, node) is _bare(outputs[name])]
    if len(thinning) > 1:
        raise ValueError(f"`rates`: {name!r} is thinned by the nodes {thinning}. Name those.")
    return thinning[0] if thinning else f"{name}_tilde" if f"{name}_tilde" in nodes else None


def _thinned_by(outputs: Mapping[str, Variable], node: str) -> Variable:
    """The x of x·m/p, or of center + (x − center)·m/p."""
    thinned = _bare(outputs[node])
    masked = downstream([outputs[node + SUFFIX]], [thinned])
    if has_center := is_elemwise(thinned, ps.Add):
        thinned = _bare(next(var for var in thinned.owner.inputs if var in masked))
    x = _bare(thinned.owner.inputs[0])
    return _bare(x.owner.inputs[0]) if has_center else x


def _bare(var: Variable) -> Variable:
    """Without what only names or pads it."""
    while isinstance(var.owner_op, ModelDeterministic | ViewOp) or (
        is_elemwise(var, ps.Identity, ps.Cast)
        or (isinstance(var.owner_op, DimShuffle) and not var.owner_op.is_transpose)
    ):
        var = var.owner.inputs[0]
    return var


def _entries(model: pm.Model, node: str, text: str, name: str) -> NDArray:
    """Of length 1 along every axis that is taken whole, so that the groups may change in number."""
    shape = shape_of(model[node + SUFFIX])
    dims = model.named_vars_to_dims.get(node + SUFFIX) or [None] * len(shape)
    axes = [
        list(map(str, model.coords.get(dim) or range(length)))
        for dim, length in zip(dims, shape, strict=True)
    ]
    picks = [pick.strip() for pick in text.split(",")]
    if sum(text in axis for axis in axes) == 1:
        picks = [text if text in axis else ":" for axis in axes]
    if len(picks) != len(axes) or any(p not in (":", *a) for p, a in zip(picks, axes, strict=True)):
        shown = [axis if len(axis) <= 6 else [*axis[:5], "..."] for axis in axes]
        raise ValueError(
            f"`rates`: {name!r} must give a label that one axis of the mask of {node!r} has, or a "
            f"label or ':' for each axis. Their labels are {shown}."
        )
    entries = np.ones([1] * len(axes), bool)
    for k, (pick, axis) in enumerate(zip(picks, axes, strict=True)):
        if pick != ":":
            entries = entries & (np.array(axis) == pick).reshape(-1, *[1] * (len(axes) - k - 1))
    return entries
