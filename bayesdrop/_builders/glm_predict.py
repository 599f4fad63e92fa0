"""A GLM's predictions from its draws, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from bayesdrop._builders.glm_draws import Variables
from bayesdrop._regression.design import Design


def feature_predictor(
    design: Design, variables: Variables, rate: float, rng: np.random.Generator
) -> NDArray:
    """As (draws, rows[, classes]); each draw gets one mask at `rate`, shared by all rows."""
    w = np.moveaxis(variables["w"], 0, 1)
    level = variables["intercept"] + np.tensordot(design.center, w, 1)
    if rate:
        mask = _rescaled_mask((design.entries[-1] + 1, w.shape[1]), rate, rng)[design.entries]
        w = w * (mask if w.ndim == 2 else mask[..., None])
    flat = np.ascontiguousarray(w).reshape(len(w), -1)
    h = design.rows.join(lambda Z: Z @ flat).reshape(design.shape[0], *w.shape[1:])
    h += level
    return np.ascontiguousarray(np.moveaxis(h, 0, 1))


def group_predictors(
    places: NDArray, variables: Variables, rate: float, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """The effects of the rows' groups: the fitted ones, and those drawn from the population."""
    fitted = variables["group_effect"]
    draws, known = fitted.shape
    new = rng.standard_normal((draws, max(places.max(initial=0) + 1 - known, 0)))
    effects = np.hstack([fitted, variables["group_sd"][:, None] * new])
    if rate:
        effects *= _rescaled_mask(effects.shape, rate, rng)
    by_row = effects[:, places]
    return by_row * (places < known), by_row * (places >= known)


def normal_response(
    fitted: NDArray, unseen: Any, sigma: NDArray, factor: float, rng: np.random.Generator
) -> Variables:
    """`factor` rescales σ, and with it the part of y's spread that the fitted mean brings."""
    y = rng.standard_normal(fitted.shape)
    y *= sigma[:, None]
    y += fitted
    if factor != 1:
        y *= factor
        y += (1 - factor) * fitted.mean(axis=0)
    y += unseen
    fitted += unseen
    return {"y": y, "mu": fitted}


def other_response(
    family: str, h: NDArray, variables: Variables, trials: Any, rng: np.random.Generator
) -> Variables:
    if family in ("bernoulli", "binomial"):
        p, tries = expit(h), 1 if trials is None else trials.astype(int)
        return {"y": rng.binomial(tries, p), "mu": tries * p}
    if family == "categorical":
        p = softmax(h, axis=-1)
        return {"y": _pick(np.cumsum(p[..., :-1], axis=-1), rng), "mu": p}
    if family == "ordinal":
        below = expit(variables["cutpoints"][:, None, :] - h[..., None])
        p = np.diff(below, axis=-1, prepend=0.0, append=1.0)
        return {"y": _pick(below, rng), "mu": p @ np.arange(p.shape[-1]), "p": p}
    mu = np.exp(h)
    intensity = mu
    if family != "poisson":
        alpha = variables["alpha"][:, None]
        intensity = rng.gamma(alpha, mu / alpha)
    if family == "gamma":
        return {"y": intensity, "mu": mu}
    if not np.all(intensity < 9e18):
        raise ValueError(
            "Some predicted counts exceed 9e18, the largest integer. X is far from the training "
            "rows, or the prior is too wide for these data; check X, or lower prior_scale."
        )
    return {"y": rng.poisson(intensity), "mu": mu}


def _pick(cumulative: NDArray, rng: np.random.Generator) -> NDArray:
    return np.sum(cumulative < rng.random((*cumulative.shape[:-1], 1)), axis=-1)


def _rescaled_mask(shape: tuple[int, ...], rate: float, rng: np.random.Generator) -> NDArray:
    return (rng.random(shape) >= rate) / (1 - rate)
