"""Successes in a known number of trials, each with the log odds h."""

import numpy as np

from bayesdrop._families.family import Curve, Expansion, Family
from bayesdrop._families.formulas import log_binomial
from bayesdrop._families.response import COUNTS, LOGIT, Response


def _check(response: Response) -> None:
    if excess := np.sum(response.y > response.trials):
        raise ValueError(f"y counts successes, but exceeds trials in {excess} of the rows.")


FAMILY = Family(
    "binomial",
    COUNTS,
    LOGIT,
    log_density=lambda xp, y, h, trials: log_binomial(xp, y, trials - y, h),
    draw=lambda rng, p, trials: rng.binomial(trials.astype(int), p),
    observe=lambda pm, h, trials, **data: pm.Binomial("y", trials.astype(int), logit_p=h, **data),
    takes_trials=True,
    means=lambda p, trials: {"mu": trials * p},
    domain=lambda xp, y, trials: y <= trials,
    check=_check,
    information=lambda response: 0.2 * max(response.average(response.trials), 1.0),
    expand=lambda xp, y, trials: Expansion(y, [Curve("softplus", -1.0 * trials)]),
    distribution="binomial",
    read=lambda xp, n, p: (xp.logit(p), {"trials": n}),
)
