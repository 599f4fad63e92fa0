"""Measurements with outliers: y is h plus σ times a Student-t variable of ν degrees of freedom."""

import math
from typing import Any

import numpy as np

from bayesdrop._families.family import Family, Parameter
from bayesdrop._families.response import IDENTITY, REAL, Response
from bayesdrop._numerics.rounding import grid_step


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
    floors = {"sigma": 0.0, "nu": 0.0, **response.floors}
    sigma = Parameter("sigma", math.log(response.spread), guess=guess, floor=floors["sigma"])
    return [sigma, Parameter("nu", math.log(8), sd=1, guess=0.0, floor=floors["nu"])]


def _floors(response: Response) -> dict[str, float]:
    """If a share t of the rows lie on the fit exactly, the likelihood has no bound as σ → 0,
    unless ν > t/(1 − t) (Fernández and Steel 1999). So ν stays above twice that, for the commonest
    value. Rounded values may tie about any fit, so σ stays above the rounding's own sd too.
    """
    values, codes = np.unique(response.y, return_inverse=True)
    _, ties = np.unique(response.y - response.offset, return_inverse=True)
    totals = np.bincount(ties, response.weights)
    repeats = np.bincount(codes, np.maximum(response.weights, 1) if response.are_counts else None)
    if len(totals) == 1 or repeats.max() < 2:
        return {}
    others = np.sort(totals)[:-1].sum()
    return {"sigma": grid_step(values) / math.sqrt(12), "nu": float(2 * totals.max() / others)}


FAMILY = Family(
    "student_t",
    REAL,
    IDENTITY,
    log_density=_log_density,
    draw=lambda rng, mu, sigma, nu: mu + sigma * rng.standard_t(nu + 0 * mu),
    observe=lambda pm, h, sigma, nu, **data: pm.StudentT("y", nu=nu, mu=h, sigma=sigma, **data),
    parameters=_parameters,
    floors=_floors,
    start=_median,
    width=lambda sigma, nu: sigma,
)
