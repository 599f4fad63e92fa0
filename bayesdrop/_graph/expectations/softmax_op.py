"""The softmax's gap as a PyTensor Op."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph import Apply
from pytensor.link.numba.dispatch.basic import numba_funcify

from bayesdrop._graph.expectations.kernel_op import Refined
from bayesdrop._graph.expectations.rowwise.quadrature_op import _call_python, warn_of_inexact_rows
from bayesdrop._kernel.gumbel import Accuracy
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.softmax_gap import softmax_gap


@dataclass(frozen=True, eq=False)
class Classes:
    """What a term's softmax holds constant."""

    name: str
    layout: Layout  # the terms of each row's classes in turn
    accuracy: Accuracy
    is_checked: bool  # whether the caller looks for inexact rows itself, and needs no warning


class SoftmaxGap(Refined):
    """Its inputs are the rows' sizes, then mu and variance by (row, class), and w."""

    __props__ = ("classes", "differentiate")
    continuous, sizes = (2, 3, 4), 1

    def __init__(self, classes: Classes, differentiate: bool = False) -> None:
        self.classes, self.differentiate = classes, differentiate

    def __str__(self) -> str:
        return f"Expected softmax of {self.classes.name}"

    def perform(self, node: Apply, inputs: list[Any], storage: list[Any]) -> None:
        weights, _, mu, variance, w = map(np.asarray, inputs)
        name, layout, accuracy = self.classes.name, self.classes.layout, self.classes.accuracy
        wanted = weights if self.differentiate and weights.any() else None
        found = softmax_gap(layout, mu, variance, w, accuracy, wanted)
        if found.capped and not self.classes.is_checked:
            warn_of_inexact_rows(name)
        for cell, result in zip(storage, found, strict=True):
            cell[0] = np.asarray(result)


numba_funcify.register(SoftmaxGap, _call_python)
