"""Fitting the calibration of any route, to rows that are left out. It maximises

    Σᵢ log Σₛ wₛᵢ q(yᵢ | θₛ; gains, level, shifts, spread)  +  the log priors.

The weights wₛᵢ leave row i out of the fit. Where they are unreliable, the draws come from fits to
folds instead, and are scored on the rows that each fold holds out.

A node's highest rate f gets the factor (1 − f)^(−γ), with γ ~ N(0, 1). The other priors narrow as
the masks matter less, so that every correction fades with the rate.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._numerics.scoring_method import Objective, peak
from bayesdrop._numerics.waiting import waiting
from bayesdrop._stage.calibration import Calibration, Draws, deviations, gain_factor, gain_for
from bayesdrop._stage.dials import Dials, mean_draw
from bayesdrop._stage.route import Route, Rows, log_densities
from bayesdrop._stage.weights import FEWEST_DRAWS, by_weights, draws_for, effective_share, thinned

_MOST_ROWS = 2000  # These fix a scale to within 2%, and so coverage to within a point.
_MEAN_DRAWS = 1000
_LEVEL_DRAWS = 8
_WORTHWHILE = 1.5  # nats that a spread other than the usual must gain, as little pins it down
_PRIOR_SLACK = 4.0  # nats by which the model's own prior may fall before it is heeded
_NOISE_MATTERS = 0.25  # the effective share of draws, below which the predictor sets the width
_TOO_WIDE = (
    "the predictor's own uncertainty sets their width, and the model has no linear predictor whose "
    "spread could be corrected. A lower rate or a narrower prior would help."
)


class HeldOut(NamedTuple):
    """Draws that stand for a fit without these rows."""

    rows: Rows
    draws: Draws
    log_weights: Any  # by draw and row, or one for all; a row's sum to 1
    more: Draws | None = None  # further draws of the same fit, for the mean of its predictor


@waiting("Calibrating the predictions")
def calibrate(route: Route, draws: Draws) -> Calibration:
    knobs = route.knobs
    if not (knobs.nodes or knobs.shifts):
        return knobs.given
    rows = route.rows(_MOST_ROWS)
    parts = None if knobs.has_seen_rows else weighted(rows, draws)
    if parts is not None:
        found = fit_calibration(route, draws, parts, "leave-one-out")
    else:
        parts = folded(route.folds(draws, _MOST_ROWS))
        found = fit_calibration(route, draws, parts, "folds")
    if knobs.levels and _size(every := route.rows(np.inf)) > _size(rows):
        found = _balanced(route, every, draws, found)
    if _length(draws) < FEWEST_DRAWS:
        return replace(found, doubt=f"they are corrected on fewer than {FEWEST_DRAWS} draws.")
    return found


def weighted(rows: Sequence[Rows], draws: Draws) -> list[HeldOut] | None:
    """None if the weights are unreliable."""
    few, more = thinned(draws, draws_for(_size(rows))), thinned(draws, _MEAN_DRAWS)
    expected = np.hstack([each.expected(few) for each in rows])
    log_weights = by_weights(expected, np.concatenate([each.removed for each in rows]))
    if log_weights is None:
        return None
    ends = np.cumsum([len(each.counts) for each in rows])
    pairs = zip(rows, np.split(log_weights, ends[:-1], axis=1), strict=True)
    return [HeldOut(each, few, own, more) for each, own in pairs]


def folded(folds: Iterable[tuple[Rows, Draws]]) -> list[HeldOut]:
    folds = list(folds)
    count = draws_for(_size([rows for rows, _ in folds]))
    return [
        HeldOut(rows, thinned(draws, count), -np.log(min(count, _length(draws))), draws)
        for rows, draws in folds
    ]


def fit_calibration(
    route: Route, draws: Draws, parts: Sequence[HeldOut], source: str
) -> Calibration:
    """`draws` are those that it will be applied to."""
    dials = Dials(route.knobs, route.rows(_MOST_ROWS), draws)
    scorers = [_Scorer(part, dials) for part in parts]
    counts = np.concatenate([part.rows.counts for part in parts])

    def scores(point: NDArray) -> NDArray:
        return np.concatenate([_log_sum(scorer.terms(point)) for scorer in scorers])

    objective = Objective(scores, counts, dials.log_prior, *dials.bounds)
    point = _best_point(objective, dials)

    def model_prior(point: NDArray) -> float:
        return _log_prior_at_mean(route, dials.centre, dials.calibration(point))

    typical = np.mean(route.log_prior(thinned(draws, FEWEST_DRAWS), {}))
    if not model_prior(point) > min(typical, model_prior(0 * point)) - _PRIOR_SLACK:
        heeding = objective._replace(log_prior=lambda at: dials.log_prior(at) + model_prior(at))
        point = _best_point(heeding, dials)

    found = dials.calibration(point)
    doubt = found.doubt
    if not (doubt or dials.can_spread):
        shares = np.concatenate([effective_share(scorer.terms(point)) for scorer in scorers])
        doubt = _TOO_WIDE if np.median(shares[counts > 0]) < _NOISE_MATTERS else ""
    gains = {name: _new_group_gain(found, name, dials) for name in found.gains}
    return replace(found, new_group_gains=gains, source=source, doubt=doubt)


def _best_point(objective: Objective, dials: Dials) -> NDArray:
    """This also sets the dials' `narrowing`."""
    dials.narrowing = 1.0
    point, value = peak(objective, np.zeros(dials.size), ~dials.is_spread)
    if not dials.can_spread:
        return point
    if dials.knobs.shifts and dials.knobs.nodes:
        # The masks widened the likelihood, and the posterior with it. The scores say how far.
        rise = np.average(objective.rows(point), weights=objective.counts) - dials.fitted_score
        dials.narrowing = float(np.exp(-np.fmax(rise, 0.0)))
        start = np.where(dials.is_shift, np.clip(point, -abs(rise), abs(rise)), point)
        narrowed, narrowed_value = peak(objective, start, ~dials.is_spread)
        if narrowed_value > value - _WORTHWHILE:
            point, value = narrowed, narrowed_value
        else:
            dials.narrowing = 1.0
    free, free_value = peak(objective, point, np.ones(dials.size, bool))
    return free if free_value > value + _WORTHWHILE else point


class _Scorer:
    """The predictor is affine in the dials, so each one's effect on it is found once."""

    def __init__(self, part: HeldOut, dials: Dials) -> None:
        self._part, self._dials = part, dials
        self._read = {name: part.draws[name] for name in part.rows.reads}
        plain, *others = (self._predictor(each) for each in dials.units)
        self._plain = plain
        self._was_finite: Any = None  # at the first point, where nothing has moved
        self._effects = np.array([other - plain for other in others]).reshape(
            len(others), *plain.shape
        )

    def _predictor(self, calibration: Calibration) -> NDArray:
        rows, draws, _, more = self._part
        h = rows.predictor(calibration.moved(draws), calibration.gains)
        if more is None or _length(more) <= _length(draws) or not h.size:
            return h
        # A gain would multiply the error in the mean of a few draws.
        return h - h.mean(axis=0) + _mean_predictor(rows, more, calibration, self._dials)

    def terms(self, point: NDArray) -> NDArray:
        """log wₛᵢ q(yᵢ | θₛ)."""
        calibration = self._dials.calibration(point, only=self._read)
        h = self._plain + np.tensordot(self._dials.amounts(point), self._effects, 1)
        if calibration.spread != 1:
            h += deviations(h, calibration.spread - 1, self._part.log_weights)
        with np.errstate(all="ignore"):
            found = self._part.rows.log_density(h, calibration.moved(self._read), calibration.gains)
        # One draw that the stage takes out of its support would spoil the row's predictions.
        if self._was_finite is None:
            self._was_finite = np.isfinite(found)
        found = np.where((self._was_finite & ~np.isfinite(found)).any(axis=0), -np.inf, found)
        return np.fmax(found, -1e100) + self._part.log_weights


def _mean_predictor(rows: Rows, draws: Draws, calibration: Calibration, dials: Dials) -> NDArray:
    if dials.knobs.spread_variables:  # It is affine in them.
        return rows.predictor(calibration.moved(mean_draw(draws)), calibration.gains)[0]
    count, total = _length(draws), np.zeros(())
    for start in range(0, count, step := draws_for(len(rows.counts))):
        some = {name: values[start : start + step] for name, values in draws.items()}
        total = total + rows.predictor(calibration.moved(some), calibration.gains).sum(axis=0)
    return total / count


def _log_prior_at_mean(route: Route, centre: Draws, calibration: Calibration) -> float:
    with np.errstate(all="ignore"):
        return float(
            np.fmax(route.log_prior(calibration.moved(centre), calibration.gains)[0], -1e100)
        )


def _new_group_gain(calibration: Calibration, name: str, dials: Dials) -> float:
    """At which a new group's effect varies as the seen groups' do, once those have the spread."""
    rate, has_groups = dials.knobs.nodes[name]
    if not has_groups:
        return calibration.gains[name]
    width = np.sqrt(1 + (calibration.spread**2 - 1) * dials.noise_share(name))
    return float(gain_for(width * gain_factor(calibration.gains[name], rate), rate))


def _balanced(route: Route, rows: Sequence[Rows], draws: Draws, found: Calibration) -> Calibration:
    """With the level set on all the rows, since a sample of them would miss their total."""
    few, centre = thinned(draws, _LEVEL_DRAWS), mean_draw(draws)
    for name in route.knobs.spread_variables:
        few[name] = few[name] - few[name].mean(axis=0) + centre[name]
    dials = Dials(replace(route.knobs, nodes={}, shifts={}, spacings=(), given=found), rows, few, 1)

    def scores(point: NDArray) -> NDArray:
        at = dials.calibration(point)
        with np.errstate(all="ignore"):
            densities = np.hstack([log_densities(each, few, at).mean(axis=0) for each in rows])
        return np.fmax(densities, -1e100)

    counts = np.concatenate([each.counts for each in rows])
    objective = Objective(scores, counts, dials.log_prior, *dials.bounds)
    point, _ = peak(objective, np.zeros(dials.size), ~dials.is_spread)
    return replace(found, moves=dials.calibration(point).moves)


def _size(rows: Sequence[Rows]) -> int:
    return sum(int(np.count_nonzero(each.counts)) for each in rows)


def _length(draws: Draws) -> int:
    return len(next(iter(draws.values())))


def _log_sum(terms: NDArray) -> NDArray:
    # Of finite terms, in a third of the time that SciPy's takes.
    top = terms.max(axis=0)
    return top + np.log(np.exp(terms - top).sum(axis=0))
