"""Telling numbers that differ from numbers that only rounding parts."""

import numpy as np
from numpy.typing import NDArray

_ROUNDING = 16 * np.finfo(float).eps
_SINGLE_ROUNDING = 8 * float(np.finfo(np.float32).eps)
_LARGEST_SINGLE = 2**16  # Beyond this, round numbers are near enough to pass for float32 noise.


def is_constant(low: NDArray, high: NDArray) -> NDArray:
    """Whether only rounding parts them: float32's, if both are float32 numbers in any dtype."""
    ends = np.clip([low, high], -_LARGEST_SINGLE, _LARGEST_SINGLE)
    single = np.all(ends.astype(np.float32) == np.array([low, high]), axis=0)
    size = np.maximum(np.abs(low), np.abs(high))
    return high <= low + size * np.where(single, _SINGLE_ROUNDING, _ROUNDING)
