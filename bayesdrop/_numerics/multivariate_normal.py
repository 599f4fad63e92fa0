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

    def given_others(self, is_kept: NDArray) -> "Normal":
        """The law of some coordinates, given that the others are at their means."""
        if self.is_diagonal:
            return Normal(self.mean[is_kept], self.factor[is_kept])
        if is_kept.all():
            return self
        unseen = np.linalg.qr(self.factor[~is_kept].T, mode="complete")[0][:, np.sum(~is_kept) :]
        return Normal(self.mean[is_kept], self.factor[is_kept] @ unseen)

    def difference(self, other: "Normal") -> NDArray:
        """How far the other's means lie, in its sds, and then the logs of its sds."""
        sd = other.sd
        return np.concatenate([(other.mean - self.mean) / sd, np.log(sd / self.sd)])

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Independent draws as rows, and their log densities up to a constant."""
        z = rng.standard_normal((count, len(self.mean)))
        return self.at(z), -0.5 * np.einsum("ij,ij->i", z, z)


class SinglePrecisionNormal(Normal):
    """Its products run in float32, since the time of a large one goes into reading the factor.

    Their rounding moves a point by about 1e-7 sd.
    """

    @classmethod
    def of(cls, normal: Normal) -> Normal:
        """`normal` itself, unless it is large and its factor is well inside float32's range."""
        if normal.factor.size < 10**5 or np.abs(np.log10(normal.sd)).max() > 15:
            return normal
        return cls(normal.mean, normal.factor.astype(np.float32))

    def at(self, z: NDArray) -> NDArray:
        return super().at(z.astype(np.float32))

    def standard_gradient(self, gradient: NDArray) -> NDArray:
        return super().standard_gradient(gradient.astype(np.float32))
