"""The gap E exp(h) − exp(μ) for one tile. The terms are independent, so with jumps uⱼ = aⱼ/pⱼ,

    E exp(h) = exp(μ + variance/2) · Πⱼ E exp uⱼ(mⱼ − pⱼ).

The product is taken in logs.
"""

import math

from bayesdrop._kernel.numba.lanes import fma, libm
from bayesdrop._kernel.numba.series import ByOrder
from bayesdrop._kernel.numba.tile import Tile
from bayesdrop._kernel.numba.tracing import WIDTH, Cell, Pointer, Value, call, loop, scalar


def average(
    tile: Tile | None,
    sums: ByOrder,
    coefficients: Pointer,
    mu: Value,
    variance: Value,
    means: Pointer,
) -> ByOrder:
    """Fill `means`, and replace each large term by its derivative. Returns those in the sums."""
    log_ratio = variance * 0.5
    for k, total in sums.items():
        log_ratio = fma(total, coefficients[k], log_ratio)
    means[0], means[1] = log_ratio, mu
    for lane in loop(0, WIDTH):
        total = Cell(means[0, lane])
        if tile:
            large, rates = tile.space.large, tile.space.large_rates
            for slot in loop(0, tile.counts[lane]):
                value, large[slot, lane] = call(log_factor, large[slot, lane], rates[slot, lane])
                total += value
        whole = libm("exp", means[1, lane] + total)
        means[0, lane], means[1, lane] = -libm("expm1", -total) * whole, whole

    mean = means[1]
    means[1], means[2] = means[0], mean * 0.5
    if tile:
        for slot in loop(0, tile.n_large):
            tile.space.large[slot] *= mean
    return {k: mean * coefficients[k] for k in sums}


@scalar
def log_factor(u: float, rate: float) -> tuple[float, float]:
    """log E exp u(m − p), and its derivative in u."""
    # About the commoner outcome, so that the result keeps its digits however small it is.
    rare, sign = (rate, -1.0) if rate < 0.5 else (1 - rate, 1.0)
    jump = sign * u
    if jump > 700:
        return math.log(rare) + (1 - rare) * jump, sign * (1 - rare)
    excess = rare * math.expm1(jump)
    return math.log1p(excess) - rare * jump, sign * (1 - rare) * excess / (1 + excess)
