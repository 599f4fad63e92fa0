"""The gap E exp(h) − exp(μ) for one tile. The terms are independent, so with jumps uⱼ = aⱼ/pⱼ,

    E exp(h) = exp(μ + variance/2) · Πⱼ E exp uⱼ(mⱼ − pⱼ).

The product is taken in logs.
"""

import math

from bayesdrop._kernel.numba.lanes import WIDTH, Lanes, Pointer, fma, load, stage, store
from bayesdrop._kernel.numba.series import ORDER
from bayesdrop._kernel.numba.tile import Tile


@stage
def average(tile: Tile, n_large: int, mu: Lanes, variance: Lanes, coefficients: Pointer) -> None:
    """Fill ``tile.means`` and ``tile.d_sums``, and replace each large term by its derivative."""
    log_ratio = variance * 0.5
    for k in range(2, ORDER + 1):
        log_ratio = fma(load(tile.sums, k), coefficients[k], log_ratio)
    store(tile.means, 0, log_ratio)
    store(tile.means, 1, mu)
    for lane in range(WIDTH):
        total = tile.means[lane]
        for slot in range(tile.counts[lane]):
            at = slot * WIDTH + lane
            value, tile.large[at] = log_factor(tile.large[at], tile.large_rates[at])
            total += value
        whole = math.exp(tile.means[WIDTH + lane] + total)
        tile.means[lane], tile.means[WIDTH + lane] = -math.expm1(-total) * whole, whole

    mean = load(tile.means, 1)
    store(tile.means, 1, load(tile.means, 0))
    store(tile.means, 2, mean * 0.5)
    for k in range(2, ORDER + 1):
        store(tile.d_sums, k, mean * coefficients[k])
    for slot in range(n_large):
        store(tile.large, slot, load(tile.large, slot) * mean)


@stage
def log_factor(u: float, rate: float) -> tuple[float, float]:
    """log E exp u(m − p), and its derivative in u."""
    # About the commoner outcome, so that the result keeps its digits however small it is.
    rare, sign = (rate, -1.0) if rate < 0.5 else (1 - rate, 1.0)
    jump = sign * u
    if jump > 700:
        return math.log(rare) + (1 - rare) * jump, sign * (1 - rare)
    excess = rare * math.expm1(jump)
    return math.log1p(excess) - rare * jump, sign * (1 - rare) * excess / (1 + excess)
