"""Moving Laplace's normal from the mode to where the posterior's mass is.

Under a curved link, a normal about the mode predicts too much: E exp(h) exceeds exp(E h). But under
the posterior itself the gradient of the log density averages to 0, and its curvature to about the
precision. So the normal is made to meet both conditions, which are those of the normal closest in
KL (Opper and Archambeau 2009). To a row, the normal is only noise in its predictor. Hence this
alternates between each row's variance, and the mode and curvature of the density smoothed by it.
"""

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.response import LOG
from bayesdrop._regression.fitting.mode import Mode, find_mode
from bayesdrop._regression.fitting.objective import LogPosterior
from bayesdrop.exceptions import ConvergenceWarning, _warn

_MOST_ROUNDS = 300
_LARGEST_LOG_RISE = 4.0  # of a variance in one round, which multiplies a mean by e²
_LOG_UNIT = 100.0  # Rounding may leave larger variances a relative gap.
_MODE_TOLERANCE = 1e-6
_TYPICAL_GAP = 0.004  # in a row's variance; under a log link, 0.2% of its mean
_LARGEST_GAP = 0.05  # in any row's log(1 + variance)


def centred(density: LogPosterior, mode: Mode) -> tuple[LogPosterior, Mode]:
    """From the density and its mode to the smoothed ones. The identity link needs no such step."""
    plain, problem = density.likelihood, density.likelihood.problem
    if problem.family.link.in_units_of_y:
        return density, mode
    # Under a log link a mean grows with exp(variance / 2). Other links feel only its relative size.
    is_log = problem.family.link is LOG
    rise, unit = (_LARGEST_LOG_RISE, _LOG_UNIT) if is_log else (np.inf, 1.0)
    variance, last_gap = np.zeros((2, *mode.at.curvature.shape))
    shares = np.ones_like(variance)
    for _ in range(_MOST_ROUNDS):
        wanted = _variances(density, mode)
        if _agree(wanted, variance, np.abs(mode.at.curvature), unit):
            return density, mode
        # A row that overshot takes a smaller share of its gap, or it would swing for ever.
        gap = wanted - variance
        shares = np.where(gap * last_gap < 0, shares / 2, np.minimum(1.2 * shares, 1.0))
        variance, last_gap = variance + np.minimum(shares * gap, rise), gap
        likelihood = plain.smoothed(variance)
        density = LogPosterior(problem, density.shrinkage, likelihood, density.weights)
        mode = find_mode(density, _MODE_TOLERANCE, mode.point)
        if not mode.converged:
            break
    _warn(
        "Laplace's normal did not settle on a centre, so its predictions' means may be off. A "
        "smaller prior_scale would help, and method='auto' draws from the posterior itself.",
        ConvergenceWarning,
    )
    return density, mode


def _variances(density: LogPosterior, mode: Mode) -> NDArray:
    """By row and output; 0 for a row that is held out."""
    precisions = (density.precision(mode.at, output=k) for k in range(density.likelihood.outputs))
    variances = np.column_stack([each.thinned_variance(density.odds) for each in precisions])
    return np.where(density.weights[:, None] > 0, variances, 0.0)


def _agree(wanted: NDArray, variance: NDArray, curvature: NDArray, unit: float) -> bool:
    """Gaps are absolute for variances below `unit`, and relative above it."""
    gaps = np.abs(wanted - variance) / (1 + variance / unit)
    is_close = np.sum(curvature * gaps) <= _TYPICAL_GAP * curvature.sum()
    return bool(is_close and np.abs(np.log1p(wanted) - np.log1p(variance)).max() < _LARGEST_GAP)
