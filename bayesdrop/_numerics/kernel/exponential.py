"""E exp(h) for one tile: a product of one factor per term, taken in logs."""

import math

from bayesdrop._numerics.kernel.lanes import WIDTH, Lanes, Pointer, fma, load, stage, store
from bayesdrop._numerics.kernel.series import ORDER
from bayesdrop._numerics.kernel.tile import Tile


@stage
def average(tile: Tile, n_large: int, mu: Lanes, variance: Lanes, coefficients: Pointer) -> None:
    """Fill ``tile.means`` and ``tile.d_sums``, and replace each large term by its derivative."""
    log_mean = fma(variance, 0.5, mu)
    for k in range(2, ORDER + 1):
        log_mean = fma(load(tile.sums, k), coefficients[k], log_mean)
    store(tile.means, 0, log_mean)
    for lane in range(WIDTH):
        total = tile.means[lane]
        for slot in range(tile.counts[lane]):
            at = slot * WIDTH + lane
            u, rate = tile.large[at], tile.large_rates[at]
            # Both outcomes relative to the larger, so that neither overflows.
            ratio = math.exp(-abs(u))
            dropped = rate * (ratio if u > 0 else 1.0)
            kept = (1 - rate) * (1.0 if u > 0 else ratio)
            total += math.log(dropped + kept) + max(u, 0.0) - (1 - rate) * u
            tile.large[at] = kept / (dropped + kept) - (1 - rate)
        tile.means[lane] = math.exp(total)

    mean = load(tile.means, 0)
    store(tile.means, 1, mean)
    store(tile.means, 2, mean * 0.5)
    for k in range(2, ORDER + 1):
        store(tile.d_sums, k, mean * coefficients[k])
    for slot in range(n_large):
        store(tile.large, slot, load(tile.large, slot) * mean)
