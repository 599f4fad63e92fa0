"""Running a graph by NumPy, with nothing to compile.

numba takes seconds over a graph that NumPy runs in a tenth of a millisecond, so on small data it
pays only after tens of thousands of calls. Every choice here counts work and never reads a clock,
so that a seed gives one answer.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf, prod
from typing import Any

import pymc as pm
import pytensor
from pytensor.compile import Mode, SharedVariable
from pytensor.graph import Constant, FunctionGraph, RewriteDatabaseQuery, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar.loop import ScalarLoop
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from scipy import sparse

from bayesdrop._graph.numpy_linker import NumPyLinker, direct_step, numpy_function
from bayesdrop._graph.turns import own_turn
from bayesdrop._numerics.waiting import waiting

# Rough seconds: to compile a graph, and what NumPy spends beyond compiled code.
_COMPILING = 8.0
_EACH_STEP, _EACH_CHECKED_INPUT, _EACH_VALUE = 0.6e-6, 3e-6, 0.4e-9
_SMALL_DATA = 20_000  # values in the largest array
_MANY_VALUES = 2e8  # draws × the largest array, past which one pass over the draws is compiled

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
        size = max(map(_size, (*node.inputs, *node.outputs)))
        cost += _EACH_STEP + _EACH_VALUE * size
        if direct_step(node.op, node) is not None:
            continue
        cost += _EACH_CHECKED_INPUT * node.nin
        if isinstance(node.op, Elemwise) and numpy_function(node.op.scalar_op) is None:
            cost += _EACH_CHECKED_INPUT * size  # Python takes its values one at a time.
    return cost


def _has_loop(graphs: Sequence[Variable]) -> bool:
    ops = {var.owner.op for var in ancestors(graphs) if var.owner}
    if any(isinstance(getattr(op, "scalar_op", op), Scan | ScalarLoop) for op in ops):
        return True
    return any(_has_loop(getattr(op, "inner_outputs", [])) for op in ops)


def largest_array(graphs: Sequence[Variable]) -> int:
    return max(map(_size, ancestors(graphs)), default=0)


def _size(var: Variable) -> int:
    if isinstance(var, Constant | SharedVariable):
        value = var.data if isinstance(var, Constant) else var.get_value(borrow=True)
        return value.nnz if sparse.issparse(value) else getattr(value, "size", 1)
    return prod(length or 1 for length in getattr(var.type, "shape", ()))
