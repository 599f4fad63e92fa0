"""Two classes: the second has the log odds h."""

from bayesdrop._families.family import Curve, Expansion, Family
from bayesdrop._families.response import BINARY, LOGIT

FAMILY = Family(
    "bernoulli",
    BINARY,
    LOGIT,
    log_density=lambda xp, y, h: -xp.softplus((1 - 2 * y) * h),
    draw=lambda rng, p: rng.binomial(1, p),
    observe=lambda pm, h, **data: pm.Bernoulli("y", logit_p=h, **data),
    information=lambda response: 0.2,
    expand=lambda xp, y: Expansion(y, [Curve("softplus", -1.0)], constant=0.0),
    distribution="bernoulli",
    read=lambda xp, p: (xp.logit(p), {}),
)
