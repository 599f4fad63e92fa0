"""Choosing the rate and the prior's scale together, by held-out log density."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import joblib
import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.conjugate import Conjugate, Linear
from bayesdrop._regression.mode import find_mode
from bayesdrop._regression.objective import Likelihood, LogPosterior
from bayesdrop._regression.problem import Problem, Setting
from bayesdrop.exceptions import ConvergenceWarning, _warn

RATES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9)

_SCALE_RANGE = (2.0**-12, 2.0**12)
_WORTH_A_STEP = 0.05  # nats; on a plateau the narrower prior is kept
_FEW_ROWS = 500  # Below this there are ten folds, not five.
_ENOUGH_HELD_OUT = 20_000
_FOLD_TOLERANCE = 1e-4


class Scored(Protocol):
    def score(self) -> float: ...

    def pointwise_scores(self) -> NDArray: ...


Scorer = Callable[[Setting], Scored]


def search(
    problem: Problem, linear: Linear | None = None, n_jobs: int | None = None
) -> Iterator[tuple[Setting, NDArray]]:
    """For each of `RATES`, the best prior found and its pointwise held-out scores.

    The normal family, for which `linear` is given, is scored by leave-one-out in closed form,
    and the others by folds.
    """
    features = problem.design.shape[1] - problem.groups
    # Start where the prior still matters: under it the predictor's variance is about 1.
    scale = problem.prior_scale or 2.0 ** -np.round(np.log2(min(features, 256)) / 2)
    setting = Setting(0.0, float(scale), 0.5)
    free = [] if problem.prior_scale else ["scale"]
    with joblib.Parallel(n_jobs, prefer="threads") as parallel:
        folds = _Folds(problem, parallel) if linear is None else None
        scorer: Any = folds if linear is None else partial(Conjugate, linear)
        for rate in RATES:
            setting = setting._replace(rate=rate)
            scored = scorer(setting)
            for name in free + (["group_scale", *free] if problem.groups and not rate else []):
                setting, scored = _climb(scorer, setting, scored, name)
            yield setting, scored.pointwise_scores()
    if folds and folds.unconverged:
        _warn(
            f"{folds.unconverged} of the fits that chose the rate stopped short of their modes, "
            "so the scores are approximate.",
            ConvergenceWarning,
        )


def _climb(scorer: Scorer, setting: Setting, scored: Scored, name: str) -> tuple[Setting, Scored]:
    """Double or halve one scale for as long as that pays."""
    start = setting
    for factor in (2.0, 0.5):
        while _SCALE_RANGE[0] <= (value := getattr(setting, name) * factor) <= _SCALE_RANGE[1]:
            candidate = setting._replace(**{name: value})
            rescored = scorer(candidate)
            if not rescored.score() > scored.score() + _WORTH_A_STEP:
                break
            setting, scored = candidate, rescored
        if setting != start:
            break
    return setting, scored


class _HeldOut(NamedTuple):
    scores: NDArray

    def score(self) -> float:
        return float(self.scores.sum())

    def pointwise_scores(self) -> NDArray:
        return self.scores


class _Folds:
    """Scores a setting by the test-stage density of held-out rows, at each fold's mode."""

    def __init__(self, problem: Problem, parallel: joblib.Parallel) -> None:
        n = problem.design.shape[0]
        count = min(n, 10 if n < _FEW_ROWS else 5)
        # Deal the rows out in order of y, so that every fold has its share of each value.
        order = np.lexsort((np.random.default_rng(0).random(n), problem.y))
        fold = np.empty(n, int)
        fold[order] = np.arange(n) % count
        used = min(count, -(-_ENOUGH_HELD_OUT * count // n))
        self._held_out = [fold == (k + count // 2) % count for k in range(used)]
        self._guesses: list[NDArray | None] = [None] * used
        self._problem, self._parallel = problem, parallel
        self._test_stage = Likelihood(problem, None)
        self._rate: float | None = None
        self.unconverged = 0

    def __call__(self, setting: Setting) -> _HeldOut:
        if setting.rate != self._rate:
            self._rate, self._likelihood = setting.rate, Likelihood(self._problem, setting.rate)
        fits = self._parallel(
            joblib.delayed(_fit_fold)(self._likelihood, self._test_stage, setting, rows, guess)
            for rows, guess in zip(self._held_out, self._guesses, strict=True)
        )
        guesses, converged, scores = zip(*fits, strict=True)
        self._guesses = list(guesses)
        self.unconverged += converged.count(False)
        # A prediction that overflows loses to any other, and leaves the table finite.
        return _HeldOut(np.fmax(np.concatenate(scores), -1e100))


def _fit_fold(
    likelihood: Likelihood,
    test_stage: Likelihood,
    setting: Setting,
    held_out: NDArray,
    guess: NDArray | None,
) -> tuple[NDArray, bool, NDArray]:
    weights = likelihood.problem.weights
    density = LogPosterior(likelihood, setting, weights * ~held_out)
    mode = find_mode(density, _FOLD_TOLERANCE, guess)
    scores = test_stage.pointwise(mode.point[None])[0]
    return mode.point, mode.converged, weights[held_out] * scores[held_out]
