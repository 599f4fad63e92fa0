"""Proportions with the mean μ = sigmoid(h) and the variance μ(1 − μ)/(1 + κ)."""

import math
from typing import Any

import numpy as np

from bayesdrop._families.family import Family, Parameter
from bayesdrop._families.response import LOGIT, Support


def _log_density(xp: Any, y: Any, h: Any, kappa: Any) -> Any:
    a, b = kappa * xp.exp(-xp.softplus(-h)), kappa * xp.exp(-xp.softplus(h))
    constant = xp.gammaln(kappa) - xp.gammaln(a) - xp.gammaln(b)
    return constant + (a - 1) * xp.log(y) + (b - 1) * xp.log1p(-y)


def _draw(rng: np.random.Generator, mu: Any, kappa: Any) -> Any:
    tiny = np.finfo(float).tiny
    drawn = rng.beta(np.maximum(kappa * mu, tiny), np.maximum(kappa * (1 - mu), tiny))
    return np.clip(drawn, tiny, np.nextafter(1, 0))


FAMILY = Family(
    "beta",
    Support("strictly between 0 and 1", lambda y: (y > 0) & (y < 1)),
    LOGIT,
    log_density=_log_density,
    draw=_draw,
    observe=lambda pm, h, kappa, **data: pm.Beta(
        "y", kappa * pm.math.sigmoid(h), kappa * pm.math.sigmoid(-h), **data
    ),
    parameters=lambda response: [Parameter("kappa", math.log(10))],
)
