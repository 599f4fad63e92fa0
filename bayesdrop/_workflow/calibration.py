"""The test stage's correction of the noise, which every route finds, keeps and applies this way.

Under dropout the parameters φ that set a likelihood's dispersion also absorb the noise of the
masks, which the test stage lacks. So each is shifted on its unconstrained scale, by the δ that
maximises

    Σᵢ log Σₛ wₛᵢ q(yᵢ | θₛ, φₛ + δ)  +  the mean over draws of log prior(φₛ + δ).

The weights wₛᵢ leave row i out of the fit. Where they are unreliable, the draws come from fits to
folds instead, and are scored on the rows that each fold holds out.

In a wide model the predictor's own spread over the draws may exceed its errors, which no noise can
mend. Responses are then drawn about a predictor whose spread is scaled too.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from bayesdrop._numerics.arguments import check_choice
from bayesdrop._numerics.spread import best_shifts
from bayesdrop.exceptions import ApproximationWarning, _warn

ATTRIBUTE = "calibration"  # of a posterior
DRAWS, FEWEST_DRAWS = 200, 25
_DENSITIES = 80_000  # draws × rows
# The share of the draws that count, in the median row, below which:
_RELIABLE_WEIGHTS = 0.6  # the weights cannot leave it out
_NOISE_LEADS, _NOISE_MATTERS = 0.5, 0.25  # in its prediction, the predictor sets the width
_SPREAD_SD = 1.0  # of the prior on the log spread
TOO_WIDE = (
    "the predictor's own uncertainty sets their width, and only the noise can be corrected, so "
    "intervals may stay too wide. A lower rate or a narrower prior would help."
)

type Draws = Mapping[str, NDArray]  # of each variable, along the first axis


class Shift(NamedTuple):
    """A step on the scale where a variable with these bounds has none. Here a scale's is log."""

    by: float = 0.0
    lower: float | None = 0.0
    upper: float | None = None
    entry: int | None = None  # the one entry that moves, if not all do

    def __call__(self, values: NDArray) -> NDArray:
        """Move draws that lie along the first axis."""
        by, (_, lower, upper, entry) = self.by, self
        if entry is not None:
            by = by * (np.arange(values[0].size) == entry).reshape(values.shape[1:])
        if lower is None:
            return values + by if upper is None else upper - (upper - values) * np.exp(-by)
        if upper is None:
            return lower + (values - lower) * np.exp(by)
        logits = special.logit((values - lower) / (upper - lower))
        return lower + (upper - lower) * special.expit(logits + by)

    def log_jacobian(self, values: NDArray) -> float:
        """Of the unconstrained scale, up to a constant, as a mean over the draws."""
        gaps = (abs(values - bound) for bound in (self.lower, self.upper) if bound is not None)
        return sum(np.log(gap[gap > 0]).sum() for gap in gaps) / len(values)


class Calibration(NamedTuple):
    """What turns draws of the dropout posterior into draws that predict."""

    shifts: Mapping[str, Shift] = {}
    source: str = ""  # "leave-one-out" or "folds", if anything is shifted
    spread: float = 1.0  # the factor on the predictor's deviations, in drawing y
    doubt: str = ""  # why its intervals cannot be trusted, if they cannot

    def applied[D: (Draws, xr.Dataset)](self, draws: D) -> D:
        """With the variables that it shifts moved. A Dataset has chain and draw first."""
        moved: Any = {}
        for name, shift in self.shifts.items():
            own: Any = draws.get(name)
            if isinstance(own, xr.DataArray):
                moved[name] = own.copy(data=shift(np.concatenate(own.values)).reshape(own.shape))
            elif own is not None:
                moved[name] = shift(own)
        return draws.assign(moved) if isinstance(draws, xr.Dataset) else {**draws, **moved}

    def nudge(self, predictor: NDArray, log_weights: Any = 0.0) -> Any:
        """What the spread adds to each draw of the predictor, which are along the first axis."""
        if self.spread == 1:
            return 0.0
        weights = special.softmax(np.broadcast_to(log_weights, predictor.shape), axis=0)
        return (self.spread - 1) * (predictor - np.sum(weights * predictor, axis=0))

    def announced(self) -> Self:
        if self.doubt:
            _warn(
                f"These predictions may not be calibrated: {self.doubt} With noise='posterior' "
                "the noise is used as it was fitted.",
                ApproximationWarning,
            )
        return self

    def keep_in(self, idata: xr.DataTree) -> Self:
        shifts = {name: shift._asdict() for name, shift in self.shifts.items()}
        idata["posterior"].attrs[ATTRIBUTE] = json.dumps(self._asdict() | {"shifts": shifts})
        return self


def calibration_of(idata: xr.DataTree, noise: str, find: Callable[[], Calibration]) -> Calibration:
    """The one that `noise` asks for: the draws' own, or else that of `find`."""
    if check_noise(noise) == "posterior":
        return Calibration()
    if kept := json.loads(idata["posterior"].attrs.get(ATTRIBUTE, "{}")):
        shifts = {name: Shift(**shift) for name, shift in kept.pop("shifts").items()}
        calibration = Calibration(shifts, **kept)
    else:
        calibration = or_doubt(find)
        if calibration.source == "folds":  # too costly to find twice
            calibration.keep_in(idata)
    return calibration.announced()


def or_doubt(find: Callable[[], Calibration]) -> Calibration:
    """A failure must not cost the fit, so it is reported with each prediction instead."""
    try:
        return find()
    except Exception as error:
        return Calibration(doubt=f"correcting the noise failed ({type(error).__name__}: {error}).")


@contextmanager
def sparing_draws(idata: xr.DataTree) -> Iterator[None]:
    """Ctrl-C after the last draw ends the calibration, which is then found on first need."""
    try:
        yield
    except KeyboardInterrupt:
        idata["posterior"].attrs["interrupted"] = 1
        _warn("Interrupted while calibrating the noise. The draws themselves are complete.")


def check_noise(noise: Any) -> str:
    return check_choice("noise", noise, ("loo", "posterior"))


class HeldOut(NamedTuple):
    """Draws that stand for a fit without some rows, and those rows' test-stage log density."""

    draws: Draws
    # (shifted draws, what is added to the predictor) -> (draws, rows)
    log_density: Callable[[Draws, Any], NDArray]
    counts: NDArray  # how often each row counts
    predictor: Callable[[], NDArray] | None = None  # as (draws, rows), if its spread can be scaled
    log_weights: Any = 0.0

    def scores(self, calibration: Calibration) -> NDArray:
        """Each draw's log density of each row."""
        nudge = 0.0
        if self.predictor and calibration.spread != 1:
            nudge = calibration.nudge(self.predictor(), self.log_weights)
        with np.errstate(all="ignore"):
            return np.fmax(self.log_density(calibration.applied(self.draws), nudge), -1e100)


def one_copy(weights: NDArray, are_counts: bool) -> NDArray:
    """How much of each row's weight leave-one-out removes."""
    return np.minimum(weights, 1.0) if are_counts else weights


def by_weights(expected: NDArray, removed: NDArray) -> NDArray | None:
    """The log weights that leave out so much of each row; None if they are unreliable.

    They are truncated as in Ionides (2008), which needs far fewer draws than a Pareto tail does.
    """
    log_weights = special.log_softmax(-np.fmax(expected, -1e100) * removed, axis=0)
    if np.median(effective_share(log_weights)) < _RELIABLE_WEIGHTS:
        return None
    return special.log_softmax(np.minimum(log_weights, -np.log(len(expected)) / 2), axis=0)


def effective_share(log_weights: NDArray) -> NDArray:
    """For each row, the share of its draws that the weights in effect keep."""
    return 1 / np.sum(special.softmax(log_weights, axis=0) ** 2, axis=0) / len(log_weights)


def fit_shifts(
    shifts: Mapping[str, Shift],
    parts: Sequence[HeldOut],
    log_prior: Callable[[Draws], float],
    source: str,
) -> Calibration:
    """`log_prior` is the mean over draws, of the shifted variables on their own scales."""

    def at(steps: NDArray) -> Calibration:
        """A step beyond those of the shifts is the log of the spread."""
        pairs = zip(shifts.items(), steps.tolist(), strict=False)
        moved = {name: shift._replace(by=by) for (name, shift), by in pairs}
        return Calibration(moved, source, float(np.exp(steps[len(shifts) :].sum())))

    def terms(calibration: Calibration) -> list[NDArray]:
        return [part.scores(calibration) + part.log_weights for part in parts]

    def score(steps: NDArray) -> float:
        moved = (calibration := at(steps)).applied(parts[0].draws)
        total = log_prior(moved) + sum(s.log_jacobian(moved[name]) for name, s in shifts.items())
        total -= (np.log(calibration.spread) / _SPREAD_SD) ** 2 / 2
        return total + counts @ np.concatenate(list(map(_log_sum, terms(calibration))))

    counts = np.concatenate([part.counts for part in parts])
    found = at(best_shifts(score, len(shifts), counts.sum()))
    share = np.median(np.concatenate(list(map(effective_share, terms(found)))))
    if share < _NOISE_LEADS and parts[0].predictor:
        found = at(best_shifts(score, len(shifts) + 1, counts.sum()))
    elif share < _NOISE_MATTERS:
        return found._replace(doubt=TOO_WIDE)
    if len(parts[0].draws[next(iter(shifts))]) < FEWEST_DRAWS:
        return found._replace(doubt=f"the noise is corrected on fewer than {FEWEST_DRAWS} draws.")
    return found


def as_arrays(draws: xr.Dataset) -> dict[str, NDArray]:
    """With chain and draw, which come first, as one axis."""
    return {str(name): np.concatenate(values.to_numpy()) for name, values in draws.items()}


def thinned(draws: Draws, rows: int) -> dict[str, NDArray]:
    """As many as a calibration needs, which is fewer where there are many rows."""
    count = int(np.clip(_DENSITIES // max(rows, 1), DRAWS // 4, DRAWS))
    return {name: values[spaced(len(values), count)] for name, values in draws.items()}


def spaced(total: int, count: int = DRAWS) -> NDArray:
    """So many places, evenly spread through the chains."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int)


def _log_sum(terms: NDArray) -> NDArray:
    # Of finite terms, in a third of the time that SciPy's takes.
    top = terms.max(axis=0)
    return top + np.log(np.exp(terms - top).sum(axis=0))
