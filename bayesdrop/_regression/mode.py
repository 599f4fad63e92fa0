"""The mode of a GLM's dropout posterior.

L-BFGS, started from the curvature of the rows instead of from the identity. SciPy's cannot take
that, and it is what makes the search indifferent to units and nearly as short as Newton's.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.objective import Evaluation, LogPosterior
from bayesdrop._regression.precision import Curvature, Tall
from bayesdrop._regression.wide import Iterative
from bayesdrop.exceptions import ApproximationWarning, ConvergenceWarning, _warn

_MOST_STEPS = 2000
_MEMORY = 10
_WIDEST_FACTORISED = 400
_LONGEST_LOG_STEP = 2.0
_NOISE_PER_ROW = 1e-7  # Changes of value below this may be the kernel's own error.

Guide = Callable[[NDArray], NDArray]


class Mode(NamedTuple):
    point: NDArray
    at: Evaluation
    converged: bool


def fit_mode(density: LogPosterior) -> Mode:
    """To about 1e-4 posterior sd, with a warning if that is not reached."""
    mode = find_mode(density, tolerance=1e-8)
    if not mode.converged:
        _warn(
            "The search for the posterior's mode stopped short of it. A higher rate or a smaller "
            "prior_scale makes the problem better conditioned.",
            ConvergenceWarning,
        )
    if mode.at.capped:
        _warn(
            f"At the mode, the predictor of {mode.at.capped} row(s) is so large that the exact "
            "kernel reached its cost cap, where it only approximates the expectation. Look for "
            "wild values in X, or lower prior_scale.",
            ApproximationWarning,
        )
    return mode


def find_mode(density: LogPosterior, tolerance: float, guess: NDArray | None = None) -> Mode:
    """Climb until the squared distance left, in posterior sds, is about `tolerance`."""
    point, at = density.start, density(density.start)
    if guess is not None and _is_finite(at_guess := density(guess)) and at_guess.value > at.value:
        point, at = guess, at_guess
    history: deque[tuple[NDArray, NDArray, float]] = deque(maxlen=_MEMORY)
    for step in range(_MOST_STEPS):
        if step != 1 and step & (step - 1) == 0:  # At 0, 2, 4, 8, ...
            guide = _guide(density, at.curvature)
        direction = _direction(at.gradient, guide, history)
        distance = at.gradient @ direction
        if distance <= tolerance:
            return Mode(point, at, True)
        moved = _line_search(density, point, at, direction)
        if moved is None:
            if not history:
                return Mode(point, at, bool(distance <= 1e-3))
            history.clear()
            continue
        move, change = moved[0] - point, at.gradient - moved[1].gradient
        if (bend := move @ change) > 0:
            history.append((move, change, bend))
        point, at = moved
    return Mode(point, at, False)


def _guide(density: LogPosterior, curvature: NDArray) -> Guide:
    """Multiplication by a rough inverse of minus the Hessian, or of its size where it bends up."""
    design = density.design
    form = Tall if design.shape[1] <= _WIDEST_FACTORISED else Iterative
    outputs = [
        form(Curvature(design, np.abs(weights)), density.odds, density.prior_sd)
        for weights in curvature.T
    ]

    def guide(gradient: NDArray) -> NDArray:
        d_theta, d_own = density.likelihood.split(gradient)
        theta = np.column_stack([f.solve(g) for f, g in zip(outputs, d_theta.T, strict=True)])
        if len(outputs) > 1:  # Only the prior sees a shift of every class, and wants none.
            theta -= theta.mean(axis=1, keepdims=True)
        return np.concatenate([theta.ravel(), d_own / density.own_curvature])

    return guide


def _direction(gradient: NDArray, guide: Guide, history: deque) -> NDArray:
    residual, shares = gradient.copy(), []
    for move, change, bend in reversed(history):
        shares.append(move @ residual / bend)
        residual -= shares[-1] * change
    direction = guide(residual)
    for (move, change, bend), share in zip(history, reversed(shares), strict=True):
        direction += (share - change @ direction / bend) * move
    return direction


def _line_search(
    density: LogPosterior, point: NDArray, at: Evaluation, direction: NDArray
) -> tuple[NDArray, Evaluation] | None:
    slope = at.gradient @ direction
    noise = _NOISE_PER_ROW * density.weights.sum() + 1e-12 * abs(at.value)
    longest_log = np.abs(density.likelihood.split(direction)[1]).max(initial=_LONGEST_LOG_STEP)
    length = _LONGEST_LOG_STEP / longest_log
    for _ in range(40):
        candidate = point + length * direction
        found = density(candidate)
        gain = found.value - at.value
        if not _is_finite(found):
            length /= 10
            continue
        # Where the gain is lost in noise, the gradient still shows whether the step overshot.
        if gain >= 1e-4 * length * slope or (
            abs(gain) < noise and abs(found.gradient @ direction) < 0.9 * slope
        ):
            return candidate, found
        length *= np.clip(length * slope / (2 * (length * slope - gain)), 0.1, 0.5)
    return None


def _is_finite(found: Evaluation) -> bool:
    return bool(np.isfinite(found.value) and np.isfinite(found.gradient).all())
