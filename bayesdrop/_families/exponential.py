"""Waiting times with the mean exp(h)."""

from bayesdrop._families.family import Curve, Expansion, Family
from bayesdrop._families.response import LOG, Support

FAMILY = Family(
    "exponential",
    Support("0 or more", lambda y: y >= 0),
    LOG,
    log_density=lambda xp, y, h: -h - y * xp.exp(-h),
    draw=lambda rng, mu: rng.exponential(mu),
    observe=lambda pm, h, **data: pm.Exponential("y", scale=pm.math.exp(h), **data),
    expand=lambda xp, y: Expansion(-1.0, [Curve("exp", -y, sign=-1)]),
    distribution="exponential",
    read=lambda xp, scale: (xp.log(scale), {}),
)
