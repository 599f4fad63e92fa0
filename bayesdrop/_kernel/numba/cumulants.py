"""The Hermite means of each row's predictor, and their gradient, `WIDTH` rows at once.

With jumps uⱼ = aⱼ/pⱼ and scale s, the logarithm of their generating function has the coefficients
bₖ = Σⱼ cₖ(pⱼ) (uⱼ/s)ᵏ, where cₖ are those of log(f + p eˣ); b₂ also gains the normal part's
variance over 2s², less ½. `reference.DenseNoise` is the same in plain arrays.

`series` holds cₖ by (order, distinct rate), and then which rate each column has.
"""

from typing import Any

import numpy as np
from numba import njit

from bayesdrop._kernel.hermite import MOST_CANCELLATION
from bayesdrop._kernel.numba.caching import cached
from bayesdrop._kernel.numba.lanes import fma, minimum, splat, vector
from bayesdrop._kernel.numba.tracing import (
    LANES,
    WIDTH,
    Cell,
    Pointer,
    Value,
    loop,
    traced,
    when,
    where,
)

_cached = cached(njit, nogil=True, error_model="numpy")
# Terms in one round of a loop, since each power of one must wait for the power before.
_AT_ONCE = 4


@_cached
def hermite_means(
    matrix: Any, series: Any, rows: Any, variance: Any, least: Any, roots: Any
) -> Any:
    """Each row's scale, and its means by (order, row). `roots` are the square roots of n!."""
    count = len(roots)
    scale, means = np.empty(len(rows)), np.empty((count, len(rows)))
    terms, kinds, table, loaded = _workspace(matrix, rows, count)
    b, m, squares = np.empty((count, WIDTH)), np.empty((count, WIDTH)), np.empty(WIDTH)
    shrink, shares = np.ones(WIDTH), 1 / np.arange(count)
    for first in range(0, len(rows), WIDTH):
        tile = rows[first : first + WIDTH]
        n_terms = _gather(matrix, series, tile, terms, kinds, squares)
        b[:] = 0.0
        for lane in range(len(tile)):
            row = first + lane
            scale[row] = np.sqrt(squares[lane] + variance[row] + least[row] ** 2)
            shrink[lane] = 1 / scale[row]
            b[2, lane] = -((least[row] * shrink[lane]) ** 2) / 2
        slot = 0
        while slot < n_terms:
            end = _load_run(series[0], kinds, slot, n_terms, table, loaded)
            _add_powers(terms, shrink, table, b, slot, end, count)
            slot = end
        _exponentiate(b, m, shares, count)
        for lane in range(len(tile)):
            if (abs(b[-1, lane]) + abs(b[-2, lane])) / count * roots[-1] > MOST_CANCELLATION:
                m[-1, lane] = np.inf
        for n in range(count):
            for lane in range(len(tile)):
                means[n, first + lane] = m[n, lane] * roots[n]
    return scale, means


@_cached
def pull_back(matrix: Any, series: Any, rows: Any, scale: Any, d_b: Any) -> Any:
    """The gradient in each column's jump, from that in bₖ by (order, row)."""
    values, columns, starts, _, jumps = matrix
    d_jumps, count = np.zeros(len(jumps)), len(d_b)
    terms, kinds, table, loaded = _workspace(matrix, rows, count)
    d, shrink, squares = np.zeros((count, WIDTH)), np.ones(WIDTH), np.empty(WIDTH)
    for first in range(0, len(rows), WIDTH):
        tile = rows[first : first + WIDTH]
        n_terms = _gather(matrix, series, tile, terms, kinds, squares)
        for lane in range(len(tile)):
            shrink[lane] = 1 / scale[first + lane]
            for k in range(count):
                d[k, lane] = k * d_b[k, first + lane]
        slot = 0
        while slot < n_terms:
            end = _load_run(series[0], kinds, slot, n_terms, table, loaded)
            _differentiate(terms, shrink, table, d, slot, end, count)
            slot = end
        for lane in range(len(tile)):
            begin = starts[tile[lane]]
            for slot in range(starts[tile[lane] + 1] - begin):
                at_value = np.uintp(begin + slot)
                column = np.uintp(columns[at_value] if len(columns) else slot)
                d_jumps[column] += values[at_value] * terms[slot, lane]
    return d_jumps


@_cached
def _workspace(matrix: Any, rows: Any, count: int) -> Any:
    starts = matrix[2]
    shape = (starts[rows + 1] - starts[rows]).max(), WIDTH
    return np.empty(shape), np.zeros(shape, np.int32), np.empty((count, WIDTH)), np.full(WIDTH, -1)


@_cached
def _gather(matrix: Any, series: Any, tile: Any, terms: Any, kinds: Any, squares: Any) -> int:
    """Lay the rows' terms side by side and add up their variances. Returns the longest's length."""
    values, columns, starts, rates, jumps = matrix
    if not len(columns) and len(tile) == WIDTH and tile[-1] - tile[0] == WIDTH - 1:
        _gather_block(values[starts[tile[0]] :], rates, jumps, len(jumps), terms, squares)
        for slot in range(len(jumps) if series[0].shape[1] > 1 else 0):
            kinds[slot] = series[1][slot]
        return len(jumps)
    n_terms = 0
    for row in tile:
        n_terms = max(n_terms, starts[row + 1] - starts[row])
    terms[:n_terms] = 0.0
    for lane, row in enumerate(tile):
        begin, total = starts[row], 0.0
        for slot in range(starts[row + 1] - begin):
            # Unsigned, so that numba need not test for indices that count from the end.
            at = np.uintp(begin + slot)
            column = np.uintp(columns[at] if len(columns) else slot)
            u = values[at] * jumps[column]
            terms[slot, lane], kinds[slot, lane] = u, series[1][column]
            total += u * u * (rates[column] * (1 - rates[column]))
        squares[lane] = total
    return n_terms


@traced
def _gather_block(
    block: Pointer, rates: Pointer, jumps: Pointer, n_terms: Value, terms: Pointer, squares: Pointer
) -> None:
    """The same for consecutive rows of a dense matrix."""
    total, rows = Cell(splat(0.0)), [block + lane * n_terms for lane in range(WIDTH)]
    for slot in loop(0, n_terms):
        terms.of(LANES)[slot] = u = vector([row[slot] for row in rows]) * jumps[slot]
        total.set(fma(u * (rates[slot] * (1 - rates[slot])), u, total))
    squares.of(LANES)[0] = total


@_cached
def _load_run(series: Any, kinds: Any, slot: int, n_terms: int, table: Any, loaded: Any) -> int:
    """Put each lane's cₖ for `slot` into `table`, and return the first slot that needs others."""
    for lane in range(WIDTH):
        if loaded[lane] != kinds[slot, lane]:
            loaded[lane] = kinds[slot, lane]
            for k in range(len(table)):  # numba takes seconds to compile a copy between slices.
                table[k, lane] = series[k, kinds[slot, lane]]
    for later in range(slot + 1, n_terms if series.shape[1] > 1 else 0):
        for lane in range(WIDTH):
            if kinds[later, lane] != loaded[lane]:
                return later
    return n_terms


@traced
def _add_powers(
    terms: Pointer,
    shrink: Pointer,
    table: Pointer,
    b: Pointer,
    first: Value,
    end: Value,
    count: Value,
) -> None:
    terms, shrink, table, b = (each.of(LANES) for each in (terms, shrink, table, b))
    for start in loop(first, end, _AT_ONCE):
        us = _several(terms, start, end, shrink[0])
        powers = [Cell(u * u) for u in us]
        for k in loop(3, count):
            for power, u in zip(powers, us, strict=True):
                power.set(power * u)
            b[k] = fma(table[k], sum(powers[1:], powers[0]), b[k])


@traced
def _exponentiate(b: Pointer, m: Pointer, shares: Pointer, count: Value) -> None:
    """The exponential of a series, by n mₙ = Σₖ k bₖ mₙ₋ₖ."""
    b, m = b.of(LANES), m.of(LANES)
    m[0] = 1.0
    for n in loop(1, count):
        b[n] *= n
        total = Cell(splat(0.0))
        for lower in loop(0, n - 1):
            total.set(fma(b[n - lower], m[lower], total))
        m[n] = total * shares[n]


@traced
def _differentiate(
    terms: Pointer,
    shrink: Pointer,
    table: Pointer,
    d: Pointer,
    first: Value,
    end: Value,
    count: Value,
) -> None:
    """Replace each term by the derivative in it."""
    terms, shrink, table, d = (each.of(LANES) for each in (terms, shrink, table, d))
    for start in loop(first, end, _AT_ONCE):
        us = _several(terms, start, end, shrink[0])
        totals = [Cell(splat(0.0)) for _ in us]
        for back in loop(1, count - 1):
            coefficient = table[count - back] * d[count - back]
            for total, u in zip(totals, us, strict=True):
                total.set(fma(total, u, coefficient))
        for k, (total, u) in enumerate(zip(totals, us, strict=True)):
            with when(end > start + k):
                terms[start + k] = total * u * shrink[0]


def _several(terms: Pointer, start: Value, end: Value, shrink: Value) -> list[Value]:
    """The next few terms, scaled, with zeros past the end."""
    slots = [start + k for k in range(_AT_ONCE)]
    return [where(end > at, terms[minimum(at, end - 1)] * shrink, 0.0) for at in slots]
