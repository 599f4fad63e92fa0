"""A predictor as a sum of blocks: the features, the effects of each factor, and an offset.

    h = intercept + center·w + (X − center)·w̃ + Σ effect̃[group] + offset

A tilde marks a thinned value, such as w̃ = w·m/p for a mask m that keeps with probability p.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Shapes
from bayesdrop._numerics.blocks import blocks
from bayesdrop._regression.design.matrix import Design

# Draws of each variable, along the first axis.
type Variables = dict[str, NDArray]


class Features(NamedTuple):
    design: Design
    labels: Sequence[Any]
    never_drop: tuple[int, ...] = ()  # the places of the columns that a search leaves alone
    gaps: Any = None  # by row and mask entry, if gaps are allowed

    def term(self, draws: Variables, rates: NDArray, rng: np.random.Generator) -> NDArray:
        """Their share of h, with the intercept."""
        design, w = self.design, np.moveaxis(draws["w"], 0, 1)
        level = draws["intercept"] + np.tensordot(design.center, w, 1)
        if rates.any():
            rates = design.by_entry(rates)[:, None]
            mask = _thinning(rates, (len(rates), w.shape[1]), rng)[design.entries]
            w = w * (mask if w.ndim == 2 else mask[..., None])
        flat = np.ascontiguousarray(w).reshape(len(w), -1)
        h = design.rows.join(lambda Z: Z @ flat).reshape(design.shape[0], *w.shape[1:])
        h += level
        return np.ascontiguousarray(np.moveaxis(h, 0, 1))


@dataclass(frozen=True)
class Factor:
    """A varying intercept."""

    name: str
    labels: list[Any]
    values: NDArray  # each row's place among the `labels`, or past them for a new group

    effect = property(lambda self: f"{self.name}_effect")
    sd = property(lambda self: f"{self.name}_sd")
    is_new = property(lambda self: self.values >= len(self.labels))

    def add_to(self, h: NDArray, draws: Variables, rate: float, rng: np.random.Generator) -> None:
        """Add its share of h. A new group's effect is drawn from the population."""
        unseen = max(self.values.max(initial=0) + 1 - len(self.labels), 0)
        for some in blocks(len(h), len(self.values) + len(self.labels)):
            fitted, sd = draws[self.effect][some], draws[self.sd][some, None]
            effects = np.hstack([fitted, sd * rng.standard_normal((len(sd), unseen))])
            if rate:
                effects *= _thinning(rate, effects.shape, rng)
            h[some] += effects[:, self.values]


class Predictor(NamedTuple):
    """The blocks, as data alone: a `Setting` holds the rates and the prior."""

    features: Features
    factors: Sequence[Factor] = ()
    offset: NDArray | None = None

    @property
    def places(self) -> list[slice]:
        """Of the features and of each factor in θ, which starts with h at the mean row."""
        sizes = [len(self.features.labels), *(len(factor.labels) for factor in self.factors)]
        return [slice(*pair) for pair in pairwise(accumulate(sizes, initial=1))]

    def shapes(self) -> Shapes:
        """Its variables in the posterior."""
        shapes: Shapes = {"w": {"feature": self.features.labels}, "intercept": {}}
        for factor in self.factors:
            shapes |= {factor.effect: {factor.name: factor.labels}, factor.sd: {}}
        return shapes

    def design(self, weights: NDArray) -> Design:
        """The columns of all the blocks, side by side."""
        design = self.features.design
        for factor in self.factors:
            design = design.with_groups(factor.values, weights)
        return design

    def h(self, draws: Variables, rates: NDArray, rng: np.random.Generator) -> NDArray:
        """As (draws, rows).

        Each draw gets one mask, at these rates of the design's columns, which all the rows share.
        """
        h = self.features.term(draws, rates[: len(self.features.labels)], rng)
        for factor, place in zip(self.factors, self.places[1:], strict=True):
            factor.add_to(h, draws, rates[place.start - 1], rng)
        if self.offset is not None:
            h += self.offset
        return h


def _thinning(rates: Any, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray:
    return (rng.random(shape) >= rates) / (1 - rates)
