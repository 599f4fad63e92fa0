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
from bayesdrop._kernel.numba.characteristic import lanes_of
from bayesdrop._kernel.numba.lanes import WIDTH, fma, load, splat, stage, store, strided

_cached = njit(cache=True, nogil=True, error_model="numpy")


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
            at = lanes_of(terms), lanes_of(shrink), lanes_of(table), lanes_of(b)
            _add_powers(*at, slot, end, count)
            slot = end
        _exponentiate(lanes_of(b), lanes_of(m), lanes_of(shares), count)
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
            at = lanes_of(terms), lanes_of(shrink), lanes_of(table), lanes_of(d)
            _differentiate(*at, slot, end, count)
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
        block = lanes_of(values[starts[tile[0]] :])
        _gather_block(block, rates, jumps, lanes_of(terms), lanes_of(squares))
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


@stage
def _gather_block(block: Any, rates: Any, jumps: Any, terms: Any, squares: Any) -> None:
    """The same for consecutive rows of a dense matrix."""
    total = splat(0.0)
    for slot in range(len(jumps)):
        u = strided(block, slot, len(jumps)) * jumps[slot]
        total = fma(u * (rates[slot] * (1 - rates[slot])), u, total)
        store(terms, slot, u)
    store(squares, 0, total)


@_cached
def _load_run(series: Any, kinds: Any, slot: int, n_terms: int, table: Any, loaded: Any) -> int:
    """Put each lane's cₖ for `slot` into `table`, and return the first slot that needs others."""
    for lane in range(WIDTH):
        if loaded[lane] != kinds[slot, lane]:
            loaded[lane], table[:, lane] = kinds[slot, lane], series[:, kinds[slot, lane]]
    for later in range(slot + 1, n_terms if series.shape[1] > 1 else 0):
        for lane in range(WIDTH):
            if kinds[later, lane] != loaded[lane]:
                return later
    return n_terms


@stage
def _add_powers(
    terms: Any, shrink: Any, table: Any, b: Any, first: int, end: int, count: int
) -> None:
    # Two terms at a time, since each power must wait for the one before.
    for slot in range(first, end, 2):
        u = load(terms, slot) * load(shrink, 0)
        v = load(terms, slot + 1) * load(shrink, 0) if slot + 1 < end else splat(0.0)
        of_u, of_v = u * u, v * v
        for k in range(3, count):
            of_u, of_v = of_u * u, of_v * v
            store(b, k, fma(load(table, k), of_u + of_v, load(b, k)))


@stage
def _exponentiate(b: Any, m: Any, shares: Any, count: int) -> None:
    """The exponential of a series, by n mₙ = Σₖ k bₖ mₙ₋ₖ."""
    store(m, 0, splat(1.0))
    for n in range(1, count):
        store(b, n, load(b, n) * n)
        total = splat(0.0)
        for k in range(n, 1, -1):
            total = fma(load(b, k), load(m, n - k), total)
        store(m, n, total * shares[n])


@stage
def _differentiate(
    terms: Any, shrink: Any, table: Any, d: Any, first: int, end: int, count: int
) -> None:
    """Replace each term by the derivative in it."""
    for slot in range(first, end):
        u, total = load(terms, slot) * load(shrink, 0), splat(0.0)
        for k in range(count - 1, 1, -1):
            total = fma(total, u, load(table, k) * load(d, k))
        store(terms, slot, total * u * load(shrink, 0))
