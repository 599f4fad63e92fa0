"""Model in, new model out: adding dropout nodes, removing them, and letting data teach them."""

from collections.abc import Collection, Mapping
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import ModelDeterministic, ModelVar, model_free_rv
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.fg import Output
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import tensor_copy

from bayesdrop._graph.evaluation import shape_of
from bayesdrop._graph.mark import present_and_removed_nodes
from bayesdrop._graph.mask import is_mask, mask_mean, rates_of
from bayesdrop._graph.model_graph import (
    mask_outputs,
    named_outputs,
    remove_nodes,
    resolve_model,
    to_graph,
    to_model,
)
from bayesdrop._graph.node import Dropout
from bayesdrop._graph.provenance import Provenance, set_provenance


def without_dropout(model: pm.Model | None = None) -> pm.Model:
    """Return the model that predicts, in which every mask takes its mean.

    This is called the test stage. With the default ``rescale=True`` it is the model as it would
    be written without the dropout nodes.

    Parameters
    ----------
    model : pm.Model, optional
        A model with dropout nodes; the enclosing one by default. It is not changed.

    Returns
    -------
    pm.Model
        A copy without the masks and the thinned variables. Its data can still be set.

    See Also
    --------
    predict : Draw predictions from this model.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3), observed=1.0)
    >>> sorted(bd.without_dropout(model).named_vars)
    ['w', 'y']
    """
    model = resolve_model(model)
    graph = to_graph(model)
    remove_nodes(graph)
    test_stage = to_model(graph, model)
    set_provenance(test_stage, Provenance(removed_nodes=present_and_removed_nodes(model)))
    return test_stage


def learn_masks(model: pm.Model | None = None) -> pm.Model:
    """Return the standard Bayesian reading of a model, in which data do teach the masks.

    The data then decide which weights to keep, so this is a spike-and-slab model and not dropout.
    It is here for comparison and teaching.

    Parameters
    ----------
    model : pm.Model, optional
        A model with dropout nodes; the enclosing one by default. It is not changed.

    Returns
    -------
    pm.Model
        A copy whose masks are ordinary Bernoulli or Normal variables, for `pm.sample`.

    See Also
    --------
    average_masks : The dropout reading of the same model.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3), observed=1.0)
    >>> [rv.name for rv in bd.learn_masks(model).discrete_value_vars]
    ['w_tilde_mask']
    """
    model = resolve_model(model)
    graph = to_graph(model)
    for name, marked in mask_outputs(graph).items():
        mask = marked.owner.inputs[0]
        _, size, rate = mask.owner.inputs
        varies = rates_of(model[name]) > 0
        rv = mask.owner.op.law.distribution(pm, rate, size)
        learnt = model_free_rv(rv, rv.type(name=name), None, name, *marked.owner.op.dims)
        graph.remove_output(graph.outputs.index(marked))
        graph.add_output(learnt, import_missing=True)
        graph.replace(marked, pt.where(varies, learnt.astype(mask.dtype), mask_mean(mask)))
    return to_model(graph, model)


def add_dropout(model: pm.Model | None, rates: Mapping[str, Any]) -> pm.Model:
    """Return a copy of a model with a dropout node after each named variable.

    Parameters
    ----------
    model : pm.Model or None
        The model; None means the enclosing one. It is not changed.
    rates : dict
        Each key names a free variable or a Deterministic. Its value is the rate, or a dict of
        `Dropout`'s arguments. In such a dict, `center` and `rate` may name variables of the model.
        Without a `center`, a group effect drops to its parent and anything else to 0.

    Returns
    -------
    pm.Model
        A copy in which everything that used ``w`` uses ``w_tilde``.

    Raises
    ------
    ValueError
        If a name is not in the model, is that of a discrete variable or of an unused alias, or if
        `Dropout` refuses the arguments.

    See Also
    --------
    Dropout : The node, and its arguments.
    without_dropout : Take the nodes out again.

    Notes
    -----
    Naming a Deterministic thins whatever uses that Deterministic. Anything that uses its expression
    directly is not thinned, unless nothing uses the Deterministic itself.

    A `pymc.dims` model is returned as an ordinary one with the same names, dims and density, as it
    is by `average_masks`, `without_dropout` and `learn_masks`. `DropoutStep` needs that form, which
    ``add_dropout(model, {})`` gives without adding a node.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu")
    ...     y = pm.Normal("y", pm.Normal("a", mu, shape=2), observed=[0.5, 1.0])
    >>> "a_tilde" in bd.add_dropout(model, {"a": 0.1}).named_vars
    True
    """
    model = resolve_model(model)
    if not isinstance(rates, Mapping):
        raise TypeError(f"`rates` must map names to rates, as in {{'w': 0.3}}; got {rates!r}.")
    extended = _with_distinct_aliases(model, rates)
    for name, spec in rates.items():
        _append_node(extended, name, dict(spec) if isinstance(spec, Mapping) else {"rate": spec})

    graph = to_graph(extended)
    outputs = named_outputs(graph)
    original = set(ancestors([outputs[name] for name in model.named_vars]))
    for name in rates:
        _reroute(graph, name, outputs[name], outputs[f"{name}_tilde"].owner.inputs[0], original)
    return to_model(graph, model)


def _with_distinct_aliases(model: pm.Model, names: Collection[str]) -> pm.Model:
    """A copy in which a Deterministic's users stay apart from the users of what it names."""
    graph = to_graph(model, inlined=True)
    for name, marked in named_outputs(graph).items():
        if not isinstance(marked.owner.op, ModelDeterministic):
            continue
        inner = marked.owner.inputs[0]
        is_alias = isinstance(inner.owner_op, ModelVar)
        is_used = any(not isinstance(node.op, Output) for node, _ in graph.clients[marked])
        if is_used and (is_alias or len(graph.clients[inner]) > 1):
            graph.change_node_input(marked.owner, 0, tensor_copy(inner))
        elif is_alias and not is_used and name in names:
            raise ValueError(
                f"Nothing uses {name!r} itself, so a node on it would thin nothing. Name "
                f"{inner.owner.op.name!r}, which it records, in `rates`."
            )
    return to_model(graph, model)


def _append_node(model: pm.Model, name: str, arguments: dict[str, Any]) -> None:
    choices = [var.name for var in model.free_RVs + model.deterministics if not is_mask(var)]
    if name not in choices:
        raise ValueError(f"`rates`: {name!r} is no free variable or Deterministic. Use {choices}.")
    if "rate" not in arguments:
        raise ValueError(f"`rates`: the entry for {name!r} needs a 'rate'.")
    for key, value in arguments.items():
        if key in ("center", "rate") and isinstance(value, str | Variable):
            other = value if isinstance(value, str) else value.name
            if other not in model.named_vars:
                raise ValueError(
                    f"`{key}` of {name!r} must be numbers or one of {list(model.named_vars)}; "
                    f"got {value!r}."
                )
            arguments[key] = model[other]
    with model:
        thinned = Dropout(f"{name}_tilde", model[name], **arguments)
    if shape_of(thinned) != shape_of(model[name]):
        raise ValueError(f"The mask and `center` of {name!r} must not enlarge its shape.")


def _reroute(
    graph: FunctionGraph, name: str, marked: Variable, thinned: Variable, original: set[Variable]
) -> None:
    """Feed `thinned` to whatever used the variable in the original model."""
    # A Deterministic's marker is a side branch, and its users read what is inside.
    source = marked.owner.inputs[0] if isinstance(marked.owner.op, ModelDeterministic) else marked
    feeding = set(ancestors([thinned]))
    users = [
        (node, position)
        for node, position in graph.clients[source]
        if not isinstance(node.op, Output) and node is not marked.owner
        if node.outputs[0] not in feeding and not original.isdisjoint(node.outputs)
    ]
    if source.dtype != thinned.dtype and not source.dtype.startswith("float"):
        raise ValueError(f"`rates`: {name!r} is discrete, and a thinned value would not be.")
    for node, position in users:
        graph.change_node_input(
            node, position, source.type.filter_variable(thinned.astype(source.dtype))
        )
