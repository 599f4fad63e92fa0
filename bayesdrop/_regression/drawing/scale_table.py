"""A law for the log of one factor's scale, tabulated from a density along that axis."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import interpolate, special

from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.fitting.point_fit import LARGEST_SCALE

BOUNDS = (-40.0, np.log(LARGEST_SCALE))
_DEPTH = 20.0  # nats below the highest point
_CELLS = 2000
_FLATTER = 0.2  # the power of the density that guards the tails
_CHEAP = 400


def draws_per_factorisation(design: Design) -> int:
    """Several, if many coefficients remain when the largest factor has been eliminated."""
    return 3 if design.uneliminated > _CHEAP else 1


class ScaleTable:
    """Piecewise constant. The other logs stay at `start`; a share `guard` has heavier tails."""

    def __init__(
        self,
        log_density: Callable[[NDArray], float],
        start: NDArray,
        axis: int,
        groups: int,
        guard: float = 0.0,
    ) -> None:
        heights = {start[axis]: log_density(start)}
        for side, bound in zip((-1, 1), BOUNDS, strict=True):
            # The first step is about the smallest posterior sd that so many groups allow.
            logs, step = start.copy(), side * 0.7 / np.sqrt(groups)
            while logs[axis] != bound and heights[logs[axis]] > max(heights.values()) - _DEPTH:
                logs[axis], step = np.clip(logs[axis] + step, *BOUNDS), 1.25 * step
                heights[logs[axis]] = log_density(logs)
        nodes = sorted(heights)
        self._edges, self._width = np.linspace(nodes[0], nodes[-1], _CELLS + 1, retstep=True)
        middles = self._edges[:-1] + self._width / 2
        height = interpolate.pchip_interpolate(nodes, [heights[x] for x in nodes], middles)
        self._chances = (1 - guard) * special.softmax(height)
        self._chances += guard * special.softmax(_FLATTER * height)
        self._cumulative = np.cumulative_sum(self._chances, include_initial=True)
        self.sd = float(np.sqrt(np.cov(middles, aweights=self._chances, ddof=0)))

    def quantile(self, share: float) -> float:
        return float(np.interp(share, self._cumulative, self._edges))

    def log_density(self, value: float) -> float:
        """Up to a constant."""
        cell = int((value - self._edges[0]) // self._width)
        return float(np.log(self._chances[cell])) if 0 <= cell < _CELLS else -np.inf
