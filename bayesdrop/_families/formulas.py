"""What the families' formulas are written with: NumPy's namespace, and stable log probabilities."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

# An imaginary step this small gives a derivative to machine precision.
COMPLEX_STEP = 1e-30
# Parameters that describe the data, and so have no gradient.
_FIXED = ("trials",)


def by_complex_step(params: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """The gradient of a family's own formula, so that none needs a twin.

    `change` gives the imaginary part of the formula, at parameters of which one has been stepped.
    """
    gradient = {name: np.empty(np.shape(params[name])) for name in params if name not in _FIXED}
    for name, result in gradient.items():
        for index in np.ndindex(result.shape):
            stepped = {**params, name: np.array(params[name], dtype=complex)}
            stepped[name][index] += 1j * COMPLEX_STEP
            result[index] = change(stepped) / COMPLEX_STEP
    return gradient


def _softplus(x: Any) -> Any:
    positive = x > 0
    return np.where(positive, x, 0) + special.log1p(np.exp(np.where(positive, -x, x)))


# Each function keeps its digits on complex numbers too, which NumPy's own `log1p` does not.
NUMPY = SimpleNamespace(
    clip=np.clip,
    exp=np.exp,
    expm1=special.expm1,
    log1p=special.log1p,
    softplus=_softplus,
    gammaln=special.loggamma,
    log=np.log,
    log_ndtr=special.log_ndtr,
    pick=lambda values, index: np.asarray(values)[index],
    where=np.where,
)


def _stirling(xp: Any, x: Any) -> Any:
    """log x! − x log x + x for x > 0, which stays small."""
    is_small = x < 1000
    small, large = xp.where(is_small, x, 1.0), xp.where(is_small, 1000.0, x)
    direct = xp.gammaln(small + 1) - small * xp.log(small) + small
    return xp.where(is_small, direct, xp.log(2 * math.pi * large) / 2 + 1 / (12 * large))


def log_poisson(xp: Any, x: Any, log_ratio: Any) -> Any:
    """The log Poisson probability of x > 0 at the mean x · exp(`log_ratio`) (Loader, 2000)."""
    return -_stirling(xp, x) - x * (xp.expm1(log_ratio) - log_ratio)


def log_binomial(xp: Any, successes: Any, failures: Any, h: Any) -> Any:
    """Two Poisson counts given their sum, with the log odds h."""
    both = (successes > 0) & (failures > 0)
    a, b = xp.where(both, successes, 1.0), xp.where(both, failures, 1.0)
    inside = xp.where(both, h, 0.0)
    mixed = _stirling(xp, a + b) + log_poisson(xp, a, xp.log1p(b / a) - xp.softplus(-inside))
    mixed += log_poisson(xp, b, xp.log1p(a / b) - xp.softplus(inside))
    one_sided = -(successes + failures) * xp.softplus(xp.where(successes > 0, -h, h))
    return xp.where(both, mixed, one_sided)
