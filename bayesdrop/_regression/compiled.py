"""The product on which a search over a wide, sparse design spends its time."""

import numba
import numpy as np
from numpy.typing import NDArray


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def add_gram_product(
    starts: NDArray,
    columns: NDArray,
    values: NDArray,
    weights: NDArray,
    level: float,
    w: NDArray,
    result: NDArray,
) -> float:
    """Add Zᵀu to `result` and return Σu, where u = weights · (level + Z w), in one pass over Z."""
    total = 0.0
    for row in range(len(weights)):
        if weights[row] == 0:
            continue
        # Unsigned, so that no index is checked for wrapping round.
        first, last, u = np.uint64(starts[row]), np.uint64(starts[row + 1]), level
        for k in range(first, last):
            u += values[k] * w[np.uint64(columns[k])]
        u *= weights[row]
        total += u
        for k in range(first, last):
            result[np.uint64(columns[k])] += values[k] * u
    return total
