"""The log density of very many rows near its mode, from a weighted sample of them.

Its value and gradient at the mode, and the part of its Hessian that the rows' curvature gives, come
from all the rows. The sample supplies the small remainder. Rows are drawn by their leverage, so the
few that inform a rare column are all there.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.design.row_blocks import Rows, stack
from bayesdrop._regression.fitting.objective import Evaluation, LogPosterior
from bayesdrop._regression.precision.tall import Curvature, Tall

_FEWEST_ROWS, _ROWS_PER_PARAMETER = 10_000, 200
_LEAST_SAVING = 5


def sample_size(density: LogPosterior, at: Evaluation) -> int | None:
    """None if sampling would not pay, or the rows' curvature leaves too much of the Hessian out."""
    size, design = max(_FEWEST_ROWS, _ROWS_PER_PARAMETER * len(density.start)), density.design
    applies = design.rows.in_memory and len(density.start) == design.shape[1] + 1
    applies = applies and at.curvature.min() >= 0
    return size if applies and design.shape[0] >= _LEAST_SAVING * size else None


class RowSample:
    def __init__(self, density: LogPosterior, point: NDArray, at: Evaluation, size: int) -> None:
        """`at` is the density at `point`."""
        problem, design, rows = density.likelihood.problem, density.design, at.curvature[:, 0]
        curvature = Curvature(design, np.maximum(rows, 0.0))
        leverage = Tall(curvature, density.odds, density.prior_sd).leverage()
        # A row without curvature here may have plenty a few sds away.
        leverage *= curvature.weights + density.weights * rows.sum() / density.weights.sum()
        chances = np.minimum(size * (leverage / leverage.sum() + 1 / len(rows)) / 2, 1.0)
        taken = np.random.default_rng(0).random(len(rows)) < chances
        few = replace(design, rows=Rows.split(stack(list(design.rows.map(_take, taken)))))
        by_row = {name: getattr(problem.response, name) for name in ("y", "offset", "trials")}
        by_row = {name: values[taken] for name, values in by_row.items() if values is not None}
        self._weights = (density.weights / chances)[taken]
        response = replace(problem.response, weights=self._weights, **by_row)
        self._likelihood = density.likelihood.of(replace(problem, response=response, design=few))
        self._density, self._point = density, point
        # The quadratic that the sample misses.
        own, (prior, slope) = (
            self._likelihood.evaluate(point[None], self._weights),
            density.log_prior(point),
        )
        self._value, self._slope = (
            at.value - prior - own.value[0],
            at.gradient - slope - own.gradient[0],
        )
        self._bend = curvature.gram - few.gram((curvature.weights / chances)[taken])

    def at_many(self, points: NDArray, gradient: bool = True) -> Evaluation:
        found = self._likelihood.evaluate(points, self._weights, gradient)
        for index, point in enumerate(points):
            (prior, slope), step = self._density.log_prior(point), point - self._point
            pull = self._bend @ step
            found.value[index] += prior + self._value + step @ (self._slope - pull / 2)
            if gradient:
                found.gradient[index] += slope + self._slope - pull
        return found


def _take(Z: NDArray, taken: NDArray) -> NDArray:
    return Z[np.flatnonzero(taken)]
