"""Counts with the mean exp(h)."""

from typing import Any

import numpy as np

from bayesdrop._families.family import Curve, Expansion, Family
from bayesdrop._families.formulas import log_poisson
from bayesdrop._families.response import COUNTS, LOG


def _log_density(xp: Any, y: Any, h: Any) -> Any:
    count = xp.where(y > 0, y, 1.0)
    return xp.where(y > 0, log_poisson(xp, count, h - xp.log(count)), -xp.exp(h))


def draw_counts(rng: np.random.Generator, mu: Any) -> Any:
    if not np.all(mu < 9e18):
        raise ValueError(
            "Some predicted counts exceed 9e18, the largest integer. X is far from the training "
            "rows, or the prior is too wide for these data; check X, or lower prior_scale."
        )
    return rng.poisson(mu)


FAMILY = Family(
    "poisson",
    COUNTS,
    LOG,
    log_density=_log_density,
    draw=draw_counts,
    observe=lambda pm, h, **data: pm.Poisson("y", pm.math.exp(h), **data),
    information=lambda response: max(response.average(response.y), 0.01),
    expand=lambda xp, y: Expansion(y, [Curve("exp", -1.0)]),
    distribution="poisson",
    read=lambda xp, mu: (xp.log(mu), {}),
)
