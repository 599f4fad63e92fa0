"""Counts with extra zeros: a Poisson count of mean exp(h) with probability ψ, and otherwise 0."""

from typing import Any

from bayesdrop._families.family import Family, Parameter
from bayesdrop._families.formulas import log_poisson
from bayesdrop._families.poisson import draw_counts
from bayesdrop._families.response import COUNTS, LOG


def _log_density(xp: Any, y: Any, h: Any, psi: Any) -> Any:
    count = xp.where(y > 0, y, 1.0)
    counted = xp.log(psi) + log_poisson(xp, count, h - xp.log(count))
    return xp.where(y > 0, counted, xp.log1p(psi * xp.expm1(-xp.exp(h))))


FAMILY = Family(
    "zero_inflated_poisson",
    COUNTS,
    LOG,
    log_density=_log_density,
    draw=lambda rng, mu, psi: draw_counts(rng, mu) * (rng.random(mu.shape) < psi),
    observe=lambda pm, h, psi, **data: pm.ZeroInflatedPoisson("y", psi, pm.math.exp(h), **data),
    parameters=lambda response: [Parameter("psi", mean=1, sd=2, scale="logit")],
    means=lambda mu, psi: {"mu": psi * mu},
)
