"""Averaging two classes' probabilities over Laplace's approximation, in closed form."""

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.objective import Evaluation, LogPosterior
from bayesdrop._regression.precision import Curvature, Tall


def precision_at(density: LogPosterior, at: Evaluation) -> Tall:
    curvature = Curvature(density.design, np.maximum(at.curvature[:, 0], 0.0))
    return Tall(curvature, density.odds, density.prior_sd)


def averaged_log_odds(h: NDArray, variance: NDArray) -> NDArray:
    """MacKay's (1992) probit approximation to the mean of a logistic under a normal."""
    return h / np.sqrt(1 + np.pi / 8 * variance)
