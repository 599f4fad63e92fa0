"""The kernel's entry point: a C function that sweeps a range of rows, a tile at a time."""

from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numba import cfunc, types

from bayesdrop._numerics.kernel import exponential, series, softplus
from bayesdrop._numerics.kernel.calls import CURVES
from bayesdrop._numerics.kernel.lanes import (
    WIDTH,
    Pointer,
    gather,
    inline,
    load,
    pointer_to,
    scatter,
    stage,
)
from bayesdrop._numerics.kernel.tile import UNROLL, Problem, Tile, pack, unpack

# (curve, first row, last row, dense, series rate, then the addresses of: the layout's five
# arrays; mu, variance, w; value, d_mu, d_variance, partials) -> rows past the cap
SIGNATURE = types.int64(*[types.int64] * 4, types.float64, *[types.uintp] * 12)

_SOFTPLUS = CURVES["softplus"]
_VECTOR_BYTES = 8 * WIDTH
_ORDERS = series.ORDER + 1
_FIXED_SLOTS = 6 + 3 * _ORDERS + 2 * softplus.MAX_NODES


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
        dense: int,
        series_rate: float,
        values: int,
        columns: int,
        starts: int,
        order: int,
        rates: int,
        mu: int,
        variance: int,
        w: int,
        value: int,
        d_mu: int,
        d_variance: int,
        partials: int,
    ) -> int:
        _ = version
        problem = Problem(
            dense != 0,
            series_rate,
            _floats(values),
            pointer_to(columns, np.int32),
            _integers(starts),
            _floats(rates),
            _floats(w),
        )
        longest = 0
        for row in range(first, last):
            longest = max(longest, problem.starts[row + 1] - problem.starts[row])
        n_slots = longest + UNROLL
        scratch = np.empty((_FIXED_SLOTS + 4 * n_slots + 1) * WIDTH)
        inputs = _integers(order), _floats(mu), _floats(variance)
        outputs = _floats(value), _floats(d_mu), _floats(d_variance), _floats(partials)
        return _sweep(curve, first, last, problem, inputs, outputs, scratch, n_slots)

    return cfunc(SIGNATURE, cache=True, error_model="numpy")(sweep)


@inline
def _floats(address: int) -> Pointer:
    return pointer_to(address, np.float64)


@inline
def _integers(address: int) -> Pointer:
    return pointer_to(address, np.int64)


@inline
def _carve(scratch: np.ndarray, n_slots: int) -> tuple[Tile, Pointer]:
    """Lay a tile, and room for the series' coefficients, over `scratch`."""
    at = (np.int64(scratch.ctypes.data) // _VECTOR_BYTES + 1) * _VECTOR_BYTES
    terms, orders = n_slots * _VECTOR_BYTES, _ORDERS * _VECTOR_BYTES
    by_order = at + 6 * _VECTOR_BYTES
    by_term = by_order + 3 * orders
    tile = Tile(
        _integers(at),
        _integers(at + _VECTOR_BYTES),
        _integers(at + 2 * _VECTOR_BYTES),
        _integers(by_term),
        _floats(by_term + terms),
        _floats(by_term + 2 * terms),
        _floats(by_term + 3 * terms),
        _floats(by_order),
        _floats(by_order + orders),
        _floats(at + 3 * _VECTOR_BYTES),
        _floats(by_term + 4 * terms),
    )
    return tile, _floats(by_order + 2 * orders)


@stage
def _sweep(
    curve: int,
    first: int,
    last: int,
    problem: Problem,
    inputs: tuple[Pointer, ...],
    outputs: tuple[Pointer, ...],
    scratch: np.ndarray,
    n_slots: int,
) -> int:
    order, all_mu, all_variance = inputs
    tile, coefficients = _carve(scratch, n_slots)
    series.fill_coefficients(problem.series_rate, coefficients)
    n_capped = 0
    for start in range(first, last, WIDTH):
        # Spare lanes of the last tile repeat its last row.
        for lane in range(WIDTH):
            tile.rows[lane] = order[min(start + lane, last - 1)]
        n_small, n_large = pack(problem, tile)
        series.add_up(tile, n_small)
        mu, variance = gather(all_mu, tile.rows, 0), gather(all_variance, tile.rows, 0)
        if curve == _SOFTPLUS:
            capped = softplus.average(tile, n_small, n_large, mu, variance, coefficients)
            for lane in range(min(WIDTH, last - start)):
                n_capped += (capped >> lane) & 1
        else:
            exponential.average(tile, n_large, mu, variance, coefficients)
        series.differentiate(tile, n_small)
        unpack(problem, tile, outputs[3], problem.starts[first])
        for k in range(3):
            scatter(outputs[k], tile.rows, 0, load(tile.means, k))
    # numba frees an array after its last use, and until here only pointers into it were used.
    scratch[0] = 0.0
    return n_capped
