"""How each linear PyTensor Op carries the noise maps of its masked inputs to its output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.compile import DeepCopyOp, ViewOp
from pytensor.graph import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)
from scipy import sparse

from bayesdrop._graph.affine.noise_maps import NoiseMap, broadcast, positions, routing
from bayesdrop._graph.evaluation import (
    NotApplicable,
    as_float,
    constant_value,
    perform,
    shape_of,
    shapes_of,
)

# (the output, which input is masked, that input's noise maps) -> its share of the output's
type LinearRule = Callable[[Variable, int, list[NoiseMap]], list[NoiseMap]]

# Ops that only rearrange their first input; any others say how.
REARRANGING = (
    *(DimShuffle, Reshape, JoinDims, SplitDims, Alloc, Repeat),
    *(Subtensor, AdvancedSubtensor, ExtractDiag, Split),
)
UNCHANGING = (ViewOp, DeepCopyOp, SpecifyShape, CheckAndRaise)
# A product with a masked matrix holds the constant one for each of its columns: 12 bytes a term.
_MOST_COPIED_TERMS = 200_000_000


def rule_for(out: Variable, masked: list[int]) -> LinearRule | None:
    """The rule for the Op that made `out`, if it is known to be linear in its `masked` inputs."""
    op, first_only = out.owner.op, masked == [0]
    if isinstance(op, Elemwise) and _is_linear_elemwise(out, masked):
        return _elemwise
    if isinstance(op, UNCHANGING) and first_only:
        return lambda out, position, maps: maps
    if (isinstance(op, REARRANGING) and first_only) or isinstance(op, Join | MakeVector):
        return _rearranged
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor) and max(masked) < 2:
        return _written
    if isinstance(op, Sum):
        return _summed
    if isinstance(op, CumOp) and op.mode == "add":
        return _accumulated
    core = op.core_op if isinstance(op, Blockwise) else op
    if isinstance(core, Dot | SparseDot | StructuredDot) and len(masked) == 1:
        return _product
    return None


def _is_linear_elemwise(out: Variable, masked: list[int]) -> bool:
    op = out.owner.op.scalar_op
    return (
        isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Identity | ps.Second)
        or (isinstance(op, ps.Cast) and out.dtype.startswith("float"))
        or (isinstance(op, ps.Mul) and len(masked) == 1)
        or (isinstance(op, ps.TrueDiv) and masked == [0])
        or (isinstance(op, ps.Switch) and 0 not in masked)
    )


def _elemwise(out: Variable, position: int, maps: list[NoiseMap]) -> list[NoiseMap]:
    op, inputs = out.owner.op.scalar_op, out.owner.inputs
    own_shape, shape = shapes_of([inputs[position], out])
    factors: list[Any] = []
    if isinstance(op, ps.Mul):
        factors = [var for k, var in enumerate(inputs) if k != position]
    elif isinstance(op, ps.TrueDiv):
        factors = [1 / as_float(inputs[1])]
    elif isinstance(op, ps.Switch):
        factors = [(pt.neq if position == 1 else pt.eq)(inputs[0], 0)]
    elif isinstance(op, ps.Neg) or (isinstance(op, ps.Sub) and position == 1):
        factors = [as_float(-1)]
    maps = broadcast(maps, own_shape, shape)
    for factor in factors:
        maps = [noise_map.scaled(factor, shape) for noise_map in maps]
    return maps


def _index_values(variables: list[Variable]) -> list[Any]:
    values = [constant_value(var) for var in variables]
    unknown = [var for var, value in zip(variables, values, strict=True) if value is None]
    if any(var.owner for var in unknown):
        raise NotApplicable("an index or a shape depends on the parameters")
    if not all(hasattr(var, "data") for var in unknown):
        raise NotApplicable("an index is a random variable")
    return values


def sources_of(out: Variable, position: int, n_data: int) -> np.ndarray:
    """For each element of `out`, the element of one input that it is a copy of, or −1.

    Found by running the Op, whose first `n_data` inputs are data, on element numbers.
    """
    node = out.owner
    arrays = [np.zeros(shape) for shape in shapes_of(node.inputs[:n_data])]
    arrays[position] = np.asarray(positions(arrays[position].shape) + 1.0)
    outputs = perform(node, arrays + _index_values(node.inputs[n_data:]))
    return np.ravel(outputs[out.index]).astype(np.int64) - 1


def _follow(out: Variable, position: int, n_data: int) -> sparse.csr_array:
    source = sources_of(out, position, n_data)
    size = positions(shape_of(out.owner.inputs[position])).size
    landed = np.flatnonzero(source >= 0)
    return routing(landed, source[landed], len(source), size)


def _rearranged(out: Variable, position: int, maps: list[NoiseMap]) -> list[NoiseMap]:
    n_data = len(out.owner.inputs) if isinstance(out.owner.op, Join | MakeVector) else 1
    route = _follow(out, position, n_data)
    if route.shape[0] == route.shape[1] and route.diagonal().all():
        return maps
    return [noise_map.mapped(route) for noise_map in maps]


def _written(out: Variable, position: int, maps: list[NoiseMap]) -> list[NoiseMap]:
    """``x[index].set(y)`` and ``x[index].inc(y)``."""
    op, (x, y, *index) = out.owner.op, out.owner.inputs
    if op.set_instead_of_inc or getattr(op, "ignore_duplicates", False):
        route = _follow(out, position, n_data=2)
    elif position == 0:
        return maps
    else:
        reader = (Subtensor if isinstance(op, IncSubtensor) else AdvancedSubtensor)(op.idx_list)
        everywhere, sources = (positions(shape) for shape in shapes_of([x, y]))
        [targets] = perform(reader.make_node(x, *index), [everywhere, *_index_values(index)])
        route = routing(targets, sources, everywhere.size, sources.size)
    return [noise_map.mapped(route) for noise_map in maps]


def _sum_over(maps: list[NoiseMap], shape: tuple[int, ...], axes: Any) -> list[NoiseMap]:
    kept = positions(tuple(1 if axis in axes else n for axis, n in enumerate(shape)))
    route = routing(kept, positions(shape), kept.size, int(np.prod(shape)))
    return [noise_map.mapped(route) for noise_map in maps]


def _summed(out: Variable, position: int, maps: list[NoiseMap]) -> list[NoiseMap]:
    shape, axes = shape_of(out.owner.inputs[0]), out.owner.op.axis
    return _sum_over(maps, shape, range(len(shape)) if axes is None else axes)


def _accumulated(out: Variable, position: int, maps: list[NoiseMap]) -> list[NoiseMap]:
    cells = np.moveaxis(positions(shape_of(out)), out.owner.op.axis or 0, -1)
    later, earlier = np.tril_indices(cells.shape[-1])
    route = routing(cells[..., later], cells[..., earlier], cells.size, cells.size)
    return [noise_map.mapped(route) for noise_map in maps]


def _product(out: Variable, position: int, maps: list[NoiseMap]) -> list[NoiseMap]:
    other = out.owner.inputs[1 - position]
    left, right = shapes_of(out.owner.inputs)
    left, right = (1,) * (2 - len(left)) + left, right + (1,) * (2 - len(right))
    constant = constant_value(other)
    if constant is not None and len(left) == len(right) == 2:
        linear = _matmul_map(constant, left, right, position)
        return [noise_map.mapped(linear) for noise_map in maps]
    if not isinstance(other, pt.TensorVariable):
        raise NotApplicable("its sparse matrix is not a constant")

    # (..., n, k, 1) * (..., 1, k, m), summed over k
    shapes = (*left, 1), (*right[:-2], 1, *right[-2:])
    full = np.broadcast_shapes(*shapes)
    factor = other.reshape(shapes[1 - position])
    maps = [noise_map.scaled(factor, full) for noise_map in broadcast(maps, shapes[position], full)]
    return _sum_over(maps, full, [len(full) - 2])


def _matmul_map(constant: Any, left: Any, right: Any, position: int) -> Any:
    """The matrix of V ↦ constant @ V if the masked V is at `position` 1, else of V @ constant."""
    matrix = sparse.csr_array(constant) if sparse.issparse(constant) else np.asarray(constant)
    matrix = matrix.astype(float, copy=False).reshape(left if position else right)
    copies = right[1] if position else left[0]
    if copies > 1 and copies * matrix.size > _MOST_COPIED_TERMS:
        raise NotApplicable(f"its product of matrices has over {_MOST_COPIED_TERMS:,} terms")
    if position == 1:
        return matrix if right[1] == 1 else sparse.kron(matrix, sparse.eye_array(right[1]), "csr")
    return matrix.T if left[0] == 1 else sparse.kron(sparse.eye_array(left[0]), matrix.T, "csr")
