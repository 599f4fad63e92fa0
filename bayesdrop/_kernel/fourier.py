"""E g(h) for any smooth g, as a weighted sum of g on an even grid.

Write x = h − μ, and let φ(t) = E exp(itx). Between the nodes xₖ = x₀ + kδ, k < K, g is replaced by
its band-limited interpolant, whose expectation is Σₖ Wₖ g(μ + xₖ) with

    Wₖ = (2/K) Re Σⱼ Fⱼ φ(tⱼ) exp(−i tⱼ xₖ),      tⱼ = 2πj/(Kδ),

where the filter F falls smoothly from 1 to 0 about t = π/δ, and F₀ is halved. The weights depend on
the masks and not on g.

A function with no frequency above π/δ is Σₖ g(xₖ) S((x − xₖ)/δ), where F is the Fourier transform
of S. So Wₖ = E S((x − xₖ)/δ), and writing S as its Fourier integral turns exp(itx) into φ. F is a
normal distribution function, so S dies away within a margin of nodes. There are three errors:

- g's higher frequencies fall geometrically if it is smooth. Their effect is estimated from the
  rules of half as many nodes, on the even nodes and on the odd.
- x may leave the grid, which more nodes cannot show. `survey` finds a range that is wide enough.
- Where g grows like exp(cx), rounding in W would meet a huge g. So the law of x is mixed with its
  tilt by exp(cx), which is the same kind of product, and g is divided by the mixture's density.

Everything here is plain array operations with a row for each observation. `xp` is NumPy or
``jax.numpy``.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import special

# What lies outside the range adds less than e to minus this.
_TAIL = 16.0
# The range starts wide enough for a g that changes by up to e to this power.
_USUAL_GROWTH = 6.0
_SURVEY_ROUNDS = 4
_FEWEST_MARGIN_NODES = 24


class Noise(Protocol):
    """The law of x = h − μ in each row."""

    def bounds(self) -> tuple[Any, Any]:
        """How far x can reach below and above 0, (rows, 2); and Hoeffding's variance proxy."""

    def transform(self, tilt: Any, spacing: Any, origin: Any, count: int) -> tuple[Any, Any]:
        """M(c + it) · exp(−it · `origin`) / M(c) at t = 0, `spacing`, …; and log M(c).

        M(s) is E exp(sx), and c is `tilt`.
        """


class Level(NamedTuple):
    """The size of a grid."""

    nodes: int

    @property
    def margin(self) -> int:
        """The nodes beyond each end of the range, into which the filter spreads the weights."""
        # A sum of many terms has thin tails, and gets by with the smallest grid's half margin.
        return 12 if self.nodes <= 64 else max(_FEWEST_MARGIN_NODES, self.nodes // 8)

    @property
    def sharpness(self) -> float:
        """σ of the filter F = Φ((π − tδ) σ), which spreads the weights over about σ nodes."""
        return (max(self.margin, _FEWEST_MARGIN_NODES) / (0.75 * np.pi)) ** 0.5

    @property
    def frequencies(self) -> int:
        """How many the filter lets through."""
        return int(self.nodes * (0.5 + (0.8 if self.nodes <= 64 else 1.1) / self.sharpness))


class Span(NamedTuple):
    """For each row, below 0 and above: how far the grid must reach, and how fast g grows there."""

    reach: Any
    growth: Any


def survey(xp: Any, change: Callable[[Any], Any], limits: Any, proxy: Any) -> Span:
    """Find a range outside which g adds nothing; it is not finite where there is none.

    `change` gives |g(μ + x) − g(μ)| for several x in each row. By Hoeffding's inequality the chance
    of passing x is at most exp(−x² / (2 · proxy)), and that must outweigh the change at x.
    """
    proxy = proxy[:, None]
    reach = xp.minimum(limits, xp.sqrt(2 * proxy * (_TAIL + _USUAL_GROWTH)))
    # A steep wall may stand beyond where g still looks flat.
    far = xp.minimum(limits, 2 * reach)
    beyond = xp.log1p(change(far * xp.asarray([-1.0, 1.0])))
    reach = xp.where(xp.isfinite(beyond) & (far**2 < 2 * proxy * (_TAIL + beyond)), far, reach)
    for _ in range(_SURVEY_ROUNDS):
        ends = reach * xp.asarray([-1.0, 1.0])
        logs = xp.log1p(change(xp.concatenate([ends, 0.75 * ends], axis=1)))
        size, rise = logs[:, :2], xp.maximum(logs[:, :2] - logs[:, 2:], 0.0)
        slope = 4 * rise / xp.maximum(reach, 1e-300)
        suffices = (reach >= limits) | (reach**2 >= 2 * proxy * (_TAIL + size))
        # A polynomial rises too slowly to need a tilt.
        growth = xp.where((size > _USUAL_GROWTH) & (rise > 1.0), slope, 0.0)
        span = Span(xp.where(suffices & xp.isfinite(size), reach, xp.nan), growth)
        if xp is np and suffices.all():
            break
        # Where the inequality would hold with room to spare, if g kept growing at this rate.
        peak = slope * proxy
        enough = peak + xp.sqrt(peak**2 + 2 * proxy * (_TAIL + 3 + size - 4 * rise))
        reach = xp.where(suffices, reach, xp.minimum(limits, enough))
    return span


class FourierRule:
    """One level's nodes and weights for some rows.

    Rounding leaves an error in every weight, which a g that grows like exp(cx) would multiply by
    huge values. So the law of x is mixed with its own tilt by exp(cx)/M(c), one for each such tail,
    and g is divided by the mixture's density D(x) = 1 + Σ exp(cx)/M(c). That leaves E g as it is.
    """

    def __init__(self, xp: Any, noise: Noise, span: Span, level: Level, least: Any) -> None:
        """The range is widened by `least` each way, so that it has a width where x is constant."""
        self._xp, self._level, self.n_ordered = xp, level, level.nodes
        low, high = -span.reach[:, 0] - least, span.reach[:, 1] + least
        step = (high - low) / (level.nodes - 2 * level.margin)
        self.nodes = low[:, None] + step[:, None] * (np.arange(level.nodes) - level.margin + 0.5)
        self.spacing = 2 * np.pi / (level.nodes * step)
        # Each law of the mixture: its tilt c, and its φ as seen from the first node.
        self.parts: list[tuple[Any, Any]] = []
        self._density: Any = 1.0
        for tilt in (xp.zeros_like(low), -span.growth[:, 0], span.growth[:, 1]):
            if self.parts and xp is np and not tilt.any():
                continue
            phi, log_mean = noise.transform(tilt, self.spacing, self.nodes[:, 0], level.frequencies)
            if self.parts:
                present = (tilt != 0)[:, None]
                exponent = xp.minimum(tilt[:, None] * self.nodes - log_mean[:, None], 700.0)
                phi, self._density = present * phi, self._density + present * xp.exp(exponent)
            self.parts.append((tilt, phi))
        self._phi = sum((phi for _, phi in self.parts[1:]), self.parts[0][1])

    def weights(self) -> Any:
        filtered = self._phi * _filters(self._level)[0]
        return self._xp.fft.fft(filtered, self._level.nodes).real / self._density

    def integrate(self, values: Any) -> tuple[Any, Any, Any]:
        """Σₖ Wₖ · values, an estimate of its error, and its derivative in φ at each frequency.

        The estimate compares it with the rule of half as many nodes over the same grid, once on
        the even nodes and once on the odd.
        """
        xp, nodes, count = self._xp, self._level.nodes, self._level.frequencies
        fine, coarse = _filters(self._level)
        spectrum, half = xp.fft.fft(values / self._density), nodes // 2
        products = self._phi * spectrum[:, :count]
        # What the coarse filter loses, and what its nodes mistake for a lower frequency.
        lost = products @ (fine - coarse)
        aliased = (self._phi[:, :half] * spectrum[:, half:]) @ coarse[:half]
        error = xp.abs(lost) + xp.abs(aliased.real)
        return (products @ fine).real, error, spectrum[:, :count] * fine


@cache
def _filters(level: Level) -> tuple[np.ndarray, np.ndarray]:
    """(2/K) F for the level itself, and for half as many nodes."""
    angles = 2 * np.pi * np.arange(level.frequencies) / level.nodes
    scale = np.where(angles, 2.0, 1.0) / level.nodes + 0j
    fine = special.ndtr((np.pi - angles) * level.sharpness)
    return scale * fine, scale * special.ndtr((np.pi - 2 * angles) * level.sharpness / np.sqrt(2))
