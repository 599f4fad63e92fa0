"""The likelihoods with an exact expectation, each written once for NumPy and PyTensor alike.

Each is linear in the predictor h and in a few curves of h whose means the kernels know.
`xp` is the array namespace: `likelihood.NUMPY`, or the graph layer's PyTensor twin.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Curve(NamedTuple):
    """weight · shape(sign · h + shift)."""

    shape: Literal["square", "exp", "softplus"]
    weight: Any
    shift: Any = 0.0
    sign: int = 1


class Expansion(NamedTuple):
    """log q(y | h) = constant + slope · h + Σ curves."""

    constant: Any
    slope: Any
    curves: Sequence[Curve]


@dataclass(frozen=True)
class Family:
    """A likelihood's formula, and how to read it off PyMC's random variable."""

    name: str
    # (xp, y, **params) -> Expansion
    expand: Callable[..., Expansion]
    # (xp, y, **params) -> whether y and the parameters are in their domains
    valid: Callable[..., Any]
    # The name of PyMC's random Op, and (xp, *its parameters) -> (h, params)
    distribution: str
    read: Callable[..., tuple[Any, dict[str, Any]]]


def _normal(xp: Any, y: Any, sigma: Any) -> Expansion:
    constant = -xp.log(sigma) - 0.5 * math.log(2 * math.pi)
    return Expansion(constant, 0.0, [Curve("square", -0.5 / sigma**2, shift=-y)])


def _bernoulli(xp: Any, y: Any) -> Expansion:
    return Expansion(0.0, y, [Curve("softplus", -1.0)])


def _binomial(xp: Any, y: Any, trials: Any) -> Expansion:
    ways = xp.gammaln(trials + 1.0) - xp.gammaln(y + 1.0) - xp.gammaln(trials - y + 1.0)
    return Expansion(ways, y, [Curve("softplus", -1.0 * trials)])


def _poisson(xp: Any, y: Any) -> Expansion:
    return Expansion(-xp.gammaln(y + 1.0), y, [Curve("exp", -1.0)])


def _negative_binomial(xp: Any, y: Any, alpha: Any) -> Expansion:
    constant = xp.gammaln(y + alpha) - xp.gammaln(alpha) - xp.gammaln(y + 1.0) - y * xp.log(alpha)
    return Expansion(constant, y, [Curve("softplus", -(y + alpha), shift=-xp.log(alpha))])


def _gamma(xp: Any, y: Any, alpha: Any) -> Expansion:
    constant = alpha * xp.log(alpha) - xp.gammaln(alpha) + (alpha - 1) * xp.log(y)
    return Expansion(constant, -alpha, [Curve("exp", -alpha * y, sign=-1)])


def _exponential(xp: Any, y: Any) -> Expansion:
    return Expansion(0.0, -1.0, [Curve("exp", -y, sign=-1)])


def _ordinal(xp: Any, y: Any, cutpoints: Any) -> Expansion:
    # σ(upper − h) − σ(lower − h) = σ(upper − h) · σ(h − lower) · (1 − exp(lower − upper))
    level, last = y.astype("int64"), cutpoints.shape[-1]
    has_lower, has_upper = level > 0, level < last
    lower = xp.pick(cutpoints, xp.clip(level - 1, 0, last - 1))
    upper = xp.pick(cutpoints, xp.clip(level, 0, last - 1))
    inner = has_lower & has_upper
    constant = inner * xp.log(-xp.expm1(xp.where(inner, lower - upper, -1.0)))
    below = Curve("softplus", -1.0 * has_lower, shift=lower, sign=-1)
    return Expansion(constant, 0.0, [below, Curve("softplus", -1.0 * has_upper, shift=-upper)])


def _read_ordinal(xp: Any, p: Any) -> tuple[Any, dict[str, Any]]:
    h, cutpoints = xp.cumulative_logit(p)
    return h, {"cutpoints": cutpoints}


FAMILIES = {
    family.name: family
    for family in (
        Family(
            "normal",
            _normal,
            valid=lambda xp, y, sigma: sigma > 0,
            distribution="normal",
            read=lambda xp, mu, sigma: (mu, {"sigma": sigma}),
        ),
        Family(
            "bernoulli",
            _bernoulli,
            valid=lambda xp, y: (y >= 0) & (y <= 1),
            distribution="bernoulli",
            read=lambda xp, p: (xp.logit(p), {}),
        ),
        Family(
            "binomial",
            _binomial,
            valid=lambda xp, y, trials: (y >= 0) & (y <= trials),
            distribution="binomial",
            read=lambda xp, n, p: (xp.logit(p), {"trials": n}),
        ),
        Family(
            "poisson",
            _poisson,
            valid=lambda xp, y: y >= 0,
            distribution="poisson",
            read=lambda xp, mu: (xp.log(mu), {}),
        ),
        Family(
            "negative_binomial",
            _negative_binomial,
            valid=lambda xp, y, alpha: (y >= 0) & (alpha > 0),
            distribution="negative_binomial",
            read=lambda xp, n, p: (xp.log(n) - xp.logit(p), {"alpha": n}),
        ),
        Family(
            "gamma",
            _gamma,
            valid=lambda xp, y, alpha: (y > 0) & (alpha > 0),
            distribution="gamma",
            read=lambda xp, shape, scale: (xp.log(scale) + xp.log(shape), {"alpha": shape}),
        ),
        Family(
            "exponential",
            _exponential,
            valid=lambda xp, y: y >= 0,
            distribution="exponential",
            read=lambda xp, scale: (xp.log(scale), {}),
        ),
        Family(
            "ordinal",
            _ordinal,
            valid=lambda xp, y, cutpoints: (
                (y >= 0)
                & (y <= cutpoints.shape[-1])
                & (cutpoints[..., 1:] >= cutpoints[..., :-1]).all()
            ),
            distribution="categorical",
            read=_read_ordinal,
        ),
    )
}
