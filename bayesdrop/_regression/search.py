"""Choosing the rate and the prior's scale together, by held-out log density."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.blocks import Predictor
from bayesdrop._regression.conjugate import Conjugate
from bayesdrop._regression.mode import find_mode
from bayesdrop._regression.objective import Likelihood, LogPosterior
from bayesdrop._regression.problem import Problem
from bayesdrop.exceptions import ConvergenceWarning, _warn

RATES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9)

_SCALE_RANGE = (2.0**-12, 2.0**12)
_WORTH_A_STEP = 0.05  # nats; on a plateau the narrower prior is kept
_FEW_ROWS = 500  # Below this there are ten folds, not five.
_ENOUGH_HELD_OUT = 20_000
_FOLD_TOLERANCE = 1e-4


# The total held-out score, and a function that gives it by row.
type Scored = tuple[float, Callable[[], NDArray]]


def search(
    problem: Problem, predictor: Predictor, n_jobs: int | None = None
) -> Iterator[tuple[Predictor, NDArray]]:
    """For each of `RATES`, the best prior found and its pointwise held-out scores.

    The conjugate family is scored by leave-one-out in closed form, and the others by folds.
    """
    free = [0] if predictor.features.standardised else []
    if free:  # Start where the prior still matters: under it the predictor's variance is about 1.
        width = min(len(predictor.features.labels), 256)
        predictor = predictor.changed(0, scale=2.0 ** -round(np.log2(width) / 2))
    factors = list(range(1, 1 + len(predictor.factors)))
    with joblib.Parallel(n_jobs, prefer="threads") as parallel:
        folds = None if problem.family.conjugate else _Folds(problem, parallel)
        scorer = folds or partial(_leave_one_out, problem)
        for rate in RATES:
            predictor = predictor.changed(0, rate=rate)
            scored = scorer(predictor)
            for place in free + (factors + free if factors and not rate else []):
                predictor, scored = _climb(scorer, predictor, scored, place)
            yield predictor, scored[1]()
    if folds and folds.unconverged:
        _warn(
            f"{folds.unconverged} of the fits that chose the rate stopped short of their modes, "
            "so the scores are approximate.",
            ConvergenceWarning,
        )


def _climb(scorer: Any, start: Predictor, scored: Scored, place: int) -> tuple[Predictor, Scored]:
    """Double or halve one block's scale for as long as that pays."""
    best = start
    for factor in (2.0, 0.5):
        while _SCALE_RANGE[0] <= (scale := best[place].scale * factor) <= _SCALE_RANGE[1]:
            candidate = best.changed(place, scale=scale)
            rescored = scorer(candidate)
            if not rescored[0] > scored[0] + _WORTH_A_STEP:
                break
            best, scored = candidate, rescored
        if best is not start:
            break
    return best, scored


def _leave_one_out(problem: Problem, predictor: Predictor) -> Scored:
    fit = Conjugate(problem, predictor)
    return fit.score(), fit.pointwise_scores


class _Folds:
    """Scores a predictor by the test-stage density of held-out rows, at each fold's mode."""

    def __init__(self, problem: Problem, parallel: joblib.Parallel) -> None:
        n = problem.design.shape[0]
        count = min(n, 10 if n < _FEW_ROWS else 5)
        # Deal the rows out in order of y, so that every fold has its share of each value.
        order = np.lexsort((np.random.default_rng(0).random(n), problem.response.y))
        fold = np.empty(n, int)
        fold[order] = np.arange(n) % count
        used = min(count, -(-_ENOUGH_HELD_OUT * count // n))
        self._held_out = [fold == (k + count // 2) % count for k in range(used)]
        self._guesses: list[NDArray | None] = [None] * used
        self._problem, self._parallel = problem, parallel
        self._test_stage = Likelihood(problem, None)
        self._rates = np.zeros(0)
        self.unconverged = 0

    def __call__(self, predictor: Predictor) -> Scored:
        problem, weights = self._problem, self._problem.response.weights
        if not np.array_equal(predictor.rates, self._rates):
            self._rates, self._likelihood = predictor.rates, Likelihood(problem, predictor.rates)
        density = partial(LogPosterior, problem, predictor, self._likelihood)
        fits = self._parallel(
            joblib.delayed(_fit_fold)(density(weights * ~rows), self._test_stage, rows, guess)
            for rows, guess in zip(self._held_out, self._guesses, strict=True)
        )
        guesses, converged, scores = zip(*fits, strict=True)
        self._guesses = list(guesses)
        self.unconverged += converged.count(False)
        # A prediction that overflows loses to any other, and leaves the table finite.
        pointwise = np.fmax(np.concatenate(scores), -1e100)
        return pointwise.sum(), lambda: pointwise


def _fit_fold(
    density: LogPosterior, test_stage: Likelihood, held_out: NDArray, guess: NDArray | None
) -> tuple[NDArray, bool, NDArray]:
    mode = find_mode(density, _FOLD_TOLERANCE, guess)
    scores = test_stage.problem.response.weights * test_stage.pointwise(mode.point[None])[0]
    return mode.point, mode.converged, scores[held_out]
