"""Choosing a block's rate, and with the features' rate their prior, by held-out log density.

A *path* holds every rate of the grid under one kind of prior, each at its best scale. Plain ridge
is the first point of the first path, and the search leaves it only for a clearly better score.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bayesdrop._numerics.folds import standard_error
from bayesdrop._regression.blocks import Predictor
from bayesdrop._regression.held_out import Folds, LeaveOneOut, Scored
from bayesdrop._regression.mode import fit_mode
from bayesdrop._regression.problem import Problem
from bayesdrop._regression.sparse_prior import HeavyTailed, first_scale

RATES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9)

_NARROWEST, _WIDEST = 2.0**-12, 2.0**12
_WORTH_A_STEP = 0.05  # nats; on a plateau the narrower prior is kept
# A lead is clear if it is this large, and is so many standard errors. The sparse prior has been
# tuned on the same folds twice over, and one in the columns' own units makes a fit depend on them.
_CLEAR_NATS = 2.0
_RATE_ERRORS, _SPARSE_ERRORS, _UNIT_ERRORS = 1.0, 1.5, 2.0
_HOPELESS_ERRORS = 4.0
# With this many rows for each feature, no prior can gain more than 0.005 nats a row.
_AMPLE_ROWS = 100
# Where most columns' scales are within this ratio, a prior in their own units is nothing new.
_ALIKE = 1.5
# Where the quartiles of their scales are further apart than this, they do not share a unit.
_UNRELATED = 10.0

type Path = list[Scored]
type Scorer = Callable[[Predictor, Scored], Scored]


def beats(one: Scored, other: Scored, errors: float = _RATE_ERRORS) -> bool:
    """Whether the first is ahead by more than noise."""
    if (gap := one.total - other.total) <= _CLEAR_NATS:
        return False
    error = standard_error(one.pointwise - other.pointwise, one.counts)
    return bool(gap > errors * error)


def best(path: Path) -> Scored:
    """Of scores that differ by rounding alone, the first."""
    top = max(scored.total for scored in path)
    return next((scored for scored in path if scored.total >= top - 1e-6), path[0])


def pick(path: Path) -> Scored:
    """The best, unless rate 0 is about as good."""
    return best(path) if path[0].predictor.features.rate or beats(best(path), path[0]) else path[0]


class Search:
    """`scorer` may be `folds`; the sparse prior needs those, as it learns from y."""

    def __init__(
        self,
        problem: Problem,
        scorer: Folds | LeaveOneOut,
        folds: Callable[[], Folds],
        tell: Callable[[str], None],
    ) -> None:
        self._problem, self.scorer, self._folds, self._tell = problem, scorer, folds, tell
        rows, columns = problem.response.weights.sum(), problem.design.shape[1]
        # Centred columns that can fit every training row take over from the intercept under a prior
        # wider than this. A held-out row is then minus the sum of the others, and scores falsely.
        interpolates = problem.family.conjugate and columns > 0.9 * scorer.fewest_trained
        self._widest = 3 * rows / np.sqrt(columns) if interpolates else _WIDEST

    def priors(self, predictor: Predictor, rates: Sequence[float]) -> Path:
        """The path of the features' rate under the kind of prior that wins."""
        features = predictor.features
        start = predictor.changed(0, prior="normal", rate=rates[0])
        if features.standardised:
            # Start where the prior still matters: under it the predictor's variance is about 1.
            width = min(len(features.labels), 256)
            start = start.changed(0, scale=2.0 ** -round(np.log2(width) / 2))
        if features.prior == "sparse":
            self.scorer = self._folds()
            return self.path(self._sparse(self.scorer(start))[0], 0, rates)
        first = self.scorer(start)
        first = self._tune(self.scorer, first, 2.0) if features.standardised else first
        path = self.path(first, 0, rates)
        rows, ridge = self._problem.response.weights.sum(), path[0]
        if not features.standardised or not 2 <= rows < _AMPLE_ROWS * len(features.labels):
            return path
        if (unscaled := _in_own_units(start)) is not None:
            self._tell("Trying a prior in the columns' own units")
            first = self._tune(self.scorer, self.scorer(unscaled), 2.0)
            if first.total > ridge.total:
                other = self.path(first, 0, rates)
                if beats(pick(other), ridge, _UNIT_ERRORS) and pick(other).total > pick(path).total:
                    path = other
        return self._or_sparse(ridge, path, rates) if features.prior == "auto" else path

    def path(self, first: Scored, place: int, rates: Sequence[float]) -> Path:
        """Each rate in the block at `place`, starting from the fits and the scale of `first`."""
        path: Path = []
        tunes, lead = place == 0 and first.predictor.features.standardised, 0.0
        for rate in rates:
            self._tell(f"Scoring the {'group ' * bool(place)}rate {rate:g}")
            scored = last = path[-1] if path else first
            if last.predictor[place].rate != rate:
                scored = self.scorer(last.predictor.changed(place, rate=rate), last)
            # More dropout wants a wider prior, if any. That is tried again once the score has
            # moved by as much as the narrower one led.
            lead -= abs(scored.total - last.total)
            if tunes and lead < 0 and not self._is_hopeless(scored, path):
                scored, lead = self._widen(scored)
            path.append(scored)
        if tunes and (top := best(path)) is not path[0]:
            path[path.index(top)] = self._tune(self.scorer, top, 0.5)
        return path

    @staticmethod
    def _is_hopeless(scored: Scored, path: Path) -> bool:
        return bool(path) and all(
            beats(best(path), each, _HOPELESS_ERRORS) for each in (path[-1], scored)
        )

    def _or_sparse(self, ridge: Scored, path: Path, rates: Sequence[float]) -> Path:
        scorer, folds, chosen = self.scorer, self._folds(), pick(path)
        ridge = ridge if scorer is folds else folds(ridge.predictor)
        if (trial := folds.on_first(ridge)) is not None:
            fold, ridge_there = trial
            if beats(ridge_there, self._law(fold, ridge_there)):
                return path
        first, promising = self._sparse(ridge, must_beat=True)
        if not promising:
            return path
        self.scorer = folds
        other = self.path(first, 0, rates)
        rival = chosen if scorer is folds else folds(chosen.predictor, ridge)
        if beats(pick(other), rival, _SPARSE_ERRORS):
            return other
        self.scorer = scorer
        return path

    def _sparse(self, ridge: Scored, must_beat: bool = False) -> tuple[Scored, bool]:
        """At the rate of `ridge`, with the scales that the best-scoring heavy-tailed law gives."""
        folds = self._folds()
        law = self._law(folds, ridge)
        if must_beat and not law.total > ridge.total:
            return law, False
        scales = np.mean([fit.scales for fit in law.fits], axis=0)
        density = HeavyTailed(folds.plain, law.predictor.with_scales(scales))
        predictor = law.predictor.changed(0, relative=density.relative(fit_mode(density).point))
        first = folds(predictor, law)
        return self._tune(folds, first, 1.0) if law.predictor.features.standardised else first, True

    def _law(self, folds: Folds, ridge: Scored) -> Scored:
        self._tell("Trying a sparse prior")
        start = ridge.predictor.changed(0, prior="sparse")
        if start.features.standardised:
            start = start.changed(
                0,
                scale=max(
                    first_scale(folds.plain.problem, start), min(start.features.scale / 4, 1.0)
                ),
            )
        law = folds.heavy_tailed(start, ridge)
        return self._tune(folds.heavy_tailed, law, 1.0) if start.features.standardised else law

    def with_noise(self, chosen: Scored) -> Predictor:
        """Leave-one-out cannot see a gain, and flatters scales that were fitted to every row.

        So the folds say by what factor its errors must be corrected.
        """
        if not self._problem.family.conjugate or (chosen.relative is None and chosen.gain == 1):
            return chosen.predictor
        flattered = self._folds().uncalibrated()(chosen.predictor, replace(chosen, relative=None))
        return chosen.predictor.changed(0, noise=float(chosen.error / flattered.error))

    def _tune(self, scorer: Scorer, start: Scored, step: float) -> Scored:
        """The features' best scale: by steps of this many doublings, and then by a parabola."""
        tried = {0.0: start}

        def total(doublings: float) -> float:
            scale = start.predictor.features.scale * 2.0**doublings
            if doublings not in tried and _NARROWEST <= scale <= self._widest:
                near = tried[min(tried, key=lambda other: abs(other - doublings))]
                tried[doublings] = scorer(start.predictor.changed(0, scale=scale), near)
            return tried[doublings].total if doublings in tried else -np.inf

        top = 0.0
        for side in (step, -step):
            while total(top + side) > total(top) + _WORTH_A_STEP:
                top += side
        below, here, above = (total(top + side) for side in (-step, 0.0, step))
        if 0 < (bend := 2 * here - below - above) < np.inf:
            shift = np.clip((above - below) / (2 * bend), -0.5, 0.5)
            vertex = top + round(4 * step * shift) / 4
            if bend * shift**2 / 2 > _WORTH_A_STEP and total(vertex) > here:
                top = vertex
        return tried[top]

    def _widen(self, top: Scored) -> tuple[Scored, float]:
        """Double the features' scale for as long as that pays; and what the last doubling lost."""
        while (scale := 2 * top.predictor.features.scale) <= self._widest:
            wider = self.scorer(top.predictor.changed(0, scale=scale), top)
            if not wider.total > top.total + _WORTH_A_STEP:
                return top, top.total - wider.total
            top = wider
        return top, np.inf


def _in_own_units(predictor: Predictor) -> Predictor | None:
    """With one prior sd for all the columns, as their given sizes may carry meaning."""
    scale = predictor.features.design.scale
    least, lower, typical, upper, most = np.quantile(scale, [0.05, 0.25, 0.5, 0.75, 0.95])
    if most < _ALIKE * least or upper > _UNRELATED * lower:
        return None
    return predictor.changed(0, relative=scale / typical)
