"""A predictor as a sum of blocks: the features, the effects of each factor, and an offset.

    h = intercept + center·w + (X − center)·w̃ + Σ effect̃[group] + offset

A tilde marks a thinned value, such as w̃ = w·m/p for a mask m that keeps with probability p.
"""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Shapes
from bayesdrop._regression.design import Design

# Draws of each variable, along the first axis.
type Variables = dict[str, NDArray]


@dataclass(frozen=True, kw_only=True)
class Block:
    """Coefficients with one dropout rate and one scale of their normal prior.

    As it stands it has none, and its `values` are added to h: that is an offset.
    """

    name: str
    labels: Any = ()  # one for each coefficient
    values: Any = None  # one for each row
    rate: float = 0.0
    scale: float = 1.0

    @property
    def rates(self) -> NDArray:
        """Of each coefficient."""
        return np.full(len(self.labels), self.rate)

    def shapes(self) -> Shapes:
        """Its variables in the posterior, the coefficients first."""
        return {}

    def prior_sd(self, unit: Any) -> NDArray:
        """Of each coefficient, where `unit` is a large change in the predictor."""
        return np.full(len(self.labels), self.scale * unit)

    def appended_to(self, design: Design) -> Design:
        return design

    def term(self, draws: Variables, dropout: bool, rng: np.random.Generator) -> tuple[Any, Any]:
        """Its share of h, as (draws, rows): what was fitted, and what new groups add to that."""
        return self.values, 0.0

    def _thinning(self, rates: Any, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray:
        return (rng.random(shape) >= rates) / (1 - rates)


@dataclass(frozen=True, kw_only=True)
class Features(Block):
    design: Design
    name: str = "feature"
    standardised: bool = True  # whether `scale` is per unit of each column, or in the data's own
    never_drop: tuple[int, ...] = ()  # the places of the columns that keep rate 0
    prior: str = "normal"  # or "sparse"; "auto" until a search has settled it
    relative: NDArray | None = None  # each column's multiple of `scale`, if they differ
    noise: float | None = None  # the factor by which folds correct the leave-one-out variance

    @property
    def rates(self) -> NDArray:
        rates = super().rates
        rates[list(self.never_drop)] = 0.0
        return rates

    def shapes(self) -> Shapes:
        return {"w": {self.name: self.labels}, "intercept": {}}

    def prior_sd(self, unit: Any) -> NDArray:
        sd = super().prior_sd(unit / self.design.scale if self.standardised else 1.0)
        return sd if self.relative is None else sd * self.relative

    def term(self, draws: Variables, dropout: bool, rng: np.random.Generator) -> tuple[Any, Any]:
        design, w = self.design, np.moveaxis(draws["w"], 0, 1)
        level = draws["intercept"] + np.tensordot(design.center, w, 1)
        if dropout and self.rate:  # Each draw gets one mask, shared by all rows.
            rates = design.by_entry(self.rates)[:, None]
            mask = self._thinning(rates, (len(rates), w.shape[1]), rng)[design.entries]
            w = w * (mask if w.ndim == 2 else mask[..., None])
        flat = np.ascontiguousarray(w).reshape(len(w), -1)
        h = design.rows.join(lambda Z: Z @ flat).reshape(design.shape[0], *w.shape[1:])
        h += level
        return np.ascontiguousarray(np.moveaxis(h, 0, 1)), 0.0


class Factor(Block):
    """A varying intercept. `values` are places among the `labels`, or past them for new groups.

    The model gives the effects' sd a prior, and `scale` is a value of that sd: in the conjugate
    family as a multiple of σ.
    """

    effect = property(lambda self: f"{self.name}_effect")
    sd = property(lambda self: f"{self.name}_sd")

    def shapes(self) -> Shapes:
        return {self.effect: {self.name: self.labels}, self.sd: {}}

    def appended_to(self, design: Design) -> Design:
        return design.with_groups(self.values, len(self.labels))

    def term(self, draws: Variables, dropout: bool, rng: np.random.Generator) -> tuple[Any, Any]:
        fitted, places = draws[self.effect], self.values
        count, known = fitted.shape
        new = rng.standard_normal((count, max(places.max(initial=0) + 1 - known, 0)))
        effects = np.hstack([fitted, draws[self.sd][:, None] * new])
        if dropout and self.rate:
            effects *= self._thinning(self.rate, effects.shape, rng)
        by_row = effects[:, places]
        return by_row * (places < known), by_row * (places >= known) if new.size else 0.0


class Predictor(tuple[Block, ...]):
    """The blocks, of which the features come first."""

    @property
    def features(self) -> Features:
        return self[0]  # type: ignore[return-value]

    @property
    def factors(self) -> list[Factor]:
        return [block for block in self if isinstance(block, Factor)]

    @property
    def places(self) -> list[slice]:
        """Of each block's coefficients in θ, which starts with the predictor at the mean row."""
        ends = accumulate((len(block.labels) for block in self), initial=1)
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def rates(self) -> NDArray:
        """Of each column of `design`."""
        return np.concatenate([block.rates for block in self])

    @property
    def odds(self) -> NDArray:
        """The variance of each column's m/p."""
        return self.rates / (1 - self.rates)

    def design(self) -> Design:
        """The columns of all the blocks, side by side."""
        return reduce(lambda design, block: block.appended_to(design), self, self.features.design)

    def with_scales(self, scales: Any) -> Self:
        """One for each factor."""
        factors = (replace(b, scale=s) for b, s in zip(self.factors, scales, strict=True))
        return type(self)(next(factors) if isinstance(b, Factor) else b for b in self)

    def changed(self, place: int, **changes: Any) -> Self:
        return type(self)(replace(b, **changes) if k == place else b for k, b in enumerate(self))
