"""Hamiltonian Monte Carlo split around a normal (Shahbaba, Lan, Johnson and Neal, 2014).

In the normal's standard coordinates its own dynamics are a rotation, which costs nothing, and a
quarter turn reaches an independent point. Gradients are spent only on kicks from what the normal
misses. The Metropolis test is on the density itself, so a poor normal costs speed, not accuracy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from bayesdrop._numerics.laplace import LogDensity
from bayesdrop._numerics.multivariate_normal import Normal

_FITTING_PAIRS, _FITTING_ROUNDS, _PILOT_MOVES = 16, 8, 50
# High, because rejections gather in the tails: at 0.8 a chain can rest there for 30 draws.
_GOOD_ACCEPTANCE = 0.93
# What a well-fitted normal misses is mostly cubic, and a single step follows that worse than none.
_STEPS = (0, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# Moves of no steps are so much cheaper that they may accept less, if a test shows that they leave
# the longest tail.
_STEPLESS_ACCEPTANCE, _TAIL_SDS, _TAIL_MOVES, _TAIL_ACCEPTANCE = 0.87, 3.5, 6, 0.5
# An estimate's doubt is this many times the largest error yet found in it.
_DOUBT_MARGIN = 2.0


class State(NamedTuple):
    z: NDArray
    point: NDArray
    value: float
    # The gradient in z of the log density, less that of the normal. It is 0 if no step needs it.
    force: NDArray | float
    doubt: float = 0.0  # how far off `value` may be


class Estimate:
    """A `rough` form of a log density, held against its true `values` at some `points`.

    A constant error sways no verdict, and is taken out. The rest sets the `doubt`.
    """

    def __init__(self, rough: Callable[[NDArray], float], points: NDArray, values: NDArray) -> None:
        self._rough, self.doubt = rough, 0.0
        with np.errstate(all="ignore"):
            errors = values - np.array([rough(point) for point in points])
            self._offset = float(errors.mean())
            self.allow_for(np.abs(errors - self._offset).max())

    def __call__(self, point: NDArray) -> float:
        return self._rough(point) + self._offset

    def allow_for(self, error: float) -> None:
        self.doubt = max(self.doubt, _DOUBT_MARGIN * abs(error)) if np.isfinite(error) else np.inf


@dataclass(frozen=True)
class SplitHMC:
    log_density: LogDensity
    normal: Normal
    steps: int = 0
    # The value of the density to be sampled. With it, `log_density` need only be a guide.
    judge: Callable[[NDArray], float] | None = None
    # That value more quickly. The judge then hears only close cases, each of which checks it.
    estimate: Estimate | None = None

    def state_at(self, z: NDArray, *, is_end: bool = True) -> State:
        point, force = self.normal.at(z), 0.0
        if self.steps or self.judge is None:
            value, gradient = self.log_density(point)
            force = self.normal.standard_gradient(gradient) + z if self.steps else force
            if self.judge is None or not is_end or not np.isfinite(value):
                return State(z, point, value, force)
        if self.estimate and math.isfinite(value := self.estimate(point)):
            return State(z, point, value, force, self.estimate.doubt)
        return State(z, point, self.judge(point), force)

    def first_state(self, rng: np.random.Generator) -> State:
        state = self.state_at(rng.standard_normal(len(self.normal.mean)))
        return state if np.isfinite(state.value) else self.state_at(0 * state.z)

    def move(self, start: State, rng: np.random.Generator) -> tuple[State, float]:
        """The next state, and the error in the energy: infinite if the density was undefined."""
        momentum, pieces = rng.standard_normal(len(start.z)), max(1, self.steps)
        kinetic = momentum @ momentum / 2
        # A little past a quarter turn, to offset the correlation that rejections bring. Under a
        # costly judge it overshoots as NUTS does, if the normal fits so well that no direction can
        # come near a half turn, which would only flip its sign.
        overshoots = self.judge is not None and self.steps <= 2
        angle = rng.uniform(*((1.15, 1.4) if overshoots else (1.0, 1.25))) * np.pi / 2 / pieces
        cos, sin, state = math.cos(angle), math.sin(angle), start
        # This kick is exact for a constant force, as when the normal is merely off centre.
        kick = math.tan(angle / 2)
        with np.errstate(all="ignore"):
            for left in reversed(range(pieces)):
                momentum = momentum + kick * state.force
                z, momentum = cos * state.z + sin * momentum, cos * momentum - sin * state.z
                state = self.state_at(z, is_end=not left)
                momentum = momentum + kick * state.force
            gain, allowed = float(momentum @ momentum / 2 - kinetic), rng.exponential()
            if _is_close(start, state, allowed - gain):
                state = self._beyond_doubt(state)
            if _is_close(start, state, allowed - gain):
                start = self._beyond_doubt(start)
            error = gain + start.value - state.value
        # A start that the judge has just found impossible must still be left.
        error = error if math.isfinite(gain + state.value) and error < np.inf else np.inf
        return (state if allowed > error else start), error

    def _beyond_doubt(self, state: State) -> State:
        if not (self.judge and self.estimate and state.doubt):
            return state
        value = self.judge(state.point)
        self.estimate.allow_for(value - state.value)
        return state._replace(value=value, doubt=0.0)


def _is_close(start: State, end: State, allowed_fall: float) -> bool:
    return not abs(start.value - end.value - allowed_fall) > start.doubt + end.doubt


def acceptance(energy_error: float) -> float:
    return math.exp(-max(0.0, energy_error))


def fit_to_bulk(
    log_density: LogDensity, normal: Normal, rng: np.random.Generator, *, in_full: bool = False
) -> Normal:
    """`normal`, moved and reshaped until the forces on its own draws average out.

    With many parameters the draws lie far from the mode, where the curvature is another. A normal
    that was close already keeps its correlations, unless it is fitted `in_full`.
    """
    size, rounds = len(normal.mean), 0
    while (rounds := rounds + 1) <= _FITTING_ROUNDS:
        z = rng.standard_normal((max(_FITTING_PAIRS, size // 16), size))
        slope, odd = _mirrored_gradients(log_density, normal, z)
        curvature = np.clip(-np.sum(z * odd, axis=0) / np.sum(z * z, axis=0), 0.25, 4)
        if not np.isfinite(shift := slope / curvature).all():
            return normal
        shift /= max(1, np.abs(shift).max() / 4)
        normal = Normal(normal.at(shift), normal.factor / np.sqrt(curvature))
        if abs(curvature.mean() - 1) < 0.05 and np.mean(shift**2) < 0.05:
            break
    if (rounds == 1 and not in_full) or normal.is_diagonal:
        return normal
    return _with_mean_curvature(log_density, normal, rng)


def _with_mean_curvature(
    log_density: LogDensity, normal: Normal, rng: np.random.Generator
) -> Normal:
    """The correlations too, from gradients at a typical distance along random orthogonal axes."""
    size = len(normal.mean)
    z = np.sqrt(size) * linalg.qr(rng.standard_normal((size, size)))[0]
    slope, odd = _mirrored_gradients(log_density, normal, z)
    precision = -(z.T @ odd) / size
    try:
        root = linalg.cholesky((precision + precision.T) / 2)
    except (ValueError, linalg.LinAlgError):  # Not finite, or not a peak: the pilot will judge.
        return normal
    factor = linalg.solve_triangular(root, normal.factor.T, trans="T").T
    return Normal(normal.at(linalg.cho_solve((root, False), slope)), factor)


def _mirrored_gradients(
    log_density: LogDensity, normal: Normal, z: NDArray
) -> tuple[NDArray, NDArray]:
    """The mean gradient in z over the points ±z, and the part that is odd in each."""
    with np.errstate(all="ignore"):
        plus, minus = (np.array([log_density(x)[1] for x in normal.at(each)]) for each in (z, -z))
        parts = (plus + minus).mean(axis=0), plus - minus
        slope, odd = (normal.standard_gradient(part / 2) for part in parts)
    return slope, odd


def calibrate(
    sampler: SplitHMC, mode: NDArray, rng: np.random.Generator, most_steps: int
) -> tuple[SplitHMC, bool]:
    """`sampler` with the fewest steps, from its own up, that pass a pilot; and whether any do.

    It keeps its judge only if it takes no steps. Otherwise the pilot is of its own log density.
    """
    for steps in (each for each in _STEPS if sampler.steps <= each <= most_steps):
        sampler = replace(sampler, steps=steps, judge=None if steps else sampler.judge)
        goal = _GOOD_ACCEPTANCE if steps else _STEPLESS_ACCEPTANCE
        if passes_pilot(sampler, rng, goal) and (steps or _escapes(sampler, mode, rng)):
            return sampler, True
    return sampler, False


def passes_pilot(sampler: SplitHMC, rng: np.random.Generator, goal: float) -> bool:
    """Whether the mean acceptance of a short run reaches `goal`."""
    state, spare = sampler.first_state(rng), (1 - goal) * _PILOT_MOVES
    for _ in range(_PILOT_MOVES):
        state, error = sampler.move(state, rng)
        if (spare := spare - 1 + acceptance(error)) < 0:
            return False
    return True


def _escapes(sampler: SplitHMC, mode: NDArray, rng: np.random.Generator) -> bool:
    """Whether moves leave the longest tail, which lies the way that the mean does from the mode."""
    factor, away = sampler.normal.factor, sampler.normal.mean - mode
    z = away / factor if sampler.normal.is_diagonal else np.linalg.solve(factor, away)
    tail = sampler.state_at(z * _TAIL_SDS / (np.linalg.norm(z) or 1))
    errors = [sampler.move(tail, rng)[1] for _ in range(_TAIL_MOVES)]
    return not np.isfinite(tail.value) or fmean(map(acceptance, errors)) > _TAIL_ACCEPTANCE
