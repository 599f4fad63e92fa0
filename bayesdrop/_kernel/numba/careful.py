"""The softplus gap of one row, to the many digits that a huge coefficient needs.

The gap is E softplus(h) − softplus(μ). With M(s) = E exp s(h − μ) and μ ≤ 0, each rule here is

    gap = Σₖ Re[ weightₖ · exp(sₖ μ) · (M(sₖ) − 1) ]

over evenly spaced sₖ. M − 1 is never formed by subtraction, and exp(sμ) carries the smallness of
a rare event, so nothing cancels. There are two rules:

    gap = Σₖ (−1)^(k+1) exp(kμ) (M(k) − 1) / k                  if h stays far below 0
    gap = ∫₀^∞ Re[ exp(sμ) (M(s) − 1) / (s sin πs) ] dt         otherwise, on s = c + it

The first is the series of log(1 + eʰ). The second is the integral of `softplus`, moved to the line
0 < c ≤ ½ on which its integrand is smallest. They are slow, and serve only the rows that `softplus`
leaves inexact: those with a coefficient above about 400,000 and a tiny gap.
"""

import cmath
import math
from typing import Any

import numpy as np

from bayesdrop._kernel.numba.exp_gap import log_factor
from bayesdrop._kernel.numba.tracing import WIDTH, scalar

# The error allowed in the gap times its coefficient is e to minus this.
_ACCURACY = 18.0
_LONGEST_SERIES, _MOST_NODES = 8, 16384
_LARGEST_EXPONENT = 600.0


@scalar
def refine(
    is_dense: int,
    count: int,
    values: Any,
    columns: Any,
    column_rates: Any,
    jumps: Any,
    totals: Any,
    mu: float,
    variance: float,
    size: float,
    weight: float,
    out: Any,
) -> bool:
    """Write the gap and its derivatives to one lane of the vectors at `out`, and add `weight`
    times its gradient to `totals`. False, with nothing done, if that would take too many nodes.

    `values` and `columns` point to the row's own `count` terms.
    """
    sign = -1.0 if mu > 0 else 1.0  # The gap of −h is that of h.
    u, rates = np.empty(count), np.empty(count)
    for j in range(count):
        column = j if is_dense else columns[j]
        u[j], rates[j] = sign * values[j] * jumps[column], column_rates[column]
    mu *= sign
    n_nodes, first, step = _choose_rule(u, rates, mu, variance, _ACCURACY + math.log(size))
    if n_nodes > _MOST_NODES:
        return False

    nodes = np.empty((2, n_nodes), np.complex128)
    for k in range(n_nodes):
        nodes[0, k] = _expm1(variance * (first + k * step) ** 2 / 2)
    for j in range(count):  # numba would compile a function again for each of True and False.
        _sweep_term(u[j], rates[j], first, step, nodes, np.False_)
    gap = d_mu = d_variance = 0.0
    for k in range(n_nodes):
        s = first + k * step
        rule = step.imag / cmath.sin(math.pi * s) if step.imag else complex(1 - 2 * (k % 2))
        scaled = rule * cmath.exp(s * mu)
        gap += (scaled * nodes[0, k] / s).real
        d_mu += (scaled * nodes[0, k]).real
        nodes[1, k] = scaled * (1 + nodes[0, k])
        d_variance += (nodes[1, k] * s).real / 2
    out[0], out[WIDTH], out[2 * WIDTH] = gap, sign * d_mu, d_variance
    for j in range(count if weight else 0):
        slope = sign * _sweep_term(u[j], rates[j], first, step, nodes, np.True_)
        totals[j * WIDTH if is_dense else columns[j]] += weight * slope * values[j]
    return True


@scalar
def _choose_rule(
    u: Any, rates: Any, mu: float, variance: float, accuracy: float
) -> tuple[int, complex, complex]:
    """The number of nodes, the first, and the step between them."""
    # Where h is far below 0: eʰ − e²ʰ/2 + e³ʰ/3 − …, whose error is less than the next term.
    for n_terms in range(_LONGEST_SERIES + 1):
        fits = -mu * n_terms < _LARGEST_EXPONENT
        if fits and _log_moment(u, rates, mu, variance, n_terms + 1.0) < -accuracy:
            return n_terms, 1.0 + 0j, 1.0 + 0j
    # Else the midpoint rule on the line Re s = c, near the c at which E exp(ch) is least.
    c, level = 0.5, _log_moment(u, rates, mu, variance, 0.5)
    while True:
        if level - math.log(c) < -accuracy:
            return 0, 1.0 + 0j, 1.0 + 0j
        lower = _log_moment(u, rates, mu, variance, c / 2)
        if not (level > lower + 1 or -mu * c > _LARGEST_EXPONENT):
            break
        c, level = c / 2, lower
    above = 2 * (accuracy + _log_moment(u, rates, mu, variance, 1.0))
    step = 2 * math.pi / max(above, accuracy + _log_moment(u, rates, mu, variance, -1.0))
    n_nodes = min((accuracy + level) / math.pi / step + 2, _MOST_NODES + 1)
    return int(n_nodes), complex(c, step / 2), complex(0.0, step)


@scalar
def _log_moment(u: Any, rates: Any, mu: float, variance: float, s: float) -> float:
    """log E exp(sh)."""
    total = s * mu + variance * s * s / 2
    for j in range(len(u)):
        total += log_factor(s * u[j], rates[j])[0]
    return total


@scalar
def _sweep_term(
    u: float, rate: float, first: complex, step: complex, nodes: Any, differentiate: bool
) -> float:
    """Multiply one term's factor into M − 1 at every node; or return the gap's slope in it."""
    keep, slope = 1 - rate, 0.0
    dropped, kept = _expm1(-keep * u * first), _expm1(rate * u * first)
    dropped_step, kept_step = _expm1(-keep * u * step), _expm1(rate * u * step)
    for k in range(nodes.shape[1]):
        excess = rate * dropped + keep * kept
        if differentiate:
            slope += (nodes[1, k] * (kept - dropped) / (1 + excess)).real
        else:
            nodes[0, k] += excess * (1 + nodes[0, k])
        dropped += dropped_step * (1 + dropped)
        kept += kept_step * (1 + kept)
    return rate * keep * slope


@scalar
def _expm1(z: complex) -> complex:
    grown = math.expm1(z.real)
    real = grown * math.cos(z.imag) - 2 * math.sin(z.imag / 2) ** 2
    return complex(real, (1 + grown) * math.sin(z.imag))
