"""Moving `WIDTH` rows of terms into lanes, and adding up their derivatives.

A term is held as u = a/p, the jump in h between dropped and kept. Small terms stay in their
slots, to be summed as a series. The others move to a short list per lane, and leave a zero.
Nothing branches on a term's size, which the processor could not foresee.
"""

from functools import reduce
from typing import NamedTuple

from bayesdrop._kernel.numba import series
from bayesdrop._kernel.numba.lanes import (
    bits,
    fma,
    in_any,
    maximum,
    prefetch,
    transposed,
    vector,
)
from bayesdrop._kernel.numba.tracing import (
    FLOAT,
    INTEGER,
    LANES,
    WIDTH,
    Cell,
    Pointer,
    Value,
    loop,
    where,
)


class TermArrays(NamedTuple):
    is_dense: bool
    values: Pointer
    columns: Pointer
    starts: Pointer
    rates: Pointer
    jumps: Pointer  # w/p
    limits: Pointer  # the largest small term of each column
    # Σ row weight · value · derivative in u, by column; in lanes for a dense matrix
    totals: Pointer


class Workspace(NamedTuple):
    """Scratch memory, each field with a vector for each slot."""

    values: Pointer  # of a dense matrix
    small: Pointer
    large: Pointer  # u, and later the derivative in u
    large_rates: Pointer
    cos: Pointer  # of each large term's angle at the first node
    sin: Pointer
    homes: Pointer  # integers: the slot that each large term came from
    busy: Pointer  # integers: the slots that hold a large term


class Tile:
    """The terms of some rows, packed into `space`."""

    def __init__(self, matrix: TermArrays, space: Workspace, rows: Pointer) -> None:
        self._matrix, self.space, self._rows = matrix, space, rows
        self.counts = Pointer.on_stack(INTEGER, WIDTH)  # of each lane's large terms
        self.n_slots = self._pack_dense() if matrix.is_dense else self._pack_sparse()
        counts = [self.counts[lane] for lane in range(WIDTH)]
        self.n_large, by_lane = reduce(maximum, counts), vector(counts)
        for slot in loop(0, self.n_large):
            for field in (space.large, space.large_rates):
                field[slot] = where(by_lane > slot, field[slot], 0.0)

    def accumulate(self, slopes: list[Value], weights: Pointer) -> None:
        """Add the derivatives in u, times each lane's weight, to the matrix's totals."""
        matrix, space, by_lane = self._matrix, self.space, weights.of(LANES)[0]
        if matrix.is_dense:
            slopes = [each * by_lane for each in slopes]
            for slot in loop(0, self.n_slots):
                slope = series.slope(slopes, space.small[slot])
                matrix.totals[slot] = fma(slope, space.values[slot], matrix.totals[slot])
            for slot in loop(0, self.n_large):
                space.large[slot] *= by_lane
                for lane in range(WIDTH):
                    home = space.homes[slot, lane]
                    matrix.totals[home, lane] += space.large[slot, lane] * space.values[home, lane]
            return
        for slot in loop(0, self.n_slots):
            space.small[slot] = series.slope(slopes, space.small[slot])
        for each in loop(0, WIDTH):
            for slot in loop(0, self.counts[each]):
                space.small[space.homes[slot, each], each] = space.large[slot, each]
            (begin, length), weight = self._extent(each), weights[each]
            for slot in loop(0, length):
                term = space.small[slot, each] * matrix.values[begin + slot]
                matrix.totals[matrix.columns[begin + slot]] += weight * term

    def _extent(self, lane: Value | int) -> tuple[Value, Value]:
        starts = self._matrix.starts + self._rows[lane]
        return starts[0], starts[1] - starts[0]

    def _pack_dense(self) -> Value:
        matrix, space, n_busy = self._matrix, self.space, Cell(0)
        rows = [matrix.values + self._extent(lane)[0] for lane in range(WIDTH)]
        n_slots = matrix.starts[1]
        in_squares = n_slots & -WIDTH

        def keep(slot: Value, values: Value) -> None:
            space.values[slot], u = values, values * matrix.jumps[slot]
            is_large = abs(u) > matrix.limits[slot]
            space.small[slot], space.busy[n_busy] = where(is_large, 0.0, u), slot
            n_busy.set(n_busy + in_any(is_large))

        for first in loop(0, in_squares, WIDTH):
            for line in range(0, WIDTH * WIDTH, 8):
                prefetch(rows[0] + (WIDTH * (n_slots + first) + line))
            square = transposed([(row + first).of(LANES)[0] for row in rows])
            for column, values in enumerate(square):
                keep(first + column, values)
        for slot in loop(in_squares, n_slots):
            keep(slot, vector([row[slot] for row in rows]))

        counts, spilled = [Cell(0) for _ in range(WIDTH)], Pointer.on_stack(LANES, 1)
        for k in loop(0, n_busy):
            slot = space.busy[k]
            spilled[0] = u = space.values[slot] * matrix.jumps[slot]
            are_large, rate = bits(abs(u) > matrix.limits[slot]), matrix.rates[slot]
            for lane, count in enumerate(counts):
                self._offer(count, lane, spilled.of(FLOAT)[lane], rate, slot)
                count += (are_large >> lane) & 1
        for lane, count in enumerate(counts):
            self.counts[lane] = count
        return n_slots

    def _pack_sparse(self) -> Value:
        matrix, space = self._matrix, self.space
        n_slots = reduce(maximum, [self._extent(lane)[1] for lane in range(WIDTH)])
        for slot in loop(0, n_slots):
            space.small[slot] = 0.0
        for lane in loop(0, WIDTH):
            (begin, length), count = self._extent(lane), Cell(0)
            for slot in loop(0, length):
                column = matrix.columns[begin + slot]
                u = matrix.values[begin + slot] * matrix.jumps[column]
                space.small[slot, lane] = u
                self._offer(count, lane, u, matrix.rates[column], slot)
                count += abs(u) > matrix.limits[column]
            self.counts[lane] = count
            for slot in loop(0, count):
                space.small[space.homes[slot, lane], lane] = 0.0
        return n_slots

    def _offer(self, at: Value, lane: Value | int, u: Value, rate: Value, home: Value) -> None:
        """Put a term at the end of a lane's list, where the next overwrites it unless it counts."""
        space = self.space
        space.large[at, lane], space.large_rates[at, lane], space.homes[at, lane] = u, rate, home
