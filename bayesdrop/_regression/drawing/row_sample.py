"""The log density of very many rows near its mode, from a weighted sample of them.

Its value and gradient at the mode, and the part of its Hessian that the rows' curvature gives, come
from all the rows. The sample supplies the small remainder. Rows are drawn by their leverage, so the
few that inform a rare column are all there.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.fitting.objective import Evaluation, Likelihood, LogPosterior
from bayesdrop._regression.precision.tall import Tall

_FEWEST_ROWS, _ROWS_PER_PARAMETER = 10_000, 200
_LEAST_SAVING = 5


def sample_size(density: LogPosterior, at: Evaluation) -> int | None:
    """None if sampling would not pay, or the rows' curvature leaves too much of the Hessian out."""
    size, design = max(_FEWEST_ROWS, _ROWS_PER_PARAMETER * len(density.start)), density.design
    applies = design.rows.in_memory and len(density.start) == design.shape[1] + 1
    applies = applies and at.curvature.min() >= 0
    return size if applies and design.shape[0] >= _LEAST_SAVING * size else None


class RowSample(LogPosterior):
    """Its prior also holds the quadratic that the sample misses."""

    def __init__(self, density: LogPosterior, point: NDArray, at: Evaluation, size: int) -> None:
        """`at` is the density at `point`."""
        problem = density.likelihood.problem
        precision = density.precision(at, Tall)
        rows, leverage = precision.curvature.weights, precision.leverage()
        # A row without curvature here may have plenty a few sds away.
        leverage *= rows + density.weights * rows.sum() / density.weights.sum()
        chances = np.minimum(size * (leverage / leverage.sum() + 1 / len(rows)) / 2, 1.0)
        taken = np.random.default_rng(0).random(len(rows)) < chances
        sample, shrinkage = problem.taking(taken), density.shrinkage
        sample.response = replace(sample.response, weights=(density.weights / chances)[taken])
        likelihood = Likelihood(sample, shrinkage.rates, density.likelihood.gaussian)
        if density.likelihood.variance is not None:
            likelihood = likelihood.smoothed(density.likelihood.variance[taken])
        super().__init__(sample, shrinkage, likelihood)
        own = LogPosterior(sample, shrinkage, likelihood)(point)
        self._value, self._slope = at.value - own.value, at.gradient - own.gradient
        self._point = point
        self._bend = precision.curvature.gram - sample.design.gram((rows / chances)[taken])

    def log_prior(self, point: NDArray) -> tuple[float, NDArray]:
        (value, slope), step = super().log_prior(point), point - self._point
        pull = self._bend @ step
        return value + self._value + step @ (self._slope - pull / 2), slope + self._slope - pull
