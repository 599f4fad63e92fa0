"""Drawing the effects of new groups from their population, given each draw's parents."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph import Variable
from pytensor.graph.traversal import explicit_graph_inputs, toposort
from pytensor.tensor.random.basic import NormalRV
from scipy import special

from bayesdrop._graph.entries import axis_of, over
from bayesdrop._graph.evaluation import joint_shape, shape_of, substitute
from bayesdrop._graph.interpreter import AS_WRITTEN
from bayesdrop._routes.model.over_draws import over_draws
from bayesdrop._stage.calibration import Draws, Move

# For each dim that has new groups, which of its labels they are.
type NewGroups = Mapping[str, np.ndarray]
type Sampler = Callable[[Draws, np.random.Generator], NDArray]


class Population:
    """Of the fitted variables with these `names`."""

    def __init__(self, model: pm.Model, names: Collection[str]) -> None:
        self._model, self._samplers = model, dict[str, Sampler]()
        variables = [model[name] for name in names]
        self._stand_ins = {rv: rv.type(rv.name) for rv in variables}
        outputs = (out for node in toposort(variables) for out in node.outputs)
        self._parents_first = [rv for rv in outputs if rv in self._stand_ins]

    def with_new_groups(
        self, draws: Draws, new: NewGroups, moves: Move, rng: np.random.Generator
    ) -> dict[str, NDArray]:
        """A new entry is drawn from its prior, and then takes its variable's move."""
        found = dict(draws)
        for rv in self._parents_first:
            is_new = _is_new(self._model, rv, new)
            if is_new.any():
                fresh = self._sampler(rv)(found, rng) + moves.get(rv.name, 0)
                found[rv.name] = np.where(is_new, fresh, found[rv.name]).astype(rv.dtype)
        return found

    def deviations(self, name: str, draws: Draws) -> NDArray:
        """Of a normal variable from its prior's mean."""
        mean, _ = self._normal_parameters(self._model[name])(draws, len(draws[name]))
        return draws[name] - mean

    def _sampler(self, rv: Variable) -> Sampler:
        if rv.name not in self._samplers:
            self._samplers[rv.name] = self._stratified(rv) if is_normal(rv) else self._looped(rv)
        return self._samplers[rv.name]

    def _normal_parameters(self, rv: Variable) -> Callable[..., list[NDArray]]:
        parameters = (pt.broadcast_to(p, shape_of(rv)) for p in rv.owner.op.dist_params(rv.owner))
        graphs = [substitute(parameter, self._stand_ins) for parameter in parameters]
        functions = [over_draws([graph]) for graph in graphs]
        return lambda draws, count: [function(draws, count)[0] for function in functions]

    def _stratified(self, rv: Variable) -> Sampler:
        """Each entry's draws fill the normal's quantiles evenly, so no tail is missed by chance."""
        parameters = self._normal_parameters(rv)

        def sample(draws: Draws, rng: np.random.Generator) -> NDArray:
            count = len(draws[rv.name])
            mean, sd = parameters(draws, count)
            ranks = np.tile(np.arange(count), (mean[0].size, 1))
            shares = (rng.permuted(ranks, axis=1) + rng.random(ranks.shape)) / count
            return mean + sd * special.ndtri(shares).T.reshape(mean.shape)

        return sample

    def _looped(self, rv: Variable) -> Sampler:
        graph = substitute(rv, {var: own for var, own in self._stand_ins.items() if var is not rv})
        inputs = list(explicit_graph_inputs([graph]))

        def sample(draws: Draws, rng: np.random.Generator) -> NDArray:
            # Run a few thousand times only, so NumPy beats waiting for numba.
            function = pm.compile(inputs, graph, int(rng.integers(2**62)), mode=AS_WRITTEN)
            arrays = [draws[var.name].astype(var.dtype) for var in inputs]
            count = len(draws[rv.name])
            return np.array([function(*(each[s] for each in arrays)) for s in range(count)])

        return sample


def is_normal(rv: Variable) -> bool:
    return isinstance(rv.owner.op, NormalRV)


def with_typical_groups(draws: Draws, model: pm.Model, new: NewGroups, fitted: Draws) -> Draws:
    """With each new group at the mean of the `fitted` ones, and so free of their sd."""
    typical = dict(draws)
    for name, values in draws.items():
        for dim in (dim for dim in new if over(model, dim, [model[name]])):
            mean = fitted[name].mean(axis=1 + axis_of(model, model[name], dim), keepdims=True)
            if joint_shape(mean.shape, values.shape) != values.shape:
                mean = fitted[name].mean(axis=tuple(range(1, values.ndim)), keepdims=True)
            is_new = _is_new(model, model[name], {dim: new[dim]})
            typical[name] = np.where(is_new, mean, typical[name]).astype(values.dtype)
    return typical


def _is_new(model: pm.Model, rv: Variable, new: NewGroups) -> np.ndarray:
    """It broadcasts against `rv`."""
    is_new = np.zeros((), bool)
    for dim in (dim for dim in new if over(model, dim, [rv])):
        is_new = is_new | new[dim].reshape(-1, *[1] * (rv.ndim - axis_of(model, rv, dim) - 1))
    return is_new
