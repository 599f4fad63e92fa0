"""Scoring a predictor's rates and prior by rows that its fit did not see."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from bayesdrop._families.formulas import NUMPY
from bayesdrop._families.response import LOG
from bayesdrop._regression.averaging import averaged_log_odds, precision_at
from bayesdrop._regression.blocks import Predictor
from bayesdrop._regression.conjugate import Conjugate, error_scores
from bayesdrop._regression.mode import Start, find_modes
from bayesdrop._regression.objective import Likelihood, LogPosterior, evaluate_together
from bayesdrop._regression.point_fit import PointFit, fit_point
from bayesdrop._regression.problem import DEFAULT_SCALE, Problem
from bayesdrop._regression.sparse_prior import HeavyTailed, plain_likelihood
from bayesdrop._regression.splits import Split

# The effect of a new group, in sds. A large count's density is a narrow peak, so they are close.
_NODES = np.linspace(-5, 5, 201)
_ROWS_AT_ONCE = 2048
_FEWEST_GAUSSIAN = 12  # mask entries
# So that the error of a score stays a small, fixed share of its standard error.
_TOLERANCE_PER_ROW = 1e-4
_MODE_LEAD = 1.0  # nats; averaging also guards against rows unlike any that were held out
_WIDEST_IN_EVERY_FOLD = 1000  # columns; past it, their factorisations would outlast the search
_FEWEST_TO_REJECT = 200  # test rows
_LOG_GAIN_SD = 0.7  # of a prior that keeps the gain finite where the classes are separable


@dataclass(frozen=True, eq=False)
class Scored:
    """A predictor with its total held-out score, and what the fits behind it found."""

    predictor: Predictor
    total: float
    _pointwise: Callable[[], NDArray]
    counts: NDArray | None  # how many rows each pointwise score adds up; None for groups
    fits: Sequence[PointFit] = ()
    relative: Sequence[NDArray] | None = None  # each fold's own scales under the sparse prior
    gain: float = 1.0
    error: float = 1.0  # in the conjugate family's folds, the mean squared error

    @cached_property
    def pointwise(self) -> NDArray:
        """By row, or by group."""
        return self._pointwise()


class LeaveOneOut:
    """The conjugate family's closed form. The factors' sds are estimated from all the rows."""

    expectation = "exact"

    def __init__(self, problem: Problem) -> None:
        self._problem, self.unconverged = problem, 0
        self._last: PointFit | None = None
        self.fewest_trained = problem.response.weights.sum() - 1

    def __call__(self, predictor: Predictor, near: Scored | None = None) -> Scored:
        scaled = predictor
        if predictor.factors:
            self._last = fit_point(self._problem, predictor, self._last)
            self.unconverged += not self._last.converged
            scaled = predictor.with_scales(self._last.scales)
        fit = Conjugate(self._problem, scaled)
        scored = Scored(
            predictor, fit.score(), fit.pointwise_scores, self._problem.response.weights
        )
        if self._problem.sums is None:  # They cost nothing more, and the fit is large to keep.
            scored = replace(scored, _pointwise=scored.pointwise.view)
        return scored


class Folds:
    """The test-stage density of each fold's test rows, at the mode given its training rows.

    In the conjugate family σ absorbs the variance of dropout, so the density is instead that of the
    normal which fits all the held-out errors. Its total then ranks as their mean square does.
    With `calibrate`, the predictor is first multiplied by the gain that scores best.
    """

    def __init__(
        self,
        problem: Problem,
        predictor: Predictor,
        splits: list[Split],
        parallel: joblib.Parallel,
        calibrate: bool = False,
    ) -> None:
        self._problem, self._splits, self._parallel = problem, splits, parallel
        self._calibrate, self._rates, self.unconverged = calibrate, np.zeros(0), 0
        family, response, factors = problem.family, problem.response, predictor.factors
        # A sum of many terms is nearly normal, but a log link feels its tails, and a group's
        # effect is a single large term.
        is_sum = problem.design.entries[-1] + 1 >= _FEWEST_GAUSSIAN and not factors
        is_gaussian = is_sum and family.link is not LOG and not family.conjugate
        self.expectation = "gaussian" if is_gaussian or family.per_class else "exact"
        self._tolerance = _TOLERANCE_PER_ROW * response.weights.sum()
        self._training = [
            replace(problem, response=replace(response, weights=split.train)) for split in splits
        ]
        self.fewest_trained = min(split.train.sum() for split in splits)
        self._rows = np.concatenate([split.test for split in splits])
        self._fold = np.repeat(np.arange(len(splits)), [len(split.test) for split in splits])
        # A row that several folds test counts for no more than its weight.
        weights = np.concatenate([split.test_weights for split in splits])
        tested = np.bincount(self._rows, weights, len(response.y))[self._rows]
        self._weights = weights * np.minimum(response.weights[self._rows] / tested, 1.0)
        # For each factor and test row, whether the row's group is new.
        self._new = np.array(
            [
                np.concatenate([~np.isin(b.values[s.test], b.values[s.train > 0]) for s in splits])
                for b in factors
            ]
        )
        whole = [b for b, new in zip(factors, self._new, strict=True) if new.all()]
        # Rows of a group that is held out whole err together, so standard errors count groups.
        units = min(whole, key=lambda b: len(b.labels)).values[self._rows] if whole else self._rows
        self._units = np.unique(units, return_inverse=True)[1]
        self._counts = None if whole else np.bincount(self._units, self._weights)

    def __call__(self, predictor: Predictor, near: Scored | None = None) -> Scored:
        """Starting from the fits of `near`, and with its folds' own scales if it has any."""
        problem, conjugate = self._problem, self._problem.family.conjugate
        self._set_rates(predictor.rates)
        relative = near.relative if near and predictor.features.prior == "sparse" else None
        last: Any = near.fits if near else ()
        last = last or [None] * len(self._splits)
        if conjugate or predictor.factors:
            own = self._by_fold(predictor, relative)
            # The others keep the priors of the whole problem, as a fold may lack a class.
            fits = self._parallel(
                joblib.delayed(fit_point)(
                    part if conjugate else problem, each, fit, self._likelihood, split.train
                )
                for part, each, fit, split in zip(
                    self._training, own, last, self._splits, strict=True
                )
            )
        else:
            fits = self._modes(self._densities(predictor, relative), last, self._tolerance)
        return self._scored(predictor, fits, relative)

    def heavy_tailed(self, predictor: Predictor, near: Scored) -> Scored:
        """At the mode under the sparse prior's law, with the factors' sds of `near`."""
        problem, conjugate = self._problem, self._problem.family.conjugate
        densities = [
            HeavyTailed(self.plain, predictor.with_scales(fit.scales), split.train)
            for fit, split in zip(near.fits, self._splits, strict=True)
        ]
        tolerance = self._tolerance * (near.error / problem.response.spread**2 if conjugate else 1)
        fits = self._modes(
            densities, near.fits if near.relative else [None] * len(densities), tolerance
        )
        relative = [
            density.relative(fit.point) for density, fit in zip(densities, fits, strict=True)
        ]
        for k, fit in enumerate(fits):
            point = fit.point
            if conjugate:
                point = problem.response.spread * point
                point[0] += problem.intercept_mean
            fits[k] = fit._replace(point=point, scales=near.fits[k].scales)
        return self._scored(predictor, fits, relative)

    def prefers_mode(self, scored: Scored) -> bool:
        """Whether two classes' probabilities score better at the mode than averaged about it."""
        self._set_rates(scored.predictor.rates)
        densities, design = self._densities(scored.predictor, scored.relative), self._problem.design
        count = 1 if design.shape[1] > _WIDEST_IN_EVERY_FOLD else len(densities)
        points = np.array([fit.point for fit in scored.fits[:count]])
        variance = np.zeros(len(self._rows))
        for k, at in enumerate(evaluate_together(densities[:count], points)):
            by_row = precision_at(densities[k], at).variance(design)
            variance[self._fold == k] = by_row[self._splits[k].test]
        h = averaged_log_odds(self._held_out(scored.fits), variance)
        averaged = self._scores(scored.fits, h, 1.0)[0].sum()
        return bool(averaged < scored.pointwise.sum() - _MODE_LEAD)

    def on_first(self, scored: Scored) -> "tuple[Folds, Scored] | None":
        """The first fold alone, and a score on it, if it has rows enough to reject a bad try."""
        if len(self._splits) < 3 or len(self._splits[0].test) < _FEWEST_TO_REJECT:
            return None
        predictor, relative = scored.predictor, scored.relative and scored.relative[:1]
        first = Folds(self._problem, predictor, self._splits[:1], self._parallel, self._calibrate)
        first._set_rates(predictor.rates)
        return first, first._scored(predictor, [scored.fits[0]], relative)

    def uncalibrated(self) -> "Folds":
        other = copy(self)
        other._calibrate = False
        return other

    @cached_property
    def plain(self) -> Likelihood:
        return plain_likelihood(self._problem)

    def _set_rates(self, rates: NDArray) -> None:
        if not np.array_equal(rates, self._rates):
            self._rates, gaussian = rates, self.expectation == "gaussian"
            dropped = None if self._problem.family.conjugate else rates
            self._likelihood = Likelihood(self._problem, dropped, gaussian)

    def _by_fold(self, predictor: Predictor, relative: Any) -> list[Predictor]:
        if relative is None:
            return [predictor] * len(self._splits)
        return [predictor.changed(0, relative=each) for each in relative]

    def _densities(self, predictor: Predictor, relative: Any) -> list[LogPosterior]:
        pairs = zip(self._by_fold(predictor, relative), self._splits, strict=True)
        return [LogPosterior(self._problem, own, self._likelihood, s.train) for own, s in pairs]

    def _modes(self, densities: Sequence[LogPosterior], last: Any, tolerance: float) -> list[Any]:
        starts = [Start() if fit is None else fit.onward for fit in last]
        size = -(-len(starts) // joblib.effective_n_jobs(self._parallel.n_jobs))
        batches = self._parallel(
            joblib.delayed(find_modes)(densities[k : k + size], tolerance, starts[k : k + size])
            for k in range(0, len(starts), size)
        )
        return [
            PointFit(mode.onward.point, np.zeros(0), mode.converged, mode.onward)
            for batch in batches
            for mode in batch
        ]

    def _held_out(self, fits: Sequence[PointFit]) -> NDArray:
        """Each test row's predictor, without its offset."""
        problem = self._problem
        theta = self._likelihood.split(np.array([fit.point for fit in fits]))[0]
        h = problem.design.dot(np.hstack(list(theta))).reshape(-1, len(fits), problem.outputs)
        h = h[self._rows, self._fold]
        return h if problem.family.per_class else h[:, 0]

    def _scored(self, predictor: Predictor, fits: list[PointFit], relative: Any) -> Scored:
        self.unconverged += sum(not fit.converged for fit in fits)
        score, log_gain = partial(self._scores, fits, self._held_out(fits)), 0.0
        if self._calibrate:
            log_gain = optimize.minimize_scalar(
                lambda x: (x / _LOG_GAIN_SD) ** 2 / 2 - score(np.exp(x))[0].sum(),
                bounds=(-5, 5),
                options={"xatol": 1e-3},
            ).x
        scores, error = score(gain := float(np.exp(log_gain)))
        pooled = np.bincount(self._units, scores)
        total = pooled.sum() - (log_gain / _LOG_GAIN_SD) ** 2 / 2 - self._width_cost(predictor)
        return Scored(predictor, total, pooled.view, self._counts, fits, relative, gain, error)

    def _width_cost(self, predictor: Predictor) -> float:
        """A prior on the scale. Classes that are separable by luck would widen it without end."""
        features = predictor.features
        if not (self._problem.family.support.whole and features.standardised):
            return 0.0
        scale = features.scale
        if features.prior != "sparse" and features.relative is not None:  # The columns' own units.
            scale *= np.sqrt(np.mean(features.relative**2))
        return max(np.log2(scale / DEFAULT_SCALE), 0.0) ** 2 / 2

    def _scores(self, fits: Sequence[PointFit], h: NDArray, gain: float) -> tuple[NDArray, float]:
        """Weighted log densities; and in the conjugate family, the mean squared error."""
        problem, weights, rows = self._problem, self._weights, self._rows
        if problem.family.conjugate:  # Its gain turns about the mean of y, which has no origin.
            spread = problem.response.spread
            squares = (spread * problem.target[rows] - gain * (h - problem.intercept_mean)) ** 2
            error = max(np.average(squares, weights=weights), (1e-12 * spread) ** 2)
            return error_scores(squares, weights, error), error
        h = gain * h + (0.0 if problem.family.per_class else problem.response.offset[rows])
        parts: Any = [slice(None)]
        if problem.parameters or self._new.any():
            parts = [self._fold == k for k in range(len(fits))]
        scores = [
            self._test(fit, rows[part], h[part], self._new[..., part] if self._new.size else None)
            for fit, part in zip(fits, parts, strict=False)
        ]
        # A prediction that overflows loses to any other, and leaves the table finite.
        return np.fmax(weights * np.concatenate(scores), -1e100), 1.0

    def _test(self, fit: PointFit, test: NDArray, h: NDArray, new: NDArray | None) -> NDArray:
        family, response = self._problem.family, self._problem.response
        params = self._likelihood.params(self._likelihood.split(fit.point)[1])

        def log_density(rows: NDArray, h: NDArray) -> NDArray:
            rows = rows if h.ndim == 1 or family.per_class else rows[:, None]
            trials = {} if response.trials is None else {"trials": response.trials[rows]}
            with np.errstate(all="ignore"):
                return family.log_density(NUMPY, response.y[rows], h, **params, **trials)

        scores = log_density(test, h)
        if new is not None and new.any():  # Average over new groups' effects, as predictions do.
            sd = family.unit(response) * np.sqrt(fit.scales**2 @ new)
            unsure, chances = np.flatnonzero(sd), special.log_softmax(-(_NODES**2) / 2)
            for some in np.array_split(unsure, 1 + len(unsure) // _ROWS_AT_ONCE):
                by_node = log_density(test[some], h[some, None] + sd[some, None] * _NODES)
                scores[some] = special.logsumexp(np.fmax(by_node, -np.inf) + chances, axis=1)
        return scores
