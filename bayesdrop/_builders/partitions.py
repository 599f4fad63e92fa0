"""A design over a Dask array or data frame, which is never gathered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders.features import Features, Table
from bayesdrop._numerics.glm.columns import medians
from bayesdrop._numerics.glm.design import Design, check_center
from bayesdrop._numerics.glm.rows import Matrix, Rows, stack

_MOST_SAMPLED_ROWS = 100_000
_MOST_SAMPLED_VALUES = 10_000_000


class Partitions(Rows):
    """Blocks that are Dask tasks. Each pass computes them afresh, unless the user persisted X."""

    in_memory = False

    def map(self, function: Callable[..., Any], *row_arrays: Any) -> Iterable[Any]:
        return dask.compute(*self._calls(function, row_arrays))

    def sum(self, function: Callable[..., Any], *row_arrays: Any) -> Any:
        parts = list(self._calls(function, row_arrays))
        while len(parts) > 1:  # Added on the workers: one Gram matrix per partition adds up.
            parts = [dask.delayed(sum)(parts[i : i + 8]) for i in range(0, len(parts), 8)]
        return parts[0].compute()

    def _calls(self, function: Callable[..., Any], row_arrays: Sequence[Any]) -> Iterator[Any]:
        return super()._calls(dask.delayed(function), row_arrays)


def open_partitions(X: Any, features: Features | None = None) -> tuple[Features, Rows]:
    """The features, learned from every partition unless given, and the encoded rows."""
    if hasattr(X, "chunks"):
        X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
    blocks = list(np.ravel(X.to_delayed()) if hasattr(X, "chunks") else X.to_delayed())
    described = dask.compute(*map(dask.delayed(_describe), blocks))
    filled = [(block, *found) for block, found in zip(blocks, described, strict=True) if found]
    if not filled:
        raise ValueError("X needs at least one row.")
    kept, sizes, learned = zip(*filled, strict=True)
    features = features or _merge(learned)
    return features, Partitions(kept, sizes).apply(partial(_encode, features))


def design_over(X: Rows, center: Any, entries: NDArray) -> Design:
    """The median is that of a fixed random sample of the rows, if they are many."""
    size = min(_MOST_SAMPLED_ROWS, max(_MOST_SAMPLED_VALUES // len(entries), 1000), X.count)
    chosen = np.zeros(X.count, bool)
    chosen[np.random.default_rng(0).choice(X.count, size, replace=False)] = True
    sample = stack(list(X.map(lambda block, rows: block[rows], chosen)))
    center = check_center(center, len(entries), sparse.issparse(sample))
    return Design.from_rows(X, center, medians(sample, np.ones(size)), entries, np.ones(X.count))


def _describe(block: Any) -> tuple[int, Features] | None:
    table = Table(block)
    return (table.rows, Features.learn(table)) if table.rows else None


def _merge(parts: Sequence[Features]) -> Features:
    levels = {
        column: sorted({level for part in parts for level in part.levels.get(column, [])})
        for column in parts[0].levels
    }
    return replace(parts[0], levels=levels)


def _encode(features: Features, block: Any) -> Matrix:
    return features.encode(Table(block))
