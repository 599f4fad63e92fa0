"""A prior for few true features among many, which keeps every fit that a normal prior allows.

Each coefficient is normal with a variance of its own, and the variances are fitted under the
hyperbolic law, a scale mixture of normals with the Laplace distribution's tails:

    log p(w) = −√(w² + ε²) / b + constant.

EM for such a mixture alternates a ridge fit with the variance b √(w² + ε²), and converges to the
mode under that law. The mode is unique and nearly the lasso's, and L-BFGS reaches it sooner.
Dropout plays no part in it. The variances are then held fixed, as the prior of the model.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.normal import STANDARD_NOISE
from bayesdrop._families.response import Response
from bayesdrop._regression.fitting.objective import Likelihood, LogPosterior
from bayesdrop._regression.model.problem import Problem, Shrinkage

# It sets ε: a coefficient near 0 has this share of its sampling variance as its prior variance.
_IDLE_SHARE = 0.02


def plain_likelihood(problem: Problem) -> Likelihood:
    """Without dropout. The conjugate family's σ is held at the sd of y, as its mode can be 0."""
    if problem.family.conjugate:
        response = Response(problem.target, problem.response.weights, np.zeros(len(problem.target)))
        problem = replace(problem, family=STANDARD_NOISE, response=response)
    return Likelihood(problem, None)


def information(problem: Problem) -> NDArray:
    """Roughly the precision of each feature's coefficient, were it fitted alone."""
    family, response = problem.family, problem.response
    per_row = 1.0 if family.conjugate else family.information(response) / problem.unit**2
    squares = np.maximum(response.weights.sum() * problem.variances, 1.0)
    return per_row * squares * problem.predictor.features.design.scale**2


class HeavyTailed(LogPosterior):
    """The features' prior sd stands for b. A feature's classes share one variance."""

    def __init__(
        self, likelihood: Likelihood, plain: Shrinkage, information: NDArray, weights: Any = None
    ) -> None:
        super().__init__(likelihood.problem, plain, likelihood, weights)
        self._place = likelihood.problem.predictor.places[0]
        self._b = self.prior_sd[self._place]
        self._epsilon = _IDLE_SHARE / (self._b * information)
        likelihood.split(self._precision)[0][self._place] = 0.0

    def log_prior(self, point: NDArray) -> tuple[float, NDArray]:
        value, slope = super().log_prior(point)
        w, size = self.likelihood.split(point)[0][self._place], self._size(point)
        self.likelihood.split(slope)[0][self._place] = -w / (self._b * size)[:, None]
        return value - np.sum((size - self._epsilon) / self._b), slope

    def prior_sd_at(self, point: NDArray) -> NDArray:
        sd = self.prior_sd.copy()
        sd[self._place] *= self.relative(point)
        return sd

    def relative(self, point: NDArray) -> NDArray:
        """Each feature's fitted sd, as a multiple of b."""
        return np.sqrt(self._size(point) / self._b)

    def _size(self, point: NDArray) -> NDArray:
        w = self.likelihood.split(point)[0][self._place]
        return np.sqrt(np.einsum("jk,jk->j", w, w) + self._epsilon**2)
