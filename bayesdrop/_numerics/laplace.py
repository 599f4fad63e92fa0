"""Laplace's approximation from a log density's value and gradient alone.

The search alternates between climbing and measuring the curvature, each time in the coordinates
that the last measurement made standard. That is what makes it indifferent to the units of the
parameters; a well-scaled problem needs one round, and so 2 d gradients beyond the climb.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.optimize import minimize

from bayesdrop._numerics.multivariate_normal import Normal
from bayesdrop.exceptions import ConvergenceWarning, UnsupportedModelError, _warn

LogDensity = Callable[[NDArray], tuple[float, NDArray]]

_DIFFERENCE_STEP = 1e-4
# Curvatures within this factor of 1 were measured over between 1e-6 and 1e-2 of an sd.
_TRUSTED_RANGE = 1e4
_SMALLEST_TRUSTED_EIGENVALUE = 1e-4
_MODE_TOLERANCE = 1e-3  # in posterior sds
_CENTRING_TOLERANCE = 0.01  # likewise
_MOST_CENTRING_STEPS = 100
_PAIRS = 32, 256  # of opposite points, over which the gradient is averaged


def laplace(log_density: LogDensity, start: NDArray, *, diagonal: bool = False) -> Normal:
    """The normal at the mode whose precision is the curvature there, or its diagonal."""
    normal, distance = search_mode(log_density, start, diagonal=diagonal)
    if np.isinf(distance):
        raise UnsupportedModelError(
            "Laplace's method found no smooth peak: where the search ended, the log density is "
            "flat, unbounded or curved upwards in some direction. Improper priors and centred "
            "hierarchical scales do this. Use method='auto', or reparametrise the model."
        )
    if distance > _MODE_TOLERANCE:
        _warn(
            f"The search for the mode stopped about {distance:.2g} posterior sd short of it. "
            "The log density may have kinks; method='auto' does not need a mode.",
            ConvergenceWarning,
        )
    return normal


def recentred(log_density: LogDensity, normal: Normal, is_moved: NDArray) -> Normal:
    """With some coordinates of its mean moved to where the gradient averages to 0 under it.

    The posterior's own gradient does so. About the mode, a normal predicts too much under a log
    link, since E exp(h) exceeds exp(E h). The other coordinates are held still throughout.
    """
    if not (size := int(is_moved.sum())):
        return normal
    part = normal.given_others(is_moved)
    pairs = int(np.clip(2 * size, *_PAIRS))
    # Orthogonal, so that as far as their number allows they have the normal's very covariance.
    z = np.random.default_rng(0).standard_normal((pairs, size))
    z = linalg.polar(z)[0] * np.sqrt(max(pairs, size))
    points = np.tile(normal.mean, (2 * pairs, 1))
    points[:, is_moved] = part.at(np.vstack([z, -z]))

    def averaged(mean: NDArray) -> tuple[float, NDArray]:
        step = np.zeros_like(normal.mean)
        step[is_moved] = mean - part.mean
        values, gradients = zip(*(log_density(point + step) for point in points), strict=True)
        return float(np.mean(values)), np.mean(gradients, axis=0)[is_moved]

    with np.errstate(all="ignore"):
        if not _is_finite(*averaged(part.mean)):  # It leaves the support, as Pareto k will say.
            return normal
    mean = normal.mean.copy()
    mean[is_moved] = climb(averaged, part, _MOST_CENTRING_STEPS, _CENTRING_TOLERANCE)
    return Normal(mean, normal.factor)


def search_mode(
    log_density: LogDensity, start: NDArray, *, diagonal: bool = False, max_rounds: int = 12
) -> tuple[Normal, float]:
    """The best normal found, and its distance from the mode in sds: infinite with no peak."""
    start = np.array(start, dtype=float)
    if not _is_finite(*log_density(start)):
        raise ValueError("The log density or its gradient is not finite at the starting point.")
    normal = Normal(start, np.ones(len(start)) if diagonal else np.eye(len(start)))
    distance = np.inf
    for _ in range(max_rounds):
        normal = Normal(climb(log_density, normal), normal.factor)
        normal, trusted, uphill = standardise(normal, curvature(log_density, normal))
        gradient = normal.standard_gradient(log_density(normal.mean)[1])
        distance = float(np.linalg.norm(gradient)) if trusted else np.inf
        if distance <= _MODE_TOLERANCE:
            break
        if uphill is not None and _is_finite(*log_density(normal.at(0.1 * uphill))):
            normal = Normal(normal.at(0.1 * uphill), normal.factor)  # Step off a saddle.
    return normal, distance


def climb(
    log_density: LogDensity, frame: Normal, max_steps: int = 1000, tolerance: float = 1e-7
) -> NDArray:
    """Where L-BFGS ends, started at the mean of `frame` and run in its standard coordinates."""
    level = log_density(frame.mean)[0]

    def loss(z: NDArray) -> tuple[float, NDArray]:
        value, gradient = log_density(frame.at(z))
        if not _is_finite(value, gradient):
            # The line search backs away from a finite wall, but gives up at an infinite one.
            return 1.0 + abs(level), np.zeros_like(z)
        return level - value, -frame.standard_gradient(gradient)

    options = {"maxiter": max_steps, "maxcor": 20, "maxls": 50, "ftol": 1e-15, "gtol": tolerance}
    with np.errstate(all="ignore"):
        found = minimize(
            loss, np.zeros_like(frame.mean), jac=True, method="L-BFGS-B", options=options
        )
    return frame.at(found.x) if found.fun <= 0 else frame.mean


def curvature(log_density: LogDensity, frame: Normal) -> NDArray:
    """Minus the Hessian at the mean of `frame`, in its standard coordinates.

    By central differences of the gradient; only the diagonal, if `frame` is diagonal.
    """
    size = len(frame.mean)
    result = np.empty_like(frame.factor)
    with np.errstate(all="ignore"):
        for j in range(size):
            axis = (
                frame.factor * (np.arange(size) == j) if frame.is_diagonal else frame.factor[:, j]
            )
            step = _DIFFERENCE_STEP * axis
            change = log_density(frame.mean - step)[1] - log_density(frame.mean + step)[1]
            result[j] = change[j] if frame.is_diagonal else change
        result = frame.standard_gradient(result) / (2 * _DIFFERENCE_STEP)
        return (result + result.T) / 2


def standardise(frame: Normal, precision: NDArray) -> tuple[Normal, bool, NDArray | None]:
    """The frame in which `precision` is the identity, whether it was measured well enough to
    stand as the answer, and a direction of upward curvature if there is one."""
    own = precision if frame.is_diagonal else np.diag(precision)
    # A difference that left the support, or was lost in rounding, says which way to rescale.
    size = np.clip(np.nan_to_num(np.abs(own), nan=1e8), 1e-8, 1e16)
    trusted = bool(np.all((own > 1 / _TRUSTED_RANGE) & (own < _TRUSTED_RANGE)))
    factor = frame.factor / np.sqrt(size)
    if frame.is_diagonal or not np.isfinite(precision).all():
        uphill = (own < 0).astype(float) if np.any(own < 0) else None
        return Normal(frame.mean, factor), trusted and frame.is_diagonal, uphill
    correlation = precision / np.sqrt(np.outer(size, size))
    np.fill_diagonal(correlation, np.where(own < 0, -1.0, 1.0))
    values, vectors = np.linalg.eigh(correlation)
    # The symmetric root is unique, so a seed gives the same draws whatever the rounding.
    factor = factor @ (vectors / np.sqrt(np.maximum(np.abs(values), 1e-8))) @ vectors.T
    uphill = vectors[:, 0] if values[0] < 0 else None
    return Normal(frame.mean, factor), trusted and values[0] > _SMALLEST_TRUSTED_EIGENVALUE, uphill


def _is_finite(value: float, gradient: NDArray) -> bool:
    return bool(np.isfinite(value) and np.isfinite(gradient).all())
