"""The expectation of a family with no closed form, by quadrature of its log density."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Expected, Family
from bayesdrop._families.formulas import COMPLEX_STEP, NUMPY, by_complex_step
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.quadrature import CompiledNoise, expect
from bayesdrop._kernel.terms import Terms

_CURVATURE_STEP = 1e-4


def expected_by_quadrature(
    family: Family,
    y: NDArray,
    mu: NDArray,
    params: Mapping[str, Any],
    terms: Terms | None,
    w: NDArray,
    counts: NDArray,
    variance: NDArray | None,
    gaussian: bool,
    gradient: bool,
) -> Expected:
    """As `likelihood.expected_loglik`. Without `gradient` it finds the rows' values alone."""
    unit = float(family.width(**params))
    d_params = by_complex_step(params, lambda stepped: 0.0) if gradient else {}

    def g(rows: Any, h: NDArray, params: Mapping[str, Any] = params) -> NDArray:
        by_row = {"trials": params["trials"][rows, None]} if family.takes_trials else {}
        return family.log_density(NUMPY, y[rows, None], unit * h, **{**params, **by_row})

    def visit(rows: Any, rule: Any, h: NDArray) -> None:
        mean = partial(np.einsum, "r,rk,rk->", counts[rows], rule)
        for name, d in by_complex_step(params, lambda at: mean(g(rows, h, at).imag)).items():
            d_params[name] += d

    if terms is None and variance is None:
        h, every = mu[:, None] / unit, slice(None)
        slopes = np.zeros((len(mu), 3))
        if gradient:
            visit(every, np.ones_like(h), h)
            beside = h + _CURVATURE_STEP * np.array([-1, 0, 1]) + 1j * COMPLEX_STEP
            slopes = g(every, beside).imag / (COMPLEX_STEP * unit)
        curvature = (slopes[:, 0] - slopes[:, 2]) / (2 * _CURVATURE_STEP * unit)
        return Expected(g(every, h)[:, 0], slopes[:, 1], curvature, 0 * w, d_params, 0)

    variance = np.zeros(len(mu)) if variance is None else variance
    if terms is None or gaussian:
        variance = variance if terms is None else variance + terms.variance(w)
        noise = variance / unit**2, np.empty(0), Layout.empty(len(mu))
    else:
        noise = variance / unit**2, terms.weights(w) / unit, terms.layout
    wanted = (counts, visit if d_params else None) if gradient else ()
    found = expect(g, [CompiledNoise(mu / unit, *noise)], *wanted)
    [(d_mu, d_variance, d_w)] = found.slopes
    d_variance = d_variance / unit**2
    if terms is None:
        d_w = 0 * w
    elif gaussian:
        d_w = terms.variance_gradient(w, counts * d_variance)
    else:
        d_w = terms.pull_back(d_w) / unit
    # A normal variance spreads h, so its derivative is half the mean second derivative.
    return Expected(found.value, d_mu / unit, -2 * d_variance, d_w, d_params, found.inexact.sum())
