"""The multivariate normal that Laplace's method and the variational fits return."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Normal:
    """The law of mean + factor · z for standard normal z.

    `factor` is any square root of the covariance, or a vector of sds where that is diagonal.
    """

    mean: NDArray
    factor: NDArray

    @property
    def is_diagonal(self) -> bool:
        return self.factor.ndim == 1

    @property
    def sd(self) -> NDArray:
        return self.factor if self.is_diagonal else np.linalg.norm(self.factor, axis=1)

    def at(self, z: NDArray) -> NDArray:
        """The points whose standard coordinates lie along the last axis of `z`."""
        return self.mean + (z * self.factor if self.is_diagonal else z @ self.factor.T)

    def standard_gradient(self, gradient: NDArray) -> NDArray:
        """Gradients with respect to z, from gradients with respect to the point."""
        return gradient * self.factor if self.is_diagonal else gradient @ self.factor

    def difference(self, other: "Normal") -> NDArray:
        """How far the other's means lie, in its sds, and then the logs of its sds."""
        sd = other.sd
        return np.concatenate([(other.mean - self.mean) / sd, np.log(sd / self.sd)])

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Independent draws as rows, and their log densities up to a constant."""
        z = rng.standard_normal((count, len(self.mean)))
        return self.at(z), -0.5 * np.einsum("ij,ij->i", z, z)
