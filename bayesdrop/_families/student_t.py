"""Measurements with outliers: y is h plus σ times a Student-t variable of ν degrees of freedom."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Family, Parameter
from bayesdrop._families.response import IDENTITY, REAL, Response


def _log_density(xp: Any, y: Any, h: Any, sigma: Any, nu: Any) -> Any:
    constant = xp.gammaln((nu + 1) / 2) - xp.gammaln(nu / 2) - xp.log(math.pi * nu) / 2
    return constant - xp.log(sigma) - (nu + 1) / 2 * xp.log1p(((y - h) / sigma) ** 2 / nu)


def _median(response: Response) -> float:
    return response.median(response.y - response.offset)


# Outliers make a second mode, in which σ is wide enough to hold them. A start at the median, with
# its absolute deviation and a Cauchy's tails, withstands up to half the rows.
class _Sigma(Parameter):
    def start(self, response: Response) -> tuple[NDArray, NDArray]:
        deviation = response.median(np.abs(response.y - response.offset - _median(response)))
        return np.log([deviation or response.spread]), super().start(response)[1]


class _Nu(Parameter):
    def start(self, response: Response) -> tuple[NDArray, NDArray]:
        return np.zeros(1), super().start(response)[1]


FAMILY = Family(
    "student_t",
    REAL,
    IDENTITY,
    log_density=_log_density,
    draw=lambda rng, mu, sigma, nu: mu + sigma * rng.standard_t(nu + 0 * mu),
    observe=lambda pm, h, sigma, nu, **data: pm.StudentT("y", nu=nu, mu=h, sigma=sigma, **data),
    parameters=lambda response: [
        _Sigma("sigma", math.log(response.spread)),
        _Nu("nu", math.log(8), sd=1),
    ],
    start=_median,
    width=lambda sigma, nu: sigma,
)
