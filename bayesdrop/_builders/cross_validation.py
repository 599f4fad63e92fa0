"""``rate="cv"``: running the search, showing its progress and tabulating it."""

import time
from contextlib import ExitStack
from typing import Any

from rich.progress import Progress

from bayesdrop._kernel.laws import check_rate
from bayesdrop._regression.conjugate import Linear
from bayesdrop._regression.problem import Problem, Setting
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


def read_rate_or_cv(rate: Any) -> float | None:
    if not isinstance(rate, str):
        return read_rate(rate)
    if rate != "cv":
        raise ValueError(
            f"`rate` must be 'cv', or the probability of dropping, in [0, 1); got {rate!r}."
        )
    return None


def choose_setting(
    problem: Problem, linear: Linear | None, n_jobs: int | None, progressbar: bool
) -> tuple[Setting, RateSelection]:
    settings, scores = [], []
    progress, started = Progress(transient=True), time.monotonic()
    task = progress.add_task("Choosing the rate", total=len(RATES))
    with ExitStack() as stack:
        for setting, pointwise in search(problem, linear, n_jobs):
            settings.append(setting)
            scores.append(pointwise)
            progress.advance(task)
            if progressbar and time.monotonic() - started > _QUIET_SECONDS:
                stack.enter_context(progress)
                progressbar = False
    selection = compare_rates(RATES, scores, scale=[setting.scale for setting in settings])
    return settings[RATES.index(selection.rate)], selection
