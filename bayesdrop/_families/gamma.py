"""Positive measurements with the mean exp(h) and the shape α."""

import numpy as np

from bayesdrop._families.family import Curve, Expansion, Family, Parameter
from bayesdrop._families.formulas import log_poisson
from bayesdrop._families.response import LOG, POSITIVE, Response
from bayesdrop._numerics.rounding import is_constant


def _check(response: Response) -> None:
    level = response.y * np.exp(np.min(response.offset) - response.offset)
    if len(level) > 1 and is_constant(level.min(), level.max()):
        raise ValueError(
            "y does not vary, so family='gamma' has no spread to learn from. Check y, or add "
            "rows in which it differs."
        )


FAMILY = Family(
    "gamma",
    POSITIVE,
    LOG,
    log_density=lambda xp, y, h, alpha: (
        log_poisson(xp, alpha, xp.log(y) - h) + xp.log(alpha) - xp.log(y)
    ),
    draw=lambda rng, mu, alpha: rng.gamma(alpha, mu / alpha),
    observe=lambda pm, h, alpha, **data: pm.Gamma("y", alpha, alpha / pm.math.exp(h), **data),
    parameters=lambda response: [Parameter("alpha")],
    check=_check,
    expand=lambda xp, y, alpha: Expansion(-alpha, [Curve("exp", -alpha, xp.log(y), sign=-1)]),
    distribution="gamma",
    read=lambda xp, shape, scale: (xp.log(scale) + xp.log(shape), {"alpha": shape}),
)
