"""Metropolis acceptance from a noisy log ratio: the penalty method of Ceperley and Dewing.

If the estimate Δ of a log acceptance ratio is normal with variance v, then accepting with
probability min(1, exp(Δ − v/2)) keeps detailed balance exactly.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Correction(NamedTuple):
    """An estimate of a log acceptance ratio, its variance, and what that variance costs."""

    delta: float
    variance: float = 0.0
    penalty: float = 0.0

    @classmethod
    def from_estimates(cls, estimates: NDArray) -> "Correction":
        """From independent, unbiased, roughly normal estimates; a single one is exact."""
        n = len(estimates)
        if not np.isfinite(estimates).all():
            return cls(-np.inf)
        if n == 1:
            return cls(float(estimates[0]))
        v = float(estimates.var(ddof=1)) / n
        # Half the variance, and the next two terms of the series for having had to estimate it.
        penalty = v / 2 + v**2 / (4 * (n + 1)) + v**3 / (3 * (n + 1) * (n + 3))
        return cls(float(estimates.mean()), v, penalty)

    @property
    def acceptance(self) -> float:
        return float(np.exp(min(0.0, self.delta - self.penalty)))
