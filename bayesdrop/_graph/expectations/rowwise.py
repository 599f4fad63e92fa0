"""Expectations of any density that depends on the masks through one affine predictor per row."""

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import Mul, Neg
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.special import LogAddExp, XLog1PY, XLogY
from scipy import sparse, special

from bayesdrop._graph.affine.analysis import AffineAnalysis, total_variance
from bayesdrop._graph.affine.linear_ops import UNCHANGING
from bayesdrop._graph.density import DensityTerm, without_checks
from bayesdrop._graph.evaluation import (
    NotApplicable,
    is_elemwise,
    shape_of,
    substitute,
    value_inputs,
)
from bayesdrop._graph.expectations.batching import all_masks, sum_over

_HERMITE_NODES = 64
# Keeps the gradient of a standard deviation finite where the variance is 0.
_TINY_VARIANCE = 1e-24


class RowwiseDensity:
    """A term's log density as an element-by-element function of its predictor."""

    def __init__(self, term: DensityTerm, affine: AffineAnalysis) -> None:
        self._affine, self._logp = affine, term.checked_logp
        self._rows = _before_summing(self._logp, affine)
        self._predictor = _find_predictor(self._rows, affine)
        self.shape = shape_of(self._predictor)
        self.n_rows = int(np.prod(self.shape))
        self._parts = affine.split(self._predictor, self.shape)

    def gaussian(self) -> Variable:
        """Equation (10), by Gauss–Hermite quadrature."""
        nodes, weights = special.roots_hermitenorm(_HERMITE_NODES)
        # The outermost nodes weigh nothing, and could only overflow.
        kept = weights > 1e-20
        node, weight = pt.dscalars("node", "weight")
        sd = pt.sqrt(total_variance(self._parts, self.n_rows) + _TINY_VARIANCE)
        batches = {node: nodes[kept], weight: weights[kept] / weights.sum()}
        return self._total(sum_over(weight * self._at(sd * node), batches))

    def most_terms(self) -> int:
        """How many mask entries reach one row, at most."""
        return int(np.diff(self._sparse_terms().indptr).max(initial=0))

    def enumerated(self) -> Variable:
        """Every mask of each row's own few terms, however many entries the whole mask has."""
        matrix, width = self._sparse_terms(), self.most_terms()
        [(terms, weights, _)] = self._parts
        slots = matrix.indptr[:-1, None] + np.arange(width)
        filled = slots < matrix.indptr[1:, None]
        slots = np.where(filled, slots, 0)
        rates = np.where(filled, terms.rates[matrix.indices[slots]], 0.5)
        sizes = np.where(filled, matrix.data[slots], 0) * weights[matrix.indices[slots]]
        mask = pt.tensor("mask", shape=(width,))
        chance = pt.where(mask, 1 - rates, rates).prod(-1).reshape(self.shape)
        offset = (sizes / (1 - rates)) @ mask - sizes.sum(-1)
        return self._total(sum_over(chance * self._at(offset), {mask: all_masks(width)}))

    def _sparse_terms(self) -> sparse.csr_array:
        if len(self._parts) != 1 or not self._parts[0].law.two_point:
            raise NotApplicable("its noise is not a mask of zeros and ones")
        return sparse.csr_array(self._parts[0].terms.matrix)

    def _at(self, offset: Variable) -> Variable:
        test_stage = self._affine.at_test_stage
        moved = test_stage(self._predictor) + offset.reshape(self.shape)
        rows = substitute(self._rows, {self._predictor: moved.astype(self._predictor.dtype)})
        return without_checks(test_stage(rows))

    def _total(self, rows: Variable) -> Variable:
        return substitute(self._logp, {self._rows: rows})


def _before_summing(logp: Variable, affine: AffineAnalysis) -> Variable:
    """The rows of a Potential that adds them up and scales the total; else `logp` itself."""
    moved, rows, var = affine.moved([logp]), logp, logp
    while var.owner and len(masked := [v for v in var.owner.inputs if v in moved]) == 1:
        if isinstance(var.owner.op, Sum):
            rows = masked[0]
        elif not (isinstance(var.owner.op, ViewOp) or is_elemwise(var, Neg, Mul)):
            break
        var = masked[0]
    return rows


def _find_predictor(rows: Variable, affine: AffineAnalysis) -> Variable:
    """Walk up through element-wise Ops to one affine variable that carries every mask."""
    moved, frontier = affine.moved([rows]), {rows}
    for node in reversed(list(toposort([rows]))):
        if frontier.isdisjoint(node.outputs):
            continue
        if len(frontier) == 1 and _is_affine(next(iter(frontier)), affine):
            break
        frontier.difference_update(node.outputs)
        if isinstance(node.op, (*UNCHANGING, Alloc)):
            inputs = node.inputs[:1]
        elif isinstance(node.op, Elemwise | XLogY | XLog1PY | LogAddExp) or _pads_left(node.op):
            inputs = value_inputs(node)
        else:
            raise NotApplicable(f"{node.op} stands between it and an affine predictor for each row")
        frontier.update(var for var in inputs if var in moved)
    if len(frontier) != 1:
        raise NotApplicable("masks reach it through more than one predictor")
    return frontier.pop()


def _is_affine(var: Variable, affine: AffineAnalysis) -> bool:
    try:
        affine.check(var)
    except NotApplicable:
        return False
    return True


def _pads_left(op: object) -> bool:
    return isinstance(op, DimShuffle) and op.is_left_expand_dims
