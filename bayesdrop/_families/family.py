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
    """log q(y | h) = constant + slope · h + Σ curves.

    With large counts these parts are far larger than their sum, so E log q is computed as
    log q(y | μ) + Σ weight · gap, where a curve's gap is its mean less its value at μ. A family
    whose weights are at most 1 gives its `constant`, and is computed as written, which is faster.
    """

    slope: Any
    curves: Sequence[Curve]
    constant: Any = None


@dataclass(frozen=True)
class Family:
    """A likelihood's formula, and how to read it off PyMC's random variable."""

    name: str
    # (xp, y, h, **params) -> log q(y | h), in a form that keeps its digits
    log_density: Callable[..., Any]
    # (xp, y, **params) -> Expansion
    expand: Callable[..., Expansion]
    # (xp, y, **params) -> whether y and the parameters are in their domains
    valid: Callable[..., Any]
    # The name of PyMC's random Op, and (xp, *its parameters) -> (h, params)
    distribution: str
    read: Callable[..., tuple[Any, dict[str, Any]]]


def _stirling(xp: Any, x: Any) -> Any:
    """log x! − x log x + x for x > 0, which stays small."""
    is_small = x < 1000
    small, large = xp.where(is_small, x, 1.0), xp.where(is_small, 1000.0, x)
    direct = xp.gammaln(small + 1) - small * xp.log(small) + small
    return xp.where(is_small, direct, xp.log(2 * math.pi * large) / 2 + 1 / (12 * large))


def _log_poisson(xp: Any, x: Any, log_ratio: Any) -> Any:
    """The log Poisson probability of x > 0 at the mean x · exp(`log_ratio`) (Loader, 2000)."""
    return -_stirling(xp, x) - x * (xp.expm1(log_ratio) - log_ratio)


def _log_binomial(xp: Any, successes: Any, failures: Any, h: Any) -> Any:
    """Two Poisson counts given their sum, with the log odds h."""
    both = (successes > 0) & (failures > 0)
    a, b = xp.where(both, successes, 1.0), xp.where(both, failures, 1.0)
    inside = xp.where(both, h, 0.0)
    mixed = _stirling(xp, a + b) + _log_poisson(xp, a, xp.log1p(b / a) - xp.softplus(-inside))
    mixed += _log_poisson(xp, b, xp.log1p(a / b) - xp.softplus(inside))
    one_sided = -(successes + failures) * xp.softplus(xp.where(successes > 0, -h, h))
    return xp.where(both, mixed, one_sided)


def _poisson(xp: Any, y: Any, h: Any) -> Any:
    count = xp.where(y > 0, y, 1.0)
    return xp.where(y > 0, _log_poisson(xp, count, h - xp.log(count)), -xp.exp(h))


def _negative_binomial(xp: Any, y: Any, h: Any, alpha: Any) -> Any:
    return _log_binomial(xp, y, alpha, h - xp.log(alpha)) - xp.log1p(y / alpha)


def _gamma(xp: Any, y: Any, h: Any, alpha: Any) -> Any:
    return _log_poisson(xp, alpha, xp.log(y) - h) + xp.log(alpha) - xp.log(y)


def _ordinal(xp: Any, y: Any, h: Any, cutpoints: Any) -> Any:
    _, curves, constant = _expand_ordinal(xp, y, cutpoints)
    return constant + sum(c.weight * xp.softplus(c.sign * h + c.shift) for c in curves)


def _expand_ordinal(xp: Any, y: Any, cutpoints: Any) -> Expansion:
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


def _read_ordinal(xp: Any, p: Any) -> tuple[Any, dict[str, Any]]:
    h, cutpoints = xp.cumulative_logit(p)
    return h, {"cutpoints": cutpoints}


FAMILIES = {
    family.name: family
    for family in (
        Family(
            "normal",
            lambda xp, y, h, sigma: (
                -(((y - h) / sigma) ** 2 + math.log(2 * math.pi)) / 2 - xp.log(sigma)
            ),
            lambda xp, y, sigma: Expansion(0.0, [Curve("square", -0.5 / sigma**2, shift=-y)]),
            valid=lambda xp, y, sigma: sigma > 0,
            distribution="normal",
            read=lambda xp, mu, sigma: (mu, {"sigma": sigma}),
        ),
        Family(
            "bernoulli",
            lambda xp, y, h: -xp.softplus((1 - 2 * y) * h),
            lambda xp, y: Expansion(y, [Curve("softplus", -1.0)], constant=0.0),
            valid=lambda xp, y: (y >= 0) & (y <= 1),
            distribution="bernoulli",
            read=lambda xp, p: (xp.logit(p), {}),
        ),
        Family(
            "binomial",
            lambda xp, y, h, trials: _log_binomial(xp, y, trials - y, h),
            lambda xp, y, trials: Expansion(y, [Curve("softplus", -1.0 * trials)]),
            valid=lambda xp, y, trials: (y >= 0) & (y <= trials),
            distribution="binomial",
            read=lambda xp, n, p: (xp.logit(p), {"trials": n}),
        ),
        Family(
            "poisson",
            _poisson,
            lambda xp, y: Expansion(y, [Curve("exp", -1.0)]),
            valid=lambda xp, y: y >= 0,
            distribution="poisson",
            read=lambda xp, mu: (xp.log(mu), {}),
        ),
        Family(
            "negative_binomial",
            _negative_binomial,
            lambda xp, y, alpha: Expansion(y, [Curve("softplus", -(y + alpha), -xp.log(alpha))]),
            valid=lambda xp, y, alpha: (y >= 0) & (alpha > 0),
            distribution="negative_binomial",
            read=lambda xp, n, p: (xp.log(n) - xp.logit(p), {"alpha": n}),
        ),
        Family(
            "gamma",
            _gamma,
            lambda xp, y, alpha: Expansion(-alpha, [Curve("exp", -alpha, xp.log(y), sign=-1)]),
            valid=lambda xp, y, alpha: (y > 0) & (alpha > 0),
            distribution="gamma",
            read=lambda xp, shape, scale: (xp.log(scale) + xp.log(shape), {"alpha": shape}),
        ),
        Family(
            "exponential",
            lambda xp, y, h: -h - y * xp.exp(-h),
            lambda xp, y: Expansion(-1.0, [Curve("exp", -y, sign=-1)]),
            valid=lambda xp, y: y >= 0,
            distribution="exponential",
            read=lambda xp, scale: (xp.log(scale), {}),
        ),
        Family(
            "ordinal",
            _ordinal,
            _expand_ordinal,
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
