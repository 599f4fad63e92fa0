"""Scoring a predictor's rates and prior by rows that its fit did not see."""

from collections.abc import Callable
from dataclasses import replace

import joblib
import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayesdrop._families.formulas import NUMPY
from bayesdrop._numerics.folds import Fold, pool_scores
from bayesdrop._regression.blocks import Predictor
from bayesdrop._regression.conjugate import Conjugate, error_scores
from bayesdrop._regression.objective import Likelihood
from bayesdrop._regression.point_fit import PointFit, fit_point
from bayesdrop._regression.problem import Problem

_FEW_ROWS = 500  # Below this there are ten folds, not five.
_ENOUGH_HELD_OUT = 20_000
# The effect of a new group, in sds. A large count's density is a narrow peak, so they are close.
_NODES = np.linspace(-5, 5, 201)
_ROWS_AT_ONCE = 2048

# The total held-out score, and a function that gives it by row, or by group.
type Scored = tuple[float, Callable[[], NDArray]]


class LeaveOneOut:
    """The conjugate family's closed form. The factors' sds are estimated from all the rows."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self.unconverged = problem, 0
        self._last: PointFit | None = None

    def __call__(self, predictor: Predictor) -> Scored:
        if predictor.factors:
            self._last = fit_point(self._problem, predictor, self._last)
            self.unconverged += not self._last.converged
            predictor = predictor.with_scales(self._last.scales)
        fit = Conjugate(self._problem, predictor)
        return fit.score(), fit.pointwise_scores


class Folds:
    """The test-stage density of each fold's test rows, at a `fit_point` to its training rows.

    In the conjugate family σ absorbs the variance of dropout, so the density is instead that of the
    normal which fits all the held-out errors. Its total then ranks as their mean square does.
    """

    def __init__(
        self, problem: Problem, predictor: Predictor, folds: list[Fold], parallel: joblib.Parallel
    ) -> None:
        self._problem, self._folds, self._parallel = problem, folds, parallel
        self._last: list[PointFit | None] = [None] * len(folds)
        self._rates, self.unconverged = np.zeros(0), 0
        response, factors = problem.response, predictor.factors
        weights = [
            response.weights * np.bincount(f.train, minlength=len(response.y)) for f in folds
        ]
        self._training = [replace(problem, response=replace(response, weights=w)) for w in weights]
        # For each fold, factor and test row, whether the row's group is new.
        self._new = [
            np.array([~np.isin(b.values[fold.test], b.values[fold.train]) for b in factors])
            for fold in folds
        ]
        whole = [b for k, b in enumerate(factors) if all(new[k].all() for new in self._new)]
        # Rows of a group that is held out whole err together, so standard errors count groups.
        self._units = min(whole, key=lambda b: len(b.labels)).values if whole else None

    def __call__(self, predictor: Predictor) -> Scored:
        problem, conjugate = self._problem, self._problem.family.conjugate
        if not np.array_equal(predictor.rates, self._rates):
            self._rates = predictor.rates
            self._likelihood = Likelihood(problem, None if conjugate else self._rates)
        # The others keep the priors of the whole problem, as a fold may lack a class.
        fits = self._last = self._parallel(
            joblib.delayed(fit_point)(
                own if conjugate else problem,
                predictor,
                last,
                self._likelihood,
                own.response.weights,
            )
            for own, last in zip(self._training, self._last, strict=True)
        )
        self.unconverged += sum(not fit.converged for fit in fits)
        rows = np.concatenate([fold.test for fold in self._folds])
        scores = np.concatenate(list(map(self._test, fits, self._folds, self._new)))
        weights = problem.response.weights[rows]
        if conjugate:
            variance = max(
                np.average(scores, weights=weights), (1e-12 * problem.response.spread) ** 2
            )
            scores = error_scores(scores, weights, variance)
        else:  # A prediction that overflows loses to any other, and leaves the table finite.
            scores = np.fmax(weights * scores, -1e100)
        pooled = pool_scores(self._folds, [scores], self._units)
        return pooled.sum(), lambda: pooled

    def _test(self, fit: PointFit, fold: Fold, new: NDArray) -> NDArray:
        """Log densities; in the conjugate family, squared errors."""
        family, response = self._problem.family, self._problem.response
        theta, free = self._likelihood.split(fit.point)
        h = (self._problem.design.dot(theta) + response.offset[:, None])[fold.test]
        if family.conjugate:
            return (response.y[fold.test] - h[:, 0]) ** 2
        params = self._likelihood.params(free)

        def log_density(rows: NDArray, h: NDArray) -> NDArray:
            rows = rows if h.ndim == 1 or family.per_class else rows[:, None]
            trials = {} if response.trials is None else {"trials": response.trials[rows]}
            with np.errstate(all="ignore"):
                return family.log_density(NUMPY, response.y[rows], h, **params, **trials)

        scores = log_density(fold.test, h if family.per_class else h[:, 0])
        if new.any():  # Average over the effects of new groups, as a prediction does.
            sd = family.unit(response) * np.sqrt(fit.scales**2 @ new)
            unsure, chances = np.flatnonzero(sd), special.log_softmax(-(_NODES**2) / 2)
            for some in np.array_split(unsure, 1 + len(unsure) // _ROWS_AT_ONCE):
                by_node = log_density(fold.test[some], h[some] + sd[some, None] * _NODES)
                scores[some] = special.logsumexp(np.fmax(by_node, -np.inf) + chances, axis=1)
        return scores


def stratified_folds(y: NDArray) -> list[Fold]:
    """Rows dealt out in order of y, so that every fold has its share of each value."""
    n = len(y)
    count = min(n, 10 if n < _FEW_ROWS else 5)
    fold = np.empty(n, int)
    fold[np.lexsort((np.random.default_rng(0).random(n), y))] = np.arange(n) % count
    used = min(count, -(-_ENOUGH_HELD_OUT * count // n))
    tests = (fold == (k + count // 2) % count for k in range(used))
    return [Fold(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests]
