"""Fitting the spread of predictions to rows that were held out."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

_LARGEST_SHIFT = 25.0
# Close at the centre, since a large count's density is a narrow peak, and out to 45 sds.
_NODES = np.sinh(np.linspace(-4.5, 4.5, 301))
_LOG_SPREADS = -2.0, 2.5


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
