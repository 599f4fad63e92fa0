"""Averaging two classes' probabilities over Laplace's approximation, in closed form."""

import numpy as np
from numpy.typing import NDArray


def averaged_log_odds(h: NDArray, variance: NDArray) -> NDArray:
    """MacKay's (1992) probit approximation to the mean of a logistic under a normal."""
    return h / np.sqrt(1 + np.pi / 8 * variance)
