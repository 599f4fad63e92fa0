"""A PyMC model's knobs, its priors, and its folds."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.model.fgraph import ModelPotential
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.density import without_checks
from bayesdrop._graph.entries import has_population, sources
from bayesdrop._graph.evaluation import shape_of, substitute
from bayesdrop._graph.mask import SUFFIX, is_coefficient, parameters_of
from bayesdrop._graph.model_graph import named_outputs
from bayesdrop._graph.plan import Plan
from bayesdrop._graph.rates import thinned_variables
from bayesdrop._routes.model.dispersion import find_dispersions
from bayesdrop._routes.model.over_draws import over_draws
from bayesdrop._routes.model.population import Population, is_normal
from bayesdrop._routes.model.predictors import directions, unmasked_moves
from bayesdrop._routes.model.rows import ModelRows, mask_values
from bayesdrop._stage.calibration import (
    Calibration,
    Draws,
    Gains,
    Move,
    gain_factor,
    gain_for,
    recentring,
)
from bayesdrop._stage.dials import mean_draw
from bayesdrop._stage.route import Knobs, Node
from bayesdrop._stage.weights import spaced, thinned

_PROBED_ROWS = 2000

# (a variable's rows, the fit's draws, the route's `linear_variables`) -> each fold's test rows, and
# draws given the others
type Refit = Callable[[ModelRows, Draws, list[str]], Iterable[tuple[ModelRows, Draws]]]


class ModelRoute:
    """`draws`, of every free variable but the masks, show what each variable does."""

    def __init__(self, plan: Plan, draws: Draws, refit: Refit | None = None) -> None:
        self._density, self._model, self._refit = plan.density, plan.density.model, refit
        self._masks = {m.name.removesuffix(SUFFIX): m for m in plan.density.affine.masks.values()}
        self._dispersions = find_dispersions(self._model, draws)
        shifted = [self._model[name] for name in self._dispersions.shifts]
        masked = {term.name for term in plan.density.terms}
        self._plan, self._few = plan, thinned(draws, 5)
        self._rows = {
            rv.name: ModelRows(plan, rv.name, self._dispersions.shifts)
            for rv in self._model.observed_RVs
            if rv.name in masked or (shifted and sources(shifted, rv))
        }

    def recentred(self, found: Calibration, draws: Draws) -> Calibration:
        """With new groups drawn about the seen ones, where a node thins one normal effect each."""
        population = Population(self._model, draws.keys())
        gains, moves = dict(found.new_group_gains), {}
        for node in (node for node in found.gains if self.knobs.nodes[node].has_groups):
            effect, *others = self._effects(node)
            if others or effect.ndim > 1 or not is_normal(effect):
                continue
            centre, narrowing = recentring(population.deviations(effect.name, draws))
            rate = self.knobs.nodes[node].rate
            gains[node] = gain_for(narrowing * gain_factor(gains[node], rate), rate)
            moves[effect.name] = centre / narrowing
        return replace(found, new_group_gains=gains, new_group_moves=moves)

    def rows_of(self, name: str) -> ModelRows:
        return self._rows.get(name) or ModelRows(self._plan, name, self._dispersions.shifts)

    def given(self, name: str, rows: NDArray) -> Self:
        """The route of a fit to these rows of one variable."""
        _ = self.knobs, self._log_prior
        route = copy(self)
        route._rows = {k: own.only(rows) if k == name else own for k, own in self._rows.items()}
        return route

    def rows(self, most: float) -> list[ModelRows]:
        return list(self._rows.values())

    def folds(self, draws: Draws, most: float) -> Iterable[tuple[ModelRows, Draws]]:
        """Of the variable with the most rows."""
        assert self._refit is not None
        rows = max(self._rows.values(), key=lambda each: len(each.counts))
        return self._refit(rows, draws, self.linear_variables)

    @property
    def linear_variables(self) -> list[str]:
        """The predictor's coefficients and effects, if it is affine in them at given scales."""
        names = {name for rows in self._rows.values() for name in rows.sets_predictor}
        linear = sorted(name for name in names if is_coefficient(self._model, name))
        held = {
            name: values if name in linear else values[[0] * len(values)]
            for name, values in self._few.items()
        }
        return linear if linear and self._is_affine(held) else []

    def log_prior(self, draws: Draws, gains: Gains) -> NDArray:
        count = len(next(iter(draws.values())))
        masks = mask_values(list(self._masks.values()), gains, count)
        return self._log_prior({**draws, **masks}, count)[0]

    @cached_property
    def knobs(self) -> Knobs:
        observed = [term for term in self._density.terms if term.kind == "observed"]
        names = {mask.name.removesuffix(SUFFIX) for term in observed for mask in term.masks}
        given = Calibration(doubt=self._dispersions.doubt, sources=self._sources)
        if sum(np.asarray(term.data).size for term in observed) < 2:  # Nothing can be left out.
            return Knobs(given=given)
        nodes = {
            name: Node(float(mask.rates.max()), bool(self._effects(name)))
            for name, mask in self._masks.items()
            if name in names
        }
        setting = sorted({name for rows in self._rows.values() for name in rows.sets_predictor})
        read = {name for rows in self._rows.values() for name in rows.reads}
        levels, followers = self._moves([name for name in setting if name not in read])
        return Knobs(
            nodes,
            levels,
            followers,
            self._dispersions.shifts,
            [name for name in setting if self._is_ordered(name) and self._few[name].shape[-1] > 1],
            tuple(setting) if read.isdisjoint(setting) and self._is_affine(self._few) else (),
            given,
        )

    def _predictor(self, draws: Draws, gain: float) -> NDArray:
        """Of some rows of the variable that has the most."""
        rows = max(
            self._rows.values(), key=lambda each: len(each.counts) * bool(each.sets_predictor)
        )
        h = rows.predictor(draws, dict.fromkeys(self._masks, gain))
        return h[:, spaced(h.shape[1], _PROBED_ROWS)]

    def _is_affine(self, draws: Draws) -> bool:
        h, middle = self._predictor(draws, 1.0), self._predictor(mean_draw(draws), 1.0)
        return bool(h.size and np.abs(h.mean(axis=0) - middle).max() <= 1e-4 * h.std(axis=0).max())

    def _moves(self, names: list[str]) -> tuple[list[Move], list[Move]]:
        model = self._model
        shapes = {name: self._few[name].shape[1:] for name in names if is_coefficient(model, name)}
        dropped = {
            source for node, source in self._thinned.items() if self._masks[node].rates.all()
        }
        by_entry = [
            name
            for name in shapes
            if not (name in dropped or self._is_ordered(name) or self._has_population(model[name]))
        ]
        return unmasked_moves(directions(shapes, by_entry), self._few, self._predictor)

    def _is_ordered(self, name: str) -> bool:
        return getattr(self._model.rvs_to_transforms[self._model[name]], "name", "") == "ordered"

    def _has_population(self, rv: Variable) -> bool:
        """A prior that only follows the noise, as a conjugate one does, is no population."""
        return rv.ndim > 0 and has_population(self._model, rv, self._dispersions.shifts)

    def _effects(self, node: str) -> list[Variable]:
        """The variables that it thins, and that have a population."""
        thinned = sources(parameters_of(self._model), self._model[node])
        return [rv for rv in thinned if self._has_population(rv)]

    @cached_property
    def _thinned(self) -> Mapping[str, str]:
        return {k: name for k, name in thinned_variables(self._model).items() if k in self._masks}

    @property
    def _sources(self) -> dict[str, tuple[str, float]]:
        rates = {node: np.unique(self._masks[node].rates) for node in self._thinned}
        return {k: (self._thinned[k], float(r[0])) for k, r in rates.items() if len(r) == 1}

    @cached_property
    def _log_prior(self) -> Any:
        """A prior with parents has learned from the thinned values, and so is left out."""
        density, outputs = self._density, named_outputs(self._density.graph)
        stand_ins = {var.name: var for var in density.parents}
        gained = {
            stand_ins[name]: substitute(outputs[node].owner.inputs[0], density._cuts)
            for node, name in self._thinned.items()
            if name in stand_ins
        }
        gained = {
            var: var.type.filter_variable(value.astype(var.dtype))
            for var, value in gained.items()
            if shape_of(value) == var.type.shape
        }
        terms, free = [pt.zeros(())], parameters_of(self._model)
        for rv in free:
            if not sources([other for other in self._model.basic_RVs if other is not rv], rv):
                prior = outputs[rv.name].owner.inputs[0]
                terms.append(pm.logp(prior, stand_ins[rv.name], warn_rvs=False).sum())
        observed = {stand_ins[rv.name] for rv in self._model.observed_RVs}
        for var in outputs.values():
            if isinstance(var.owner.op, ModelPotential):
                potential = substitute(var.owner.inputs[0], density._cuts)
                if not density.affine.is_masked(potential) and observed.isdisjoint(
                    ancestors([potential])
                ):
                    terms.append(potential.sum())
        return over_draws([substitute(without_checks(pt.add(*terms)), gained)])
