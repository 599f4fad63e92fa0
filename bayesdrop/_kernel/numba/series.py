"""Small terms, summed through their cumulants.

log E exp(s Σⱼ uⱼ(mⱼ − p)) = Σₖ cₖ sᵏ Σⱼ uⱼᵏ, so one pass over the terms serves every s. The
series converges for |s·u| < π at any rate, and |cₖ| is at most about 2/(k πᵏ).

The sums of high powers need not be taken term by term. On the range of the small terms, each such
power is nearly a combination of lower ones, which Chebyshev's polynomials give.
"""

from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from bayesdrop._kernel.numba.lanes import fma, minimum, polynomial, splat
from bayesdrop._kernel.numba.tracing import FLOAT, Cell, Pointer, Value, loop, where

ORDER = 16
ORDERS = range(2, ORDER + 1)
# At `softplus.CUTOFF`, this keeps t·u below 0.95π, inside every series' disc of convergence.
SMALL = 0.55
# Sums up to this order give the rest, to 1e-10 in E softplus(h).
ECONOMY = 10

type ByOrder = dict[int, Value]


def coefficients(rate: Value) -> Pointer:
    """cₖ for k ≥ 2: the Taylor coefficients of log(rate + p eˣ)."""
    found = Pointer.on_stack(FLOAT, ORDER + 1)
    # The recurrence cancels least for the rarer outcome, and the other only flips odd orders.
    rarer = minimum(rate, 1.0 - rate)
    for k in loop(1, ORDER + 1):
        total, moment = Cell(0.0), Cell(rarer)
        for gap in loop(1, k):
            total += found[k - gap] * (k - gap) * moment
            moment.set(moment / (gap + 1))
        found[k] = moment - total / k
    for k in loop(1, ORDER + 1, 2):
        found[k] *= where(rarer.equals(rate), -1.0, 1.0)
    return found


def add_up(small: Pointer, n_slots: Value, highest: int) -> ByOrder:
    """Σ uᵏ of every order, with those above `highest` inferred from the rest."""
    totals = {k: Cell(splat(0.0)) for k in range(2, highest + 1)}
    for slot in loop(0, n_slots):
        # Each power is the product of one up to the third and a multiple of the third.
        powers = {1: small[slot]}
        for k in (2, 3):
            powers[k] = powers[k - 1] * powers[1]
        for k in range(6, highest, 3):
            powers[k] = powers[k - 3] * powers[3]
        for k, total in totals.items():
            low = (k - 1) % 3 + 1
            total.set(total + powers[k] if k == low else fma(powers[k - low], powers[low], total))
    sums = {k: total.get() for k, total in totals.items()}
    for high in range(highest + 1, ORDER + 1):
        sums[high] = splat(0.0)
        for k, share in _in_lower_powers(high, highest).items():
            sums[high] = fma(sums[k], share, sums[high])
    return sums


def slope_coefficients(d_sums: ByOrder, highest: int) -> list[Value]:
    """From the derivatives in the sums, the polynomial that `slope` takes."""
    found = {k: d_sums[k] for k in range(2, highest + 1)}
    for high in range(highest + 1, ORDER + 1):
        for k, share in _in_lower_powers(high, highest).items():
            found[k] = fma(d_sums[high], share, found[k])
    return [value * k for k, value in found.items()]


def slope(coefficients: list[Value], u: Value) -> Value:
    """The derivative in a small term."""
    return polynomial(coefficients, u) * u


@cache
def _in_lower_powers(high: int, highest: int) -> dict[int, float]:
    """The shares of u², …, u^highest that come closest to u^high for |u| ≤ `SMALL`."""
    kept = chebyshev.poly2cheb(np.eye(high - 1)[-1])[: highest - 1]
    shares = enumerate(chebyshev.cheb2poly(kept), start=2)
    return {k: float(share) * SMALL ** (high - k) for k, share in shares if share}
