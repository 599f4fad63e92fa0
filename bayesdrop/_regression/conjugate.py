"""The normal family's dropout posterior, which is normal-inverse-gamma."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.curvature import Curvature
from bayesdrop._regression.precision import Tall
from bayesdrop._regression.problem import SIGMA_SHAPE, Problem, Setting
from bayesdrop._regression.wide import form_for

# With this many rows, and this many for each column, leverages are too small to tell apart.
_MANY_ROWS = 10_000
_MANY_ROWS_PER_COLUMN = 100


class Linear:
    """What the fits of one normal problem at every rate and prior have in common."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        design, weights = problem.design, problem.weights
        self.target = (problem.y - problem.offset - problem.intercept_mean) / problem.y_scale
        self.total_weight = float(weights.sum())
        # Sufficient statistics: with them a fit takes no further pass over the rows.
        self.sums = design.gram(weights, self.target) if form_for(design) is Tall else None
        self.curvature = Curvature(
            design, weights, None if self.sums is None else self.sums[:-1, :-1]
        )
        enough = max(_MANY_ROWS, _MANY_ROWS_PER_COLUMN * design.shape[1])
        self.pooled_leverage = self.sums is not None and design.shape[0] >= enough


class Conjugate:
    """θ | σ ~ N(`mean`, σ² Λ⁻¹) and σ² ~ inverse-gamma(`shape`, `rate`)."""

    def __init__(self, linear: Linear, setting: Setting) -> None:
        problem = linear.problem
        self._linear, self._problem = linear, problem
        self.precision = form_for(problem.design)(
            linear.curvature, problem.odds(setting.rate), problem.prior_sd(setting)
        )
        if linear.sums is not None and isinstance(self.precision, Tall):
            self._standard_mean = self.precision.solve(linear.sums[:-1, -1])
            with_y = np.r_[self._standard_mean, -1.0]
            self._squares = max(float(with_y @ linear.sums @ with_y), 0.0)
        else:
            self._standard_mean = self.precision.regress(linear.target[:, None])[:, 0]
            self._squares = float(problem.weights @ self._residuals**2)
        self.mean = problem.y_scale * self._standard_mean
        self.mean[0] += problem.intercept_mean
        penalty = self.precision.penalty(self._standard_mean[:, None])[0]
        self.shape = SIGMA_SHAPE + linear.total_weight / 2
        self.rate = problem.sigma_rate + problem.y_scale**2 * (self._squares + penalty) / 2

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Independent draws of θ, one in each row, and of σ."""
        sigma = np.sqrt(self.rate / rng.gamma(self.shape, size=count))
        theta, _ = self.precision.draw(count, rng)
        theta *= sigma[:, None]
        theta += self.mean
        return theta, sigma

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
        return -self._linear.total_weight * (np.log(2 * np.pi * self._loo_error) + 1) / 2

    def pointwise_scores(self) -> NDArray:
        """Each leave-one-out residual's log density, under the normal that fits them all."""
        squares = (self._problem.y_scale * self._residuals / self._unexplained) ** 2
        ratio = squares / max(np.average(squares, weights=self._problem.weights), 1e-300)
        if not ratio.any():
            ratio += 1.0
        return -self._problem.weights * (np.log(2 * np.pi * self._loo_error) + ratio) / 2

    def calibrated_variance(self) -> float:
        """The σ² at which leave-one-out predictive variances match the squared residuals."""
        return self._mean_square(1)

    @cached_property
    def _loo_error(self) -> float:
        return self._mean_square(2)

    def _mean_square(self, power: int) -> float:
        """Of the residuals, each square divided by (1 − leverage) to this power."""
        if self._linear.pooled_leverage:
            total = self._squares / self._unexplained**power
        else:
            total = self._problem.weights @ (self._residuals**2 / self._unexplained**power)
        return float(self._problem.y_scale**2 * max(total / self._linear.total_weight, 1e-24))

    @cached_property
    def _residuals(self) -> NDArray:
        return self._linear.target - self._problem.design.dot(self._standard_mean)

    @cached_property
    def _unexplained(self) -> NDArray:
        """1 − leverage. A weight counts rows, so no more than one of them is left out."""
        weights = self._problem.weights
        if self._linear.pooled_leverage:
            leverage = self.precision.mean_leverage() * min(weights.mean(), 1.0)
        else:
            leverage = self.precision.leverage() * np.minimum(weights, 1.0)
        return np.maximum(1 - np.asarray(leverage), 1e-12)
