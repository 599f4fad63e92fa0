"""Leaving a row out of a few draws by weighting them."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayesdrop._stage.calibration import Draws

DRAWS, FEWEST_DRAWS = 200, 25
_DENSITIES = 80_000  # draws × rows
_RELIABLE_WEIGHTS = 0.8  # the share of the draws that count, in the median row


def one_copy(weights: NDArray, are_counts: bool) -> NDArray:
    """How much of each row's weight leave-one-out removes."""
    return np.minimum(weights, 1.0) if are_counts else weights


def by_weights(expected: NDArray, removed: NDArray) -> NDArray | None:
    """The log weights that leave out so much of each row; None if they are unreliable.

    They are truncated as in Ionides (2008), which needs far fewer draws than a Pareto tail does.
    """
    log_weights = special.log_softmax(-np.fmax(expected, -1e100) * removed, axis=0)
    if np.median(effective_share(log_weights[:, removed > 0])) < _RELIABLE_WEIGHTS:
        return None
    return special.log_softmax(np.minimum(log_weights, -np.log(len(expected)) / 2), axis=0)


def effective_share(log_weights: NDArray) -> NDArray:
    """For each row, the share of its draws that the weights in effect keep."""
    return 1 / np.sum(special.softmax(log_weights, axis=0) ** 2, axis=0) / len(log_weights)


def draws_for(rows: int) -> int:
    """As many as a calibration needs, which is fewer where there are many rows."""
    return int(np.clip(_DENSITIES // max(rows, 1), DRAWS // 4, DRAWS))


def thinned(draws: Draws, count: int) -> dict[str, NDArray]:
    return {name: values[spaced(len(values), count)] for name, values in draws.items()}


def spaced(total: int, count: int = DRAWS) -> NDArray:
    """So many places, evenly spread through the chains."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int)
