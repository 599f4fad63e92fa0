"""A regression to be fitted, apart from the rates and prior scales, which a `Shrinkage` holds.

Its unknowns make up a *point*: first θ, the predictor at the mean row and then every block's
coefficients, with a column for each output; then the free values of the family's parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Family, Parameter, Shapes
from bayesdrop._families.response import INTERCEPT_SD, Response
from bayesdrop._regression.design.between_groups import share_between
from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.design.remote_rows import lone_rows, remote_rows
from bayesdrop._regression.design.row_blocks import Rows, stack
from bayesdrop._regression.model.blocks import Predictor, Variables
from bayesdrop._regression.precision.tall import Curvature, Precision
from bayesdrop._regression.precision.wide import form_for

DEFAULT_SCALE = 2.5  # of the features' prior, in the family's units
CONJUGATE_SCALE = 10.0  # the least in the conjugate family, where it is a multiple of σ
GROUP_SD_SCALE = 2.5  # of the half-normal prior of a factor's sd, in the family's units
_BY_ROW = "y", "weights", "offset", "trials"


class Shrinkage(NamedTuple):
    rates: NDArray  # of each column of the design
    prior_sd: NDArray  # of θ; in the conjugate family, as multiples of σ

    @property
    def odds(self) -> NDArray:
        """The variance of each column's m/p."""
        return self.rates / (1 - self.rates)


@dataclass(eq=False)
class Problem:
    family: Family
    response: Response
    predictor: Predictor
    design: Design  # of all the blocks
    scale: float  # of the features' default prior, for one unit of each column
    one_row: NDArray  # the part of each row's weight that is held out at a time
    # Coefficients by (column, class) near the mode, which show a softmax its largest terms.
    pilot: NDArray | None = None

    @property
    def outputs(self) -> int:
        """How many predictors each row has."""
        return len(self.response.class_counts) if self.family.per_class else 1

    @cached_property
    def parameters(self) -> Sequence[Parameter]:
        return self.family.parameters(self.response)

    @cached_property
    def intercept_mean(self) -> Any:
        return self.family.link.level(self.response)

    @cached_property
    def observations(self) -> float:
        return float(np.sum(self.response.weights / self.one_row))

    @cached_property
    def variances(self) -> NDArray:
        """Of each feature, in its own unit."""
        design, weights = self.predictor.features.design, self.response.weights
        squares = Curvature(design, weights).gram_diagonal[1:] / (weights.sum() * design.scale**2)
        return np.minimum(squares.round(12), 1.0)  # Only a wild value takes one past 1.

    @cached_property
    def units(self) -> NDArray:
        """Of the features that vary, so that a constant column changes nothing."""
        units = self.predictor.features.design.scale[self.variances > 0]
        return units if units.size else np.ones(1)

    @cached_property
    def is_remote(self) -> NDArray:
        return remote_rows(self.design, self.response.weights)

    def between_groups(self, factors: Sequence[str]) -> NDArray:
        """The share of each feature's variance that lies between these factors' groups."""
        total = np.zeros(len(self.predictor.features.labels))
        for name in factors:
            total += self._between_by_factor.get(name, 0.0)
        return np.minimum(total, 1.0)

    @cached_property
    def _between_by_factor(self) -> dict[str, NDArray]:
        design = self.predictor.features.design
        return {f.name: share_between(design, f.values) for f in self.predictor.factors}

    @property
    def unit(self) -> float:
        """In which `prior_sd` measures the predictor: in the conjugate family that is σ."""
        return 1.0 if self.family.conjugate else self.family.unit(self.response)

    def default_sd(self, prior_scale: float | None) -> NDArray:
        """Of θ, with every factor at the scale 1.

        The intercept's is that of the mean row, so that it is wide wherever the columns sit.
        """
        sd = np.r_[100.0 if self.family.conjugate else INTERCEPT_SD, self.scale / self.design.scale]
        sd[self.predictor.places[0].stop :] = 1.0
        sd *= self.unit
        if prior_scale is not None:
            sd[self.predictor.places[0]] = prior_scale
        return sd

    def with_scales(self, shrinkage: Shrinkage, scales: Any) -> Shrinkage:
        """With each factor's sd at this multiple of `unit`."""
        prior_sd = shrinkage.prior_sd.copy()
        for place, scale in zip(self.predictor.places[1:], scales, strict=True):
            prior_sd[place] = scale * self.unit
        return shrinkage._replace(prior_sd=prior_sd)

    def with_weights(self, weights: NDArray) -> "Problem":
        return replace(self, response=replace(self.response, weights=weights))

    def taking(self, is_taken: NDArray) -> "Problem":
        """With the design and response of some rows alone, in memory, to evaluate them."""
        rows = Rows.split(stack(list(self.design.rows.map(getitem, is_taken))))
        by_row = {
            k: v[is_taken] for k, v in vars(self.response).items() if k in _BY_ROW and v is not None
        }
        response, design = replace(self.response, **by_row), replace(self.design, rows=rows)
        return replace(self, response=response, design=design, one_row=self.one_row[is_taken])

    def shapes(self) -> Shapes:
        """Every variable of the posterior."""
        by_class: Any = {"class": self.response.classes} if self.family.per_class else {}
        parts: list[Any] = [self.predictor, *self.parameters]
        return {name: dims | by_class for part in parts for name, dims in part.shapes().items()}

    def as_points(self, draws: Variables) -> NDArray:
        w = np.hstack([draws["w"], *(draws[factor.effect] for factor in self.predictor.factors)])
        level = draws["intercept"] + np.einsum("j,sj...->s...", self.design.mean, w)
        free = [parameter.free(draws[parameter.name]) for parameter in self.parameters]
        return np.hstack([part.reshape(len(w), -1) for part in (level, w, *free)])

    def coefficients(self, theta: NDArray) -> Variables:
        """From draws of θ, in the units of the data."""
        at_mean_row = np.einsum("j,sj...->s...", self.design.mean, theta[:, 1:])
        names = ["w", *(factor.effect for factor in self.predictor.factors)]
        draws = {k: theta[:, at] for k, at in zip(names, self.predictor.places, strict=True)}
        return draws | {"intercept": theta[:, 0] - at_mean_row}

    # What the conjugate family's fits at every rate and prior have in common.

    @cached_property
    def without_lone_rows(self) -> "Problem | None":
        """With no weight on the remote rows that have columns to themselves, if there are any."""
        weights = self.response.weights
        is_lone = self.is_remote
        if is_lone.any():
            is_lone = is_lone & lone_rows(self.predictor.features.design, weights)
        if not is_lone.any():
            return None
        return self.with_weights(weights * ~is_lone)

    @cached_property
    def form(self) -> type[Precision]:
        return form_for(self.design)

    @cached_property
    def target(self) -> NDArray:
        response = self.response
        return (response.y - response.offset - self.intercept_mean) / response.spread

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature(self.design, self.response.weights)

    @cached_property
    def products(self) -> NDArray:
        """AᵀW·target: with `curvature` and `total_squares`, a fit takes no pass over the rows."""
        return self.design.tdot(self.response.weights * self.target)

    @cached_property
    def total_squares(self) -> float:
        return self.response.weights @ self.target**2
