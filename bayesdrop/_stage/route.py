"""What the test stage needs to know of a kind of model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from bayesdrop._numerics.blocks import blocks
from bayesdrop._stage.calibration import Calibration, Draws, Gains, Move, Shift, deviations


class Node(NamedTuple):
    rate: float  # the highest of its entries'
    has_groups: bool


@dataclass(frozen=True)
class Knobs:
    """What the stage may turn."""

    nodes: Mapping[str, Node] = field(default_factory=dict)  # those with a positive rate
    levels: Sequence[Move] = ()  # each moves every row's predictor alike, by about 1
    followers: Sequence[Move] = ()  # of the other coefficients that no mask reaches
    shifts: Mapping[str, Shift] = field(default_factory=dict)
    spacings: Sequence[str] = ()  # cutpoints
    spread_variables: tuple[str, ...] = ()  # those of the predictor, if it is affine in them
    given: Calibration = field(default_factory=Calibration)  # the part that is not to be fitted
    has_seen_rows: bool = False  # Its prior was fitted to y, so only folds can leave a row out.
    is_noise_inflated: bool = False  # by something other than the masks


class Rows(Protocol):
    """Some rows of one observed variable. Below, arrays are by (draw, row)."""

    counts: NDArray  # how often each row counts
    removed: NDArray  # how much of it leave-one-out removes

    def expected(self, draws: Draws) -> NDArray:
        """The log-likelihood of one copy, averaged over the masks."""

    def predictor(self, draws: Draws, gains: Gains) -> NDArray:
        """With its outputs last. It is affine in the gains; if nothing is, it has no outputs."""

    def log_density(self, predictor: NDArray, draws: Draws, gains: Gains) -> NDArray:
        """Of one copy at the test stage."""

    @property
    def reads(self) -> Iterable[str]:
        """The variables that `log_density` needs."""


class Route(Protocol):
    @property
    def knobs(self) -> Knobs: ...

    def rows(self, most: float) -> Sequence[Rows]:
        """The fit's own, or a sample of about so many if that is any quicker."""

    def folds(self, draws: Draws, most: float) -> Iterable[tuple[Rows, Draws]]:
        """Each fold's test rows, and draws given its training rows."""

    def log_prior(self, draws: Draws, gains: Gains) -> NDArray:
        """Of the gained values, for the variables whose priors learn nothing from the data."""


def log_densities(
    rows: Rows, draws: Draws, calibration: Calibration, log_weights: Any = 0.0
) -> NDArray:
    """Of rows that the draws have not seen, or that the `log_weights` leave out."""
    moved = calibration.moved(draws)
    h = rows.predictor(moved, calibration.gains)
    scale_spread(h, calibration.spread, log_weights)
    return rows.log_density(h, moved, calibration.gains)


def scale_spread(h: NDArray, spread: float, log_weights: Any = 0.0) -> None:
    """In place, about each row's mean without that row."""
    for some in blocks(h.shape[1], h[:, :1].size) if spread != 1 else ():
        own = log_weights[:, some] if hasattr(log_weights, "ndim") else 0.0
        h[:, some] += deviations(h[:, some], spread - 1, own)
