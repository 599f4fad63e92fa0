"""The mode of a GLM's dropout posterior.

L-BFGS, started from the curvature of the rows instead of from the identity. SciPy's cannot take
that, and it is what makes the search indifferent to units and nearly as short as Newton's.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.fitting.objective import (
    Evaluation,
    Likelihood,
    LogPosterior,
    evaluate_together,
)
from bayesdrop._regression.precision.tall import Curvature, Tall
from bayesdrop._regression.precision.wide import Iterative
from bayesdrop.exceptions import ApproximationWarning, ConvergenceWarning, _warn

_MOST_STEPS = 2000
_MEMORY = 10
_PILOT_TOLERANCE = 0.1
_WIDEST_FACTORISED = 400
_LONGEST_LOG_STEP = 2.0
_NOISE_PER_ROW = 1e-7  # Changes of value below this may be the kernel's own error.

Guide = Callable[[NDArray], NDArray]
# A climb yields each point at which it needs the density, and is sent the result.
type Asking[Result] = Generator[NDArray, Evaluation, Result]


class Start(NamedTuple):
    """What the climb of a similar density knew at its end."""

    point: NDArray | None = None
    curvatures: list[Curvature] | None = None
    floor: float = np.inf  # the value with no coefficients, which the point must beat


class Mode(NamedTuple):
    point: NDArray
    at: Evaluation
    converged: bool
    onward: Start  # Its point has taken the last, unchecked step, and so is nearer still.


def fit_mode(density: LogPosterior) -> Mode:
    """To about 1e-4 posterior sd, with a warning if that is not reached.

    A softmax's density is given its pilot first, and keeps it.
    """
    guess, own = None, density.likelihood
    if own.needs_pilot:
        rough = Likelihood(own.problem, own.rates, rough=True)
        pilot = LogPosterior(own.problem, density.shrinkage, rough, density.weights)
        guess = find_mode(pilot, _PILOT_TOLERANCE).point
        density.likelihood = own.near(guess)
    mode = find_mode(density, 1e-8, guess)
    warn_if_short(mode)
    if mode.at.capped:
        _warn(
            f"At the mode, the predictor of {mode.at.capped} row(s) is so large that the exact "
            "kernel reached its cost cap, where it only approximates the expectation. Look for "
            "wild values in X, or lower prior_scale.",
            ApproximationWarning,
        )
    return mode


def warn_if_short(mode: Mode) -> None:
    if not mode.converged:
        _warn(
            "The search for the posterior's mode stopped short of it. A higher rate or a smaller "
            "prior_scale makes the problem better conditioned.",
            ConvergenceWarning,
        )


def find_mode(density: LogPosterior, tolerance: float, guess: NDArray | None = None) -> Mode:
    """Climb until the squared distance left, in posterior sds, is about `tolerance`."""
    return find_modes([density], tolerance, [Start(guess)])[0]


def find_modes(
    densities: Sequence[LogPosterior], tolerance: float, starts: Sequence[Start]
) -> list[Mode]:
    """As `find_mode`, for densities that share a likelihood, and so each pass over the rows.

    Where a row may be an outlier, a remote one holds any climb that starts with it fitted, as one
    from no coefficients does. So the fit of the other rows is a start too, and the higher end wins.
    """
    modes, problem = _climb_all(densities, tolerance, starts), densities[0].likelihood.problem
    if not (problem.family.start and problem.is_remote.any()):
        return modes
    near = [density.without(problem.is_remote) for density in densities]
    pilots = _climb_all(near, _PILOT_TOLERANCE, [Start()] * len(near))
    others = _climb_all(densities, tolerance, [Start(p.point, floor=-np.inf) for p in pilots])
    return [max(pair, key=lambda mode: mode.at.value) for pair in zip(modes, others, strict=True)]


def _climb_all(
    densities: Sequence[LogPosterior], tolerance: float, starts: Sequence[Start]
) -> list[Mode]:
    climbs = [_climb(d, tolerance, start) for d, start in zip(densities, starts, strict=True)]
    wanted, modes = dict(enumerate(map(next, climbs))), {}
    while wanted:
        found = evaluate_together([densities[k] for k in wanted], np.array(list(wanted.values())))
        for k, evaluation in zip(list(wanted), found, strict=True):
            try:
                wanted[k] = climbs[k].send(evaluation)
            except StopIteration as stop:
                modes[k] = stop.value
                del wanted[k]
    return [modes[k] for k in range(len(climbs))]


def _climb(density: LogPosterior, tolerance: float, start: Start) -> Asking[Mode]:
    point: Any = start.point
    at: Any = None if point is None else (yield point)
    curvatures, floor = start.curvatures, start.floor
    height = at.value if at and _is_finite(at) else -np.inf
    if height <= floor:
        origin = yield density.start
        floor = origin.value
        if not height > floor:
            point, at, curvatures = density.start, origin, None
    history: deque[tuple[NDArray, NDArray, float]] = deque(maxlen=_MEMORY)
    refresh = 2 if curvatures is None else 4
    for step in range(_MOST_STEPS):
        if curvatures is None or step == refresh:
            curvatures = [Curvature(density.design, np.abs(rows)) for rows in at.curvature.T]
        if step in (0, refresh):
            guide, refresh = _guide(density, curvatures, point), max(2 * step, refresh)
        direction = _direction(at.gradient, guide, history)
        distance = at.gradient @ direction
        if distance <= tolerance:
            return Mode(point, at, True, Start(point + direction, curvatures, floor))
        moved = yield from _line_search(density, point, at, direction)
        if moved is None:
            if not history:
                return Mode(point, at, bool(distance <= 1e-3), Start(point, None, floor))
            history.clear()
            continue
        move, change = moved[0] - point, at.gradient - moved[1].gradient
        if (bend := move @ change) > 0:
            history.append((move, change, bend))
        point, at = moved
    return Mode(point, at, False, Start(point, None, floor))


def _guide(density: LogPosterior, curvatures: list[Curvature], point: NDArray) -> Guide:
    """Multiplication by a rough inverse of minus the Hessian, or of its size where it bends up."""
    form = Tall if density.design.shape[1] <= _WIDEST_FACTORISED else Iterative
    prior_sd = density.prior_sd_at(point)
    outputs = [form(curvature, density.odds, prior_sd) for curvature in curvatures]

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
) -> Asking[tuple[NDArray, Evaluation] | None]:
    slope = at.gradient @ direction
    noise = _NOISE_PER_ROW * density.weights.sum() + 1e-12 * abs(at.value)
    longest_log = np.abs(density.likelihood.split(direction)[1]).max(initial=_LONGEST_LOG_STEP)
    length = _LONGEST_LOG_STEP / longest_log
    for _ in range(40):
        candidate = point + length * direction
        found = yield candidate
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
