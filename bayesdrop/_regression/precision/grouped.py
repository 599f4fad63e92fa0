"""The form of a precision matrix for a design with groups.

The largest factor's effects are eliminated, and only what remains is factorised: the intercept, the
features and the other factors. That needs indicators that are not centred, so the work is done with
the predictor at Z = 0 in place of θ₀, and with no prior on it. θ₀'s prior is a rank-one correction.
"""

from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.precision.tall import JITTER, Curvature, Precision, squared_lengths


class Grouped(Precision):
    def __init__(self, curvature: Curvature, odds: NDArray, prior_sd: NDArray) -> None:
        super().__init__(curvature, odds, prior_sd)
        self._parts = parts = curvature.parts
        self._own = parts.sizes + self._diagonal[parts.own]
        matrix = parts.complement(self._own)
        added = np.r_[0.0, self._diagonal[parts.rest[1:]]]
        diagonal = np.diag(matrix) + added + JITTER * (np.diag(parts.inner) + added)
        for place, block in self._blocks:  # Features precede the factors, so keep their places.
            matrix[place, place] += block
        np.fill_diagonal(matrix, diagonal)
        # LAPACK itself, as `cho_factor` returns an order of memory that every solve would copy.
        self._factor, failed = linalg.lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)
        if failed:
            raise linalg.LinAlgError("The precision of the coefficients is not positive definite.")
        # Each coefficient's covariance with θ₀, and how much θ₀'s prior multiplies its precision.
        self._with_first = self._flat_solve(np.eye(len(prior_sd), 1))
        self._gain = 1 + self._diagonal[0] * self._with_first[0, 0]

    @property
    def log_determinant(self) -> float:
        return (
            np.log(self._own).sum() + 2 * np.log(np.diag(self._factor)).sum() + np.log(self._gain)
        )

    def solve(self, b: NDArray) -> NDArray:
        x = self._flat_solve(b.reshape(len(b), -1))
        return (x - self._with_first * (x[0] * self._diagonal[0] / self._gain)).reshape(b.shape)

    def regress(self, y: NDArray) -> NDArray:
        return self.solve(self._design.tdot(self._weights[:, None] * y))

    def draw_into(self, draws: NDArray, rng: np.random.Generator) -> NDArray:
        noise = rng.standard_normal(draws.shape).T
        rest = linalg.lapack.dtrtrs(self._factor, noise[self._parts.rest])[0]
        x = self._completed(rest, noise[self._parts.own] * np.sqrt(self._own)[:, None])
        x -= self._with_first * (x[0] * (1 - self._gain**-0.5) / self._with_first[0])
        draws[:] = x.T
        return np.einsum("jk,jk->k", noise, noise)

    def variance(self, new: Design) -> NDArray:
        first = self._rest_root[0] - new.shift @ self._rest_root[1:]
        result = new.rows.join(partial(squared_lengths, self._rest_root[1:], first))
        own = np.zeros(new.shape[1] + 1)
        own[self._parts.own] = 1 / self._own
        result += new.rows.join(lambda Z: Z @ own[1:])
        return result - new.dot(self._with_first[:, 0]) ** 2 * self._diagonal[0] / self._gain

    def coefficient_variances(self) -> NDArray:
        result = np.einsum("jk,jk->j", self._rest_root, self._rest_root)
        result[self._parts.own] += 1 / self._own
        result[0] = self._with_first[0, 0]
        return result - self._with_first[:, 0] ** 2 * self._diagonal[0] / self._gain

    @cached_property
    def _rest_root(self) -> NDArray:
        """How θ follows standard normal noise in the coefficients that are not eliminated."""
        return self._completed(np.triu(linalg.lapack.dtrtri(self._factor)[0]), 0.0)

    def _flat_solve(self, b: NDArray) -> NDArray:
        b = b + np.r_[0.0, self._design.shift][:, None] * b[0]
        parts = self._parts
        rest = b[parts.rest] - parts.crossed @ (b[parts.own] / self._own[:, None])
        rest = linalg.lapack.dpotrs(self._factor, rest)[0]
        return self._completed(rest, b[parts.own])

    def _completed(self, rest: NDArray, own: NDArray | float) -> NDArray:
        """θ, from the coefficients that remain and the right-hand side of the eliminated ones."""
        x = np.empty((len(self._diagonal), rest.shape[1]))
        x[self._parts.rest] = rest
        x[self._parts.own] = (own - self._parts.cross @ rest) / self._own[:, None]
        x[0] += self._design.shift @ x[1:]
        return x
