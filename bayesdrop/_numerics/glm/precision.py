"""Normal distributions whose precision is Λ = AᵀWA + D, in whichever form is cheapest.

D is the prior's precision plus the dropout penalty: (f/p) ZᵀWZ, kept only between columns that
share a mask entry. Λ is exact for the normal family, and the curvature that guides the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from bayesdrop._numerics.glm.design import Design
from bayesdrop._numerics.glm.rows import Matrix, Rows, dense, squared
from bayesdrop.exceptions import ConvergenceWarning, _warn

LARGEST_FACTOR = 4000  # The side of the largest dense matrix that is factorised.
_VALUES_AT_ONCE = 2**22
_JITTER = 1e-13  # Relative; keeps duplicated columns factorisable under a very weak prior.
_CG_TOLERANCE = 1e-6
_CG_STEPS = 5000
_ROUGH_TOLERANCE = 0.3
_ROUGH_STEPS = 50
_PROBES = 4
_VARIANCE_DRAWS = 64


class Curvature:
    """The data's part of Λ, which serves every rate and prior."""

    def __init__(self, design: Design, weights: NDArray, gram: NDArray | None = None) -> None:
        self.design, self.weights = design, weights
        self.form = form_for(design)
        if gram is not None:
            self.gram = gram

    @cached_property
    def gram(self) -> NDArray:
        return self.design.gram(self.weights)

    @cached_property
    def penalty(self) -> tuple[NDArray, list[NDArray]]:
        if "gram" not in vars(self):
            return self.design.penalty(self.weights)
        gram, shift = self.gram, self.design.shift  # Undo the centring rather than pass again.
        middle = gram[0, 1:] + shift * gram[0, 0] / 2
        blocks = [
            gram[1:, 1:][run, run]
            + np.outer(shift[run], middle[run])
            + np.outer(middle[run], shift[run])
            for run in self.design.shared
        ]
        return np.maximum(np.diag(gram)[1:] + 2 * shift * middle, 0.0), blocks

    @cached_property
    def gram_diagonal(self) -> NDArray:
        shift, sums = self.design.shift, self.design.tdot(self.weights)
        about_mean = self.penalty[0] - 2 * shift * sums[1:] - shift**2 * sums[0]
        return np.r_[sums[0], np.maximum(about_mean, 0.0)]

    def precision(self, odds: NDArray, prior_sd: NDArray) -> "Precision":
        return self.form(self, odds, prior_sd)


def form_for(design: Design) -> type["Precision"]:
    n, d = design.shape
    if d < LARGEST_FACTOR and (d <= max(n, 200) or not design.rows.in_memory):
        return Tall
    return Wide if n <= LARGEST_FACTOR and design.rows.in_memory else Iterative


class Precision(ABC):
    def __init__(self, curvature: Curvature, odds: NDArray, prior_sd: NDArray) -> None:
        self._curvature, self._design = curvature, curvature.design
        self._weights = curvature.weights
        diagonal, blocks = curvature.penalty
        self._diagonal = prior_sd**-2.0 + np.r_[0.0, odds * diagonal]
        self._blocks = []  # D's blocks, each with its place in θ
        for run, block in zip(self._design.shared, blocks, strict=True):
            place = slice(run.start + 1, run.stop + 1)
            block = odds[run.start] * block
            np.fill_diagonal(block, self._diagonal[place] * (1 + _JITTER))
            self._blocks.append((place, block))

    @abstractmethod
    def regress(self, y: NDArray) -> NDArray:
        """Λ⁻¹AᵀW y, for each column of `y`."""

    @abstractmethod
    def variance(self, new: Design) -> NDArray:
        """aᵀΛ⁻¹a for each row a of `new`."""

    @abstractmethod
    def mean_leverage(self) -> float:
        """The weighted mean of `leverage`."""

    def predictor_variance(self) -> Callable[[Matrix], NDArray]:
        """`variance` as a function of X, which can be pickled."""
        return self._variance_at

    def _variance_at(self, X: Matrix) -> NDArray:
        return self.variance(self._design.at(Rows.split(X)))

    def leverage(self) -> NDArray:
        """`variance` at the design's own rows."""
        return self.variance(self._design)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Draws of N(0, Λ⁻¹), one in each row, and xᵀΛx for each.

        Each is a draw of N(0, D⁻¹), updated by a regression on simulated noise.
        """
        n, d = self._design.shape
        draws, lengths = np.empty((count, d + 1)), np.empty(count)
        root_weights = np.sqrt(np.maximum(self._weights, 1e-300))[:, None]
        step = int(np.clip(_VALUES_AT_ONCE // max(n, d), 1, 256))
        for start in range(0, count, step):
            size = min(step, count - start)
            x = self._root @ rng.standard_normal((d + 1, size))
            x += self.regress(rng.standard_normal((n, size)) / root_weights - self._design.dot(x))
            draws[start : start + size] = x.T
            lengths[start : start + size] = self._weights @ self._design.dot(x) ** 2
            lengths[start : start + size] += self.penalty(x)
        return draws, lengths

    def penalty(self, x: NDArray) -> NDArray:
        """xᵀDx for each column."""
        return np.einsum("jk,jk->k", x, self._times_penalty(x))

    def _times_penalty(self, x: NDArray) -> NDArray:
        result = self._diagonal[:, None] * x
        for place, block in self._blocks:
            result[place] = block @ x[place]
        return result

    @cached_property
    def _root(self) -> Matrix:
        """A sparse R with R Rᵀ = D⁻¹."""
        scales, pieces, start = self._diagonal**-0.5, [], 0
        for place, block in self._blocks:
            pieces += [sparse.diags_array(scales[start : place.start]), _inverse_root(block)]
            start = place.stop
        return sparse.csr_array(sparse.block_diag([*pieces, sparse.diags_array(scales[start:])]))


class Tall(Precision):
    """By the Cholesky factor of Λ."""

    def __init__(self, curvature: Curvature, odds: NDArray, prior_sd: NDArray) -> None:
        matrix = curvature.gram.copy()
        super().__init__(curvature, odds, prior_sd)
        diagonal = (np.diag(matrix) + self._diagonal) * (1 + _JITTER)
        for place, block in self._blocks:
            matrix[place, place] += block
        np.fill_diagonal(matrix, diagonal)
        self.root = _inverse_root(matrix)

    def solve(self, b: NDArray) -> NDArray:
        return self.root @ (self.root.T @ b)

    def regress(self, y: NDArray) -> NDArray:
        return self.solve(self._design.tdot(self._weights[:, None] * y))

    def variance(self, new: Design) -> NDArray:
        return new.rows.join(self._about(new.shift))

    def predictor_variance(self) -> Callable[[Matrix], NDArray]:
        return self._about(self._design.mean)  # This form need not keep the training rows.

    def _about(self, mean: NDArray) -> Callable[[Matrix], NDArray]:
        root = np.ascontiguousarray(self.root[1:])
        return partial(_squared_lengths, root, self.root[0] - mean @ root)

    def mean_leverage(self) -> float:
        return float((len(self.root) - self.penalty(self.root).sum()) / self._weights.sum())

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        noise = rng.standard_normal((count, len(self.root)))
        return noise @ self.root.T, np.einsum("kj,kj->k", noise, noise)


class Wide(Precision):
    """By the Cholesky factor of the rows × rows matrix I + W^½ A D⁻¹ Aᵀ W^½."""

    def __init__(self, curvature: Curvature, odds: NDArray, prior_sd: NDArray) -> None:
        super().__init__(curvature, odds, prior_sd)
        self._root_weights = np.sqrt(self._weights)[:, None]
        own = self._whitened(self._design)
        matrix = _inner_products(own, own)
        matrix *= self._root_weights
        matrix *= self._root_weights.T
        np.fill_diagonal(matrix, (np.diag(matrix) + 1) * (1 + _JITTER))
        self._row_root = _inverse_root(matrix)

    def regress(self, y: NDArray) -> NDArray:
        dual = self._row_root @ (self._row_root.T @ (self._root_weights * y))
        return self._root @ (self._root.T @ self._design.tdot(self._root_weights * dual))

    def variance(self, new: Design) -> NDArray:
        own, (rows, first) = self._whitened(self._design), self._whitened(new)
        result = squared(rows).sum(axis=1) + 2 * (rows @ first) + first @ first
        step = _VALUES_AT_ONCE // self._design.shape[0]
        for start in range(0, len(result), step):
            cross = _inner_products((rows[start : start + step], first), own)
            result[start : start + step] -= np.sum(
                (cross * self._root_weights.T @ self._row_root) ** 2, axis=1
            )
        return np.maximum(result, 0.0)

    def leverage(self) -> NDArray:
        return (1 - np.einsum("ij,ij->i", self._row_root, self._row_root)) / self._weights

    def mean_leverage(self) -> float:
        return float(np.average(self.leverage(), weights=self._weights))

    def _whitened(self, design: Design) -> tuple[Matrix, NDArray]:
        """A R, as a matrix as sparse as Z and a vector to add to each of its rows."""
        return design.matrix() @ self._root[1:], self._root.T @ np.r_[1.0, -design.shift]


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
        design, weights = self._design, self._weights[:, None]
        scales = (self._curvature.gram_diagonal + self._diagonal)[:, None]
        x, direction = np.zeros_like(residual), residual / scales
        size = np.einsum("jk,jk->k", residual, direction)
        goal = tolerance**2 * size
        for _ in range(steps):
            if np.all(size <= goal):
                return x, True
            image = design.tdot(weights * design.dot(direction)) + self._times_penalty(direction)
            step = size / np.maximum(np.einsum("jk,jk->k", direction, image), 1e-300)
            x += step * direction
            residual -= step * image
            guided = residual / scales
            size, last = np.einsum("jk,jk->k", residual, guided), size
            direction = guided + size / np.maximum(last, 1e-300) * direction
        return x, False

    def variance(self, new: Design) -> NDArray:
        """Estimated from draws, to about 18%."""
        draws, _ = self.draw(_VARIANCE_DRAWS, np.random.default_rng(0))
        return np.mean(new.dot(draws.T) ** 2, axis=1)

    def leverage(self) -> NDArray:
        """Every row's own would take a solve each, so all get the mean."""
        return self.mean_leverage() * self._weights.mean() / self._weights

    def mean_leverage(self) -> float:
        # Hutchinson's estimate of a trace, with the same probes every time.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(self._weights), _PROBES))
        root_weights = np.sqrt(self._weights)[:, None]
        fitted = self._design.dot(self.regress(signs / root_weights))
        return float(np.sum(signs * root_weights * fitted) / _PROBES / self._weights.sum())


def _inverse_root(matrix: NDArray) -> NDArray:
    """An upper triangular R with R Rᵀ = matrix⁻¹."""
    factor = linalg.cholesky(matrix, check_finite=False)
    return linalg.lapack.dtrtri(factor, overwrite_c=True)[0]


def _squared_lengths(root: NDArray, first: NDArray, X: Matrix) -> NDArray:
    step = max(_VALUES_AT_ONCE // len(first), 1)
    pieces = (X[start : start + step] @ root + first for start in range(0, X.shape[0], step))
    return np.concatenate([np.einsum("ij,ij->i", piece, piece) for piece in pieces])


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
