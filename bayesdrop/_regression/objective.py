"""The log density (9) of a GLM, and its gradient, summed over blocks of rows.

A *point* holds θ, with a column for each output, then the logs of the family's own parameters.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.likelihood import Expected, expected_loglik
from bayesdrop._kernel.terms import Terms
from bayesdrop._regression.problem import (
    LOG_ALPHA_SD,
    LOG_GAP_SD,
    Problem,
    Setting,
    centred_cutpoints,
)
from bayesdrop._regression.rows import Matrix
from bayesdrop._regression.softmax import expected_log_softmax

# The name that a family's own positive parameter has in the posterior.
OWN_PARAMETER = {
    "normal": "sigma",
    "negative_binomial": "alpha",
    "gamma": "alpha",
    "ordinal": "cutpoint_gaps",
}


class Evaluation(NamedTuple):
    value: Any
    gradient: NDArray
    curvature: NDArray  # weighted, for each row and output
    capped: int  # how many rows were past the kernel's cost cap


@dataclass(frozen=True)
class _Form:
    """All that a block needs to know besides its own rows."""

    family: str
    outputs: int
    shift: NDArray
    gaussian: bool

    def split(self, points: NDArray) -> tuple[NDArray, NDArray]:
        size = (len(self.shift) + 1) * self.outputs
        theta = points[..., :size].reshape(*points.shape[:-1], -1, self.outputs)
        return theta, points[..., size:]

    def expected(self, point: NDArray, gradient: bool, block: Any, *rows: Any) -> Expected:
        (Z, terms), (y, offset, trials, weights) = block, rows
        theta, logs = self.split(point)
        if self.family == "categorical":
            mu = Z @ theta[1:] + (theta[0] - self.shift @ theta[1:])
            return expected_log_softmax(y, mu, terms, theta[1:], weights)
        w = theta[1:, 0]
        mu = Z @ w + (theta[0, 0] - self.shift @ w) + offset
        params: dict[str, Any] = {} if trials is None else {"trials": trials}
        if self.family == "ordinal":
            params["cutpoints"] = centred_cutpoints(np.exp(logs))
        elif len(logs):
            params[OWN_PARAMETER[self.family]] = np.exp(logs[0])
        return expected_loglik(
            self.family,
            y,
            mu,
            params,
            terms,
            w,
            row_weights=weights,
            gaussian=self.gaussian,
            gradient=gradient,
        )

    def evaluate(self, points: NDArray, gradient: bool, block: Any, *rows: Any) -> Evaluation:
        """Values and gradients at every point, and the curvature at the last."""
        Z, weights = block[0], rows[-1]
        values = np.empty(len(points))
        gradients = np.empty(points.shape if gradient else 0)
        with np.errstate(all="ignore"):  # An optimiser backs away from what is not finite.
            for index, point in enumerate(points):
                found = self.expected(point, gradient, block, *rows)
                values[index] = weights @ found.rows
                if gradient:
                    gradients[index] = self._gradient(point, found, Z, weights)
            curvature = weights[:, None] * found.curvature.reshape(len(weights), -1)
        return Evaluation(values, gradients, curvature, found.capped)

    def pointwise(self, points: NDArray, block: Any, *rows: Any) -> NDArray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.stack(
                [self.expected(point, False, block, *rows).rows for point in points], axis=1
            )

    def _gradient(self, point: NDArray, found: Expected, Z: Matrix, weights: NDArray) -> NDArray:
        d_mu = weights[:, None] * found.d_mu.reshape(len(weights), -1)
        total = d_mu.sum(axis=0)
        d_w = Z.T @ d_mu - self.shift[:, None] * total + found.d_w.reshape(-1, self.outputs)
        d_own = np.ravel(next(iter(found.d_params.values()), []))
        if self.family == "ordinal":
            d_own = -np.cumsum(d_own - d_own.mean())[:-1]
        return np.concatenate([total, d_w.ravel(), d_own * np.exp(self.split(point)[1])])


class Likelihood:
    """The expected log-likelihood at one rate; at None, that of the test stage."""

    def __init__(self, problem: Problem, rate: float | None, gaussian: bool = False) -> None:
        design = problem.design
        self.problem = problem
        self.outputs = problem.outputs
        self._form = _Form(problem.family, self.outputs, design.shift, gaussian)
        self.split = self._form.split
        rates = np.zeros(1) if rate is None else problem.rates(rate)
        self.drops = bool(rates.any())
        self._blocks = design.rows.apply(partial(_with_terms, rates, design.entries))

    def evaluate(self, points: NDArray, weights: NDArray, gradient: bool = True) -> Evaluation:
        """At several points in one pass over the rows; the curvature is the last point's."""
        block_sums = partial(self._form.evaluate, points, gradient)
        values: Any = 0.0
        gradients: Any = 0.0
        curvatures, capped = [], 0
        for part in self._blocks.map(block_sums, *self._row_arrays(weights)):
            values, gradients = values + part.value, gradients + part.gradient
            curvatures.append(part.curvature)
            capped += part.capped
        return Evaluation(values, gradients, np.concatenate(curvatures), capped)

    def pointwise(self, points: NDArray) -> NDArray:
        """Unweighted, as (points, rows)."""
        by_row = partial(self._form.pointwise, points)
        return self._blocks.join(by_row, *self._row_arrays(self.problem.weights)).T

    def _row_arrays(self, weights: NDArray) -> tuple[Any, ...]:
        return self.problem.y, self.problem.offset, self.problem.trials, weights


def _with_terms(rates: NDArray, entries: NDArray, Z: Matrix) -> tuple[Matrix, Terms | None]:
    return Z, Terms.build(Z, rates, entries) if rates.any() else None


class LogPosterior:
    """Up to a constant, for any family but the normal, whose prior on w involves σ."""

    def __init__(
        self, likelihood: Likelihood, setting: Setting, weights: NDArray | None = None
    ) -> None:
        problem = likelihood.problem
        self.likelihood, self.design = likelihood, problem.design
        self.weights = problem.weights if weights is None else weights
        self.odds, self.prior_sd = problem.odds(setting.rate), problem.prior_sd(setting)
        # A rough curvature for each of the family's own parameters, to start the search with.
        logs, own_sd, self.own_curvature = np.zeros(0), 1.0, np.zeros(0)
        if problem.family == "ordinal":
            logs, own_sd = np.log(np.diff(problem.null_cutpoints)), LOG_GAP_SD
            self.own_curvature = problem.class_counts[1:-1] + own_sd**-2
        elif problem.family in OWN_PARAMETER:
            logs, own_sd = np.zeros(1), LOG_ALPHA_SD
            self.own_curvature = np.array([self.weights.sum() / 4 + own_sd**-2])
        self._precision = np.r_[
            np.repeat(self.prior_sd**-2.0, likelihood.outputs), np.full(len(logs), own_sd**-2)
        ]
        self._prior_mean = np.zeros(len(self._precision))
        self._prior_mean[: likelihood.outputs] = problem.intercept_mean
        self.start = self._prior_mean.copy()
        self.start[len(self.start) - len(logs) :] = logs

    def __call__(self, point: NDArray) -> Evaluation:
        found = self.at_many(point[None])
        return found._replace(value=found.value[0], gradient=found.gradient[0])

    def at_many(self, points: NDArray, gradient: bool = True) -> Evaluation:
        found = self.likelihood.evaluate(points, self.weights, gradient)
        for index, point in enumerate(points):
            deviation = point - self._prior_mean
            pull = self._precision * deviation
            found.value[index] -= pull @ deviation / 2
            if gradient:
                found.gradient[index] -= pull
        return found
