"""A family's expected log-likelihood and its gradient, on NumPy arrays."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesdrop._numerics import kernel
from bayesdrop._numerics.families import FAMILIES, Curve, Expansion, Family
from bayesdrop._numerics.terms import Terms

NUMPY = SimpleNamespace(
    clip=np.clip,
    expm1=np.expm1,
    gammaln=special.loggamma,
    log=np.log,
    pick=lambda values, index: np.asarray(values)[index],
    where=np.where,
)

# Parameters that describe the data, and so have no gradient.
_FIXED = ("trials",)
# An imaginary step this small gives a derivative to machine precision.
_COMPLEX_STEP = 1e-30


class Expected(NamedTuple):
    """E log q(yᵢ | hᵢ) by row, and the gradient of its weighted sum."""

    rows: np.ndarray
    d_mu: np.ndarray  # by row, unweighted
    curvature: np.ndarray  # −∂²/∂μ² by row, unweighted
    d_w: np.ndarray  # through the dropout terms only, not through μ
    d_params: dict[str, np.ndarray]
    capped: int  # how many rows were past the kernel's cost cap


class _CurveMean(NamedTuple):
    """The mean of a curve's shape, with its derivatives in the shape's argument."""

    value: np.ndarray
    slope: np.ndarray
    bend: np.ndarray
    d_w: Any = 0.0
    capped: int = 0


def expected_loglik(
    family: str | Family,
    y: np.ndarray,
    mu: np.ndarray,
    params: Mapping[str, Any],
    terms: Terms | None = None,
    w: np.ndarray | None = None,
    *,
    row_weights: np.ndarray | None = None,
    gaussian: bool = False,
    gradient: bool = True,
) -> Expected:
    """Average the log-likelihood over the masks of `terms`, whose weights are `w`.

    Without `terms` this is the plain log-likelihood at the test-stage predictor `mu`. With
    `gaussian` each predictor is replaced by a normal variable, as in (10). Without `gradient`,
    ``d_w`` and ``d_params`` are skipped. `y` and `params` must be in their domains.
    """
    family = FAMILIES[family] if isinstance(family, str) else family
    y, mu = np.asarray(y, dtype=float), np.asarray(mu, dtype=float)
    w = np.zeros(0) if w is None else np.asarray(w, dtype=float)
    counts = np.ones_like(mu) if row_weights is None else row_weights
    expansion = family.expand(NUMPY, y, **params)
    means = [
        _mean(curve, mu, terms, w, counts if gradient else None, gaussian)
        for curve in expansion.curves
    ]
    pairs = list(zip(expansion.curves, means, strict=True))
    return Expected(
        rows=expansion.constant + expansion.slope * mu + sum(c.weight * m.value for c, m in pairs),
        d_mu=sum((c.weight * c.sign * m.slope for c, m in pairs), expansion.slope),
        curvature=sum((-c.weight * m.bend for c, m in pairs), np.zeros_like(mu)),
        d_w=sum((m.d_w for m in means), np.zeros_like(w)),
        d_params={
            name: _parameter_gradient(family, y, mu, params, name, means, counts)
            for name in params
            if gradient and name not in _FIXED
        },
        capped=sum(m.capped for m in means),
    )


def _mean(
    curve: Curve,
    mu: np.ndarray,
    terms: Terms | None,
    w: np.ndarray,
    counts: np.ndarray | None,
    gaussian: bool,
) -> _CurveMean:
    centre = curve.sign * mu + curve.shift
    if terms is None or terms.matrix.shape[1] == 0:
        return _normal_mean(curve.shape, centre, None)
    row_weights = None if counts is None else counts * curve.weight
    if gaussian or curve.shape == "square":
        mean = _normal_mean(curve.shape, centre, terms.variance(w))
        if row_weights is None:
            return mean
        return mean._replace(d_w=terms.variance_gradient(w, 0.5 * row_weights * mean.bend))
    found = kernel.evaluate(
        curve.shape, terms.layout, centre, 0.0, curve.sign * terms.weights(w), row_weights
    )
    d_w = curve.sign * terms.pull_back(found.d_w)
    return _CurveMean(found.value, found.d_mu, 2 * found.d_variance, d_w, found.capped)


def _normal_mean(shape: str, centre: np.ndarray, variance: np.ndarray | None) -> _CurveMean:
    """A curve's mean under N(centre, variance), or its value at `centre` without a variance."""
    spread = 0.0 if variance is None else variance
    if shape == "square":
        return _CurveMean(centre**2 + spread, 2 * centre, np.full_like(centre, 2.0))
    if shape == "exp":
        value = np.exp(centre + spread / 2)
        return _CurveMean(value, value, value)
    if variance is None:
        slope = special.expit(centre)
        return _CurveMean(np.logaddexp(0, centre), slope, slope * special.expit(-centre))
    no_terms = kernel.Layout.of(np.empty((len(centre), 0)), np.empty(0))
    found = kernel.evaluate(shape, no_terms, centre, variance, np.empty(0))
    return _CurveMean(found.value, found.d_mu, 2 * found.d_variance, capped=found.capped)


def _parameter_gradient(
    family: Family,
    y: np.ndarray,
    mu: np.ndarray,
    params: Mapping[str, Any],
    name: str,
    means: list[_CurveMean],
    counts: np.ndarray,
) -> np.ndarray:
    """Differentiate the family's own formula by a complex step, so that none needs a twin."""
    value = np.asarray(params[name], dtype=float)
    gradient = np.empty_like(value)
    for index in np.ndindex(value.shape):
        stepped = value.astype(complex)
        stepped[index] += 1j * _COMPLEX_STEP
        moved: Expansion = family.expand(NUMPY, y, **{**params, name: stepped})
        change = np.imag(moved.constant) + np.imag(moved.slope) * mu
        for curve, mean in zip(moved.curves, means, strict=True):
            change += np.imag(curve.weight) * mean.value
            change += np.real(curve.weight) * np.imag(curve.shift) * mean.slope
        gradient[index] = counts @ change / _COMPLEX_STEP
    return gradient
