"""Giving new groups back the spread that dropout took from the fitted population.

Dropping group effects shrinks them, and their sd with them. So a new group's deviation from its
parent is multiplied by a factor, one for each dim. It is found by predicting the fit's own groups
as if they were new, from one draw at a time, and ranking each row and each group's total among its
predictions. Without dropout those ranks are uniform, whatever the likelihood and however few the
groups. The factor is the one at which they have the spread of uniform ranks.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Add, Mul
from scipy import optimize, special

from bayesdrop._graph.entries import Entries, over, sources
from bayesdrop._graph.evaluation import is_elemwise, shape_of, substitute
from bayesdrop._graph.mark import NO_DROPOUT, nodes_of
from bayesdrop._graph.mask import SUFFIX, parameters_of, rates_of
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._inference.results import posterior_of
from bayesdrop._workflow.draws import parameter_draws
from bayesdrop._workflow.fit_check import stored_mark
from bayesdrop._workflow.new_data import with_data
from bayesdrop._workflow.new_groups import Widths, can_widen, forward, has_population, population
from bayesdrop.exceptions import ApproximationWarning, _warn

# Each row is ranked among 15 predictions. 1,500 ranks of groups find the factor to about 2%, and
# with few groups 64 draws find it far better than the data find their sd.
_PREDICTIONS, _RANKS, _DRAWS = 15, 1500, (8, 64)
_SCORES = special.ndtri((np.arange(_PREDICTIONS + 1) + 0.5) / (_PREDICTIONS + 1)) ** 2
_CUMULATIVE = np.cumsum([0, *_SCORES / _SCORES.mean()])
# Where the ranks hardly depend on the factor, this pull on its logarithm keeps it near 1.
_PULL, _WIDEST = 0.01, 64.0


def widths_of(
    idata: xr.DataTree, posterior: xr.Dataset, model: pm.Model, dims: Collection[str]
) -> Widths:
    """The factors for new groups of the `dims`. `posterior` holds the test stage's draws."""
    nodes = stored_mark(idata).get("nodes", nodes_of(model))
    thinned = {dim: rates for dim in dims if (rates := thinned_effects(model, dim, nodes))}
    fitted = _as_fitted(idata, without_dropout(model)) if thinned else None
    widths: dict[str, float] = {}
    for dim, rates in thinned.items():
        if fitted is None:
            _warn(
                f"The fit's rows are neither in this model nor in `idata`, so the spread of new "
                f"groups of {dim!r} is not calibrated on them, but divided by 1 − rate. Hold the "
                "rows in pm.Data, or pass the model that was sampled, with `data` and `coords`.",
                ApproximationWarning,
            )
            found = {name: 1 / (1 - rate) for name, rate in rates.items()}
        else:
            observed = {
                rv.name: idata["observed_data"].dataset[rv.name].values
                for rv in fitted.observed_RVs
            }
            width = find_width(fitted, parameter_draws(posterior, fitted), observed, dim, rates)
            found = dict.fromkeys(rates, width)
        widths |= {name: max(width, widths.get(name, 1)) for name, width in found.items()}
    return widths


def thinned_effects(model: pm.Model, dim: str, nodes: Mapping[str, str]) -> dict[str, float]:
    """The variables over `dim` whose fitted spread the `nodes` shrink, each with a typical rate."""
    effects = over(model, dim, parameters_of(model))
    effects = [rv for rv in effects if can_widen(rv) and has_population(model, rv)]
    found: dict[str, float] = {}
    for node, words in nodes.items():
        if words == NO_DROPOUT:
            continue
        reached, rate = effects, 0.0
        # The test-stage model lacks the node, but may have the variable that it was added to.
        if (name := node if node in model else node.removesuffix("_tilde")) in model:
            reached = sources(model.free_RVs, model[name])
        if node + SUFFIX in model:
            rate = float(rates_of(model[node + SUFFIX]).mean())
            thinned = next(v for v in ancestors([model[node]]) if is_elemwise(v, Add, Mul))
            if is_elemwise(thinned, Add):  # parent + (x − parent)·m/p
                parents = sources(model.free_RVs, thinned.owner.inputs[0])
                reached = [rv for rv in reached if rv not in parents]
        if words.startswith("rate "):
            rate = float(words.split()[1].rstrip(","))
        found |= {rv.name: rate for rv in reached if rv in effects}
    return found


def find_width(
    model: pm.Model,
    draws: xr.Dataset,
    observed: Mapping[str, np.ndarray],
    dim: str,
    names: Collection[str],
    rows: np.ndarray | None = None,
) -> float:
    """The factor for the variables `names`, from the test-stage `model`'s fitted `rows`.

    Rows are positions along the first axis of each of the `observed`; all of them by default.
    """
    owners = Entries(model, dim).rows
    groups = {name: _groups(owners[name], model[name], rows) for name in observed}
    if not (groups := {name: each for name, each in groups.items() if each.any()}):
        return 1.0
    width, length = pt.dscalar("width"), draws.sizes[dim]
    variables = [model[name] for name in draws.data_vars]
    everything, widths = {dim: np.ones(length, bool)}, dict.fromkeys(names, width)
    given, values = population(model, variables, everything, widths, children_follow=True)
    predict = forward(draws, given, [substitute(model[name], values) for name in groups], [width])
    count, total = np.clip(_RANKS // length, *_DRAWS), draws.sizes["chain"] * draws.sizes["draw"]
    chosen = np.linspace(0, total - 1, count).round().astype(int)

    @cache
    def excess(log_width: float) -> float:
        spreads = []
        for k, s in enumerate(chosen):
            predicted = predict([s] * _PREDICTIONS, k, np.exp(log_width))
            for name, each in zip(groups, predicted, strict=True):
                spreads += _spreads(np.ravel(observed[name]), each, groups[name])
        return np.mean(spreads) - 1 - _PULL * log_width

    low, high = 0.0, np.log(2)
    if excess(low) <= 0:
        return 1.0
    while excess(high) > 0:
        if high >= np.log(_WIDEST):
            _warn(
                f"Dropout has left the groups of {dim!r} almost no spread, and {_WIDEST:.0f} times "
                "as much is still too little. Intervals for new groups are too narrow: use a lower "
                "rate.",
                ApproximationWarning,
            )
            return _WIDEST
        low, high = high, 2 * high
    return float(np.exp(optimize.brentq(excess, low, high, xtol=0.01)))


def _groups(owner: np.ndarray, rv: Variable, rows: np.ndarray | None) -> np.ndarray:
    """The owner of each observed number, with 0 for those that do not count."""
    core = getattr(rv.owner.op, "ndim_supp", 0) or 0
    groups = np.array(np.broadcast_to(owner[(..., *[None] * core)], shape_of(rv)))
    if rows is not None:
        groups[np.setdiff1d(range(len(groups)), rows)] = 0
    return groups.ravel()


def _spreads(y: np.ndarray, predicted: np.ndarray, groups: np.ndarray) -> list[float]:
    """How far out the rows rank among their predictions, and the groups' totals; 1 if uniformly."""
    both = np.vstack([y, predicted.reshape(_PREDICTIONS, -1)])
    found = [_spread(both[:, groups != 0])]
    if (is_own := groups > 0).any():
        totals = np.array([np.bincount(groups[is_own], each[is_own]) for each in both])
        found.append(_spread(totals[:, np.bincount(groups[is_own]) > 0]))
    return found


def _spread(both: np.ndarray) -> float:
    """The mean squared normal score of the first row's rank, averaged over ties."""
    low, high = (both < both[0]).sum(axis=0), (both <= both[0]).sum(axis=0)
    return float(np.mean((_CUMULATIVE[high] - _CUMULATIVE[low]) / (high - low)))


def _as_fitted(idata: xr.DataTree, model: pm.Model) -> pm.Model | None:
    """`model` on the data and labels of the fit, if it can be given them."""
    if "observed_data" not in idata.children:
        return None
    held = idata["constant_data"].data_vars if "constant_data" in idata.children else {}
    settable = [var for var in model.data_vars if isinstance(var, SharedVariable)]
    data = {var.name: _shaped(held[var.name].values, var) for var in settable if var.name in held}
    labels = idata["posterior"].indexes
    with suppress(ValueError, KeyError):
        fitted = with_data(model, data, {dim: labels[dim] for dim in model.coords if dim in labels})
        parameter_draws(posterior_of(idata), fitted)
        observed = idata["observed_data"]
        if all(np.prod(shape_of(rv)) == observed[rv.name].size for rv in fitted.observed_RVs):
            return fitted
    return None


def _shaped(values: np.ndarray, var: Variable) -> np.ndarray:
    """ArviZ may store a scalar as a vector."""
    return (values if var.ndim else values.reshape(())).astype(var.dtype)
