"""Scoring a setting of the normal family by leave-one-out, in closed form."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.point_fit import fit_point
from bayesdrop._regression.fitting.shrinkage import shrinkage_of
from bayesdrop._regression.model.problem import Problem, Shrinkage
from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.rule import Scored, with_gain

_MOST_DEFICIT = 1.25  # in σ², at which 90% intervals cover 86%


def score_by_loo(problem: Problem, calibrate: Any, setting: Setting, near: Scored | None) -> Scored:
    """The factors' sds are estimated from all the rows."""
    shrinkage, response, point = shrinkage_of(problem, setting), problem.response, None
    if problem.predictor.factors:
        point = fit_point(problem, shrinkage, near.fits if near else None)
        shrinkage = problem.with_scales(shrinkage, point.scales)
        # As with the features: centred effects must not take over from the intercept.
        shrinkage.prior_sd[0] = max(shrinkage.prior_sd[0], 10 * point.scales.max())
    fit, weights = Conjugate(problem, shrinkage), response.weights
    if fit.is_pooled and not calibrate:
        total = _total(fit.typical_error() ** 2, weights)  # with no pass over the rows
        by_row = cache(lambda: _scores(fit.loo_errors(), weights))
    else:
        others = np.maximum(weights.sum() - problem.one_row, 1e-300)
        plain = response.spread * problem.target * weights.sum() / others
        errors = _loo_errors(problem, shrinkage, fit)
        setting, scores = score_errors(setting, errors, plain, weights, calibrate)
        total, by_row = scores.sum(), cache(scores.view)
    is_corrected = shrinkage.rates.any() or setting.prior == "sparse"
    return Scored(
        setting,
        total,
        by_row,
        counts=weights / problem.one_row,
        notes={"expectation": "exact"},
        fits=point,
        converged=not point or point.converged,
        is_overconfident=lambda: not is_corrected and fit.noise_deficit() > _MOST_DEFICIT,
    )


def _loo_errors(problem: Problem, shrinkage: Shrinkage, fit: Conjugate) -> NDArray:
    """The closed form keeps a row's share of the dropout penalty, so a lone row needs a refit."""
    rest = problem.without_lone_rows if shrinkage.rates.any() else None
    if rest is None:
        return fit.loo_errors()
    response, predicted = problem.response, problem.design.dot(Conjugate(rest, shrinkage).mean)
    is_lone = rest.response.weights == 0
    return np.where(is_lone, response.y - response.offset - predicted, fit.loo_errors())


def score_errors(
    setting: Setting, errors: NDArray, plain: NDArray, weights: NDArray, calibrate: Any
) -> tuple[Setting, NDArray]:
    """By the normal that fits all the held-out errors, since σ also holds dropout's variance.

    A gain turns the predictions about the mean of the training rows, whose errors are `plain`.
    """

    def gained(gain: float) -> NDArray:
        return _capped(gain * errors + (1 - gain) * plain, plain)

    def total(gain: float) -> float:
        return _total(np.average(gained(gain) ** 2, weights=weights), weights)

    setting = with_gain(setting, total, calibrate)
    return setting, _scores(gained(setting.gain), weights)


def _capped(errors: NDArray, target: NDArray) -> NDArray:
    """At the range of y, or one wild cell of X would decide a search by itself."""
    bound = np.ptp(target) or np.inf
    return np.clip(errors, -bound, bound)


def mean_square(total: float, weights: NDArray) -> float:
    """Of the errors that score this total."""
    return float(np.exp(-2 * total / weights.sum() - 1) / (2 * np.pi))


def _total(mean_square: float, weights: NDArray) -> float:
    return -weights.sum() * (np.log(2 * np.pi * max(mean_square, 1e-300)) + 1) / 2


def _scores(errors: NDArray, weights: NDArray) -> NDArray:
    variance = max(np.average(errors**2, weights=weights), 1e-300)
    return -weights * (np.log(2 * np.pi * variance) + errors**2 / variance) / 2
