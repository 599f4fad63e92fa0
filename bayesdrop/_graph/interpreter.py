"""Running a graph by NumPy, with nothing to compile.

numba takes seconds over a graph that NumPy runs in a tenth of a millisecond, so on small data it
pays only after tens of thousands of calls. Every choice here counts work and never reads a clock,
so that a seed gives one answer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from math import inf, prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor import scalar as ps
from pytensor.compile import Mode, SharedVariable
from pytensor.graph import Apply, Constant, FunctionGraph, Op, RewriteDatabaseQuery, Variable
from pytensor.graph.traversal import ancestors
from pytensor.link.basic import JITLinker
from pytensor.link.utils import fgraph_to_python
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.type import DenseTensorType
from scipy import sparse, special

from bayesdrop._graph.turns import own_turn
from bayesdrop._numerics.waiting import waiting

# Rough seconds: to compile a graph, and what NumPy spends beyond compiled code.
_COMPILING = 8.0
_EACH_STEP, _EACH_CHECKED_INPUT, _EACH_VALUE = 0.6e-6, 3e-6, 0.4e-9
_SMALL_DATA = 20_000  # values in the largest array
_MANY_VALUES = 2e8  # draws × the largest array, past which one pass over the draws is compiled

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
    direct = _direct(op, node)
    if direct is not None:
        return direct
    are_tensors = [isinstance(var.type, DenseTensorType) for var in node.inputs]
    if type(op).perform is Op.perform or isinstance(op, Scan):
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


def _direct(op: Op, node: Apply) -> Callable[..., Any] | None:
    """The commonest Ops in double precision, without the checks that `perform` makes."""
    kinds = {getattr(var, "dtype", "") for var in node.inputs}
    kind = getattr(node.outputs[0], "dtype", "")
    if isinstance(op, SpecifyShape) and node.inputs[0].type == node.outputs[0].type:
        return lambda x, *shape: x
    if isinstance(op, DimShuffle):
        order = (*op.shuffle, *op.drop)
        places = [None if axis == "x" else slice(None) for axis in op.new_order]
        index = (*places, *[0] * len(op.drop))
        return lambda x: x.transpose(order)[index]
    is_double = "float64" in kinds and kind in ("float64", "bool")
    if type(op) is Elemwise and len(node.outputs) == 1:
        if isinstance(op.scalar_op, ps.Second):
            return numpy_function(op.scalar_op)
        if isinstance(op.scalar_op, ps.Cast):
            return lambda x: np.array(x, kind)
        if isinstance(op.scalar_op, ps.Add | ps.Mul):  # Small integers might meet first.
            is_double &= "float64" in (var.dtype for var in node.inputs[:2])
            if is_double and node.nin == 2:
                return np.add if isinstance(op.scalar_op, ps.Add) else np.multiply
        elif node.nin > 2 and not isinstance(op.scalar_op, ps.Switch | ps.Clip):
            return None  # A ufunc would take a further input for its output.
        is_logical = kinds == {kind} == {"bool"}
        return numpy_function(op.scalar_op) if is_double or is_logical else None
    if type(op) is Sum and is_double:
        return partial(np.add.reduce, axis=op.axis)
    return np.dot if type(op) is Dot and is_double else None


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, np.generic) else value


INTERPRETED = Mode(NumPyLinker(), RewriteDatabaseQuery(include=["fast_run"]))
AS_WRITTEN = Mode(NumPyLinker(), None)  # for a few calls on large arrays


@contextmanager
def interpreting(is_wanted: bool = True) -> Iterator[None]:
    """A context in which PyTensor compiles nothing, not even a graph inside an Op."""
    flags = {"mode": INTERPRETED, "cxx": ""} if is_wanted else {}
    with own_turn(), pytensor.config.change_flags(**flags):
        yield


def over_draws_of(model: pm.Model, draws: int) -> Any:
    """The context for one pass over so many draws. Python is too slow for a loop in the graph."""
    graphs = [*model.basic_RVs, *model.deterministics]
    is_quick = draws * largest_array(graphs) <= _MANY_VALUES and not _has_loop(graphs)
    return interpreting(_is_allowed() and (is_quick or _is_required()))


def may_interpret(model: pm.Model) -> bool:
    """Whether its data are small enough for a fit to start without compiling."""
    if _is_required() or not _is_allowed():
        return _is_required()
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    return largest_array([*model.basic_RVs, *model.potentials, *observations]) <= _SMALL_DATA


class Function:
    """A graph that is interpreted until that has cost as much as compiling it, and then compiled.

    It is compiled at once unless its data are small. Its inputs must have the right types.
    """

    def __init__(self, inputs: Mapping[Variable, Any], outputs: Any, is_small: bool) -> None:
        """Each of the `inputs` comes with a value that it may take."""
        self._graph, self._example = (list(inputs), outputs), list(inputs.values())
        self._mode = pytensor.config.mode  # It may be compiled while all else is interpreted.
        self.calls_left: float = 0  # before it is compiled
        if is_small or _is_required():
            with interpreting():
                self._run = self._built(INTERPRETED)
            cost = _cost(self._run.maker.fgraph)
            self.calls_left = inf if _is_required() else _COMPILING // cost
        else:
            self._run = self._compiled()

    def __call__(self, *values: Any) -> Any:
        if self.calls_left:
            self.expect(1)
            self.calls_left = max(self.calls_left - 1, 0)
        return self._run(*values)

    def expect(self, calls: int) -> None:
        """Compile now, if so many calls would come to that."""
        if 0 < self.calls_left <= calls:
            self._run, self.calls_left = self._compiled(), 0

    @waiting("Compiling the model")
    def _compiled(self) -> Any:
        function = self._built(self._mode)
        function(*self._example)  # numba compiles at the first call.
        return function

    def _built(self, mode: Any) -> Any:
        function = pm.compile(*self._graph, mode=mode, on_unused_input="ignore")
        function.trust_input = True
        return function


def _is_allowed() -> bool:
    """A user who has named a mode of PyTensor that compiles gets that mode."""
    return pytensor.config.mode == "Mode" or _is_required()


def _is_required() -> bool:
    return pytensor.config.mode in ("FAST_COMPILE", INTERPRETED)


def _cost(graph: FunctionGraph) -> float:
    """Of interpreting it once."""
    if _has_loop(graph.outputs):
        return _COMPILING
    cost = _EACH_STEP
    for node in graph.toposort():
        cost += _EACH_STEP + _EACH_VALUE * max(map(_size, (*node.inputs, *node.outputs)))
        if _direct(node.op, node) is None:
            cost += _EACH_CHECKED_INPUT * node.nin
    return cost


def _has_loop(graphs: Sequence[Variable]) -> bool:
    ops = {var.owner.op for var in ancestors(graphs) if var.owner}
    return any(isinstance(op, Scan) or _has_loop(getattr(op, "inner_outputs", [])) for op in ops)


def largest_array(graphs: Sequence[Variable]) -> int:
    return max(map(_size, ancestors(graphs)), default=0)


def _size(var: Variable) -> int:
    if isinstance(var, Constant | SharedVariable):
        value = var.data if isinstance(var, Constant) else var.get_value(borrow=True)
        return value.nnz if sparse.issparse(value) else getattr(value, "size", 1)
    return prod(length or 1 for length in getattr(var.type, "shape", ()))
