"""A design over a Dask array or data frame, which is never gathered.

Dask may order a partition's rows anew in each computation. So X and its per-row arguments are first
read in one graph, which also hashes each row of X; later passes put the rows back in that order.
Rows with equal hashes are equal, so it does not matter which of them takes which place.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import dask
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders.data.containers import check_indexes, has, is_dask
from bayesdrop._builders.data.encoding import Encoding
from bayesdrop._builders.data.survey import Survey
from bayesdrop._builders.data.table import Table
from bayesdrop._builders.data.weights import kept_rows
from bayesdrop._regression.design.row_blocks import Matrix, Rows, stack

_MOST_SAMPLED_ROWS = 100_000
_MOST_SAMPLED_VALUES = 10_000_000
# Tasks whose rows arrive in any order. The last marks a sort, which leaves ties in any order.
_UNORDERED = ("diskshuffle-", "shuffle-transfer-", "hash-join-transfer-", "set_partitions_pre")
_CURE = (
    "Take X and every per-row argument as columns of one Dask frame, or call "
    "frame = frame.persist() before taking them from it."
)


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


def open_partitions(
    X: Any, given: dict[str, Any], encoding: Encoding | None, missing: str
) -> tuple[Encoding, Rows, dict[str, Any], pd.Index | None, NDArray | None]:
    """As `reading._open` does for a table in memory."""
    is_frame = not has(X, "chunks")
    X = X.to_frame() if is_frame and X.ndim == 1 else X
    blocks: Any = _blocks(X)
    lazy = _paired_blocks(given, blocks)
    tasks = _tasks(blocks)
    apart = [name for name, own in lazy.items() if tasks.isdisjoint(_tasks(own))]
    describe = dask.delayed(partial(_describe, encoding))
    described, parts = dask.compute(list(map(describe, blocks)), lazy, optimize_graph=False)
    filled = [(block, *found) for block, found in zip(blocks, described, strict=True) if found]
    if not filled:
        raise ValueError("X needs at least one row.")
    blocks, hashes, indexes, surveys = zip(*filled, strict=True)
    index = None if indexes[0] is None else indexes[0].append(list(indexes[1:]))
    if encoding and _named(tasks, _UNORDERED) and (index is None or not index.is_unique):
        raise ValueError(
            "Dask may order the rows of X anew in each computation, and X has no unique index "
            "to tell which prediction is whose. Call X.persist() first, or set a unique index."
        )
    rows: Rows = Partitions(blocks, list(map(len, hashes)))
    given, first, sizes = _joined(given, parts), np.concatenate(hashes), rows.sizes
    check_indexes(index, given, _CURE)
    kept = kept_rows(given.get("weights"), rows.count)
    tables = rows.apply(partial(_restored, apart), first, kept)
    if kept is not None:
        surveys = tuple(tables.map(Survey))
        sizes = [int(part.sum()) for part in np.split(kept, np.cumsum(sizes)[:-1])]
        index = None if index is None else index[kept]
    encoding = Survey.merge(surveys).conclude(missing)
    encoded = tables.apply(encoding.encode).blocks
    rows = Partitions(list(compress(encoded, sizes)), list(filter(None, sizes)))
    return encoding, rows, given, index, kept


def gather_together(given: dict[str, Any], blocks: Sequence[Any] | None) -> dict[str, Any]:
    """`given` in memory. X is among them, or else was read earlier from `blocks`."""
    if blocks is None:
        blocks = _blocks(given["X"]) if is_dask(given["X"]) else []
    return _joined(given, *dask.compute(_paired_blocks(given, blocks), optimize_graph=False))


def sample_rows(X: Rows, columns: int) -> tuple[Matrix, NDArray]:
    """All of them, or a fixed random sample if they are many; and which they are."""
    size = min(_MOST_SAMPLED_ROWS, max(_MOST_SAMPLED_VALUES // columns, 1000), X.count)
    chosen = np.zeros(X.count, bool)
    chosen[np.random.default_rng(0).choice(X.count, size, replace=False)] = True
    return stack(list(X.map(lambda block, rows: block[rows], chosen))), chosen


def _blocks(collection: Any) -> list[Any]:
    """Not optimised, as that would give X and y each a shuffle of its own."""
    if has(collection, "chunks"):
        whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        return list(np.ravel(whole_rows.to_delayed(optimize_graph=False)))
    blocks = collection.to_delayed(optimize_graph=False)
    if _named(_tasks(blocks), ("shuffle", *_UNORDERED)):
        return blocks
    return collection.simplify().to_delayed(optimize_graph=False)  # It reads only its columns.


def _tasks(blocks: Sequence[Any]) -> set[str]:
    """The names of all that the blocks are computed from."""
    graphs = {id(block.dask): block.dask for block in blocks}
    return {str(k[0] if isinstance(k, tuple) else k) for graph in graphs.values() for k in graph}


def _named(tasks: set[str], words: Sequence[str]) -> set[str]:
    return {name for name in tasks if any(word in name for word in words)}


def _paired_blocks(given: dict[str, Any], blocks: Sequence[Any]) -> dict[str, list[Any]]:
    """Of each per-row argument, with none for one in memory. X's are `blocks`.

    Positions mean nothing unless both sides come out of the very same shuffles.
    """
    arguments = {
        name: _blocks(values) if is_dask(values) else []
        for name, values in given.items()
        if values is not None and not np.isscalar(values) and getattr(values, "ndim", 1) > 0
    }
    own = _tasks(blocks)
    for name, other in zip(arguments, map(_tasks, arguments.values()), strict=True):
        if _named(own, _UNORDERED) != _named(other, _UNORDERED):
            raise ValueError(
                f"X and {name} do not come from the same Dask shuffle or sort, so their rows "
                f"cannot be paired. {_CURE}"
            )
    return arguments


def _joined(given: dict[str, Any], parts: dict[str, list[Any]]) -> dict[str, Any]:
    given = given | {name: _join(blocks) for name, blocks in parts.items() if blocks}
    return {name: v.compute() if is_dask(v) else v for name, v in given.items()}  # the scalars


def _join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], pd.Series | pd.DataFrame):
        from dask.dataframe.dispatch import concat

        return concat(list(parts))  # Unlike pandas', it unites the partitions' categories.
    if sparse.issparse(parts[0]):
        return stack(parts)
    return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).concatenate(parts)


def _describe(encoding: Encoding | None, block: Any) -> tuple[NDArray, Any, Survey] | None:
    table = Table(block)
    if not table.rows:
        return None
    return _hashes(table), getattr(block, "index", None), Survey(table, encoding)


def _hashes(table: Table) -> NDArray:
    """64 bits for each row, from its values alone."""
    factors = np.random.default_rng(0).integers(2**64, size=len(table.names), dtype=np.uint64) | 1
    X = table.matrix
    if X is None:
        return np.column_stack([pd.util.hash_array(column) for column in table.columns]) @ factors
    bits: Any = np.asarray(X.data if sparse.issparse(X) else X, float).view(np.uint64)
    bits = bits ^ (bits >> 32)  # Round numbers differ only in their high bits.
    if sparse.issparse(X):
        bits = sparse.csr_array((bits, X.indices, X.indptr), X.shape)
    return bits @ factors


def _restored(apart: list[str], block: Any, first: NDArray, kept: NDArray | None) -> Table:
    """The rows that are kept, in the order of the hashes `first`.

    The arguments `apart` were not read in X's graph.
    """
    table = Table(block)
    hashes = _hashes(table)
    if np.array_equal(hashes, first):
        return table.take(kept)
    if not np.array_equal(np.sort(hashes), np.sort(first)):
        raise ValueError(
            "A partition of X holds other rows or values than when it was first read. Call "
            "frame = frame.persist(), or write it to Parquet and read it back, before taking X "
            "and the per-row arguments from it."
        )
    if apart:
        raise ValueError(
            f"The rows of X change order between computations, so {apart[0]} cannot be paired "
            f"with them. {_CURE}"
        )
    order = np.empty(len(first), int)
    order[np.argsort(first)] = np.argsort(hashes)
    return table.take(order).take(kept)
