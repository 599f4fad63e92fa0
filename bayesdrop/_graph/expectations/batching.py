"""Summing a graph over many values of its inputs, in bounded memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.conditional.op import IfElse
from pytensor.graph import Variable, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.sparse import SparseTensorType

from bayesdrop._graph.evaluation import downstream, shapes_of, substitute

# Elements in the largest intermediate array of one batch.
_BATCH_ELEMENTS = 2**23


def all_masks(n_entries: int) -> np.ndarray:
    """The 2ⁿ masks, one in each row."""
    return ((np.arange(2**n_entries)[:, None] >> np.arange(n_entries)) & 1).astype(np.int8)


def largest_intermediate(graph: Variable, inputs: Iterable[Variable]) -> int:
    """The size of the largest array that must be recomputed when `inputs` change."""
    moved = [var for var in downstream(inputs, [graph]) if isinstance(var, pt.TensorVariable)]
    return max(1, *(int(np.prod(shape)) for shape in shapes_of(moved)))


def sum_over(graph: Variable, batches: dict[Variable, Any]) -> Variable:
    """Σₛ `graph`, with each input at its s-th value. The values may be symbolic."""
    values = [pt.as_tensor_variable(batch) for batch in batches.values()]
    count = values[0].type.shape[0]

    def total(*chunks: Variable) -> Variable:
        typed = {var: chunk.astype(var.dtype) for var, chunk in zip(batches, chunks, strict=True)}
        return at_each(graph, typed).sum(0)

    most = max(1, _BATCH_ELEMENTS // largest_intermediate(graph, batches))
    if count <= most or takes_no_batch(graph, batches):
        return total(*values)
    size = max(n for n in range(1, most + 1) if count % n == 0)
    chunks = [v.reshape((-1, size, *v.type.shape[1:])) for v in values]
    return pytensor.scan(total, sequences=chunks, return_updates=False).sum(0)


def at_each(graph: Variable, batches: dict[Variable, Variable]) -> Variable:
    """`graph` with each input at its s-th value, stacked along a new first axis."""

    def once(*values: Variable) -> Variable:
        return substitute(graph, dict(zip(batches, values, strict=True)))

    if takes_no_batch(graph, batches):
        return pytensor.scan(once, sequences=list(batches.values()), return_updates=False)
    return vectorize_graph(graph, batches)


def takes_no_batch(graph: Variable, inputs: Iterable[Variable]) -> bool:
    """PyTensor cannot vectorise a sparse product, or run a vectorised `ifelse` in Python."""
    moved = downstream(inputs, [graph])
    nodes = [node for node in toposort([graph]) if node.outputs[0] in moved]
    is_sparse = any(isinstance(v.type, SparseTensorType) for node in nodes for v in node.inputs)
    return is_sparse or any(isinstance(node.op, IfElse) for node in nodes)
