"""A regression's posterior without a graph: its mode, and draws by name."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._numerics.pareto import report_pareto_k
from bayesdrop._regression.blocks import Predictor, Variables
from bayesdrop._regression.conjugate import Conjugate
from bayesdrop._regression.laplace import draw_laplace, pareto_draws
from bayesdrop._regression.mode import fit_mode
from bayesdrop._regression.objective import Likelihood, LogPosterior
from bayesdrop._regression.problem import Problem


def mode(problem: Problem, predictor: Predictor) -> NDArray:
    """A point that starts with θ."""
    if problem.family.conjugate:
        return Conjugate(problem, predictor).mean
    return fit_mode(LogPosterior(problem, predictor)).point


def conjugate_draws(
    problem: Problem, fit: Conjugate, laplace: bool, count: int, rng: np.random.Generator
) -> tuple[Variables, dict[str, Any]]:
    """The draws, exact unless `laplace`, and what the result should say of them."""
    attrs: dict[str, Any] = {}
    if laplace:
        theta, sigma, ratios = fit.draw_laplace(
            max(count, pareto_draws(*problem.design.shape)), rng
        )
        attrs = {"pareto_k": report_pareto_k(ratios, "laplace"), "hessian": "exact"}
    else:
        theta, sigma = fit.draw(count, rng)
    return problem.coefficients(theta[:count]) | {"sigma": sigma[:count]}, attrs


def laplace_draws(
    problem: Problem, predictor: Predictor, gaussian: bool, count: int, rng: np.random.Generator
) -> tuple[Variables, dict[str, Any]]:
    likelihood = Likelihood(problem, predictor.rates, gaussian)
    # Pareto k is taken against the exact expectation, even when the mode is the Gaussian one's.
    target = LogPosterior(problem, predictor) if gaussian else None
    density = LogPosterior(problem, predictor, likelihood)
    points, ratios, hessian = draw_laplace(density, count, rng, target)
    theta, free = likelihood.split(points)
    variables = problem.coefficients(theta if problem.family.per_class else theta[..., 0])
    for parameter, place, _ in likelihood.parameters:
        variables |= parameter.variables(free[:, place])
    return variables, {"pareto_k": report_pareto_k(ratios, "laplace"), "hessian": hessian}
