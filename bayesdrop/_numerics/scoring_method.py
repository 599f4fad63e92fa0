"""The peak of a sum of rows' log densities in a few parameters, whatever their scales.

Each step is Newton's, with the outer products of the rows' gradients for the curvature (Berndt,
Hall, Hall and Hausman 1974). So it needs only the rows' values, and a few dozen of those.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_STEPS = 60
_TOLERANCE = 0.005  # nats that a further step would gain
_FIRST_DIFFERENCE, _DIFFERENCE = 1e-5, 1e-3  # the second is in sds of the last step's curvature
_LONGEST_STEP = 2.0


class Objective(NamedTuple):
    rows: Callable[[NDArray], NDArray]  # each row's log density
    counts: NDArray
    log_prior: Callable[[NDArray], float]  # It is smooth, and cheap beside the rows.
    lower: NDArray
    upper: NDArray


def peak(objective: Objective, start: NDArray, is_free: NDArray) -> tuple[NDArray, float]:
    """The best point that differs from `start` only where it `is_free`, and its value."""
    point, rows = start, objective.rows(start)
    value = objective.counts @ rows + objective.log_prior(start)
    steps = np.full(len(start), _FIRST_DIFFERENCE)
    for _ in range(_MOST_STEPS if np.isfinite(value) and is_free.any() else 0):
        gradient, curvature = _derivatives(objective, point, rows, steps, is_free)
        steps = np.minimum(_DIFFERENCE / np.sqrt(np.diag(curvature)), _DIFFERENCE)
        is_held = np.where(gradient > 0, point >= objective.upper, point <= objective.lower)
        moving = np.flatnonzero(is_free & ~is_held)
        direction = np.zeros(len(point))
        direction[moving] = np.linalg.solve(curvature[np.ix_(moving, moving)], gradient[moving])
        if gradient @ direction / 2 < _TOLERANCE:
            break
        found = _line_search(objective, point, value, direction, gradient @ direction)
        if found is None:
            break
        point, rows, value = found
    return point, float(value)


def _derivatives(
    objective: Objective, point: NDArray, rows: NDArray, steps: NDArray, is_free: NDArray
) -> tuple[NDArray, NDArray]:
    slopes, pulls = np.zeros((len(point), len(rows))), np.zeros(len(point))
    bends, middle = np.ones(len(point)), objective.log_prior(point)
    for k in np.flatnonzero(is_free):
        step = steps[k] * (np.arange(len(point)) == k)
        slopes[k] = (objective.rows(point + step) - rows) / steps[k]
        above, below = (objective.log_prior(point + side) for side in (step, -step))
        if np.isfinite(above + below):
            pulls[k] = (above - below) / (2 * steps[k])
            bends[k] = max((2 * middle - above - below) / steps[k] ** 2, 1e-3)
    slopes[np.abs(slopes) > 1e50] = 0.0  # A row that leaves its support is for the line search.
    curvature = (slopes * objective.counts) @ slopes.T
    curvature += np.diag(bends + 1e-10 * np.diag(curvature))
    return slopes @ objective.counts + pulls, curvature


def _line_search(
    objective: Objective, point: NDArray, value: float, direction: NDArray, slope: float
) -> tuple[NDArray, NDArray, float] | None:
    def at(length: float) -> tuple[NDArray, NDArray, float]:
        trial = np.clip(point + length * direction, objective.lower, objective.upper)
        rows = objective.rows(trial)
        return trial, rows, objective.counts @ rows + objective.log_prior(trial)

    longest = _LONGEST_STEP / np.abs(direction).max()
    length = min(1.0, longest)
    for _ in range(12):
        found = at(length)
        gain = found[2] - value
        # Far from the peak the outer products are a poor curvature, so a parabola corrects it.
        ratio = gain / (length * slope) if np.isfinite(gain) else -np.inf
        factor = np.clip(0.5 / max(1 - ratio, 1e-9), 0.1, 4.0)
        if gain > 0 and 0.7 < factor < 1.4:
            return found
        if gain > 0:
            return max(found, at(min(length * factor, longest)), key=lambda each: each[2])
        length *= factor
    return None
