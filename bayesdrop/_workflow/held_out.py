"""Scoring models by fitting each fold's training rows and predicting its test rows.

With S draws θₛ from the dropout posterior of the training rows, a test row's score is

    log [ (1/S) Σₛ q(yᵢ | θₛ) ],      q being the test-stage model.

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
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._graph.model_graph import mask_outputs, to_graph, to_model
from bayesdrop._graph.plan import N_MASKS
from bayesdrop._graph.weighted import row_weights
from bayesdrop._inference.choice import methods_to_try
from bayesdrop._inference.flat import plan_fit
from bayesdrop._inference.interrupt import plain_interrupts
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.options import check_expectation, check_options, take
from bayesdrop._inference.results import chain_count
from bayesdrop._inference.sample import sample
from bayesdrop._numerics.arguments import check_choice, check_count
from bayesdrop._tuning.folds import Fold, pool_scores
from bayesdrop._workflow.draws import parameter_draws, posterior_of, whole
from bayesdrop._workflow.loo import pointwise, total_size_factor
from bayesdrop._workflow.refits import Refits, can_share
from bayesdrop._workflow.row_switches import observations, with_rows

# A fold -> the log density of its test rows under each draw, (draws, rows, ...).
type Fit = Callable[[Fold], NDArray]

# A mean that rests on fewer effective draws than this has an error above 0.3 in its logarithm.
_FEWEST_EFFECTIVE_DRAWS = 10
# 1 − rate is exactly 1 at this rate, so the density is that of rate 0, but its graph is not.
_NEGLIGIBLE_RATE = 1e-30


class Score(NamedTuple):
    """The held-out log density of each row or group, and how many rows cannot be trusted."""

    pointwise: NDArray
    unreliable: int


def cross_validate(
    fit: Fit, model: pm.Model, name: str, folds: Sequence[Fold], groups: Any
) -> Score:
    scores, doubtful, weights = [], set(), row_weights(model[name])
    for fold in folds:
        counts = 1.0 if weights is None else weights[fold.test]
        logp = fit(fold) / total_size_factor(model[name])
        logp = logp.reshape(len(logp), len(fold.test), -1).sum(axis=2) / counts
        total = special.logsumexp(logp, axis=0)
        scores.append(counts * (total - np.log(len(logp))))
        with np.errstate(invalid="ignore"):
            effective = np.exp(2 * total - special.logsumexp(2 * logp, axis=0))
        doubtful.update(fold.test[~(effective >= _FEWEST_EFFECTIVE_DRAWS)])
    return Score(pool_scores(folds, scores, groups), len(doubtful))


def prepare_fits(models: Sequence[pm.Model], name: str, options: dict[str, Any]) -> list[Fit]:
    """How each model is fitted to a fold. `options` are those of `sample`."""
    rest = {key: value for key, value in options.items() if value is not None}
    method = check_choice("method", rest.pop("method", "auto"), METHODS)
    check_expectation(expectation := rest.pop("expectation", "auto"), method)
    common = take(rest, "random_seed", "progressbar") | {
        "draws": check_count("draws", rest.pop("draws", 1000)),
        "chains": chain_count(rest.pop("chains", None)),
    }
    del common["progressbar"]
    n_rows = len(observations(models[0], name))
    shared: list[Refits] = []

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
) -> NDArray:
    with plain_interrupts():
        return refits.held_out(model, fold, method, options)


def _by_sample(
    fitted: pm.Model, model: pm.Model, name: str, options: dict[str, Any], fold: Fold
) -> NDArray:
    is_kept = np.isin(range(len(observations(model, name))), fold.train)
    posterior = posterior_of(whole(sample(model=with_rows(fitted, name, is_kept), **options)))
    logp = pointwise(parameter_draws(posterior, model), without_dropout(model), name)
    return np.concatenate(logp.to_numpy())[:, fold.test]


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
