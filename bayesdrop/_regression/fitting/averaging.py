"""Averaging two classes' probabilities over Laplace's approximation, in closed form."""

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.fitting.objective import Evaluation, LogPosterior
from bayesdrop._regression.precision.tall import Curvature, Precision


def precision_at(density: LogPosterior, at: Evaluation) -> Precision:
    curvature = Curvature(density.design, np.maximum(at.curvature[:, 0], 0.0))
    return density.likelihood.problem.form(curvature, density.odds, density.prior_sd)


def averaged_log_odds(h: NDArray, variance: NDArray) -> NDArray:
    """MacKay's (1992) probit approximation to the mean of a logistic under a normal."""
    return h / np.sqrt(1 + np.pi / 8 * variance)
