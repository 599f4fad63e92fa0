"""Measurements: y ~ N(h, σ), with an inverse-gamma prior on σ²."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from bayesdrop._families.family import Curve, Expansion, Family, Parameter
from bayesdrop._families.response import IDENTITY, REAL, Response

SIGMA_SHAPE = 0.5


def sigma_rate(response: Response) -> float:
    """With `SIGMA_SHAPE`, the inverse-gamma prior of σ²."""
    return SIGMA_SHAPE * (response.sigma_floor * response.spread) ** 2


@dataclass(frozen=True)
class _Sigma(Parameter):
    """`mean` is the log of y's sd."""

    rate: float = 0.0

    def prior(self, pm: Any) -> Any:
        spread = math.exp(self.mean)
        return pm.CustomDist(
            self.name,
            SIGMA_SHAPE,
            self.rate,
            dist=lambda a, b, size: pm.math.sqrt(pm.InverseGamma.dist(a, b, size=size)),
            support_point=lambda sigma, size, a, b: pm.math.full_like(sigma, spread),
            class_name="RootInverseGamma",
            default_transform=pm.distributions.transforms.log,
        )


FAMILY = Family(
    "normal",
    REAL,
    IDENTITY,
    log_density=lambda xp, y, h, sigma: (
        -(((y - h) / sigma) ** 2 + math.log(2 * math.pi)) / 2 - xp.log(sigma)
    ),
    draw=lambda rng, mu, sigma: rng.standard_normal(mu.shape) * sigma + mu,
    observe=lambda pm, h, sigma, **data: pm.Normal("y", h, sigma, **data),
    parameters=lambda r: [_Sigma("sigma", math.log(r.spread), rate=sigma_rate(r))],
    expand=lambda xp, y, sigma: Expansion(0.0, [Curve("square", -0.5 / sigma**2, shift=-y)]),
    distribution="normal",
    read=lambda xp, mu, sigma: (mu, {"sigma": sigma}),
    conjugate=True,
)


class _StandardNoise(Family):
    def __reduce__(self) -> Any:
        return "STANDARD_NOISE"


# The same with σ = 1, for fits that need it held still. Users cannot ask for it.
STANDARD_NOISE = _StandardNoise(
    FAMILY.name,
    REAL,
    IDENTITY,
    log_density=lambda xp, y, h: -((y - h) ** 2) / 2,
    draw=partial(FAMILY.draw, sigma=1.0),
    observe=partial(FAMILY.observe, sigma=1.0),
    expand=partial(FAMILY.expand, sigma=1.0),
)
