"""Scoring a setting of the normal family by leave-one-out, in closed form."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.point_fit import fit_point
from bayesdrop._regression.fitting.shrinkage import shrinkage_of
from bayesdrop._regression.model.problem import Problem
from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.rule import Scored, with_gain


def score_by_loo(problem: Problem, calibrate: Any, setting: Setting, near: Scored | None) -> Scored:
    """The factors' sds are estimated from all the rows."""
    shrinkage, response, point = shrinkage_of(problem, setting), problem.response, None
    if problem.predictor.factors:
        point = fit_point(problem, shrinkage, near.fits if near else None)
        shrinkage = problem.with_scales(shrinkage, point.scales)
        # As with the features: centred effects must not take over from the intercept.
        shrinkage.prior_sd[0] = max(shrinkage.prior_sd[0], 10 * point.scales.max())
    fit, weights = Conjugate(problem, shrinkage), response.weights
    rest = weights / problem.one_row, {"expectation": "exact"}, point, not point or point.converged
    if fit.is_pooled and not calibrate:  # The total then takes no pass over the rows.
        total = _total(fit.typical_error() ** 2, weights)
        return Scored(setting, total, cache(lambda: _scores(fit.loo_errors(), weights)), *rest)
    others = np.maximum(weights.sum() - problem.one_row, 1e-300)
    plain = response.spread * problem.target * weights.sum() / others
    setting, scores = score_errors(setting, fit.loo_errors(), plain, weights, calibrate)
    return Scored(setting, scores.sum(), scores.view, *rest)


def score_errors(
    setting: Setting, errors: NDArray, plain: NDArray, weights: NDArray, calibrate: Any
) -> tuple[Setting, NDArray]:
    """By the normal that fits all the held-out errors, since σ also holds dropout's variance.

    A gain turns the predictions about the mean of the training rows, whose errors are `plain`.
    """

    def total(gain: float) -> float:
        return _total(np.average((plain + gain * (errors - plain)) ** 2, weights=weights), weights)

    setting = with_gain(setting, total, calibrate)
    return setting, _scores(setting.gain * errors + (1 - setting.gain) * plain, weights)


def mean_square(total: float, weights: NDArray) -> float:
    """Of the errors that score this total."""
    return float(np.exp(-2 * total / weights.sum() - 1) / (2 * np.pi))


def _total(mean_square: float, weights: NDArray) -> float:
    return -weights.sum() * (np.log(2 * np.pi * max(mean_square, 1e-300)) + 1) / 2


def _scores(errors: NDArray, weights: NDArray) -> NDArray:
    variance = max(np.average(errors**2, weights=weights), 1e-300)
    return -weights * (np.log(2 * np.pi * variance) + errors**2 / variance) / 2
