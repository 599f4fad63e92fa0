"""The methods that fit a normal in unconstrained space, and draws from it as a result."""

from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import NDArray
from xarray import DataTree

from bayesdrop._graph.mask import is_coefficient
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.advi import advi
from bayesdrop._inference.checks import report_mask_error, telling_draws, warn_if_capped
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._inference.options import take
from bayesdrop._numerics.laplace import LogDensity, laplace, recentred, search_mode
from bayesdrop._numerics.multivariate_normal import Normal
from bayesdrop._numerics.pareto import PARETO_DRAWS, report_pareto_k
from bayesdrop._numerics.regression_vb import regression_vb
from bayesdrop._numerics.waiting import waiting
from bayesdrop.exceptions import ApproximationWarning, _warn

# The most parameters for which a full covariance is the default, and the most that it may have.
_FULL_BY_DEFAULT = {"laplace": 2000, "regression_vb": 1000, "advi": 300}
_FULL_AT_MOST = 10_000
_CHECKED_POINTS = 16


def approximate(method: str, plan: Plan, options: dict[str, Any]) -> DataTree:
    rng, chains = options["random_seed"], options["chains"]
    if not isinstance(options.get("initvals", {}), dict):
        raise TypeError(f"method={method!r} starts from one point: `initvals` must be a dict.")
    flat = FlatDensity(plan)
    diagonal = is_diagonal(method, options.get("covariance"), flat.size)
    count = options.get("n_masks") or _default_count(flat)
    flat.compile()
    with waiting(f"Fitting by {method}"):
        normal = fit_normal(method, flat, count, diagonal, options)
        points, _ = normal.draw(chains * options["draws"], rng)
        attrs: dict[str, Any] = {"covariance": "diagonal" if diagonal else "full"}
        attrs["pareto_k"] = report_pareto_k(_log_ratios(normal, flat, count, rng), method)
    warn_if_capped(flat.model, [flat.unravel(point) for point in points[telling_draws([points])]])
    if flat.sampled and method != "regression_vb":
        attrs["expectation_error"] = _mask_error(flat, count, normal, rng)
    return flat.result(points, options.get("var_names"), chains=chains, method=method, attrs=attrs)


def is_diagonal(method: str, covariance: str | None, size: int) -> bool:
    if covariance == "full" and size > _FULL_AT_MOST:
        raise ValueError(
            f"covariance='full' takes at most {_FULL_AT_MOST:,} parameters, and the model has "
            f"{size:,}. Use covariance='diagonal'."
        )
    if covariance is None and size > _FULL_BY_DEFAULT[method]:
        _warn(
            f"With {size:,} parameters method={method!r} fits a diagonal covariance, whose sds are "
            "too small wherever parameters are correlated. Set `covariance` to choose yourself.",
            ApproximationWarning,
        )
        return True
    return covariance == "diagonal"


def _default_count(flat: FlatDensity) -> int:
    if flat.sampled and flat.sampled.per_row:
        return max(32, flat.affordable(2**17, most=256))
    return 1024


def fit_normal(
    method: str, flat: FlatDensity, count: int, diagonal: bool, options: dict[str, Any]
) -> Normal:
    rng = options["random_seed"]
    log_density = flat.under(flat.draw_masks(rng, count))
    start = flat.start(options.get("initvals"), rng)
    # Where the gradient is exactly 0, as for a network at its prior mean, nothing would move.
    start += (log_density(start)[1] == 0) * rng.uniform(-0.1, 0.1, len(start))
    if method == "laplace":
        normal = laplace(log_density, start, diagonal=diagonal)
        return recentred(log_density, normal, _are_coefficients(flat))
    first = _first_normal(log_density, start, diagonal)
    limits = take(options, "tolerance", "max_iterations")
    if method == "advi":
        return advi(log_density, first, rng, **limits)
    if flat.sampled:
        # Hundreds of draws each get masks of their own, so a few apiece will do.
        few = options.get("n_masks") or count // 8
        limits["resample"] = lambda: flat.under(flat.draw_masks(rng, few))
    return regression_vb(log_density, first, rng, **limits)


def _are_coefficients(flat: FlatDensity) -> NDArray:
    """Which coordinates belong to variables on the whole line, and so to no scale or share."""
    point = {}
    for rv in flat.model.free_RVs:
        name = flat.model.rvs_to_values[rv].name
        is_free = is_coefficient(flat.model, rv.name) or isinstance(rv.owner.op, pm.ZeroSumNormal)
        point[name] = np.full(flat.template[name].shape, is_free)
    return flat.ravel(point).astype(bool)


def _first_normal(log_density: LogDensity, start: NDArray, diagonal: bool) -> Normal:
    """Laplace's normal, unless the density has no peak, as with a centred hierarchical scale."""
    normal, distance = search_mode(log_density, start, diagonal=diagonal, max_rounds=6)
    if distance < 1:
        return normal
    return Normal(start, 0.1 * (np.ones(len(start)) if diagonal else np.eye(len(start))))


def _log_ratios(normal: Normal, flat: FlatDensity, count: int, rng: np.random.Generator) -> NDArray:
    """log p − log normal at fresh draws. p uses the best expectation, whichever the fit used."""
    best = Plan(flat.plan.density)
    is_best = all(
        used in ("exact", "enumerate") or used == best.expectations[name]
        for name, used in flat.plan.expectations.items()
    )
    truth = flat if is_best else FlatDensity(best)
    log_density = truth.under(truth.draw_masks(rng, count if is_best else _default_count(truth)))
    points, log_q = normal.draw(PARETO_DRAWS, rng)
    return np.array([log_density(point)[0] for point in points]) - log_q


def _mask_error(flat: FlatDensity, count: int, normal: Normal, rng: np.random.Generator) -> float:
    points, _ = normal.draw(_CHECKED_POINTS, rng)
    densities = (flat.under(flat.draw_masks(rng, count)) for _ in range(8))
    return report_mask_error(np.array([[each(point)[0] for point in points] for each in densities]))
