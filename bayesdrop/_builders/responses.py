"""From draws of a builder's predictor to its responses: random ones, and their log density."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Family
from bayesdrop._families.response import Response
from bayesdrop._numerics.blocks import blocks
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._routes.regression import log_density

# (some rows' predictor, which rows they are) -> what calibration adds to it, in drawing y
type Nudge = Callable[[NDArray, slice], Any]


def row_blocks(h: NDArray) -> Iterator[slice]:
    return blocks(h.shape[1], h[:, :1].size)


class Responses(NamedTuple):
    """Below, `h` is (draws, rows), with any classes last."""

    family: Family
    response: Response

    def params(self, draws: Any) -> Variables:
        """Those of the draws that the family's formulas take."""
        return {p.argument: draws[p.argument] for p in self.family.parameters(self.response)}

    def draw(self, h: NDArray, nudge: Nudge, trials: Any, draws: Any, rng: Any) -> Variables:
        """y about the nudged predictor, and the means at `h` itself, which take its place."""
        found: Variables = {}
        for rows in row_blocks(h):
            own = None if trials is None else trials[rows]
            part = self._draw(h[:, rows], nudge(h[:, rows], rows), own, draws, rng)
            for name, values in part.items():
                if name not in found:
                    shape = (*h.shape[:2], *values.shape[2:])
                    found[name] = h if name == "mu" else np.empty(shape, values.dtype)
                found[name][:, rows] = values
        return found

    def _draw(self, h: NDArray, nudge: Any, trials: Any, draws: Any, rng: Any) -> Variables:
        family, params = self.family, {k: v[:, None] for k, v in self.params(draws).items()}
        params |= {} if trials is None else {"trials": trials}
        m = family.link.inverse(h)
        y = family.draw(rng, family.link.inverse(h + nudge) if np.ndim(nudge) else m, **params)
        return {"y": y} | family.means(m, **params)

    def log_densities(self, h: NDArray, draws: Any, rows: Response) -> NDArray:
        """Of these rows, whose predictor `h` is."""
        h = h if self.family.per_class else h[..., None]
        return log_density(self.family, rows, h, self.params(draws))
