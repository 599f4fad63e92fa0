"""Unordered classes, each with a predictor of its own: the probabilities are softmax(h)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayesdrop._families.family import Family
from bayesdrop._families.response import COUNTS, MOST_CLASSES, Link, Response


def _level(response: Response) -> NDArray:
    logs = np.log(response.class_counts + 0.5)
    return logs - logs.mean()


def _log_density(xp: Any, y: NDArray, h: NDArray) -> NDArray:
    """`h` is by row and class, after any further axes."""
    by_class = np.ascontiguousarray(np.moveaxis(h, -1, 0))  # NumPy is slow along a short last axis.
    top = by_class.max(axis=0)
    log_total = np.log(np.exp(by_class - top).sum(axis=0))
    return h[..., np.arange(len(y)), y.astype(int)] - top - log_total


FAMILY = Family(
    "categorical",
    COUNTS._replace(classes=range(2, MOST_CLASSES + 1)),
    Link(lambda h: special.softmax(h, axis=-1), _level),
    log_density=_log_density,
    draw=lambda rng, p: np.sum(p[..., :-1].cumsum(-1) < rng.random(p[..., :1].shape), axis=-1),
    observe=lambda pm, h, **data: pm.Categorical("y", logit_p=h, **data),
    information=lambda response: 0.2,
    per_class=True,
)
