"""Finding the kinks and the moving bounds at which quadrature would not be exact.

A formula can only break where it branches on a predictor, but many branches are smooth, being
two ways to compute one function. So each branch point is located and examined, in a few rows and
at the model's starting values. Whatever that misses is caught by each row's estimate of its error.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from pytensor import scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from scipy import fft

from bayesdrop._graph.evaluation import downstream, is_elemwise
from bayesdrop._graph.expectations.rowwise.formula import Formula

KINK = "its density has a kink or a jump in the predictor"
MOVING_SUPPORT = "its support, or the range of a parameter, moves with the mask"

_ROWS = 8
_NEAR = np.array([-3.0, -0.3, 0.3, 3.0])
# Bounds are sought only as far out as exp(2h) is a number, and branch points everywhere.
_FAR = np.r_[-300.0, -30.0, _NEAR, 30.0, 300.0]
_EVERYWHERE = np.sinh(np.linspace(-28, 28, 225) + 0.01)
_RADII = 2.0 ** np.arange(-30, 31)
_CHEBYSHEV = np.cos(np.pi * (np.arange(20) + 0.5) / 20)
_STEPS = (
    ps.Floor,
    ps.Ceil,
    ps.Trunc,
    ps.RoundHalfToEven,
    ps.RoundHalfAwayFromZero,
    ps.IntDiv,
    ps.Mod,
)

# (a graph of the formula's inputs, rows, one predictor's values by row) -> its values
type Along = Callable[[Variable, NDArray, NDArray], NDArray]


def is_defined(formula: Formula, parameters: Sequence[NDArray], n_rows: int) -> bool:
    """Whether these parameters give the rows a finite density somewhere, as valid ones would."""
    return all(
        np.isfinite(along(case, rows, _EVERYWHERE[None])).any()
        for case, rows, along in _sections(formula, parameters, n_rows)
    )


def support_moves(support: Formula, parameters: Sequence[NDArray], n_rows: int) -> bool:
    """Whether PyMC's checks of a row's parameters pass for some predictors and fail for others."""
    for case, rows, along in _sections(support, parameters, n_rows):
        holds = along(case, rows, _FAR[None])
        if (holds != holds[:, :1]).any():
            return True
    return False


def roughness(formula: Formula, parameters: Sequence[NDArray], n_rows: int) -> str | None:
    """Why the formula is not smooth in its predictors; None if it is."""
    for case, rows, along in _sections(formula, parameters, n_rows):
        finite = np.isfinite(along(case, rows, _NEAR[None]))
        if (finite != finite[:, :1]).any():
            return MOVING_SUPPORT
        for test in _branch_tests(case, formula.predictors):
            if test is None:
                return KINK
            where, roots = _roots(partial(along, test), rows)
            if len(roots) and (why := _examine(partial(along, case, where), roots)):
                return why
    return None


def _sections(
    formula: Formula, parameters: Sequence[NDArray], n_rows: int
) -> Iterator[tuple[Variable, NDArray, Along]]:
    """Each case with a few of its rows, along each predictor in turn."""

    def along(axis: int, var: Variable, rows: NDArray, h: NDArray) -> NDArray:
        values = [h if k == axis else np.full((1, 1), 0.3) for k in range(len(formula.predictors))]
        with np.errstate(all="ignore"):
            [found] = formula.run([var], parameters, rows, *values)
        return np.broadcast_to(found, (len(rows), h.shape[1]))

    for case, rows in formula.cases(parameters, n_rows):
        for axis in range(len(formula.predictors)):
            yield case, rows[:: -(-len(rows) // _ROWS)], partial(along, axis)


def _branch_tests(case: Variable, predictors: list[Variable]) -> Iterator[Variable | None]:
    """For each branch on a predictor, what is true on one side of it; None for a staircase."""
    moved = downstream(predictors, [case])
    for node in toposort([case]):
        [out], (x, *others) = node.outputs[:1], node.inputs
        if out not in moved:
            continue
        is_rounded = (
            is_elemwise(out, ps.Cast) and x.dtype.startswith("float") and "int" in out.dtype
        )
        if is_rounded or is_elemwise(out, *_STEPS):
            yield None
        elif is_elemwise(out, ps.LT, ps.GT, ps.LE, ps.GE):
            yield out
        elif is_elemwise(out, ps.Abs, ps.Sign, ps.Maximum, ps.Minimum, ps.Clip):
            yield from (x > other for other in others or [0])


def _roots(test: Callable[[NDArray, NDArray], NDArray], rows: NDArray) -> tuple[NDArray, NDArray]:
    """The rows in which `test` changes, once for each change, and where it does."""
    sides = test(rows, _EVERYWHERE[None])
    which, before = np.nonzero(sides[:, 1:] != sides[:, :-1])
    low, high, each = _EVERYWHERE[before], _EVERYWHERE[before + 1], np.arange(len(which))
    for _ in range(9 if len(which) else 0):
        grid = np.linspace(low, high, 65, axis=1)
        sides = test(rows[which], grid)
        before = np.argmax(sides[:, 1:] != sides[:, :1], axis=1)
        low, high = grid[each, before], grid[each, before + 1]
    return rows[which], low


def _examine(g: Callable[[NDArray], NDArray], roots: NDArray) -> str | None:
    """Fit a polynomial to g within doubling distances of each root, and watch what it misses.

    Where g is smooth, that leaps from nothing once the distance is too large. At a kink it is
    there from the start, and grows like a low power of the distance.
    """
    # The last two lie wholly on one side, where what is missed can only be rounding.
    spans = np.r_[np.outer(_RADII, _CHEBYSHEV), np.outer([-1e-4, 1e-4], 2 + _CHEBYSHEV)]
    points = roots[:, None, None] + spans
    values = g(points.reshape(len(roots), -1)).reshape(points.shape)
    nearest, beside = values[:, 0], values[:, 20]
    # An overflow is not a bound: there the values on the finite side are huge already.
    if (~np.isfinite(beside).all(axis=1) & (np.abs(beside) < 1e100).any(axis=1)).any():
        return MOVING_SUPPORT
    with np.errstate(all="ignore"):
        missed = np.abs(fft.dct(values)[..., -4:]).max(axis=2) / len(_CHEBYSHEV)
        noise = 1e-9 * (1 + np.abs(nearest).max(axis=1) + 1e-3 * np.abs(roots))
        noise, missed = np.fmax(noise, 10 * missed[:, -2:].max(axis=1)), missed[:, :-2]
        shows = missed[:, :-1] > noise[:, None]
        first, each = shows.argmax(axis=1), np.arange(len(roots))
        before, at, after = (missed[each, np.maximum(first + k, 0)] for k in (-1, 0, 1))
        is_kink = shows.any(axis=1) & (at < 20 * before) & (after < 20 * at)
    return KINK if is_kink.any() else None
