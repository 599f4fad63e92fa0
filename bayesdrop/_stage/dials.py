"""A route's knobs as one vector, with its prior, and the calibration that each vector stands for.

The vector holds each node's γ, the levels, the log spacings, the shifts, and the log spread.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._stage.calibration import Calibration, Draws, Move, gain_for
from bayesdrop._stage.route import Knobs, Rows, log_densities
from bayesdrop._stage.weights import FEWEST_DRAWS, draws_for, thinned

_LEVEL_SD = 3.0  # as a multiple of what a gain of 1 adds to the predictor
_SHIFT_SD, _SPACING_SD, _SPREAD_SD = 5.0, 1.0, 1.5
_FULL_EFFECT = 0.1  # nats a row; where the masks cost less, those three priors are narrower
_FURTHEST = 25.0


class Dials:
    """`rows` are the fit's own. Given a `level_unit`, the levels' prior ignores the rates."""

    def __init__(
        self, knobs: Knobs, rows: Sequence[Rows], draws: Draws, level_unit: float | None = None
    ) -> None:
        self.knobs, self._rows = knobs, rows
        self.centre, self._few = mean_draw(draws), thinned(draws, FEWEST_DRAWS)
        self._rates = np.array([node.rate for node in knobs.nodes.values()])
        plain = self._predictors(self._few, {})
        self.can_spread = any(h.size and len(h) > 1 for h in plain)
        self._draws, self.narrowing = draws, 1.0  # of the likelihood, which the spread follows
        additions = {name: self._addition(name, self._few, plain) for name in knobs.nodes}
        self._noise = _covariance([_flat(plain)[:, self._counts > 0], *additions.values()])
        self._followings = [self._following(name) for name in knobs.nodes]
        total = sum(additions.values(), np.zeros(()))
        counts = self._counts[self._counts > 0]
        unit = (
            np.sqrt(np.mean(total**2 @ counts) / counts.sum()) if total.ndim and total.size else 0.0
        )
        self._level_unit = _LEVEL_SD * unit if level_unit is None else level_unit
        sizes = [len(each) for each in (knobs.nodes, knobs.levels, knobs.spacings, knobs.shifts)]
        self._cuts, self.size = np.cumsum(sizes), sum(sizes) + 1
        self.is_shift = (np.arange(self.size) >= self._cuts[2]) & (
            np.arange(self.size) < self._cuts[3]
        )
        self.is_spread = np.arange(self.size) == self.size - 1
        effect = self._effect_of_masks() if knobs.nodes and not knobs.is_noise_inflated else 1.0
        sds = [1.0, 1.0, _SPACING_SD * effect, _SHIFT_SD * effect, _SPREAD_SD * effect]
        self._sds = np.repeat(sds, [*sizes, 1])
        self.bounds = np.full(self.size, -_FURTHEST), np.where(self.is_spread, 0.0, _FURTHEST)

    def log_prior(self, point: NDArray) -> float:
        return -np.sum((point / self._sds) ** 2) / 2

    def amounts(self, point: NDArray) -> NDArray:
        """Of each of the `units` after the first."""
        powers, levels, spacings, _, _ = np.split(point, self._cuts)
        gains = gain_for((1 - self._rates) ** -powers, self._rates)
        return np.r_[gains, self._level_unit * levels, np.expm1(spacings)]

    @property
    def units(self) -> list[Calibration]:
        """The given calibration, and then one unit of each dial that the predictor may feel."""
        size = self._cuts[2]
        return [self._of_amounts(amounts) for amounts in np.eye(size + 1, size, -1)]

    def calibration(self, point: NDArray, only: Collection[str] | None = None) -> Calibration:
        """Its moves may be `only` those of some variables."""
        found = self._of_amounts(self.amounts(point), only)
        steps = zip(self.knobs.shifts.items(), point[self._cuts[2] : -1].tolist(), strict=True)
        shifts = {name: shift._replace(by=by) for (name, shift), by in steps}
        spread = found.spread * self._usual_spread(point) * float(np.exp(point[-1]))
        names = self.knobs.spread_variables
        return replace(
            found, shifts={**found.shifts, **shifts}, spread=spread, spread_variables=names
        )

    @property
    def fitted_score(self) -> float:
        """A row's mean log-likelihood in the fit."""
        expected = np.hstack([each.expected(self._few).mean(axis=0) for each in self._rows])
        counts = np.concatenate([each.counts for each in self._rows])
        return float(np.average(expected[counts > 0], weights=counts[counts > 0]))

    def noise_share(self, name: str) -> float:
        """Of a node's variance over draws and rows, the share that is the posterior's noise."""
        draws = thinned(self._draws, draws_for(len(self._counts)))
        addition = self._addition(name, draws, self._predictors(draws, {}))
        if len(addition) < 2 or not addition.size or not addition.var():
            return 0.0
        return float(min(addition.var(axis=0, ddof=1).mean() / addition.var(), 1.0))

    def _usual_spread(self, point: NDArray) -> float:
        """At the rate 1 − p, a posterior's variance is about p times what it should be.

        A gain of 1/p makes it 1/p times that, so the right one is the two's geometric mean.
        """
        amounts = np.r_[1.0, self.amounts(point)[: len(self._rates)]]
        plain, gained = self._noise[0, 0], amounts @ self._noise @ amounts
        return self.narrowing * (float(plain / gained) ** 0.25 if gained > plain > 0 else 1.0)

    def _of_amounts(self, amounts: NDArray, only: Collection[str] | None = None) -> Calibration:
        knobs, given = self.knobs, self.knobs.given
        gains, _, spacings = np.split(amounts, self._cuts[:2])
        moves = [given.moves, *self._followings, *knobs.levels]
        total = _combined(moves, np.r_[1.0, amounts[: self._cuts[1]]], only)
        factors = dict(zip(knobs.spacings, (1 + spacings).tolist(), strict=True))
        return replace(
            given,
            gains={**given.gains, **dict(zip(knobs.nodes, gains.tolist(), strict=True))},
            moves=total,
            spacings={**given.spacings, **factors},
        )

    def _predictors(self, draws: Draws, gains: Any) -> list[NDArray]:
        return [each.predictor(draws, gains) for each in self._rows]

    def _addition(self, name: str, draws: Draws, plain: list[NDArray]) -> NDArray:
        """What a gain of 1 adds to the predictors."""
        addition = _flat(self._predictors(draws, {name: 1.0})) - _flat(plain)
        return addition[:, self._counts > 0]

    def _following(self, name: str) -> Move:
        """The unmasked coefficients took up part of what a gain adds, and so must give it back.

        Features keep what group dropout gave them, since that is what predicts new groups.
        """
        knobs = self.knobs
        moves = [*knobs.levels, *(() if knobs.nodes[name].has_groups else knobs.followers)]
        if not moves:
            return {}
        base = self.centre if knobs.spread_variables else self._few
        plain = _flat(self._predictors(base, {}))
        addition = (_flat(self._predictors(base, {name: 1.0})) - plain).mean(axis=0)
        first = {key: values[:1] for key, values in base.items()}
        moved = (Calibration(moves=move).moved(first) for move in moves)
        columns = np.vstack([_flat(self._predictors(each, {})) - plain[0] for each in moved])
        roots = np.sqrt(self._counts)
        sizes = np.maximum(np.linalg.norm(columns, axis=1), 1e-300)
        amounts = np.linalg.lstsq((columns * roots).T / sizes, addition * roots, 1e-8)[0] / sizes
        return _combined(moves, -amounts)

    @cached_property
    def _counts(self) -> NDArray:
        """Of each element of the flat predictors."""
        outputs = (h.shape[2] for h in self._predictors(self.centre, {}))
        return np.concatenate(
            [r.counts.repeat(k) for r, k in zip(self._rows, outputs, strict=True)]
        )

    def _effect_of_masks(self) -> float:
        """From 0 to 1, by how far they change a row's log-likelihood on average."""
        few = thinned(self._few, 5)
        with np.errstate(all="ignore"):
            gaps = [log_densities(r, few, Calibration()) - r.expected(few) for r in self._rows]
        counts = np.concatenate([each.counts for each in self._rows])
        gap = np.average(np.fmin(np.abs(np.hstack(gaps)), 1.0).mean(axis=0), weights=counts)
        return float(np.clip(gap / _FULL_EFFECT, 1e-6, 1.0))


def mean_draw(draws: Draws) -> dict[str, NDArray]:
    """A discrete variable has no mean that it could take, and keeps its first draw."""
    return {
        name: values.mean(axis=0, keepdims=True) if values.dtype.kind == "f" else values[:1]
        for name, values in draws.items()
    }


def _flat(predictors: Sequence[NDArray]) -> NDArray:
    return np.hstack([h.reshape(len(h), h[0].size) for h in predictors])


def _covariance(parts: Sequence[NDArray]) -> NDArray:
    """Between arrays of (draws, rows): over the draws, and summed over the rows."""
    centred = np.array([(part - part.mean(axis=0)).ravel() for part in parts])
    return centred @ centred.T


def _combined(moves: Sequence[Move], amounts: NDArray, only: Any = None) -> dict[str, Any]:
    total: dict[str, Any] = {}
    for move, amount in zip(moves, amounts, strict=True):
        for name in move if only is None else move.keys() & only:
            total[name] = total.get(name, 0.0) + amount * np.asarray(move[name])
    return total
