"""A graph's values at a few hundred draws, by NumPy, in less time than compiling would take."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph import Variable, vectorize_graph
from pytensor.graph.traversal import explicit_graph_inputs

from bayesdrop._graph.expectations.batching import takes_no_batch
from bayesdrop._graph.interpreter import AS_WRITTEN, largest_array
from bayesdrop._stage.calibration import Draws

_MOST_DRAWS, _MOST_VALUES = 50, 2**19  # at once, the second in the graph's largest array


def interpreted(
    outputs: Sequence[Variable], inputs: Sequence[Variable] | None = None
) -> tuple[list[Variable], Callable[..., list[NDArray]]]:
    """The graphs' inputs, and a function of them."""
    inputs = list(explicit_graph_inputs(outputs) if inputs is None else inputs)
    return inputs, pytensor.function(inputs, outputs, mode=AS_WRITTEN, on_unused_input="ignore")


def over_draws(outputs: Sequence[Variable]) -> Callable[..., list[NDArray]]:
    """A function from draws of the graphs' inputs, by name, to the draws of each graph."""
    inputs = list(explicit_graph_inputs(outputs))
    step = int(np.clip(_MOST_VALUES // max(largest_array(outputs), 1), 1, _MOST_DRAWS))
    if any(takes_no_batch(graph, inputs) for graph in outputs):
        _, once = interpreted(outputs, inputs)

        def evaluate(*values: NDArray) -> list[NDArray]:
            found = [once(*each) for each in zip(*values, strict=True)]
            return list(map(np.array, zip(*found, strict=True)))
    else:
        batches = {var: pt.tensor(dtype=var.dtype, shape=(None, *var.type.shape)) for var in inputs}
        batched = vectorize_graph(list(outputs), batches) if batches else list(outputs)
        _, evaluate = interpreted(batched, list(batches.values()))

    def at(draws: Draws, count: int = 0) -> list[NDArray]:
        """`count` is the number of draws, which graphs that read none cannot show."""
        values = [np.asarray(draws[var.name], var.dtype) for var in inputs]
        if not values:
            return [np.broadcast_to(v, (count, *v.shape)) for v in map(np.asarray, evaluate())]
        starts = range(0, len(values[0]), step)
        found = [evaluate(*(v[start : start + step] for v in values)) for start in starts]
        return list(map(np.concatenate, zip(*found, strict=True)))

    return at
