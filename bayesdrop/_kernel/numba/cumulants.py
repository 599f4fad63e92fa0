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
from bayesdrop._kernel.numba.lanes import fma, minimum, prefetch, splat, sqrt, vector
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
# A helper that runs for every tile would spend more on counting references than on its work.
_helper = cached(njit, nogil=True, error_model="numpy", _nrt=False)
# Terms in one round of a loop, since each power of one must wait for the power before.
_AT_ONCE = 4
# Powers summed in one pass over the terms: as many as stay in registers.
_ORDERS_AT_ONCE = 8


@_cached
def hermite_means(
    matrix: Any, series: Any, rows: Any, variance: Any, least: Any, roots: Any
) -> Any:
    """Each row's scale, and its means by (order, row). `roots` are the square roots of n!."""
    count, n_rows = len(roots), len(rows)
    padded = -(-n_rows // WIDTH) * WIDTH
    scale, means = np.empty(padded), np.empty((count, padded))
    terms, kinds, table, loaded = _workspace(matrix, rows, count)
    b, m, squares = np.empty((count, WIDTH)), np.empty((count, WIDTH)), np.zeros(WIDTH)
    shrink, shares, powers = np.ones(WIDTH), 1 / np.arange(count), np.empty_like(terms)
    for first in range(0, n_rows, WIDTH):
        n_terms = _gather(matrix, series, rows, first, terms, kinds, squares)
        _start(squares, variance, least, first, n_rows, scale, shrink, b, count)
        slot = 0
        while slot < n_terms:
            end = _load_run(series[0], kinds, slot, n_terms, table, loaded)
            _add_powers(terms, powers, shrink, table, b, slot, end, count)
            slot = end
        _exponentiate(b, m, shares, count)
        _store(b, m, roots, means, first, padded, count)
    return scale[:n_rows], means[:, :n_rows]


@_cached
def pull_back(matrix: Any, series: Any, rows: Any, scale: Any, d_b: Any) -> Any:
    """The gradient in each column's jump, from that in bₖ by (order, row)."""
    values, columns, starts, _, jumps = matrix
    d_jumps, count = np.zeros(len(jumps)), len(d_b)
    terms, kinds, table, loaded = _workspace(matrix, rows, count)
    d, shrink, squares = np.zeros((count, WIDTH)), np.ones(WIDTH), np.empty(WIDTH)
    for first in range(0, len(rows), WIDTH):
        tile = rows[first : first + WIDTH]
        n_terms = _gather(matrix, series, rows, first, terms, kinds, squares)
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


@_helper
def _gather(
    matrix: Any, series: Any, rows: Any, first: int, terms: Any, kinds: Any, squares: Any
) -> int:
    """Lay the rows' terms side by side and add up their variances. Returns the longest's length."""
    values, columns, starts, rates, jumps = matrix
    tile = rows[first : first + WIDTH]
    if len(values) and not len(columns):
        _gather_dense(values, tile, len(tile), rates, jumps, len(jumps), terms, squares)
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
            column = np.uintp(columns[at])
            u = values[at] * jumps[column]
            terms[slot, lane], kinds[slot, lane] = u, series[1][column]
            total += u * u * (rates[column] * (1 - rates[column]))
        squares[lane] = total
    return n_terms


@traced
def _gather_dense(
    values: Pointer,
    tile: Pointer,
    n_lanes: Value,
    rates: Pointer,
    jumps: Pointer,
    n_terms: Value,
    terms: Pointer,
    squares: Pointer,
) -> None:
    """The same for a dense matrix. Spare lanes repeat the last row."""
    total = Cell(splat(0.0))
    rows = [values + tile[minimum(n_lanes - 1, lane)] * n_terms for lane in range(WIDTH)]
    for slot in loop(0, n_terms):
        prefetch(rows[-1] + (n_terms + WIDTH * slot))  # Most often the next tile lies there.
        terms.of(LANES)[slot] = u = vector([row[slot] for row in rows]) * jumps[slot]
        total.set(fma(u * (rates[slot] * (1 - rates[slot])), u, total))
    squares.of(LANES)[0] = total


@_helper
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
def _start(
    squares: Pointer,
    variance: Pointer,
    least: Pointer,
    first: Value,
    n_rows: Value,
    scale: Pointer,
    shrink: Pointer,
    b: Pointer,
    count: Value,
) -> None:
    """Find a tile's scales, and the part of its bₖ that no term adds to."""
    rows, b = [minimum(first + lane, n_rows - 1) for lane in range(WIDTH)], b.of(LANES)
    normal, width = (vector([each[row] for row in rows]) for each in (variance, least))
    (scale + first).of(LANES)[0] = found = sqrt(squares.of(LANES)[0] + normal + width * width)
    shrink.of(LANES)[0] = inverse = 1.0 / found
    for k in loop(0, count):
        b[k] = 0.0
    b[2] = (width * inverse) * (width * inverse) * -0.5


@traced
def _store(
    b: Pointer, m: Pointer, roots: Pointer, means: Pointer, first: Value, step: Value, count: Value
) -> None:
    b, m, last = b.of(LANES), m.of(LANES), count - 1
    size = (abs(b[last]) + abs(b[last - 1])) * (roots[last] / count)
    m[last] = where(size > MOST_CANCELLATION, np.inf, m[last])
    for n in loop(0, count):
        (means + (n * step + first)).of(LANES)[0] = m[n] * roots[n]


@traced
def _add_powers(
    terms: Pointer,
    powers: Pointer,
    shrink: Pointer,
    table: Pointer,
    b: Pointer,
    first: Value,
    end: Value,
    count: Value,
) -> None:
    terms, powers, shrink, table, b = (each.of(LANES) for each in (terms, powers, shrink, table, b))
    scale = shrink[0]
    for slot in loop(first, end):
        terms[slot] = u = terms[slot] * scale
        powers[slot] = u * u * u
    for lowest in loop(3, count, _ORDERS_AT_ONCE):
        totals = [Cell(splat(0.0)) for _ in range(_ORDERS_AT_ONCE)]
        for slot in loop(first, end):
            u, power = terms[slot], powers[slot]
            for odd, even in zip(totals[::2], totals[1::2], strict=True):
                odd += power
                even.set(fma(power, u, even))
                power = power * (u * u)
            powers[slot] = power
        for k, total in enumerate(totals):
            with when(count > lowest + k):
                b[lowest + k] = fma(table[lowest + k], total, b[lowest + k])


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
