"""A predictor as a sum of blocks: the features, the effects of each factor, and an offset.

    h = intercept + center·w + (X − center)·w̃ + Σ effect̃[group] + offset

A tilde marks a thinned value, such as w̃ = w·m/p for a mask m that keeps with probability p.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Shapes
from bayesdrop._regression.design.matrix import Design

# Draws of each variable, along the first axis.
type Variables = dict[str, NDArray]


@dataclass(frozen=True, kw_only=True)
class Block:
    """A part of the predictor, as data alone: a `Setting` holds the rates and the prior.

    As it stands it has no coefficients, and its `values` are added to h: that is an offset.
    """

    name: str
    labels: Any = ()  # one for each coefficient
    values: Any = None  # one for each row

    def shapes(self) -> Shapes:
        """Its variables in the posterior, the coefficients first."""
        return {}

    def appended_to(self, design: Design) -> Design:
        return design

    def term(self, draws: Variables, rates: NDArray, rng: np.random.Generator) -> tuple[Any, Any]:
        """Its share of h, as (draws, rows): what was fitted, and what new groups add to that.

        Each draw gets one mask, at these rates of its coefficients, which all the rows share.
        """
        return self.values, 0.0


@dataclass(frozen=True, kw_only=True)
class Features(Block):
    design: Design
    name: str = "feature"
    never_drop: tuple[int, ...] = ()  # the places of the columns that a search leaves alone

    def shapes(self) -> Shapes:
        return {"w": {self.name: self.labels}, "intercept": {}}

    def term(self, draws: Variables, rates: NDArray, rng: np.random.Generator) -> tuple[Any, Any]:
        design, w = self.design, np.moveaxis(draws["w"], 0, 1)
        level = draws["intercept"] + np.tensordot(design.center, w, 1)
        if rates.any():
            rates = design.by_entry(rates)[:, None]
            mask = _thinning(rates, (len(rates), w.shape[1]), rng)[design.entries]
            w = w * (mask if w.ndim == 2 else mask[..., None])
        flat = np.ascontiguousarray(w).reshape(len(w), -1)
        h = design.rows.join(lambda Z: Z @ flat).reshape(design.shape[0], *w.shape[1:])
        h += level
        return np.ascontiguousarray(np.moveaxis(h, 0, 1)), 0.0


class Factor(Block):
    """A varying intercept. `values` are places among the `labels`, or past them for new groups."""

    effect = property(lambda self: f"{self.name}_effect")
    sd = property(lambda self: f"{self.name}_sd")

    def shapes(self) -> Shapes:
        return {self.effect: {self.name: self.labels}, self.sd: {}}

    def appended_to(self, design: Design) -> Design:
        return design.with_groups(self.values, len(self.labels))

    def term(self, draws: Variables, rates: NDArray, rng: np.random.Generator) -> tuple[Any, Any]:
        fitted, places = draws[self.effect], self.values
        count, known = fitted.shape
        new = rng.standard_normal((count, max(places.max(initial=0) + 1 - known, 0)))
        effects = np.hstack([fitted, draws[self.sd][:, None] * new])
        if rates.any():
            effects *= _thinning(rates[0], effects.shape, rng)
        by_row = effects[:, places]
        return by_row * (places < known), by_row * (places >= known) if new.size else 0.0


class Predictor(tuple[Block, ...]):
    """The blocks: first the features, and then the factors."""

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

    def design(self) -> Design:
        """The columns of all the blocks, side by side."""
        return reduce(lambda design, block: block.appended_to(design), self, self.features.design)


def _thinning(rates: Any, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray:
    return (rng.random(shape) >= rates) / (1 - rates)
