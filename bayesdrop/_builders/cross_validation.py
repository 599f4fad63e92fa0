"""``rate="cv"``: running the search, showing its progress and tabulating it."""

import time
from contextlib import ExitStack
from typing import Any

from rich.progress import Progress

from bayesdrop._builders.limits import check_classes
from bayesdrop._kernel.laws import check_rate
from bayesdrop._regression.blocks import Predictor
from bayesdrop._regression.problem import Problem
from bayesdrop._regression.search import RATES, search
from bayesdrop._workflow.rate_selection import RateSelection, compare_rates

_QUIET_SECONDS = 2.0


def read_rate(rate: Any, name: str = "rate") -> float:
    value = check_rate(rate, name)
    if value.ndim:
        raise ValueError(
            f"`{name}` must be one number. For a rate per feature, use bd.Dropout in a PyMC model."
        )
    return float(value)


def choose_rate(
    problem: Problem, predictor: Predictor, rate: Any, n_jobs: int | None, progressbar: bool
) -> tuple[Predictor, RateSelection | None]:
    """The predictor at the user's `rate`; for "cv", at the best one, with the scores of all."""
    check_classes(problem)
    if not isinstance(rate, str):
        return predictor.changed(0, rate=read_rate(rate)), None
    if rate != "cv":
        raise ValueError(
            f"`rate` must be 'cv', or the probability of dropping, in [0, 1); got {rate!r}."
        )
    tried, scores = [], []
    progress, started = Progress(transient=True), time.monotonic()
    task = progress.add_task("Choosing the rate", total=len(RATES))
    with ExitStack() as stack:
        for best, pointwise in search(problem, predictor, n_jobs):
            tried.append(best)
            scores.append(pointwise)
            progress.advance(task)
            if progressbar and time.monotonic() - started > _QUIET_SECONDS:
                stack.enter_context(progress)
                progressbar = False
    selection = compare_rates(RATES, scores, scale=[best.features.scale for best in tried])
    return tried[RATES.index(selection.rate)], selection
