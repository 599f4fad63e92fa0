"""What the rows contribute to a precision matrix, at any rate and prior."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.design import Design


class Curvature:
    """AᵀWA and the penalty's ZᵀWZ, each computed when first needed."""

    def __init__(self, design: Design, weights: NDArray, gram: NDArray | None = None) -> None:
        self.design, self.weights = design, weights
        if gram is not None:
            self.gram = gram

    @cached_property
    def gram(self) -> NDArray:
        return self.design.gram(self.weights)

    @cached_property
    def penalty(self) -> tuple[NDArray, list[NDArray]]:
        if "gram" not in vars(self):
            return self.design.penalty(self.weights)
        gram, shift = self.gram, self.design.shift  # Undo the centring rather than pass again.
        middle = gram[0, 1:] + shift * gram[0, 0] / 2
        blocks = [
            gram[1:, 1:][run, run]
            + np.outer(shift[run], middle[run])
            + np.outer(middle[run], shift[run])
            for run in self.design.shared
        ]
        return np.maximum(np.diag(gram)[1:] + 2 * shift * middle, 0.0), blocks

    @cached_property
    def gram_diagonal(self) -> NDArray:
        shift, sums = self.design.shift, self.design.tdot(self.weights)
        about_mean = self.penalty[0] - 2 * shift * sums[1:] - shift**2 * sums[0]
        return np.r_[sums[0], np.maximum(about_mean, 0.0)]
