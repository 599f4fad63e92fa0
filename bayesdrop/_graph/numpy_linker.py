"""Writing a graph as one Python function of NumPy calls."""

from collections.abc import Callable
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.link.basic import JITLinker
from pytensor.link.utils import fgraph_to_python
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import IncSubtensor, Subtensor, unflatten_index_variables
from pytensor.tensor.type import DenseTensorType
from scipy import special

_FUNCTIONS: dict[type, Callable[..., Any]] = {
    ps.Identity: lambda x: x,
    ps.Second: lambda like, x: np.array(np.broadcast_arrays(like, x)[1]),
    ps.Clip: np.clip,
    ps.Softplus: lambda x: np.logaddexp(0, x),
    ps.Log1mexp: lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    ps.TriGamma: lambda x: special.polygamma(1, x),
}


def numpy_function(op: ps.ScalarOp) -> Callable[..., Any] | None:
    """The function of whole arrays that a scalar Op stands for, if NumPy or SciPy has one."""
    if type(op) in _FUNCTIONS:
        return _FUNCTIONS[type(op)]
    spec = getattr(op, "nfunc_spec", None)
    if spec is None:
        return None
    function = getattr(special if "." in spec[0] else np, spec[0].rpartition(".")[2])
    return partial(_chained, function) if isinstance(op, ps.Add | ps.Mul) else function


def _chained(function: Callable[..., Any], *values: Any) -> Any:
    return reduce(function, values)


class NumPyLinker(JITLinker):
    """Writes a graph as one Python function, which is several times as quick as PyTensor's VM."""

    required_rewrites = ("minimum_compile", "py_only")
    incompatible_rewrites = ("cxx_only", "BlasOpt", "fusion", "inplace")

    def fgraph_convert(self, fgraph: FunctionGraph, *_: Any, **kwargs: Any) -> Any:
        return fgraph_to_python(fgraph, _step, storage_map=kwargs["storage_map"])

    def jit_compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> list[Any]:
            with np.errstate(all="ignore"):
                return [_as_array(value) for value in fn(*inputs)]

        return run

    def create_thunk_inputs(self, storage_map: Any) -> list[Any]:
        return [storage_map[var] for var in self.fgraph.inputs]


def _step(op: Op, node: Apply, storage_map: Any, **_: Any) -> Callable[..., Any]:
    direct = direct_step(op, node)
    if direct is not None:
        return direct
    are_tensors = [isinstance(var.type, DenseTensorType) for var in node.inputs]
    if type(op).perform is Op.perform or isinstance(op, Scan | IfElse):
        return _by_thunk(node)

    def perform(*values: Any) -> Any:
        inputs = [np.asarray(v) if flag else v for v, flag in zip(values, are_tensors, strict=True)]
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, inputs, cells)
        return cells[0][0] if len(cells) == 1 else [cell[0] for cell in cells]

    op.prepare_node(node, None, None, "py")
    return perform


def _by_thunk(node: Apply) -> Callable[..., Any]:
    """For an Op that has no `perform` of its own, or that prepares an inner function first."""
    cells: dict[Variable, list[Any]] = {var: [None] for var in (*node.inputs, *node.outputs)}
    thunk = node.op.make_thunk(node, cells, {var: [True] for var in cells}, [], impl="py")

    def run(*values: Any) -> Any:
        for var, value in zip(node.inputs, values, strict=True):
            cells[var][0] = _as_array(value)
        for var in node.outputs:  # Or a thunk would write over its last result.
            cells[var][0] = None
        thunk()
        found = [cells[var][0] for var in node.outputs]
        return found[0] if len(found) == 1 else found

    return run


def direct_step(op: Op, node: Apply) -> Callable[..., Any] | None:
    """The commonest Ops in double precision, without the checks that `perform` makes."""
    kinds = {getattr(var, "dtype", "") for var in node.inputs}
    kind = getattr(node.outputs[0], "dtype", "")
    if isinstance(op, SpecifyShape) and node.inputs[0].type == node.outputs[0].type:
        return lambda x, *shape: x
    if isinstance(op, DimShuffle):
        return _shuffling(op)
    if isinstance(op, Subtensor | IncSubtensor):
        return _slicing(op, node)
    is_double = "float64" in kinds and kind in ("float64", "bool")
    if type(op) is Elemwise and len(node.outputs) == 1:
        if isinstance(op.scalar_op, ps.Second):
            return numpy_function(op.scalar_op)
        if isinstance(op.scalar_op, ps.Cast):
            return lambda x: np.array(x, kind)
        if isinstance(op.scalar_op, ps.Add | ps.Mul):
            return _combining(node)
        if node.nin > 2 and not isinstance(op.scalar_op, ps.Switch | ps.Clip):
            return None  # A ufunc would take a further input for its output.
        if is_double and isinstance(op.scalar_op, ps.Switch):
            return _switching(node)
        is_logical = kinds == {kind} == {"bool"}
        return numpy_function(op.scalar_op) if is_double or is_logical else None
    if type(op) is Sum and is_double:
        return partial(np.add.reduce, axis=op.axis)
    return np.dot if type(op) is Dot and is_double else None


def _combining(node: Apply) -> Callable[..., Any]:
    """A sum or a product, of any number of inputs. PyTensor's own takes at most 32."""
    function = np.add if isinstance(node.op.scalar_op, ps.Add) else np.multiply
    kind = node.out.dtype
    if node.nin == 2 and kind in (var.dtype for var in node.inputs):
        return function
    # In the result's type from the start, or small integers might meet first and overflow.
    return lambda first, *others: reduce(function, others, np.asarray(first, kind))


def _shuffling(op: DimShuffle) -> Callable[..., Any]:
    order = (*op.shuffle, *op.drop)
    places = [None if axis == "x" else slice(None) for axis in op.new_order]
    pick = itemgetter((*places, *[0] * len(op.drop)))
    return pick if order == tuple(sorted(order)) else lambda x: pick(x.transpose(order))


def _slicing(op: Subtensor | IncSubtensor, node: Apply) -> Callable[..., Any] | None:
    """If its indices are constants."""
    indices = node.inputs[1 if isinstance(op, Subtensor) else 2 :]
    if not all(isinstance(each, Constant) for each in indices):
        return None
    index = unflatten_index_variables([int(each.data) for each in indices], op.idx_list)
    if isinstance(op, Subtensor):
        return lambda x, *_: x[index]

    def update(x: Any, y: Any, *_: Any) -> Any:
        x = np.array(x)
        x[index] = y if op.set_instead_of_inc else x[index] + y
        return x

    return update


def _switching(node: Apply) -> Callable[..., Any]:
    """Most switches check one parameter, and then pass on a branch that has the result's type."""
    condition, *branches = node.inputs
    if not all(condition.type.broadcastable):
        return np.where
    is_whole = [branch.type == node.outputs[0].type for branch in branches]

    def switch(holds: Any, first: Any, second: Any) -> Any:
        if is_whole[0 if holds else 1]:
            return (first if holds else second).copy()
        return np.where(holds, first, second)

    return switch


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, np.generic) else value
