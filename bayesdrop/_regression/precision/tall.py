"""Normal distributions whose precision is Λ = AᵀWA + D.

D is the prior's precision plus the dropout penalty: (f/p) ZᵀWZ, kept only between columns that
share a mask entry. Λ is exact for the normal family, and the curvature that guides the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.design.row_blocks import Matrix, Rows
from bayesdrop._regression.precision.elimination import Parts

VALUES_AT_ONCE = 2**22
_VARIANCE_DRAWS = 64
JITTER = 1e-13  # Relative; keeps duplicated columns factorisable under a very weak prior.


class Curvature:
    """AᵀWA and the penalty's ZᵀWZ, each computed when first needed."""

    def __init__(self, design: Design, weights: NDArray) -> None:
        self.design, self.weights = design, weights

    @cached_property
    def gram(self) -> NDArray:
        return self.design.gram(self.weights)

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.design, self.weights)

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


class Precision(ABC):
    def __init__(self, curvature: Curvature, odds: NDArray, prior_sd: NDArray) -> None:
        self.curvature, self._design = curvature, curvature.design
        self._weights = curvature.weights
        diagonal, blocks = curvature.penalty
        self._diagonal = prior_sd**-2.0 + np.r_[0.0, odds * diagonal]
        self._blocks = []  # D's blocks, each with its place in θ
        for run, block in zip(self._design.shared, blocks, strict=True):
            place = slice(run.start + 1, run.stop + 1)
            block = odds[run.start] * block
            np.fill_diagonal(block, self._diagonal[place] * (1 + JITTER))
            self._blocks.append((place, block))

    @abstractmethod
    def regress(self, y: NDArray) -> NDArray:
        """Λ⁻¹AᵀW y, for each column of `y`."""

    @abstractmethod
    def variance(self, new: Design) -> NDArray:
        """aᵀΛ⁻¹a for each row a of `new`."""

    def mean_leverage(self) -> float:
        return float(np.average(self.leverage(), weights=self._weights))

    def coefficient_variances(self) -> NDArray:
        """The diagonal of Λ⁻¹."""
        return np.einsum("jk,jk->j", self._covariance_root, self._covariance_root)

    def thinned_variance(self, odds: NDArray) -> NDArray:
        """`variance` at the design's own rows, on average over masks with these `odds`."""
        variance = self.variance(self._design)
        if not odds.any():
            return variance
        alone, runs = odds * self.coefficient_variances()[1:], []
        for run in self._design.shared:  # Columns that share a mask entry are one term.
            alone[run] = 0.0
            runs.append((run, np.sqrt(odds[run.start]) * self._covariance_root[1:][run]))
        return variance + self._design.rows.join(partial(_mask_variance, alone, runs))

    def predictor_variance(self) -> Callable[[Matrix], NDArray]:
        """`variance` as a function of X, which can be pickled."""
        return self._variance_at

    def _variance_at(self, X: Matrix) -> NDArray:
        return self.variance(self._design.at(Rows.split(X)))

    def leverage(self) -> NDArray:
        """`variance` at the design's own rows."""
        return self.variance(self._design)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Draws of N(0, Λ⁻¹), one in each row, and xᵀΛx for each."""
        draws = np.empty((count, self._design.shape[1] + 1))
        return draws, self.draw_into(draws, rng)

    def draw_into(self, draws: NDArray, rng: np.random.Generator) -> NDArray:
        """As `draw`, in place. Each is a draw of N(0, D⁻¹), updated by a regression on noise."""
        (n, d), count = self._design.shape, len(draws)
        lengths = np.empty(count)
        step = int(np.clip(VALUES_AT_ONCE // (n + d) // 8 * 8, 8, 256))
        for start in range(0, count, step):
            size = min(step, count - start)
            x = self._root @ rng.standard_normal((d + 1, size))
            noise = rng.standard_normal((n, size)) / self._root_weights
            x += self.regress(noise - self._design.dot(x))
            draws[start : start + size] = x.T
            lengths[start : start + size] = self._weights @ self._design.dot(x) ** 2
            lengths[start : start + size] += self.penalty(x)
        return lengths

    def penalty(self, x: NDArray) -> NDArray:
        """xᵀDx for each column."""
        return np.einsum("jk,jk->k", x, self._times_penalty(x))

    def _times_penalty(self, x: NDArray) -> NDArray:
        result = self._diagonal[:, None] * x
        for place, block in self._blocks:
            result[place] = block @ x[place]
        return result

    @cached_property
    def _root_weights(self) -> NDArray:
        """As a column. None is 0, so that they can divide where a row is held out."""
        return np.sqrt(np.maximum(self._weights, 1e-100))[:, None]

    @cached_property
    def _sample(self) -> NDArray:
        """The same draws every time, kept so that only the first prediction pays for them."""
        return self.draw(_VARIANCE_DRAWS, np.random.default_rng(0))[0]

    @property
    def _covariance_root(self) -> NDArray:
        """An R with R Rᵀ = Λ⁻¹. Here that holds only on average."""
        return self._sample.T / np.sqrt(_VARIANCE_DRAWS)

    @cached_property
    def _root(self) -> Matrix:
        """A sparse R with R Rᵀ = D⁻¹."""
        scales, pieces, start = self._diagonal**-0.5, [], 0
        for place, block in self._blocks:
            pieces += [sparse.diags_array(scales[start : place.start]), inverse_root(block.copy())]
            start = place.stop
        return sparse.csr_array(sparse.block_diag([*pieces, sparse.diags_array(scales[start:])]))


class Tall(Precision):
    """By the Cholesky factor of Λ."""

    def __init__(self, curvature: Curvature, odds: NDArray, prior_sd: NDArray) -> None:
        matrix = curvature.gram.copy()
        super().__init__(curvature, odds, prior_sd)
        diagonal = (np.diag(matrix) + self._diagonal) * (1 + JITTER)
        for place, block in self._blocks:
            matrix[place, place] += block
        np.fill_diagonal(matrix, diagonal)
        self.root = inverse_root(matrix)

    @property
    def _covariance_root(self) -> NDArray:
        return self.root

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
        return partial(squared_lengths, root, self.root[0] - mean @ root)

    def mean_leverage(self) -> float:
        return float((len(self.root) - self.penalty(self.root).sum()) / self._weights.sum())

    def draw_into(self, draws: NDArray, rng: np.random.Generator) -> NDArray:
        noise = rng.standard_normal(draws.shape)
        np.matmul(noise, self.root.T, out=draws)
        return np.einsum("kj,kj->k", noise, noise)


def inverse_root(matrix: NDArray) -> NDArray:
    """An upper triangular R with R Rᵀ = matrix⁻¹, in the place of that symmetric matrix."""
    factor = linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False)
    return linalg.lapack.dtrtri(factor, overwrite_c=True)[0]


def _mask_variance(alone: NDArray, runs: list[tuple[slice, NDArray]], Z: Matrix) -> NDArray:
    together = (squared_lengths(root, np.zeros(root.shape[1]), Z[:, run]) for run, root in runs)
    return sum(together, Z**2 @ alone)


def squared_lengths(root: NDArray, first: NDArray, X: Matrix) -> NDArray:
    step = max(VALUES_AT_ONCE // 8 // len(first), 1)
    pieces = (X[start : start + step] @ root + first for start in range(0, X.shape[0], step))
    return np.concatenate([np.einsum("ij,ij->i", piece, piece) for piece in pieces])
