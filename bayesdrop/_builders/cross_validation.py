"""``rate="cv"`` and ``group_rate="cv"``: running the search, showing progress and tabulating it."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import joblib
from rich.progress import Progress

from bayesdrop._builders.limits import check_classes
from bayesdrop._kernel.laws import check_rate
from bayesdrop._numerics.folds import Fold, group_folds, read_folds
from bayesdrop._regression.blocks import Factor, Predictor
from bayesdrop._regression.held_out import Folds, LeaveOneOut, stratified_folds
from bayesdrop._regression.problem import Problem
from bayesdrop._regression.search import RATES, search
from bayesdrop._workflow.rate_selection import RateSelection, compare_rates
from bayesdrop.exceptions import ConvergenceWarning, _warn

_QUIET_SECONDS = 2.0


def read_rate(rate: Any, name: str = "rate") -> float:
    value = check_rate(rate, name)
    if value.ndim:
        raise ValueError(
            f"`{name}` must be one number. For a rate per feature, use bd.Dropout in a PyMC model."
        )
    return float(value)


def read_group_rates(group_rate: Any, factors: list[Factor]) -> list[Any]:
    """One for each factor; a dict leaves those that it does not name at 0."""
    names = [factor.name for factor in factors]
    if not names and (isinstance(group_rate, dict | str) or read_rate(group_rate, "group_rate")):
        raise ValueError("group_rate needs groups: one label for each row of X.")
    if not isinstance(group_rate, dict):
        return [group_rate] * len(names)
    given = {str(name): rate for name, rate in group_rate.items()}
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"group_rate names {unknown[0]!r}, but the factors are {names}.")
    return [given.get(name, 0.0) for name in names]


def read_cv(cv: Any, y: Any, factors: list[Factor]) -> list[Fold] | None:
    """A splitter is shown `y`, and the groups if there is one factor."""
    by_name = {factor.name: factor.values for factor in factors}
    only = factors[0].values if len(factors) == 1 else None
    if not isinstance(cv, str):
        groups = only if hasattr(cv, "split") else None
        return None if cv is None else read_folds(cv, len(y), y=y, groups=groups)
    if not factors:
        raise ValueError(f"cv={cv!r} holds out whole groups, so it needs groups=.")
    if (groups := by_name.get(cv, only if cv == "groups" else None)) is None:
        choices = list(by_name) if only is None else ["groups"]
        raise ValueError(f"cv={cv!r} does not say whose groups to hold out. Use one of {choices}.")
    return group_folds(groups)


def choose_rates(
    problem: Problem,
    predictor: Predictor,
    rates: Sequence[Any],
    folds: list[Fold] | None,
    n_jobs: int | None,
    progressbar: bool,
    grid: Sequence[float] = RATES,
) -> tuple[Predictor, dict[str, RateSelection]]:
    """The predictor with `rates` in its first blocks, and by block the scores behind each "cv".

    Blocks are searched in turn, and each once more if another's choice has changed since.
    """
    check_classes(problem)
    names, searched = ["rate"] + ["group_rate"] * len(predictor.factors), []
    for place, (name, rate) in enumerate(zip(names, rates, strict=True)):
        if not isinstance(rate, str):
            predictor = predictor.changed(place, rate=read_rate(rate, name))
        elif rate == "cv":
            searched.append(place)
        else:
            rule = "must be 'cv', or the probability of dropping, in [0, 1)"
            raise ValueError(f"`{name}` {rule}; got {rate!r}.")
    if not searched:
        return predictor, {}
    selections, stale = {}, set(searched)
    progress, started = Progress(transient=True), time.monotonic()
    task = progress.add_task("Choosing the rate", total=len(RATES))
    with ExitStack() as stack:
        scorer: Any = LeaveOneOut(problem)
        if folds or not problem.family.conjugate:
            parallel = stack.enter_context(joblib.Parallel(n_jobs, prefer="threads"))
            folds = folds or stratified_folds(problem.response.y)
            scorer = Folds(problem, predictor, folds, parallel)
        for place in (place for place in searched * 2 if place in stale):
            own = RATES if place else grid
            progress.reset(task, total=len(own))
            tried, scores = [], []
            for candidate, pointwise in search(scorer, predictor, place, own):
                tried.append(candidate)
                scores.append(pointwise)
                progress.advance(task)
                if progressbar and time.monotonic() - started > _QUIET_SECONDS:
                    stack.enter_context(progress)
                    progressbar = False
            columns = {} if place else {"scale": [each.features.scale for each in tried]}
            selection = compare_rates(own, scores, name=names[place], **columns)
            old, predictor = predictor[place], tried[own.index(selection.rate)]
            changed = (old.rate, old.scale) != (selection.rate, predictor[place].scale)
            selections[old.name], stale = selection, (set(searched) if changed else stale) - {place}
    if scorer.unconverged:
        _warn(
            f"{scorer.unconverged} of the fits that chose the rate stopped short of their modes, "
            "so the scores are approximate.",
            ConvergenceWarning,
        )
    return predictor, selections
