"""Draws from Laplace's approximation to a GLM's dropout posterior, at any width."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._numerics.laplace import laplace, standardise
from bayesdrop._numerics.multivariate_normal import Normal
from bayesdrop._numerics.pareto import PARETO_DRAWS, report_pareto_k
from bayesdrop._regression.drawing.centring import centred
from bayesdrop._regression.drawing.nested_laplace import draw_nested
from bayesdrop._regression.drawing.row_sample import RowSample, sample_size
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.mode import Mode, fit_mode
from bayesdrop._regression.fitting.objective import Likelihood, LogPosterior
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import Problem, Shrinkage
from bayesdrop._regression.precision.tall import Tall

MOST_FOR_EXACT_HESSIAN = 400  # Each parameter costs one more gradient.
_DIFFERENCE_STEP = 1e-4  # in posterior sds
_FEWEST_PARETO_DRAWS = 200
_PILOT_DRAWS = 40
_HOPELESS_SPREAD = 40.0  # nats, from the median log ratio to the largest
_PARETO_WORK = 2e7  # draws × (rows + parameters)


class Draws(NamedTuple):
    points: NDArray
    log_ratios: NDArray  # log p − log q, for as many draws as Pareto k can afford
    hessian: str


def pareto_draws(rows: int, parameters: int) -> int:
    return int(np.clip(_PARETO_WORK / (rows + parameters), _FEWEST_PARETO_DRAWS, PARETO_DRAWS))


def laplace_draws(
    problem: Problem, shrinkage: Shrinkage, gaussian: bool, count: int, rng: np.random.Generator
) -> tuple[Variables, dict[str, Any]]:
    """Draws by name, and what the result should say of them."""
    if problem.family.conjugate:
        total, hessian = max(count, pareto_draws(*problem.design.shape)), "exact"
        theta, sigma, ratios = Conjugate(problem, shrinkage).draw_laplace(total, rng)
        draws = problem.coefficients(theta[:count]) | {"sigma": sigma[:count]}
    elif problem.predictor.factors:
        likelihood, hessian = Likelihood(problem, shrinkage.rates, gaussian), "row curvature"
        draws, ratios = _draw_with_groups(likelihood, shrinkage, count, rng)
    else:
        density = LogPosterior(problem, shrinkage, Likelihood(problem, shrinkage.rates, gaussian))
        points, ratios, hessian = draw_laplace(density, count, rng)
        draws = density.likelihood.variables(points)
    return draws, {"pareto_k": report_pareto_k(ratios, "laplace"), "hessian": hessian}


def draw_laplace(density: LogPosterior, count: int, rng: np.random.Generator) -> Draws:
    density, mode = centred(density, fit_mode(density))
    likelihood = density.likelihood
    # A softmax costs about a row for each pair of its classes.
    scored = pareto_draws(density.design.shape[0] * likelihood.outputs**2, len(mode.point))
    coupled = likelihood.drops or likelihood.outputs > 1 or len(density.own_curvature)
    rows_suffice = not coupled and mode.at.curvature.min() >= 0
    nearby, judge = density, _exact(density)  # Each is needed only within a few sds of the mode.
    if size := len(mode.point) <= MOST_FOR_EXACT_HESSIAN and sample_size(density, mode.at):
        nearby = RowSample(density, mode.point, mode.at, size)
        is_exact = judge is density
        judge = nearby if is_exact else RowSample(judge, mode.point, judge(mode.point), size)
    if len(mode.point) <= MOST_FOR_EXACT_HESSIAN and not rows_suffice:
        points, log_q = _exact_normal(density, nearby, mode).draw(max(count, scored), rng)
        hessian = "sampled rows" if size else "exact"
    else:
        points, log_q = _draw_from_rows(density, mode, max(count, scored), rng)
        hessian = "exact" if rows_suffice else "row curvature"
    log_ratios = _log_ratios(judge, points[:scored], log_q[:scored])
    return Draws(points if count == len(points) else points[:count].copy(), log_ratios, hessian)


def _draw_with_groups(
    likelihood: Likelihood, shrinkage: Shrinkage, count: int, rng: np.random.Generator
) -> tuple[Variables, NDArray]:
    """Draws by name, and log ratios."""
    problem, scored = likelihood.problem, pareto_draws(*likelihood.problem.design.shape)
    total = max(count, scored)
    density, mode, theta, scales, log_q = draw_nested(likelihood, shrinkage, total, rng)
    free, lengths = _draw_own(density, mode, total, rng)
    points = np.hstack([theta, mode.point[theta.shape[1] :] + free])
    ratios = _log_ratios(_exact(density), points[:scored], (log_q - lengths / 2)[:scored])
    sds = zip(problem.predictor.factors, problem.unit * scales[:count].T, strict=True)
    return likelihood.variables(points[:count]) | {f.sd: sd for f, sd in sds}, ratios


def _exact(density: LogPosterior) -> LogPosterior:
    """Pareto k is against the exact expectation, unsmoothed, whichever gave the normal."""
    likelihood, problem = density.likelihood, density.likelihood.problem
    if likelihood.gaussian:
        return LogPosterior(problem, density.shrinkage)
    if likelihood.variance is not None:
        return LogPosterior(problem, density.shrinkage, likelihood.smoothed(None))
    return density


def _log_ratios(density: LogPosterior, points: NDArray, log_q: NDArray) -> NDArray:
    """Each costs a pass over the rows, so a hopeless case stops after the first few."""
    first, rest = np.split(points, [_PILOT_DRAWS])
    ratios = density.at_many(first, gradient=False).value - log_q[:_PILOT_DRAWS]
    finite = np.sort(ratios[np.isfinite(ratios)])
    if not len(rest) or (len(finite) and finite[-1] - np.median(finite) > _HOPELESS_SPREAD):
        return ratios
    return np.r_[ratios, density.at_many(rest, gradient=False).value - log_q[_PILOT_DRAWS:]]


def _exact_normal(density: LogPosterior, nearby: LogPosterior, mode: Mode) -> Normal:
    """Differences the gradient along the axes that the rows' curvature makes standard."""
    outputs = density.likelihood.outputs
    axes = np.zeros((len(mode.point), len(mode.point)))
    size = len(mode.point) - len(density.own_curvature)
    for k in range(outputs):
        axes[k:size:outputs, k:size:outputs] = density.precision(mode.at, Tall, k).root
    axes[size:, size:] = np.diag(density.own_curvature**-0.5)
    normal, _, uphill = standardise(Normal(mode.point, axes), _curvature_along(nearby, mode, axes))
    # A density that is not log-concave may have led the quick search to a saddle.
    return normal if uphill is None else laplace(lambda point: density(point)[:2], mode.point)


def _draw_from_rows(
    density: LogPosterior, mode: Mode, count: int, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """With the Hessian that holds if a row's curvature does not depend on its mask.

    Classes, and the family's own parameters, are taken as independent of each other.
    """
    points, lengths = np.empty((count, len(mode.point))), np.zeros(count)
    outputs, own = density.likelihood.outputs, len(density.own_curvature)
    size = len(mode.point) - own
    for k in range(outputs):
        lengths += density.precision(mode.at, output=k).draw_into(points[:, k:size:outputs], rng)
    points[:, size:], own_lengths = _draw_own(density, mode, count, rng)
    points += mode.point
    return points, -(lengths + own_lengths) / 2


def _draw_own(
    density: LogPosterior, mode: Mode, count: int, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Independent deviations of the family's own free values, and their squared lengths in sds."""
    sd = density.own_curvature**-0.5
    noise = rng.standard_normal((count, len(sd)))
    if len(sd):
        axes = np.vstack([np.zeros((len(mode.point) - len(sd), len(sd))), np.diag(sd)])
        sd = sd / np.sqrt(np.diag(_curvature_along(density, mode, axes)))
    return noise * sd, np.sum(noise**2, axis=1)


def _curvature_along(density: LogPosterior, mode: Mode, axes: NDArray) -> NDArray:
    """Minus the Hessian between the columns of `axes`, from one pass over the rows."""
    gradients = density.at_many(mode.point + _DIFFERENCE_STEP * axes.T).gradient
    result = (mode.at.gradient - gradients) @ axes / _DIFFERENCE_STEP
    return (result + result.T) / 2
