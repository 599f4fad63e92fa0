"""What a setting comes to on given data: a rate and a prior sd for every coefficient."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Family
from bayesdrop._families.response import Response
from bayesdrop._numerics.rounding import are_whole
from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.mode import fit_mode
from bayesdrop._regression.fitting.point_fit import LARGEST_SCALE, fit_point
from bayesdrop._regression.fitting.sparse_prior import HeavyTailed, information, plain_likelihood
from bayesdrop._regression.model.blocks import Predictor
from bayesdrop._regression.model.problem import CONJUGATE_SCALE, DEFAULT_SCALE, Problem, Shrinkage
from bayesdrop._regression.model.setting import Setting


def pose(family: Family, response: Response, predictor: Predictor, stress: Any = 1.0) -> Problem:
    """The problem, with the scale of its default prior. `stress` is a factor of each row's weight
    that says how much the row matters, and not how often it was seen.

    The conjugate family's prior is a multiple of σ, which is far too narrow where the signal or
    the groups' spread dwarfs σ. So the multiple is raised until the prior sd is 2.5 sd(y).
    """
    design = predictor.design(response.weights)
    one_row = stress * _one_row(design, response.weights / stress)
    if family.conjugate and any(len(f.labels) == len(one_row) for f in predictor.factors):
        # Such a factor cannot be told from the noise, so σ would sink, and w's prior with it.
        alone = pose(family, response, Predictor(predictor.features, (), predictor.offset))
        error = Conjugate(alone, shrinkage_of(alone, Setting())).typical_error()
        response = replace(
            response, sigma_floor=max(error / response.spread / 2, Response.sigma_floor)
        )
    scale = CONJUGATE_SCALE if family.conjugate else DEFAULT_SCALE
    problem, last = Problem(family, response, predictor, design, scale, one_row), 0.0
    while family.conjugate and len(problem.units) < len(one_row) and problem.scale > 1.1 * last:
        last, plain = problem.scale, shrinkage_of(problem, Setting())
        plain = problem.with_scales(plain, [min(last, LARGEST_SCALE)] * len(predictor.factors))
        sigma = Conjugate(problem, plain).typical_error() / response.spread
        if sigma < Response.sigma_floor:  # Least squares leaves no residual, so no σ to go by.
            problem.scale = scale
            break
        problem.scale = max(float(f"{DEFAULT_SCALE / sigma:.6g}"), last)
    return problem


def shrinkage_of(problem: Problem, setting: Setting, relative: Any = None) -> Shrinkage:
    """Under the sparse prior, `relative` are its fitted sds; by default those of all the rows."""
    features, own = problem.predictor.features, problem.predictor.places[0]
    if setting.prior == "sparse" and relative is None:
        law = heavy_tailed(problem, setting)()
        relative = law.relative(fit_mode(law).point)
    width = setting.width * (1.0 if relative is None else relative)
    if setting.own_units:
        width = width * features.design.scale / np.sqrt(np.mean(problem.units**2))
    free = 1 - problem.between_groups(setting.spared_factors)
    free[list(features.never_drop)] = 0.0
    prior_sd = problem.default_sd(setting.prior_scale)
    prior_sd[own] *= width**free
    if problem.family.conjugate:
        # Or centred columns would take over from the intercept, and flatter held-out rows.
        scale = problem.scale if setting.prior_scale is None else CONJUGATE_SCALE
        prior_sd[0] = max(prior_sd[0], 10 * scale * setting.width)
    by_factor = (np.full(len(f.labels), setting.rate_of(f.name)) for f in problem.predictor.factors)
    return Shrinkage(np.concatenate([setting.rate * free, *by_factor]), prior_sd)


def heavy_tailed(problem: Problem, setting: Setting) -> partial[HeavyTailed]:
    """The density under the sparse prior's law, as a function of the rows' weights."""
    plain = replace(setting, prior="normal", width=setting.sparse_width, rate=0, group_rates=())
    start = shrinkage_of(problem, plain)
    if problem.predictor.factors:
        start = problem.with_scales(start, fit_point(problem, start).scales)
    return partial(HeavyTailed, plain_likelihood(problem), start, information(problem))


def narrow_width(problem: Problem) -> float:
    """A power of 4 at which the prior sd is about a standard error, so that it surely matters."""
    sd = problem.default_sd(None)[problem.predictor.places[0]]
    return 4.0 ** -round(np.log2(2 * np.max(information(problem) * sd**2)) / 4)


def _one_row(design: Design, weights: NDArray) -> NDArray:
    """How much of each row's weight stands for one observation.

    In a table of counts the same X recurs with other responses, and each unit of weight is an
    observation. A row whose X is unique is one observation, however much it weighs, and so is
    every row if the weights are not counts.
    """
    if weights.max() <= 1 or not are_whole(weights):
        return weights
    mixture = np.random.default_rng(0).uniform(1, 2, design.shape[1]) / design.scale
    order = np.argsort(keys := design.dot(np.r_[0.0, mixture]))
    is_same = np.isclose(keys[order][1:], keys[order][:-1], 1e-12, 1e-12)
    recurs = np.empty(len(keys), bool)
    recurs[order] = np.r_[is_same, False] | np.r_[False, is_same]
    return np.where(recurs, np.minimum(weights, 1.0), weights)
