"""Variational Bayes by regression (Salimans and Knowles, 2013), for a normal family.

Write the normal as r(θ) ∝ exp(T(θ)η), where T holds 1, each θⱼ and each product θⱼθₖ. The r that
is closest in KL to a density p solves

    η = C⁻¹g,    C = E_r[TᵀT],    g = E_r[Tᵀ log p(θ)],

which is the least-squares regression of log p on T, over draws from r itself.

Each round draws from the current normal r, fits a quadratic to the log density at those draws by
least squares, and moves r towards the normal which that quadratic is the log of. The regression
runs in r's standard coordinates, where it is well conditioned whatever the parameters' units.

Equation (14) of docs/method.md is also seen with a further factor q(θ̃ | θ), and with θ in the
likelihood. When masks are drawn from their law, the form given there is the unbiased one. With one
fresh mask for each draw it is too noisy to use. So draws come in mirrored pairs with masks of their
own, and the log density at the mean under those masks is subtracted.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from bayesdrop._numerics.laplace import LogDensity, climb
from bayesdrop._numerics.multivariate_normal import Normal
from bayesdrop.exceptions import ConvergenceWarning, UnsupportedModelError, _warn

# The regression of values has d²/2 terms. Beyond this size the gradient is regressed on z, which
# by Stein's identity has the same fixed point.
MAX_SIZE_FOR_VALUES = 16
# Beyond this size the diagonal family does without any d × d matrix.
MAX_SIZE_FOR_MATRICES = 1000
_MAX_GROWTH = 32


def regression_vb(
    log_density: LogDensity,
    start: Normal,
    rng: np.random.Generator,
    *,
    resample: Callable[[], LogDensity] | None = None,
    tolerance: float = 0.04,
    max_iterations: int = 60,
) -> Normal:
    """The normal closest in KL to the density, diagonal if `start` is.

    With `resample`, which gives the log density under fresh masks, every pair of draws is scored
    on masks of its own. The fit stops once a round on fresh draws asks for no mean to move by
    `tolerance` sds, and no sd by that fraction.
    """
    size = len(start.mean)
    matrix_free = start.is_diagonal and size > MAX_SIZE_FOR_MATRICES
    fewest = 128 if matrix_free else max(128, size**2 if size <= MAX_SIZE_FOR_VALUES else 2 * size)
    normal, pairs, damping, request = start, fewest, 1.0, np.zeros(2 * size)
    for _ in range(max_iterations):
        z = rng.standard_normal((pairs, size))
        odd, even = _score(log_density, resample, normal, z)
        if matrix_free:
            precision = -np.sum(z * odd, axis=0) / np.sum(z * z, axis=0)
            shift = _climb_shift(log_density, normal, even.mean(axis=0))
        else:
            regress = _regress_values if size <= MAX_SIZE_FOR_VALUES else _regress_gradients
            slope, precision = regress(z, odd, even)
            shift = _newton_shift(slope, precision, normal.is_diagonal)
        previous, request = request, normal.difference(_move(normal, shift, precision, 1.0))
        change = np.abs(request).max()
        if previous @ request < 0:  # It turned back, so noise or overshooting has taken over.
            damping, pairs = max(damping / 2, 0.1), min(2 * pairs, _MAX_GROWTH * fewest)
        else:
            damping = min(1.25 * damping, 1.0)
        normal = _move(normal, shift, precision, damping)
        if change < tolerance:
            return normal
    _warn(
        f"Regression VB had not settled after {max_iterations} rounds: the last asked for a move "
        f"of {change:.2g} sd. The posterior may be far from normal; try method='auto'.",
        ConvergenceWarning,
    )
    return normal


def _score(
    log_density: LogDensity, resample: Callable[[], LogDensity] | None, normal: Normal, z: NDArray
) -> tuple[NDArray, NDArray]:
    """The odd and even parts, between z and −z, of the value or of the gradient."""
    by_value = z.shape[1] <= MAX_SIZE_FOR_VALUES
    scores = np.empty((2, len(z)) if by_value else (2, *z.shape))
    level = log_density(normal.mean)[0]
    for i, pair in enumerate(zip(normal.at(z), normal.at(-z), strict=True)):
        density = resample() if resample else log_density
        if resample and by_value:
            # Most of what the masks add to the score is the same at every point.
            level = density(normal.mean)[0]
        for side, point in enumerate(pair):
            value, gradient = density(point)
            scores[side, i] = value - level if by_value else gradient + 0 * value
    if not np.isfinite(scores).all():
        raise UnsupportedModelError(
            "Regression VB drew a point where the log density is not finite. A normal cannot "
            "approximate a posterior with a hard boundary; use method='auto'."
        )
    if not by_value:
        scores = normal.standard_gradient(scores)
    return (scores[0] - scores[1]) / 2, (scores[0] + scores[1]) / 2


def _regress_values(z: NDArray, odd: NDArray, even: NDArray) -> tuple[NDArray, NDArray]:
    """η = C⁻¹g by sample means. Over mirrored draws the linear and quadratic terms decouple."""
    rows, columns = np.triu_indices(z.shape[1])
    statistics = np.column_stack([z[:, rows] * z[:, columns], np.ones(len(z))])
    upper = np.zeros((z.shape[1], z.shape[1]))
    upper[rows, columns] = linalg.lstsq(statistics, even)[0][:-1]
    return linalg.lstsq(z, odd)[0], -(upper + upper.T)


def _regress_gradients(z: NDArray, odd: NDArray, even: NDArray) -> tuple[NDArray, NDArray]:
    hessian = linalg.solve(z.T @ z, z.T @ odd, assume_a="pos")
    return even.mean(axis=0), -(hessian + hessian.T) / 2


def _newton_shift(slope: NDArray, precision: NDArray, diagonal: bool) -> NDArray:
    """The step to the quadratic's peak. The diagonal family takes it too: its mean has the same
    fixed point, and stepping one coordinate at a time diverges under strong correlation."""
    values, vectors = linalg.eigh(precision)
    floor = max(0.01, -2 * values[0]) if diagonal else 0.25
    return vectors @ (slope @ vectors / np.maximum(values, floor))


def _climb_shift(log_density: LogDensity, normal: Normal, slope: NDArray) -> NDArray:
    """A Newton step without a matrix: climb the density itself, tilted to the average slope."""
    tilt = slope / normal.factor - log_density(normal.mean)[1]

    def tilted(point: NDArray) -> tuple[float, NDArray]:
        value, gradient = log_density(point)
        return value + tilt @ (point - normal.mean), gradient + tilt

    return (climb(tilted, normal, max_steps=30) - normal.mean) / normal.factor


def _move(normal: Normal, shift: NDArray, precision: NDArray, damping: float) -> Normal:
    """One update, limited to where the draws have been: no sd more than doubles."""
    mean = normal.at(damping * shift / max(1.0, np.abs(shift).max() / 4))
    if normal.is_diagonal:
        values = precision if precision.ndim == 1 else np.diag(precision)
        return Normal(mean, normal.factor * np.clip(values, 0.25, 1e4) ** (-damping / 2))
    values, vectors = linalg.eigh(precision)
    root = vectors * np.clip(values, 0.25, 1e4) ** (-damping / 2) @ vectors.T
    return Normal(mean, normal.factor @ root)
