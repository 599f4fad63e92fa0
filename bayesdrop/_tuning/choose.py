"""Choosing a regression's setting: which scorer, start and priors the search is given."""

from dataclasses import replace
from functools import cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import joblib
import numpy as np

from bayesdrop._numerics.waiting import waiting
from bayesdrop._regression.fitting.shrinkage import narrow_width
from bayesdrop._regression.model.problem import Problem
from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.fold_scorer import FoldScorer
from bayesdrop._tuning.folds import Fold
from bayesdrop._tuning.loo_scorer import mean_square, score_by_loo
from bayesdrop._tuning.rate_selection import RateSelection, tabulate
from bayesdrop._tuning.rule import DEPARTURE, Scored, winner
from bayesdrop._tuning.search import Cautions, Grids, Rival, search
from bayesdrop._tuning.splits import make_splits
from bayesdrop.exceptions import ConvergenceWarning, _warn

# With this many rows for each feature, no prior can gain more than 0.005 nats a row.
_AMPLE_ROWS = 100
_UNRELATED = 10.0  # Columns whose quartiles of spread are further apart do not share a unit.


class Request(NamedTuple):
    """What is to be chosen. All else stays as it is in `start`."""

    start: Setting
    grids: Grids = MappingProxyType({})
    cautions: Cautions = MappingProxyType({})
    tunes_width: bool = False
    tries_sparse: bool = False
    calibrate: Any = False  # as in `with_gain`
    may_average: bool = False  # whether the predictions can be averaged over the posterior


def choose(
    problem: Problem, request: Request, cv: list[Fold] | int | None, n_jobs: int | None
) -> tuple[Setting, dict[str | None, RateSelection]]:
    """The setting, and the scores behind the rate of each block that has a grid."""
    start, grids, cautions, tunes_width, _, calibrate, may_average = request
    if not (grids or tunes_width or calibrate):
        return start, {}
    if problem.observations < 2:  # Nothing can be held out.
        if start.prior == "sparse" or calibrate is True:
            raise ValueError("A sparse prior or a gain needs held-out rows: 1 sample is too few.")
        return replace(start, rate=grids.get(None, [start.rate])[0]), {}
    with joblib.Parallel(n_jobs, prefer="threads") as parallel, waiting("Choosing the setting"):
        folds = cache(lambda: FoldScorer(problem, make_splits(problem, cv), parallel, calibrate))
        is_closed = problem.family.conjugate and cv is None and start.prior != "sparse"
        score = partial(_in_closed_form, problem, calibrate, folds) if is_closed else folds()
        if tunes_width or None in grids:
            whole = [] if is_closed else folds().held_out_whole
            seen = tuple(f.name for f in problem.predictor.factors if f.name not in whole)
            start = replace(start, spared_factors=seen)
        if tunes_width:
            start = replace(start, width=narrow_width(problem))
            start = _as_sparse(problem, start) if start.prior == "sparse" else start
        start = replace(start, averaged=not may_average)
        rivals = _rivals(problem, request)
        best, paths = search(score, start, grids, cautions, tunes_width, rivals)
        setting = best.setting
        if may_average and setting.gain == 1:
            setting = winner([folds().averaged(best), best]).setting
    if problem.family.conjugate and (setting.prior == "sparse" or setting.gain != 1):
        # Leave-one-out cannot see a gain, and flatters variances that were fitted to every row.
        weights = problem.response.weights
        flattered = mean_square(score_by_loo(problem, False, setting, None).total, weights)
        honest = mean_square(best.total, weights if cv is None else folds().weights)
        setting = replace(setting, noise=honest / flattered)
    if not all(scored.converged for path in ([best], *paths.values()) for scored in path):
        _warn(
            "Some of the search's fits stopped short of their modes, so its scores are rough.",
            ConvergenceWarning,
        )
    tables = {block: tabulate(block, path) for block, path in paths.items()}
    selections = {
        block: RateSelection(table.assign(chosen=table.index == setting.rate_of(block)))
        for block, table in tables.items()
    }
    if None in paths:
        scale = setting.prior_scale or problem.scale
        selections[None].table.insert(4, "scale", [scale * s.setting.width for s in paths[None]])
    return setting, selections


def _in_closed_form(
    problem: Problem, calibrate: Any, folds: Any, setting: Setting, near: Scored | None
) -> Scored:
    """The sparse prior learns from y, so it needs folds all the same.

    Those train on fewer rows, so it is credited with what that costs the normal prior.
    """
    if near is None or setting.prior != "sparse":
        return score_by_loo(problem, calibrate, setting, near)
    if near.setting.prior != "sparse":
        refolded = folds()(near.setting, None)
        near = replace(refolded, credit=near.total - refolded.total)
    return replace(folds()(setting, near), credit=near.credit)


def _rivals(problem: Problem, request: Request) -> list[Rival]:
    units = problem.units
    is_open = request.tunes_width and request.start.prior != "sparse"
    if not is_open or problem.observations >= _AMPLE_ROWS * len(units):
        return []
    lower, upper = np.quantile(units, [0.25, 0.75])
    may_share = upper < _UNRELATED * lower and units.max() < _UNRELATED**2 * lower
    may_share &= not np.allclose(units / lower, 1)
    rivals = [Rival(partial(replace, own_units=True))] if may_share else []
    if request.tries_sparse:
        # The best of d useless features leads by about log(d/2), by chance alone.
        cost = max(np.log(len(units) / 2) - DEPARTURE, 0.0)
        rivals.append(Rival(partial(_as_sparse, problem), cost))
    return rivals


def _as_sparse(problem: Problem, setting: Setting) -> Setting:
    width = max(narrow_width(problem), min(setting.width, 1.0) / 4)
    return replace(setting, prior="sparse", width=width, sparse_width=width)
