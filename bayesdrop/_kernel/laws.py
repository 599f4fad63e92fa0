"""The laws that a mask can follow. Every law has mean p = 1 − rate and variance rate · p."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special
from scipy.stats import qmc


@dataclass(frozen=True)
class MaskLaw:
    """A mask as a function of a uniform variable, which serves random and Sobol masks alike."""

    name: str
    # (uniform, rate, xp) -> mask, where `xp.erfinv` is SciPy's or PyTensor's.
    quantile: Callable[[Any, Any, Any], Any]
    # A two-point mask can be enumerated. The kernels take any other for a normal variable.
    two_point: bool

    def from_uniform(self, uniform: Any, rate: Any, xp: Any = special) -> Any:
        return self.quantile(uniform, rate, xp)


MASK_LAWS = {
    law.name: law
    for law in (
        MaskLaw("bernoulli", lambda u, rate, xp: (u >= rate).astype(u.dtype), two_point=True),
        MaskLaw(
            "gaussian",
            lambda u, rate, xp: 1 - rate + (2 * rate * (1 - rate)) ** 0.5 * xp.erfinv(2 * u - 1),
            two_point=False,
        ),
    )
}


def check_rate(rate: Any, name: str = "rate") -> np.ndarray:
    """Return `rate` as floats, or say why it is no dropout rate."""
    rule = f"`{name}` is the probability of dropping and must be a number in [0, 1)"
    values = np.asarray(rate)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{rule}; got {rate!r}.")
    values = values.astype(float)
    bad = values[~((values >= 0) & (values < 1))]
    if bad.size:
        raise ValueError(f"{rule}; got {bad[0]:g}.")
    return values


def spread_uniforms(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Scrambled Sobol points, (count, dim). A Latin hypercube fills dims past Sobol's limit."""
    n_sobol = min(dim, qmc.Sobol.MAXDIM)
    blocks = [qmc.Sobol(n_sobol, rng=rng).random(count)] if dim else [np.empty((count, 0))]
    if dim > n_sobol:
        blocks.append(qmc.LatinHypercube(dim - n_sobol, rng=rng).random(count))
    # Sobol points lie on a grid that includes 0, where a normal quantile is infinite.
    return np.clip(np.hstack(blocks), 2.0**-31, 1 - 2.0**-31)
