"""Pareto k: how heavy the tail of the ratios of a posterior to its approximation is."""

import numpy as np
from numpy.typing import NDArray

from bayesdrop.exceptions import ApproximationWarning, _warn

# Fewer ratios than this leave k too uncertain to hold against the limit.
PARETO_DRAWS = 2000
PARETO_LIMIT = 0.7
# Log ratios that agree this well have no tail; a fit would describe their rounding errors.
_NEGLIGIBLE_SPREAD = 0.05


def pareto_k(log_ratios: NDArray) -> float:
    """Tail shape of log p − log q over independent draws from q; p may be unnormalised.

    It is 0 where the two agree, and infinite where most draws are impossible under p.
    """
    # Imported here because it brings in xarray, which the estimators otherwise do without.
    from arviz_stats.base import array_stats

    possible = log_ratios[np.isfinite(log_ratios)]
    if 2 * len(possible) < len(log_ratios):
        return np.inf
    if np.ptp(possible) < _NEGLIGIBLE_SPREAD:
        return 0.0
    if np.sum(possible == possible.max()) > 1 + 0.02 * len(possible):
        return 0.0  # The ratios pile up at a bound, so they have no tail.
    with np.errstate(all="ignore"):
        _, fitted = array_stats.psislw(-possible)  # psislw negates its argument.
    # The fit fails when a few ratios are so large that the others underflow.
    fitted = fitted if np.isfinite(fitted) else np.inf
    # It also ignores scale, and so finds a heavy tail in ratios that pile up with a few just beyond
    # them, as those of a well-centred normal do. Hill's estimate of the same k does not.
    largest = np.sort(possible)[-int(min(len(possible) / 5, 3 * np.sqrt(len(possible)))) - 1 :]
    return float(min(fitted, 2 * np.mean(largest - largest[0])))


def report_pareto_k(log_ratios: NDArray, method: str) -> float:
    """Pareto k, with a warning where it says that `method` is far from the dropout posterior."""
    k = pareto_k(log_ratios)
    if k > PARETO_LIMIT:
        _warn(
            f"method={method!r} approximates the dropout posterior poorly: Pareto k is {k:.2f}, "
            f"above {PARETO_LIMIT}. Its intervals may be too narrow or misplaced; "
            "bd.sample(method='auto') draws from the posterior itself.",
            ApproximationWarning,
        )
    return k
