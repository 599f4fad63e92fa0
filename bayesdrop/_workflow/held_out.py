"""Scoring models by fitting each fold's training rows and predicting its test rows.

With S draws θₛ from the dropout posterior of the training rows, a test row's score is

    log [ (1/S) Σₛ q(yᵢ | θₛ) ],      q being the calibrated test-stage model.

If the row's group was held out, its effects in θₛ come from their population, so the mean over
draws integrates them out.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from scipy import special

from bayesdrop._graph.average import build_average
from bayesdrop._graph.mask import is_mask, rates_of
from bayesdrop._graph.model_graph import mask_outputs, to_graph, to_model
from bayesdrop._graph.plan import N_MASKS
from bayesdrop._graph.weighted import row_weights
from bayesdrop._inference.choice import methods_to_try
from bayesdrop._inference.flat import plan_fit
from bayesdrop._inference.interrupt import plain_interrupts
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.options import check_expectation, check_options, take
from bayesdrop._inference.results import chain_count, posterior_of
from bayesdrop._inference.sample import draw_posterior
from bayesdrop._numerics.arguments import check_choice, check_count
from bayesdrop._tuning.folds import Fold, pool_scores
from bayesdrop._workflow.calibration import Calibration, Draws, as_arrays, effective_share
from bayesdrop._workflow.draws import parameter_draws, whole
from bayesdrop._workflow.held_out_groups import HeldOutGroups
from bayesdrop._workflow.model_stage import ModelStage
from bayesdrop._workflow.refits import Refits, can_share
from bayesdrop._workflow.row_switches import observations, with_rows

type Fit = Callable[[Fold], Draws]  # of the free variables, given the training rows

# A mean that rests on fewer effective draws than this has an error above 0.3 in its logarithm.
_FEWEST_EFFECTIVE_DRAWS = 10
# 1 − rate is exactly 1 at this rate, so the density is that of rate 0, but its graph is not.
_NEGLIGIBLE_RATE = 1e-30


class Score(NamedTuple):
    """The held-out log density of each row or group, and how many rows cannot be trusted."""

    pointwise: NDArray
    unreliable: int


def cross_validate(
    fit: Fit,
    model: pm.Model,
    name: str,
    folds: Sequence[Fold],
    groups: Any,
    noise: str,
    widens: bool,
) -> Score:
    """Each fold's noise is corrected on its own training rows, as a user's would be.

    If it `widens`, so is the spread of the groups that it holds out whole.
    """
    fits = [fit(fold) for fold in folds]
    stage = ModelStage(plan_fit(model, "auto"), fits[0])
    found: list[Any] = [
        stage.by_weights(draws, name, fold.train) if noise == "loo" else Calibration()
        for draws, fold in zip(fits, folds, strict=True)
    ]
    if None in found:
        found = [by_folds(stage, name, folds, fits)] * len(folds)
    scores, doubtful, weights = [], set(), row_weights(model[name])
    new = HeldOutGroups(model, stage, name) if widens and noise == "loo" else None
    for fold, draws, calibration in zip(folds, fits, found, strict=True):
        part = (
            new.held_out(draws, fold, calibration)
            if new
            else stage.held_out(draws, name, fold.test)
        )
        logp = part.scores(calibration.announced())
        logp = logp.reshape(len(logp), len(fold.test), -1).sum(axis=2)
        counts = 1.0 if weights is None else weights[fold.test]
        scores.append(counts * (special.logsumexp(logp, axis=0) - np.log(len(logp))))
        doubtful.update(fold.test[effective_share(logp) * len(logp) < _FEWEST_EFFECTIVE_DRAWS])
    return Score(pool_scores(folds, scores, groups), len(doubtful))


def by_folds(
    stage: ModelStage, name: str, folds: Sequence[Fold], fits: Sequence[Draws]
) -> Calibration:
    pairs = zip(map(stage.thinned, fits), folds, strict=True)
    return stage.calibrated([stage.held_out(d, name, fold.test) for d, fold in pairs], "folds")


def prepare_fits(
    models: Sequence[pm.Model],
    name: str,
    options: dict[str, Any],
    shared: list[Refits] | None = None,
) -> list[Fit]:
    """How each model is fitted to a fold. `options` are those of `sample`.

    `shared` holds what earlier calls compiled, and gains what this one does.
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
        return partial(_by_refits, refits, averaged, chosen, own) if refits else None

    # The model with the most dropout goes first. One with a node at rate 0 joins it if it can.
    rates = [_rates(model) for model in models]
    order = sorted(range(len(models)), key=lambda k: -sum(map(np.count_nonzero, rates[k].values())))
    fits: dict[int, Any] = {}
    for k in order:
        nudged = _never_at_zero(models[k], rates[k], rates[order[0]]) if shared else None
        fits[k] = (nudged and prepare(nudged, may_start=False)) or prepare(models[k])
    return [fits[k] for k in range(len(models))]


def _by_refits(
    refits: Refits, model: Any, method: str, options: dict[str, Any], fold: Fold
) -> Draws:
    with plain_interrupts():
        return refits.draws(model, fold, method, options)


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
