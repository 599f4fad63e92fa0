"""Unordered classes, each with a predictor of its own: the probabilities are softmax(h)."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayesdrop._families.family import Family
from bayesdrop._families.response import COUNTS, MOST_CLASSES, Link, Response


def _level(response: Response) -> NDArray:
    logs = np.log(response.class_counts + 0.5)
    return logs - logs.mean()


FAMILY = Family(
    "categorical",
    COUNTS._replace(classes=range(2, MOST_CLASSES + 1)),
    Link(lambda h: special.softmax(h, axis=-1), _level),
    log_density=lambda xp, y, h: special.log_softmax(h, axis=1)[np.arange(len(y)), y.astype(int)],
    draw=lambda rng, p: np.sum(p[..., :-1].cumsum(-1) < rng.random(p[..., :1].shape), axis=-1),
    observe=lambda pm, h, **data: pm.Categorical("y", logit_p=h, **data),
    information=lambda response: 0.2,
    per_class=True,
)
