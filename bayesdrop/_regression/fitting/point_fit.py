"""A quick fit, as a search needs many of: the mode of θ, at an estimate of each factor's sd.

The joint mode of effects and their sd is degenerate, at sd 0. So the effects are integrated out,
exactly in the conjugate family and otherwise as a normal with the rows' curvature. The mode of what
is left, in log sd, is a fixed point of Schall's (1991) update. With the half-normal(a) prior it is

    sd² ← (Σ effect² + sd²) / (the effective number of effects + sd²/a²).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.mode import Start, find_mode
from bayesdrop._regression.fitting.objective import Likelihood, LogPosterior
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import GROUP_SD_SCALE, Problem, Shrinkage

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
    shrinkage: Shrinkage,
    last: PointFit | None = None,
    likelihood: Likelihood | None = None,
    weights: NDArray | None = None,
) -> PointFit:
    """Starting from the `last` fit. The final two arguments are as for `LogPosterior`."""
    point: Any = last and last.point
    factors = problem.predictor.factors
    scales = np.ones(len(factors)) if last is None else last.scales
    for _ in range(_MOST_ROUNDS):
        shrinkage = problem.with_scales(shrinkage, scales)
        if problem.family.conjugate:
            fit = Conjugate(problem, shrinkage)
            point, converged = fit.mean, True
        else:
            density = LogPosterior(problem, shrinkage, likelihood, weights)
            point, at, converged, _ = find_mode(density, _MODE_TOLERANCE, point)
        if not factors:
            return PointFit(point, scales, converged)
        if problem.family.conjugate:
            precision, size = fit.precision, (fit.rate / fit.shape) ** 0.5
        else:
            precision, size = density.precision(at), problem.unit
        learned = 1 - precision.coefficient_variances() / shrinkage.prior_sd**2
        updated = _updated(problem, scales, point, learned, size)
        if np.allclose(updated, scales, _SCALE_TOLERANCE, 0):
            return PointFit(point, updated, converged)
        scales = updated
    return PointFit(point, scales, False)


def mode_by_name(problem: Problem, shrinkage: Shrinkage) -> Variables:
    """The variables of `fit_point`, in a family with one predictor that is not conjugate."""
    likelihood = Likelihood(problem, shrinkage.rates)
    fit = fit_point(problem, shrinkage, likelihood=likelihood)
    found = {name: values[0] for name, values in likelihood.variables(fit.point[None]).items()}
    sds = zip(problem.predictor.factors, problem.unit * fit.scales, strict=True)
    return found | {factor.sd: sd for factor, sd in sds}


def _updated(
    problem: Problem, scales: NDArray, theta: NDArray, learned: NDArray, size: float
) -> NDArray:
    """A factor's sd is its scale times `size`."""
    prior_scale, squares = GROUP_SD_SCALE * problem.family.unit(problem.response) / size, []
    for scale, place in zip(scales, problem.predictor.places[1:], strict=True):
        count = max(learned[place].sum(), 0.0) + (scale / prior_scale) ** 2
        squares.append((np.sum((theta[place] / size) ** 2) + scale**2) / count)
    return np.minimum(np.sqrt(squares), LARGEST_SCALE)
