"""A quadrature's sketch: Hermite's rule on a few nodes, with no check of its error.

The formula is compiled into the graph, and no row is refined, so it is several times as quick.
Whoever uses it must measure how far off it is.
"""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import ancestors
from pytensor.link.numba.dispatch.basic import numba_funcify

from bayesdrop._graph.evaluation import is_elemwise, substitute
from bayesdrop._graph.expectations.rowwise.quadrature_op import Quadrature, _call_python
from bayesdrop._kernel.hermite import HermiteRule
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.quadrature import CompiledNoise
from bayesdrop._kernel.rules import least_width


class _HermiteNodes(Op):
    """(count, mu, variance, w) -> the standard nodes, each row's scale, and weights by node."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._rows = layout, np.arange(len(layout.order))
        self._least = least_width(np.zeros(len(self._rows)), 0)

    def make_node(self, *inputs: Any) -> Apply:
        n_rows = len(self._rows)
        outputs = [pt.dvector(), pt.dvector(shape=(n_rows,)), pt.dmatrix(shape=(None, n_rows))]
        return Apply(self, list(inputs), outputs)

    def perform(self, node: Apply, inputs: list[Any], storage: list[Any]) -> None:
        count, mu, variance, w = int(inputs[0]), *inputs[1:]
        noise = CompiledNoise(mu, variance, w, self.layout, self._rows)
        rule = HermiteRule(np, noise, count, self._least)
        storage[0][0], storage[1][0] = rule.roots[:count].copy(), rule.scale
        storage[2][0] = rule.weights().T[:count]


numba_funcify.register(_HermiteNodes, _call_python)


def sketched(total: Variable, count: Variable) -> Variable:
    """`total` with each of its quadratures replaced by a rule of `count` nodes a predictor."""
    nodes = Quadrature.calls_in([total])
    return substitute(total, {node.outputs[0]: _sketch(node, count) for node in nodes})


def _sketch(node: Apply, count: Variable) -> Variable:
    formula, layouts, inputs = node.op.integral.formula, node.op.integral.layouts, node.inputs[1:]
    predictors, weight = [], 1.0
    for k, layout in enumerate(layouts):
        roots, scale, weights = _HermiteNodes(layout)(count, *inputs[3 * k : 3 * k + 3])
        own_axis = (slice(None), *[None] * k)
        predictors.append(inputs[3 * k] + scale * roots[:, None][own_axis])
        weight *= weights[own_axis]
    value = _with_plain_logs(formula.on_graphs(predictors, inputs[3 * len(layouts) :]))
    return node.outputs[0].type.filter_variable((weight * value).sum(tuple(range(len(layouts)))))


def _with_plain_logs(value: Variable) -> Variable:
    """log1p takes over twice as long as log. PyTensor would turn log(1 + x) back into it."""
    slow = (var for var in ancestors([value]) if is_elemwise(var, ps.Log1p))
    plain = {var: pt.log(2 + 2 * var.owner.inputs[0]) - math.log(2) for var in slow}
    return substitute(value, {var: new.astype(var.dtype) for var, new in plain.items()})
