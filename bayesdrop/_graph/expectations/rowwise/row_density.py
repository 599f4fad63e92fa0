"""Expectations of any density that the masks reach through one or two affine predictors a row."""

from contextlib import suppress
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.raise_op import Assert
from pytensor.scalar import Mul, Neg
from pytensor.tensor.math import Sum
from scipy import sparse, special

from bayesdrop._graph.affine.analysis import AffineAnalysis, inlined, kernel_inputs, total_variance
from bayesdrop._graph.density import DensityTerm, without_checks
from bayesdrop._graph.evaluation import (
    NotApplicable,
    as_float,
    constant_value,
    downstream,
    is_elemwise,
    shape_of,
    substitute,
)
from bayesdrop._graph.expectations.batching import all_masks, sum_over
from bayesdrop._graph.expectations.rowwise import smoothness
from bayesdrop._graph.expectations.rowwise.formula import Formula
from bayesdrop._graph.expectations.rowwise.quadrature_op import Integral, Quadrature
from bayesdrop._graph.expectations.rowwise.row_trace import Leaf, Trace

# Gauss–Hermite nodes for each of one predictor, and of two.
_HERMITE_NODES = (64, 24)
# A rough rule has from 3 to a quarter of those, as far as this many values in all allow.
_ROUGH_VALUES = 6000
# Keeps the gradient of a standard deviation finite where the variance is 0.
_TINY_VARIANCE = 1e-24
# Rows with no more terms than this have about as few masks as a quadrature would have nodes.
_FEW_TERMS = 6
# On few rows, what a quadrature costs to compile and to set up outweighs four times the masks.
_FEW_ROWS, _FEW_TERMS_IN_FEW_ROWS = 1000, 8
# With two predictors each row takes hundreds or thousands of values of its density.
MOST_ROWS_OF_TWO = 100_000


def rowwise(term: DensityTerm) -> "RowwiseDensity":
    """The term's one analysis, which every expectation of it shares."""
    if "rowwise" not in term.analyses:
        try:
            term.analyses["rowwise"] = RowwiseDensity(term)
        except NotApplicable as why:
            term.analyses["rowwise"] = str(why)
    if isinstance(found := term.analyses["rowwise"], str):
        raise NotApplicable(found)
    return found


class RowwiseDensity:
    """A term's log density as g(hᵢ, θᵢ) in each row i, where no mask moves the parameters θᵢ."""

    def __init__(self, term: DensityTerm) -> None:
        self._term, self._affine = term, term.density.affine
        logp = inlined(term.checked_logp, self._affine.masks)
        try:
            self._trace(logp)
        except NotApplicable:
            if term.data is None or term.value is None or not term.value.dtype.startswith("int"):
                raise
            # A categorical response is an index, which can be followed only as a constant.
            data = pt.constant(term.data.astype(term.value.dtype))
            same = Assert(f"The averaged density of {term.name!r} holds its own observations only.")
            self._trace(same(substitute(logp, {term.value: data}), pt.eq(term.value, data).all()))

    def _trace(self, logp: Variable) -> None:
        affine = self._affine
        self._logp, self._rows = logp, _before_summing(logp, affine)
        self.n_rows = prod(shape_of(self._rows))
        trace = Trace(self._rows, affine)
        self._checks = [affine.at_test_stage(check) for check in trace.checks]
        self._means = [as_float(affine.at_test_stage(h.by_row())) for h in trace.predictors]
        self._parts = [affine.split(h.by_row(), (self.n_rows,)) for h in trace.predictors]
        self._formula, self._parameters = self._written(trace, trace.value)
        self._probe = self._find_probe()
        self._support_moves = False
        support, parameters = self._written(trace, trace.support)
        if self._probe is not None and support.value.owner:
            self._support_moves = smoothness.support_moves(
                support, _values(parameters, self._probe), self.n_rows
            )
        if self._support_moves:
            bounded = pt.where(trace.support, trace.value, -np.inf)
            self._formula, self._parameters = self._written(trace, bounded)

    def _written(self, trace: Trace, value: Variable) -> tuple[Formula, list[Variable]]:
        """`value` as a formula, and each of its parameters: by row, or one for all."""
        used = set(ancestors([value]))
        leaves = [leaf for leaf in trace.parameters if leaf.scalar in used]
        scalars = ([leaf.scalar for leaf in each] for each in (trace.predictors, leaves))
        parameters = [self._affine.at_test_stage(_read(leaf)) for leaf in leaves]
        return Formula(value, *scalars), parameters

    def _find_probe(self) -> dict[Variable, Any] | None:
        """Values of the model's variables under which the density is finite, if we know any."""
        for point in self._term.density.probes():
            if smoothness.is_defined(self._formula, _values(self._parameters, point), self.n_rows):
                return point
        return None

    def exact(self) -> Variable:
        """By quadrature on the characteristic function, or over every mask where those are few."""
        if self._support_moves:
            raise NotApplicable(smoothness.MOVING_SUPPORT)
        if self._probe is not None:
            values = _values(self._parameters, self._probe)
            if why := smoothness.roughness(self._formula, values, self.n_rows):
                raise NotApplicable(why)
        few = _FEW_TERMS_IN_FEW_ROWS if self.n_rows <= _FEW_ROWS else _FEW_TERMS
        with suppress(NotApplicable):
            if self.most_terms() <= few:
                self._term.analyses["masks of a row"] = 2 ** self.most_terms()
                return self.enumerated()
        if self._parts[1:] and self.n_rows > MOST_ROWS_OF_TWO:
            raise NotApplicable(
                f"it has two predictors and over {MOST_ROWS_OF_TWO:,} rows, the cap"
            )
        inputs, layouts = [], []
        for mean, parts in zip(self._means, self._parts, strict=True):
            variance, weights, layout = kernel_inputs(parts, self.n_rows)
            inputs += [mean, variance, weights]
            layouts.append(layout)
        roots = [v for v in graph_inputs(self._parameters) if not hasattr(v, "data")]
        fixed = self._term.value if self._term.kind == "observed" else None
        varying = downstream([root for root in roots if root is not fixed], self._parameters)
        free = [k for k, v in enumerate(self._parameters) if v in varying and "float" in v.dtype]
        integral = Integral(
            self._term.name, self._formula, layouts, tuple(free), self._term.density.is_checked
        )
        return self._total(Quadrature(integral).means(*inputs, *self._parameters))

    def gaussian(self, *, rough: bool = False) -> Variable:
        """With each predictor replaced by a normal one, by Gauss–Hermite quadrature."""
        count = _HERMITE_NODES[len(self._parts) - 1]
        if rough:
            affordable = (_ROUGH_VALUES / self.n_rows) ** (1 / len(self._parts))
            count = int(np.clip(affordable, 3, count // 4))
        nodes, weights = special.roots_hermitenorm(count)
        grid = np.array(list(product(range(len(nodes)), repeat=len(self._parts))))
        chances = (weights / weights.sum())[grid].prod(axis=1)
        # The outermost nodes weigh nothing, and could only overflow.
        kept = chances > 1e-20
        node, chance = pt.tensor("node", shape=(len(self._parts),)), pt.dscalar("chance")
        sds = [pt.sqrt(total_variance(p, self.n_rows) + _TINY_VARIANCE) for p in self._parts]
        rows = chance * self._at([sd * node[k] for k, sd in enumerate(sds)])
        return self._total(sum_over(rows, {node: nodes[grid[kept]], chance: chances[kept]}))

    def most_terms(self) -> int:
        """How many mask entries reach one row, at most."""
        return sum(self._widths)

    def enumerated(self) -> Variable:
        """Every mask of each row's own few terms, however many entries the whole mask has."""
        mask = pt.tensor("mask", shape=(self.most_terms(),))
        chance, offsets, used = 1.0, [], 0
        for parts, width in zip(self._parts, self._widths, strict=True):
            offsets.append(0.0)
            for terms, weights in parts:
                matrix = sparse.csr_array(terms.matrix)
                slots = matrix.indptr[:-1, None] + np.arange(width)
                filled = slots < matrix.indptr[1:, None]
                slots = np.where(filled, slots, 0)
                rates = np.where(filled, terms.rates[matrix.indices[slots]], 0.5)
                sizes = np.where(filled, matrix.data[slots], 0) * weights[matrix.indices[slots]]
                own, used = mask[used : used + width], used + width
                chance *= pt.where(own, 1 - rates, rates).prod(-1)
                offsets[-1] = (sizes / (1 - rates)) @ own - sizes.sum(-1)
        return self._total(sum_over(chance * self._at(offsets), {mask: all_masks(used)}))

    @cached_property
    def _widths(self) -> list[int]:
        if not all(part.terms.law.two_point for parts in self._parts for part in parts):
            raise NotApplicable("its noise is not a mask of zeros and ones")
        return [sum(int((p.terms.matrix != 0).sum(axis=1).max()) for p in ps) for ps in self._parts]

    def _at(self, offsets: list[Any]) -> Variable:
        """The formula in every row, with the predictors so far from their means."""
        moved = [mean + offset for mean, offset in zip(self._means, offsets, strict=True)]
        return self._formula.on_graphs(moved, self._parameters)

    def _total(self, rows: Variable) -> Variable:
        is_valid = pt.all([np.array(True), *map(pt.as_tensor, self._checks)])
        rows = pt.where(is_valid, rows, -np.inf).reshape(shape_of(self._rows))
        total = substitute(self._logp, {self._rows: rows.astype(self._rows.dtype)})
        return without_checks(total)


def _read(leaf: Leaf) -> Variable:
    distinct = np.unique(leaf.cells[leaf.cells >= 0])
    return leaf.source.ravel()[distinct[0]] if len(distinct) == 1 else leaf.by_row()


def _values(graphs: list[Variable], point: dict[Variable, Any]) -> list[np.ndarray]:
    return [np.asarray(constant_value(substitute(graph, point))) for graph in graphs]


def _before_summing(logp: Variable, affine: AffineAnalysis) -> Variable:
    """The rows of a Potential that adds them up and scales the total; else `logp` itself."""
    moved = affine.moved([logp])
    rows = var = logp.owner.inputs[0] if type(logp.owner.op) is Assert else logp
    while var.owner and len(masked := [v for v in var.owner.inputs if v in moved]) == 1:
        if isinstance(var.owner.op, Sum):
            rows = masked[0]
        elif not (isinstance(var.owner.op, ViewOp) or is_elemwise(var, Neg, Mul)):
            break
        var = masked[0]
    return rows
