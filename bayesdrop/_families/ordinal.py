"""Ordered classes: P(y ≤ k) = logistic(cutpointₖ − h).

The cutpoints sum to zero, as there is an intercept. The gaps between them are log-normal.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayesdrop._families.family import Curve, Expansion, Family, Parameter, Shapes
from bayesdrop._families.response import COUNTS, LOGIT, MOST_CLASSES, Response


@dataclass(frozen=True)
class _Gaps(Parameter):
    classes: Any = ()

    def shapes(self) -> Shapes:
        pairs = [f"{low}|{high}" for low, high in pairwise(self.classes)]
        return {self.name: {"gap": self.classes[1:-1]}, "cutpoints": {"cutpoint": pairs}}

    def start(self, response: Response) -> tuple[NDArray, NDArray]:
        return np.log(np.diff(_null_cutpoints(response))), response.class_counts[1:-1]

    def variables(self, free: NDArray) -> dict[str, NDArray]:
        points = np.cumulative_sum(np.exp(free), axis=-1, include_initial=True)
        return {self.name: np.exp(free), "cutpoints": points - points.mean(axis=-1, keepdims=True)}

    def prior(self, pm: Any) -> Any:
        gaps = pm.LogNormal(self.name, self.mean, self.sd, dims="gap")
        points = pm.math.concatenate([np.zeros(1), gaps.cumsum()])
        return pm.Deterministic("cutpoints", points - points.mean(), dims="cutpoint")


def _null_cutpoints(response: Response) -> NDArray:
    return special.logit(np.cumsum(response.class_counts)[:-1] / response.class_counts.sum())


def _log_density(xp: Any, y: Any, h: Any, cutpoints: Any) -> Any:
    _, curves, constant = _expand(xp, y, cutpoints)
    return constant + sum(c.weight * xp.softplus(c.sign * h + c.shift) for c in curves)


def _expand(xp: Any, y: Any, cutpoints: Any) -> Expansion:
    # σ(upper − h) − σ(lower − h) = σ(upper − h) · σ(h − lower) · (1 − exp(lower − upper))
    level, last = y.astype("int64"), cutpoints.shape[-1]
    lower = xp.where(level > 0, xp.pick(cutpoints, xp.clip(level - 1, 0, last - 1)), -math.inf)
    upper = xp.where(level < last, xp.pick(cutpoints, xp.clip(level, 0, last - 1)), math.inf)
    has_lower, has_upper = abs(lower) < math.inf, abs(upper) < math.inf
    is_possible = upper > lower
    lower, upper = xp.where(has_lower, lower, 0.0), xp.where(has_upper, upper, 0.0)
    inner = has_lower & has_upper & is_possible
    constant = inner * xp.log(-xp.expm1(xp.where(inner, lower - upper, -1.0)))
    below = Curve("softplus", -1.0 * has_lower, shift=lower, sign=-1)
    above = Curve("softplus", -1.0 * has_upper, shift=-upper)
    return Expansion(0.0, [below, above], xp.where(is_possible, constant, -math.inf))


def _read(xp: Any, p: Any) -> tuple[Any, dict[str, Any]]:
    h, cutpoints = xp.cumulative_logit(p)
    return h, {"cutpoints": cutpoints}


def _means(h: NDArray, cutpoints: NDArray) -> dict[str, NDArray]:
    p = np.diff(special.expit(cutpoints - h[..., None]), axis=-1, prepend=0.0, append=1.0)
    return {"mu": p @ np.arange(p.shape[-1]), "p": p}


FAMILY = Family(
    "ordinal",
    COUNTS._replace(classes=range(3, MOST_CLASSES + 1), ordered=True),
    LOGIT._replace(
        inverse=lambda h: h, level=lambda r: -_null_cutpoints(r).mean() - r.usual_offset
    ),
    log_density=_log_density,
    draw=lambda rng, h, cutpoints: np.sum(cutpoints < rng.logistic(h)[..., None], axis=-1),
    observe=lambda pm, h, **rest: pm.OrderedLogistic("y", h, compute_p=False, **rest),
    parameters=lambda response: [_Gaps("cutpoint_gaps", sd=1.5, classes=response.classes)],
    means=_means,
    domain=lambda xp, y, cutpoints: (
        (y <= cutpoints.shape[-1]) & (cutpoints[..., 1:] >= cutpoints[..., :-1]).all()
    ),
    information=lambda response: 0.2,
    expand=_expand,
    distribution="categorical",
    read=_read,
)
