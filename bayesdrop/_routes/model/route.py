"""A PyMC model's knobs, its priors, and its folds."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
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
from bayesdrop._routes.model.predictors import directions, unmasked_moves
from bayesdrop._routes.model.rows import ModelRows, mask_values
from bayesdrop._stage.calibration import Calibration, Draws, Gains, Move
from bayesdrop._stage.dials import mean_draw
from bayesdrop._stage.route import Knobs, Node
from bayesdrop._stage.weights import spaced, thinned

_PROBED_ROWS = 2000

# (a variable's rows, the fit's draws) -> each fold's test rows, and draws given the others
type Refit = Callable[[ModelRows, Draws], Iterable[tuple[ModelRows, Draws]]]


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
        return self._refit(max(self._rows.values(), key=lambda rows: len(rows.counts)), draws)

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
            name: Node(float(mask.rates.max()), self._has_groups(name))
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
            tuple(setting) if read.isdisjoint(setting) and self._is_affine() else (),
            given,
        )

    def _predictor(self, draws: Draws, gain: float) -> NDArray:
        """Of some rows of the variable that has the most."""
        rows = max(
            self._rows.values(), key=lambda each: len(each.counts) * bool(each.sets_predictor)
        )
        h = rows.predictor(draws, dict.fromkeys(self._masks, gain))
        return h[:, spaced(h.shape[1], _PROBED_ROWS)]

    def _is_affine(self) -> bool:
        h, middle = (self._predictor(draws, 1.0) for draws in (self._few, mean_draw(self._few)))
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

    def _has_groups(self, node: str) -> bool:
        return any(
            map(self._has_population, sources(parameters_of(self._model), self._model[node]))
        )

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
