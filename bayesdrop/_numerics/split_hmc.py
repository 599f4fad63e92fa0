"""Hamiltonian Monte Carlo split around a normal (Shahbaba, Lan, Johnson and Neal, 2014).

In the normal's standard coordinates its own dynamics are a rotation, which costs nothing, and a
quarter turn reaches an independent point. Gradients are spent only on kicks from what the normal
misses. The Metropolis test is on the density itself, so a poor normal costs speed, not accuracy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._numerics.laplace import LogDensity
from bayesdrop._numerics.normal import Normal

_CENTRING_PAIRS, _PILOT_MOVES = 16, 50
# High, because rejections gather in the tails: at 0.8 a chain can rest there for 30 draws.
GOOD_ACCEPTANCE = 0.93


class State(NamedTuple):
    z: NDArray
    value: float
    # The gradient in z of the log density, less that of the normal.
    force: NDArray


@dataclass(frozen=True)
class SplitHMC:
    log_density: LogDensity
    normal: Normal
    steps: int = 1
    # The value of the density to be sampled, where `log_density` is only a guide to it.
    judge: Callable[[NDArray], NDArray] | None = None

    def state_at(self, z: NDArray) -> State:
        value, gradient = self.log_density(self.normal.at(z))
        return State(z, value, self.normal.standard_gradient(gradient) + z)

    def first_state(self, rng: np.random.Generator) -> State:
        state = self._judged(self.state_at(rng.standard_normal(len(self.normal.mean))))
        return state if np.isfinite(state.value) else self._judged(self.state_at(0 * state.z))

    def _judged(self, state: State) -> State:
        if self.judge is None or not np.isfinite(state.value):
            return state
        return state._replace(value=self.judge(self.normal.at(state.z)).item())

    def move(self, start: State, rng: np.random.Generator) -> tuple[State, float]:
        """The next state, and the error in the energy: infinite if the density was undefined."""
        momentum = rng.standard_normal(len(start.z))
        energy = momentum @ momentum / 2 - start.value
        # A little past a quarter turn, to offset the correlation that rejections bring.
        # A judge is costly, so under one the draws overshoot as those of NUTS do.
        angle = rng.uniform(*((1.15, 1.4) if self.judge else (1.0, 1.25))) * np.pi / 2 / self.steps
        cos, sin, state = np.cos(angle), np.sin(angle), start
        # This kick is exact for a constant force, as when the normal is merely off centre.
        kick = np.tan(angle / 2)
        with np.errstate(all="ignore"):
            for _ in range(self.steps):
                momentum = momentum + kick * state.force
                z, momentum = cos * state.z + sin * momentum, cos * momentum - sin * state.z
                state = self.state_at(z)
                momentum = momentum + kick * state.force
            state = self._judged(state)
            error = float(momentum @ momentum / 2 - state.value - energy)
        error = error if np.isfinite(error) else np.inf
        return (state if rng.exponential() > error else start), error


def acceptance(energy_error: float) -> float:
    return float(np.exp(-max(0.0, energy_error)))


def calibrate(
    log_density: LogDensity, normal: Normal, rng: np.random.Generator, most_steps: int
) -> tuple[SplitHMC, float]:
    """The sampler with the fewest steps that accepts well in a pilot, and its acceptance."""
    sampler = SplitHMC(log_density, normal)
    z = rng.standard_normal((_CENTRING_PAIRS, len(normal.mean)))
    # The average force is the distance from the mode to the mean.
    shift = np.mean([sampler.state_at(each).force for each in (*z, *-z)], axis=0)
    if np.abs(shift).max() < 1:
        sampler = replace(sampler, normal=Normal(normal.at(shift), normal.factor))
    while (rate := pilot(sampler, rng)) < GOOD_ACCEPTANCE and sampler.steps < most_steps:
        sampler = replace(sampler, steps=2 * sampler.steps)
    return sampler, rate


def pilot(sampler: SplitHMC, rng: np.random.Generator) -> float:
    """The mean acceptance of a short run."""
    state, rate = sampler.first_state(rng), 0.0
    for _ in range(_PILOT_MOVES):
        state, error = sampler.move(state, rng)
        rate += acceptance(error) / _PILOT_MOVES
    return rate
