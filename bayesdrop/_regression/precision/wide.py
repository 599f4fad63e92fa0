"""Forms of a precision matrix that never hold features × features."""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.design.row_blocks import LARGEST_FACTOR, Matrix, dense
from bayesdrop._regression.precision.grouped import Grouped
from bayesdrop._regression.precision.tall import (
    JITTER,
    VALUES_AT_ONCE,
    Curvature,
    Precision,
    Tall,
)
from bayesdrop.exceptions import ConvergenceWarning, _warn

_CG_TOLERANCE = 1e-6
_CG_STEPS = 5000
_ROUGH_TOLERANCE = 0.3
_ROUGH_STEPS = 50
_PROBES = 4
_LARGEST_GROUPED = 50_000_000  # columns × those that are not eliminated


def form_for(design: Design) -> type[Precision]:
    """The cheapest for this shape."""
    (n, d), rest = design.shape, design.uneliminated
    if rest < min(d, LARGEST_FACTOR, max(n, 200)) and d * rest <= _LARGEST_GROUPED:
        return Grouped
    if d < LARGEST_FACTOR and (d <= max(n, 200) or not design.rows.in_memory):
        return Tall
    return Wide if n <= LARGEST_FACTOR and design.rows.in_memory else Iterative


class Wide(Precision):
    """By the Cholesky factor of the rows × rows matrix I + W^½ A D⁻¹ Aᵀ W^½."""

    def __init__(self, curvature: Curvature, odds: NDArray, prior_sd: NDArray) -> None:
        super().__init__(curvature, odds, prior_sd)
        own = self._whitened(self._design)
        matrix = _inner_products(own, own)
        matrix *= self._root_weights
        matrix *= self._root_weights.T
        diagonal = np.diag(matrix) * (1 + JITTER)
        np.fill_diagonal(matrix, diagonal + 1)
        factor = linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False)
        # Each pivot's square less 1, which subtracting 1 would lose for a row of slight weight.
        self._excess = diagonal - _squares_off_diagonal(factor.T)
        self._row_root = linalg.lapack.dtrtri(factor, overwrite_c=True)[0]

    def regress(self, y: NDArray) -> NDArray:
        dual = self._row_root @ (self._row_root.T @ (self._root_weights * y))
        return self._root @ (self._root.T @ self._design.tdot(self._root_weights * dual))

    def variance(self, new: Design) -> NDArray:
        if new is self._design:
            return self.leverage()
        own, (rows, first) = self._whitened(self._design), self._whitened(new)
        result = (rows**2).sum(axis=1) + 2 * (rows @ first) + first @ first
        step = VALUES_AT_ONCE // self._design.shape[0]
        for start in range(0, len(result), step):
            cross = _inner_products((rows[start : start + step], first), own)
            result[start : start + step] -= np.sum(
                (cross * self._root_weights.T @ self._row_root) ** 2, axis=1
            )
        return np.maximum(result, 0.0)

    def coefficient_variances(self) -> NDArray:
        variances = (self._root**2).sum(axis=1)
        step = max(VALUES_AT_ONCE // len(variances), 1)
        for start in range(0, len(self._row_root), step):
            dual = self._root_weights * self._row_root[:, start : start + step]
            learned = self._root @ (self._root.T @ self._design.tdot(dual))
            variances -= np.einsum("jk,jk->j", learned, learned)
        return np.maximum(variances, 0.0)

    def leverage(self) -> NDArray:
        """From 1 minus the diagonal of the inverse of the rows × rows matrix."""
        root = self._row_root
        shares = self._excess * np.diag(root) ** 2 - _squares_off_diagonal(root)
        return np.maximum(shares, 0.0) / self._root_weights[:, 0] ** 2

    def _whitened(self, design: Design) -> tuple[Matrix, NDArray]:
        """A R, as a matrix as sparse as Z and a vector to add to each of its rows."""
        root, first = self._root[1:], self._root.T @ np.r_[1.0, -design.shift]
        if sparse.issparse(design.rows.blocks[0]):
            return design.matrix() @ root, first
        rows = np.empty((design.shape[0], len(first)))
        list(design.rows.map(lambda Z, part: np.copyto(part, Z @ root), rows))
        return rows, first


class Iterative(Precision):
    """By conjugate gradients, which need only products with Z."""

    def regress(self, y: NDArray) -> NDArray:
        b = self._design.tdot(self._weights[:, None] * y)
        x, converged = self._iterate(b, _CG_TOLERANCE, _CG_STEPS)
        if not converged:
            _warn(
                f"Conjugate gradients had not converged after {_CG_STEPS} steps. A higher rate or "
                "a smaller prior_scale makes the problem better conditioned.",
                ConvergenceWarning,
            )
        return x

    def solve(self, b: NDArray) -> NDArray:
        """Roughly Λ⁻¹b: enough to guide an optimiser."""
        return self._iterate(b[:, None].copy(), _ROUGH_TOLERANCE, _ROUGH_STEPS)[0][:, 0]

    def _iterate(self, residual: NDArray, tolerance: float, steps: int) -> tuple[NDArray, bool]:
        """SciPy's takes one column at a time; many at once share each pass over Z."""
        scales = (self.curvature.gram_diagonal + self._diagonal)[:, None]
        x, direction = np.zeros_like(residual), residual / scales
        size = np.einsum("jk,jk->k", residual, direction)
        goal = tolerance**2 * size
        for _ in range(steps):
            if np.all(size <= goal):
                return x, True
            image = self._design.tdot(self._weights[:, None] * self._design.dot(direction))
            image += self._times_penalty(direction)
            step = size / np.maximum(np.einsum("jk,jk->k", direction, image), 1e-300)
            image *= step  # In place: with many columns these arrays are far past any cache.
            residual -= image
            x += np.multiply(step, direction, out=image)
            guided = np.divide(residual, scales, out=image)
            size, last = np.einsum("jk,jk->k", residual, guided), size
            direction *= size / np.maximum(last, 1e-300)
            direction += guided
        return x, False

    def variance(self, new: Design) -> NDArray:
        """Estimated from draws, to about 18%."""
        return np.mean(new.dot(self._sample.T) ** 2, axis=1)

    def leverage(self) -> NDArray:
        """Every row's own would take a solve each, so all get the mean."""
        return self.mean_leverage() * self._weights.mean() / self._weights

    def mean_leverage(self) -> float:
        # Hutchinson's estimate of a trace, with the same probes every time.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(self._weights), _PROBES))
        fitted = self._design.dot(self.regress(signs / self._root_weights))
        return float(np.sum(signs * self._root_weights * fitted) / _PROBES / self._weights.sum())


def _squares_off_diagonal(matrix: NDArray) -> NDArray:
    """Summed along each row."""
    diagonal = np.diag(matrix).copy()
    np.fill_diagonal(matrix, 0.0)  # For a moment, since a copy would double the memory.
    squares = np.einsum("ij,ij->i", matrix, matrix)
    np.fill_diagonal(matrix, diagonal)
    return squares


def _inner_products(left: tuple[Matrix, NDArray], right: tuple[Matrix, NDArray]) -> NDArray:
    """Between the rows of two results of `Wide._whitened`."""
    (a, first), (b, _) = left, right
    if sparse.issparse(a) and sparse.issparse(b):
        # Common columns, such as stop words, make most of the pairs; BLAS is faster with those.
        common = np.bincount(b.indices, minlength=b.shape[1]) > b.shape[0] / 16
        result = dense(a[:, ~common] @ b[:, ~common].T)
        block = dense(b[:, common])
        result += (block if a is b else dense(a[:, common])) @ block.T
    else:
        result = a @ b.T
    result += (a @ first + first @ first)[:, None]
    result += b @ first
    return result
