"""Running a scalar graph on NumPy arrays, with nothing to compile and no state between calls."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor import scalar as ps
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise

from bayesdrop._graph.evaluation import downstream, is_elemwise
from bayesdrop._graph.expectations.rowwise import guard
from bayesdrop._graph.interpreter import INTERPRETED
from bayesdrop._graph.numpy_linker import numpy_function

_MONOTONE = (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv, ps.Cast, ps.Exp, ps.Log, ps.Softplus)
_COMPILED_LOCK = threading.Lock()


class Formula:
    """A row's log density g(h, θ), of one or two predictors h and the row's parameters θ.

    Rows take different branches, as a censored row and a complete one do. Each *case* is the
    formula with those branches settled, so that no row pays for another's, or meets its NaNs.
    """

    def __init__(self, value: Variable, predictors: list[Variable], parameters: list[Variable]):
        graph = FunctionGraph(predictors + parameters, [value], copy_inputs=False)
        MergeOptimizer().rewrite(graph)
        self.value, self.predictors, self.parameters = graph.outputs[0], predictors, parameters
        tests = {v.owner.inputs[0] for v in ancestors([self.value]) if is_elemwise(v, ps.Switch)}
        self._flags = [k for k, var in enumerate(parameters) if var in tests]
        self._cases: dict[bytes, Variable] = {}
        self._components: dict[Variable, list[Variable]] = {}
        self._gradients: dict[tuple[Variable, tuple[int, ...]], list[Variable]] = {}
        # Each operation's kind and NumPy function, which take longer to find than to run.
        self._steps: dict[Variable, tuple[type, Callable[..., Any]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": {}}  # Some of those hold a lock.

    def cases(
        self, parameters: Sequence[NDArray], n_rows: int
    ) -> Iterator[tuple[Variable, NDArray]]:
        """Each case that some of the rows take, and those rows."""
        flags = [np.broadcast_to(parameters[k] != 0, n_rows) for k in self._flags]
        left = np.ones(n_rows, bool)
        while left.any():
            taken = np.array([flag[left.argmax()] for flag in flags], bool)
            rows = reduce(np.logical_and, map(np.equal, flags, taken), left)
            left = left & ~rows
            if taken.tobytes() not in self._cases:
                self._cases[taken.tobytes()] = self._settled(taken)
            yield self._cases[taken.tobytes()], np.flatnonzero(rows)

    def run(
        self,
        outputs: Sequence[Variable],
        parameters: Sequence[NDArray],
        rows: Any,
        *h: NDArray,
        guarded: bool = False,
    ) -> list[NDArray]:
        """Graphs of the formula's inputs, at values `h` whose first axis follows `rows`.

        With `guarded`, 0 · ∞ is 0, as it should be in the gradient of a branch that is not taken.
        """
        known = dict(zip(self.predictors, h, strict=True))
        by_row = dict(zip(self.parameters, parameters, strict=True))

        def find(var: Variable) -> Any:
            if var not in known:
                known[var] = compute(var)
            return known[var]

        def compute(var: Variable) -> Any:
            if var in by_row:
                values = by_row[var]
                return values[rows].reshape(-1, *[1] * (h[0].ndim - 1)) if values.ndim else values
            if var.owner is None:
                return var.data
            if var not in self._steps:
                self._steps[var] = type(var.owner.op.scalar_op), _function(var)
            (kind, function), inputs = self._steps[var], var.owner.inputs
            if kind is ps.Switch and (test := find(inputs[0])).all() == test.any():
                return find(inputs[1] if test.all() else inputs[2])
            if kind is ps.Second:
                return find(inputs[1])
            result = function(*map(find, inputs))
            if guarded and kind in (ps.Mul, ps.TrueDiv):
                return np.where(np.isnan(result), 0.0, result)
            return result

        try:
            return [np.asarray(find(var)) for var in outputs]
        finally:
            known.clear()  # The two functions form a cycle, which would keep the arrays alive.

    def on_graphs(self, predictors: list[Variable], parameters: list[Variable]) -> Variable:
        """The formula as a graph of arrays that broadcast together."""
        inputs = zip(self.predictors + self.parameters, predictors + parameters, strict=True)
        return guard.guarded(
            _with_shared_branches(self.value), dict(inputs), pt.add(0, *predictors)
        )

    def components(self, case: Variable) -> list[Variable]:
        """The logs of the terms of each sum of exponentials, such as a mixture's components."""
        if case not in self._components:
            moved = downstream(self.predictors, [case])
            logs = dict.fromkeys(log for var in ancestors([case]) for log in _summed_logs(var))
            self._components[case] = [log for log in logs if _may_peak(log, moved)]
        return self._components[case]

    def gradients(self, case: Variable, wanted: tuple[int, ...]) -> list[Variable]:
        """The derivatives of a case in some of the parameters."""
        if (case, wanted) not in self._gradients:
            found = pt.grad(
                case, [self.parameters[k] for k in wanted], disconnected_inputs="ignore"
            )
            self._gradients[case, wanted] = found
        return self._gradients[case, wanted]

    def _settled(self, taken: NDArray) -> Variable:
        flags = {self.parameters[k]: flag for k, flag in zip(self._flags, taken, strict=True)}

        def settle(test: Variable, a: Variable, b: Variable) -> Variable:
            switch = pt.where(test, a, b)
            return (a if flags[test] else b).astype(switch.dtype) if test in flags else switch

        return _with_switches(self.value, settle)


class BoundFormula:
    """A formula with every row's parameters, as the function of its predictors that they make."""

    def __init__(self, formula: Formula, parameters: Sequence[NDArray], n_rows: int) -> None:
        self._formula, self._parameters = formula, parameters
        self._cases: list[Variable] = []
        self._case_of = np.empty(n_rows, int)
        for case, rows in formula.cases(parameters, n_rows):
            self._case_of[rows] = len(self._cases)
            self._cases.append(case)

    def __call__(self, rows: NDArray, *h: NDArray, watch: Any = None) -> NDArray:
        """``watch(some of the rows, values)`` is shown the log of each component of a mixture."""

        def run(case: Variable, own: Any, *at: NDArray) -> NDArray:
            outputs = [case, *(self._formula.components(case) if watch else ())]
            value, *logs = self._formula.run(outputs, self._parameters, rows[own], *at)
            for log in logs:
                watch(own, log)
            return value

        if len(self._cases) == 1:
            return run(self._cases[0], slice(None), *h)
        # Rows lie side by side in memory, as they do in the nodes.
        values = np.empty(np.broadcast_shapes(*(each.shape for each in h)), order="F")
        for case, own in self._by_case(rows):
            values[own] = run(case, own, *(each.T.take(own, axis=-1).T for each in h))
        return values

    def mean_gradients(
        self, wanted: tuple[int, ...], rows: NDArray, rule: NDArray, *h: NDArray
    ) -> NDArray:
        """The derivatives in some parameters, averaged with the weights `rule`: (wanted, rows)."""
        means = np.empty((len(wanted), len(rows)))
        for case, own in self._by_case(rows):
            arguments = self._formula.gradients(case, wanted), self._parameters, rows[own]
            for guarded in (False, True):
                found = self._formula.run(*arguments, *(each[own] for each in h), guarded=guarded)
                means[:, own] = [
                    (rule[own] * d).sum(axis=tuple(range(1, rule.ndim))) for d in found
                ]
                if np.isfinite(means[:, own]).all():
                    break
        return means

    def _by_case(self, rows: NDArray) -> Iterator[tuple[Variable, Any]]:
        for k, case in enumerate(self._cases):
            if (own := np.flatnonzero(self._case_of[rows] == k)).size:
                yield case, own


def _summed_logs(var: Variable, in_sum: bool = False) -> Iterator[Variable]:
    if is_elemwise(var, ps.Exp if in_sum else ps.Softplus):
        yield var.owner.inputs[0]
    elif is_elemwise(var, *((ps.Mul, ps.TrueDiv) if in_sum else (ps.Add, ps.Log1p))):
        for part in var.owner.inputs:
            yield from _summed_logs(part, in_sum=True)


def _may_peak(var: Variable, moved: set[Variable]) -> bool:
    """False for a chain of monotone operations on a predictor."""
    inputs = [v for v in var.owner.inputs if v in moved] if var.owner else []
    if len(inputs) != 1:
        return bool(inputs)
    return not is_elemwise(var, *_MONOTONE) or _may_peak(inputs[0], moved)


def _with_shared_branches(value: Variable) -> Variable:
    """`value` with where(c, f(a), f(b)) written as f(where(c, a, b)), as suits a probit.

    A compiled graph computes both branches in every row, so this halves its work.
    """

    @cache
    def either(test: Variable, a: Variable, b: Variable) -> Variable:
        if a is b:
            return a
        kinds = [v.owner and (v.owner.op, v.owner.nin, v.owner.nout) for v in (a, b)]
        if not kinds[0] or kinds[0] != kinds[1] or a.owner.nout > 1:
            return pt.where(test, a, b)
        return a.owner.op(*map(partial(either, test), a.owner.inputs, b.owner.inputs))

    return _with_switches(value, either)


def _with_switches(value: Variable, where: Callable[..., Variable]) -> Variable:
    """`value` built again, with `where` in the place of PyTensor's."""
    new: dict[Variable, Variable] = {}
    for node in toposort([value]):
        inputs = [new.get(var, var) for var in node.inputs]
        is_switch = is_elemwise(node.outputs[0], ps.Switch)
        found = [where(*inputs)] if is_switch else node.op.make_node(*inputs).outputs
        new.update(zip(node.outputs, found, strict=True))
    return new.get(value, value)


def _function(var: Variable) -> Callable[..., Any]:
    op = var.owner.op.scalar_op
    if isinstance(op, ps.Cast):
        return lambda x: np.asarray(x, var.dtype)
    function = numpy_function(op)
    if function is not None:
        return function
    compiled = _compiled(op, tuple(v.dtype for v in var.owner.inputs), var.index)

    def call(*args: Any) -> NDArray:
        arrays = np.broadcast_arrays(*args)
        with _COMPILED_LOCK:
            return compiled(*(array.ravel() for array in arrays)).reshape(arrays[0].shape)

    return call


@cache
def _compiled(op: ps.ScalarOp, dtypes: tuple[str, ...], output: int) -> Any:
    """For an Op that NumPy lacks, such as the loop behind an incomplete gamma's gradient."""
    inputs = [pt.vector(dtype=dtype) for dtype in dtypes]
    mode = "NUMBA" if pytensor.config.mode is INTERPRETED else None
    return pytensor.function(inputs, Elemwise(op).make_node(*inputs).outputs[output], mode=mode)
