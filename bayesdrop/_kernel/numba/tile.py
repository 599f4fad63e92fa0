"""Moving `WIDTH` rows of terms into lanes, and adding up their derivatives.

A term is held as u = a/p, the jump in h between dropped and kept. Small terms stay in their
slots, to be summed as a series. The others move to a short list per lane, and leave a zero.
"""

from typing import NamedTuple

from bayesdrop._kernel.numba.lanes import (
    WIDTH,
    Lanes,
    Pointer,
    absolute,
    fma,
    gather,
    lanes_above,
    load,
    prefetch,
    splat,
    stage,
    store,
    strided,
    where_above,
)

# At `softplus.CUTOFF`, this keeps t·u below 0.95π, inside every series' disc of convergence.
SMALL = 0.55
# The series takes this many slots at a time.
UNROLL = 4


class Problem(NamedTuple):
    dense: bool
    values: Pointer
    columns: Pointer
    starts: Pointer
    rates: Pointer
    jumps: Pointer  # w/p
    limits: Pointer  # the largest small term of each column
    # Σ row weight · value · derivative in u, by column; in lanes for a dense matrix
    totals: Pointer


class Tile(NamedTuple):
    """Scratch memory, each field a run of vectors."""

    rows: Pointer  # integers: each lane's row,
    begins: Pointer  # where its terms begin,
    counts: Pointer  # how many large terms it has,
    homes: Pointer  # and the slot that each of those came from
    values: Pointer  # of a dense matrix
    small: Pointer  # u, and later the derivative in u
    powers: Pointer  # of u
    large: Pointer
    large_rates: Pointer
    sums: Pointer  # by order k: Σ uᵏ over the small terms
    d_sums: Pointer  # the derivative in each of those sums
    means: Pointer  # the value, its derivatives in μ and in the variance, and the rule's period
    nodes: Pointer


@stage
def pack(problem: Problem, tile: Tile) -> tuple[int, int]:
    """Fill the tile from the rows ``tile.rows``; return how many small and large slots it uses."""
    n_slots = 0
    for lane in range(WIDTH):
        row = tile.rows[lane]
        tile.begins[lane], tile.counts[lane] = problem.starts[row], 0
        n_slots = max(n_slots, problem.starts[row + 1] - problem.starts[row])
    padded = (n_slots + UNROLL - 1) // UNROLL * UNROLL
    for slot in range(n_slots if problem.dense else 0, padded):
        store(tile.small, slot, splat(0.0))
    if problem.dense:
        _pack_dense(problem, tile, n_slots)
    else:
        _pack_sparse(problem, tile)

    n_large = 0
    for lane in range(WIDTH):
        n_large = max(n_large, tile.counts[lane])
    for lane in range(WIDTH):
        for slot in range(tile.counts[lane], n_large):
            tile.large[slot * WIDTH + lane], tile.large_rates[slot * WIDTH + lane] = 0.0, 0.0
    return padded, n_large


@stage
def _pack_dense(problem: Problem, tile: Tile, n_slots: int) -> None:
    first = tile.begins[0]
    is_full = tile.begins[WIDTH - 1] == first + (WIDTH - 1) * n_slots
    for slot in range(n_slots):
        prefetch(problem.values, first + WIDTH * (n_slots + slot))
        if is_full:
            values = strided(problem.values, first + slot, n_slots)
        else:
            values = gather(problem.values, tile.begins, slot)
        store(tile.values, slot, values)
        u, limit = values * problem.jumps[slot], problem.limits[slot]
        are_large = lanes_above(absolute(u), limit)
        if are_large:
            store(tile.small, slot, u)
            # Without a branch: a lane whose term is small overwrites it with its next.
            for lane in range(WIDTH):
                at = tile.counts[lane] * WIDTH + lane
                tile.large[at], tile.homes[at] = tile.small[slot * WIDTH + lane], slot
                tile.large_rates[at] = problem.rates[slot]
                tile.counts[lane] += (are_large >> lane) & 1
        store(tile.small, slot, where_above(absolute(u), limit, 0.0, u))


@stage
def _pack_sparse(problem: Problem, tile: Tile) -> None:
    for lane in range(WIDTH):
        begin, count = tile.begins[lane], 0
        for slot in range(problem.starts[tile.rows[lane] + 1] - begin):
            column = problem.columns[begin + slot]
            u = problem.values[begin + slot] * problem.jumps[column]
            if abs(u) <= problem.limits[column]:
                tile.small[slot * WIDTH + lane] = u
            else:
                at = count * WIDTH + lane
                tile.large[at], tile.homes[at] = u, slot
                tile.large_rates[at] = problem.rates[column]
                count += 1
        tile.counts[lane] = count


@stage
def accumulate(problem: Problem, tile: Tile, row_weights: Lanes) -> None:
    """Add the tile's derivatives in u to ``problem.totals``."""
    for lane in range(WIDTH):
        for slot in range(tile.counts[lane]):
            at = slot * WIDTH + lane
            tile.small[tile.homes[at] * WIDTH + lane] = tile.large[at]
    if problem.dense:
        for slot in range(problem.starts[1]):
            term = load(tile.small, slot) * load(tile.values, slot)
            store(problem.totals, slot, fma(term, row_weights, load(problem.totals, slot)))
        return
    store(tile.values, 0, row_weights)
    for lane in range(WIDTH):
        begin, weight = tile.begins[lane], tile.values[lane]
        for slot in range(problem.starts[tile.rows[lane] + 1] - begin):
            term = tile.small[slot * WIDTH + lane] * problem.values[begin + slot]
            problem.totals[problem.columns[begin + slot]] += weight * term
