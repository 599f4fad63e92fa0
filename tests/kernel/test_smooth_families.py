"""The families with no closed form, against enumeration of SciPy's densities."""

import numpy as np
import pytest
from scipy import special, stats

from bayesdrop._families.family import FAMILIES
from bayesdrop._families.likelihood import expected_loglik
from bayesdrop._kernel.terms import Terms
from tests.graph.test_quadrature import BINARY, COUNTS, REAL, ROWS, log_beta, log_zip
from tests.oracles import all_masks, normal_expectation, numerical_gradient

SMOOTH = {
    "student_t": (
        lambda y, h, sigma, nu: stats.t.logpdf(y, nu, h, sigma),
        REAL,
        {"sigma": 0.7, "nu": 3.0},
    ),
    "probit": (lambda y, h: stats.norm.logcdf((2 * y - 1) * h), BINARY, {}),
    "beta": (lambda y, h, kappa: log_beta(y, h, kappa / 8), special.expit(REAL), {"kappa": 6.0}),
    "zero_inflated_poisson": (log_zip, COUNTS, {"psi": 0.6}),
}


def test_every_such_family_is_here():
    assert set(SMOOTH) == {k for k, f in FAMILIES.items() if not (f.expand or f.per_class)}


@pytest.mark.parametrize("noise", ["none", "masks", "gaussian"])
@pytest.mark.parametrize("family", SMOOTH)
def test_value_and_derivatives(family, noise):
    density, y, params = SMOOTH[family]
    rng, rate = np.random.default_rng(0), 0.3
    X, counts = rng.normal(size=(ROWS, 8)), rng.random(ROWS)
    mu, w = rng.normal(size=ROWS), 0.3 * rng.normal(size=8)
    masks, chances = all_masks([0 if noise == "none" else rate] * 8)

    given = list(params.values())

    def rows(mu=mu, w=w, values=given):
        if noise == "gaussian":
            sd = np.sqrt(X**2 @ w**2 * rate / (1 - rate))
            return normal_expectation(lambda h: density(y, h, *values), mu, sd)
        return chances @ density(y, mu + (masks / (chances @ masks) - 1) @ (X * w).T, *values)

    terms = None if noise == "none" else Terms.build(X, rate)
    how = {"row_weights": counts, "gaussian": noise == "gaussian"}
    found = expected_loglik(family, y, mu, params, terms, w, **how)
    wanted = {
        "rows": rows(),
        "d_mu": numerical_gradient(lambda t: rows(mu + t), 0.0),
        "curvature": (2 * rows() - rows(mu + 1e-3) - rows(mu - 1e-3)) / 1e-6,
        "d_w": numerical_gradient(lambda w: counts @ rows(w=w), w),
    }
    for (name, values), tolerance in zip(wanted.items(), (1e-6, 1e-5, 1e-4, 1e-5), strict=True):
        np.testing.assert_allclose(getattr(found, name), values, atol=tolerance, rtol=tolerance)
    if params:
        slopes = numerical_gradient(lambda v: counts @ rows(values=v), given)
        np.testing.assert_allclose([found.d_params[k] for k in params], slopes, atol=1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_units_of_y_do_not_matter(unit):
    X, w = np.random.default_rng(0).normal(size=(ROWS, 8)), np.full(8, 0.3)
    plain, scaled = (
        expected_loglik(
            "student_t", u * REAL, X @ w * u, {"sigma": u, "nu": 3.0}, Terms.build(X, 0.3), u * w
        )
        for u in (1, unit)
    )
    np.testing.assert_allclose(
        scaled.rows + np.log(unit), plain.rows, atol=1e-6 * abs(np.log(unit))
    )
    np.testing.assert_allclose(scaled.d_w * unit, plain.d_w, atol=1e-5)
