"""How a PyMC model is fitted to a fold's training rows."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray

from bayesdrop._graph.average import build_average
from bayesdrop._graph.mask import is_mask, rates_of
from bayesdrop._graph.model_graph import mask_outputs, to_graph, to_model
from bayesdrop._graph.plan import N_MASKS, Plan
from bayesdrop._inference.choice import methods_to_try
from bayesdrop._inference.flat import plan_fit
from bayesdrop._inference.interrupt import plain_interrupts
from bayesdrop._inference.mcmc import value_points
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.options import check_expectation, check_options, take
from bayesdrop._inference.results import chain_count, posterior_of
from bayesdrop._inference.sample import draw_posterior
from bayesdrop._numerics.arguments import check_choice, check_count
from bayesdrop._routes.model.draws import parameter_draws, whole
from bayesdrop._routes.model.refits import Refits, can_share
from bayesdrop._routes.model.row_switches import observations, with_rows
from bayesdrop._stage.calibration import Draws, as_arrays
from bayesdrop._stage.weights import DRAWS
from bayesdrop._tuning.folds import Fold

type Fit = Callable[[Fold], Draws]  # of the free variables, given the training rows

# 1 − rate is exactly 1 at this rate, so the density is that of rate 0, but its graph is not.
_NEGLIGIBLE_RATE = 1e-30


def prepare_fits(
    models: Sequence[pm.Model],
    name: str,
    options: dict[str, Any],
    shared: list[Refits] | None = None,
    is_checked: bool = True,
) -> list[Fit]:
    """How each model is fitted to a fold. `options` are those of `sample`.

    `shared` holds what earlier calls compiled, and gains what this one does. Unless it
    `is_checked`, an approximation gets no Pareto k.
    """
    rest = {key: value for key, value in options.items() if value is not None}
    method = check_choice("method", rest.pop("method", "auto"), METHODS)
    check_expectation(expectation := rest.pop("expectation", "auto"), method)
    common = take(rest, "random_seed", "progressbar") | {
        "draws": check_count("draws", rest.pop("draws", 1000)),
        "chains": chain_count(rest.pop("chains", None)),
    }
    del common["progressbar"]
    n_rows = len(observations(models[0], name))
    shared = [] if shared is None else shared

    def prepare(model: pm.Model, may_start: bool = True) -> Fit | None:
        plan = plan_fit(model, expectation)
        chosen = methods_to_try(method, plan, rest)[0]
        # Split HMC is only ever a faster NUTS, and would be compiled for every fold.
        chosen = "nuts" if (method, chosen) == ("auto", "split_hmc") else chosen
        if chosen == "step" or plan.sampled:
            return partial(_by_sample, model, model, name, options) if may_start else None
        averaged = build_average(plan, rest.get("n_masks", N_MASKS))
        own = check_options(chosen, rest, model) | common
        if averaged.discrete_value_vars or not can_share(chosen, own):
            plain = options | {"expectation": "auto"}
            return partial(_by_sample, averaged, model, name, plain) if may_start else None
        refits = next((each for each in shared if each.admit(averaged)), None)
        if refits is None and may_start:
            shared.append(refits := Refits(averaged, name, n_rows))
        return partial(_by_refits, refits, averaged, chosen, own, is_checked) if refits else None

    # The model with the most dropout goes first. One with a node at rate 0 joins it if it can.
    rates = [_rates(model) for model in models]
    order = sorted(range(len(models)), key=lambda k: -sum(map(np.count_nonzero, rates[k].values())))
    fits: dict[int, Any] = {}
    for k in order:
        nudged = _never_at_zero(models[k], rates[k], rates[order[0]]) if shared else None
        fits[k] = (nudged and prepare(nudged, may_start=False)) or prepare(models[k])
    return [fits[k] for k in range(len(models))]


def prepare_modes(plan: Plan, name: str, centre: Draws, free: Collection[str]) -> Fit:
    """A fold's fit as one mode of the `free` variables, with the others at their `centre`.

    The scales stay where they are, since at a joint mode they would be far too small.
    """
    averaged = build_average(plan)
    refits = Refits(averaged, name, len(observations(plan.density.model, name)))
    [point] = value_points(averaged, centre)
    # A transformed variable has another name in a point.
    values = {averaged.rvs_to_values[averaged[variable]].name for variable in free}
    options = {"point": point, "free": values, "draws": DRAWS, "random_seed": 0}
    return partial(_by_refits, refits, averaged, "mode", options, False)


def _by_refits(
    refits: Refits, model: Any, method: str, options: dict[str, Any], is_checked: bool, fold: Fold
) -> Draws:
    with plain_interrupts():
        return refits.draws(model, fold, method, {**options, "is_checked": is_checked})


def _by_sample(
    fitted: pm.Model, model: pm.Model, name: str, options: dict[str, Any], fold: Fold
) -> Draws:
    is_kept = np.isin(range(len(observations(model, name))), fold.train)
    idata, _ = draw_posterior(model=with_rows(fitted, name, is_kept), **options)
    return as_arrays(parameter_draws(posterior_of(whole(idata)), model))


def _rates(model: pm.Model) -> dict[str, NDArray]:
    return {mask.name: rates_of(mask) for mask in filter(is_mask, model.free_RVs)}


def _never_at_zero(
    model: pm.Model, own: dict[str, NDArray], other: dict[str, NDArray]
) -> pm.Model | None:
    """`model` with a negligible rate for each 0 that is positive in `other`; None if none is."""
    graph, is_changed = to_graph(model, frozen=True), False
    for name, marked in mask_outputs(graph).items():
        if name in other and np.shape(own[name]) == np.shape(other[name]):
            rate = np.maximum(own[name], _NEGLIGIBLE_RATE * (other[name] > 0))
            is_changed |= bool(np.any(rate != own[name]))
            node = marked.owner.inputs[0].owner
            graph.change_node_input(
                node, 2, node.inputs[2].type.filter_variable(pt.constant(rate, dtype="float64"))
            )
    return to_model(graph, model) if is_changed else None
