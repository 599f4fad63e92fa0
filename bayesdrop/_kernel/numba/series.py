"""Small terms, summed through their cumulants.

log E exp(s Σⱼ uⱼ(mⱼ − p)) = Σₖ cₖ sᵏ Σⱼ uⱼᵏ, so one pass over the terms serves every s. The
series converges for |s·u| < π at any rate, and |cₖ| is at most about 2/(k πᵏ).
"""

from bayesdrop._kernel.numba.lanes import Lanes, Pointer, fma, inline, load, splat, stage, store
from bayesdrop._kernel.numba.tile import UNROLL, Tile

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
    # Five orders in each pass, which is as many sums as the registers hold.
    a = b = c = d = e = splat(0.0)
    for slot in range(n_slots):
        u = load(tile.small, slot)
        u2 = u * u
        u3 = u2 * u
        a, b, c, d, e = a + u2, b + u3, fma(u2, u2, c), fma(u2, u3, d), fma(u3, u3, e)
        store(tile.powers, slot, u3 * u2)
    _keep(tile, 2, (a, b, c, d, e))
    a = b = c = d = e = splat(0.0)
    for slot in range(n_slots):
        u, u5 = load(tile.small, slot), load(tile.powers, slot)
        u6 = u5 * u
        u7 = u6 * u
        u8 = u7 * u
        a, b, c, d, e = a + u7, b + u8, fma(u8, u, c), fma(u5, u5, d), fma(u5, u6, e)
        store(tile.powers, slot, u6)
    _keep(tile, 7, (a, b, c, d, e))
    a = b = c = d = e = splat(0.0)
    for slot in range(n_slots):
        u, u6 = load(tile.small, slot), load(tile.powers, slot)
        u7 = u6 * u
        u8 = u7 * u
        a, b, c = fma(u6, u6, a), fma(u6, u7, b), fma(u7, u7, c)
        d, e = fma(u7, u8, d), fma(u8, u8, e)
    _keep(tile, 12, (a, b, c, d, e))


@inline
def _keep(tile: Tile, first: int, sums: tuple[Lanes, ...]) -> None:
    for k in range(len(sums)):
        store(tile.sums, first + k, sums[k])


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
