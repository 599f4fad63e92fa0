"""Between a GLM's named posterior variables and the numerics' points."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._builders.base import flat_draws
from bayesdrop._numerics.pareto import report_pareto_k
from bayesdrop._regression.conjugate import Conjugate
from bayesdrop._regression.laplace import draw_laplace, pareto_draws
from bayesdrop._regression.objective import OWN_PARAMETER, Likelihood, LogPosterior
from bayesdrop._regression.problem import Problem, Setting, centred_cutpoints

Variables = dict[str, NDArray]


def variable_dims(family: str, grouped: bool) -> dict[str, list[str]]:
    by_class = ["class"] if family == "categorical" else []
    dims = {"w": ["feature", *by_class], "intercept": by_class}
    if family == "ordinal":
        dims |= {"cutpoint_gaps": ["gap"], "cutpoints": ["cutpoint"]}
    elif family in OWN_PARAMETER:
        dims[OWN_PARAMETER[family]] = []
    return dims | ({"group_sd": [], "group_effect": ["group"]} if grouped else {})


def read_variables(posterior: xr.Dataset, family: str, coords: Mapping[str, Any]) -> Variables:
    return {
        name: flat_draws(posterior, name, {dim: coords[dim] for dim in dims})
        for name, dims in variable_dims(family, "group" in coords).items()
    }


def conjugate_variables(
    problem: Problem, fit: Conjugate, count: int, rng: np.random.Generator
) -> Variables:
    theta, sigma = fit.draw(count, rng)
    return _coefficients(problem, theta) | {"sigma": sigma}


def normal_laplace_variables(
    problem: Problem, fit: Conjugate, count: int, rng: np.random.Generator
) -> tuple[Variables, dict[str, Any]]:
    total = max(count, pareto_draws(*problem.design.shape))
    theta, sigma, log_ratios = fit.draw_laplace(total, rng)
    variables = _coefficients(problem, theta[:count]) | {"sigma": sigma[:count]}
    return variables, {"pareto_k": report_pareto_k(log_ratios, "laplace"), "hessian": "exact"}


def laplace_variables(
    problem: Problem, setting: Setting, gaussian: bool, count: int, rng: np.random.Generator
) -> tuple[Variables, dict[str, Any]]:
    likelihood = Likelihood(problem, setting.rate, gaussian)
    # Pareto k is taken against (9) itself, even when the mode is that of (10).
    target = LogPosterior(Likelihood(problem, setting.rate), setting) if gaussian else None
    points, log_ratios, hessian = draw_laplace(
        LogPosterior(likelihood, setting), count, rng, target
    )
    theta, logs = likelihood.split(points)
    variables = _coefficients(problem, theta if problem.family == "categorical" else theta[..., 0])
    if problem.family == "ordinal":
        variables |= {"cutpoint_gaps": np.exp(logs), "cutpoints": centred_cutpoints(np.exp(logs))}
    elif logs.size:
        variables[OWN_PARAMETER[problem.family]] = np.exp(logs[:, 0])
    return variables, {"pareto_k": report_pareto_k(log_ratios, "laplace"), "hessian": hessian}


def as_points(problem: Problem, variables: Variables) -> NDArray:
    """For a problem whose design has its groups' columns, if any."""
    w = variables["w"]
    if problem.groups:
        w = np.hstack([w, variables["group_effect"]])
    level = variables["intercept"] + np.einsum("j,sj...->s...", problem.design.mean, w)
    parts = [level, w]
    if problem.family in OWN_PARAMETER:
        parts.append(np.log(variables[OWN_PARAMETER[problem.family]]))
    return np.hstack([part.reshape(len(w), -1) for part in parts])


def _coefficients(problem: Problem, theta: NDArray) -> Variables:
    w = theta[:, 1:]
    return {"w": w, "intercept": theta[:, 0] - np.einsum("j,sj...->s...", problem.design.mean, w)}
