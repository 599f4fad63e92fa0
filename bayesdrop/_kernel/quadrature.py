"""E g(h) for any smooth g of one predictor or two, with each row's grid refined until it is exact.

This runs the rules of `hermite` and `fourier` on compiled cumulants and characteristic functions,
and adds the gradient. The masks of two predictors must be independent, so that their weights
multiply. `reference` is the same in plain arrays.

A row takes the first rule whose estimated error is small enough: Hermite's with 18 or 40 nodes,
which settles nearly every row of a posterior, and then Fourier's with 96 to 4,096. That choice
depends on the parameters alone, so a sampler sees one deterministic density. A gradient's error is
up to about twenty times that of the value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._kernel.fourier import FourierRule, Level, Span, survey
from bayesdrop._kernel.hermite import HermiteRule, root_factorials
from bayesdrop._kernel.laws import Bernoulli
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.rules import (
    LEVELS,
    MOST_HERMITE,
    Rule,
    change_along,
    crossed,
    hides_peak,
    integrate,
    least_width,
)
from bayesdrop._numerics.waiting import waiting

# (rows, each predictor's values) -> g. The values have one axis for the rows, then one for each
# predictor, and broadcast together.
type Function = Callable[..., NDArray]

MOST_NODES = 2**19  # of one row, with two predictors
_VALUES_AT_ONCE = 2**16


@dataclass(frozen=True)
class CompiledNoise:
    """h = μ + N(0, variance) + Σⱼ matrix[i, j] · w[j] · (mⱼ/pⱼ − 1), for `rows` of the matrix."""

    mu: NDArray
    variance: NDArray
    w: NDArray
    layout: Layout
    rows: Any = None

    def hermite_means(self, least: NDArray, count: int) -> tuple[NDArray, NDArray]:
        arguments = self.rows, self.variance[self.rows], least, root_factorials(count)
        scale, means = _compiled("cumulants", "hermite_means")(
            *self._with_series(count), *arguments
        )
        return scale, means.T

    def hermite_slopes(self, scale: NDArray, means: NDArray, d_means: NDArray, weights: Any) -> Any:
        """With the nodes held still, bₖ multiplies the means' generating function by exp(bₖtᵏ)."""
        count = means.shape[1]
        roots = root_factorials(count)[:, None]
        series, d_series = np.ascontiguousarray(means.T / roots), d_means.T * roots
        d_b = np.array(
            [np.einsum("nr,nr->r", d_series[k:], series[: count - k]) for k in range(count)]
        )
        arguments = *self._with_series(count), self.rows, scale, d_b * weights
        d_w = _compiled("cumulants", "pull_back")(*arguments) / (1 - self.layout.rates)
        return Slopes(d_b[1] / scale, d_b[2] / (2 * scale**2), d_w)

    def bounds(self) -> tuple[NDArray, NDArray]:
        found = _compiled("characteristic", "bounds")(self._matrix(), self.rows)
        variance = self.variance[self.rows]
        return np.where(variance[:, None] > 0, np.inf, found[:, :2]), found[:, 2] + variance

    def transform(self, tilt: Any, spacing: Any, origin: Any, count: int) -> tuple[Any, Any]:
        variance, phi = self.variance[self.rows], np.empty((len(tilt), count), complex)
        arguments = self.rows, tilt, spacing, origin - variance * tilt, phi, np.empty(0)
        log_mean = _compiled("characteristic", "sweep")(self._matrix(), *arguments)
        if variance.any():
            phi *= np.exp(-variance[:, None] * np.outer(spacing, np.arange(count)) ** 2 / 2)
        return phi, log_mean + variance * tilt**2 / 2

    def fourier_slopes(self, tilt: NDArray, spacing: NDArray, d_log: NDArray, weights: Any) -> Any:
        """With the grid held still, μ multiplies M(s) by exp(sμ), and a variance by exp(vs²/2)."""
        s = tilt[:, None] + 1j * np.outer(spacing, np.arange(d_log.shape[1]))
        slopes, d_jumps = d_log * s, np.zeros(len(self.w))
        if len(d_jumps):
            arguments = self.rows, tilt, spacing, tilt, slopes * weights[:, None], d_jumps
            _compiled("characteristic", "sweep")(self._matrix(), *arguments)
        d_w = d_jumps / (1 - self.layout.rates)
        return Slopes(slopes.real.sum(axis=1), (slopes * s).real.sum(axis=1) / 2, d_w)

    def _with_series(self, count: int) -> tuple[Any, Any]:
        return self._matrix(), _series(self.layout.rates.tobytes(), count)

    def _matrix(self) -> tuple[NDArray, ...]:
        values, columns, starts, _, rates, _ = self.layout
        arrays = values, columns, starts, rates, self.w / (1 - rates)
        # numba compiles anew for each mix of writable and read-only arrays.
        views = tuple(array.view() for array in arrays)
        for view in views:
            view.flags.writeable = False
        return views


class Slopes(NamedTuple):
    """Of one predictor: each row's derivatives, and the gradient of the rows' weighted sum."""

    d_mu: NDArray
    d_variance: NDArray
    d_w: NDArray


class Expectation(NamedTuple):
    value: NDArray
    inexact: NDArray  # the rows that are not known to be within the tolerance
    slopes: list[Slopes]


def expect(
    g: Function,
    predictors: Sequence[CompiledNoise],
    row_weights: NDArray | None = None,
    visit: Callable[..., None] | None = None,
    *,
    pooled: bool = False,
    is_watched: bool = False,
) -> Expectation:
    """E g in each row. With `row_weights` it finds the slopes too.

    ``visit(rows, weights, *nodes)`` is shown the final rule of every row, with which the caller
    can average the derivatives of g in its other parameters. A row in which g is not finite over
    the whole range gets −inf. For a caller that reads only the rows' sum, `pooled` lets them share
    their tolerance, which spares refining the last few. If `is_watched`, g takes ``watch=``,
    and calls it with some of the rows and the log of each component of a mixture.
    """
    with np.errstate(all="ignore"):
        return _Refinement(g, predictors, row_weights, visit, pooled, is_watched).run()


@dataclass
class _Refinement:
    """One call of `expect`, with its arguments."""

    g: Function
    predictors: Sequence[CompiledNoise]
    row_weights: Any
    visit: Callable[..., None] | None
    pooled: bool
    is_watched: bool

    def run(self) -> Expectation:
        n_rows, n_predictors = len(self.predictors[0].mu), len(self.predictors)
        at_mu = self._values(np.arange(n_rows), [np.zeros((n_rows, 1))] * n_predictors)
        self._centre = at_mu.reshape(n_rows)
        slopes = [
            Slopes(np.zeros(n_rows), np.zeros(n_rows), np.zeros(len(p.w))) for p in self.predictors
        ]
        self._result = Expectation(np.full(n_rows, -np.inf), np.isfinite(self._centre), slopes)
        self._spans: list[Span] = []
        levels = np.zeros((n_rows, n_predictors), int)
        pending = np.ones(n_rows, bool)
        while pending.any():
            ranks: Any = np.ravel_multi_index(tuple(levels.T), [len(LEVELS)] * levels.shape[1])
            rows = np.flatnonzero(pending & (ranks == ranks[pending].min()))
            current = levels[rows[0]].copy()
            if not self._spans and LEVELS[current].max() > MOST_HERMITE:
                pending[pending] = self._survey(np.flatnonzero(pending))
                continue
            for some in _chunks(rows, LEVELS[current].prod()):
                refine = self._attempt(some, current)
                levels[some] += refine
                pending[some] = refine.any(axis=1)
        return self._result

    def _survey(self, rows: NDArray) -> NDArray:
        """Find the ranges of these rows, and say which of them have one."""
        bounds = [replace(predictor, rows=rows).bounds() for predictor in self.predictors]
        for k, bound in enumerate(bounds):
            change = partial(change_along, np, partial(self._changes, rows), bounds, k)
            self._spans.append(Span(*np.empty((2, len(self._centre), 2))))
            self._spans[k].reach[rows], self._spans[k].growth[rows] = survey(np, change, *bound)
        return np.all([np.isfinite(span.reach[rows]).all(axis=1) for span in self._spans], axis=0)

    def _attempt(self, rows: NDArray, levels: NDArray) -> NDArray:
        """Keep the rows that these levels settle. For the rest, say which predictors need more."""
        rules = [self._rule(k, rows, level) for k, level in enumerate(levels)]
        hidden = np.zeros((len(rows), len(rules)), bool)

        def watch(some: Any, log: NDArray) -> None:
            if log.ndim:
                hidden[some] |= hides_peak(np, rules, log)

        watching = {"watch": watch} if self.is_watched else {}
        changes = self._changes(rows, [rule.nodes for rule in rules], **watching)
        value, shares, slopes = integrate(np, rules, changes, self._centre[rows], hidden)
        fails = shares > (_most_in_pool(shares) if self.pooled else 1)
        sizes = np.append(LEVELS, np.inf)[levels + fails].prod(axis=1)
        refine = fails & (sizes <= MOST_NODES)[:, None]

        settled = ~refine.any(axis=1) & np.isfinite(value)
        done = rows[settled]
        self._result.value[done], self._result.inexact[done] = value[settled], fails[settled].any(1)
        if self.row_weights is not None and done.size:
            for k, rule in enumerate(rules):
                self._differentiate(k, rule, slopes[k][settled], done, settled)
            if self.visit:
                joint = reduce(np.multiply, crossed([rule.weights()[settled] for rule in rules]))
                self.visit(done, joint, *self._nodes(done, [r.nodes[settled] for r in rules]))
        return refine

    def _rule(self, k: int, rows: NDArray, level: int) -> Rule:
        predictor = replace(self.predictors[k], rows=rows)
        least = least_width(predictor.mu[rows], level)
        if LEVELS[level] <= MOST_HERMITE:
            return HermiteRule(np, predictor, int(LEVELS[level]), least)
        span = Span(*(values[rows] for values in self._spans[k]))
        return FourierRule(np, predictor, span, Level(int(LEVELS[level])), least)

    def _differentiate(self, k: int, rule: Rule, slopes: NDArray, rows: NDArray, kept: Any) -> None:
        predictor, weights = replace(self.predictors[k], rows=rows), self.row_weights[rows]
        if isinstance(rule, HermiteRule):
            parts = [predictor.hermite_slopes(rule.scale[kept], rule.means[kept], slopes, weights)]
        else:
            parts = [
                predictor.fourier_slopes(
                    tilt[kept], rule.spacing[kept], slopes * phi[kept], weights
                )
                for tilt, phi in rule.parts
            ]
        found = self._result.slopes[k]
        for part in parts:
            found.d_mu[rows] += part.d_mu
            found.d_variance[rows] += part.d_variance
            found.d_w[:] += part.d_w

    def _changes(self, rows: NDArray, offsets: Sequence[NDArray], **options: Any) -> NDArray:
        centre = self._centre[rows].reshape(-1, *[1] * len(offsets))
        return self._values(rows, offsets, **options) - centre

    def _nodes(self, rows: NDArray, offsets: Sequence[NDArray]) -> list[NDArray]:
        pairs = zip(self.predictors, offsets, strict=True)
        return crossed([predictor.mu[rows, None] + offset for predictor, offset in pairs])

    def _values(self, rows: NDArray, offsets: Sequence[NDArray], **options: Any) -> NDArray:
        shape = len(rows), *(offset.shape[1] for offset in offsets)
        return np.broadcast_to(self.g(rows, *self._nodes(rows, offsets), **options), shape)


def _most_in_pool(shares: NDArray) -> float:
    """The largest share that can pass, if those that pass may add up to 1 apiece."""
    if shares.sum() <= shares.size:
        return np.inf
    ordered = np.sort(shares, axis=None)
    return ordered[ordered.cumsum() <= shares.size].max(initial=1)


def _chunks(rows: NDArray, nodes: int) -> Iterator[NDArray]:
    step = max(8, _VALUES_AT_ONCE // nodes)
    return (rows[start : start + step] for start in range(0, len(rows), step))


@lru_cache(maxsize=16)
def _series(rates: bytes, count: int) -> tuple[NDArray, NDArray]:
    """The cumulants' coefficients at each distinct rate, and which of those each column has."""
    distinct, kinds = np.unique(np.frombuffer(rates), return_inverse=True)
    return Bernoulli().cumulant_series(distinct, count), kinds.astype(np.int32)


def _compiled(module: str, name: str) -> Any:
    # Imported here because numba is slow to load, and the normal family never needs it.
    function = getattr(import_module(f"bayesdrop._kernel.numba.{module}"), name)
    if function.overloads:
        return function
    return waiting("Compiling the quadrature, once for this installation")(function)
