"""The route of an estimator, which predicts from one point and the variance about it.

Nothing is drawn, so the order of the rows, the columns and the classes cannot move the result.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.fitting.averaging import averaged_log_odds
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.mode import find_mode, warn_if_short
from bayesdrop._regression.fitting.objective import LogPosterior
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import Shrinkage
from bayesdrop._routes.regression import FEATURES, GAPS, RegressionRoute, RegressionRows
from bayesdrop._stage.calibration import Draws, Gains, Shift, gain_factor
from bayesdrop._stage.route import Knobs
from bayesdrop._tuning.splits import Split, make_splits

_VARIANCE = "variance"
_FOLD_TOLERANCE = 1e-3  # squared posterior sds from its mode


class Estimate(NamedTuple):
    coefficients: NDArray  # by feature and output
    intercepts: NDArray
    gain: float  # the multiple of a dropped feature's coefficient
    variance: float  # the multiple of σ², or if there is none of the predictor's variance
    gap_variances: NDArray


@dataclass(eq=False)
class EstimatorRoute(RegressionRoute):
    """If it `is_averaged`, two classes' probabilities are averaged over the posterior."""

    is_averaged: bool = False
    cv: Any = None  # as in `make_splits`
    whole_fit: Any = None  # its likelihood and its point, unless the family is conjugate

    def estimate(self, point: NDArray, sigma: float | None = None) -> Estimate:
        """The test stage of the fit's central point, and of its σ if it has one."""
        noise = {} if sigma is None else {"sigma": np.array([sigma])}
        fitted = self._variables(point, {**noise, _VARIANCE: np.ones(1)})
        calibration = self.calibration(fitted)
        found = self.gained(calibration.moved(fitted), calibration.gains)
        gain = gain_factor(calibration.gains.get(FEATURES, 0.0), self.shrinkage.rates.max())
        return Estimate(
            found["w"].reshape(-1, self.problem.outputs),
            found["intercept"].reshape(self.problem.outputs),
            float(self.setting.gain * gain),
            float(found[_VARIANCE][0] if sigma is None else (found["sigma"][0] / sigma) ** 2),
            np.array(calibration.gap_variances),
        )

    @cached_property
    def knobs(self) -> Knobs:
        """One point has no spread, so the variance about it is shifted instead."""
        knobs = super().knobs
        return replace(knobs, shifts={_VARIANCE: Shift()}) if self.is_averaged else knobs

    @property
    def has_seen_rows(self) -> bool:
        """No weights can leave a row out of one point."""
        return True

    def rows(self, most: float) -> list[RegressionRows]:
        return super().rows(np.inf)

    def folds(self, draws: Draws, most: float) -> Iterator[tuple[RegressionRows, Variables]]:
        noise = {name: draws[name] for name in draws.keys() & {"sigma", _VARIANCE}}
        refit = self._conjugate if self.problem.family.conjugate else self._mode
        for split, shrinkage in self.with_priors(make_splits(self.problem, self.cv)):
            rows = _TestRows(self, split.is_tested, split.test_weights)
            point, rows.variance = refit(split, shrinkage, rows.problem.design)
            yield rows, self._variables(point, noise)

    def _conjugate(self, split: Split, shrinkage: Shrinkage, tested: Design) -> tuple[NDArray, Any]:
        """A fold's point, and the variance of each tested row's predictor."""
        fit = Conjugate(self.problem.with_weights(split.train), shrinkage)
        return fit.mean, fit.precision.variance(tested)

    def _mode(self, split: Split, shrinkage: Shrinkage, tested: Design) -> tuple[NDArray, Any]:
        """As `_conjugate`. Training rows keep the smoothing that centred the whole fit."""
        likelihood, start = self.whole_fit
        density = LogPosterior(self.problem, shrinkage, likelihood, split.train)
        mode = find_mode(density, _FOLD_TOLERANCE, start)
        warn_if_short(mode)
        return mode.point, density.precision(mode.at).variance(tested) if self.is_averaged else 0.0

    def _variables(self, point: NDArray, noise: Draws) -> Variables:
        theta = point.reshape(1, -1, self.problem.outputs)
        theta = theta if self.problem.family.per_class else theta[..., 0]
        return {**self.problem.coefficients(theta), **noise}


class _TestRows(RegressionRows):
    """Their density is the one that the estimator would predict."""

    variance: Any = 0.0  # of each one's predictor, over σ² if there is one

    @property
    def reads(self) -> list[str]:
        return [*super().reads, _VARIANCE]

    def log_density(self, predictor: NDArray, draws: Draws, gains: Gains) -> NDArray:
        if self.problem.family.conjugate:
            variance = draws["sigma"] ** 2 * (1 + self.variance)
            if GAPS in gains:
                variance = variance + ((1 + gains[GAPS]) * self.gap_sds) ** 2
            return stats.norm.logpdf(self.problem.response.y, predictor[..., 0], np.sqrt(variance))
        variance = draws[_VARIANCE] * np.reshape(self.variance, (-1, 1))
        return super().log_density(averaged_log_odds(predictor, variance), draws, gains)
