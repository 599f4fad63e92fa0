"""One observed variable's rows at the test stage, on arrays of draws.

Its graphs are interpreted, since compiling them would cost more than the correction itself.
"""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import cache
from math import prod
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.model.fgraph import ModelObservedRV
from pytensor.graph import Variable
from pytensor.graph.traversal import explicit_graph_inputs

from bayesdrop._graph.density import without_checks
from bayesdrop._graph.evaluation import current_value, shape_of, shapes_of, substitute
from bayesdrop._graph.mask import SUFFIX
from bayesdrop._graph.model_graph import named_outputs
from bayesdrop._graph.plan import Plan, expected_logp
from bayesdrop._graph.weighted import row_weights
from bayesdrop._numerics.rounding import are_whole
from bayesdrop._routes.model.dispersion import total_size_factor, unscaled
from bayesdrop._routes.model.over_draws import over_draws
from bayesdrop._routes.model.predictors import predictors_of
from bayesdrop._stage.calibration import Draws, Gains, gain_factor
from bayesdrop._stage.weights import one_copy

_MASKS = 16  # for a term with no exact expectation; only the weights depend on them
_MOST_OUTPUTS = 200


class ModelRows:
    """The predictors end before the variables `late`, which the stage will shift."""

    def __init__(self, plan: Plan, name: str, late: Collection[str]) -> None:
        density, outputs = plan.density, named_outputs(plan.density.graph)
        self.name, self._plan, self._masks = name, plan, list(density.affine.masks.values())
        self._data = {
            key: pt.constant(np.asarray(current_value(var.owner.inputs[1]), var.dtype))
            for key, var in outputs.items()
            if isinstance(var.owner.op, ModelObservedRV)
        }
        rv = unscaled(substitute(outputs[name].owner.inputs[0], density._cuts))
        shifted = [var for var in density.parents if var.name in late]
        self._shape = shape_of(self._logp(rv))
        predictors = predictors_of(rv, density.affine.masks, shifted, ())
        predictors = predictors if self._are_by_row(predictors) else []
        self._inputs = [
            pt.tensor(f"predictor {k}", dtype=h.dtype, shape=shape)
            for k, (h, shape) in enumerate(zip(predictors, shapes_of(predictors), strict=True))
        ]
        cuts = {h: h.type.filter_variable(v) for h, v in zip(predictors, self._inputs, strict=True)}
        logp = self._logp(substitute(rv, cuts))
        self.reads = self._variables([logp])
        self.sets_predictor = self._variables(predictors)
        self._predictors = cache(lambda: over_draws([self._on_data(h) for h in predictors]))
        self._density = cache(lambda: over_draws([logp]))
        self._expected = cache(lambda: over_draws([self._expected_graph(rv)]))
        weights = row_weights(density.model[name])
        self.counts = np.ones(prod(self._shape)) if weights is None else weights
        self.removed = one_copy(self.counts, are_whole(self.counts))
        self._fitted_counts = self.counts

    def only(self, rows: Any) -> Self:
        """With no weight on any but these, which are places along the first axis."""
        is_kept = np.zeros(self._shape, bool)
        is_kept[rows] = True
        some = copy(self)
        some.counts, some.removed = self.counts * is_kept.ravel(), self.removed * is_kept.ravel()
        return some

    def expected(self, draws: Draws) -> NDArray:
        return self._at(self._expected(), draws, {})[0] / self._fitted_counts

    def predictor(self, draws: Draws, gains: Gains) -> NDArray:
        shape = len(next(iter(draws.values()))), len(self.counts)
        if not self._inputs:
            return np.zeros((*shape, 0))
        found = self._at(self._predictors(), draws, gains)
        return np.concatenate([h.reshape(*shape, -1) for h in found], axis=2)

    def log_density(self, predictor: NDArray, draws: Draws, gains: Gains) -> NDArray:
        given, start = dict(draws), 0
        for var in self._inputs:
            stop = start + prod(var.type.shape) // len(self.counts)
            given[var.name] = predictor[..., start:stop].reshape(-1, *var.type.shape)
            start = stop
        return self._at(self._density(), given, gains, len(predictor))[0]

    def _at(
        self, function: Callable[..., Any], draws: Draws, gains: Gains, count: int = 0
    ) -> list[NDArray]:
        count = count or len(next(iter(draws.values())))
        found = function({**draws, **mask_values(self._masks, gains, count)}, count)
        return [values.reshape(count, -1) for values in found]

    def _logp(self, rv: Variable) -> Variable:
        return self._on_data(without_checks(pm.logp(rv, self._data[self.name], warn_rvs=False)))

    def _expected_graph(self, rv: Variable) -> Variable:
        """What each row put into the fit."""
        for term in self._plan.density.terms:
            if term.name == self.name:
                logp = expected_logp(term, self._plan.expectations[term.name], _MASKS)
                return without_checks(self._on_data(logp))
        model = self._plan.density.model
        weights = self._fitted_counts.reshape(self._shape)
        return self._logp(rv) * weights * total_size_factor(model[self.name])

    def _on_data(self, graph: Variable) -> Variable:
        observed = (var for var in explicit_graph_inputs([graph]) if var.name in self._data)
        return substitute(graph, {var: self._data[var.name] for var in observed})

    def _variables(self, graphs: Sequence[Variable]) -> list[str]:
        """The free variables that they read, less the masks."""
        others = {*self._data, *(var.name for var in self._inputs), *(m.name for m in self._masks)}
        return sorted({var.name for var in explicit_graph_inputs(graphs)} - others)

    def _are_by_row(self, predictors: Sequence[Variable]) -> bool:
        shapes, axes = shapes_of(predictors), len(self._shape)
        outputs = sum(prod(shape[axes:]) for shape in shapes)
        return (
            axes > 0 and outputs <= _MOST_OUTPUTS and all(s[:axes] == self._shape for s in shapes)
        )


def mask_values(masks: Sequence[Any], gains: Gains, count: int) -> dict[str, NDArray]:
    """Each mask at the test stage, as so many equal draws."""
    values = {}
    for mask in masks:
        gain = gains.get(mask.name.removesuffix(SUFFIX), 0.0)
        value = (1 - mask.rates) * gain_factor(gain, mask.rates)
        values[mask.name] = np.broadcast_to(value, (count, *mask.rates.shape))
    return values
