"""Telling numbers that differ from numbers that only rounding parts."""

import numpy as np
from numpy.typing import NDArray

_ROUNDING = 16 * np.finfo(float).eps
_SINGLE_ROUNDING = 8 * float(np.finfo(np.float32).eps)
_LARGEST_SINGLE = 2**16  # Beyond this, round numbers are near enough to pass for float32 noise.
_OFF_GRID = 0.001  # of a step
_NEARLY_WHOLE = 0.05


def is_constant(low: NDArray, high: NDArray) -> NDArray:
    """Whether only rounding parts them: float32's, if both are float32 numbers in any dtype."""
    ends = np.clip([low, high], -_LARGEST_SINGLE, _LARGEST_SINGLE)
    single = np.all(ends.astype(np.float32) == np.array([low, high]), axis=0)
    size = np.maximum(np.abs(low), np.abs(high))
    return high <= low + size * np.where(single, _SINGLE_ROUNDING, _ROUNDING)


def grid_step(values: NDArray) -> float:
    """The widest step of an even grid that holds all these sorted, distinct values; else 0."""
    gaps = np.diff(values)
    noise = _ROUNDING * np.abs(values).max() / _OFF_GRID
    gaps = gaps[gaps > _ROUNDING * np.abs(values[1:])]
    step = gaps.min(initial=np.inf)
    while noise < step < np.inf:  # Euclid's algorithm, on all the gaps at once
        rests = np.abs(gaps - step * np.round(gaps / step))
        rests = rests[rests > _OFF_GRID * step]
        if not rests.size:
            return float(step)
        step = rests.min()
    return 0.0


def are_whole(values: NDArray) -> bool:
    """Or nearly so, as counts are that have been through some arithmetic."""
    nearest = np.round(values)
    return bool(nearest.any() and np.all(np.abs(values - nearest) <= _NEARLY_WHOLE))
