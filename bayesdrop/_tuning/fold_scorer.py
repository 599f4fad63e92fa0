"""Scoring a setting on folds: each fold's test rows, at the mode given its training rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import joblib
import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.formulas import NUMPY
from bayesdrop._families.response import LOG
from bayesdrop._numerics.spread import at_spread, best_shifts, best_spread, over_normal
from bayesdrop._regression.design.row_blocks import Rows
from bayesdrop._regression.fitting.averaging import averaged_log_odds
from bayesdrop._regression.fitting.mode import Start, find_modes
from bayesdrop._regression.fitting.objective import Likelihood, LogPosterior, evaluate_together
from bayesdrop._regression.fitting.point_fit import PointFit, fit_point
from bayesdrop._regression.fitting.shrinkage import heavy_tailed, shrinkage_of
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import Problem, Shrinkage
from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.loo_scorer import mean_square, score_errors
from bayesdrop._tuning.rule import Scored, with_gain
from bayesdrop._tuning.splits import Split

# So that the error of a score stays a small, fixed share of its standard error.
_TOLERANCE_PER_ROW = 1e-4


class _Fits(NamedTuple):
    """One of each for every fold."""

    modes: Sequence[PointFit]
    shrinkages: Sequence[Shrinkage]
    likelihood: Likelihood
    laws: Sequence[tuple[PointFit, NDArray]]  # the sparse prior's own modes, and the sds they give


class FoldScorer:
    def __init__(
        self, problem: Problem, splits: list[Split], parallel: joblib.Parallel, calibrate: Any
    ) -> None:
        self._problem, self._splits, self._parallel = problem, splits, parallel
        self._calibrate = calibrate
        family, response, factors = problem.family, problem.response, problem.predictor.factors
        # A sum of terms is nearly normal, but a log link feels its tails, and a group's effect is
        # a single large term.
        self._gaussian = not (family.conjugate or factors or family.link is LOG)
        self._dispersions = [p for p in problem.parameters if p.is_dispersion]
        self._tolerance = _TOLERANCE_PER_ROW * response.weights.sum()
        self._training = [problem.with_weights(split.train) for split in splits]
        self._rows = np.concatenate([split.test for split in splits])
        self._fold = np.repeat(np.arange(len(splits)), [len(split.test) for split in splits])
        # A row that several folds test counts for no more than its weight.
        weights = np.concatenate([split.test_weights for split in splits])
        tested = np.bincount(self._rows, weights, len(response.y))[self._rows]
        self.weights = weights * np.minimum(response.weights[self._rows] / tested, 1.0)
        # For each factor and test row, whether the row's group is new.
        self._new = np.array(
            [
                np.concatenate([~np.isin(f.values[s.test], f.values[s.train > 0]) for s in splits])
                for f in factors
            ]
        ).reshape(len(factors), len(self._rows))
        wholes = [f for f, new in zip(factors, self._new, strict=True) if new.all()]
        self.held_out_whole = [factor.name for factor in wholes]
        # Rows of a group that is held out whole err together, so standard errors count groups.
        whole = min(wholes, key=lambda f: len(f.labels), default=None)
        self._units = np.unique(
            self._rows if whole is None else whole.values[self._rows], return_inverse=True
        )[1]
        observations = self.weights / problem.one_row[self._rows]
        self._counts = np.bincount(self._units, observations) if whole is None else None

    def __call__(self, setting: Setting, near: Scored | None) -> Scored:
        problem, last = self._problem, near and near.fits
        laws = self._laws(setting, near) if setting.prior == "sparse" else ()
        shrinkages = [shrinkage_of(problem, setting, relative) for _, relative in laws]
        shrinkages = shrinkages or [shrinkage_of(problem, setting)] * len(self._splits)
        starts = last.modes if last else [None] * len(self._splits)
        if laws and not (last and last.laws is laws) and not problem.family.conjugate:
            starts = starts if problem.predictor.factors else [mode for mode, _ in laws]
        if last and np.array_equal(last.shrinkages[0].rates, shrinkages[0].rates):
            likelihood = last.likelihood
        else:
            rates = None if problem.family.conjugate else shrinkages[0].rates
            likelihood = Likelihood(problem, rates, self._gaussian, rough=True)
        if problem.family.conjugate or problem.predictor.factors:
            # The other families keep the priors of the whole problem, as a fold may lack a class.
            modes = self._parallel(
                joblib.delayed(fit_point)(
                    part if problem.family.conjugate else problem, own, start, likelihood, s.train
                )
                for part, own, start, s in zip(
                    self._training, shrinkages, starts, self._splits, strict=True
                )
            )
        else:
            modes = self._modes(self._densities(shrinkages, likelihood), starts, self._tolerance)
        fits = _Fits(modes, shrinkages, likelihood, laws)
        return self._scored(setting, fits, self._held_out(fits), self._calibrate)

    def averaged(self, scored: Scored) -> Scored:
        """The same fits, with two classes' probabilities averaged over each fold's posterior."""
        fits, design = scored.fits, self._problem.design
        densities, variance = self._densities(fits.shrinkages, fits.likelihood), []
        ats = evaluate_together(densities, np.array([mode.point for mode in fits.modes]))
        for density, at, split in zip(densities, ats, self._splits, strict=True):
            tested = replace(design, rows=Rows.split(design.matrix()[split.test]))
            variance.append(density.precision(at).variance(tested))
        h = averaged_log_odds(self._held_out(fits), np.concatenate(variance))
        return self._scored(replace(scored.setting, averaged=True), fits, h, False)

    def _laws(self, setting: Setting, near: Scored | None) -> Any:
        """Each fold fits its own variances, since they learn from y."""
        problem, last = self._problem, near.fits.laws if near else ()
        if near and last and near.setting.sparse_width == setting.sparse_width:
            return last
        law, tolerance = heavy_tailed(problem, setting), self._tolerance
        if problem.family.conjugate:  # Its law holds σ at the sd of y.
            error = mean_square(near.total, self.weights) if near else 0.0
            tolerance *= max(error / problem.response.spread**2, _TOLERANCE_PER_ROW)
        densities = [law(split.train) for split in self._splits]
        modes = self._modes(densities, [m for m, _ in last] or [None] * len(densities), tolerance)
        return [(m, density.relative(m.point)) for m, density in zip(modes, densities, strict=True)]

    def _densities(self, shrinkages: Any, likelihood: Likelihood) -> list[LogPosterior]:
        pairs = zip(shrinkages, self._splits, strict=True)
        return [LogPosterior(self._problem, own, likelihood, split.train) for own, split in pairs]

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

    def _held_out(self, fits: _Fits) -> NDArray:
        """Each test row's predictor, without its offset."""
        problem = self._problem
        theta = fits.likelihood.split(np.array([mode.point for mode in fits.modes]))[0]
        h = problem.design.dot(np.hstack(list(theta))).reshape(-1, len(theta), problem.outputs)
        h = h[self._rows, self._fold]
        return h if problem.family.per_class else h[:, 0]

    def _scored(self, setting: Setting, fits: _Fits, h: NDArray, calibrate: Any) -> Scored:
        response = self._problem.response
        if self._problem.family.conjugate:
            target = (response.y - response.offset)[self._rows]
            levels = np.array([part.intercept_mean for part in self._training])[self._fold]
            setting, scores = score_errors(
                setting, target - h, target - levels, self.weights, calibrate
            )
        else:
            at = partial(self._scores, fits, h)
            setting = with_gain(setting, lambda gain: at(gain).sum(), calibrate)
            scores = at(setting.gain)
        notes = {"expectation": "gaussian" if self._gaussian else "exact"}
        by_unit = np.bincount(self._units, scores)
        converged = all(mode.converged for mode in fits.modes)
        return Scored(setting, by_unit.sum(), by_unit.view, self._counts, notes, fits, converged)

    def _scores(self, fits: _Fits, h: NDArray, gain: float) -> NDArray:
        """Under the noise, and the spread of new groups, that suit rows which were held out.

        That holds at rate 0 too, where they stand in for the uncertainty that a mode leaves out.
        """
        problem, rows = self._problem, self._rows
        h = gain * h + (0.0 if problem.family.per_class else problem.response.offset[rows])
        parts: Any = [slice(None)]
        if problem.parameters or self._new.any():
            parts = [self._fold == k for k in range(len(fits.modes))]
        tested = [(rows[part], h[part]) for part in parts]
        if not self._new.any():
            shifts = self._shifts(fits, tested, self.weights)
            scores = self._log_densities(fits, tested, shifts)
            # A prediction that overflows loses to any other, and leaves the table finite.
            return np.fmax(self.weights * scores, -1e100)

        # Rows of new groups cannot tell the noise from the groups' spread, so fitted rows set it.
        shifts = np.zeros(0)
        if self._dispersions:
            train = self._splits[0].train
            fitted = problem.design.dot(fits.likelihood.split(fits.modes[0].point)[0][:, 0])
            shifts = self._shifts(
                fits, [(train > 0, (fitted + problem.response.offset)[train > 0])], train[train > 0]
            )
        scales = np.array([mode.scales for mode in fits.modes])[self._fold].T
        sd = problem.family.unit(problem.response) * np.sqrt(np.sum(scales**2 * self._new, axis=0))
        params = self._params(fits, shifts)
        table = np.hstack(
            [
                over_normal(partial(self._log_density, own, rows[part]), h[part], sd[part])
                for own, part in zip(params, parts, strict=True)
            ]
        )
        return np.fmax(self.weights * at_spread(table, best_spread(table, self.weights)), -1e100)

    def _shifts(self, fits: _Fits, tested: list[Any], weights: NDArray) -> NDArray:
        def score(shifts: NDArray) -> float:
            return weights @ self._log_densities(fits, tested, shifts)

        return best_shifts(score, len(self._dispersions), weights.sum())

    def _params(self, fits: _Fits, shifts: NDArray) -> list[Variables]:
        """Of each fold."""
        found = [fits.likelihood.params(fits.likelihood.split(m.point)[1]) for m in fits.modes]
        for params in found:
            for p, shift in zip(self._dispersions, shifts, strict=True):
                params[p.name] = p.floor + (params[p.name] - p.floor) * np.exp(shift)
        return found

    def _log_densities(self, fits: _Fits, tested: list[Any], shifts: NDArray) -> NDArray:
        pairs = zip(self._params(fits, shifts), tested, strict=False)
        return np.concatenate([self._log_density(params, *each) for params, each in pairs])

    def _log_density(self, params: Variables, rows: NDArray, h: NDArray) -> NDArray:
        family, response = self._problem.family, self._problem.response
        trials = {} if response.trials is None else {"trials": response.trials[rows]}
        with np.errstate(all="ignore"):
            return family.log_density(NUMPY, response.y[rows], h, **params, **trials)
