"""Reading the settings of the features' prior and of the search for their rate."""

from numbers import Real
from typing import Any

import numpy as np

from bayesdrop._kernel.laws import check_rate
from bayesdrop._regression.search import RATES
from bayesdrop.exceptions import _warn

PRIORS = ("auto", "normal", "sparse")


def read_prior_scale(prior_scale: Any) -> float | None:
    if prior_scale is None:
        return None
    if not isinstance(prior_scale, Real) or not 0 < float(prior_scale) < np.inf:
        raise ValueError(f"prior_scale must be None or a positive number, not {prior_scale!r}.")
    return float(prior_scale)


def read_grid(rates: Any, rate: Any) -> tuple[float, ...]:
    """The rates that a search tries, in order."""
    if rates is None:
        return RATES
    several = np.iterable(rates) and not isinstance(rates, str)
    grid = check_rate(list(rates) if several else rates, "rates")
    if grid.ndim != 1 or not grid.size:
        raise ValueError(f"`rates` must list the rates to try, as in [0, 0.1, 0.3]; got {rates!r}.")
    if not isinstance(rate, str):
        _warn(f"`rates` has no effect with rate={rate!r}: it is the grid that rate='cv' searches.")
    return tuple(np.unique(grid).tolist())
