"""A quick fit, as a search needs many of: the mode of θ, at an estimate of each factor's sd.

The joint mode of effects and their sd is degenerate, at sd 0. So the effects are integrated out,
exactly in the conjugate family and otherwise as a normal with the rows' curvature. The mode of what
is left, in log sd, is a fixed point of Schall's (1991) update. With the half-normal(a) prior it is

    sd² ← (Σ effect² + sd²) / (the effective number of effects + sd²/a²).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.blocks import Predictor, Variables
from bayesdrop._regression.conjugate import Conjugate
from bayesdrop._regression.mode import Start, find_mode
from bayesdrop._regression.objective import Evaluation, Likelihood, LogPosterior
from bayesdrop._regression.precision import Curvature
from bayesdrop._regression.problem import GROUP_SD_SCALE, Problem

LARGEST_SCALE = 1e5  # Past this multiple of σ, the elimination of effects loses its digits.
_MODE_TOLERANCE = 1e-4
_SCALE_TOLERANCE = 0.005
_MOST_ROUNDS = 200


class PointFit(NamedTuple):
    point: NDArray
    scales: NDArray  # of the factors
    converged: bool
    onward: Start = Start()


def fit_point(
    problem: Problem,
    predictor: Predictor,
    last: PointFit | None = None,
    likelihood: Likelihood | None = None,
    weights: NDArray | None = None,
) -> PointFit:
    """Starting from the `last` fit. The final two arguments are as for `LogPosterior`."""
    point: Any = last and last.point
    scales = np.ones(len(predictor.factors)) if last is None else last.scales
    for _ in range(_MOST_ROUNDS):
        predictor = predictor.with_scales(scales)
        if problem.family.conjugate:
            fit = Conjugate(problem, predictor)
            point, converged, size = fit.mean, True, (fit.rate / fit.shape) ** 0.5
        else:
            density = LogPosterior(problem, predictor, likelihood, weights)
            point, at, converged, _ = find_mode(density, _MODE_TOLERANCE, point)
            size = problem.family.unit(problem.response)
        if not predictor.factors:
            return PointFit(point, scales, converged)
        if problem.family.conjugate:
            precision = fit.precision
        else:
            precision = problem.form(row_curvature(density, at), density.odds, density.prior_sd)
        updated = _updated(problem, predictor, point, precision.coefficient_variances(), size)
        if np.allclose(updated, scales, _SCALE_TOLERANCE, 0):
            return PointFit(point, updated, converged)
        scales = updated
    return PointFit(point, scales, False)


def mode_by_name(problem: Problem, predictor: Predictor) -> Variables:
    """The variables of `fit_point`, in a family with one predictor that is not conjugate."""
    likelihood = Likelihood(problem, predictor.rates)
    fit = fit_point(problem, predictor, likelihood=likelihood)
    sds = problem.family.unit(problem.response) * fit.scales
    found = likelihood.variables(predictor, fit.point[None])
    return {name: values[0] for name, values in found.items()} | {
        factor.sd: sd for factor, sd in zip(predictor.factors, sds, strict=True)
    }


def row_curvature(density: LogPosterior, at: Evaluation) -> Curvature:
    """Without the rows whose log density bends upwards."""
    rows = at.curvature[:, 0]
    return Curvature(density.design, np.maximum(rows, 1e-12 * np.abs(rows)))


def _updated(
    problem: Problem, predictor: Predictor, theta: NDArray, variances: NDArray, size: float
) -> NDArray:
    """A factor's sd is its scale times `size`."""
    learned = 1 - variances / problem.prior_sd(predictor) ** 2
    prior_scale, squares = GROUP_SD_SCALE * problem.family.unit(problem.response) / size, []
    for factor, place in zip(predictor.factors, predictor.places[1:], strict=False):
        count = max(learned[place].sum(), 0.0) + (factor.scale / prior_scale) ** 2
        squares.append((np.sum((theta[place] / size) ** 2) + factor.scale**2) / count)
    return np.minimum(np.sqrt(squares), LARGEST_SCALE)
