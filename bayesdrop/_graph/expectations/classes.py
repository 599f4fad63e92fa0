"""Expectations of a density that the masks reach through a softmax of affine predictors.

Such a density is linear in h and in log Σₖ exp hₖ. So its expectation is its test-stage value less
a multiple of the gap, E log Σₖ exp hₖ − log Σₖ exp μₖ.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.special import LogSoftmax, LogSumExp, log_softmax, softmax
from scipy import sparse

from bayesdrop._graph.affine.analysis import (
    CLASSES_SHARE,
    AffineAnalysis,
    Mask,
    WeightedTerms,
    kernel_inputs,
)
from bayesdrop._graph.affine.linear_ops import UNCHANGING
from bayesdrop._graph.density import DensityTerm
from bayesdrop._graph.evaluation import (
    NotApplicable,
    as_float,
    constant_value,
    is_elemwise,
    shape_of,
    substitute,
)
from bayesdrop._graph.expectations.exact import unscaled
from bayesdrop._graph.expectations.kernel_op import curve_mean
from bayesdrop._graph.expectations.links import Symbolic
from bayesdrop._graph.expectations.softmax_op import Classes, SoftmaxGap
from bayesdrop._kernel.gumbel import MOST_COUNT, Accuracy
from bayesdrop._kernel.laws import MASK_LAWS

# Noise of variance v flattens a softmax about as a temperature of √(1 + this · v) does.
_FLATTENING = 0.2
# A class that is ruled out has a μ of −inf, which would make a gradient NaN.
_HUGE = 1e9


def softmax_of(term: DensityTerm) -> "SoftmaxDensity | None":
    """The term's one analysis, if it is such a density."""
    if "softmax" not in term.analyses:
        term.analyses["softmax"] = None
        with suppress(NotApplicable):
            read = _of_potential if term.value is None else _of_variable
            term.analyses["softmax"] = read(term)
    return term.analyses["softmax"]


class SoftmaxDensity:
    """`logp` takes each row's gap to the expected log density.

    `sizes` are what each gap will be multiplied by, if that is known, and `count` is the most.
    """

    def __init__(
        self,
        term: DensityTerm,
        h: Variable,
        logp: Callable[[Variable], Variable],
        sizes: Any = 1.0,
        count: float = 1.0,
    ) -> None:
        self._term, self._affine, self._logp = term, term.density.affine, logp
        self._h, self._count = _without_shift(h), count
        *self._shape, self._classes = shape_of(h)
        self._n_rows = prod(self._shape)
        self._mu = as_float(self._affine.at_test_stage(self._h)).reshape((self._n_rows, -1))
        self._mu = pt.specify_shape(self._mu, (self._n_rows, self._classes))
        sizes = as_float(sizes)
        sizes = sizes if prod(shape_of(sizes)) in (1, self._n_rows) else as_float(count)
        self._sizes = pt.broadcast_to(sizes.ravel(), (self._n_rows,))

    def exact(self) -> Variable:
        return self._total(self._gap(as_normal=False))

    def gaussian(self, *, rough: bool = False) -> Variable:
        if not rough or self._classes == 2:
            return self._total(self._gap(as_normal=True))
        variance = self._variance(self._parts)
        heat = pt.sqrt(1 + _FLATTENING * variance.mean(axis=1, keepdims=True))
        p = softmax(pt.maximum(self._mu, -_HUGE) / heat, axis=1)
        return self._total((variance * p * (1 - p) / (2 * heat)).sum(axis=1))

    def _total(self, gap: Variable) -> Variable:
        return self._logp(gap.reshape(self._shape))

    def _gap(self, as_normal: bool) -> Variable:
        if self._classes == 2:  # One predictor, whether or not they share masks.
            parts = self._affine.split(self._h[..., 1] - self._h[..., 0], tuple(self._shape))
            variance, w, layout = kernel_inputs(parts, self._n_rows, as_normal)
            odds = pt.clip(self._mu[:, 1] - self._mu[:, 0], -_HUGE, _HUGE)
            return curve_mean("softplus_gap", odds, variance, w, self._sizes, layout)
        if self._count > MOST_COUNT:
            raise NotApplicable(f"it has over {MOST_COUNT:,.0f} trials in a row")
        variance, w, layout = kernel_inputs(self._parts, self._n_rows * self._classes, as_normal)
        variance = self._variance(self._parts) if as_normal else variance.reshape(self._mu.shape)
        term = self._term
        classes = Classes(term.name, layout, Accuracy.of(self._count), term.density.is_checked)
        return SoftmaxGap(classes).means(self._sizes, self._mu, variance, w)

    @cached_property
    def _parts(self) -> list[WeightedTerms]:
        if _plainly_shared(self._h, self._affine):
            raise NotApplicable(CLASSES_SHARE)
        return self._affine.split(self._h, (*self._shape, self._classes), apart=True)

    def _variance(self, parts: list[WeightedTerms]) -> Variable:
        zeros = pt.zeros((self._n_rows, self._classes))
        return sum((_variance_by_class(part, self._classes) for part in parts), zeros)


def _of_variable(term: DensityTerm) -> SoftmaxDensity:
    """A Categorical or a Multinomial."""
    affine, (rv, scaling) = term.density.affine, unscaled(term)
    y: Any = term.value
    if not isinstance(rv.owner.op, pm.Categorical | pm.Multinomial):
        raise NotApplicable
    *trials, p = rv.owner.op.dist_params(rv.owner)
    if any(map(affine.is_masked, trials)):
        raise NotApplicable
    h = Symbolic(affine).logits(p)
    log_p, classes = log_softmax(as_float(affine.at_test_stage(h)), axis=-1), shape_of(h)[-1]
    if trials:
        n, counts = affine.at_test_stage(trials[0]), as_float(y)
        size, is_valid = counts.sum(-1), (y >= 0).all(-1) & pt.eq(y.sum(-1), n)
        by_class = pt.where(y > 0, log_p, 0) * counts - pt.gammaln(counts + 1)
        plain = pt.gammaln(size + 1) + by_class.sum(-1)
        count = constant_value(n) if term.data is None else term.data.sum(-1)
        count = MOST_COUNT if count is None else float(np.max(count))
    else:
        size, count, is_valid = 1.0, 1.0, (y >= 0) & (y < classes)
        chosen = pt.eq(y[..., None], np.arange(classes))
        plain = pt.where(chosen, log_p, 0).sum(-1)

    def logp(gap: Variable) -> Variable:
        return pt.where(is_valid, plain - size * gap, -np.inf) * scaling

    return SoftmaxDensity(term, h, logp, size * scaling, count)


def _of_potential(term: DensityTerm) -> SoftmaxDensity:
    """One that is linear in the masks and in one `log_softmax` or `logsumexp` over the classes."""
    affine, moved = term.density.affine, term.density.affine.moved([term.logp])
    found = [v for v in ancestors([term.logp]) if isinstance(v.owner_op, LogSoftmax | LogSumExp)]
    found = [var for var in found if var in moved]
    if len(found) != 1:
        raise NotApplicable
    [var], [h] = found, found[0].owner.inputs
    leaf = Mask("", var.type(), np.zeros(1), MASK_LAWS["gaussian"], 0)
    outer = substitute(term.logp, {var: leaf.variable})
    is_linear = AffineAnalysis([*affine.masks.values(), leaf]).is_affine(outer)
    if not is_linear or not affine.is_affine(h) or len(var.owner.op.axis or ()) != 1:
        raise NotApplicable
    [axis] = var.owner.op.axis

    def logp(gap: Variable) -> Variable:
        change = gap if isinstance(var.owner.op, LogSumExp) else -pt.expand_dims(gap, axis)
        mean = var.type.filter_variable((var + change).astype(var.dtype))
        return affine.at_test_stage(substitute(outer, {leaf.variable: mean}))

    return SoftmaxDensity(term, pt.moveaxis(h, axis, -1), logp)


def _without_shift(h: Variable) -> Variable:
    """Without what is added to all classes alike, which a softmax ignores and they would share."""
    if isinstance(h.owner_op, UNCHANGING) or is_elemwise(h, ps.Identity):
        return _without_shift(h.owner.inputs[0])
    if is_elemwise(h, ps.Add, ps.Sub):
        parts = list(h.owner.inputs)
        if is_elemwise(h, ps.Sub):
            parts[1] = -parts[1]
        rest = pt.add(0, *(_without_shift(part) for part in parts if not part.broadcastable[-1]))
        if shape_of(rest) == shape_of(h):
            return rest
    return h


def _plainly_shared(h: Variable, affine: AffineAnalysis) -> bool:
    """Whether one mask entry is seen to move two classes. That spares listing all the terms."""
    leaves = [v for v in graph_inputs([h]) if not isinstance(v, Constant)]
    if any(not isinstance(v, pt.TensorVariable) or None in v.type.shape for v in leaves):
        return False
    values = {v: np.full(v.type.shape, 0.5).astype(v.dtype) for v in leaves}

    def at(changes: dict[Variable, Any]) -> Any:
        return constant_value(
            substitute(h, {v: pt.constant(x) for v, x in (values | changes).items()})
        )

    before = at({})
    for mask in affine.masks_of(h):
        moved = values[mask.variable].copy()
        moved.flat[np.flatnonzero(mask.rates)[-1]] = 1
        with np.errstate(invalid="ignore"):
            if ((np.abs(at({mask.variable: moved}) - before) > 1e-4).sum(axis=-1) > 1).any():
                return True
    return False


def _variance_by_class(part: WeightedTerms, classes: int) -> Variable:
    """By one product of dense matrices, if the classes that have terms all have the same ones."""
    matrix = sparse.csr_array(part.terms.matrix)
    common: Any = None
    columns, n_rows = {}, matrix.shape[0] // classes
    for k in range(classes):
        block = matrix[k::classes]
        if not block.nnz:
            continue
        columns[k] = np.flatnonzero(np.bincount(block.indices))
        # A block with few terms is not made dense.
        dense = block[:, columns[k]].toarray() if n_rows * len(columns[k]) < 8 * block.nnz else None
        common = dense if common is None else common
        if dense is None or not np.array_equal(dense, common):
            return part.variance().reshape((n_rows, classes))
    if common is None:
        return pt.zeros((n_rows, classes))
    # A class with no terms reads the 0 at the end.
    index = np.stack([columns.get(k, np.full(common.shape[1], -1)) for k in range(classes)], axis=1)
    return common**2 @ pt.concatenate([part.terms.odds * part.weights**2, [0.0]])[index]
