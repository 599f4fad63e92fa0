"""A family's log-likelihood averaged over masks, E log q(yᵢ | hᵢ), and its gradient.

`expected_loglik` is the one way in: no fit looks at how a family's expectation is computed.

With a huge count or dispersion, the parts of a closed form are far larger than their sum, and
rounding would swamp it. So it is then computed as

    E log q(y | h) = log q(y | μ) + Σ weight · gap,      gap = E curve(h) − curve(μ).

The first part keeps its digits. Every weight is negative and every gap positive, so none cancel.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesdrop._families.family import FAMILIES, Curve, Expansion, Expected, Family
from bayesdrop._families.formulas import NUMPY, by_complex_step
from bayesdrop._families.smooth import expected_by_quadrature
from bayesdrop._families.softmax import expected_log_softmax, rough_log_softmax
from bayesdrop._kernel import numba as kernel
from bayesdrop._kernel.terms import Terms

# Rows that weigh more than this need the digits that only a curve's gap keeps.
_HEAVY = 16.0


class _CurveMean(NamedTuple):
    """The mean or the gap of a curve's shape, with its slope in the shape's argument."""

    value: Any
    slope: Any
    bend: Any  # the mean of the shape's second derivative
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
    variance: np.ndarray | None = None,
    gaussian: bool = False,
    rough: bool = False,
    gradient: bool = True,
) -> Expected:
    """Average the log-likelihood over the masks of `terms`, whose weights are `w`.

    Without `terms` this is the plain log-likelihood at the test-stage predictor `mu`. With
    `gaussian` each predictor is replaced by a normal variable of the same mean and variance,
    and with `rough` several classes' predictors by independent ones. A `variance` adds normal
    noise to each of `mu`, which is averaged over too.
    Without `gradient`, only ``rows`` can be relied on. `y` and `params` must be in their
    domains.
    """
    family = FAMILIES[family] if isinstance(family, str) else family
    y, mu = np.asarray(y, dtype=float), np.asarray(mu, dtype=float)
    w = np.zeros(0) if w is None else np.asarray(w, dtype=float)
    counts = np.ones_like(mu) if row_weights is None else row_weights
    terms = terms if terms is not None and terms.matrix.shape[1] else None
    if family.per_class and rough and terms is not None:
        return rough_log_softmax(y, mu, terms, w, counts)
    if family.per_class:
        return expected_log_softmax(y, mu, terms, w, counts, variance)
    if family.expand is None:
        return expected_by_quadrature(
            family, y, mu, params, terms, w, counts, variance, gaussian, gradient
        )
    expansion = family.expand(NUMPY, y, **params)
    is_noisy = terms is not None or variance is not None
    by_gaps = not is_noisy or expansion.constant is None or counts.max(initial=0) > _HEAVY

    def base(params: Mapping[str, Any], expansion: Expansion) -> Any:
        if by_gaps:
            return family.log_density(NUMPY, y, mu, **params)
        return expansion.constant + expansion.slope * mu

    rows, d_mu = base(params, expansion), expansion.slope
    curvature, means = np.zeros_like(mu), []
    for curve in expansion.curves:
        centre = curve.sign * mu + curve.shift
        slope, bend = _derivatives(curve.shape, centre) if by_gaps else (0.0, 0.0)
        mean = _CurveMean(0.0, 0.0, bend)
        if is_noisy:
            sizes, added = counts * curve.weight, 0.0 if variance is None else variance
            mean = _mean(curve, centre, added, terms, w, sizes, gradient, gaussian, by_gaps)
        rows = rows + curve.weight * mean.value
        d_mu = d_mu + curve.weight * curve.sign * (slope + mean.slope)
        curvature -= curve.weight * mean.bend
        means.append(mean)

    def change(stepped: Mapping[str, Any]) -> float:
        moved = family.expand(NUMPY, y, **stepped)
        total = np.imag(base(stepped, moved))
        for curve, mean in zip(moved.curves, means, strict=True):
            total = total + np.imag(curve.weight) * mean.value
            total = total + np.real(curve.weight) * np.imag(curve.shift) * mean.slope
        return counts @ total

    d_params = by_complex_step(params, change) if gradient else {}
    d_w = sum((mean.d_w for mean in means), np.zeros_like(w))
    return Expected(rows, d_mu, curvature, d_w, d_params, sum(mean.capped for mean in means))


def _derivatives(shape: str, x: np.ndarray) -> tuple[Any, Any]:
    if shape == "square":
        return 2 * x, 2.0
    if shape == "exp":
        return (np.exp(x),) * 2
    slope = special.expit(x)
    return slope, slope * special.expit(-x)


def _mean(
    curve: Curve,
    centre: np.ndarray,
    variance: Any,
    terms: Terms | None,
    w: np.ndarray,
    sizes: np.ndarray,
    gradient: bool,
    gaussian: bool,
    as_gap: bool,
) -> _CurveMean:
    name = f"{curve.shape}_gap" if as_gap else curve.shape
    # A row of weight 0 is held out, and its value is still read.
    needed = np.maximum(np.abs(sizes), np.abs(curve.weight)) if as_gap else 1.0
    if terms is not None and curve.shape != "square" and not gaussian:
        weights, row_weights = curve.sign * terms.weights(w), sizes if gradient else None
        found = kernel.evaluate(name, terms.layout, centre, variance, weights, row_weights, needed)
        d_w = curve.sign * terms.pull_back(found.d_w)
        return _CurveMean(found.value, found.d_mu, 2 * found.d_variance, d_w, found.capped)
    variance = variance if terms is None else variance + terms.variance(w)
    if curve.shape == "square":
        mean = _CurveMean(variance, 0.0, np.full_like(centre, 2.0))
    else:
        no_terms = kernel.Layout.empty(len(centre))
        found = kernel.evaluate(name, no_terms, centre, variance, np.empty(0), None, needed)
        mean = _CurveMean(found.value, found.d_mu, 2 * found.d_variance, capped=found.capped)
    if terms is None or not gradient:
        return mean
    return mean._replace(d_w=terms.variance_gradient(w, sizes * mean.bend / 2))
