"""Laplace's approximation with groups, outside the conjugate family.

The joint mode of effects and their sd is degenerate, at sd 0. So the approximation is nested, as in
Rue, Martino and Chopin (2009). At each value s of the sds, θ is integrated out by Laplace's method:

    p(log s | y) ≈ p(θ̂(s), log s | y) · |Λ(s)|^−½,

where θ̂(s) is the mode and Λ(s) the precision that the rows' curvature gives there. Each sd is drawn
from a table of that density along its own axis, and then θ from a normal.
"""

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.drawing.centring import centred
from bayesdrop._regression.drawing.scale_table import ScaleTable, draws_per_factorisation
from bayesdrop._regression.fitting.mode import Mode, find_mode, fit_mode
from bayesdrop._regression.fitting.objective import Likelihood, LogPosterior
from bayesdrop._regression.fitting.point_fit import fit_point
from bayesdrop._regression.model.problem import GROUP_SD_SCALE, Shrinkage
from bayesdrop._regression.precision.grouped import Grouped


def draw_nested(
    likelihood: Likelihood, shrinkage: Shrinkage, count: int, rng: np.random.Generator
) -> tuple[LogPosterior, Mode, NDArray, NDArray, NDArray]:
    """The density at typical scales, and its mode; then draws of θ and of the scales.

    Last comes each draw's log q, less what its own scales add to that density.
    """
    problem = likelihood.problem
    sizes = np.array([len(factor.labels) for factor in problem.predictor.factors])
    first = fit_point(problem, shrinkage, likelihood=likelihood)

    def density_at(logs: NDArray) -> LogPosterior:
        return LogPosterior(problem, problem.with_scales(shrinkage, np.exp(logs)), likelihood)

    def log_prior(logs: NDArray) -> float:
        """The half-normal in log s, and the constant of the effects' normal."""
        return np.sum((1 - sizes) * logs - (np.exp(logs) / GROUP_SD_SCALE) ** 2 / 2)

    def log_marginal(logs: NDArray) -> float:
        at = find_mode(density := density_at(logs), 1e-6, first.point).at
        return at.value + log_prior(logs) - density.precision(at, Grouped).log_determinant / 2

    typical, tables = np.log(first.scales), []
    for k, size in enumerate(sizes):
        tables.append(ScaleTable(log_marginal, typical, k, size))
        typical[k] = tables[k].quantile(0.5)
    density = density_at(typical)
    density, mode = centred(density, fit_mode(density))
    curvature = density.precision(mode.at, Grouped).curvature
    peak = mode.point[: len(density.prior_sd)]
    theta, log_q = np.empty((count, len(peak))), np.empty(count)
    scales, each = np.empty((count, len(sizes))), draws_per_factorisation(problem.design)
    for some in (slice(start, start + each) for start in range(0, count, each)):
        logs = np.array([table.quantile(rng.random()) for table in tables])
        scales[some] = np.exp(logs)
        prior_sd = problem.with_scales(shrinkage, np.exp(logs)).prior_sd
        precision = Grouped(curvature, density.odds, prior_sd)
        eased = density.prior_sd**-2 - prior_sd**-2
        lengths = precision.draw_into(theta[some], rng)
        theta[some] += peak + precision.solve(eased * peak)  # Newton's step to this mode
        log_q[some] = (precision.log_determinant - lengths - theta[some] ** 2 @ eased) / 2
        log_q[some] += sum(map(ScaleTable.log_density, tables, logs)) - log_prior(logs)
    return density, mode, theta, scales, log_q
