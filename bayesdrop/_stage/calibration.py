"""What turns draws of the dropout posterior into draws that predict.

Under dropout a *kept* entry, θ/p, is about the right size, so θ itself is too flat, and the noise
of the masks has gone into the dispersion. The test stage mends both:

- a *gain* multiplies each entry of a node, about its centre, by 1 + gain · f/p at the rate f;
- the *level*, and the coefficients that are never dropped, move to suit the gained nodes;
- each dispersion is *shifted* on its unconstrained scale;
- the *spread* scales the draws about their means, since a gain multiplies their noise too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from bayesdrop.exceptions import ApproximationWarning, _warn

type Draws = Mapping[str, NDArray]  # of each variable, along the first axis
type Gains = Mapping[str, Any]  # by node: a number, or one for each mask entry
type Move = Mapping[str, Any]  # by variable: what is added to every draw


def gain_factor(gain: Any, rates: Any) -> Any:
    """The value of m/p at the test stage. A gain of 0 is the paper's, and 1 keeps every entry."""
    return 1 + gain * rates / (1 - rates)


def gain_for(factor: Any, rates: Any) -> Any:
    """The inverse of `gain_factor`."""
    return (factor - 1) * (1 - rates) / rates


class Shift(NamedTuple):
    """A step on the scale where a variable with these bounds has none. Here a scale's is log."""

    by: float = 0.0
    lower: Any = 0.0
    upper: Any = None
    entry: int | None = None  # the one entry that moves, if not all do

    def __call__(self, values: NDArray) -> NDArray:
        """Move draws that lie along the first axis."""
        by: Any = self.by
        if self.entry is not None:
            by = by * (np.arange(values[0].size) == self.entry).reshape(values.shape[1:])
        lower, upper = (np.asarray(bound) for bound in (self.lower, self.upper))
        if self.lower is None:
            return values + by if self.upper is None else upper - (upper - values) * np.exp(-by)
        if self.upper is None:
            return lower + (values - lower) * np.exp(by)
        logits = special.logit((values - lower) / (upper - lower))
        return lower + (upper - lower) * special.expit(logits + by)


@dataclass(frozen=True)
class Calibration:
    gains: Mapping[str, float] = field(default_factory=dict)
    new_group_gains: Mapping[str, float] = field(default_factory=dict)
    moves: Move = field(default_factory=dict)
    new_group_moves: Mapping[str, float] = field(default_factory=dict)  # by variable
    shifts: Mapping[str, Shift] = field(default_factory=dict)
    spacings: Mapping[str, float] = field(default_factory=dict)  # factors on cutpoints' gaps
    spread: float = 1.0
    # The variables that take the spread. If there are none, the predictor takes it instead.
    spread_variables: tuple[str, ...] = ()
    gap_variances: Sequence[float] = ()  # what a gap in each column of X adds to the predictor's
    # For a node that thins one variable at one rate, those two: with them it can be put back.
    sources: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    source: str = ""  # "leave-one-out" or "folds", if anything was fitted
    doubt: str = ""  # why its predictions cannot be trusted, if they cannot
    is_applied: bool = False  # The draws beside it are calibrated, and this is what is left.

    @property
    def predictor_spread(self) -> float:
        """The part of the spread that the draws cannot hold."""
        return 1.0 if self.spread_variables else self.spread

    def moved(self, draws: Draws) -> dict[str, NDArray]:
        """With all applied but the gains, which act on nodes, and the spread."""
        moved = dict(draws)
        for name in self.shifts.keys() & moved.keys():
            moved[name] = self.shifts[name](moved[name])
        for name in self.spacings.keys() & moved.keys():
            middle = moved[name].mean(axis=-1, keepdims=True)
            moved[name] = middle + self.spacings[name] * (moved[name] - middle)
        for name in self.moves.keys() & moved.keys():
            moved[name] = moved[name] + np.asarray(self.moves[name])
        return moved

    def applied(self, draws: Draws) -> dict[str, NDArray]:
        """With the spread too."""
        moved = self.moved(draws)
        for name in moved.keys() & set(self.spread_variables if self.spread != 1 else ()):
            moved[name] = moved[name] + deviations(moved[name], self.spread - 1)
        return moved

    def applied_to(self, posterior: xr.Dataset) -> xr.Dataset:
        """As `applied`, for draws whose first dims are chain and draw."""
        names = {*self.shifts, *self.spacings, *self.moves, *self.spread_variables}
        own = posterior[[name for name in posterior.data_vars if name in names]]
        return with_values(posterior, self.applied(as_arrays(own)))

    def remainder(self, *, has_nodes: bool) -> Self:
        """What is left to do to draws that have been `applied`, and whose nodes may be gone."""
        left = replace(self, moves={}, shifts={}, spacings={}, is_applied=True)
        left = replace(left, spread=self.predictor_spread, spread_variables=())
        return left if has_nodes else replace(left, gains={}, new_group_gains={}, sources={})

    def announced(self) -> Self:
        if self.doubt:
            _warn(
                f"These predictions may not be calibrated: {self.doubt} With noise='posterior' "
                "the draws are used as they were fitted.",
                ApproximationWarning,
            )
        return self


def deviations(values: NDArray, factor: float, log_weights: Any = 0.0) -> NDArray:
    """`factor` times each draw's deviation from the mean. The weights are by (draw, row)."""
    if not np.ndim(log_weights):
        return factor * (values - values.mean(axis=0))
    weights = special.softmax(log_weights, axis=0)
    return factor * (values - np.einsum("si,si...->i...", weights, values))


def recentring(effects: NDArray) -> tuple[float, float]:
    """From draws of the seen groups' effects: where new ones belong, and a factor on their sd.

    Under a log link, group dropout pulls the intercept up to the largest group, and the effects
    and their sd make up for it. A mean that is within its own posterior sd mostly counts as 0.
    """
    means = effects.mean(axis=1)
    centre = means.mean() ** 3 / np.mean(means**2)
    return float(centre), float(np.sqrt(1 - centre**2 / np.mean(effects**2)))


def warn_of_lacking_spread(calibration: Calibration) -> None:
    if round(calibration.predictor_spread, 1) != 1:
        _warn(
            f"These draws lack their spread of {calibration.spread:.2g}, because the predictor is "
            "not linear in them, so they vary too much. `predict` and the scores apply it.",
            ApproximationWarning,
        )


def as_arrays(draws: xr.Dataset) -> dict[str, NDArray]:
    """With chain and draw, which come first, as one axis."""
    return {str(name): np.concatenate(values.to_numpy()) for name, values in draws.items()}


def with_values(draws: xr.Dataset, values: Draws) -> xr.Dataset:
    """The reverse of `as_arrays`, for some of the variables."""
    arrays = {k: draws[k].copy(data=v.reshape(draws[k].shape)) for k, v in values.items()}
    return draws.assign(arrays)
