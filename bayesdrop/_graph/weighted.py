"""An observed variable whose rows carry frequency weights."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph import Variable

from bayesdrop._compat import pymc as compat
from bayesdrop._graph.evaluation import current_value


class WeightedRV(compat.NamedRV):
    """It draws as its first input does, and multiplies that one's log density by its second."""

    label, default_output = "Weighted", 0

    @classmethod
    def wrap(cls, rv: Variable, weights: np.ndarray) -> Variable:
        inputs = [rv, pt.constant(weights, dtype="float64")]
        inner = [var.type() for var in inputs]
        return cls(inputs=inner, outputs=[inner[0].copy()], ndim_supp=0)(*inputs)


@compat.register_logp(WeightedRV)
def _weighted_logp(op: WeightedRV, values: Any, rv: Variable, weights: Any, **kwargs: Any) -> Any:
    return weights * pm.logp(rv, values[0], warn_rvs=False)


@compat.register_support_point(WeightedRV)
def _unweighted_point(op: WeightedRV, out: Variable, rv: Variable, weights: Any) -> Variable:
    return support_point(rv)


def row_weights(rv: Variable) -> np.ndarray | None:
    """None unless `rv` is weighted."""
    return current_value(rv.owner.inputs[1]) if isinstance(rv.owner.op, WeightedRV) else None
