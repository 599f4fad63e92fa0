"""Small simulated problems for the builders' tests."""

import numpy as np
import pandas as pd
from scipy.special import expit

from bayesdrop._families.family import FAMILIES
from bayesdrop._regression.fitting.conjugate import Conjugate

EXACT_FAMILIES = [family for family in FAMILIES if family != "categorical"]


def response(family, h, rng):
    """A draw of y at the predictor `h`, and what else GLM needs for the family."""
    n = len(h)
    if family == "binomial":
        trials = rng.integers(1, 9, n)
        return rng.binomial(trials, expit(h)), {"trials": trials}
    if family in ("ordinal", "categorical"):
        return np.digitize(h + rng.logistic(size=n), [-1, 0, 1]), {}
    draw = {
        "normal": lambda: h + 0.5 * rng.normal(size=n),
        "bernoulli": lambda: rng.binomial(1, expit(h)),
        "poisson": lambda: rng.poisson(np.exp(h)),
        "negative_binomial": lambda: rng.poisson(rng.gamma(2, np.exp(h) / 2)),
        "exponential": lambda: rng.exponential(np.exp(h)),
        "student_t": lambda: h + 0.5 * rng.standard_t(4, n),
        "probit": lambda: (h > rng.normal(size=n)).astype(int),
        "beta": lambda: rng.beta(20 * expit(h), 20 * expit(-h)),
        "zero_inflated_poisson": lambda: rng.poisson(np.exp(h + 1)) * (rng.random(n) < 0.7),
        "gamma": lambda: rng.gamma(3, np.exp(h) / 3),
    }
    return draw[family](), {}


def table(family="normal", rows=40, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, *response(family, X[:, :3] @ [0.8, -0.5, 0.0][:columns], rng)


def frame(family="normal", rows=60, seed=0):
    """A column far from zero, a tiny one, a flag and a categorical."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, 2))
    flag, colour = rng.random(rows) < 0.3, rng.choice(3, rows, p=[0.2, 0.5, 0.3])
    X = pd.DataFrame(
        {
            "year": 2000 + 5 * z[:, 0],
            "dose": 1e-6 * z[:, 1],
            "colour": np.array(["blue", "green", "red"])[colour],
            "flag": flag,
        }
    )
    return X, *response(family, z @ [0.6, -0.4] + 0.5 * flag + 0.4 * (colour - 1), rng)


def design_of(builder):
    return builder._data.predictor.features.design


def draws_of(idata, name="w", group="posterior"):
    values = idata[group][name].to_numpy()
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def conjugate_of(glm):
    return Conjugate(glm._problem, glm._shrinkage)
