"""A cheap stand-in ℓ* for the dropout posterior's log density ℓ, and the correction for it.

A move from θ to θ′ that is reversible under ℓ* follows ℓ once it is accepted with probability
min(1, exp Δ), where Δ = [ℓ(θ′) − ℓ*(θ′)] − [ℓ(θ) − ℓ*(θ)].
"""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from bayesdrop._graph.density import DensityTerm
from bayesdrop._graph.expectations.kernel_op import RowMeans
from bayesdrop._graph.plan import Plan, expected_logp
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._numerics.penalty import Correction
from bayesdrop.exceptions import UnsupportedModelError

# Independent batches of masks in a sampled correction: enough to estimate its variance.
BATCHES = 16
_TILT_POINTS = 16
_MOST_MASK_ELEMENTS = 2**22


def surrogate_density(target: FlatDensity) -> FlatDensity:
    """A normal predictor for each costly term that has one, and a few fixed masks for the rest."""
    plan = target.plan
    cheap = Plan(plan.density, {term.name: _cheap(plan, term) for term in plan.density.terms})
    return target if cheap.expectations == plan.expectations else FlatDensity(cheap)


def _cheap(plan: Plan, term: DensityTerm) -> str:
    if term in plan.costly_terms:
        return "rough"
    if term in plan.terms_by("exact") and term not in plan.terms_using(RowMeans):
        return "exact"
    with suppress(UnsupportedModelError):
        expected_logp(term, "gaussian")
        return "gaussian"
    return "monte_carlo"


class Surrogate:
    """ℓ* for one chain: `base` under fixed masks, plus a linear tilt towards `target`."""

    def __init__(self, base: FlatDensity, target: FlatDensity, rng: np.random.Generator) -> None:
        self.target, self._rng = target, rng
        self.use(base, 4 if base.sampled and base.sampled.per_row else 64)

    def use(self, base: FlatDensity, count: int) -> None:
        """Start again, untilted, from `base` under `count` masks."""
        self.base, self.count = base, count
        self._untilted = base.under(base.draw_masks(self._rng, count))
        self.tilt, self.centre = np.zeros(base.size), np.zeros(base.size)
        self._known: dict[bytes, NDArray] = {}

    @property
    def is_exact(self) -> bool:
        return self.base is self.target and not self.target.sampled and not self.tilt.any()

    def __call__(self, point: NDArray) -> tuple[float, NDArray]:
        value, gradient = self._untilted(point)
        return value + self.tilt @ (point - self.centre), gradient + self.tilt

    def fit_tilt(self, points: list[NDArray], count: int) -> None:
        """Tilt by the average gradient of ℓ − ℓ* over `points`, as far as its values bear out.

        They do not where the posterior is too wide for ℓ − ℓ* to be linear, as in a network.
        """
        if self.is_exact:
            return
        chosen = np.array(points[:: max(1, len(points) // _TILT_POINTS)])
        count = self.target.affordable(_MOST_MASK_ELEMENTS, BATCHES * count)
        values, gradients = map(np.array, zip(*map(self._untilted, chosen), strict=True))
        own = [self.target.under(self.target.draw_masks(self._rng, count))(x) for x in chosen]
        levels, slopes = map(np.array, zip(*own, strict=True))
        slope = np.mean(slopes - gradients, axis=0)
        if self.target.sampled:  # Values can be compared only under the same masks.
            masks = self.target.draw_masks(self._rng, count)
            levels = np.array([self.target.estimates(x, masks).mean() for x in chosen])
        found = np.diff(levels - values)
        promised = np.diff(chosen @ slope)
        if np.isfinite(found @ promised) and promised.any():
            self.tilt = slope * np.clip(found @ promised / (promised @ promised), 0, 1)
            self.centre = chosen.mean(axis=0)

    def correction(self, old: NDArray, new: NDArray, count: int) -> Correction:
        """Δ = [ℓ(new) − ℓ*(new)] − [ℓ(old) − ℓ*(old)], on batches of `count` fresh masks."""
        if self.is_exact or np.array_equal(old, new):
            return Correction(0.0)
        with np.errstate(invalid="ignore"):
            rise = (
                self._sampled_rise(old, new, count) if self.target.sampled else self._rise(old, new)
            )
            return Correction.from_estimates(rise - (self(new)[0] - self(old)[0]))

    def _rise(self, old: NDArray, new: NDArray) -> NDArray:
        before = self._known.get(old.tobytes())
        before = self.target.estimates(old, []) if before is None else before
        after = self.target.estimates(new, [])
        self._known = {old.tobytes(): before, new.tobytes(): after}
        return after - before

    def _sampled_rise(self, old: NDArray, new: NDArray, count: int) -> NDArray:
        at_once = self.target.affordable(_MOST_MASK_ELEMENTS // count, BATCHES)
        rises = []
        for _ in range(BATCHES // at_once):
            masks = self.target.draw_masks(self._rng, count, at_once)
            rise = self.target.estimates(new, masks) - self.target.estimates(old, masks)
            rises.append(rise.reshape(at_once, -1).mean(axis=1))
        return np.concatenate(rises)
