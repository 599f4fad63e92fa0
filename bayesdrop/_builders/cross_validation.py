"""``rate="cv"`` and ``group_rate="cv"``: running the search, showing progress and tabulating it."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import joblib
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from bayesdrop._builders.limits import check_classes
from bayesdrop._kernel.laws import check_rate
from bayesdrop._numerics.folds import Fold, group_folds, read_folds
from bayesdrop._regression.blocks import Factor, Predictor
from bayesdrop._regression.held_out import Folds, LeaveOneOut, Scored
from bayesdrop._regression.problem import Problem
from bayesdrop._regression.search import RATES, Path, Search, best, pick
from bayesdrop._regression.splits import Split, stratified_splits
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


class Choice(NamedTuple):
    predictor: Predictor
    selections: dict[str, RateSelection]  # by block, the scores behind each "cv"
    gain: float = 1.0
    prefers_mode: Callable[[], bool] = lambda: False  # as in `Folds`, for two classes


def choose_rates(
    problem: Problem,
    predictor: Predictor,
    rates: Sequence[Any],
    folds: list[Fold] | None,
    n_jobs: int | None,
    progressbar: bool,
    grid: Sequence[float] = RATES,
    calibrate: bool = False,
) -> Choice:
    """The predictor with `rates` in its first blocks, and with its kind of prior settled."""
    check_classes(problem)
    names, grids = ["rate"] + ["group_rate"] * len(predictor.factors), {}
    for place, (name, rate) in enumerate(zip(names, rates, strict=True)):
        if not isinstance(rate, str):
            predictor = predictor.changed(place, rate=read_rate(rate, name))
        elif rate == "cv":
            grids[place] = RATES if place else grid
        else:
            rule = "must be 'cv', or the probability of dropping, in [0, 1)"
            raise ValueError(f"`{name}` {rule}; got {rate!r}.")
    reported, is_sparse = list(grids), predictor.features.prior == "sparse"
    if 0 not in grids and is_sparse:
        grids = {0: [predictor.features.rate]} | grids
    elif 0 not in grids:
        predictor = predictor.changed(0, prior="normal")
    if not grids and not calibrate:
        return Choice(predictor, {})
    if (is_sparse or calibrate) and max(
        problem.response.weights.sum(), len(problem.response.y)
    ) < 2:
        raise ValueError(
            "The sparse prior and the gain are fitted to held-out rows: 1 sample is too few."
        )
    with ExitStack() as stack:
        parallel = stack.enter_context(joblib.Parallel(n_jobs, prefer="threads"))

        @cache
        def in_folds() -> Folds:
            splits = [Split.of(fold, problem.response.weights) for fold in folds or []]
            splits = splits or stratified_splits(problem)
            return Folds(problem, predictor, splits, parallel, calibrate)

        is_closed = problem.family.conjugate and not (folds or calibrate)
        scorers = [LeaveOneOut(problem) if is_closed else in_folds()]
        search = Search(problem, scorers[0], in_folds, _teller(stack, progressbar))
        chosen, paths = _in_turn(search, predictor, grids)
        predictor = search.with_noise(chosen)
    if unconverged := sum(s.unconverged for s in {*scorers, search.scorer}):
        _warn(
            f"{unconverged} of the fits that chose the rate stopped short of their modes, "
            "so the scores are approximate.",
            ConvergenceWarning,
        )
    selections = {}
    for place in reported:
        path = paths[place]
        columns: dict[str, Any] = {}
        if not place:
            columns["scale"] = [each.predictor.features.scale for each in path]
            columns["expectation"] = [search.scorer.expectation] * len(path)
            columns["chosen"] = [rate == predictor.features.rate for rate in grids[place]]
        scores = [each.pointwise for each in path]
        selections[predictor[place].name] = compare_rates(
            grids[place], scores, name=names[place], counts=path[0].counts, **columns
        )
    return Choice(predictor, selections, chosen.gain, lambda: in_folds().prefers_mode(chosen))


def _in_turn(
    search: Search, predictor: Predictor, grids: dict[int, Sequence[float]]
) -> tuple[Scored, dict[int, Path]]:
    """Blocks are searched in turn, and each once more if another's choice has changed since."""
    paths: dict[int, Path] = {}
    chosen: Any = None if 0 in grids else search.scorer(predictor)
    stale = set(grids)
    for place in (place for place in [*grids] * 2 if place in stale):
        if chosen is None:
            paths[place] = search.priors(predictor, grids[place])
        else:
            paths[place] = search.path(chosen, place, grids[place])
        chosen = best(paths[place]) if place else pick(paths[place])
        old, predictor = predictor[place], chosen.predictor
        changed = (old.rate, old.scale) != (predictor[place].rate, predictor[place].scale)
        stale = (set(grids) if changed else stale) - {place}
    return chosen, paths


def _teller(stack: ExitStack, progressbar: bool) -> Callable[[str], None]:
    """Says what the search is doing, once it has taken a while."""
    progress = Progress(SpinnerColumn(), "{task.description}", TimeElapsedColumn(), transient=True)
    task, started = progress.add_task("", total=None), time.monotonic()

    def tell(what: str) -> None:
        progress.update(task, description=what)
        is_long = time.monotonic() - started > _QUIET_SECONDS
        if progressbar and is_long and not progress.live.is_started:
            stack.enter_context(progress)

    return tell
