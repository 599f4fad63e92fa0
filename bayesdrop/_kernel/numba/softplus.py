"""E softplus(h) for one tile, by the midpoint rule on the characteristic function φ of h.

With nodes t = (k + ½)Δ and the period P = 2π/Δ,

    E softplus(h) = μ/2 + P/4 − Σₖ Δ Re φ(tₖ) / (tₖ sinh πtₖ),

up to 2 E softplus(|h| − P). docs/method.md derives the integral. P exceeds the reach of |h|, from
its range or Hoeffding's inequality, by 20, which costs about e⁻²⁰. Nodes stop where exp(−πt) times
a bound on |φ| falls below e⁻¹⁷. Where h stays beyond ±37, softplus is h or 0.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bayesdrop._kernel.numba import large_terms
from bayesdrop._kernel.numba.lanes import (
    bits,
    cos_sin,
    exp,
    fma,
    in_any,
    largest,
    libm,
    maximum,
    minimum,
    polynomial,
    product,
    splat,
    sqrt,
    whole,
)
from bayesdrop._kernel.numba.series import ORDER, ORDERS, ByOrder
from bayesdrop._kernel.numba.tile import Tile
from bayesdrop._kernel.numba.tracing import Cell, Pointer, Value, loop, when, where

# Nodes stop where they weigh e to minus the cutoff, which rises with the coefficient that
# multiplies the result. Past the highest, rounding error would take over.
CUTOFF, _HIGHEST_CUTOFF = 17.0, 29.0
# The period exceeds |h| by the cutoff and this much more.
_SLACK = 3.0
# The error of the rule at its highest cutoff, for each unit of its period.
_ROUNDING = 1e-14
# Where |h| can exceed the cap, s · E softplus(h/s) stands in for the mean, with s = reach/CAP.
CAP = 2048.0
# That is off by up to s·log 2, so nodes worth 0.01·s can go. Shrinking 5% less pays for them.
_SHRUNK_REACH, _SHRUNK_LAST_NODE = 1.05 * CAP, 1.3
MAX_NODES = int(_HIGHEST_CUTOFF * (_SHRUNK_REACH + _HIGHEST_CUTOFF + _SLACK) / (2 * math.pi**2)) + 2
# With this many large terms it pays to look for an earlier last node, in steps of this ratio.
_MANY_LARGE, _RETREAT = 12, 0.85


class LaneMeans(NamedTuple):
    value: Value
    d_mu: Value
    d_variance: Value


def cutoff_for(size: Value) -> Value:
    """The cutoff at which a result can be multiplied by `size` and stay exact."""
    return minimum(CUTOFF + libm("log", maximum(size / 4, 1.0)), _HIGHEST_CUTOFF)


class MidpointRule:
    """The nodes that the lanes share, for predictors within `spread` of `mu`."""

    def __init__(self, mu: Value, variance: Value, spread: Value, cutoff: Value) -> None:
        margin, reach = cutoff + _SLACK, abs(mu) + spread
        # Where h keeps one sign and stays far from 0, softplus is linear. NaN lanes are also idle.
        self.active = (abs(mu) - spread <= margin + CUTOFF) & (reach <= 1e300)
        live_reach = where(self.active, reach, 0.0)
        self._scale = maximum(live_reach * (1 / _SHRUNK_REACH), 1.0)
        self.shrink = where(self.active, 1.0 / self._scale, 0.0)
        self.centre = where(self.active, mu * self.shrink, 0.0)
        self.blur = where(self.active, variance * self.shrink * self.shrink, 0.0)
        self.period = largest(live_reach * self.shrink) + margin
        self.step, self.cutoff = 2 * math.pi / self.period, cutoff
        is_precise = in_any(self.active & (reach <= CAP))
        self.last_node = Cell(where(is_precise, cutoff / math.pi, _SHRUNK_LAST_NODE))
        self.capped = bits(live_reach > CAP)
        self._mu, self._poison = mu, reach * 0.0

    def count(self) -> Value:
        return whole(self.last_node / self.step + 0.5)

    def matters(self, log_size: Value, t: Value) -> Value:
        """Whether the node at `t` weighs anything in some lane, given log |φ| there."""
        return in_any(log_size > math.pi * t - self.cutoff)

    def weights(self, n_nodes: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over the nodes, with Δ / sinh πt at each."""
        decay = Cell(libm("exp", self.step * (-math.pi / 2)))
        ratio = decay * decay
        for node in loop(0, n_nodes):
            yield node, 2 * self.step * decay / (1 - decay * decay)
            decay.set(decay * ratio)

    def means(self, total: Value, slope: Value, bend: Value) -> LaneMeans:
        """From the rule's sum, E σ(h) − ½ and E σ′(h)."""
        value = (fma(self.centre, 0.5, self.period / 4) - total) * self._scale
        return LaneMeans(
            where(self.active, value, maximum(self._mu, 0.0)) + self._poison,
            where(self.active, slope + 0.5, where(self._mu > 0.0, 1.0, 0.0)) + self._poison,
            maximum(bend * self.shrink * 0.5, 0.0) + self._poison,
        )

    def to_gap(self, means: Pointer, lane: Value, mu: Value, size: Value) -> Value:
        """Subtract softplus(μ) in one lane. True if `size` times the gap is then not exact."""
        small, is_infinite = libm("exp", -abs(mu)), abs(mu).equals(math.inf)
        means[0, lane] -= maximum(mu, 0.0) + libm("log1p", small)
        means[1, lane] -= where(mu > 0.0, 1.0, small) / (1 + small)
        for k in range(3):
            means[k, lane] = where(is_infinite, 0.0, means[k, lane])
        error = where(is_infinite, 0.0, _ROUNDING * (abs(mu) + self.period))
        return (2e-7 / size <= error) & (2e-7 * means[0, lane] <= error) & (error > 0.0)


def normal_average(mu: Value, variance: Value, cutoff: Value) -> tuple[LaneMeans, MidpointRule]:
    """With no terms, φ(t) = exp(iμt − vt²/2), which each node gets from the one before."""
    rule = MidpointRule(mu, variance, _tail(variance, cutoff + _SLACK), cutoff)
    least = -largest(-rule.blur)
    faded = 2 * cutoff / (math.pi + sqrt(math.pi**2 + 2 * maximum(least, 0.0) * cutoff))
    rule.last_node.set(minimum(rule.last_node, faded))
    half_turn = cos_sin(rule.centre * (0.5 / rule.period))
    turn, fall = product(half_turn, half_turn), exp(rule.blur * (rule.step * rule.step / -8))
    phase, size = [Cell(part) for part in half_turn], Cell(fall)
    for _ in range(3):
        fall = maximum(fall * fall, 1e-50)
    ratio, sums = Cell(fall), [Cell(splat(0.0)) for _ in range(3)]
    for node, weight in rule.weights(rule.count()):
        _integrate(sums, (node + 0.5) * rule.step, *(part * (size * weight) for part in phase))
        for part, turned in zip(phase, product(phase, turn), strict=True):
            part.set(turned)
        # The floors keep clear of subnormal numbers, which are slow.
        size.set(maximum(size * ratio, 1e-50))
        ratio.set(maximum(ratio * fall, 1e-50))
    return rule.means(*sums), rule


class Average:
    """The `means` of a tile whose small terms have these `sums`. `nodes` is scratch memory."""

    def __init__(
        self,
        tile: Tile,
        sums: ByOrder,
        coefficients: Pointer,
        mu: Value,
        variance: Value,
        cutoff: Value,
        nodes: Pointer,
    ) -> None:
        self._tile, self._coefficients, self._nodes = tile, coefficients, nodes
        spread = _spread(tile, fma(sums[2], 0.25, variance), cutoff + _SLACK)
        self.rule = rule = MidpointRule(mu, variance, spread, cutoff)
        self._n_nodes = self._start_nodes(self._cumulants(sums))
        large_terms.multiply(tile, nodes, self._n_nodes, rule.period)
        totals = [Cell(splat(0.0)) for _ in range(3)]
        for node in loop(0, self._n_nodes):
            _integrate(totals, (node + 0.5) * rule.step, nodes[2 * node], nodes[2 * node + 1])
        self.means, self._slope = rule.means(*totals), totals[1]

    def differentiate(self) -> ByOrder:
        """The derivatives in the sums. Also replaces each large term by the derivative in it."""
        rule, nodes = self.rule, self._nodes
        large_terms.differentiate(self._tile, nodes, self._n_nodes, self._slope)
        found = {k: Cell(splat(0.0)) for k in ORDERS}
        for parity in (0, 1):
            for node in loop(0, self._n_nodes):
                t = splat((node + 0.5) * rule.step)
                square = -(t * t)
                term = nodes[2 * node + parity] * (square if parity else t)
                for k in range(2 + parity, ORDER + 1, 4):
                    found[k] += term
                    if k + 2 <= ORDER:
                        found[k + 2].set(fma(term, square, found[k + 2]))
                    term = term * (square * square)
        return {k: found[k] * self._coefficients[k] for k in ORDERS}

    def _cumulants(self, sums: ByOrder) -> ByOrder:
        """The coefficients of log φ in it, for all but the large terms' factors."""
        tile, space, rule = self._tile, self._tile.space, self.rule
        with when(in_any(abs(rule.shrink - 1.0) > 0.0)):
            for slot in loop(0, tile.n_slots):
                space.small[slot] *= rule.shrink
            for slot in loop(0, tile.n_large):
                space.large[slot] = where(rule.active, space.large[slot] * rule.shrink, 0.0)
        centre, power = Cell(rule.centre), rule.shrink
        for slot in loop(0, tile.n_large):
            centre.set(fma(space.large[slot], space.large_rates[slot] - 1.0, centre))
        found = {1: centre.get()}
        for k in ORDERS:
            power = power * rule.shrink
            found[k] = sums[k] * power * self._coefficients[k]
        return found | {2: fma(rule.blur, 0.5, found[2])}

    def _start_nodes(self, cumulants: ByOrder) -> Value:
        """Store Δ φ(t) / sinh πt, less the large terms' factors, at each node. Returns how many."""
        rule, nodes = self.rule, self._nodes
        odd, even = ([cumulants[k] for k in range(first, ORDER + 1, 2)] for first in (1, 2))

        # The small terms' |φ| only falls as t grows, and no factor can raise it.
        def log_size(t: Value) -> Value:
            square = splat(-(t * t))
            return polynomial(even, square) * square

        tries = Cell(where(self._tile.n_large > _MANY_LARGE, 100, 0))
        for _ in loop(0, tries):
            t = rule.last_node * _RETREAT
            bound = Cell(log_size(t))
            with when(rule.matters(bound + 1.0, t)):  # Otherwise spare a pass over the terms.
                bound += large_terms.log_bound(self._tile, t, rule.last_node)
            must_stay = rule.matters(bound + 1.0, t)
            tries.set(where(must_stay, 0, tries))
            rule.last_node.set(where(must_stay, rule.last_node, t))

        n_nodes = Cell(rule.count())
        for node in loop(0, n_nodes):
            t = (node + 0.5) * rule.step
            nodes[2 * node] = found = log_size(t)
            nodes[2 * node + 1] = polynomial(odd, splat(-(t * t))) * (t * (0.5 / math.pi))
            with when(rule.matters(found, t).equals(0)):
                n_nodes.set(node)
        # Short loops, because the processor can overlap their rounds.
        for node, weight in rule.weights(n_nodes):
            nodes[2 * node] = exp(nodes[2 * node]) * weight
        for node in loop(0, n_nodes):
            size, (cos, sin) = nodes[2 * node], cos_sin(nodes[2 * node + 1])
            nodes[2 * node], nodes[2 * node + 1] = size * cos, size * sin
        return n_nodes


def _integrate(totals: list[Cell], t: Value, real: Value, imag: Value) -> None:
    """Add one node to the rule's sum, to E σ(h) − ½ and to E σ′(h)."""
    totals[0].set(fma(real, 1 / t, totals[0]))
    totals[1] += imag
    totals[2].set(fma(real, t, totals[2]))


def _tail(proxy: Value, margin: Value) -> Value:
    """How far a sub-Gaussian variable reaches, as the rule's error feels it (Chernoff)."""
    return where(proxy > 2 * margin, sqrt(proxy * (2 * margin)), minimum(proxy * 0.5, margin))


def _spread(tile: Tile, smooth: Value, margin: Value) -> Value:
    """A bound on |h − μ|: Hoeffding's, or the true range of the large terms if that is less."""
    squares, extent = Cell(splat(0.0)), Cell(splat(0.0))
    for slot in loop(0, tile.n_large):
        u, rate = tile.space.large[slot], tile.space.large_rates[slot]
        squares.set(fma(u, u, squares))
        extent.set(fma(abs(u), maximum(rate, 1.0 - rate), extent))
    return minimum(_tail(fma(squares, 0.25, smooth), margin), _tail(smooth, margin) + extent)
