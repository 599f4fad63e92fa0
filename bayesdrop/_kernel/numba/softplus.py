"""E softplus(h) for one tile, by the midpoint rule on the characteristic function φ of h.

With nodes t = (k + ½)Δ and the period P = 2π/Δ,

    E softplus(h) = μ/2 + P/4 − Σₖ Δ Re φ(tₖ) / (tₖ sinh πtₖ),

up to 2 E softplus(|h| − P). docs/method.md derives this and states the errors.
"""

import math

from bayesdrop._kernel.numba.lanes import (
    WIDTH,
    Lanes,
    Pointer,
    absolute,
    cos_sin,
    exp,
    fma,
    inline,
    lanes_above,
    largest,
    load,
    maximum,
    minimum,
    splat,
    sqrt,
    stage,
    store,
    where_above,
)
from bayesdrop._kernel.numba.series import ORDER
from bayesdrop._kernel.numba.tile import Tile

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
# Keeps a factor of φ, which can vanish at rate ½, safe to divide by.
_NOT_QUITE_ZERO = 1e-100


@inline
def cutoff_for(size: float) -> float:
    """The cutoff at which a result can be multiplied by `size` and stay exact."""
    return min(CUTOFF + math.log(max(1.0, size / 4)), _HIGHEST_CUTOFF)


@stage
def to_gap(tile: Tile, lane: int, mu: float, size: float) -> bool:
    """Subtract softplus(μ) in one lane. False if `size` times the gap is then not exact."""
    if math.isinf(mu):
        tile.means[lane] = tile.means[WIDTH + lane] = tile.means[2 * WIDTH + lane] = 0.0
        return True
    small = math.exp(-abs(mu))
    error = _ROUNDING * (abs(mu) + tile.means[3 * WIDTH + lane])
    tile.means[lane] -= max(mu, 0.0) + math.log1p(small)
    tile.means[WIDTH + lane] -= (1.0 if mu > 0 else small) / (1 + small)
    return not (error * size > 2e-7 and error > 2e-7 * tile.means[lane])


@stage
def average(
    tile: Tile,
    n_small: int,
    n_large: int,
    mu: Lanes,
    variance: Lanes,
    coefficients: Pointer,
    cutoff: float,
    differentiate: bool,
) -> int:
    """Fill ``tile.means`` and ``tile.d_sums``, and replace each large term by its derivative.

    Returns the lanes past the cap, as bits.
    """
    margin = cutoff + _SLACK
    spread = _spread(tile, n_large, variance, margin)
    reach = absolute(mu) + spread
    # Where h keeps one sign and stays far from 0, softplus is linear. NaN lanes are also idle.
    active = where_above(absolute(mu) - spread, margin + CUTOFF, 0.0, 1.0)
    active = where_above(reach, 1e300, 0.0, active)
    live_reach = where_above(active, 0.0, reach, 0.0)
    scale = maximum(live_reach * (1 / _SHRUNK_REACH), 1.0)
    shrink = active / scale
    if lanes_above(absolute(shrink - 1.0), 0.0):
        _shrink(tile, n_small, n_large, shrink)
    centre = where_above(active, 0.0, mu * shrink, 0.0)
    blur = where_above(active, 0.0, variance * shrink * shrink, 0.0)

    period = largest(live_reach / scale) + margin
    precise = lanes_above(where_above(live_reach, CAP, 0.0, active), 0.0)
    last_node = cutoff / math.pi if precise else _SHRUNK_LAST_NODE
    n_nodes = _start_nodes(tile, n_large, centre, blur, coefficients, period, last_node, cutoff)
    _multiply_large(tile, n_large, n_nodes, period)
    total, slope, bend = _integrate(tile, n_nodes, period, coefficients)
    if differentiate:
        _differentiate_large(tile, n_large, n_nodes, period, slope)

    poison = reach * 0.0
    value = (fma(centre, 0.5, period / 4) - total) * scale
    linear_slope = where_above(mu, 0.0, 1.0, 0.0)
    store(tile.means, 0, where_above(active, 0.0, value, maximum(mu, 0.0)) + poison)
    store(tile.means, 1, where_above(active, 0.0, slope + 0.5, linear_slope) + poison)
    store(tile.means, 2, maximum(bend * shrink * 0.5, 0.0) + poison)
    store(tile.means, 3, splat(period))
    return lanes_above(live_reach, CAP)


@inline
def _tail(proxy: Lanes, margin: float) -> Lanes:
    """How far a sub-Gaussian variable reaches, as the rule's error feels it (Chernoff)."""
    return where_above(proxy, 2 * margin, sqrt(proxy * (2 * margin)), minimum(proxy * 0.5, margin))


@inline
def _spread(tile: Tile, n_large: int, variance: Lanes, margin: float) -> Lanes:
    """A bound on |h − μ|: Hoeffding's, or the true range of the large terms if that is less."""
    smooth = fma(load(tile.sums, 2), 0.25, variance)
    squares, extent = splat(0.0), splat(0.0)
    for slot in range(n_large):
        u, rate = load(tile.large, slot), load(tile.large_rates, slot)
        squares = fma(u, u, squares)
        extent = fma(absolute(u), maximum(rate, 1.0 - rate), extent)
    return minimum(_tail(fma(squares, 0.25, smooth), margin), _tail(smooth, margin) + extent)


@stage
def _shrink(tile: Tile, n_small: int, n_large: int, shrink: Lanes) -> None:
    power = shrink
    for k in range(2, ORDER + 1):
        power = power * shrink
        store(tile.sums, k, load(tile.sums, k) * power)
    for slot in range(n_small):
        store(tile.small, slot, load(tile.small, slot) * shrink)
    for slot in range(n_large):
        store(tile.large, slot, where_above(shrink, 0.0, load(tile.large, slot) * shrink, 0.0))


@stage
def _start_nodes(
    tile: Tile,
    n_large: int,
    centre: Lanes,
    blur: Lanes,
    coefficients: Pointer,
    period: float,
    last_node: float,
    cutoff: float,
) -> int:
    """Store Δ φ(t) / sinh πt, less the large terms' factors, at each node; return their count."""
    for slot in range(n_large):
        centre = fma(load(tile.large, slot), load(tile.large_rates, slot) - 1.0, centre)
    for k in range(2, ORDER + 1):
        store(tile.sums, k, load(tile.sums, k) * coefficients[k])
    store(tile.sums, 1, centre)
    store(tile.sums, 2, fma(blur, 0.5, load(tile.sums, 2)))

    step = 2 * math.pi / period
    n_nodes = int(last_node / step + 0.5)
    for node in range(n_nodes):
        t = (node + 0.5) * step
        log_size, phase = load(tile.sums, ORDER), load(tile.sums, ORDER - 1)
        for k in range(ORDER - 2, 0, -2):
            log_size = fma(log_size, -t * t, load(tile.sums, k))
            phase = fma(phase, -t * t, load(tile.sums, k - 1))
        log_size = log_size * (-t * t)
        # The small terms' |φ| only falls from here on, and no factor can raise it.
        if not lanes_above(log_size, math.pi * t - cutoff):
            n_nodes = node
            break
        store(tile.nodes, 2 * node, log_size)
        store(tile.nodes, 2 * node + 1, phase * (t / (2 * math.pi)))

    # Short loops, because the processor can overlap their rounds.
    decay = math.exp(-math.pi * step / 2)
    ratio = decay * decay
    for node in range(n_nodes):
        weight = 2 * step * decay / (1 - decay * decay)
        store(tile.nodes, 2 * node, exp(load(tile.nodes, 2 * node)) * weight)
        decay *= ratio
    for node in range(n_nodes):
        size = load(tile.nodes, 2 * node)
        cos, sin = cos_sin(load(tile.nodes, 2 * node + 1))
        store(tile.nodes, 2 * node, size * cos)
        store(tile.nodes, 2 * node + 1, size * sin)
    return n_nodes


@inline
def _first_angles(u: Lanes, keep: Lanes, period: float) -> tuple[Lanes, Lanes, Lanes]:
    """p·cos and p·sin of t·u at the first node, and the multiplier of their recurrence."""
    cos, sin = cos_sin(u * (0.5 / period))
    return keep * cos, keep * sin, fma(sin * -4.0, sin, 2.0)


@stage
def _multiply_large(tile: Tile, n_large: int, n_nodes: int, period: float) -> None:
    for slot in range(n_large):
        rate = load(tile.large_rates, slot)
        cos, sin, twice = _first_angles(load(tile.large, slot), 1.0 - rate, period)
        cos_before, sin_before = cos, sin * -1.0
        for node in range(n_nodes):
            real, imag = load(tile.nodes, 2 * node), load(tile.nodes, 2 * node + 1)
            g_real, g_imag = cos + rate, sin + _NOT_QUITE_ZERO
            store(tile.nodes, 2 * node, fma(real, g_real, imag * g_imag * -1.0))
            store(tile.nodes, 2 * node + 1, fma(real, g_imag, imag * g_real))
            cos, cos_before = fma(twice, cos, cos_before * -1.0), cos
            sin, sin_before = fma(twice, sin, sin_before * -1.0), sin


@stage
def _integrate(
    tile: Tile, n_nodes: int, period: float, coefficients: Pointer
) -> tuple[Lanes, Lanes, Lanes]:
    """The rule's sum, E σ(h) − ½ and E σ′(h). Also fills ``tile.d_sums``."""
    total, slope = splat(0.0), splat(0.0)
    for k in range(2, ORDER + 1):
        store(tile.d_sums, k, splat(0.0))
    for node in range(n_nodes):
        t = (node + 0.5) * (2 * math.pi / period)
        real, imag = load(tile.nodes, 2 * node), load(tile.nodes, 2 * node + 1)
        total, slope = fma(real, 1 / t, total), slope + imag
        power = t
        for k in range(2, ORDER, 2):
            store(tile.d_sums, k, fma(real, power, load(tile.d_sums, k)))
            store(tile.d_sums, k + 1, fma(imag, -t * power, load(tile.d_sums, k + 1)))
            power *= -t * t
        store(tile.d_sums, ORDER, fma(real, power, load(tile.d_sums, ORDER)))
    bend = load(tile.d_sums, 2)
    for k in range(2, ORDER + 1):
        store(tile.d_sums, k, load(tile.d_sums, k) * coefficients[k])
    return total, slope, bend


@stage
def _differentiate_large(
    tile: Tile, n_large: int, n_nodes: int, period: float, slope: Lanes
) -> None:
    # Each factor is rebuilt bit for bit, so dividing by it leaves the product of the others.
    for slot in range(n_large):
        rate = load(tile.large_rates, slot)
        cos, sin, twice = _first_angles(load(tile.large, slot), 1.0 - rate, period)
        cos_before, sin_before = cos, sin * -1.0
        others = splat(0.0)
        for node in range(n_nodes):
            real, imag = load(tile.nodes, 2 * node), load(tile.nodes, 2 * node + 1)
            g_real, g_imag = cos + rate, sin + _NOT_QUITE_ZERO
            others += fma(imag, g_real, real * g_imag * -1.0) / fma(g_real, g_real, g_imag * g_imag)
            cos, cos_before = fma(twice, cos, cos_before * -1.0), cos
            sin, sin_before = fma(twice, sin, sin_before * -1.0), sin
        store(tile.large, slot, (slope - others) * rate)
