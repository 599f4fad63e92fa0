"""E g(h) from a few nodes, where h is nearly normal and g is nearly a polynomial.

Write z = (h − μ)/s, with s the sd of h, and let hₙ be the Hermite polynomials that are orthonormal
under N(0, 1). The polynomial through g at K Gauss–Hermite nodes is Σ cₙ hₙ(z), n < K, so

    E g(h) ≈ Σ cₙ E hₙ(z),      where  Σ E hₙ(z) tⁿ/√n! = exp(Σ κₖ tᵏ/k! − t²/2)

and κₖ are the cumulants of z, which add over the terms. This settles most rows of a posterior at
a fraction of the cost of `fourier`, which takes the rest. `xp` is NumPy or ``jax.numpy``.
"""

from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
from scipy import special

# Two more nodes, so many sds out, weigh nothing but would show a g that explodes in a tail.
_LOOKOUT, _LOOKOUT_CHANCE = 12.0, 1e-16
# Larger means E hₙ leave too much probability beyond the nodes.
_LARGEST_MEAN = 2.0
# Where one term outweighs the rest, the last means are small sums of parts this large. Their
# rounding would make the gradient too rough to difference, so they count as infinite.
MOST_CANCELLATION = 1e11


class HermiteNoise(Protocol):
    def hermite_means(self, least: Any, count: int) -> tuple[Any, Any]:
        """s = √(variance + least²) in each row, and E hₙ(z) for n < `count`: (rows, count)."""


class HermiteRule:
    """The nodes and weights of some rows."""

    def __init__(self, xp: Any, noise: HermiteNoise, count: int, least: Any) -> None:
        self._xp, (self.roots, self._basis) = xp, _basis(count)
        self.n_ordered = count  # The lookouts come after these nodes.
        self.scale, self.means = noise.hermite_means(least, count)

    @cached_property
    def nodes(self) -> Any:
        # Rows lie side by side in memory, since NumPy is slow along a short axis.
        return (self.roots[:, None] * self.scale).T

    def weights(self) -> Any:
        return (self._basis.T @ self.means.T).T

    def integrate(self, values: Any) -> tuple[Any, Any, Any]:
        """Σₖ Wₖ · values, an estimate of its error, and its derivative cₙ in each E hₙ.

        What the polynomial lacks is about the size of its last coefficients. That meets means
        like the known ones; and where the cₙ fall slowly, c₂ₖ passes for a constant.
        """
        xp, count = self._xp, len(self._basis)
        coefficients, means = self._basis @ values.T, self.means.T
        parts = coefficients[-3:], coefficients[count // 2 : count // 2 + 3], means[1:]
        last, middle, largest = (xp.abs(part).max(axis=0) for part in parts)
        error = 4 * last * (largest + last / (middle + last + 1e-300))
        error += _LOOKOUT_CHANCE * (xp.abs(values[:, -1]) + xp.abs(values[:, -2]))
        total = xp.einsum("nr,nr->r", coefficients, means)
        return total, xp.where(largest <= _LARGEST_MEAN, error, xp.inf), coefficients.T


@cache
def root_factorials(count: int) -> np.ndarray:
    return np.sqrt(special.factorial(np.arange(count)))


@cache
def _basis(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes, and the matrix that takes g's values at them to the cₙ."""
    roots, weights = special.roots_hermitenorm(count)
    basis = special.eval_hermitenorm(np.arange(count)[:, None], roots) * weights / weights.sum()
    basis = basis / root_factorials(count)[:, None]
    return np.r_[roots, -_LOOKOUT, _LOOKOUT], np.c_[basis, np.zeros((count, 2))]
