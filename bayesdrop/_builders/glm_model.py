"""A GLM as a generative PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from scipy import sparse

from bayesdrop._graph.node import Dropout
from bayesdrop._numerics.glm.problem import (
    LOG_ALPHA_SD,
    LOG_GAP_SD,
    LOG_LINKED,
    SIGMA_SHAPE,
    Problem,
    Setting,
)
from bayesdrop._numerics.glm.rows import squared


class _Standardised(Transform):
    """Samples a normal variable about its prior mean, in units of about its posterior sd.

    The model is unchanged and stays in the units of the data, but a sampler meets no wild scale,
    and no ridge from a column far from zero. With `follow_prior` the unit tracks the prior's sd,
    which makes a group effect non-centred where data are few and centred where they are many.
    """

    name = "standardised"

    def __init__(self, precision: Any, follow_prior: bool = False) -> None:
        self._precision, self._follow_prior = precision, follow_prior

    def _unit(self, sigma: Any) -> Any:
        return pt.as_tensor(self._precision + (sigma**-2 if self._follow_prior else 0.0)) ** -0.5

    def forward(self, value: Any, *inputs: Any) -> Any:
        return (value - inputs[-2]) / self._unit(inputs[-1])

    def backward(self, value: Any, *inputs: Any) -> Any:
        return inputs[-2] + value * self._unit(inputs[-1])

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.log(self._unit(inputs[-1])) + pt.zeros_like(value)


def build_model(
    problem: Problem,
    setting: Setting,
    coords: dict[str, Any],
    groups: np.ndarray | None,
    group_rate: float,
) -> pm.Model:
    design, family = problem.design, problem.family
    Z = design.matrix()
    by_class = ("class",) if family == "categorical" else ()
    per_feature = (slice(None), *[None] * len(by_class))
    prior_sd = problem.prior_sd(setting)[1:]
    unit = problem.y_scale if family == "normal" else 1.0
    information = _row_information(problem)
    spread = np.maximum(problem.weights @ squared(Z) - len(problem.y) * design.shift**2, 0.0)
    w_precision = information * spread + (unit * prior_sd) ** -2

    with pm.Model(coords=coords) as model:
        sigma = _noise_scale(problem) if family == "normal" else 1.0
        w = pm.Normal(
            "w",
            0.0,
            sigma * prior_sd[per_feature],
            dims=("feature", *by_class),
            default_transform=_Standardised(w_precision[per_feature]),
        )
        intercept = pm.Normal(
            "intercept",
            problem.intercept_mean - pt.dot(design.mean, w),
            sigma * problem.intercept_sd,
            dims=by_class or None,
            default_transform=_Standardised(information * len(problem.y)),
        )
        shared = bool(design.shared or by_class)
        w_tilde = Dropout(
            "w_tilde", w, setting.rate, mask_entries=design.entries if shared else None
        )
        h = intercept + pt.dot(design.center, w) + _product(Z, w_tilde)
        if problem.offset.any():
            h = h + problem.offset
        if groups is not None:
            group_sd = pm.HalfNormal("group_sd", 2.5 * unit)
            transform = _Standardised(information * np.bincount(groups), follow_prior=True)
            effect = pm.Normal(
                "group_effect", 0.0, group_sd, dims="group", default_transform=transform
            )
            if group_rate:
                effect = Dropout("group_effect_tilde", effect, group_rate)
            h = h + effect[groups]
        _observe(problem, h, sigma)
    return model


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


def _product(Z: Any, w: Any) -> Any:
    if sparse.issparse(Z):
        return pytensor.sparse.dot(pytensor.sparse.constant(sparse.csr_matrix(Z)), w)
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
