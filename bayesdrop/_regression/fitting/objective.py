"""The log density of a regression's dropout posterior and its gradient, summed over blocks of rows.

    log p(θ | y) = log prior(θ) + Σᵢ weightᵢ · E log q(yᵢ | hᵢ) + constant,

where E averages over the masks that thin the terms of the predictor hᵢ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Expected, Family, Parameter
from bayesdrop._families.formulas import COMPLEX_STEP
from bayesdrop._families.likelihood import expected_loglik
from bayesdrop._kernel.terms import Terms
from bayesdrop._regression.design.row_blocks import Matrix
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import Problem, Shrinkage

_ROWS_STACKED = 2**15


class Evaluation(NamedTuple):
    value: Any
    gradient: NDArray
    curvature: NDArray  # weighted, for each row and output
    capped: int  # how many rows were past the kernel's cost cap


@dataclass(frozen=True)
class _Form:
    """All that a block of rows needs to know besides its own values."""

    family: Family
    parameters: Sequence[tuple[Parameter, slice, str]]  # with its place and its name in formulas
    outputs: int
    shift: NDArray
    gaussian: bool
    rough: bool

    def split(self, points: NDArray) -> tuple[NDArray, NDArray]:
        """θ, and the free values of the family's parameters."""
        size = (len(self.shift) + 1) * self.outputs
        theta = points[..., :size].reshape(*points.shape[:-1], -1, self.outputs)
        return theta, points[..., size:]

    def params(self, free: NDArray) -> Variables:
        return {name: p.variables(free[..., place])[name] for p, place, name in self.parameters}

    def expected(self, point: NDArray, gradient: bool, block: Any, *rows: Any) -> Expected:
        (Z, terms), (y, offset, trials, weights) = block, rows
        theta, free = self.split(point)
        theta = theta if self.family.per_class else theta[:, 0]
        w = theta[1:]
        mu = Z @ w + (theta[0] - self.shift @ w) + (0.0 if self.family.per_class else offset)
        params = self.params(free) | ({} if trials is None else {"trials": trials})
        how = {"row_weights": weights, "gaussian": self.gaussian, "gradient": gradient}
        return expected_loglik(self.family, y, mu, params, terms, w, rough=self.rough, **how)

    def evaluate(self, points: NDArray, gradient: bool, block: Any, *rows: Any) -> Evaluation:
        """As `Likelihood.evaluate`, for one block."""
        (Z, terms), weights = block, rows[-1]
        by_point = np.broadcast_to(weights.T, (len(points), len(weights)))
        simple = not self.parameters and not self.family.per_class
        stacks = simple and (terms is None or self.gaussian)
        step = max(_ROWS_STACKED // len(weights), 1) if stacks else 1
        evaluate = self._stacked if stacks else self._single
        values, curvatures, capped = np.empty(len(points)), [], 0
        gradients = np.empty(points.shape if gradient else 0)
        with np.errstate(all="ignore"):  # An optimiser backs away from what is not finite.
            for some in (slice(start, start + step) for start in range(0, len(points), step)):
                found = evaluate(points[some], gradient, Z, terms, *rows[:-1], by_point[some])
                values[some], capped = found.value, max(capped, found.capped)
                if gradient:
                    gradients[some] = found.gradient
                if weights.ndim > 1:
                    curvatures.append(found.curvature)
        curvature = np.concatenate(curvatures) if curvatures else found.curvature[-1]
        return Evaluation(values, gradients, curvature, capped)

    def _single(
        self, points: NDArray, gradient: bool, Z: Any, terms: Any, *rows: Any
    ) -> Evaluation:
        [point], [weights] = points, rows[-1]
        found = self.expected(point, gradient, (Z, terms), *rows[:-1], weights)
        slope: Any = self._gradient(point, found, Z, weights) if gradient else None
        curvature = weights[:, None] * found.curvature.reshape(1, len(weights), -1)
        # Fits take classes as independent. So scaled, their differences get the right variance.
        curvature *= self.outputs / max(self.outputs - 1, 1)
        return Evaluation(weights @ found.rows, slope, curvature, found.capped)

    def _stacked(
        self, points: NDArray, gradient: bool, Z: Any, terms: Any, *rows: Any
    ) -> Evaluation:
        """Where only a mean and a variance matter, several points are one long set of rows."""
        (y, offset, trials, weights), w = rows, points[:, 1:]
        mu = w @ Z.T + ((points[:, 0] - w @ self.shift)[:, None] + offset)
        params = {} if trials is None else {"trials": np.tile(trials, len(w))}
        how = {"row_weights": weights.ravel(), "gaussian": True, "gradient": gradient}
        y = np.tile(y, len(w))
        found = expected_loglik(self.family, y, mu.ravel(), params, terms, w.T, **how)
        values, d_mu, curvature = (weights * part.reshape(mu.shape) for part in found[:3])
        slope: Any = None
        if gradient:
            total = d_mu.sum(axis=1, keepdims=True)
            slope = np.hstack([total, d_mu @ Z - total * self.shift + found.d_w.T])
        return Evaluation(values.sum(axis=1), slope, curvature[..., None], found.capped)

    def pointwise(self, points: NDArray, block: Any, *rows: Any) -> NDArray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.stack(
                [self.expected(point, False, block, *rows).rows for point in points], axis=1
            )

    def _gradient(self, point: NDArray, found: Expected, Z: Matrix, weights: NDArray) -> NDArray:
        d_mu = weights[:, None] * found.d_mu.reshape(len(weights), -1)
        total = d_mu.sum(axis=0)
        d_w = Z.T @ d_mu - self.shift[:, None] * total + found.d_w.reshape(-1, self.outputs)
        free = self.split(point)[1]
        d_free = np.zeros(len(free))
        for name, moved in self.params(free + 1j * COMPLEX_STEP * np.eye(len(free))).items():
            d_free += moved.imag.reshape(len(free), -1) @ np.ravel(found.d_params[name])
        return np.concatenate([total, d_w.ravel(), d_free / COMPLEX_STEP])


class Likelihood:
    """The expected log-likelihood at a rate for each column; at None, that of the test stage."""

    def __init__(
        self, problem: Problem, rates: NDArray | None, gaussian: bool = False, rough: bool = False
    ) -> None:
        design, response, parameters = problem.design, problem.response, problem.parameters
        self.problem, self.outputs = problem, problem.outputs
        self.starts = [parameter.start(response) for parameter in parameters]
        ends = pairwise(accumulate((len(start) for start, _ in self.starts), initial=0))
        self.parameters = [
            (p, slice(*e), p.argument) for p, e in zip(parameters, ends, strict=True)
        ]
        self._form = _Form(
            problem.family, self.parameters, self.outputs, design.shift, gaussian, rough
        )
        self.split, self.params = self._form.split, self._form.params
        self.drops = rates is not None and bool(rates.any())
        with_terms = partial(_with_terms, rates if self.drops else None, design.entries)
        self._blocks = design.rows.apply(with_terms)
        self._by_row, self._rates = (response.y, response.offset, response.trials), rates

    def of(self, problem: Problem) -> "Likelihood":
        """The same for other rows."""
        return Likelihood(problem, self._rates, self._form.gaussian)

    def evaluate(self, points: NDArray, weights: NDArray, gradient: bool = True) -> Evaluation:
        """At several points, in one pass over the rows.

        If `weights` has a column for each point, each gets its curvature; otherwise only the last.
        """
        block_sums = partial(self._form.evaluate, points, gradient)
        values: Any = 0.0
        gradients: Any = 0.0
        curvatures, capped = [], 0
        for part in self._blocks.map(block_sums, *self._by_row, weights):
            values, gradients = values + part.value, gradients + part.gradient
            curvatures.append(part.curvature)
            capped += part.capped
        return Evaluation(values, gradients, np.concatenate(curvatures, axis=-2), capped)

    def variables(self, points: NDArray) -> Variables:
        """Points, as the posterior's variables."""
        theta, free = self.split(points)
        theta = theta if self.problem.family.per_class else theta[..., 0]
        found = self.problem.coefficients(theta)
        for parameter, place, _ in self.parameters:
            found |= parameter.variables(free[:, place])
        return found

    def pointwise(self, points: NDArray) -> NDArray:
        """Unweighted, as (points, rows)."""
        by_row = partial(self._form.pointwise, points)
        return self._blocks.join(by_row, *self._by_row, self.problem.response.weights).T


def _with_terms(rates: NDArray | None, entries: NDArray, Z: Matrix) -> tuple[Matrix, Terms | None]:
    return Z, None if rates is None else Terms.build(Z, rates, entries)


class LogPosterior:
    """Up to a constant, for any family but the conjugate one, whose prior on θ involves σ."""

    def __init__(
        self,
        problem: Problem,
        shrinkage: Shrinkage,
        likelihood: Likelihood | None = None,
        weights: NDArray | None = None,
    ) -> None:
        self.likelihood = likelihood = likelihood or Likelihood(problem, shrinkage.rates)
        self.design = problem.design
        self.weights = problem.response.weights if weights is None else weights
        self.odds, self.prior_sd = shrinkage.odds, shrinkage.prior_sd
        sd = np.repeat(self.prior_sd, problem.outputs)
        mean = np.zeros(len(sd))
        mean[: problem.outputs] = problem.intercept_mean
        # `own_curvature` is a rough one for each free value, to start the search with.
        self.start, self.own_curvature = mean.copy(), np.zeros(0)
        if problem.family.start:
            self.start[0] = problem.family.start(problem.response)
        for own, (start, information) in zip(problem.parameters, likelihood.starts, strict=True):
            mean, sd = np.r_[mean, [own.mean] * len(start)], np.r_[sd, [own.sd] * len(start)]
            self.start = np.r_[self.start, start]
            self.own_curvature = np.r_[self.own_curvature, information + own.sd**-2]
        self._prior_mean, self._precision = mean, sd**-2.0

    def __call__(self, point: NDArray) -> Evaluation:
        found = self.at_many(point[None])
        return found._replace(value=found.value[0], gradient=found.gradient[0])

    def at_many(self, points: NDArray, gradient: bool = True) -> Evaluation:
        found = self.likelihood.evaluate(points, self.weights, gradient)
        for index, point in enumerate(points):
            value, slope = self.log_prior(point)
            found.value[index] += value
            if gradient:
                found.gradient[index] += slope
        return found

    def log_prior(self, point: NDArray) -> tuple[float, NDArray]:
        """And its gradient."""
        deviation = self._prior_mean - point
        pull = self._precision * deviation
        return -(pull @ deviation) / 2, pull

    def prior_sd_at(self, point: NDArray) -> NDArray:
        """Of the normal prior that pulls on θ there as this one does."""
        return self.prior_sd


def evaluate_together(densities: Sequence[LogPosterior], points: NDArray) -> list[Evaluation]:
    """Each at its own point, in one pass. They differ only in their rows' weights and priors."""
    weights = np.array([density.weights for density in densities]).T
    found = densities[0].likelihood.evaluate(points, weights)
    priors = (density.log_prior(point) for density, point in zip(densities, points, strict=True))
    return [
        Evaluation(
            found.value[k] + value, found.gradient[k] + slope, found.curvature[k], found.capped
        )
        for k, (value, slope) in enumerate(priors)
    ]
