"""The log density of a regression's dropout posterior and its gradient, summed over blocks of rows.

    log p(θ | y) = log prior(θ) + Σᵢ weightᵢ · E log q(yᵢ | hᵢ) + constant,

where E averages over the masks that thin the terms of the predictor hᵢ.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Expected, Family, Parameter
from bayesdrop._families.formulas import COMPLEX_STEP
from bayesdrop._families.likelihood import expected_loglik
from bayesdrop._families.softmax import LargestApart
from bayesdrop._kernel.terms import Terms
from bayesdrop._regression.design.row_blocks import Matrix
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import Problem, Shrinkage
from bayesdrop._regression.precision.tall import Curvature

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

    def evaluate(self, points: NDArray, gradient: bool, block: Any, *rows: Any) -> Evaluation:
        """As `Likelihood.evaluate`, for one block."""
        (_, terms), weights = block, rows[-1]
        by_point = np.broadcast_to(weights.T, (len(points), len(weights)))
        # Where only a mean and a variance matter, several points are one long set of rows.
        stacks = not (self.parameters or self.family.per_class) and (terms is None or self.gaussian)
        step = max(_ROWS_STACKED // len(weights), 1) if stacks else 1
        # Fits take classes as independent. So scaled, their differences get the right variance.
        spread = self.outputs / max(self.outputs - 1, 1)
        values, gradients, curvatures, capped = [], [], [], 0
        with np.errstate(all="ignore"):  # An optimiser backs away from what is not finite.
            for some in (slice(start, start + step) for start in range(0, len(points), step)):
                counts = by_point[some]
                found = self._expected(points[some], gradient, block, *rows[:-1], counts)
                values.append(np.vecdot(counts, found.rows.reshape(counts.shape)))
                capped = max(capped, found.capped)
                if gradient:
                    gradients.append(self._gradient(points[some], found, block[0], counts))
                if weights.ndim > 1:
                    curvatures.append(_weighted(found.curvature, spread * counts))
        value, slope, bend = (np.concatenate(v or [[]]) for v in (values, gradients, curvatures))
        return Evaluation(value, slope, bend, capped)

    def pointwise(self, points: NDArray, block: Any, *rows: Any) -> NDArray:
        with np.errstate(over="ignore", invalid="ignore"):
            found = (self._expected(point[None], False, block, *rows).rows for point in points)
            return np.column_stack(list(found))

    def _expected(self, points: NDArray, gradient: bool, block: Any, *rows: Any) -> Expected:
        """Of all the rows at the first point, then at the next, and so on."""
        (Z, terms), (y, offset, trials, variance, weights), count = block, rows, len(points)
        theta, free = self.split(points)
        theta = theta[0] if self.family.per_class else theta[..., 0].T
        w = theta[1:]  # with a column for each class, or else for each point
        mu = Z @ w + (theta[0] - self.shift @ w)
        if not self.family.per_class:
            mu, w = np.ravel(mu.T + offset), w if count > 1 else w[:, 0]
        params = self.params(free[0])
        params |= {} if trials is None else {"trials": np.tile(trials, count)}
        how: Any = {"row_weights": weights.ravel(), "gaussian": self.gaussian, "gradient": gradient}
        if variance is not None:
            how["variance"] = variance if self.family.per_class else np.tile(variance[:, 0], count)
        y = np.tile(y, count)
        return expected_loglik(self.family, y, mu, params, terms, w, rough=self.rough, **how)

    def _gradient(self, points: NDArray, found: Expected, Z: Matrix, weights: NDArray) -> NDArray:
        d_mu = _weighted(found.d_mu, weights)
        d_mu = d_mu[0] if self.family.per_class else d_mu[..., 0].T  # with the columns of w
        total = d_mu.sum(axis=0)
        d_w = Z.T @ d_mu - self.shift[:, None] * total + found.d_w.reshape(-1, len(total))
        free = self.split(points[0])[1]
        d_free = np.zeros((len(points), len(free)))
        for name, moved in self.params(free + 1j * COMPLEX_STEP * np.eye(len(free))).items():
            d_free += moved.imag.reshape(len(free), -1) @ np.ravel(found.d_params[name])
        d_theta = np.vstack([total, d_w]).reshape(-1, len(points)).T
        return np.hstack([d_theta, d_free / COMPLEX_STEP])


def _weighted(by_row: NDArray, weights: NDArray) -> NDArray:
    """As (points, rows, outputs)."""
    return weights[..., None] * by_row.reshape(*weights.shape, -1)


class Likelihood:
    """The expected log-likelihood at a rate for each column; at None, that of the test stage."""

    def __init__(
        self, problem: Problem, rates: NDArray | None, gaussian: bool = False, rough: bool = False
    ) -> None:
        design, response, parameters = problem.design, problem.response, problem.parameters
        self.problem, self.outputs, self.gaussian = problem, problem.outputs, gaussian
        self.starts = [parameter.start(response) for parameter in parameters]
        ends = pairwise(accumulate((len(start) for start, _ in self.starts), initial=0))
        self._own = [(p, slice(*e), p.argument) for p, e in zip(parameters, ends, strict=True)]
        self._form = _Form(problem.family, self._own, self.outputs, design.shift, gaussian, rough)
        self.split, self.params = self._form.split, self._form.params
        self.rates, self.drops = rates, rates is not None and bool(rates.any())
        rates = rates if self.drops else None
        with_terms = partial(_with_terms, rates, design.entries, problem.pilot)
        self._blocks = design.rows.apply(with_terms)
        self._by_row: Any = response.y, response.offset, response.trials, None

    def evaluate(self, points: NDArray, weights: NDArray, gradient: bool = True) -> Evaluation:
        """At several points, in one pass over the rows.

        Curvatures take an array of rows each, so they come only if `weights` has a column for each
        point.
        """
        block_sums = partial(self._form.evaluate, points, gradient)
        values: Any = 0.0
        gradients: Any = 0.0
        curvatures, capped = [], 0
        for part in self._blocks.map(block_sums, *self._by_row, weights):
            values, gradients = values + part.value, gradients + part.gradient
            curvatures.append(part.curvature)
            capped += part.capped
        return Evaluation(values, gradients, np.hstack(curvatures), capped)

    @property
    def needs_pilot(self) -> bool:
        return self.drops and self.problem.family.per_class and self.problem.pilot is None

    def near(self, point: NDArray) -> "Likelihood":
        """A softmax's likelihood, with the terms that are largest at `point` taken exactly."""
        problem = replace(self.problem, pilot=self.split(point)[0][1:])
        return Likelihood(problem, self.rates, self.gaussian)

    def smoothed(self, variance: NDArray | None) -> "Likelihood":
        """Also averaged over normal noise in each predictor, of this variance by row and output."""
        twin = copy(self)
        twin._by_row = *self._by_row[:-1], variance
        return twin

    @property
    def variance(self) -> NDArray | None:
        return self._by_row[-1]

    def variables(self, points: NDArray) -> Variables:
        """Points, as the posterior's variables."""
        theta, free = self.split(points)
        theta = theta if self.problem.family.per_class else theta[..., 0]
        found = self.problem.coefficients(theta)
        for parameter, place, _ in self._own:
            found |= parameter.variables(free[:, place])
        return found

    def pointwise(self, points: NDArray) -> NDArray:
        """Unweighted, as (points, rows)."""
        by_row = partial(self._form.pointwise, points)
        return self._blocks.join(by_row, *self._by_row, self.problem.response.weights).T


def _with_terms(rates: Any, entries: NDArray, pilot: Any, Z: Matrix) -> tuple[Matrix, Terms | None]:
    if rates is None:
        return Z, None
    terms = Terms.build(Z, rates, entries)
    return Z, terms if pilot is None else LargestApart.of(terms, pilot)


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
        self.design, self.shrinkage = problem.design, shrinkage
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
        return evaluate_together([self], point[None])[0]

    def without(self, rows: NDArray) -> "LogPosterior":
        twin = copy(self)
        twin.weights = np.where(rows, 0.0, self.weights)
        return twin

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

    def precision(self, at: Evaluation, form: Any = None, output: int = 0) -> Any:
        """The `Precision`, by default in the cheapest form, that the rows' curvature gives.

        Rows whose log density bends upwards are left out.
        """
        rows = at.curvature[:, output]
        curvature = Curvature(self.design, np.maximum(rows, 1e-12 * np.abs(rows)))
        return (form or self.likelihood.problem.form)(curvature, self.odds, self.prior_sd)


def evaluate_together(densities: Sequence[LogPosterior], points: NDArray) -> list[Evaluation]:
    """Each at its own point, in one pass. They differ only in their rows' weights and priors."""
    weights = np.array([density.weights for density in densities]).T
    values, gradients, curvatures, capped = densities[0].likelihood.evaluate(points, weights)
    priors = (density.log_prior(point) for density, point in zip(densities, points, strict=True))
    return [
        Evaluation(values[k] + value, gradients[k] + slope, curvatures[k], capped)
        for k, (value, slope) in enumerate(priors)
    ]
