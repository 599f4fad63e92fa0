"""The compiled kernel as a PyTensor Op."""

from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, FunctionGraph, Op, Variable, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor.rewriting.basic import register_specialize

from bayesdrop._kernel import numba as kernel

_SYMBOL = "bayesdrop_sweep"
_NO_WEIGHTS = pt.constant(np.empty(0))


def curve_mean(
    curve: str, mu: Variable, variance: Variable, w: Any, sizes: Variable, layout: kernel.Layout
) -> Variable:
    return CurveMean(curve, differentiate=False)(_NO_WEIGHTS, mu, variance, w, sizes, *layout)[0]


class CurveMean(Op):
    """(row weights, mu, variance, w, sizes, *layout) -> the fields of `kernel.Means`."""

    __props__ = ("curve", "differentiate")

    def __init__(self, curve: str, differentiate: bool) -> None:
        self.curve, self.differentiate = curve, differentiate

    def __str__(self) -> str:
        # PyTensor quotes this when a JAX or MLX sampler meets the Op.
        return f"Expected {self.curve} (needs numba: use nuts_sampler='nutpie' or 'pymc')"

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor_variable(value) for value in inputs]
        order, rates = tensors[-3:-1]
        vectors = [
            pt.tensor(dtype="float64", shape=v.type.shape) for v in (order, order, order, rates)
        ]
        return Apply(self, tensors, [*vectors, pt.scalar(dtype="int64")])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return [shapes[-3], shapes[-3], shapes[-3], shapes[-2], ()]

    def perform(self, node: Apply, inputs: list[Any], storage: list[Any]) -> None:
        weights, mu, variance, w, sizes, *layout = inputs
        weights = weights if self.differentiate else None
        means = kernel.evaluate(self.curve, kernel.Layout(*layout), mu, variance, w, weights, sizes)
        for cell, value in zip(storage, means, strict=True):
            cell[0] = np.asarray(value)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[k < 4] * 4 + [False] for k in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        fixed = [DisconnectedType()() for _ in inputs[4:]]
        if not all(isinstance(g.type, DisconnectedType) for g in cotangents[1:]):
            why = "The exact expectation has no second derivative; use method='laplace'."
            return [grad_not_implemented(self, k, inputs[k], why) for k in range(4)] + fixed
        g = cotangents[0]
        _, d_mu, d_variance, d_w, _ = CurveMean(self.curve, differentiate=True)(g, *inputs[1:])
        return [inputs[0].zeros_like(), g * d_mu, g * d_variance, d_w, *fixed]


@register_specialize
@node_rewriter([CurveMean])
def bayesdrop_value_from_gradient(fgraph: FunctionGraph, node: Apply) -> Any:
    """A sweep for the gradient finds the value too, so one sweep serves for both."""
    if node.op.differentiate:
        return None
    for other, _ in fgraph.clients[node.inputs[1]]:
        if (
            other.op == CurveMean(node.op.curve, differentiate=True)
            and other.inputs[1:] == node.inputs[1:]
            and set(node.outputs).isdisjoint(ancestors(other.inputs[:1]))
        ):
            return other.outputs
    return None


@register_funcify_default_op_cache_key(CurveMean)
def _numba_curve_mean(op: CurveMean, node: Apply, **kwargs: Any) -> Any:
    from llvmlite import binding
    from numba import types

    from bayesdrop._kernel.numba.sweep import SIGNATURE, compiled

    # Linked by name, the kernel is neither compiled into each graph nor cached, stale, with it.
    binding.add_symbol(_SYMBOL, compiled().address)
    arguments = [types.voidptr if kind == types.uintp else kind for kind in SIGNATURE.args]
    sweep = types.ExternalFunction(_SYMBOL, SIGNATURE.return_type(*arguments))
    curve, differentiate, solid = kernel.CURVES[op.curve], op.differentiate, np.ascontiguousarray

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
            *(curve, 0, len(mu), len(w), len(columns) == 0, differentiate, series_rate.item()),
            *(solid(values).ctypes, solid(columns).ctypes, solid(starts).ctypes),
            *(solid(order).ctypes, solid(rates).ctypes),
            *(solid(mu).ctypes, solid(variance).ctypes, solid(w).ctypes),
            *(solid(sizes).ctypes, solid(weights).ctypes),
            *(value.ctypes, d_mu.ctypes, d_variance.ctypes, d_w.ctypes),
        )
        return value, d_mu, d_variance, d_w, np.array(capped)

    return run, crc32(Path(__file__).read_bytes() + str(SIGNATURE).encode())
