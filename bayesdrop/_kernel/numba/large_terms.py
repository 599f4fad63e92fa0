"""The factors f + p e^(itu) that large terms give the characteristic function, node by node."""

import math
from collections.abc import Callable

from bayesdrop._kernel.numba.lanes import cos_sin, fma, product, splat
from bayesdrop._kernel.numba.tile import Tile
from bayesdrop._kernel.numba.tracing import Cell, Pointer, Value, loop, where

# Keeps a factor, which can vanish at rate ½, safe to divide by: even the squares of four.
_NOT_QUITE_ZERO = 1e-30
# Nodes in one round of a loop. They share one division, which is slow.
AT_ONCE = 4


def log_bound(tile: Tile, first: Value, last: Value) -> Value:
    """At least log |product of the factors| for every t from `first` to `last`.

    log |factor| ≤ −2pf sin²(tu/2), which is greatest at `first` unless the sine nears its zero.
    """
    total = Cell(splat(0.0))
    for slot in loop(0, tile.n_large):
        u, rate = abs(tile.space.large[slot]), tile.space.large_rates[slot]
        x = where(u <= 2 * math.pi / (first + last), u * (first / 2), 0.0)
        sine = x * fma(x * x, -1 / 6, 1.0)
        total.set(fma(sine * sine, fma(rate, rate, -rate), total))
    return total * 2.0


def multiply(tile: Tile, nodes: Pointer, n_nodes: Value, period: Value) -> None:
    """Multiply every factor into the nodes, which are padded with zeros to whole rounds."""
    space = tile.space
    for k in range(2 * (AT_ONCE - 1)):
        nodes[2 * n_nodes + k] = 0.0
    for slot in loop(0, tile.n_large):
        space.cos[slot], space.sin[slot] = cos_sin(space.large[slot] * (0.5 / period))
    for slot in loop(0, tile.n_large):
        next_factor = _factors(tile, slot)
        for first in loop(0, 2 * n_nodes, 4):
            for at in (nodes + first, nodes + first + 2):
                at[0], at[1] = product((at[0], at[1]), next_factor())


def differentiate(tile: Tile, nodes: Pointer, n_nodes: Value, slope: Value) -> None:
    """Replace each term by the derivative in it, given that in μ less ½."""
    # Each factor is rebuilt bit for bit, so dividing by it leaves the product of the others.
    for slot in loop(0, tile.n_large):
        next_factor, others = _factors(tile, slot), Cell(splat(0.0))
        for first in loop(0, 2 * n_nodes, 2 * AT_ONCE):
            for k in range(AT_ONCE):
                at, (real, imag) = nodes + first + 2 * k, next_factor()
                part, size = fma(at[1], real, -(at[0] * imag)), fma(real, real, imag * imag)
                if k == 0:
                    top, bottom = part, size
                else:
                    top, bottom = fma(top, size, part * bottom), bottom * size
            others += top / bottom
        tile.space.large[slot] = (slope - others) * tile.space.large_rates[slot]


def _factors(tile: Tile, slot: Value) -> Callable[[], tuple[Value, Value]]:
    """A function that gives a term's factor at each node in turn, by Chebyshev's recurrence."""
    rate, cos, sin = tile.space.large_rates[slot], tile.space.cos[slot], tile.space.sin[slot]
    twice, cos, sin = fma(sin * -4.0, sin, 2.0), (1.0 - rate) * cos, (1.0 - rate) * sin
    pairs = (Cell(cos), Cell(cos)), (Cell(sin), Cell(-sin))

    def next_factor() -> tuple[Value, Value]:
        factor = pairs[0][0] + rate, pairs[1][0] + _NOT_QUITE_ZERO
        for current, before in pairs:
            following = fma(twice, current, -before)
            before.set(current)
            current.set(following)
        return factor

    return next_factor
