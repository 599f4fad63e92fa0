"""A regression to be fitted, apart from the rates and prior scales, which a `Predictor` holds.

Its unknowns make up a *point*: first θ, the predictor at the mean row and then every block's
coefficients, with a column for each output; then the free values of the family's parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Family, Parameter, Shapes
from bayesdrop._families.response import INTERCEPT_SD, Response
from bayesdrop._regression.blocks import Predictor, Variables
from bayesdrop._regression.design import Design
from bayesdrop._regression.precision import Curvature, Precision, Tall
from bayesdrop._regression.wide import form_for

DEFAULT_SCALE = 2.5  # of the features' prior, in any family but the conjugate one
GROUP_SD_SCALE = 2.5  # of the half-normal prior of a factor's sd, in the family's units


@dataclass(frozen=True)
class Problem:
    family: Family
    response: Response
    design: Design  # of all the blocks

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
    def column_squares(self) -> NDArray:
        """The diagonal of AᵀWA."""
        return Curvature(self.design, self.response.weights).gram_diagonal

    def prior_sd(self, predictor: Predictor) -> NDArray:
        """Of θ; in the conjugate family, as multiples of σ.

        The intercept's is that of the mean row, so that it is wide wherever the columns sit.
        """
        unit = 1.0 if self.family.conjugate else self.family.unit(self.response)
        first = 100.0 if self.family.conjugate else INTERCEPT_SD * unit
        return np.concatenate([[first], *(block.prior_sd(unit) for block in predictor)])

    def shapes(self, predictor: Predictor) -> Shapes:
        """Every variable of the posterior."""
        by_class: Any = {"class": self.response.classes} if self.family.per_class else {}
        parts: list[Any] = [*predictor, *self.parameters]
        return {name: dims | by_class for part in parts for name, dims in part.shapes().items()}

    def as_points(self, predictor: Predictor, draws: Variables) -> NDArray:
        w = np.hstack([draws["w"], *(draws[factor.effect] for factor in predictor.factors)])
        level = draws["intercept"] + np.einsum("j,sj...->s...", self.design.mean, w)
        free = [parameter.free(draws[parameter.name]) for parameter in self.parameters]
        return np.hstack([part.reshape(len(w), -1) for part in (level, w, *free)])

    def coefficients(self, predictor: Predictor, theta: NDArray) -> Variables:
        """From draws of θ, in the units of the data."""
        at_mean_row = np.einsum("j,sj...->s...", self.design.mean, theta[:, 1:])
        names = ["w", *(factor.effect for factor in predictor.factors)]
        draws = {
            name: theta[:, place] for name, place in zip(names, predictor.places, strict=False)
        }
        return draws | {"intercept": theta[:, 0] - at_mean_row}

    # What the conjugate family's fits at every rate and prior have in common.

    @cached_property
    def form(self) -> type[Precision]:
        return form_for(self.design)

    @cached_property
    def target(self) -> NDArray:
        response = self.response
        return (response.y - response.offset - self.intercept_mean) / response.spread

    @cached_property
    def sums(self) -> NDArray | None:
        """Sufficient statistics: with them a fit takes no further pass over the rows."""
        return self.design.gram(self.response.weights, self.target) if self.form is Tall else None

    @cached_property
    def products(self) -> tuple[NDArray, float]:
        """AᵀW·target and targetᵀW·target, which serve a grouped design in place of `sums`."""
        weighted = self.response.weights * self.target
        return self.design.tdot(weighted), weighted @ self.target

    @cached_property
    def curvature(self) -> Curvature:
        gram = None if self.sums is None else self.sums[:-1, :-1]
        return Curvature(self.design, self.response.weights, gram)
