"""A PyMC model's test stage on arrays of draws: each row's log density, and the noise's shifts.

Its graphs are interpreted, since compiling them would cost more than the correction itself.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.model.fgraph import ModelObservedRV
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, explicit_graph_inputs

from bayesdrop._graph.density import without_checks
from bayesdrop._graph.evaluation import current_value, shape_of, substitute
from bayesdrop._graph.model_graph import named_outputs
from bayesdrop._graph.plan import Plan, expected_logp
from bayesdrop._graph.weighted import row_weights
from bayesdrop._numerics.rounding import are_whole
from bayesdrop._workflow.calibration import (
    Calibration,
    Draws,
    HeldOut,
    by_weights,
    fit_shifts,
    one_copy,
    thinned,
)
from bayesdrop._workflow.dispersion import (
    Dispersions,
    additive_location,
    find_dispersions,
    unscaled,
)
from bayesdrop._workflow.over_draws import over_draws, staged

_MASKS = 16  # for a term with no exact expectation; only the weights depend on them
_VALUE = "its value"  # the name of an input that no variable has


class ModelStage:
    """`draws`, of every free variable but the masks, show which variables set the dispersion."""

    def __init__(self, plan: Plan, draws: Draws, found: Dispersions | None = None) -> None:
        self._plan, density = plan, plan.density
        self._model, self._terms = density.model, {term.name: term for term in density.terms}
        self._observed, self._data = {}, {}
        for name, var in named_outputs(density.graph).items():
            if isinstance(var.owner.op, ModelObservedRV):
                self._observed[name] = unscaled(substitute(var.owner.inputs[0], density._cuts))
                self._data[name] = np.asarray(current_value(var.owner.inputs[1]), var.dtype)
        self.shifts, self.entangled = found or find_dispersions(self._model, draws)
        # The observed variables whose predictions the shifts change.
        self.names = [
            name
            for name, rv in self._observed.items()
            if any(var.name in self.shifts for var in explicit_graph_inputs([rv]))
        ]
        self._logps: dict[str, Variable] = {}
        self._densities: dict[tuple[str, ...], Any] = {}

    def held_out(self, draws: Draws, name: str, rows: Any = slice(None)) -> HeldOut:
        """Some rows of one variable, for draws that did not see them."""
        return self._part(draws, (name,), self._counts(name), self._places(name, rows))

    def by_weights(self, draws: Draws, name: str = "", rows: Any = None) -> Calibration | None:
        """None if the weights are unreliable. Of `name`, the draws were fitted to these rows."""
        if not self.shifts:
            return self.calibrated([], "")
        counts = {each: self._counts(each).copy() for each in self.names}
        if name in counts:
            counts[name][np.setdiff1d(np.arange(len(counts[name])), self._places(name, rows))] = 0.0
        weights, draws = np.concatenate(list(counts.values())), self.thinned(draws)
        fitted = slice(None) if weights.all() else np.flatnonzero(weights)
        expected = self._expected(draws)[0][:, fitted] / weights[fitted]
        removed = one_copy(weights[fitted], are_whole(weights))
        if (log_weights := by_weights(expected, removed)) is None:
            return None
        part = self._part(draws, tuple(self.names), weights, fitted)
        return self.calibrated([part._replace(log_weights=log_weights)], "leave-one-out")

    def calibrated(self, parts: Sequence[HeldOut], source: str) -> Calibration:
        found = fit_shifts(self.shifts, parts, self._log_prior, source) if parts else Calibration()
        if self.entangled:
            return found._replace(
                doubt=f"{self.entangled} absorbed the noise of the masks, and cannot be corrected "
                "without moving the location too. Write the likelihood in terms of its mean and "
                "a parameter of dispersion that has no other use."
            )
        return found

    def thinned(self, draws: Draws) -> Draws:
        return thinned(draws, sum(self._data[name].size for name in self.names))

    def _places(self, name: str, rows: NDArray) -> NDArray:
        """Where these rows' densities lie, among all the variable's."""
        return np.arange(len(self._counts(name))).reshape(len(self._data[name]), -1)[rows].ravel()

    def _counts(self, name: str) -> NDArray:
        weights = row_weights(self._model[name])
        return (
            np.ones(np.prod(shape_of(self._logp(name)), dtype=int)) if weights is None else weights
        )

    def _logp(self, name: str) -> Variable:
        if name not in self._logps:
            rv = self._plan.density.affine.at_test_stage(self._observed[name])
            logp = pm.logp(rv, pt.constant(self._data[name]), warn_rvs=False)
            self._logps[name] = without_checks(logp)
        return self._logps[name]

    def _on_data(self, graphs: Sequence[Variable]) -> Variable:
        """One vector, at the test stage, whose only inputs are free variables."""
        joined = pt.concatenate([g.ravel() for g in graphs]) if len(graphs) > 1 else graphs[0]
        joined = self._plan.density.affine.at_test_stage(
            joined if joined.ndim == 1 else joined.ravel()
        )
        observed = (v for v in explicit_graph_inputs([joined]) if v.name in self._data)
        return substitute(joined, {v: pt.constant(self._data[v.name]) for v in observed})

    def _part(self, draws: Draws, names: tuple[str, ...], counts: NDArray, places: Any) -> HeldOut:
        if names not in self._densities:
            self._densities[names] = staged(
                self._on_data(list(map(self._logp, names))), self.shifts
            )
        plain = self._densities[names](draws)
        if list(names) != self.names or self._additive is None:
            return HeldOut(draws, lambda moved, _: plain(moved)[:, places], counts[places])
        [name], (location, nudgeable) = names, self._additive
        prepared = cache(lambda: nudgeable()(draws))

        def log_density(moved: Draws, nudge: Any) -> NDArray:
            if not np.ndim(nudge):
                return plain(moved)[:, places]
            values = np.tile(self._data[name].ravel(), (len(nudge), 1))
            values[:, places] -= nudge
            return prepared()({**moved, _VALUE: values.reshape(-1, *self._data[name].shape)})[
                :, places
            ]

        return HeldOut(
            draws, log_density, counts[places], cache(lambda: location()(draws)[0][:, places])
        )

    @cached_property
    def _additive(self) -> tuple[Any, Any] | None:
        """The location, and the log density at any value, each built only if it is needed."""
        rv = self._observed[self.names[0]]
        if len(self.names) > 1 or (location := additive_location(rv)) is None:
            return None
        value = pt.tensor(_VALUE, dtype=rv.dtype, shape=self._data[self.names[0]].shape)

        def log_density() -> Any:
            logp = without_checks(pm.logp(rv, value, warn_rvs=False))
            return staged(self._on_data([logp]), [*self.shifts, _VALUE])

        return cache(lambda: over_draws([self._on_data([location])])), cache(log_density)

    @cached_property
    def _expected(self) -> Callable[[Draws], list[NDArray]]:
        """What each row put into the fit."""
        graphs = [
            expected_logp(self._terms[name], self._plan.expectations[name], _MASKS)
            if name in self._terms
            else self._logp(name)
            for name in self.names
        ]
        return over_draws([without_checks(self._on_data(graphs))])

    @cached_property
    def _priors(self) -> Callable[[Draws], list[NDArray]] | None:
        """A prior with parents has learned from the inflated noise, and so is left out."""
        free, priors = set(self._model.free_RVs), []
        for stand_in, var in self._plan.density.parents.items():
            own = self._model.named_vars.get(stand_in.name)
            if stand_in.name in self.shifts and free.isdisjoint(ancestors(own.owner.inputs)):
                logp = pm.logp(var.owner.inputs[0], stand_in, warn_rvs=False)
                priors.append(without_checks(logp.sum()))
        return over_draws(priors) if priors else None

    def _log_prior(self, draws: Draws) -> float:
        return float(np.sum(self._priors(draws), axis=0).mean()) if self._priors else 0.0
