"""Two classes: the second has the probability Φ(h), the standard normal distribution function."""

from typing import Any

from scipy import special

from bayesdrop._families.family import Family
from bayesdrop._families.response import BINARY, LOGIT, Response


def _level(r: Response) -> float:
    return special.ndtri((r.weights @ r.y + 0.5) / (r.weights.sum() + 1)) - r.usual_offset


def _observe(pm: Any, h: Any, **data: Any) -> Any:
    # The density of `pm.Bernoulli(p=invprobit(h))` is −inf from |h| = 9 on, and stops samplers.
    return pm.CustomDist(
        "y",
        h,
        dist=lambda h, size: pm.Bernoulli.dist(pm.math.invprobit(h), size=size),
        logp=lambda y, h: pm.logcdf(pm.Normal.dist(), (2 * y - 1) * h),
        class_name="Probit",
        **data,
    )


FAMILY = Family(
    "probit",
    BINARY,
    LOGIT._replace(inverse=special.ndtr, level=_level),
    log_density=lambda xp, y, h: xp.log_ndtr((2 * y - 1) * h),
    draw=lambda rng, p: rng.binomial(1, p),
    observe=_observe,
    information=lambda response: 0.5,
)
