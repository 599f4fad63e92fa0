"""The characteristic function of each row's terms, and its gradient, `WIDTH` rows at once.

With jumps uⱼ = aⱼ/pⱼ and a tilt c, it is Πⱼ e^(−it pⱼuⱼ) (f′ⱼ + p′ⱼ e^(ituⱼ)), where the tilted
chance of keeping is p′ = p e^(cu) / (f + p e^(cu)). `reference.DenseNoise` is the same in plain
arrays.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import njit

from bayesdrop._kernel.numba.caching import cached
from bayesdrop._kernel.numba.exp_gap import log_factor
from bayesdrop._kernel.numba.lanes import cos_sin, fma, product, splat
from bayesdrop._kernel.numba.tracing import LANES, WIDTH, Cell, Pointer, Value, loop, traced

_cached = cached(njit, nogil=True, error_model="numpy")
# Keeps a factor of φ, which can vanish at rate ½, safe to divide by.
_NOT_QUITE_ZERO = 1e-100


@_cached
def bounds(matrix: Any, rows: Any) -> Any:
    """For each row: how far its terms reach below 0 and above, and Σ u²/4."""
    values, columns, starts, rates, jumps = matrix
    result = np.empty((len(rows), 3))
    for i, row in enumerate(rows):
        below = above = squares = 0.0
        for at in range(starts[row], starts[row + 1]):
            column = columns[at] if len(columns) else at - starts[row]
            u = values[at] * jumps[column]
            kept = rates[column] * u
            below, above = below + max(-kept, u - kept), above + max(kept, kept - u)
            squares += u * u
        result[i, 0], result[i, 1], result[i, 2] = below, above, squares / 4
    return result


@_cached
def sweep(
    matrix: Any, rows: Any, tilt: Any, spacing: Any, origin: Any, phi: Any, d_jumps: Any
) -> Any:
    """Fill `phi`, (rows, frequencies), and return log M(c).

    Given `d_jumps`, instead read `phi` as the derivatives in log φ times s = c + it, and add the
    derivative in each column's jump to it.
    """
    values, columns, starts, rates, jumps = matrix
    count, log_means = phi.shape[1], np.zeros(len(rows))
    longest = (starts[rows + 1] - starts[rows]).max()
    # By term: the angle between frequencies, in turns, and the tilted chance of dropping.
    terms, nodes = np.empty((longest + 1, 2, WIDTH)), np.empty((count, 2, WIDTH))
    for first in range(0, len(rows), WIDTH):
        tile = rows[first : first + WIDTH]
        n_terms = (starts[tile + 1] - starts[tile]).max()
        terms[: n_terms + 1] = 0.0
        for lane in range(len(tile)):
            i, begin = first + lane, starts[tile[lane]]
            turns, shift = spacing[i] / (2 * math.pi), origin[i]
            for slot in range(starts[tile[lane] + 1] - begin):
                column = columns[begin + slot] if len(columns) else slot
                u, rate = values[begin + slot] * jumps[column], rates[column]
                shift += (1 - rate) * u
                if tilt[i]:
                    log_mean, gain = log_factor(tilt[i] * u, rate)
                    log_means[i] += log_mean
                    rate -= gain
                terms[slot, 0, lane], terms[slot, 1, lane] = u * turns, rate
            terms[n_terms, 0, lane] = -shift * turns
        if not len(d_jumps):
            _multiply(terms, n_terms, nodes, count)
            for lane in range(len(tile)):
                for j in range(count):
                    phi[first + lane, j] = complex(nodes[j, 0, lane], nodes[j, 1, lane])
            continue
        for lane in range(len(tile)):
            for j in range(count):
                z = phi[first + lane, j]
                nodes[j, 0, lane], nodes[j, 1, lane] = z.real, z.imag
        _divide(terms, n_terms, nodes, count)
        for lane in range(len(tile)):
            begin, total = starts[tile[lane]], nodes[:, 0, lane].sum()
            for slot in range(starts[tile[lane] + 1] - begin):
                column = columns[begin + slot] if len(columns) else slot
                slope = rates[column] * total - terms[slot, 1, lane] * terms[slot, 0, lane]
                d_jumps[column] += values[begin + slot] * slope
    return log_means


@traced
def _multiply(terms: Pointer, n_terms: Value, nodes: Pointer, count: Value) -> None:
    """The product of the factors at each frequency. The term after the last is a pure phase."""
    terms, nodes = terms.of(LANES), nodes.of(LANES)
    for j in loop(0, count):
        nodes[2 * j], nodes[2 * j + 1] = 1.0, 0.0
    for slot in loop(0, n_terms + 1):
        for j, factor in _factors(terms[2 * slot], terms[2 * slot + 1], count):
            nodes[2 * j], nodes[2 * j + 1] = product((nodes[2 * j], nodes[2 * j + 1]), factor)


@traced
def _divide(terms: Pointer, n_terms: Value, nodes: Pointer, count: Value) -> None:
    """Replace each term's angle by Σⱼ Re(node / its factor), rebuilding the factors bit for bit."""
    terms, nodes = terms.of(LANES), nodes.of(LANES)
    for slot in loop(0, n_terms):
        total = Cell(nodes[0])
        for j, (real, imag) in _factors(terms[2 * slot], terms[2 * slot + 1], count):
            size = fma(real, real, fma(imag, imag, _NOT_QUITE_ZERO**2))
            total += fma(nodes[2 * j], real, nodes[2 * j + 1] * imag) / size
        terms[2 * slot] = total


def _factors(
    turns: Value, rate: Value, count: Value
) -> Iterator[tuple[Value, tuple[Value, Value]]]:
    """A loop over the frequencies after the first, with a term's factor at each."""
    turn, cos, sin = cos_sin(turns), Cell(1.0 - rate), Cell(splat(_NOT_QUITE_ZERO))
    for j in loop(1, count):
        real, imag = product((cos, sin), turn)
        cos.set(real)
        sin.set(imag)
        yield j, (real + rate, imag)
