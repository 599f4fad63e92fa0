"""Moving `WIDTH` rows of terms into lanes, and their partial derivatives back out.

A term is held as u = a/p, the jump in h between dropped and kept. Small terms stay in their
slots, to be summed as a series. The others move to a short list per lane, and leave a zero.
"""

from typing import NamedTuple

from bayesdrop._numerics.kernel.lanes import (
    WIDTH,
    Pointer,
    absolute,
    gather,
    lanes_above,
    load,
    scatter,
    splat,
    stage,
    store,
    where_above,
)

# With `softplus.LAST_NODE`, this keeps t·u below 0.95π, inside every series' disc of convergence.
SMALL = 0.55
# The series takes this many slots at a time.
UNROLL = 4


class Problem(NamedTuple):
    dense: bool
    series_rate: float
    values: Pointer
    columns: Pointer
    starts: Pointer
    rates: Pointer
    w: Pointer


class Tile(NamedTuple):
    """Scratch memory, each field a run of vectors."""

    rows: Pointer  # integers: each lane's row,
    begins: Pointer  # where its terms begin,
    counts: Pointer  # how many large terms it has,
    homes: Pointer  # and the slot that each of those came from
    small: Pointer  # u, and later the derivative in u
    large: Pointer
    large_rates: Pointer
    sums: Pointer  # by order k: Σ uᵏ over the small terms
    d_sums: Pointer  # the derivative in each of those sums
    means: Pointer  # the value, its derivative in μ, and that in the variance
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
    for slot in range(n_slots):
        rate = problem.rates[slot]
        u = gather(problem.values, tile.begins, slot) * (problem.w[slot] / (1 - rate))
        limit = SMALL if rate == problem.series_rate else 0.0
        are_large = lanes_above(absolute(u), limit)
        if are_large:
            store(tile.small, slot, u)
            # Without a branch: a lane whose term is small overwrites it with its next.
            for lane in range(WIDTH):
                at = tile.counts[lane] * WIDTH + lane
                tile.large[at], tile.homes[at] = tile.small[slot * WIDTH + lane], slot
                tile.large_rates[at] = rate
                tile.counts[lane] += (are_large >> lane) & 1
        store(tile.small, slot, where_above(absolute(u), limit, 0.0, u))


@stage
def _pack_sparse(problem: Problem, tile: Tile) -> None:
    for lane in range(WIDTH):
        begin, count = tile.begins[lane], 0
        for slot in range(problem.starts[tile.rows[lane] + 1] - begin):
            column = problem.columns[begin + slot]
            rate = problem.rates[column]
            u = problem.values[begin + slot] * problem.w[column] / (1 - rate)
            if abs(u) <= (SMALL if rate == problem.series_rate else 0.0):
                tile.small[slot * WIDTH + lane] = u
            else:
                at = count * WIDTH + lane
                tile.large[at], tile.large_rates[at], tile.homes[at] = u, rate, slot
                count += 1
        tile.counts[lane] = count


@stage
def unpack(problem: Problem, tile: Tile, partials: Pointer, origin: int) -> None:
    """Turn the tile's derivatives in u into `partials` in w, whose first is term `origin`."""
    for lane in range(WIDTH):
        for slot in range(tile.counts[lane]):
            at = slot * WIDTH + lane
            tile.small[tile.homes[at] * WIDTH + lane] = tile.large[at]
    if problem.dense:
        for slot in range(problem.starts[1]):
            scale = gather(problem.values, tile.begins, slot) * (1 / (1 - problem.rates[slot]))
            scatter(partials, tile.begins, slot - origin, load(tile.small, slot) * scale)
        return
    for lane in range(WIDTH):
        begin = tile.begins[lane]
        for slot in range(problem.starts[tile.rows[lane] + 1] - begin):
            scale = problem.values[begin + slot] / (
                1 - problem.rates[problem.columns[begin + slot]]
            )
            partials[begin + slot - origin] = tile.small[slot * WIDTH + lane] * scale
