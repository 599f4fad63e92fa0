"""The observations, the values that they may take, and the links that lead to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

MOST_CLASSES = 100
INTERCEPT_SD = 10.0


@dataclass(frozen=True)
class Response:
    """y, and what else is known of each row before a fit."""

    y: NDArray  # floats; a class is coded by its place in `classes`
    weights: NDArray  # A row of weight k counts as k rows; only a fold has weights of 0.
    offset: NDArray
    trials: NDArray | None = None
    classes: list[Any] | None = None
    sigma_floor: float = 1e-9  # The normal family's prior finds σ unlikely below this × `spread`.
    floors: Mapping[str, float] = field(default_factory=dict)  # of the family's parameters, by name
    are_counts: bool = True  # whether the weights count observations, as in a table

    def average(self, values: Any) -> float:
        return float(np.average(values, weights=self.weights))

    def median(self, values: Any) -> float:
        return float(np.quantile(values, 0.5, weights=self.weights, method="inverted_cdf"))

    @cached_property
    def usual_offset(self) -> float:
        """Its mean, without the pull of values that make a probability a certainty."""
        middle = self.median(self.offset)
        return self.average(np.clip(self.offset, middle - INTERCEPT_SD, middle + INTERCEPT_SD))

    @property
    def is_weighted(self) -> bool:
        return bool(np.any(self.weights != 1))

    @cached_property
    def class_counts(self) -> NDArray:
        return np.bincount(self.y.astype(int), self.weights, len(self.classes or []))

    @cached_property
    def spread(self) -> float:
        """The sd of y − offset, or its size if it is constant."""
        target = self.y - self.offset
        if np.ptp(held := target[self.weights > 0]) == 0:
            return float(abs(held[0])) or 1.0
        return self.average((target - self.average(target)) ** 2) ** 0.5


class Support(NamedTuple):
    """The values that y may take, which also say how a user's column is read."""

    words: str  # as in "y must be positive"
    contains: Callable[[Any], Any]  # of an array or a PyTensor variable
    whole: bool = False
    classes: range | None = None  # If y holds labels, how many distinct ones it may have.
    ordered: bool = False


REAL = Support("finite", lambda y: np.array(True))
POSITIVE = Support("positive", lambda y: y > 0)
COUNTS = Support("counts", lambda y: y >= 0, whole=True)
BINARY = Support("0 or 1", lambda y: (y >= 0) & (y <= 1), whole=True, classes=range(2, 3))


class Link(NamedTuple):
    """The scale on which the predictor lives."""

    inverse: Callable[[NDArray], NDArray]
    # About the predictor of a fit with no features: the centre of the intercept's prior.
    level: Callable[[Response], Any]
    in_units_of_y: bool = False  # If so, the default priors follow the spread of y.


def _log_level(r: Response) -> float:
    return np.log(r.weights @ r.y or 0.5) - special.logsumexp(r.offset, b=r.weights)


def _logit_level(r: Response) -> float:
    tries = r.weights.sum() if r.trials is None else r.weights @ r.trials
    return special.logit((r.weights @ r.y + 0.5) / (tries + 1)) - r.usual_offset


IDENTITY = Link(lambda h: h, lambda r: r.average(r.y - r.offset), in_units_of_y=True)
LOG = Link(np.exp, _log_level)
LOGIT = Link(special.expit, _logit_level)
