"""The compiled kernel as a PyTensor Op."""

from typing import Any
from zlib import crc32

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Op, Variable
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from bayesdrop._numerics import kernel

_SYMBOL = "bayesdrop_sweep"


class CurveMean(Op):
    """(mu, variance, w, *layout) -> each row's mean, then its partials in those three.

    The fifth output counts the rows past the cost cap.
    """

    __props__ = ("curve",)

    def __init__(self, curve: str) -> None:
        self.curve = curve

    def __str__(self) -> str:
        # PyTensor quotes this when a JAX or MLX sampler meets the Op.
        return f"Expected {self.curve} (needs numba: use nuts_sampler='nutpie' or 'pymc')"

    def make_node(self, *inputs: Any) -> Apply:
        mu, _, _, values, *_ = tensors = [pt.as_tensor_variable(value) for value in inputs]
        rows = [mu.type() for _ in range(3)]
        return Apply(self, tensors, [*rows, values.type(), pt.scalar(dtype="int64")])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return [shapes[0], shapes[0], shapes[0], shapes[3], ()]

    def perform(self, node: Apply, inputs: list[Any], storage: list[Any]) -> None:
        means, partials = kernel.run(self.curve, kernel.Layout(*inputs[3:]), *inputs[:3])
        for cell, value in zip(
            storage, (*means[:3], partials, np.asarray(means.capped)), strict=True
        ):
            cell[0] = value

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[k < 3] * 4 + [False] for k in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        fixed = [DisconnectedType()() for _ in inputs[3:]]
        if not all(isinstance(g.type, DisconnectedType) for g in cotangents[1:]):
            why = "The exact expectation has no second derivative; use method='laplace'."
            return [grad_not_implemented(self, k, inputs[k], why) for k in range(3)] + fixed
        g, (_, d_mu, d_variance, partials, _) = cotangents[0], outputs
        w, columns, starts = inputs[2], inputs[4], inputs[5]
        if columns.type.shape == (0,):
            d_w = g @ partials.reshape((g.shape[0], w.shape[0]))
        else:
            rows = pt.repeat(pt.arange(starts.shape[0] - 1), pt.diff(starts))
            d_w = pt.zeros(w.shape)[columns].inc(partials * g[rows])
        return [g * d_mu, g * d_variance, d_w, *fixed]


@register_funcify_default_op_cache_key(CurveMean)
def _numba_curve_mean(op: CurveMean, node: Apply, **kwargs: Any) -> Any:
    from llvmlite import binding
    from numba import types

    from bayesdrop._numerics.kernel.sweep import SIGNATURE, compiled

    # Linked by name, the kernel is neither compiled into each graph nor cached, stale, with it.
    binding.add_symbol(_SYMBOL, compiled().address)
    arguments = [types.voidptr if kind == types.uintp else kind for kind in SIGNATURE.args]
    sweep = types.ExternalFunction(_SYMBOL, SIGNATURE.return_type(*arguments))
    curve, solid = kernel.CURVES[op.curve], np.ascontiguousarray

    @numba_njit
    def curve_mean(
        mu: Any,
        variance: Any,
        w: Any,
        values: Any,
        columns: Any,
        starts: Any,
        order: Any,
        rates: Any,
        series_rate: Any,
    ) -> Any:
        value, d_mu, d_variance = np.empty(len(mu)), np.empty(len(mu)), np.empty(len(mu))
        partials = np.empty(len(values))
        capped = sweep(
            *(curve, 0, len(mu), len(columns) == 0, series_rate.item()),
            *(solid(values).ctypes, solid(columns).ctypes, solid(starts).ctypes),
            *(solid(order).ctypes, solid(rates).ctypes),
            *(solid(mu).ctypes, solid(variance).ctypes, solid(w).ctypes),
            *(value.ctypes, d_mu.ctypes, d_variance.ctypes, partials.ctypes),
        )
        return value, d_mu, d_variance, partials, np.array(capped)

    with open(__file__, "rb") as source:
        return curve_mean, crc32(source.read() + str(SIGNATURE).encode())
