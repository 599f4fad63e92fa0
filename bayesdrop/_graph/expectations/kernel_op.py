"""The compiled kernel as a PyTensor Op."""

from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, FunctionGraph, Op, Variable, node_rewriter
from pytensor.graph.traversal import ancestors, toposort
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor.rewriting.basic import register_specialize

from bayesdrop._kernel import numba as kernel

_NO_WEIGHTS = pt.constant(np.empty(0))


class RowMeans(Op):
    """(row weights, mu, …) -> (each row's expectation, …, how many rows are not exact).

    With `differentiate`, the outputs between those are the gradients of the rows' weighted sum in
    the inputs that `continuous` lists. Without it they are not computed.
    """

    differentiate: bool
    continuous: Sequence[int]
    sizes: int | None = None  # the input that holds what the rows will be multiplied by

    @classmethod
    def calls_in(cls, graphs: list[Variable]) -> list[Apply]:
        return [node for node in toposort(graphs) if isinstance(node.op, cls)]

    def means(self, *inputs: Any) -> Variable:
        return self(_NO_WEIGHTS, *inputs)[0]

    def with_gradient(self) -> "RowMeans":
        twin = copy(self)
        twin.differentiate = True
        return twin

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor_variable(value) for value in inputs]
        likes = [tensors[k] for k in (1, *self.continuous)]
        outputs = [pt.tensor(dtype="float64", shape=like.type.shape) for like in likes]
        return Apply(self, tensors, [*outputs, pt.scalar(dtype="int64")])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return [*(shapes[k] for k in (1, *self.continuous)), ()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        width = len(node.outputs) - 1
        return [[k in (0, *self.continuous)] * width + [False] for k in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        wanted = (0, *self.continuous)
        if all(isinstance(g.type, DisconnectedType) for g in cotangents[1:]):
            found = [
                inputs[0].zeros_like(),
                *self.with_gradient()(cotangents[0], *inputs[1:])[1:-1],
            ]
        else:
            why = "The exact expectation has no second derivative; use method='laplace'."
            found = [grad_not_implemented(self, k, inputs[k], why) for k in wanted]
        gradients = dict(zip(wanted, found, strict=True))
        return [gradients.get(k, DisconnectedType()()) for k in range(len(inputs))]


class Refined(RowMeans):
    """One that gives each row as many nodes as it needs. It is too slow for a sampler to steer by,
    and a row that its largest rule does not settle may be far out."""


@register_specialize
@node_rewriter([RowMeans])
def bayesdrop_value_from_gradient(fgraph: FunctionGraph, node: Apply) -> Any:
    """A sweep for the gradient finds the value too, so one sweep serves for both."""
    if node.op.differentiate:
        return None
    for other, _ in fgraph.clients[node.inputs[1]]:
        if (
            other.op == node.op.with_gradient()
            and other.inputs[1:] == node.inputs[1:]
            and set(node.outputs).isdisjoint(ancestors(other.inputs[:1]))
        ):
            return other.outputs
    return None


def curve_mean(
    curve: str, mu: Variable, variance: Variable, w: Any, sizes: Variable, layout: kernel.Layout
) -> Variable:
    return CurveMean(curve, differentiate=False).means(mu, variance, w, sizes, *layout)


class CurveMean(RowMeans):
    """Of a curve that the compiled kernel knows. Its inputs are mu, variance, w, sizes, *layout."""

    __props__ = ("curve", "differentiate")
    continuous, sizes = (1, 2, 3), 4

    def __init__(self, curve: str, differentiate: bool) -> None:
        self.curve, self.differentiate = curve, differentiate

    def __str__(self) -> str:
        return f"Expected {self.curve}"

    def perform(self, node: Apply, inputs: list[Any], storage: list[Any]) -> None:
        weights, mu, variance, w, sizes, *layout = inputs
        weights = weights if self.differentiate else None
        means = kernel.evaluate(self.curve, kernel.Layout(*layout), mu, variance, w, weights, sizes)
        if self.differentiate:
            means = means._replace(d_mu=weights * means.d_mu, d_variance=weights * means.d_variance)
        for cell, value in zip(storage, means, strict=True):
            cell[0] = np.asarray(value)


@register_funcify_default_op_cache_key(CurveMean)
def _numba_curve_mean(op: CurveMean, node: Apply, **kwargs: Any) -> Any:
    from llvmlite import binding
    from numba import types

    from bayesdrop._kernel.numba.sweep import SIGNATURE, compiled

    # Linked by name, the kernel is neither compiled into each graph nor cached, stale, with it.
    form = kernel.form_of(*(var.type.shape[0] for var in node.inputs[5:7]))
    symbol = f"bayesdrop_{op.curve}_{form}"
    binding.add_symbol(symbol, compiled(op.curve, form).address)
    arguments = [types.voidptr if kind == types.uintp else kind for kind in SIGNATURE.args]
    sweep = types.ExternalFunction(symbol, SIGNATURE.return_type(*arguments))
    differentiate, solid = op.differentiate, np.ascontiguousarray

    @numba_njit
    def run(
        weights: Any,
        mu: Any,
        variance: Any,
        w: Any,
        sizes: Any,
        values: Any,
        columns: Any,
        starts: Any,
        order: Any,
        rates: Any,
        series_rate: Any,
    ) -> Any:
        value, d_mu, d_variance = np.empty(len(mu)), np.empty(len(mu)), np.empty(len(mu))
        d_w = np.zeros(len(w))
        capped = sweep(
            *(0, len(mu), len(w), differentiate, series_rate.item()),
            *(solid(values).ctypes, solid(columns).ctypes, solid(starts).ctypes),
            *(solid(order).ctypes, solid(rates).ctypes),
            *(solid(mu).ctypes, solid(variance).ctypes, solid(w).ctypes),
            *(solid(sizes).ctypes, solid(weights).ctypes),
            *(value.ctypes, d_mu.ctypes, d_variance.ctypes, d_w.ctypes),
        )
        for row in range(len(weights)):
            d_mu[row] *= weights[row]
            d_variance[row] *= weights[row]
        return value, d_mu, d_variance, d_w, np.array(capped)

    return run, crc32(Path(__file__).read_bytes() + f"{symbol}{SIGNATURE}".encode())
