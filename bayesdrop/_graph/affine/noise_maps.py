"""The part of a flattened tensor that masks move, and the linear algebra that keeps it so."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import sparse

from bayesdrop._graph.evaluation import as_float, constant_value, shape_of

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class NoiseMap:
    """matrix @ (weights · noise[entries]), where a mask entry's noise is m/p − 1.

    `matrix` is constant, dense or sparse. `weights` is a symbolic vector that no mask moves.
    """

    matrix: Any
    weights: Variable
    entries: np.ndarray

    def mapped(self, linear: Any) -> "NoiseMap":
        """The noise map of ``linear @ tensor``, for a constant matrix."""
        if _is_identity(self.matrix):
            return replace(self, matrix=linear)
        noise_map = self.pruned()
        return replace(noise_map, matrix=linear @ noise_map.matrix)

    def pruned(self) -> "NoiseMap":
        """Without the columns that reach nothing."""
        if not sparse.issparse(self.matrix):
            return self
        matrix = sparse.csr_array(self.matrix)
        used = np.flatnonzero(np.bincount(matrix.indices, minlength=len(self.entries)))
        if len(used) == len(self.entries):
            return self
        return NoiseMap(matrix[:, used], self.weights[used], self.entries[used])

    def shares_within(self, run: int, is_random: np.ndarray) -> bool:
        """Whether a random mask entry reaches two elements in any `run` of them, end to end."""
        cells = sparse.coo_array(self.matrix)
        counted = (cells.data != 0) & is_random[self.entries][cells.col]
        element, entry = cells.row[counted], self.entries[cells.col[counted]]
        # Each matrix adds up its duplicates, and so counts distinct pairs.
        pairs = (
            sparse.csr_array((np.ones(len(entry), bool), (rows, entry)), (size, len(is_random))).nnz
            for rows, size in ((element, cells.shape[0]), (element // run, cells.shape[0] // run))
        )
        return len(set(pairs)) > 1

    def scaled(self, factor: Variable, shape: Shape) -> "NoiseMap":
        """The noise map of ``factor * tensor``, where the tensor and the product have `shape`."""
        own_shape, flat = shape_of(factor), as_float(factor).ravel()
        if np.prod(own_shape) == 1:
            return replace(self, weights=self.weights * flat[0])
        element = np.broadcast_to(positions(own_shape), shape).ravel()
        size = int(np.prod(own_shape))
        if _is_identity(self.matrix):
            return replace(self, weights=self.weights * _take(flat, element, size))
        if (value := constant_value(factor)) is not None:
            return self.mapped(sparse.diags_array(np.ravel(value)[element].astype(float)).tocsr())

        # A column for each pair of weight and factor that meet. Sorting by the longer of the
        # two lets that one be read in order.
        cells, n_columns = sparse.coo_array(self.matrix), len(self.entries)
        order: Any = "C" if n_columns >= size else "F"
        pairs = np.ravel_multi_index(
            (cells.col, element[cells.row]), (n_columns, size), order=order
        )
        distinct, column = np.unique(pairs, return_inverse=True)
        old, met = np.unravel_index(distinct, (n_columns, size), order=order)
        return NoiseMap(
            sparse.csr_array((cells.data, (cells.row, column)), (len(element), len(distinct))),
            _take(self.weights, old, n_columns) * _take(flat, met, size),
            self.entries[old],
        )


def joined(maps: list[NoiseMap]) -> NoiseMap:
    """The sum of `maps` as one: dense if it is mostly filled, else CSR."""
    maps = [noise_map.pruned() for noise_map in maps]
    matrices = [noise_map.matrix for noise_map in maps]
    # A sparse matrix's size counts its stored values.
    filled = sum(matrix.size for matrix in matrices)
    if filled > 0.6 * sum(np.prod(matrix.shape) for matrix in matrices):
        dense = [m.toarray() if sparse.issparse(m) else m for m in matrices]
        matrix = np.hstack(dense) if len(dense) > 1 else dense[0]
    else:
        matrix = sparse.hstack([sparse.csr_array(m) for m in matrices], format="csr")
    weights = pt.concatenate([b.weights for b in maps]) if maps[1:] else maps[0].weights
    return NoiseMap(matrix, weights, np.concatenate([noise_map.entries for noise_map in maps]))


def positions(shape: Shape) -> np.ndarray:
    return np.arange(int(np.prod(shape))).reshape(shape)


def routing(targets: Any, sources: Any, n_targets: int, n_sources: int) -> sparse.csr_array:
    """The matrix that adds element ``sources[k]`` into element ``targets[k]``."""
    targets, sources = (np.ravel(a) for a in np.broadcast_arrays(targets, sources))
    return sparse.csr_array((np.ones(len(targets)), (targets, sources)), (n_targets, n_sources))


def broadcast(maps: list[NoiseMap], shape: Shape, new_shape: Shape) -> list[NoiseMap]:
    old, new = positions(shape), positions(new_shape)
    if old.size == new.size:
        return maps
    return [noise_map.mapped(routing(new, old, new.size, old.size)) for noise_map in maps]


def times_vector(matrix: Any, vector: Variable) -> Variable:
    """``matrix @ vector`` for a constant matrix, in Ops that every backend has."""
    if not sparse.issparse(matrix):
        return pt.dot(matrix, vector)
    cells = matrix.tocoo()
    products = _take(vector, cells.col, matrix.shape[1])
    if (cells.data != 1).any():
        products = cells.data * products
    if _repeats(cells.row, matrix.shape[0]):
        return products.reshape((matrix.shape[0], -1)).sum(1)
    return pt.zeros(matrix.shape[0])[cells.row].inc(products)


def _take(vector: Variable, index: np.ndarray, size: int) -> Variable:
    """``vector[index]``, by broadcasting where that will do, as its gradient is much faster."""
    if len(index) % size or not (index.reshape(-1, size) == np.arange(size)).all():
        return vector[index]
    copies = len(index) // size
    return vector if copies == 1 else pt.broadcast_to(vector, (copies, size)).ravel()


def _repeats(index: np.ndarray, size: int) -> bool:
    """Whether `index` is 0, …, 0, 1, …, 1 and so on up to `size`, in equal runs."""
    return len(index) % size == 0 and bool((np.arange(size) == index.reshape(size, -1).T).all())


def _is_identity(matrix: Any) -> bool:
    if not sparse.issparse(matrix) or not matrix.shape[0] == matrix.shape[1] == matrix.nnz:
        return False
    return bool((matrix.diagonal() == 1).all())
