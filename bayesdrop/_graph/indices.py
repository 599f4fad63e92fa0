"""Checking a model's indices, which compiled code wraps or overruns in silence."""

from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import subtensor as st
from pytensor.tensor.shape import Shape

from bayesdrop._graph.evaluation import (
    NotApplicable,
    current_value,
    downstream,
    is_random,
    shape_of,
)

_READS = st.Subtensor | st.AdvancedSubtensor
_WRITES = st.IncSubtensor | st.AdvancedIncSubtensor


def check_indices(model: pm.Model) -> None:
    """Refuse an index past the end, and a negative one that may be a missing label."""
    for node in toposort(model.basic_RVs + model.deterministics + model.potentials):
        if isinstance(node.op, _READS | _WRITES):
            with suppress(NotApplicable):
                _check(node, model)


def _check(node: Apply, model: pm.Model) -> None:
    indexed, inputs = node.inputs[0], node.inputs[1 if isinstance(node.op, _READS) else 2 :]
    if isinstance(indexed.owner_op, Shape):
        return
    axis = 0
    for index in st.indices_from_subtensor(inputs, node.op.idx_list):
        is_boolean = isinstance(index, Variable) and index.dtype == "bool"
        if isinstance(index, Variable) and not is_boolean and not is_random(index):
            data = set(model.data_vars) & set(ancestors([index]))
            names = sorted(var.name for var in data if index in downstream([var], [index]))
            _check_axis(np.asarray(current_value(index)), indexed, axis, names)
        axis += index.ndim if is_boolean else 1


def _check_axis(values: Any, indexed: Variable, axis: int, names: list[str]) -> None:
    length = shape_of(indexed)[axis]
    source = f"The data {names}" if names else "The model's constants"
    target = repr(indexed.name) if indexed.name else "a variable"
    if (outside := values[(values >= length) | (values < -length)]).size:
        raise ValueError(
            f"{source} index past the end of {target}: the index {outside[0]} is out of bounds "
            f"for {length} entries. Number the groups from 0 to {length - 1}. To predict new "
            f"groups, give {target} a dim, and pass its labels in `coords`, as in "
            "`bd.predict(idata, data={'group': [0, 0, 1]}, coords={'school': ['old', 'new']})`."
        )
    # Constants such as x[-1] and x[[0, -1]] are meant; one for each row is a column of codes.
    is_codes = values.size > max(length, 2) and values.min() == -1 and values.max() >= 0
    if (values < 0).any() and (names or is_codes):
        raise ValueError(
            f"{source} give {target} the index {values.min()}, which counts from the end, so an "
            "unseen or missing label (-1 in pandas) would pass for the last group. Remove those "
            f"rows, or use indices from 0 to {length - 1}."
        )
