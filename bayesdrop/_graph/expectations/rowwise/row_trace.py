"""Following each row of a log density back through its graph, to one or two affine predictors.

A variable is visited with an *index*: for each row, the flat position of the element that the row
reads, or −1 if it reads none. Element-wise Ops become scalar Ops, and indexing, joining and short
sums only change the index. What no mask moves is not entered, and becomes a parameter of the row.
"""

from collections.abc import Iterable, Iterator
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor import scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All

from bayesdrop._graph.affine.analysis import AffineAnalysis
from bayesdrop._graph.affine.linear_ops import REARRANGING, UNCHANGING, sources_of
from bayesdrop._graph.affine.noise_maps import positions
from bayesdrop._graph.evaluation import NotApplicable, constant_value, is_elemwise, shape_of
from bayesdrop._graph.expectations.rowwise.stable import stabilised

# The most components of a mixture, or classes of an ordinal response, that are written out.
_LONGEST_SUM = 128


class Leaf(NamedTuple):
    """An input of the scalar formula, and the elements of `source` that it takes row by row."""

    scalar: Variable
    source: Variable
    cells: np.ndarray

    def by_row(self) -> Variable:
        index, flat = _filled(self.cells), self.source.ravel()
        is_whole = np.array_equal(index, positions(shape_of(self.source)).ravel())
        return flat if is_whole else flat[index]


class Trace:
    """`value` is one row of `rows`, as a graph of the scalars of `predictors` and `parameters`.

    PyMC's checks of its parameters are set aside. `checks` holds them as they are, and `support`
    holds, as a scalar graph, what they ask of the predictors.
    """

    def __init__(self, rows: Variable, affine: AffineAnalysis) -> None:
        self._affine, self._moved = affine, affine.moved([rows])
        self._shape_of, self._sources_of = cache(shape_of), cache(sources_of)
        self._constant_value, self._is_affine = cache(constant_value), cache(affine.is_affine)
        order = {node: place for place, node in enumerate(toposort([rows]))}
        # Start from the last affine variables, and go back until those left are independent.
        self._passed: set[Variable] = set()
        while True:
            self._follow_rows(rows)
            if len(self.predictors) <= 2 and self._are_independent():
                return
            latest = max(self.predictors, key=lambda leaf: order.get(leaf.source.owner, -1))
            self._passed.add(latest.source)

    def _follow_rows(self, rows: Variable) -> None:
        self.predictors: list[Leaf] = []
        self.parameters: list[Leaf] = []
        self.checks: list[Variable] = []
        self._found: dict[tuple[Variable, bytes], Variable] = {}
        self._rows = positions(self._shape_of(rows))
        self.value = self._element(rows, self._rows.ravel())
        demands = [scalar for check in list(self.checks) for scalar in self._demands(check)]
        self.support = reduce(pt.and_, demands, pt.constant(np.array(True)))

    def _demands(self, check: Variable) -> Iterator[Variable]:
        if check not in self._moved:
            return
        if isinstance(check.owner.op, All | MakeVector | ScalarFromTensor | TensorFromScalar):
            for part in check.owner.inputs:
                yield from self._demands(part)
            return
        cells = positions(self._shape_of(check))
        cells = cells if cells.ndim > self._rows.ndim else cells[..., None]
        try:
            cells = np.broadcast_to(cells, (*self._rows.shape, cells.shape[-1]))
        except ValueError:
            raise NotApplicable("a check of its parameters mixes its rows") from None
        for index in cells.reshape(self._rows.size, -1).T:
            yield self._element(check, index)

    def _element(self, var: Variable, index: np.ndarray) -> Variable:
        key = var, index.tobytes()
        if key not in self._found:
            if var not in self._moved:
                self._found[key] = self._parameter(var, index)
            elif var not in self._passed and self._is_affine(var):
                self._found[key] = self._predictor(var, index)
            else:
                self._found[key] = self._through_op(var, index)
        return self._found[key]

    def _through_op(self, var: Variable, index: np.ndarray) -> Variable:
        op, *inputs = var.owner_op_and_inputs
        if isinstance(op, CheckParameterValue) and inputs[1] not in self.checks:
            self.checks += inputs[1:]
        if isinstance(op, UNCHANGING):
            return self._element(inputs[0], index)
        if is_elemwise(var, ps.Second, ps.Identity):
            return self._broadcast(inputs[-1], var, index)
        if isinstance(op, Elemwise):
            return stabilised(
                Elemwise(op.scalar_op)(*(self._broadcast(v, var, index) for v in inputs))
            )
        if isinstance(op, (*REARRANGING, Join, MakeVector)):
            return self._rearranged(var, index)
        if isinstance(op, CAReduce | CumOp):
            return self._reduced(var, index)
        if var in self._passed:
            raise NotApplicable("a row depends on over two predictors, or on two that share masks")
        raise _mixes_rows(op)

    def _broadcast(self, var: Variable, out: Variable, index: np.ndarray) -> Variable:
        cells = np.broadcast_to(positions(self._shape_of(var)), self._shape_of(out))
        return self._element(var, _mapped(cells.ravel(), index))

    def _rearranged(self, var: Variable, index: np.ndarray) -> Variable:
        """Rows may read different inputs of a join, as they do an ordinal response's classes."""
        inputs = var.owner.inputs
        n_data = len(inputs) if isinstance(var.owner.op, Join | MakeVector) else 1
        if not self._moved.isdisjoint(inputs[n_data:]):
            raise NotApplicable("a mask moves an index")
        result = None
        for position in range(n_data):
            own = _mapped(self._sources_of(var, position, n_data), index)
            if (own >= 0).any():
                part = self._element(inputs[position], own)
                result = part if result is None else pt.where(self._flag(own >= 0), part, result)
        return result

    def _reduced(self, var: Variable, index: np.ndarray) -> Variable:
        op, [source] = var.owner.op, var.owner.inputs
        cells = positions(self._shape_of(source))
        parts: Iterable[np.ndarray]
        if isinstance(op, CumOp):
            combine, axis = getattr(pt, op.mode), op.axis or 0
            stride, length = int(np.prod(cells.shape[axis + 1 :])), cells.shape[axis]
            back = np.arange(length)[:, None]
            parts = np.where(
                (index >= 0) & (index // stride % length >= back), index - stride * back, -1
            )
        else:
            combine = Elemwise(op.scalar_op)
            axes = range(cells.ndim) if op.axis is None else op.axis
            size = np.prod(self._shape_of(var), dtype=int)
            cells = np.moveaxis(cells, axes, range(len(axes))).reshape(-1, size)
            parts = (_mapped(each, index) for each in cells)
            length = len(cells)
        if length > _LONGEST_SUM:
            raise _mixes_rows(op)
        result: Any = None
        for own in (own for own in parts if (own >= 0).any()):
            part = self._element(source, own)
            total = part if result is None else combine(result, part)
            is_for_all = np.array_equal(own >= 0, index >= 0)
            result = total if is_for_all else pt.where(self._flag(own >= 0), total, result)
        return result.astype(var.dtype)

    def _flag(self, rows: np.ndarray) -> Variable:
        return self._parameter(pt.constant(rows), np.arange(len(rows)))

    def _parameter(self, var: Variable, index: np.ndarray) -> Variable:
        # Each use of a variable pads it anew, which would make it a new parameter.
        while isinstance(var.owner_op, DimShuffle) and var.owner.inputs[0].ndim < 2:
            var = var.owner.inputs[0]
        known: Any = self._constant_value(var)
        if known is not None and len(values := np.unique(np.ravel(known)[_filled(index)])) == 1:
            return pt.constant(values[0], dtype=var.dtype)
        for leaf in self.parameters:
            if leaf.source is var and np.array_equal(_filled(leaf.cells), _filled(index)):
                return leaf.scalar
        self.parameters.append(Leaf(pt.scalar(dtype=var.dtype), var, index))
        return self.parameters[-1].scalar

    def _predictor(self, var: Variable, index: np.ndarray) -> Variable:
        for scalar, source, known in self.predictors:
            if source is var and ((known == index) | (known < 0) | (index < 0)).all():
                np.maximum(known, index, out=known)
                return scalar
        self.predictors.append(Leaf(pt.dscalar("h"), var, index.copy()))
        return self.predictors[-1].scalar

    def _are_independent(self) -> bool:
        if len(self.predictors) < 2:
            return True
        pair = [leaf.by_row() for leaf in self.predictors]
        if set(self._affine.masks_of(pair[0])).isdisjoint(self._affine.masks_of(pair[1])):
            return True
        used = (
            [noise_map.pruned().entries for noise_map in self._affine.maps(var)] for var in pair
        )
        first, second = (np.concatenate([[], *entries]) for entries in used)
        return not np.intersect1d(first, second).size


def _mixes_rows(op: Any) -> NotApplicable:
    name = type(getattr(op, "core_op", op)).__name__
    return NotApplicable(f"a {name} stands between it and an affine predictor for each row")


def _mapped(sources: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.where(index >= 0, sources[index], -1)


def _filled(index: np.ndarray) -> np.ndarray:
    """A row that reads no element is given another row's, which it then ignores."""
    return np.where(index >= 0, index, index.max())
