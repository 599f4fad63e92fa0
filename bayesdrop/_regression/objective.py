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
from bayesdrop._regression.blocks import Predictor, Variables
from bayesdrop._regression.problem import Problem
from bayesdrop._regression.rows import Matrix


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
        return expected_loglik(self.family, y, mu, params, terms, w, **how)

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
        free = self.split(point)[1]
        d_free = np.zeros(len(free))
        for name, moved in self.params(free + 1j * COMPLEX_STEP * np.eye(len(free))).items():
            d_free += moved.imag.reshape(len(free), -1) @ np.ravel(found.d_params[name])
        return np.concatenate([total, d_w.ravel(), d_free / COMPLEX_STEP])


class Likelihood:
    """The expected log-likelihood at a rate for each column; at None, that of the test stage."""

    def __init__(self, problem: Problem, rates: NDArray | None, gaussian: bool = False) -> None:
        design, response, parameters = problem.design, problem.response, problem.parameters
        self.problem, self.outputs = problem, problem.outputs
        self.starts = [parameter.start(response) for parameter in parameters]
        ends = pairwise(accumulate((len(start) for start, _ in self.starts), initial=0))
        self.parameters = [
            (p, slice(*e), p.argument) for p, e in zip(parameters, ends, strict=True)
        ]
        self._form = _Form(problem.family, self.parameters, self.outputs, design.shift, gaussian)
        self.split, self.params = self._form.split, self._form.params
        self.drops = rates is not None and bool(rates.any())
        with_terms = partial(_with_terms, rates if self.drops else None, design.entries)
        self._blocks = design.rows.apply(with_terms)
        self._by_row = response.y, response.offset, response.trials

    def evaluate(self, points: NDArray, weights: NDArray, gradient: bool = True) -> Evaluation:
        """At several points in one pass over the rows; the curvature is the last point's."""
        block_sums = partial(self._form.evaluate, points, gradient)
        values: Any = 0.0
        gradients: Any = 0.0
        curvatures, capped = [], 0
        for part in self._blocks.map(block_sums, *self._by_row, weights):
            values, gradients = values + part.value, gradients + part.gradient
            curvatures.append(part.curvature)
            capped += part.capped
        return Evaluation(values, gradients, np.concatenate(curvatures), capped)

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
        predictor: Predictor,
        likelihood: Likelihood | None = None,
        weights: NDArray | None = None,
    ) -> None:
        self.likelihood = likelihood = likelihood or Likelihood(problem, predictor.rates)
        self.design = problem.design
        self.weights = problem.response.weights if weights is None else weights
        self.odds, self.prior_sd = predictor.odds, problem.prior_sd(predictor)
        sd = np.repeat(self.prior_sd, problem.outputs)
        mean = np.zeros(len(sd))
        mean[: problem.outputs] = problem.intercept_mean
        # `own_curvature` is a rough one for each free value, to start the search with.
        self.start, self.own_curvature = mean, np.zeros(0)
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
            deviation = point - self._prior_mean
            pull = self._precision * deviation
            found.value[index] -= pull @ deviation / 2
            if gradient:
                found.gradient[index] -= pull
        return found
