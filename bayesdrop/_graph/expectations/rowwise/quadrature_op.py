"""Quadrature of a row's formula as a PyTensor Op."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from pytensor.graph import Apply, Op, Variable
from pytensor.link.numba.dispatch.basic import get_numba_type, numba_funcify, numba_njit

from bayesdrop._graph.evaluation import perform, substitute
from bayesdrop._graph.expectations.kernel_op import Refined
from bayesdrop._graph.expectations.rowwise.formula import BoundFormula, Formula
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.quadrature import CompiledNoise, expect
from bayesdrop.exceptions import ApproximationWarning, _warn

TOO_ROUGH = (
    "over the range of some row's predictor its density is too sharp for the largest grid, or is "
    "not finite"
)


@dataclass(frozen=True, eq=False)
class Integral:
    """What a term's quadrature holds constant."""

    name: str
    formula: Formula
    layouts: Sequence[Layout]  # the terms of each predictor
    free: tuple[int, ...]  # the parameters that depend on the model's free variables
    is_checked: bool  # whether the caller looks for inexact rows itself, and needs no warning
    pooled: bool = False  # whether the rows share their tolerance


class Quadrature(Refined):
    """Its inputs are mu, variance and w of each predictor, then the formula's parameters."""

    __props__ = ("integral", "differentiate")

    def __init__(self, integral: Integral, differentiate: bool = False) -> None:
        self.integral, self.differentiate = integral, differentiate
        first = 1 + 3 * len(integral.layouts)
        self.continuous = [*range(1, first), *(first + k for k in integral.free)]

    def __str__(self) -> str:
        return f"Quadrature of {self.integral.name}"

    def perform(self, node: Apply, inputs: list[Any], storage: list[Any]) -> None:
        formula, layouts, free = self.integral.formula, self.integral.layouts, self.integral.free
        weights, *inputs = (np.asarray(value) for value in inputs)
        predictors = list(map(CompiledNoise, inputs[::3], inputs[1::3], inputs[2::3], layouts))
        parameters, n_rows = inputs[3 * len(layouts) :], len(inputs[0])
        g = BoundFormula(formula, parameters, n_rows)
        d_parameters = np.zeros((len(free), n_rows))

        def visit(rows: NDArray, rule: NDArray, *h: NDArray) -> None:
            d_parameters[:, rows] = weights[rows] * g.mean_gradients(free, rows, rule, *h)

        is_wanted = self.differentiate and weights.any()
        gradient = (weights, visit if free else None) if is_wanted else ()
        found = expect(g, predictors, *gradient, pooled=self.integral.pooled, is_watched=True)
        if found.inexact.any() and not self.integral.is_checked:
            warn_of_inexact_rows(self.integral.name)
        by_row = weights if self.differentiate else 0.0
        results = [
            found.value,
            *(d for s in found.slopes for d in (by_row * s.d_mu, by_row * s.d_variance, s.d_w)),
            *(
                d if parameters[k].ndim else d.sum()
                for k, d in zip(free, d_parameters, strict=True)
            ),
            found.inexact.sum(),
        ]
        for cell, result in zip(storage, results, strict=True):
            cell[0] = np.asarray(result)


def warn_of_inexact_rows(name: str) -> None:
    _warn(
        f"The expectation of {name!r} is not exact at some of the points evaluated: {TOO_ROUGH}. "
        "That does no harm while a sampler tunes; `bd.sample` checks the draws that it keeps.",
        ApproximationWarning,
    )


def pooled(total: Variable) -> Variable:
    """A sum over rows, held to the sum of their tolerances and not to each row's own."""
    twins = {
        node.outputs[0]: Quadrature(replace(node.op.integral, pooled=True))(*node.inputs)[0]
        for node in Quadrature.calls_in([total])
    }
    return substitute(total, twins)


@numba_funcify.register(Quadrature)
def _call_python(op: Op, node: Apply, **kwargs: Any) -> Any:
    """Its time goes into compiled loops and whole arrays, so the call to Python costs little."""
    kinds = numba.types.Tuple([get_numba_type(out.type) for out in node.outputs])

    def run(inputs: Any) -> tuple[Any, ...]:
        return tuple(perform(node, inputs))

    @numba_njit
    def call(*inputs: Any) -> Any:
        with numba.objmode(results=kinds):
            results = run(inputs)
        return results  # noqa: RET504 (numba cannot return from inside the block)

    return call
