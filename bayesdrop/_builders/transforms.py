"""The coordinates in which a sampler sees a GLM's normal variables.

They leave the model as it is, in the units of the data, while the sampler meets no wild scale and
no ridge from correlated columns or from a column far from zero.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.logprob.transforms import Transform


class Standardised(Transform):
    """About the prior's mean, in units of `sd`, a guess at the posterior's.

    With `free_shift`, the data cannot see a shift of every element along the last axis, as of
    every class or every group, so that direction takes the prior's sd instead.
    """

    name = "standardised"

    def __init__(self, sd: Any, free_shift: bool = False) -> None:
        self._sd, self._free_shift = sd, free_shift

    def _unit(self, prior_sd: Any) -> Any:
        return pt.as_tensor(self._sd)

    def _stretch(self, z: Any, prior_sd: Any) -> Any:
        return z * self._unit(prior_sd)

    def _shrink(self, x: Any, prior_sd: Any) -> Any:
        return x / self._unit(prior_sd)

    def backward(self, value: Any, *inputs: Any) -> Any:
        mean, prior_sd = inputs[-2:]
        if not self._free_shift:
            return mean + self._stretch(value, prior_sd)
        shift = value.mean(axis=-1, keepdims=True)
        return mean + self._stretch(value - shift, prior_sd) + prior_sd * shift

    def forward(self, value: Any, *inputs: Any) -> Any:
        mean, prior_sd = inputs[-2:]
        x = value - mean
        if not self._free_shift:
            return self._shrink(x, prior_sd)
        shift = (x / self._unit(prior_sd)).mean(axis=-1, keepdims=True) / self._gain(x, prior_sd)
        return self._shrink(x - prior_sd * shift, prior_sd) + shift

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """Shared out among the elements, as the variable's own density is."""
        result = pt.log(self._unit(inputs[-1])) + pt.zeros_like(value)
        if self._free_shift:
            result += pt.log(self._gain(value, inputs[-1])) / value.shape[-1]
        return result

    def _gain(self, value: Any, prior_sd: Any) -> Any:
        return (pt.ones_like(value) * prior_sd / self._unit(prior_sd)).mean(axis=-1, keepdims=True)


class Whitened(Standardised):
    """With a triangular `root` of a guess at the covariance along the first axis."""

    def __init__(self, root: NDArray, free_shift: bool) -> None:
        super().__init__(np.diag(root)[:, None] if free_shift else np.diag(root), free_shift)
        self._root, self._inverse = root, np.linalg.inv(root)

    def _stretch(self, z: Any, prior_sd: Any) -> Any:
        return pt.dot(self._root, z)

    def _shrink(self, x: Any, prior_sd: Any) -> Any:
        return pt.dot(self._inverse, x)


class PartlyCentred(Standardised):
    """Non-centred for a group with few data and centred for one with many.

    `sd` is what each group's own rows would leave uncertain.
    """

    def _unit(self, prior_sd: Any) -> Any:
        return (self._sd**-2 + prior_sd**-2) ** -0.5
