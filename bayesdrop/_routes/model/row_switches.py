"""Taking rows out of the likelihood of any model, without changing the shape of anything.

Each row's log density is kept or replaced by 0, according to a vector of data. The effects of a
group that loses all its rows are then informed by their prior alone, which is their population.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import model_potential
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.evaluation import current_value, substitute
from bayesdrop._graph.interpreter import AS_WRITTEN
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._graph.model_graph import named_outputs, to_graph, to_model
from bayesdrop._tuning.folds import Fold
from bayesdrop.exceptions import UnsupportedModelError


def log_density(rv: Variable, value: Any, variables: Sequence[Variable]) -> Variable:
    """The log density of `rv` at `value`, given the model's other `variables`.

    Unlike `Model.logp` it simplifies nothing, so the graph has the same form at every rate.
    """
    given = {var: var.type() for var in variables if var is not rv}
    logp = pm.logp(substitute(rv, given), value, warn_rvs=False)
    return substitute(logp, {stand_in: var for var, stand_in in given.items()})


def observations(model: pm.Model, name: str) -> np.ndarray:
    """The data of the variable `name`, whose first axis is its rows."""
    rv = model[name]
    data = np.asarray(current_value(model.rvs_to_values[rv]))
    if data.ndim == 0 or log_density(rv, data, model.basic_RVs).ndim == 0:
        raise _inseparable(name, "it has one joint density for all its values")
    for other in model.basic_RVs + model.potentials:
        if other is not rv and rv in ancestors([other]):
            raise _inseparable(name, f"the density of {other.name!r} depends on its values too")
    return data


def check_separable(model: pm.Model, name: str, folds: Sequence[Fold]) -> None:
    """Refuse a density in which a fold's training rows can see the response of another row."""
    plain, data = without_dropout(model), observations(model, name)
    value = pt.tensor(dtype=data.dtype, shape=data.shape)
    [logp] = plain.replace_rvs_by_values([log_density(plain[name], value, plain.basic_RVs)])
    inputs = [value, *plain.value_vars]
    evaluate = pm.compile(inputs, logp, mode=AS_WRITTEN, on_unused_input="ignore")
    # Away from the prior's centre, where a coefficient of 0 would hide a dependence.
    rng, start = np.random.default_rng(0), plain.initial_point(0)
    point = [start[var.name].copy() for var in plain.value_vars]
    for values in point:
        values += (values.dtype.kind == "f") * rng.uniform(0, 0.1, values.shape).astype(
            values.dtype
        )
    with np.errstate(all="ignore"):
        own = evaluate(data, *point)
        if len(own) != len(data):
            raise _inseparable(name, f"it has {len(own)} densities for {len(data)} rows")
        for train, _ in folds:
            changed = data[rng.choice(train, len(data))]
            changed[train] = data[train]
            if not np.allclose(evaluate(changed, *point)[train], own[train], equal_nan=True):
                raise _inseparable(name, "the density of one row depends on other rows' values")


def with_rows(model: pm.Model, name: str, is_kept: Any) -> pm.Model:
    """A copy of `model` in which `name` is a Potential that counts only the rows that are kept."""
    graph = to_graph(model, frozen=True)
    outputs = named_outputs(graph)
    marked = outputs[name]
    rv, value = marked.owner.inputs
    logp = log_density(rv, value, [outputs[other.name] for other in model.basic_RVs])
    kept = pt.where(pt.shape_padright(is_kept, logp.ndim - 1), logp, 0)
    graph.remove_output(graph.outputs.index(marked))
    graph.add_output(model_potential(kept, name), import_missing=True)
    if marked in graph.variables:  # A Deterministic, such as a residual, reads the observations.
        graph.replace(marked, marked.type.filter_variable(value.astype(marked.dtype)))
    return to_model(graph, model)


def _inseparable(name: str, why: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"`cv` needs a likelihood that separates by row, and that of {name!r} does not: {why}. "
        "Write it as one density for each row, given latent variables or earlier rows."
    )
