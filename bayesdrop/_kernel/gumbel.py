"""E log Σₖ exp hₖ for independent hₖ, as the mean of a maximum.

With Gumbel variables Gₖ, log Σₖ exp hₖ = E maxₖ(hₖ + Gₖ) − γ. The maximum's distribution function
is the product of those of the hₖ + Gₖ. Each of these is found on a window of even nodes from its
characteristic function, φₖ(t) Γ(1 − it). With those as Fₖ, and any L below the maximum,

    E log Σₖ exp hₖ = L + ∫ from L to ∞ of (1 − Πₖ Fₖ(x)) dx − γ.

That function falls as exp(−πt/2) whatever the masks, so nodes π²/19 apart err by about e⁻¹⁹. A
window comes from the range of hₖ or Hoeffding's inequality, and leaves out about e⁻¹⁶. Beyond it,
the chance of a larger value is a multiple of e⁻ˣ, which is summed in closed form. Both exponents
rise with the log of a row's trials.

Everything here is plain array operations, on (rows, classes). `xp` is NumPy or ``jax.numpy``.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import special

# The numbers of nodes in a window. A row takes the fewest that hold its widest class.
LEVELS = np.array([24, 28, 32, 40, 48, 64, 96, 128, 192, 256, 384, 512])
# Rounding, times a larger count than this, would pass the tolerance.
MOST_COUNT = 1e7
_FEWEST_DIGITS = 16
# A class so far below the first adds nothing, however wide its window.
FAR_BELOW = -1000.0


class Accuracy(NamedTuple):
    """Each source of error is kept to about e to minus `digits`."""

    digits: int

    @classmethod
    def of(cls, count: float = 1) -> "Accuracy":
        """For a result that will be multiplied by `count`."""
        return cls(_FEWEST_DIGITS + int(np.ceil(np.log(max(count, 1)))))

    @property
    def step(self) -> float:
        """Between nodes. Sums over them err by |Γ(1 − it)| at t = 2π/step."""
        return np.pi**2 / (self.digits + 3)

    def below(self, xp: Any, limit: Any, proxy: Any) -> Any:
        """How far h + G can fall below μ, by the range of h or by Hoeffding's variance proxy."""
        digits = self.digits + 3  # The slopes there are larger than the chances.
        tilt = 2 * digits / (1 + xp.sqrt(1 + 2 * digits * proxy))
        bound = digits / tilt + tilt * proxy / 2 + xp.log(tilt) - 1
        return xp.minimum(bound, limit + np.log(digits))

    def above(self, xp: Any, limit: Any, proxy: Any) -> Any:
        """From how far above μ the chance that the maximum passes x is a multiple of exp(−x)."""
        half = (self.digits - 2) / 2 + np.log(proxy.shape[1])
        bound = xp.where(proxy < half, proxy + half, 2 * xp.sqrt(half * proxy))
        return xp.minimum(bound, limit + half)


class Windows(NamedTuple):
    """Where the nodes lie. All of a row's windows are parts of one even grid."""

    nodes: Any  # how many each row needs
    start: Any  # the node at which each row's sum starts
    lags: Any  # how many nodes before it each class's window starts
    first: Any  # where that is, from the class's μ

    @classmethod
    def of(cls, xp: Any, mu: Any, limits: Any, proxy: Any, accuracy: Accuracy) -> "Windows":
        """From the bounds of `fourier.Noise`. The largest μ of each row must be 0."""
        mu, step = xp.maximum(mu, FAR_BELOW), accuracy.step
        below = accuracy.below(xp, limits[..., 0], proxy)
        above = accuracy.above(xp, limits[..., 1], proxy)
        start = (mu - below).max(axis=1, keepdims=True)
        lags = xp.ceil((start - mu + below) / step)
        first = start - lags * step - mu
        return cls(((above - first) / step).max(axis=1) + 1, start[:, 0], lags, first)

    def scale(self, xp: Any) -> Any:
        """A row too wide for the largest rule takes s · E log Σ exp(h/s). This is s, or else 1."""
        # The part of a window that is the Gumbel's own does not shrink with h.
        return xp.where(self.nodes <= LEVELS[-1], 1.0, self.nodes / (0.8 * LEVELS[-1]))[:, None]


class Rule(NamedTuple):
    """The constants of one of the `LEVELS`."""

    step: float
    spacing: float  # between frequencies
    # Takes (first, 1, Re φ₁, Im φ₁, Re φ₂, …) to P(h + G > x) at each node x of the window, where
    # φ is the characteristic function of h less the first node.
    table: np.ndarray
    # The mean is `start + offset + weights @ P(max > x)`, over the nodes from the start.
    offset: float
    weights: np.ndarray


@lru_cache(maxsize=32)
def rule(nodes: int, step: float) -> Rule:
    period, x = nodes * step, step * np.arange(nodes)
    t = 2 * np.pi / period * np.arange(1, nodes)[:, None]
    # Gil-Pelaez's inversion, by the trapezoid rule.
    waves = 2 * special.gamma(1 - 1j * t) / t * np.exp(-1j * t * x)
    line = [-np.ones(nodes), period / 2 + np.euler_gamma - x]
    table = np.vstack([line, np.stack([waves.imag, waves.real], 1).reshape(-1, nodes)]) / period
    # That wraps the tail beyond the window around it. At the first node the true chance is 1,
    # so the excess there is the tail's size.
    table -= np.outer(table[:, 0] - (np.arange(2 * nodes) == 1), np.exp(-x))
    weights = np.append(np.full(nodes - 1, step), -step / np.expm1(-step))
    return Rule(step, 2 * np.pi / period, table, -step / 2 - np.euler_gamma, weights)
