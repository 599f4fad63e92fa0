"""The kernel's entry point: a C function that sweeps a range of rows, a tile at a time.

One is compiled for each curve and form of terms, when a model first needs it. Graphs link to it by
name, so PyTensor's disk cache never holds a stale copy. It starts no threads, which leaves the
cores to the chains and makes it safe to fork.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from numba import cfunc, types

from bayesdrop._kernel.numba import careful, exp_gap, series, softplus
from bayesdrop._kernel.numba.caching import cached
from bayesdrop._kernel.numba.curves import CURVES, FORMS
from bayesdrop._kernel.numba.lanes import in_any, lane_of, libm, maximum, minimum, vector
from bayesdrop._kernel.numba.large_terms import AT_ONCE
from bayesdrop._kernel.numba.tile import TermArrays, Tile, Workspace
from bayesdrop._kernel.numba.tracing import (
    FLOAT,
    INDEX,
    INTEGER,
    LANES,
    WIDTH,
    Cell,
    Pointer,
    Value,
    call,
    loop,
    scratch,
    traced,
    when,
    where,
)
from bayesdrop._numerics.waiting import waiting

# (first row, last row, columns, whether to add to the gradient, series rate, then the address of
# each of `_Arrays`) -> rows past the cap
SIGNATURE = types.int64(*[types.int64] * 4, types.float64, *[types.uintp] * 14)


class _Arrays(NamedTuple):
    values: Pointer
    columns: Pointer
    starts: Pointer
    order: Pointer
    rates: Pointer
    mu: Pointer
    variance: Pointer
    w: Pointer
    sizes: Pointer
    row_weights: Pointer
    value: Pointer
    d_mu: Pointer
    d_variance: Pointer
    gradient: Pointer


def source_version() -> str:
    """numba's cache watches one file alone, so a closure must tell it of changes in the others."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@cache
def compiled(curve: str, form: str) -> Any:
    """The kernel for one curve and one form of terms, from numba's disk cache when it is there."""
    version, curve_, form_ = source_version(), CURVES.index(curve), FORMS.index(form)

    # numba needs a name for each of the signature's arguments.
    def sweep(a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q, r, s, t):  # type: ignore[no-untyped-def]
        _ = version
        return _sweep(curve_, form_, a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q, r, s, t)

    # Functions of one name, cached by different processes, could be linked in each other's place.
    sweep.__qualname__ = f"sweep_{curve}_{form}"
    with waiting("Compiling the kernel"):
        return cached(cfunc, SIGNATURE, error_model="numpy")(sweep)


@traced
def _sweep(
    curve: int,
    form: int,
    first: Value,
    last: Value,
    n_columns: Value,
    differentiate: Value,
    series_rate: Value,
    *addresses: Value,
) -> Value:
    arrays = _Arrays(*map(Pointer, addresses, (FLOAT, INDEX, INTEGER, INTEGER, *[FLOAT] * 10)))
    size = Cell(1.0)
    for row in loop(first, last) if CURVES[curve] == "softplus_gap" else ():
        size.set(maximum(size, abs(arrays.sizes[row])))
    sweep = _Sweep(CURVES[curve], arrays, softplus.cutoff_for(size), differentiate > 0, series_rate)
    n_slots, is_dense = Cell(1), FORMS[form] == "dense"
    for row in loop(first, last if FORMS[form] == "sparse" else first + 1):
        n_slots.set(maximum(n_slots, arrays.starts[row + 1] - arrays.starts[row] + 1))
    with nullcontext() if FORMS[form] == "none" else sweep.with_terms(is_dense, n_slots, n_columns):
        for start in loop(first, last, WIDTH):
            sweep.tile(start, last)
    return sweep.n_capped


class _Sweep:
    def __init__(
        self, curve: str, arrays: _Arrays, cutoff: Value, differentiate: Value, series_rate: Value
    ) -> None:
        self._curve, self._arrays, self._cutoff = curve, arrays, cutoff
        self._differentiate, self._series_rate = differentiate, series_rate
        self._coefficients = series.coefficients(series_rate)
        # A gap may be tiny, and must keep its digits.
        self._highest = series.ECONOMY if curve == "softplus" else series.ORDER
        self._rows, self._weights = (Pointer.on_stack(kind, WIDTH) for kind in (INTEGER, FLOAT))
        self._means = Pointer.on_stack(LANES, 3)
        self._matrix: TermArrays | None = None
        self.n_capped = Cell(0)

    @contextmanager
    def with_terms(self, is_dense: bool, n_slots: Value, n_columns: Value) -> Iterator[None]:
        """Make room for the terms, and afterwards add their gradient to the caller's."""
        arrays, by_column = self._arrays, n_columns // WIDTH + 1
        counts = n_columns if is_dense else by_column, 2 * (softplus.MAX_NODES + AT_ONCE)
        with scratch(by_column, by_column, *counts, *[n_slots] * 8) as found:
            jumps, limits, totals, self._nodes, *floats, homes, busy = found
            jumps, limits = jumps.of(FLOAT), limits.of(FLOAT)
            totals = totals.of(LANES if is_dense else FLOAT)
            self._space = Workspace._make([*floats, homes.of(INTEGER), busy.of(INTEGER)])
            self._matrix = TermArrays(is_dense, *arrays[:3], arrays.rates, jumps, limits, totals)
            # The series' error falls as the 17th power of its terms.
            small = series.SMALL * libm(
                "exp", (softplus.CUTOFF - self._cutoff) / (series.ORDER + 1)
            )
            for j in loop(0, n_columns):
                jumps[j], totals[j] = arrays.w[j] / (1 - arrays.rates[j]), 0.0
                limits[j] = where(arrays.rates[j].equals(self._series_rate), small, 0.0)
            for slot in loop(0, n_slots):
                homes[slot] = 0.0
            yield
            for j in loop(0, where(self._differentiate, n_columns, 0)):
                total = sum(totals[j, lane] for lane in range(WIDTH)) if is_dense else totals[j]
                arrays.gradient[j] += total / (1 - arrays.rates[j])

    def tile(self, start: Value, last: Value) -> None:
        arrays, means = self._arrays, self._means
        # Spare lanes of the last tile repeat its last row, with no weight.
        rows = [arrays.order[minimum(start + lane, last - 1)] for lane in range(WIDTH)]
        n_lanes = minimum(last - start, WIDTH)
        for lane, row in enumerate(rows):
            self._rows[lane], self._weights[lane] = row, 0.0
        for each in loop(0, where(self._differentiate, n_lanes, 0)):
            self._weights[each] = arrays.row_weights[self._rows[each]]
        mu, variance = (vector([array[row] for row in rows]) for array in arrays[5:7])
        tile = Tile(self._matrix, self._space, self._rows) if self._matrix else None
        sums = series.add_up(tile.space.small, tile.n_slots, self._highest) if tile else {}

        if self._curve == "exp_gap":
            d_sums = exp_gap.average(tile, sums, self._coefficients, mu, variance, means)
        else:
            if tile:
                average = softplus.Average(
                    tile, sums, self._coefficients, mu, variance, self._cutoff, self._nodes
                )
                found, rule = average.means, average.rule
            else:
                found, rule = softplus.normal_average(mu, variance, self._cutoff)
            means[0], means[1], means[2] = found
            for each in loop(0, n_lanes):
                is_capped = Cell((rule.capped >> each) & 1)
                if self._curve == "softplus_gap":
                    self._to_gap(rule, each, is_capped)
                self.n_capped += is_capped

        for k, output in enumerate((arrays.value, arrays.d_mu, arrays.d_variance)):
            # Backwards, so that a row's own lane has the last word.
            for lane in reversed(range(WIDTH)):
                output[rows[lane]] = lane_of(means[k], lane)
        if tile:
            with when(in_any(abs(self._weights.of(LANES)[0]) > 0.0)):
                d_sums = d_sums if self._curve == "exp_gap" else average.differentiate()
                tile.accumulate(series.slope_coefficients(d_sums, self._highest), self._weights)

    def _to_gap(self, rule: softplus.MidpointRule, lane: Value, is_capped: Cell) -> None:
        arrays, matrix, row = self._arrays, self._matrix, self._rows[lane]
        mu, size, begin = arrays.mu[row], abs(arrays.sizes[row]), arrays.starts[row]
        with when(rule.to_gap(self._means, lane, mu, size)):
            # With no terms, these pointers are never followed.
            by_column = (matrix.jumps, matrix.totals.of(FLOAT)) if matrix else (arrays.w, arrays.w)
            out = self._means.of(FLOAT) + lane
            is_refined = call(
                careful.refine,
                int(matrix is not None and matrix.is_dense),
                arrays.starts[row + 1] - begin,
                *(arrays.values + begin, arrays.columns + begin, arrays.rates, *by_column),
                *(mu, arrays.variance[row], size, self._weights[lane], out),
            )
            self._weights[lane] = where(is_refined, 0.0, self._weights[lane])
            is_capped.set(where(is_refined, is_capped, 1))
