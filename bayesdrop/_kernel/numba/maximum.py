"""The mean of the largest hₖ + Gₖ by `gumbel`'s rule, and its gradient, `WIDTH` rows at once.

A term of jump u = a/p multiplies φ(t) by e^(−itub/2) (cos(tu/2) + ib sin(tu/2)), with b = p − f.
The phases are added up first. The rest follows Chebyshev's recurrence from one frequency to the
next.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from numba import njit

from bayesdrop._kernel.numba.caching import cached
from bayesdrop._kernel.numba.lanes import cos_sin, exp, fma, product, splat
from bayesdrop._kernel.numba.tracing import LANES, WIDTH, Cell, Pointer, Value, loop, traced, where

_cached = cached(njit, nogil=True, error_model="numpy")
# Terms in one round of a loop, since each step of one must wait for the step before. More would
# not fit in the registers.
_AT_ONCE = WIDTH // 2
# Keeps a factor of φ, which can vanish at rate ½, safe to divide by.
_NOT_QUITE_ZERO = 1e-50


@_cached
def sweep(
    matrix: Any, rows: Any, by_row: Any, rule: Any, d_mu: Any, d_variance: Any, d_jumps: Any
) -> Any:
    """Each row's E log Σ exp h, less its start. Given row weights, it fills in the gradients."""
    scale, variance, first, lags, row_weights = by_row
    step, spacing, table, offset, weights = rule
    classes, count, starts = first.shape[1], len(weights), matrix[2]
    longest = 0
    for row in rows:
        for cell in range(row * classes, (row + 1) * classes):
            longest = max(longest, starts[cell + 1] - starts[cell])
    found, terms = np.empty(len(rows)), np.zeros((longest + _AT_ONCE, 2, WIDTH))
    phi, d_phi = np.empty((classes, 2 * count, WIDTH)), np.empty((2 * count, WIDTH))
    # P(h + G ≤ x) at the nodes from the start, and its product over the classes before each.
    chances, before = np.empty((classes, count * WIDTH)), np.ones((classes + 1, count * WIDTH))
    own, after, lanes = np.empty(count * WIDTH), np.empty(count * WIDTH), np.zeros((3, WIDTH))
    decay = np.exp(-step * np.arange(count + 100))
    for begin in range(0, len(rows), WIDTH):
        tile = rows[begin : begin + WIDTH]
        for k in range(classes):
            n_terms = _gather(matrix, tile, k, classes, terms)
            for lane, row in enumerate(tile):
                lanes[0, lane], lanes[1, lane] = first[row, k], variance[row, k]
                lanes[2, lane] = spacing / scale[row]
            _characteristic(terms, n_terms, lanes, spacing, phi[k], count)
            _times(table, 1, count, phi[k], 2 * count, own, count)
            chance = chances[k]
            for lane, row in enumerate(tile):
                lag = min(lags[row, k], count + 90)
                for m in range(count - lag):
                    chance[_at(m, lane)] = 1 - own[_at(m + lag, lane)]
                last = own[_at(count - 1, lane)]
                for m in range(max(count - lag, 0), count):
                    chance[_at(m, lane)] = 1 - last * decay[np.uint64(m + lag - count + 1)]
            _multiply(before[k], chance, before[k + 1], count)
        for lane in range(len(tile)):
            total = offset
            for m in range(count):
                total += weights[m] * (1 - before[classes, _at(m, lane)])
            found[begin + lane] = total
        if not len(row_weights):
            continue
        for lane, row in enumerate(tile):
            for m in range(count):
                after[_at(m, lane)] = weights[m] * row_weights[row]
        for k in range(classes - 1, -1, -1):
            others = before[k + 1]
            _multiply(before[k], after, others, count)
            _multiply(after, chances[k], after, count)
            own[:] = 0.0
            for lane, row in enumerate(tile):
                lag, last = min(lags[row, k], count + 90), 0.0
                for m in range(count - lag):
                    own[_at(m + lag, lane)] = others[_at(m, lane)]
                for m in range(max(count - lag, 0), count):
                    last += others[_at(m, lane)] * decay[np.uint64(m + lag - count + 1)]
                own[_at(count - 1, lane)] += last
            _times(table, count, 1, own, count, d_phi, 2 * count)
            n_terms = _gather(matrix, tile, k, classes, terms)
            _pull_back(terms, n_terms, lanes, spacing, phi[k], d_phi, count)
            _scatter(matrix, tile, k, classes, terms, d_jumps)
            for lane, row in enumerate(tile):
                d_mu[row, k], d_variance[row, k] = lanes[0, lane], lanes[1, lane]
    return found


@njit(inline="always")
def _at(node: int, lane: int) -> Any:
    """Unsigned, which spares numba a test for an index from the end."""
    return np.uint64(node * WIDTH + lane)


@njit(inline="always")
def _gather(matrix: Any, tile: Any, k: int, classes: int, terms: Any) -> int:
    """Fill `terms` with class k's jumps and rates, padded with jumps of 0. Returns how many."""
    values, columns, starts, rates, jumps = matrix
    n_terms = 0
    for row in tile:
        n_terms = max(n_terms, starts[row * classes + k + 1] - starts[row * classes + k])
    for lane, row in enumerate(tile):
        begin, end = starts[row * classes + k], starts[row * classes + k + 1]
        for slot in range(end - begin):
            at = np.uint64(begin + slot)
            column = np.uint64(columns[at] if len(columns) else slot)
            terms[slot, 0, lane], terms[slot, 1, lane] = values[at] * jumps[column], rates[column]
        for slot in range(end - begin, n_terms + _AT_ONCE):
            terms[slot, 0, lane] = 0.0
    return n_terms


@njit(inline="always")
def _scatter(matrix: Any, tile: Any, k: int, classes: int, terms: Any, d_jumps: Any) -> None:
    values, columns, starts, _, _ = matrix
    for lane, row in enumerate(tile):
        begin = starts[row * classes + k]
        for slot in range(starts[row * classes + k + 1] - begin):
            at = np.uint64(begin + slot)
            column = np.uint64(columns[at] if len(columns) else slot)
            d_jumps[column] += values[at] * terms[slot, 0, lane]


@traced
def _characteristic(
    terms: Pointer, n_terms: Value, lanes: Pointer, spacing: Value, phi: Pointer, count: Value
) -> None:
    """Fill `phi` with what the table reads. `lanes` holds the first node, the variance, and the
    spacing as the terms see it."""
    terms, lanes, phi = terms.of(LANES), lanes.of(LANES), phi.of(LANES)
    phase = Cell(lanes[0] * spacing)
    for slot in loop(0, n_terms):
        phase += terms[2 * slot] * (0.5 - terms[2 * slot + 1]) * lanes[2]
    turn, cos, sin = cos_sin(phase * (-0.5 / math.pi)), Cell(splat(1.0)), Cell(splat(0.0))
    phi[0], phi[1] = lanes[0], 1.0
    for j in loop(1, count):
        real, imag = product((cos, sin), turn)
        cos.set(real)
        sin.set(imag)
        size = exp(lanes[1] * (j * j * spacing * spacing * -0.5))
        phi[2 * j], phi[2 * j + 1] = size * real, size * imag
    for slot in loop(0, n_terms, _AT_ONCE):
        for j, factors in _factors(terms + 2 * slot, lanes[2], count):
            phi[2 * j], phi[2 * j + 1] = reduce(product, [*factors, (phi[2 * j], phi[2 * j + 1])])


@traced
def _pull_back(
    terms: Pointer,
    n_terms: Value,
    lanes: Pointer,
    spacing: Value,
    phi: Pointer,
    d_phi: Pointer,
    count: Value,
) -> None:
    """Replace each jump, the first node and the variance by the derivatives in them and in μ."""
    terms, lanes, phi, d_phi = (each.of(LANES) for each in (terms, lanes, phi, d_phi))
    d_mu, d_variance = Cell(-d_phi[0]), Cell(splat(0.0))
    for j in loop(1, count):
        # The derivative in log φ, times it.
        t = j * spacing
        real, imag = product((d_phi[2 * j + 1], d_phi[2 * j]), (phi[2 * j], phi[2 * j + 1]))
        d_phi[2 * j], d_phi[2 * j + 1] = t * real, t * imag
        d_mu += t * real
        d_variance += t * t * -0.5 * imag
    lanes[0], lanes[1] = d_mu, d_variance
    for slot in loop(0, n_terms, _AT_ONCE):
        totals = [Cell(splat(0.0)) for _ in range(_AT_ONCE)]
        for j, factors in _factors(terms + 2 * slot, lanes[2], count):
            for total, (real, imag) in zip(totals, factors, strict=True):
                top = fma(imag, d_phi[2 * j], -(real * d_phi[2 * j + 1]))
                total.set(fma(top, imag / fma(real, real, imag * imag), total))
        for k, total in enumerate(totals):
            b = _balance(terms[2 * (slot + k) + 1])
            terms[2 * (slot + k)] = total * (1 - b * b) / (b + b)


def _balance(rate: Value) -> Value:
    return where(rate.equals(0.5), _NOT_QUITE_ZERO, 1 - 2 * rate)


def _factors(terms: Pointer, spacing: Value, count: Value) -> Iterator[tuple[Value, Any]]:
    """A loop over the frequencies after the first, with `_AT_ONCE` terms' factors at each."""
    twice, now, last = [], [], []
    for k in range(_AT_ONCE):
        cos, sin = cos_sin(terms[2 * k] * spacing * (0.25 / math.pi))
        twice += [cos + cos] * 2
        now += [Cell(cos), Cell(sin * _balance(terms[2 * k + 1]))]
        last += [Cell(splat(1.0)), Cell(splat(0.0))]
    for j in loop(1, count):
        parts = [cell.get() for cell in now]
        yield j, list(zip(parts[::2], parts[1::2], strict=True))
        for factor, part, cell, older in zip(twice, parts, now, last, strict=True):
            cell.set(fma(factor, part, -older))
            older.set(part)


@traced
def _times(
    table: Pointer, down: Value, across: Value, x: Pointer, n_in: Value, y: Pointer, n_out: Value
) -> None:
    """y = table @ x, where a step `down` the table is to the next y, and `across` to the next x."""
    x, y = x.of(LANES), y.of(LANES)
    for i in loop(0, n_out, 4):
        totals = [(Cell(splat(0.0)), Cell(splat(0.0))) for _ in range(4)]
        for j in loop(0, n_in, 2):
            for k, pair in enumerate(totals):
                for n, total in enumerate(pair):
                    total.set(fma(table[(i + k) * down + (j + n) * across], x[j + n], total))
        for k, (even, odd) in enumerate(totals):
            y[i + k] = even + odd


@traced
def _multiply(a: Pointer, b: Pointer, result: Pointer, count: Value) -> None:
    a, b, result = a.of(LANES), b.of(LANES), result.of(LANES)
    for m in loop(0, count):
        result[m] = a[m] * b[m]
