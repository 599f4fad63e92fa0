"""Measurements with outliers: y is h plus σ times a Student-t variable of ν degrees of freedom."""

import math
from typing import Any

from bayesdrop._families.family import Family, Parameter
from bayesdrop._families.response import IDENTITY, REAL, Response


def _log_density(xp: Any, y: Any, h: Any, sigma: Any, nu: Any) -> Any:
    constant = xp.gammaln((nu + 1) / 2) - xp.gammaln(nu / 2) - xp.log(math.pi * nu) / 2
    return constant - xp.log(sigma) - (nu + 1) / 2 * xp.log1p(((y - h) / sigma) ** 2 / nu)


def _median(response: Response) -> float:
    return response.median(response.y - response.offset)


def _parameters(response: Response) -> list[Parameter]:
    # Outliers make a second mode, in which σ is wide enough to hold them. A start at the median,
    # with its absolute deviation and a Cauchy's tails, withstands up to half the rows.
    deviation = response.median(abs(response.y - response.offset - _median(response)))
    guess = math.log(deviation or response.spread)
    sigma = Parameter("sigma", math.log(response.spread), guess=guess)
    return [sigma, Parameter("nu", math.log(8), sd=1, guess=0.0)]


FAMILY = Family(
    "student_t",
    REAL,
    IDENTITY,
    log_density=_log_density,
    draw=lambda rng, mu, sigma, nu: mu + sigma * rng.standard_t(nu + 0 * mu),
    observe=lambda pm, h, sigma, nu, **data: pm.StudentT("y", nu=nu, mu=h, sigma=sigma, **data),
    parameters=_parameters,
    start=_median,
    width=lambda sigma, nu: sigma,
)
