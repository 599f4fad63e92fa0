"""What can be known of a graph without compiling it: constants, shapes, dependence."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant, Variable, graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Second
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i


class NotApplicable(Exception):
    """An analysis cannot prove what it needs. The message says why, as a clause."""


def is_elemwise(var: Variable, *scalar_ops: type) -> bool:
    return isinstance(var.owner_op, Elemwise) and isinstance(var.owner_op.scalar_op, scalar_ops)


def value_inputs(node: Apply) -> Sequence[Variable]:
    """The inputs whose values, and not just their shapes, reach the node's outputs."""
    if isinstance(node.op, Shape | Shape_i):
        return []
    return node.inputs[1:] if is_elemwise(node.outputs[0], Second) else node.inputs


def downstream(sources: Iterable[Variable], outputs: Sequence[Variable]) -> set[Variable]:
    """`sources` and every ancestor of `outputs` whose value depends on them."""
    found = set(sources)
    for node in toposort(outputs, blockers=found):
        if any(var in found for var in value_inputs(node)):
            found.update(node.outputs)
    return found


def is_draw(var: Variable) -> bool:
    return isinstance(var.owner_op, RNGConsumerOp)


def is_random(var: Variable) -> bool:
    return var in downstream(filter(is_draw, ancestors([var])), [var])


def substitute(var: Variable, replacements: dict[Variable, Any]) -> Variable:
    """`var` with whichever of the replacements occur in it."""
    if var in replacements:
        return replacements[var]
    return graph_replace(var, replacements, strict=False) if replacements else var


def shapes_of(variables: Sequence[Variable]) -> list[tuple[int, ...]]:
    """The shapes that the variables have with the data as they are now."""
    unknown = [var for var in variables if None in var.type.shape]
    folded = constant_fold([var.shape for var in unknown], False) if unknown else ()
    found = dict(zip(unknown, folded, strict=True))
    shapes = [found.get(var, var.type.shape) for var in variables]
    return [tuple(map(int, current_value(s) if isinstance(s, Variable) else s)) for s in shapes]


def shape_of(var: Variable) -> tuple[int, ...]:
    return shapes_of([var])[0]


def joint_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape to which they all broadcast, if there is one."""
    with suppress(ValueError):
        return np.broadcast_shapes(*shapes)
    return None


def current_value(var: Variable) -> Any:
    """The value of a graph of constants and data."""
    data = {v: v.get_value(borrow=True) for v in ancestors([var]) if isinstance(v, SharedVariable)}
    value = _interpret(var, data, fold_shapes=False)
    if value is None:
        raise NotApplicable("a shape depends on the parameters")
    return value


def constant_value(var: Variable) -> Any:
    """The value of `var` if it can never change, else None."""
    return _interpret(var, {}, fold_shapes=True)


def perform(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Run one node in Python."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    with np.errstate(all="ignore"):
        node.op.perform(node, list(inputs), storage)
    return [cell[0] for cell in storage]


def _interpret(var: Variable, known: dict[Variable, Any], fold_shapes: bool) -> Any:
    roots = [v for v in ancestors([var]) if v.owner is None and v not in known]
    varying = [v for v in roots if not isinstance(v, Constant)]
    if varying and (not fold_shapes or var in downstream(varying, [var])):
        return None
    values = known | {v: v.data for v in roots if isinstance(v, Constant)}
    for node in toposort([var]):
        if all(v in values for v in value_inputs(node)):
            # Any other inputs lend only their shapes.
            inputs = [values[v] if v in values else _blank(v) for v in node.inputs]
            values.update(zip(node.outputs, perform(node, inputs), strict=True))
    return values[var]


def _blank(var: Variable) -> np.ndarray:
    return np.broadcast_to(np.zeros((), var.dtype), shape_of(var))


def as_float(value: Any) -> Variable:
    """PyTensor keeps small literals in 8 or 32 bits, which would round their logarithms."""
    return pt.as_tensor_variable(value).astype("float64")
