"""The normal family's dropout posterior, which is normal-inverse-gamma.

Averaging over masks adds a quadratic penalty to the sum of squares: ridge regression in which each
coefficient's penalty is rate / (1 − rate) times its column's sum of squares about the centre.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.normal import SIGMA_SHAPE, sigma_rate
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import Problem, Shrinkage
from bayesdrop._regression.precision.grouped import Grouped
from bayesdrop._regression.precision.tall import Tall

# With this many rows, and this many for each column, leverages are too small to tell apart.
_MANY_ROWS = 10_000
_MANY_ROWS_PER_COLUMN = 100
_FEWEST_DIGITS = 1e-5  # A smaller share of y's variance is lost in the difference of two sums.


class Conjugate:
    """θ | σ ~ N(`mean`, σ² Λ⁻¹) and σ² ~ inverse-gamma(`shape`, `rate`)."""

    def __init__(self, problem: Problem, shrinkage: Shrinkage) -> None:
        self._problem, (rows, columns) = problem, problem.design.shape
        self._weights, self._spread = problem.response.weights, problem.response.spread
        self._total = float(self._weights.sum())
        self.precision = problem.form(problem.curvature, shrinkage.odds, shrinkage.prior_sd)
        is_tall = isinstance(self.precision, Tall)
        self.is_pooled = is_tall and rows >= max(_MANY_ROWS, _MANY_ROWS_PER_COLUMN * columns)
        if isinstance(self.precision, Tall | Grouped):
            self._standard_mean = self.precision.solve(problem.products)
        else:
            self._standard_mean = self.precision.regress(problem.target[:, None])[:, 0]
        self.mean = self._spread * self._standard_mean
        self.mean[0] += problem.intercept_mean
        self.shape = SIGMA_SHAPE + self._total / 2

    @cached_property
    def rate(self) -> float:
        return sigma_rate(self._problem.response) + self._spread**2 * sum(self._squares) / 2

    def draw(self, count: int, rng: np.random.Generator) -> Variables:
        """Independent draws."""
        sigma = np.sqrt(self.rate / rng.gamma(self.shape, size=count))
        theta, _ = self.precision.draw(count, rng)
        theta *= sigma[:, None]
        theta += self.mean
        return self._problem.coefficients(theta) | {"sigma": sigma}

    def draw_laplace(
        self, count: int, rng: np.random.Generator
    ) -> tuple[NDArray, NDArray, NDArray]:
        """Draws of θ and σ from Laplace's approximation in (θ, log σ), and log p − log q."""
        power = 2 * self.shape + len(self.mean)
        mode = np.sqrt(2 * self.rate / power)
        noise = rng.standard_normal(count)
        sigma = mode * np.exp(noise / np.sqrt(2 * power))
        theta, lengths = self.precision.draw(count, rng)
        theta *= mode
        theta += self.mean
        log_p = -power * np.log(sigma) - (self.rate + mode**2 * lengths / 2) / sigma**2
        return theta, sigma, log_p + (lengths + noise**2) / 2

    def loo_errors(self) -> NDArray:
        return self._spread * self._residuals / self._unexplained

    def typical_error(self) -> float:
        """The root mean square of `loo_errors`, were every row's leverage the mean."""
        return self._spread * np.sqrt(self._squares[0] / self._total) / self._mean_unexplained

    def calibrated_variance(self) -> float:
        """The σ² at which leave-one-out predictive variances match the squared errors."""
        spread = 1 + self.loo_spread()
        if self.is_pooled:
            variance = self.typical_error() ** 2 * np.average(1 / spread, weights=self._weights)
        else:
            variance = np.average(self.loo_errors() ** 2 / spread, weights=self._weights)
        return float(max(variance, (1e-12 * self._spread) ** 2))

    def noise_deficit(self) -> float:
        """The residuals' own estimate of σ², over the posterior's. Too wide a prior raises it."""
        squares, penalty = self._squares
        # No prior would change the intercept's part.
        beside_mean = 1 - 1 / self._problem.observations
        return beside_mean * squares / max(squares + penalty, 1e-300) / self._mean_unexplained

    def loo_spread(self) -> NDArray:
        """The variance of each row's predictor when that row is left out, over σ²."""
        return (1 / self._unexplained - 1) / self._problem.one_row

    @cached_property
    def _squares(self) -> tuple[float, float]:
        """Of the residuals, and of the penalty."""
        problem, mean = self._problem, self._standard_mean
        penalty = self.precision.penalty(mean[:, None])[0]
        if isinstance(self.precision, Tall | Grouped):  # with no pass over the rows
            squares = problem.total_squares - problem.products @ mean - penalty
            if squares > _FEWEST_DIGITS * self._total:
                return squares, penalty
        return self._weights @ self._residuals**2, penalty

    @cached_property
    def _residuals(self) -> NDArray:
        return self._problem.target - self._problem.design.dot(self._standard_mean)

    @cached_property
    def _mean_unexplained(self) -> float:
        leverage = self.precision.mean_leverage() * self._total / self._problem.observations
        return max(1 - leverage, 1e-12)

    @cached_property
    def _unexplained(self) -> NDArray | float:
        """1 − the leverage of one observation."""
        if self.is_pooled:
            return self._mean_unexplained
        return np.maximum(1 - self.precision.leverage() * self._problem.one_row, 1e-12)
