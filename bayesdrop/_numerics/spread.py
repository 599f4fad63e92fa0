"""Fitting the spread of predictions to rows that were held out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

_LARGEST_SHIFT = 25.0
# Close at the centre, since a large count's density is a narrow peak, and out to 45 sds.
_NODES = np.sinh(np.linspace(-4.5, 4.5, 301))
_LOG_SPREADS = -2.0, 2.5
_OFFSETS = 0.05 * np.sinh(np.linspace(-4, 4, 25))  # of a log spread from the best one


def best_shifts(score: Callable[[NDArray], float], size: int, rows: float) -> NDArray:
    """The shifts of unconstrained parameters at which the log density of so many rows peaks."""
    zeros = np.zeros(size)

    def loss(shifts: NDArray) -> float:
        fall = np.fmin((start - score(shifts)) / rows, 1e300)
        # The score falls off exponentially as a scale shrinks, which would stall a line search.
        return fall if fall < 0 else np.log1p(fall)

    with np.errstate(all="ignore"):
        if not size or not np.isfinite(start := score(zeros)):
            return zeros
        bounds = [(-_LARGEST_SHIFT, _LARGEST_SHIFT)] * size
        options = {"gtol": 1e-3, "ftol": 1e-12, "eps": 1e-5}
        return optimize.minimize(loss, zeros, method="L-BFGS-B", bounds=bounds, options=options).x


def over_normal(log_density: Callable[[NDArray], NDArray], mean: NDArray, sd: NDArray) -> NDArray:
    """Each row's log density across its normal predictor, as (nodes, rows), for `at_spread`."""
    with np.errstate(all="ignore"):
        return np.fmax([log_density(mean + sd * node) for node in _NODES], -1e100)


def at_spread(table: NDArray, spread: float) -> NDArray:
    """Each row's log density, averaged over its predictor with `spread` times the tabled sd.

    The spread moves the nodes' weights and not the nodes, so a missed peak favours no spread.
    """
    chances = special.log_softmax(np.log(np.hypot(1, _NODES)) - (_NODES / spread) ** 2 / 2)
    return special.logsumexp(table + chances[:, None], axis=0)


def best_spread(table: NDArray, weights: NDArray) -> float:
    found = optimize.minimize_scalar(
        lambda log: -weights @ at_spread(table, np.exp(log)),
        bounds=_LOG_SPREADS,
        options={"xatol": 0.01},
    )
    return float(np.exp(found.x))


def spread_draws(
    parts: Sequence[Any], weights: NDArray, groups: NDArray, prior_scale: float, count: int
) -> NDArray:
    """From the spread's posterior under a half-normal prior, since a few groups cannot fix it.

    Each part is the arguments of `over_normal` for some rows. Rows of one group err together, so
    the log density is divided by the design effect of its slope.
    """
    unit = best = 1.0
    for _ in range(2):  # The first table may not reach far enough.
        unit *= best
        table = np.hstack([over_normal(at, mean, unit * sd) for at, mean, sd in parts])
        best = best_spread(table, weights)
    slopes = at_spread(table, best * 1.01) - at_spread(table, best / 1.01)
    by_row, by_group = weights @ slopes**2, np.sum(np.bincount(groups, weights * slopes) ** 2)
    temper = by_row / by_group if by_group > by_row else 1.0
    logs = np.clip(np.log(best) + _OFFSETS, *_LOG_SPREADS)
    middles, widths = (logs[1:] + logs[:-1]) / 2, np.diff(np.exp(logs))
    scores = temper * np.array([weights @ at_spread(table, np.exp(log)) for log in middles])
    scores -= (unit * np.exp(middles) / prior_scale) ** 2 / 2
    below = np.cumsum([0, *widths * np.exp(scores - scores.max())])
    # Evenly spaced quantiles, in an order that no chain follows.
    quantiles = (np.random.default_rng(0).permutation(count) + 0.5) / count
    return unit * np.exp(np.interp(quantiles * below[-1], below, logs))


def respread(predictor: NDArray, spread: Any) -> NDArray:
    """Draws in the same order along the first axis, but normal, with `spread` times the sd.

    The spread was fitted to a normal. A few groups give heavy tails, which it would multiply.
    """
    scores = special.ndtri((np.arange(len(predictor)) + 0.5) / len(predictor))
    normal = np.empty_like(predictor)
    np.put_along_axis(normal, predictor.argsort(axis=0), scores[:, None], axis=0)
    return predictor.mean(axis=0) + spread * predictor.std(axis=0) * normal
