"""Rewriting a log density so that each of its rows sees masks of its own.

The expectation of a sum over rows is the same whether they share a mask or not, but a sampled
estimate of it is far less noisy when they do not. The rewrite walks up from the log density
through Ops that keep rows apart, and raises `NotApplicable` at any that might mix them.
"""

from contextlib import suppress
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph import Variable, vectorize_graph
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from scipy import sparse

from bayesdrop._graph.affine.analysis import AffineAnalysis, Mask
from bayesdrop._graph.affine.linear_ops import rule_for
from bayesdrop._graph.evaluation import NotApplicable, constant_value, is_elemwise, shape_of
from bayesdrop._graph.expectations.batching import largest_intermediate, takes_no_batch

# The largest array that masks for every row may add to one evaluation.
_MOST_ELEMENTS = 2**24


class OwnMasks:
    """`total` sums to the log density, with row i of it computed under masks number i.

    Masks enter it through the inputs in `slots`. Each names its mask, and for each of its
    elements a key: row × the mask's size + the entry. Equal keys must get equal values.
    """

    def __init__(self, logp: Variable, affine: AffineAnalysis) -> None:
        self._affine, self._moved = affine, affine.moved([logp])
        self._done: dict[tuple[Variable, int], Variable | None] = {}
        self.slots: dict[Variable, tuple[Mask, np.ndarray]] = {}
        # What is left of the shared masks lends only its shape.
        self.total = affine.at_test_stage(self._summed(logp))

    def _summed(self, var: Variable) -> Variable:
        """Pass through the sums and constant factors that make a Potential of its rows."""
        if var not in self._moved:
            return var
        op, *inputs = var.owner_op_and_inputs
        moved = [k for k, v in enumerate(inputs) if v in self._moved]
        is_linear = not var.ndim and isinstance(op, Elemwise) and rule_for(var, moved)
        if isinstance(op, Sum) or is_linear:
            return op(*map(self._summed, inputs))
        if not var.ndim or shape_of(var)[0] == 1:
            raise NotApplicable("it has no rows")
        return self._rows(var, 0)

    def _rows(self, var: Variable, axis: int) -> Variable:
        """`var`, with its i-th slice along `axis` computed under masks number i."""
        if var not in self._moved:
            return var
        if (var, axis) not in self._done:
            self._done[var, axis] = None
            for rewrite in (self._through_op, self._through_terms):
                with suppress(NotApplicable):
                    new = rewrite(var, axis).astype(var.dtype)
                    self._done[var, axis] = pt.specify_shape(new, shape_of(var))
                    break
        if (found := self._done[var, axis]) is None:
            raise NotApplicable("an Op may mix its rows")
        return found

    def _through_op(self, var: Variable, axis: int) -> Variable:
        if var.owner is None or len(var.owner.outputs) > 1:
            raise NotApplicable
        op, inputs, n_rows = var.owner.op, var.owner.inputs, shape_of(var)[axis]
        if isinstance(op, Elemwise | XLogY | XLog1PY | LogAddExp):
            return op(*(self._operand(v, axis - var.ndim, n_rows) for v in inputs))
        if isinstance(op, Alloc):
            return pt.broadcast_to(self._operand(inputs[0], axis - var.ndim, n_rows), shape_of(var))
        if isinstance(getattr(op, "core_op", op), Dot) and var.ndim == 2:
            left, right = inputs
            if axis == 1:
                return self._product(self._rows(right, 1).T, left.T).T
            return self._product(self._rows(left, 0), right)
        if isinstance(op, Join) and op.axis != axis:
            return op(*(self._rows(v, axis) for v in inputs))
        if self._moved.isdisjoint(inputs[1:]):
            rebuilt = self._rows(inputs[0], _source_axis(var, axis))
            if isinstance(op, LogSumExp | Softmax | LogSoftmax):  # These fix their input's type.
                rebuilt = inputs[0].type.filter_variable(rebuilt)
            return op(rebuilt, *inputs[1:])
        raise NotApplicable

    def _operand(self, var: Variable, axis: int, n_rows: int) -> Variable:
        """An input of an element-wise Op, whose rows lie along the negative `axis`."""
        if var not in self._moved:
            return var
        if var.ndim >= -axis and shape_of(var)[axis] == n_rows:
            return self._rows(var, var.ndim + axis)
        if var.dtype == "bool" and prod(shape_of(var)) == 1:
            with suppress(NotApplicable):
                return self._range_check(var, n_rows)
        copies = self._copies(pt.atleast_Nd(var, n=-axis), n_rows)
        return pt.moveaxis(copies.squeeze(copies.ndim + axis), 0, axis)

    def _range_check(self, flag: Variable, n_rows: int) -> Variable:
        """PyMC joins every row's check of a parameter's range into one flag."""
        if flag not in self._moved:
            return flag
        op, inputs = flag.owner.op, flag.owner.inputs
        if isinstance(op, All) and not flag.ndim and not isinstance(inputs[0].owner.op, MakeVector):
            has_rows = inputs[0].ndim and shape_of(inputs[0])[0] == n_rows
            return (self._rows(inputs[0], 0) if has_rows else self._copies(inputs[0], n_rows)).all()
        if isinstance(op, All | MakeVector | DimShuffle | TensorFromScalar | ScalarFromTensor):
            return op(*(self._range_check(v, n_rows) for v in inputs))
        return self._copies(flag, n_rows).all(0)

    def _product(self, rows: Variable, right: Variable) -> Variable:
        """Row i of `rows` times `right` under masks number i."""
        if not self._affine.is_masked(right):
            return rows @ right
        n_rows, shape = shape_of(rows)[0], shape_of(right)
        parts = right.owner.inputs if right.owner else []
        if shape[1] > 1 and is_elemwise(right, scalar.Add):
            wide = [v if shape_of(v) == shape else pt.broadcast_to(v, shape) for v in parts]
            return pt.add(*(self._product(rows, v) for v in wide))
        if shape[1] > 1 and is_elemwise(right, scalar.Mul):
            moved_parts = [v for v in parts if v in self._moved]
            if all(v.type.shape[1] == 1 for v in moved_parts):
                # Unit dropout scales the inputs, and leaves one matrix product for all rows.
                scale = reduce(pt.mul, (self._copies(v, n_rows)[..., 0] for v in moved_parts))
                plain = reduce(pt.mul, (v for v in parts if v not in self._moved))
                return (rows * scale) @ pt.broadcast_to(plain, shape)
        return (rows[:, :, None] * self._copies(right, n_rows)).sum(1)

    def _copies(self, var: Variable, n_rows: int) -> Variable:
        """`var` once for each row's masks, along a new first axis."""
        masks = {mask.variable: mask for mask in self._affine.masks_of(var)}
        too_large = n_rows * largest_intermediate(var, masks) > _MOST_ELEMENTS
        if too_large or takes_no_batch(var, masks):
            raise NotApplicable
        batches = {
            v: self._slot(m, np.arange(n_rows * m.rates.size).reshape(-1, *m.rates.shape))
            for v, m in masks.items()
        }
        return vectorize_graph(var, batches)

    def _through_terms(self, var: Variable, axis: int) -> Variable:
        """An affine variable, term by term. This serves sparse designs and indexing."""
        shape = shape_of(var)
        noise = pt.zeros(prod(shape))
        for noise_map in self._affine.maps(var):
            cells = sparse.coo_array(noise_map.matrix)
            if not cells.nnz:
                continue
            mask = self._affine.mask_of(noise_map.entries[0])
            entry = noise_map.entries[cells.col] - mask.offset
            row = np.unravel_index(cells.row, shape)[axis].astype(np.int64)
            kept = self._slot(mask, row * mask.rates.size + entry)
            sizes = cells.data * noise_map.weights[cells.col]
            noise = noise[cells.row].inc(sizes * (kept / (1 - mask.rates.ravel()[entry]) - 1))
        return self._affine.at_test_stage(var) + noise.reshape(shape)

    def _slot(self, mask: Mask, keys: np.ndarray) -> Variable:
        for slot, (other, other_keys) in self.slots.items():
            if other is mask and np.array_equal(keys, other_keys):
                return slot
        slot = pt.tensor(dtype=mask.variable.dtype, shape=keys.shape)
        self.slots[slot] = mask, keys
        return slot


def _source_axis(var: Variable, axis: int) -> int:
    """The axis of its first input that an Op carries, row for row, to `axis` of `var`."""
    op: Any = var.owner.op
    source, *indices = var.owner.inputs
    if isinstance(op, SpecifyShape):
        return axis
    if isinstance(op, Reshape) and axis == 0 and shape_of(source)[:1] == shape_of(var)[:1]:
        return 0
    if isinstance(op, DimShuffle) and op.new_order[axis] != "x":
        return op.new_order[axis]
    if isinstance(op, CAReduce | LogSumExp | Softmax | LogSoftmax) and op.axis is not None:
        across = np.atleast_1d(op.axis) % source.ndim
        if var.ndim < source.ndim:
            return [k for k in range(source.ndim) if k not in across][axis]
        if axis not in across:
            return axis
    if isinstance(op, Subtensor) and axis == 0 and op.idx_list[0] == slice(None):
        return 0
    if isinstance(op, AdvancedSubtensor) and axis == 0:
        if op.idx_list[:1] == (slice(None),) and len(indices) == 1:
            return 0
        # A categorical likelihood picks p[i, yᵢ].
        first: Any = constant_value(indices[0]) if isinstance(op.idx_list[0], int) else None
        in_order = np.arange(shape_of(source)[0]).reshape(-1, *[1] * (var.ndim - 1))
        if len(op.idx_list) == source.ndim == len(indices) and np.array_equal(first, in_order):
            return 0
    raise NotApplicable
