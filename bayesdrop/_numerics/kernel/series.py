"""Small terms, summed through their cumulants.

log E exp(s Σⱼ uⱼ(mⱼ − p)) = Σₖ cₖ sᵏ Σⱼ uⱼᵏ, so one pass over the terms serves every s. The
series converges for |s·u| < π at any rate, and |cₖ| is at most about 2/(k πᵏ).
"""

from bayesdrop._numerics.kernel.lanes import Pointer, fma, load, splat, stage, store
from bayesdrop._numerics.kernel.tile import UNROLL, Tile

ORDER = 16


@stage
def fill_coefficients(rate: float, coefficients: Pointer) -> None:
    """cₖ for k ≥ 2: the Taylor coefficients of log(rate + p eˣ)."""
    # The recurrence cancels least for the rarer outcome, and the other only flips odd orders.
    rarer = min(rate, 1 - rate)
    for k in range(1, ORDER + 1):
        total, moment = 0.0, rarer
        for lower in range(k - 1, 0, -1):
            total += lower * coefficients[lower] * moment
            moment /= k - lower + 1
        coefficients[k] = moment - total / k
    if rarer == rate:
        for k in range(1, ORDER + 1, 2):
            coefficients[k] = -coefficients[k]


@stage
def add_up(tile: Tile, n_slots: int) -> None:
    """Fill ``tile.sums`` from the small terms."""
    for k in range(2, ORDER + 1):
        store(tile.sums, k, splat(0.0))
    for slot in range(0, n_slots, 2):
        a, b = load(tile.small, slot), load(tile.small, slot + 1)
        a2, b2 = a * a, b * b
        even_a, even_b = a2, b2
        for k in range(2, ORDER, 2):
            store(tile.sums, k, load(tile.sums, k) + (even_a + even_b))
            store(tile.sums, k + 1, fma(even_a, a, fma(even_b, b, load(tile.sums, k + 1))))
            even_a, even_b = even_a * a2, even_b * b2
        store(tile.sums, ORDER, load(tile.sums, ORDER) + (even_a + even_b))


@stage
def differentiate(tile: Tile, n_slots: int) -> None:
    """Replace each small term by the derivative in it, given ``tile.d_sums``."""
    for k in range(2, ORDER + 1):
        store(tile.d_sums, k, load(tile.d_sums, k) * k)
    for slot in range(0, n_slots, UNROLL):
        a, b = load(tile.small, slot), load(tile.small, slot + 1)
        c, d = load(tile.small, slot + 2), load(tile.small, slot + 3)
        da = db = dc = dd = load(tile.d_sums, ORDER)
        for k in range(ORDER - 1, 1, -1):
            term = load(tile.d_sums, k)
            da, db, dc, dd = fma(da, a, term), fma(db, b, term), fma(dc, c, term), fma(dd, d, term)
        store(tile.small, slot, da * a)
        store(tile.small, slot + 1, db * b)
        store(tile.small, slot + 2, dc * c)
        store(tile.small, slot + 3, dd * d)
