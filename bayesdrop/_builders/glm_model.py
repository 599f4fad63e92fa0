"""A GLM as a generative PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
from scipy import sparse

from bayesdrop._builders.glm_transforms import PartlyCentred, Standardised, Whitened
from bayesdrop._graph.node import Dropout
from bayesdrop._regression.curvature import Curvature
from bayesdrop._regression.precision import Tall
from bayesdrop._regression.problem import (
    LOG_ALPHA_SD,
    LOG_GAP_SD,
    LOG_LINKED,
    SIGMA_SHAPE,
    Problem,
    Setting,
)

_WIDEST_WHITENED = 400


def build_model(
    problem: Problem,
    setting: Setting,
    coords: dict[str, Any],
    groups: np.ndarray | None,
    group_rate: float,
) -> pm.Model:
    design, rows = problem.design, len(problem.y)
    by_class = ("class",) if problem.family == "categorical" else ()
    prior_sd = problem.prior_sd(setting)[1:]
    with pm.Model(coords=coords | {"obs": range(rows)}) as model:
        sigma = _noise_scale(problem) if problem.family == "normal" else 1.0
        w = pm.Normal(
            "w",
            0.0,
            sigma * (prior_sd[:, None] if by_class else prior_sd),
            dims=("feature", *by_class),
            default_transform=_coefficient_transform(problem, setting),
        )
        entries = design.entries if design.shared or by_class else None
        w_tilde = Dropout("w_tilde", w, setting.rate, mask_entries=entries)
        h = pt.dot(design.center, w) + design_times(design.matrix(), w_tilde)
        at_mean_row = pt.dot(design.mean, w)
        if groups is not None:
            effect = _group_effect(problem, np.bincount(groups))
            at_mean_row += pt.dot(np.bincount(groups) / rows, effect)
            h += (Dropout("group_effect_tilde", effect, group_rate) if group_rate else effect)[
                groups
            ]
        intercept = pm.Normal(
            "intercept",
            problem.intercept_mean - at_mean_row,
            sigma * problem.intercept_sd,
            dims=by_class or None,
            default_transform=Standardised(
                (_row_information(problem) * rows) ** -0.5, bool(by_class)
            ),
        )
        _observe(problem, intercept + (h + problem.offset if problem.offset.any() else h), sigma)
    return model


def _coefficient_transform(problem: Problem, setting: Setting) -> Standardised:
    curvature = Curvature(problem.design, _row_information(problem) * problem.weights)
    odds, prior_sd = problem.odds(setting.rate), _unit(problem) * problem.prior_sd(setting)
    by_class = problem.outputs > 1
    if len(odds) <= _WIDEST_WHITENED:
        return Whitened(Tall(curvature, odds, prior_sd).root[1:, 1:], by_class)
    sd = (curvature.gram_diagonal[1:] + odds * curvature.penalty[0] + prior_sd[1:] ** -2) ** -0.5
    return Standardised(sd[:, None] if by_class else sd, by_class)


def _group_effect(problem: Problem, sizes: np.ndarray) -> Any:
    group_sd = pm.HalfNormal("group_sd", 2.5 * _unit(problem))
    transform = PartlyCentred((_row_information(problem) * sizes) ** -0.5, free_shift=True)
    return pm.Normal("group_effect", 0.0, group_sd, dims="group", default_transform=transform)


def _unit(problem: Problem) -> float:
    return problem.y_scale if problem.family == "normal" else 1.0


def _row_information(problem: Problem) -> float:
    """About how much one row says of its predictor. It sets units, never the posterior."""
    if problem.family == "normal":
        return problem.y_scale**-2
    if problem.family in LOG_LINKED:
        return max(float(problem.y.mean()), 0.01) if problem.family == "poisson" else 1.0
    return 0.2 * (1.0 if problem.trials is None else max(float(problem.trials.mean()), 1.0))


def _noise_scale(problem: Problem) -> Any:
    """σ, whose square is inverse-gamma."""

    def root(shape: Any, rate: Any, size: Any) -> Any:
        return pt.sqrt(pm.InverseGamma.dist(shape, rate, size=size))

    def start(sigma: Any, size: Any, shape: Any, rate: Any) -> Any:
        return pt.full_like(sigma, problem.y_scale)

    return pm.CustomDist(
        "sigma",
        SIGMA_SHAPE,
        problem.sigma_rate,
        dist=root,
        support_point=start,
        class_name="RootInverseGamma",
        default_transform=pm.distributions.transforms.log,
    )


def design_times(Z: Any, w: Any) -> Any:
    if sparse.issparse(Z):
        return pytensor.sparse.dot(pytensor.sparse.as_sparse_variable(sparse.csr_matrix(Z)), w)
    return pt.dot(Z, w)


def _observe(problem: Problem, h: Any, sigma: Any) -> None:
    family = problem.family
    data = {"observed": problem.observed, "dims": "obs"}
    if family == "normal":
        pm.Normal("y", h, sigma, **data)
    elif family == "bernoulli":
        pm.Bernoulli("y", logit_p=h, **data)
    elif family == "binomial":
        pm.Binomial("y", n=np.asarray(problem.trials, dtype=int), logit_p=h, **data)
    elif family == "poisson":
        pm.Poisson("y", pt.exp(h), **data)
    elif family == "categorical":
        pm.Categorical("y", logit_p=h, **data)
    elif family == "ordinal":
        gaps = pm.LogNormal("cutpoint_gaps", 0.0, LOG_GAP_SD, dims="gap")
        points = pt.concatenate([pt.zeros(1), pt.cumsum(gaps)])
        cutpoints = pm.Deterministic("cutpoints", points - points.mean(), dims="cutpoint")
        pm.OrderedLogistic("y", eta=h, cutpoints=cutpoints, compute_p=False, **data)
    else:
        alpha = pm.LogNormal("alpha", 0.0, LOG_ALPHA_SD)
        if family == "gamma":
            pm.Gamma("y", alpha=alpha, beta=alpha / pt.exp(h), **data)
        else:
            pm.NegativeBinomial("y", mu=pt.exp(h), alpha=alpha, **data)
