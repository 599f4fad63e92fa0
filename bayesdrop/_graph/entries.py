"""Following the entries of one dim, such as a model's groups, through its graph.

Each element of each variable gets an *owner*: the one entry that its value depends on, counted from
1; 0 if there is none; or `SEVERAL`. Until an index hands the entries out to rows, an element with
several owners ties the groups to each other, and then none can be added, removed or moved.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import subtensor as st
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot
from scipy import sparse

from bayesdrop._graph.affine.linear_ops import REARRANGING, UNCHANGING
from bayesdrop._graph.evaluation import (
    current_value,
    downstream,
    is_draw,
    is_elemwise,
    perform,
    shapes_of,
    value_inputs,
)
from bayesdrop._graph.mask import parameters_of

SEVERAL = -1
PRODUCTS = (Dot, SparseDot, StructuredDot)
_WRITES = (st.IncSubtensor, st.AdvancedIncSubtensor)


def over(model: pm.Model, dim: str, variables: Sequence[Variable]) -> list[Variable]:
    """Those of the variables that have the dim."""
    return [var for var in variables if dim in model.named_vars_to_dims.get(var.name, ())]


def axis_of(model: pm.Model, var: Variable, dim: str) -> int:
    return list(model.named_vars_to_dims[var.name]).index(dim)


def distribution_parameters(rv: Variable, extra: int = 0) -> Iterator[tuple[Variable, int | None]]:
    """Each parameter, through mixtures and censoring, with its number of core axes if known."""
    op = rv.owner.op
    cores = getattr(op, "ndims_params", None)
    inputs = rv.owner.inputs if cores is None else op.dist_params(rv.owner)
    for var, core in zip(inputs, cores or [None] * len(inputs), strict=True):
        if not isinstance(var, pt.TensorVariable):
            continue
        if is_draw(var) and not var.name:
            support = var.owner.op.ndim_supp or 0
            yield from distribution_parameters(var, extra + (0 if core is None else core - support))
        else:
            yield var, None if core is None else core + extra


class Entries:
    """What the model's densities, and the `outputs`, do with the entries of `dim`.

    Attributes
    ----------
    rows : For each observed variable, the owner of each of its rows.
    ties : Each value in which entries meet, and whether their order matters to it.
    indices : What picks entries by their position.
    companions : What has a value for each entry, but does not have the dim.
    """

    def __init__(self, model: pm.Model, dim: str, outputs: Sequence[Variable] = ()) -> None:
        self.ties: list[tuple[Variable, bool]] = []
        self.indices: list[Variable] = []
        self.companions: list[Variable] = []
        self._values: dict[Variable, Any] = {}
        self._owners: dict[Variable, np.ndarray] = {}
        self._handed_out: set[Variable] = set()
        self._random = set(model.basic_RVs)
        self._other_reads: list[tuple[Variable, Variable]] = []
        self._start(model, dim)
        in_order = (out for node in toposort(model.basic_RVs) for out in node.outputs)
        rows = {rv: self._density(rv) for rv in in_order if rv in model.basic_RVs}
        self._walk([*outputs, *model.potentials])
        self.rows = {rv.name: rows[rv] for rv in model.observed_RVs}
        for potential in model.potentials:
            self._check_potential(potential)
        indices = set(map(_bare, self.indices))
        self.companions += [var for index, var in self._other_reads if _bare(index) in indices]

    def _start(self, model: pm.Model, dim: str) -> None:
        """Only shapes and data matter, so random variables get arbitrary values."""
        rng, length = np.random.default_rng(0), model.dim_lengths[dim]
        for rv, shape in zip(model.basic_RVs, shapes_of(model.basic_RVs), strict=True):
            self._values[rv] = rng.uniform(0.1, 0.9, shape).astype(rv.dtype)
        # A single entry could not meet another.
        copies = 2 if isinstance(length, SharedVariable) and current_value(length) == 1 else 1
        self._values[length] = np.asarray(copies * current_value(length))
        for var in over(model, dim, model.basic_RVs + model.data_vars):
            axis = axis_of(model, var, dim)
            value = self._values[var] if var in self._values else current_value(var)
            self._values[var] = value = np.repeat(value, copies, axis)
            numbers = np.arange(1, value.shape[axis] + 1).reshape(-1, *[1] * (var.ndim - axis - 1))
            self._owners[var] = np.broadcast_to(numbers, value.shape)

    def _value(self, var: Variable) -> Any:
        if var in self._values:
            return self._values[var]
        return var.data if isinstance(var, Constant) else var.get_value()

    def _owner(self, var: Variable) -> np.ndarray:
        if var in self._owners:
            return self._owners[var]
        return np.broadcast_to(0, np.shape(self._value(var)))

    def _walk(self, outputs: Sequence[Variable]) -> None:
        for node in toposort(outputs, blockers=list(self._values)):
            if isinstance(node.op, OpFromGraph) and not is_draw(node.outputs[0]):
                self._walk(inner := inline_ofg_node(node))
                for out, same in zip(node.outputs, inner, strict=True):
                    self._copy(same, out)
            elif isinstance(node.op, UNCHANGING):
                self._copy(node.inputs[0], node.outputs[0])
            else:
                self._visit(node)

    def _copy(self, source: Variable, out: Variable) -> None:
        self._values[out] = self._value(source)
        if source in self._owners:
            self._owners[out] = self._owners[source]
        for kind in (self._random, self._handed_out):
            if source in kind:
                kind.add(out)

    def _visit(self, node: Apply) -> None:
        values = perform(node, [self._value(var) for var in node.inputs])
        self._values.update(zip(node.outputs, values, strict=True))
        if not self._random.isdisjoint(value_inputs(node)):
            self._random.update(node.outputs)
        owned = [var for var in value_inputs(node) if var in self._owners]
        is_index = isinstance(node.op, st.Subtensor | st.AdvancedSubtensor) and self._read(node)
        if not owned:
            return
        direct = [] if is_index else [var for var in owned if var not in self._handed_out]
        for out in node.outputs:
            owner, is_ordered = self._follow(node, out)
            if direct and (owner == SEVERAL).any():
                # Mere data may be centred, or turned into distances.
                if not self._random.isdisjoint(direct):
                    self.ties.append((out, is_ordered))
                continue
            if not direct:
                self._handed_out.add(out)
            self._owners[out] = np.broadcast_to(owner, np.shape(self._values[out]))

    def _follow(self, node: Apply, out: Variable) -> tuple[np.ndarray, bool]:
        """The owners of `out`, and whether a tie in it would depend on the entries' order."""
        op = node.op
        if isinstance(op, Elemwise):
            return self._meet([(var, 0) for var in value_inputs(node)]), True
        if isinstance(op, CAReduce):
            return _merged(self._owner(node.inputs[0]), op.axis), False
        if isinstance(op.core_op if isinstance(op, Blockwise) else op, PRODUCTS):
            return self._product(node)
        if isinstance(op, Blockwise):
            cores = [*zip(node.inputs, map(len, op.inputs_sig), strict=True)]
            return self._meet(cores)[(..., *[None] * len(op.outputs_sig[out.index]))], True
        if isinstance(op, (*REARRANGING, *_WRITES, Join, MakeVector)):
            return self._moved(node, out), True
        # Of any other Op nothing is known, so each element may depend on every input.
        return _joined([_merged(self._owner(var), None) for var in value_inputs(node)]), True

    def _meet(self, operands: Sequence[tuple[Variable, int]]) -> np.ndarray:
        """The owners of a function that broadcasts all but the given numbers of last axes."""
        owners = [_merged(self._owner(var), tuple(range(-core, 0))) for var, core in operands]
        for (var, _), owner in zip(operands, owners, strict=True):
            axes = {
                axis
                for (other, _), theirs in zip(operands, owners, strict=True)
                if other not in self._handed_out
                for axis in range(-min(owner.ndim, theirs.ndim), 0)
                if owner.shape[axis] > 1 and _varies(theirs, axis)
            }
            if axes and var not in self._owners:
                self.companions.append(var)
        return _joined(owners)

    def _product(self, node: Apply) -> tuple[np.ndarray, bool]:
        for k, (var, other) in enumerate([node.inputs, node.inputs[::-1]]):
            is_picked = var in self._random and other not in self._random and var in self._owners
            if is_picked and var.ndim == other.ndim == 2 and _varies(self._owner(var), k - 1):
                # A matrix of indicators is an index, as long as each of its rows has one group.
                self.indices.append(other)
                owner, pattern = self._owner(var), sparse.csr_array(self._value(other) != 0)
                picked = _picked(pattern, owner) if k else _picked(pattern.T, owner.T).T
                if (picked != SEVERAL).all():
                    self._handed_out.add(node.outputs[0])
                return picked, False
        left, right = map(self._owner, node.inputs)
        parts = [_merged(left, -1)[..., None], _merged(right, -2)[..., None, :]]
        return _joined(parts), not (_varies(left, -1) and _varies(right, -2))

    def _moved(self, node: Apply, out: Variable) -> np.ndarray:
        """Found by running the Op on the owners, in place of the values."""
        op, inputs = node.op, [self._value(var) for var in node.inputs]
        n_data = len(inputs) if isinstance(op, Join | MakeVector) else 1 + isinstance(op, _WRITES)
        owners = [self._owner(var).astype(float) for var in node.inputs[:n_data]]
        if isinstance(op, _WRITES) and not op.set_instead_of_inc:
            blank, rest = np.zeros(owners[0].shape), inputs[n_data:]
            count, total, squares = (perform(node, [blank, x, *rest])[0] for x in _sums(owners[1]))
            return _joined([owners[0].astype(int), _sole(count, total, squares)])
        found = [np.asarray(perform(node, owners + inputs[n_data:])[out.index], int)]
        for axis, index in _indices(node) if isinstance(op, st.AdvancedSubtensor) else ():
            if isinstance(index, Variable) and index in self._owners and index.dtype != "bool":
                # As in `of_state[state_of_county]`, the result has the owners of the index.
                own, shape = self._owners[index], list(np.shape(inputs[0]))
                shape[axis] = own.size
                spread = np.broadcast_to(own.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
                places = np.arange(own.size).reshape(own.shape)
                rest = [places if var is index else self._value(var) for var in node.inputs[1:]]
                found.append(perform(node, [spread, *rest])[0])
        return _joined(found)

    def _read(self, node: Apply) -> bool:
        """Record a subscript, and say whether it hands entries out."""
        indexed, is_handed_out = node.inputs[0], False
        is_direct = indexed in self._owners and indexed not in self._handed_out
        for axis, index in _indices(node):
            if isinstance(index, slice):
                continue
            if is_direct and _varies(self._owners[indexed], axis):
                self.indices.append(index)
                is_data = any(isinstance(var, SharedVariable) for var in ancestors([index]))
                is_handed_out |= index.ndim > 0 or is_data or index in self._random
            else:
                self._other_reads.append((index, indexed))
        return is_handed_out

    def _density(self, rv: Variable) -> np.ndarray:
        """The owners of each term of a random variable's density."""
        given = list(distribution_parameters(rv))
        self._walk([var for var, _ in given])
        batch = rv.ndim - (getattr(rv.owner.op, "ndim_supp", 0) or 0)
        cores = [(var, max(0, var.ndim - batch) if core is None else core) for var, core in given]
        if rv in self._owners:
            cores.append((rv, rv.ndim - batch))
        owner = self._meet(cores) if cores else np.zeros((), int)
        if owner.any() and rv not in self._owners:
            padded = owner[(..., *[None] * (rv.ndim - batch))]
            self._owners[rv] = np.broadcast_to(padded, self._values[rv].shape)
            self._handed_out.add(rv)
        return owner

    def _check_potential(self, potential: Variable) -> None:
        """A Potential that scores rows is a likelihood. Any other changes the groups' prior."""
        terms = potential
        while isinstance(terms.owner_op, (CAReduce, *UNCHANGING)):
            terms = terms.owner.inputs[0]
        is_likelihood = terms in self._handed_out and (self._owners[terms] != SEVERAL).all()
        if terms in self._owners and terms in self._random and not is_likelihood:
            self.ties.append((potential, False))


def sources(variables: Sequence[Variable], var: Variable) -> list[Variable]:
    """Those of the variables whose values reach `var` directly."""
    near = set(ancestors([var], blockers=variables))
    return [v for v in variables if v in near and var in downstream([v], [var])]


def has_population(model: pm.Model, rv: Variable, ignored: Collection[str] = ()) -> bool:
    """Whether anything that was fitted sets the prior of `rv`, or scales it as in τ·z."""
    others = [other for other in parameters_of(model) if other.name not in (rv.name, *ignored)]
    if sources(others, rv):
        return True
    outputs = model.basic_RVs + model.deterministics
    below = downstream([rv], outputs)
    for var in below - {rv}:
        op = getattr(var.owner.op, "core_op", var.owner.op)
        is_product = is_elemwise(var, ps.Mul, ps.TrueDiv) or isinstance(op, (*PRODUCTS, Einsum))
        if is_product and any(x not in below and sources(others, x) for x in var.owner.inputs):
            return True
    return False


def _indices(node: Apply) -> Iterator[tuple[int, Any]]:
    axis = 0
    for index in st.indices_from_subtensor(node.inputs[1:], node.op.idx_list):
        yield axis, index
        axis += index.ndim if isinstance(index, Variable) and index.dtype == "bool" else 1


def _bare(var: Variable) -> Variable:
    while var.owner and len(var.owner.inputs) == 1:
        var = var.owner.inputs[0]
    return var


def _varies(owner: np.ndarray, axis: int) -> bool:
    return bool(np.diff(owner, axis=axis).any())


def _joined(owners: Sequence[np.ndarray]) -> np.ndarray:
    return reduce(lambda a, b: np.where((a == 0) | (a == b), b, np.where(b, SEVERAL, a)), owners)


def _sums(owner: np.ndarray) -> list[np.ndarray]:
    """What to add up over elements for `_sole`. No sum with one of several owners passes it."""
    owner = owner.astype(float)
    return [1.0 * (owner != 0), np.abs(owner), owner**2 + (owner == SEVERAL)]


def _sole(count: Any, total: Any, squares: Any) -> np.ndarray:
    """Owners are all the same just when their variance is 0."""
    return np.where(count * squares == total**2, total / np.maximum(count, 1), SEVERAL).astype(int)


def _picked(pattern: Any, owner: np.ndarray) -> np.ndarray:
    return _sole(*(pattern @ part for part in _sums(owner)))


def _merged(owner: np.ndarray, axes: Any) -> np.ndarray:
    if axes == ():
        return owner
    last = owner.max(axes, keepdims=True, initial=0)
    is_shared = ((owner == 0) | (owner == last)).all(axes)
    return np.where(is_shared, last.reshape(np.shape(is_shared)), SEVERAL)
