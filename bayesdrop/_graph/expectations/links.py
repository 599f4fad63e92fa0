"""The namespace in which a family's formula and reading run on PyTensor variables."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Variable
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import ancestors
from scipy import special

from bayesdrop._graph.affine.analysis import AffineAnalysis, inlined
from bayesdrop._graph.affine.linear_ops import REARRANGING, UNCHANGING
from bayesdrop._graph.evaluation import (
    NotApplicable,
    as_float,
    constant_value,
    is_elemwise,
    shape_of,
    substitute,
)


class Symbolic:
    """`log`, `logit`, `logits` and `cumulative_logit` undo the link that a mask passed through.

    Any other function is PyTensor's own.
    """

    def __init__(self, affine: AffineAnalysis) -> None:
        self._affine, self._is_masked = affine, affine.is_masked

    def __getattr__(self, name: str) -> Any:
        return getattr(pt, name)

    @staticmethod
    def pick(values: Variable, index: Variable) -> Variable:
        if values.ndim == 1:
            return values[index]
        values = pt.broadcast_to(values, (*index.shape, values.shape[-1]))
        return pt.take_along_axis(values, index[..., None], axis=-1)[..., 0]

    def log(self, var: Variable) -> Variable:
        if not self._is_masked(var):
            # Where an exposure is 0, the log's own gradient would be 0/0.
            is_zero = pt.eq(var, 0)
            return pt.where(is_zero, -np.inf, pt.log(pt.where(is_zero, 1, as_float(var))))
        inputs = var.owner.inputs if var.owner else []
        if is_elemwise(var, ps.Exp):
            return inputs[0]
        if is_elemwise(var, ps.Mul):
            return pt.add(*map(self.log, inputs))
        if is_elemwise(var, ps.TrueDiv):
            return self.log(inputs[0]) - self.log(inputs[1])
        if is_elemwise(var, ps.Reciprocal):
            return -self.log(inputs[0])
        if is_elemwise(var, ps.Pow) and not self._is_masked(inputs[0]):
            return inputs[1] * self.log(inputs[0])
        return self._beneath(var, self.log)

    def logit(self, var: Variable) -> Variable:
        if not self._is_masked(var):
            return pt.logit(as_float(var))
        inputs = var.owner.inputs if var.owner else []
        if is_elemwise(var, ps.Sigmoid):
            # PyMC writes a negative binomial's p as σ(log α − log μ).
            logs = [v for v in ancestors(inputs) if is_elemwise(v, ps.Log) and self._is_masked(v)]
            return substitute(inputs[0], {v: self.log(v.owner.inputs[0]) for v in logs})
        if is_elemwise(var, ps.Switch) and _guards_rounding(*inputs):
            return self.logit(inputs[2])
        if is_elemwise(var, ps.Sub) and _same(inputs[0], as_float(1)):
            return -self.logit(inputs[1])
        if is_elemwise(var, ps.TrueDiv, ps.Reciprocal) and is_elemwise(inputs[-1], ps.Add):
            # a / (a + b)
            top, parts = inputs[0] if inputs[1:] else as_float(1), inputs[-1].owner.inputs
            for a, b in (parts, parts[::-1]) if len(parts) == 2 else ():
                if _same(a, top):
                    return self.log(a) - self.log(b)
        return self._beneath(var, self.logit)

    def cumulative_logit(self, p: Variable) -> tuple[Variable, Variable]:
        """The h and cutpoints for which `p` is the differences of 0, σ(cutpoints − h), 1."""
        sigmoids = [v for v in ancestors([p]) if is_elemwise(v, ps.Sigmoid) and self._is_masked(v)]
        if sigmoids and is_elemwise(gap := sigmoids[0].owner.inputs[0], ps.Sub):
            cutpoints, h = gap.owner.inputs
            if h.broadcastable[-1:] == (True,) and _is_differences(p, sigmoids[0]):
                if all(cutpoints.broadcastable[:-1]):
                    cutpoints = cutpoints.ravel()
                return h.squeeze(-1), cutpoints
        raise NotApplicable("a categorical likelihood has none unless it is an OrderedLogistic")

    def logits(self, p: Variable) -> Variable:
        """The affine h for which `p` is softmax(h) along its last axis."""
        p = inlined(p, self._affine.masks)
        h, *twins = self._affine.frontier(p) or [p]
        if all(equal_computations([h], [twin]) for twin in twins):
            p = substitute(p, dict.fromkeys(twins, h))
            for logits in _arranged_like(p, h):
                if _is_softmax(p, logits, h):
                    return logits
        raise NotApplicable("its probabilities are not a softmax of affine predictors")

    def _beneath(self, var: Variable, undo: Any) -> Variable:
        """Undo the link before an Op that only rearranges, as in ``exp(h)[index]``."""
        if isinstance(var.owner_op, REARRANGING + UNCHANGING):
            first, *rest = var.owner.inputs
            return var.owner.op.make_node(undo(first), *rest).outputs[var.index]
        if is_elemwise(var, ps.Identity, ps.Cast) and var.dtype.startswith("float"):
            return undo(var.owner.inputs[0])
        raise NotApplicable("its link is not its family's")


def _same(a: Variable, b: Variable) -> bool:
    values = constant_value(a), constant_value(b)
    if values[0] is None or values[1] is None:
        return equal_computations([a], [b])
    return bool(np.all(values[0] == values[1]))


def _guards_rounding(test: Variable, then: Variable, p: Variable) -> bool:
    """``where(p == 0, tiny, p)`` and its twin at 1, with which Bambi wraps a sigmoid."""
    if not is_elemwise(test, ps.EQ) or test.owner.inputs[0] is not p:
        return False
    return any(_same(test.owner.inputs[1], as_float(edge)) for edge in (0, 1))


def _is_differences(p: Variable, cumulative: Variable) -> bool:
    # Libraries spell this in many ways, and only the identity itself holds at a random point.
    probe = np.sort(np.random.default_rng(0).random(shape_of(cumulative)))
    found = constant_value(substitute(p, {cumulative: pt.constant(probe, dtype=cumulative.dtype)}))
    wanted = np.diff(probe, prepend=0.0, append=1.0)
    return found is not None and found.shape == wanted.shape and np.allclose(found, wanted)


def _arranged_like(p: Variable, h: Variable) -> list[Variable]:
    """The ways in which h might line up with `p`, with or without a reference class of zeros."""
    if p is h:
        return []
    if isinstance(p.owner_op, REARRANGING + UNCHANGING):
        first, *rest = p.owner.inputs
        inner = [each.astype(first.dtype) for each in _arranged_like(first, h)]
        return [p.owner.op.make_node(each, *rest).outputs[p.index] for each in inner]
    shape, own = shape_of(p), shape_of(h)
    if own and shape == (*own[:-1], own[-1] + 1):
        zeros = pt.zeros((*own[:-1], 1), h.dtype)
        return [pt.concatenate(pair, axis=-1) for pair in ([zeros, h], [h, zeros])]
    return [h] if own and shape == own else []


def _is_softmax(p: Variable, logits: Variable, h: Variable) -> bool:
    """People spell it in many ways. The larger probes would show a p that is kept from 0."""
    rng, limits = np.random.default_rng(0), np.finfo(p.dtype)
    for size in (1.0, *np.log(limits.max) * np.array([0.1, 0.2, 0.4])):
        probe = {h: pt.constant(rng.uniform(-size, size, shape_of(h)).astype(h.dtype))}
        found, at = (constant_value(substitute(each, probe)) for each in (p, logits))
        if found is None or not np.allclose(found, special.softmax(at, -1), limits.eps**0.5, 0):
            return False
    return True
