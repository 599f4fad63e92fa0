"""Counts with the mean μ = exp(h) and the variance μ + μ²/α."""

from bayesdrop._families.family import Curve, Expansion, Family, Parameter
from bayesdrop._families.formulas import log_binomial
from bayesdrop._families.poisson import draw_counts
from bayesdrop._families.response import COUNTS, LOG

FAMILY = Family(
    "negative_binomial",
    COUNTS,
    LOG,
    log_density=lambda xp, y, h, alpha: (
        log_binomial(xp, y, alpha, h - xp.log(alpha)) - xp.log1p(y / alpha)
    ),
    draw=lambda rng, mu, alpha: draw_counts(rng, rng.gamma(alpha, mu / alpha)),
    observe=lambda pm, h, alpha, **data: pm.NegativeBinomial("y", pm.math.exp(h), alpha, **data),
    parameters=lambda response: [Parameter("alpha")],
    expand=lambda xp, y, alpha: Expansion(y, [Curve("softplus", -(y + alpha), -xp.log(alpha))]),
    distribution="negative_binomial",
    read=lambda xp, n, p: (xp.log(n) - xp.logit(p), {"alpha": n}),
)
