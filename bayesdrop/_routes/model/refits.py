"""Fitting several models to the rows of several folds, with one compilation.

A model's log density is a graph, in which a rate appears only as constants. Models whose graphs
differ in nothing else share a template. Its constants, and which rows count, are then data.
"""

import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from arviz_base import from_dict
from numpy.typing import NDArray
from pytensor.graph import Variable, clone_replace
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.averaged_model import AveragedModel
from bayesdrop._graph.evaluation import substitute
from bayesdrop._graph.interpreter import may_interpret
from bayesdrop._inference.approximate import fit_normal, is_diagonal
from bayesdrop._inference.checks import telling_draws, warn_if_capped
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._inference.mcmc import warn_if_unconverged
from bayesdrop._inference.quick_nuts import OPTIONS as NUTS_OPTIONS
from bayesdrop._inference.quick_nuts import nutpie_options, quick_nuts
from bayesdrop._numerics.laplace import recentred, search_mode
from bayesdrop._numerics.pareto import PARETO_DRAWS, report_pareto_k
from bayesdrop._routes.model.over_draws import over_draws
from bayesdrop._routes.model.row_switches import log_density, with_rows
from bayesdrop._routes.model.template import common_template
from bayesdrop._tuning.folds import Fold


def can_share(method: str, options: Mapping[str, Any]) -> bool:
    """Whether `Refits` can run this method with these options."""
    if method == "nuts":
        return options.keys() <= NUTS_OPTIONS
    return method in ("laplace", "regression_vb", "advi")


class Refits(FlatDensity):
    """The log density of whichever of its models was last fitted, on the rows of that fold."""

    def __init__(self, model: AveragedModel, name: str, n_rows: int) -> None:
        super().__init__(model._plan)
        self._name = name
        self._vector = pt.tensor("vector", dtype="float64", shape=(self.size,))
        self._is_kept = pytensor.shared(np.ones(n_rows), "is_kept", shape=(n_rows,))
        self._graphs = {model: self._graphs_of(model)}

    def admit(self, model: AveragedModel) -> bool:
        """Add `model` if it fits the template. The first fit fixes which numbers may differ."""
        shapes = [
            {k: v.shape for k, v in p.items()} for p in (self.template, model.initial_point(0))
        ]
        if shapes[0] != shapes[1]:
            return False
        graphs = self._graphs_of(model)
        if "_common" in vars(self):
            if not self._common.admit(graphs):
                return False
        elif common_template([next(iter(self._graphs.values())), graphs]) is None:
            return False
        self._graphs[model] = graphs
        return True

    def draws(
        self, model: AveragedModel, fold: Fold, method: str, options: Mapping[str, Any]
    ) -> dict[str, NDArray]:
        """Of the free variables, given the fold's training rows."""
        self._common.select(list(self._graphs).index(model))
        self._is_kept.set_value(np.bincount(fold.train, minlength=self._is_kept.type.shape[0]))
        by: Any = {"nuts": self._by_nuts, "mode": self._by_mode}.get(method)
        by = by or partial(self._by_normal, method)
        with warnings.catch_warnings():  # Numbers that became inputs may leave a loop unfused.
            warnings.filterwarnings("ignore", "Loop fusion failed")
            points = by(options)
        warn_if_capped(model, [self.unravel(point) for point in points[telling_draws([points])]])
        natural = over_draws(model.replace_rvs_by_values(model.free_RVs))(self.unravel(points))
        return {rv.name: values for rv, values in zip(model.free_RVs, natural, strict=True)}

    def _by_nuts(self, options: Mapping[str, Any]) -> NDArray:
        idata = quick_nuts(self, options) if may_interpret(self.plan.density.model) else None
        if idata is None:
            used = set(ancestors([self._graph[1]])) & {self._is_kept, *self._common.numbers}
            data = {var.name: var.get_value(borrow=True) for var in used}
            idata = nutpie.sample(self._sampler.with_data(**data), **nutpie_options(options))
        points = idata["posterior"]["vector"].to_numpy() if idata["posterior"] else np.empty(0)
        if points.shape[:2] != (options["chains"], options["draws"]) or np.isnan(points).any():
            raise KeyboardInterrupt  # nutpie swallows it, and returns the draws so far.
        if options.get("compute_convergence_checks", True):
            named = from_dict({"posterior": self.unravel(points)})
            named["sample_stats"] = idata["sample_stats"]
            warn_if_unconverged(named, list(self.template))
        return np.concatenate(points)

    def _by_normal(self, method: str, options: Mapping[str, Any]) -> NDArray:
        rng, logp = np.random.default_rng(options["random_seed"]), self.under([])
        diagonal = is_diagonal(method, options.get("covariance"), self.size)
        normal = fit_normal(method, self, 1, diagonal, {**options, "random_seed": rng})
        if options.get("is_checked", True):
            points, log_q = normal.draw(PARETO_DRAWS, rng)
            report_pareto_k(np.array([logp(point)[0] for point in points]) - log_q, method)
        return normal.draw(options["chains"] * options["draws"], rng)[0]

    def _by_mode(self, options: Mapping[str, Any]) -> NDArray:
        """Laplace's normal for the variables that are `free`, with the others as in `point`."""
        rng, whole = np.random.default_rng(options["random_seed"]), self.under([])
        point = self.ravel(options["point"])
        flags = {
            name: np.full(v.shape, name in options["free"]) for name, v in self.template.items()
        }
        is_free = self.ravel(flags).astype(bool)

        def log_density(free: NDArray) -> tuple[float, NDArray]:
            point[is_free] = free
            value, gradient = whole(point)
            return value, gradient[is_free]

        normal, _ = search_mode(log_density, point[is_free])
        normal = recentred(log_density, normal, is_free[is_free])
        deviations = normal.draw(options["draws"], rng)[0]
        points = np.tile(point, (len(deviations), 1))
        points[:, is_free] = normal.mean + deviations - deviations.mean(axis=0)
        return points

    def _graphs_of(self, model: AveragedModel) -> list[Variable]:
        """The log density of the fit."""
        fitted = with_rows(model, self._name, self._is_kept)
        moved = [fitted[term.name] for term in model._plan.density.terms]
        moved = [rv for rv in moved if rv in fitted.basic_RVs]
        rest = [var for var in fitted.basic_RVs + fitted.potentials if var not in moved]
        total = pt.add(fitted.logp(rest), *(_as_built(fitted, rv).sum() for rv in moved))
        parts = self.unravel(self._vector)
        return [substitute(total, {v: parts[v.name] for v in fitted.value_vars})]

    @cached_property
    def _common(self) -> Any:
        return common_template(list(self._graphs.values()))

    @cached_property
    def _graph(self) -> tuple[Variable, Variable]:
        # A copy, since compiling rewrites it in place and later models must still match.
        return self._vector, clone_replace(self._common.outputs)[0]

    @cached_property
    def _sampler(self) -> Any:
        with pm.Model(model=None) as flat:
            vector = pm.Flat("vector", shape=self.size, initval=self.ravel(self.template))
            pm.Potential("logp", substitute(self._graph[1], {self._vector: vector}))
        return nutpie.compile_pymc_model(flat, freeze_model=False)


def _as_built(model: pm.Model, rv: Variable) -> Variable:
    """The term of `rv` in `model.logp`, without the rewrites that would treat rate 0 apart."""
    value, transform = model.rvs_to_values[rv], model.rvs_to_transforms[rv]
    if transform is None:
        logp = log_density(rv, value, model.basic_RVs)
    else:
        natural = rv.type()
        logp = substitute(log_density(rv, natural, model.basic_RVs), {natural: rv})
        logp = logp.sum() + transform.log_jac_det(value, *rv.owner.inputs).sum()
    return model.replace_rvs_by_values([logp])[0]
