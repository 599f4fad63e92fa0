"""The normal family's dropout posterior, which is normal-inverse-gamma.

Averaging over masks adds a quadratic penalty to the sum of squares: ridge regression in which each
coefficient's penalty is rate / (1 − rate) times its column's sum of squares about the centre.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.normal import SIGMA_SHAPE, sigma_rate
from bayesdrop._regression.blocks import Predictor, Variables
from bayesdrop._regression.grouped import Grouped
from bayesdrop._regression.precision import Tall
from bayesdrop._regression.problem import Problem

# With this many rows, and this many for each column, leverages are too small to tell apart.
_MANY_ROWS = 10_000
_MANY_ROWS_PER_COLUMN = 100


class Conjugate:
    """θ | σ ~ N(`mean`, σ² Λ⁻¹) and σ² ~ inverse-gamma(`shape`, `rate`)."""

    def __init__(self, problem: Problem, predictor: Predictor) -> None:
        self._problem, sums, (rows, columns) = problem, problem.sums, problem.design.shape
        self._weights, self._spread = problem.response.weights, problem.response.spread
        self._total = float(self._weights.sum())
        self._pooled = sums is not None and rows >= max(_MANY_ROWS, _MANY_ROWS_PER_COLUMN * columns)
        self._predictor, prior_sd = predictor, problem.prior_sd(predictor)
        self.precision = problem.form(problem.curvature, predictor.odds, prior_sd)
        if sums is not None and isinstance(self.precision, Tall):
            self._standard_mean = self.precision.solve(sums[:-1, -1])
            with_y = np.r_[self._standard_mean, -1.0]
            self._squares = max(float(with_y @ sums @ with_y), 0.0)
        elif isinstance(self.precision, Grouped):
            products, total = problem.products
            self._standard_mean = mean = self.precision.solve(products)
            self._squares = max(
                total - products @ mean - self.precision.penalty(mean[:, None])[0], 0
            )
        else:
            self._standard_mean = self.precision.regress(problem.target[:, None])[:, 0]
            self._squares = float(self._weights @ self._residuals**2)
        self.mean = self._spread * self._standard_mean
        self.mean[0] += problem.intercept_mean
        penalty = self.precision.penalty(self._standard_mean[:, None])[0]
        self.shape = SIGMA_SHAPE + self._total / 2
        self.rate = sigma_rate(self._spread) + self._spread**2 * (self._squares + penalty) / 2

    def draw(self, count: int, rng: np.random.Generator) -> Variables:
        """Independent draws."""
        sigma = np.sqrt(self.rate / rng.gamma(self.shape, size=count))
        theta, _ = self.precision.draw(count, rng)
        theta *= sigma[:, None]
        theta += self.mean
        return self._problem.coefficients(self._predictor, theta) | {"sigma": sigma}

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

    def score(self) -> float:
        """The sum of `pointwise_scores`, from the sufficient statistics where they suffice."""
        return -self._total * (np.log(2 * np.pi * self._loo_error) + 1) / 2

    def pointwise_scores(self) -> NDArray:
        """Each leave-one-out residual's log density, under the normal that fits them all."""
        squares = (self._spread * self._residuals / self._unexplained) ** 2
        return error_scores(squares, self._weights, self._loo_error)

    def calibrated_variance(self) -> float:
        """The σ² at which leave-one-out predictive variances match the squared residuals."""
        return self._mean_square(1) * (self._predictor.features.noise or 1.0)

    @cached_property
    def _loo_error(self) -> float:
        return self._mean_square(2)

    def _mean_square(self, power: int) -> float:
        """Of the residuals, each square divided by (1 − leverage) to this power."""
        if self._pooled:
            total = self._squares / self._unexplained**power
        else:
            total = self._weights @ (self._residuals**2 / self._unexplained**power)
        return float(self._spread**2 * max(total / self._total, 1e-24))

    @cached_property
    def _residuals(self) -> NDArray:
        return self._problem.target - self._problem.design.dot(self._standard_mean)

    @cached_property
    def _unexplained(self) -> NDArray:
        """1 − leverage. A weight counts rows, so no more than one of them is left out."""
        if self._pooled:
            leverage = self.precision.mean_leverage() * min(self._weights.mean(), 1.0)
        else:
            leverage = self.precision.leverage() * np.minimum(self._weights, 1.0)
        return np.maximum(1 - np.asarray(leverage), 1e-12)


def error_scores(squares: NDArray, weights: NDArray, variance: float) -> NDArray:
    """Weighted log densities of errors under a normal of this variance, about their mean square."""
    ratio = squares / max(np.average(squares, weights=weights), 1e-300)
    return -weights * (np.log(2 * np.pi * variance) + (ratio if ratio.any() else 1.0)) / 2
