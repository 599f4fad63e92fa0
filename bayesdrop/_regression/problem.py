"""A regression to be fitted: its data and its priors."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit, logsumexp

from bayesdrop._regression.design import Design

FAMILIES = (
    "normal",
    "bernoulli",
    "binomial",
    "poisson",
    "negative_binomial",
    "gamma",
    "ordinal",
    "categorical",
)
LOG_LINKED = ("poisson", "negative_binomial", "gamma")

# Priors that are not the user's to set. In the normal family, sds are multiples of σ.
LOG_ALPHA_SD = 3.0
LOG_GAP_SD = 1.5
SIGMA_SHAPE = 0.5
_SIGMA_FLOOR = 1e-3  # σ² is inverse-gamma, and unlikely only below this share of y's sd.


class Setting(NamedTuple):
    """What cross-validation chooses."""

    rate: float
    scale: float
    group_scale: float = 1.0


@dataclass(frozen=True)
class Problem:
    design: Design
    family: str
    y: NDArray  # class codes for the ordinal and categorical families
    weights: NDArray  # positive; a row of weight k counts as k rows
    offset: NDArray
    trials: NDArray | None = None
    classes: int = 0
    prior_scale: float | None = None  # the user's, in the units of the data
    groups: int = 0  # how many of the design's last columns are indicators of groups
    group_rate: float = 0.0

    @property
    def outputs(self) -> int:
        """How many predictors each row has."""
        return self.classes if self.family == "categorical" else 1

    @property
    def observed(self) -> NDArray:
        return self.y if self.family in ("normal", "gamma") else self.y.astype(int)

    @property
    def default_scale(self) -> float:
        if self.prior_scale is not None:
            return self.prior_scale
        return 10.0 if self.family == "normal" else 2.5

    @property
    def intercept_sd(self) -> float:
        """Of the predictor at the mean row, so that it is wide wherever the columns sit."""
        return 100.0 if self.family == "normal" else 10.0

    @cached_property
    def intercept_mean(self) -> Any:
        """About the fit with no features."""
        weights, total = self.weights, self.weights.sum()
        if self.family == "normal":
            return np.average(self.y - self.offset, weights=weights)
        if self.family in LOG_LINKED:
            return np.log(weights @ self.y or 0.5) - logsumexp(self.offset, b=weights)
        if self.family == "categorical":
            logs = np.log(self.class_counts + 0.5)
            return logs - logs.mean()
        if self.family == "ordinal":
            level = -self.null_cutpoints.mean()
        else:
            tries = total if self.trials is None else weights @ self.trials
            level = logit((weights @ self.y + 0.5) / (tries + 1))
        return level - weights @ self.offset / total

    @cached_property
    def class_counts(self) -> NDArray:
        return np.bincount(self.y.astype(int), self.weights, self.classes)

    @property
    def null_cutpoints(self) -> NDArray:
        return logit(np.cumsum(self.class_counts)[:-1] / self.class_counts.sum())

    @cached_property
    def y_scale(self) -> float:
        """The sd of a normal response, or its size if it is constant."""
        target = self.y - self.offset
        if np.ptp(target) == 0:
            return float(abs(target[0])) or 1.0
        return float(np.average((target - self.intercept_mean) ** 2, weights=self.weights) ** 0.5)

    @property
    def sigma_rate(self) -> float:
        """With `SIGMA_SHAPE`, the inverse-gamma prior of σ²."""
        return SIGMA_SHAPE * (_SIGMA_FLOOR * self.y_scale) ** 2

    def prior_sd(self, setting: Setting) -> NDArray:
        """Of θ: the predictor at the mean row, then each coefficient."""
        scale = self.design.scale
        sd = setting.scale / (scale if self.prior_scale is None else np.ones_like(scale))
        sd[len(sd) - self.groups :] = setting.group_scale
        return np.r_[self.intercept_sd, sd]

    def rates(self, rate: float) -> NDArray:
        """Of each column."""
        features = self.design.shape[1] - self.groups
        return np.repeat([rate, self.group_rate], [features, self.groups])

    def odds(self, rate: float) -> NDArray:
        """The variance of each column's rescaled mask."""
        rates = self.rates(rate)
        return rates / (1 - rates)


def check_prior_scale(prior_scale: Any) -> float | None:
    if prior_scale is None:
        return None
    if not isinstance(prior_scale, Real) or not 0 < float(prior_scale) < np.inf:
        raise ValueError(f"prior_scale must be None or a positive number, not {prior_scale!r}.")
    return float(prior_scale)


def centred_cutpoints(gaps: NDArray) -> NDArray:
    """Cutpoints with these gaps along the last axis; they sum to zero, as there is an intercept."""
    points = np.cumulative_sum(gaps, axis=-1, include_initial=True)
    return points - points.mean(axis=-1, keepdims=True)
