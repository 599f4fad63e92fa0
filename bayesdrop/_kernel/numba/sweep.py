"""The kernel's entry point: a C function that sweeps a range of rows, a tile at a time."""

import math
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numba import cfunc, types

from bayesdrop._kernel.numba import careful, exponential, series, softplus
from bayesdrop._kernel.numba.curves import CURVES
from bayesdrop._kernel.numba.lanes import (
    WIDTH,
    Pointer,
    gather,
    inline,
    load,
    pointer_to,
    stage,
)
from bayesdrop._kernel.numba.tile import SMALL, UNROLL, Problem, Tile, accumulate, pack

# (curve, first row, last row, columns, dense, whether to add to the gradient, series rate, then
# the addresses of: the layout's five arrays; mu, variance, w, sizes, row weights; value, d_mu,
# d_variance, gradient) -> rows past the cap
SIGNATURE = types.int64(*[types.int64] * 6, types.float64, *[types.uintp] * 14)

_SOFTPLUS_GAP, _EXP_GAP = CURVES["softplus_gap"], CURVES["exp_gap"]
_VECTOR_BYTES = 8 * WIDTH
_ORDERS = series.ORDER + 1
_FIXED_SLOTS = 8 + 3 * _ORDERS + 2 * softplus.MAX_NODES


@cache
def compiled() -> Any:
    """The compiled kernel, from numba's disk cache when it is there."""
    # numba watches this file alone, but keys its cache on the closure too.
    sources = sorted(Path(__file__).parent.glob("*.py"))
    version = sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()

    def sweep(
        curve: int,
        first: int,
        last: int,
        n_columns: int,
        dense: int,
        differentiate: int,
        series_rate: float,
        values: int,
        columns: int,
        starts: int,
        order: int,
        rates: int,
        mu: int,
        variance: int,
        w: int,
        sizes: int,
        row_weights: int,
        value: int,
        d_mu: int,
        d_variance: int,
        gradient: int,
    ) -> int:
        _ = version
        n_slots, size = UNROLL, 1.0
        for row in range(first, last):
            n_slots = max(n_slots, UNROLL + _integers(starts)[row + 1] - _integers(starts)[row])
            size = max(size, abs(_floats(sizes)[row])) if curve == _SOFTPLUS_GAP else size
        cutoff = softplus.cutoff_for(size)
        # The series' error falls as the 17th power of its terms.
        small = SMALL * math.exp((softplus.CUTOFF - cutoff) / _ORDERS)
        width = WIDTH if dense else 1
        scratch = np.empty((_FIXED_SLOTS + 6 * n_slots) * WIDTH + (2 + width) * n_columns)
        tile, coefficients, rest = _carve(np.int64(scratch.ctypes.data), n_slots)
        series.fill_coefficients(series_rate, coefficients)
        problem = Problem(
            dense != 0,
            _floats(values),
            pointer_to(columns, np.int32),
            _integers(starts),
            _floats(rates),
            _floats(rest + 8 * width * n_columns),
            _floats(rest + 8 * (width + 1) * n_columns),
            _floats(rest),
        )
        for j in range(n_columns):
            problem.jumps[j] = _floats(w)[j] / (1 - problem.rates[j])
            problem.limits[j] = small if problem.rates[j] == series_rate else 0.0
        for at in range(width * n_columns):
            problem.totals[at] = 0.0

        inputs = _integers(order), _floats(mu), _floats(variance), _floats(sizes)
        outputs = _floats(value), _floats(d_mu), _floats(d_variance)
        rows = first, last, differentiate != 0, _floats(row_weights)
        n_capped = _sweep(curve, cutoff, rows, problem, tile, coefficients, inputs, outputs)
        for j in range(n_columns if differentiate else 0):
            for lane in range(width):
                _floats(gradient)[j] += problem.totals[j * width + lane] / (1 - problem.rates[j])
        # numba frees an array after its last use, and until here only pointers into it were used.
        scratch[0] = 0.0
        return n_capped

    return cfunc(SIGNATURE, cache=True, error_model="numpy")(sweep)


@inline
def _floats(address: int) -> Pointer:
    return pointer_to(address, np.float64)


@inline
def _integers(address: int) -> Pointer:
    return pointer_to(address, np.int64)


@inline
def _carve(address: int, n_slots: int) -> tuple[Tile, Pointer, int]:
    """Lay out a tile and the series' coefficients. Also returns the address after them."""
    at = (address // _VECTOR_BYTES + 1) * _VECTOR_BYTES
    terms, orders = n_slots * _VECTOR_BYTES, _ORDERS * _VECTOR_BYTES
    by_order = at + 7 * _VECTOR_BYTES
    by_term = by_order + 3 * orders
    tile = Tile(
        rows=_integers(at),
        begins=_integers(at + _VECTOR_BYTES),
        counts=_integers(at + 2 * _VECTOR_BYTES),
        homes=_integers(by_term),
        values=_floats(by_term + terms),
        small=_floats(by_term + 2 * terms),
        large=_floats(by_term + 3 * terms),
        large_rates=_floats(by_term + 4 * terms),
        powers=_floats(by_term + 5 * terms),
        sums=_floats(by_order),
        d_sums=_floats(by_order + orders),
        means=_floats(at + 3 * _VECTOR_BYTES),
        nodes=_floats(by_term + 6 * terms),
    )
    end = by_term + 6 * terms + 2 * softplus.MAX_NODES * _VECTOR_BYTES
    return tile, _floats(by_order + 2 * orders), end


@stage
def _sweep(
    curve: int,
    cutoff: float,
    rows: tuple[int, int, bool, Pointer],
    problem: Problem,
    tile: Tile,
    coefficients: Pointer,
    inputs: tuple[Pointer, ...],
    outputs: tuple[Pointer, ...],
) -> int:
    first, last, differentiate, row_weights = rows
    order, all_mu, all_variance, sizes = inputs
    n_capped = 0
    for start in range(first, last, WIDTH):
        # Spare lanes of the last tile repeat its last row, with no weight.
        n_lanes = min(WIDTH, last - start)
        for lane in range(WIDTH):
            tile.rows[lane] = order[start + min(lane, n_lanes - 1)]
        n_small, n_large = pack(problem, tile)
        series.add_up(tile, n_small)
        mu, variance = gather(all_mu, tile.rows, 0), gather(all_variance, tile.rows, 0)
        capped = refined = 0
        if curve == _EXP_GAP:
            exponential.average(tile, n_large, mu, variance, coefficients)
        else:
            capped = softplus.average(
                tile, n_small, n_large, mu, variance, coefficients, cutoff, differentiate
            )
        for lane in range(n_lanes if curve == _SOFTPLUS_GAP else 0):
            row = tile.rows[lane]
            if not softplus.to_gap(tile, lane, all_mu[row], abs(sizes[row])):
                refined |= 1 << lane
        for lane in range(n_lanes):
            for k in range(3):
                outputs[k][tile.rows[lane]] = tile.means[k * WIDTH + lane]
        for lane in range(WIDTH):
            row = tile.rows[lane]
            weight = row_weights[row] if differentiate and lane < n_lanes else 0.0
            if (refined >> lane) & 1:
                size = abs(sizes[row])
                if careful.refine(
                    problem, row, all_mu[row], all_variance[row], size, weight, outputs
                ):
                    weight = 0.0
                else:
                    capped |= 1 << lane
            tile.means[lane] = weight
            n_capped += (capped >> lane) & (lane < n_lanes)
        if differentiate:
            series.differentiate(tile, n_small)
            accumulate(problem, tile, load(tile.means, 0))
    return n_capped
