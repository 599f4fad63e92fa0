"""How often 90% intervals cover the rows of new groups, when the group effects are dropped.

python -m benchmarks.new_groups [name ...]

Each model is fitted by NUTS to 40 groups of 8 rows, and predicts 1,000 new groups of 4 rows. The
simulated effects are standardised, so that the fitted groups have the population's spread and one
data set is enough. Discrete responses are covered by their randomised PIT.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytensor

import bayesdrop as bd

RATES, SEEN, NEW = (0.0, 0.5, 0.9), (40, 8), (1000, 4)


def intercepts(group, x, y, rate):
    a = pm.Normal("a", pm.Normal("m", 0, 5), pm.HalfNormal("s", 3), dims="group")
    mu = bd.Dropout("a_tilde", a, rate)[group] + pm.Normal("w", 0, 5) * x
    pm.Normal("y", mu, pm.HalfNormal("sigma", 3), observed=y, dims="row")


def slopes(group, x, y, rate):
    chol, _, _ = pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.HalfNormal.dist(3))
    u = (chol @ pm.Normal("z", dims=("effect", "group"))).T
    a = pm.Normal("m", 0, 5, shape=2) + bd.Dropout("u_tilde", u, rate)
    mu = a[group, 0] + a[group, 1] * x
    pm.Normal("y", mu, pm.HalfNormal("sigma", 3), observed=y, dims="row")


def counts(group, x, y, rate):
    a = pm.Normal("m", 0, 5) + pm.HalfNormal("s", 3) * pm.Normal("z", dims="group")
    mu = pm.math.exp(bd.Dropout("a_tilde", a, rate)[group] + pm.Normal("w", 0, 5) * x)
    pm.Poisson("y", mu, observed=y, dims="row")


# name: the model, and its response given two standard normal effects and x
CASES = {
    "intercepts, sd 4σ": (intercepts, lambda rng, a, b, x: rng.normal(2 * a + x, 0.5)),
    "correlated slopes": (slopes, lambda rng, a, b, x: rng.normal(2 * a + (0.5 * a + b) * x, 0.7)),
    "Poisson": (counts, lambda rng, a, b, x: rng.poisson(np.exp(2 + 0.7 * a + 0.3 * x))),
}


def simulate(response, n_groups, n_rows, rng):
    effects = rng.normal(size=(n_groups, 2))
    effects = np.linalg.qr(effects - effects.mean(axis=0))[0] * np.sqrt(n_groups - 1)
    group, x = np.repeat(range(n_groups), n_rows), rng.normal(size=n_groups * n_rows)
    return {"codes": group, "x": x}, response(rng, *effects[group].T, x)


def coverages(name, rate):
    (build, response), rng = CASES[name], np.random.default_rng(0)
    (seen, y), (new, y_new) = (simulate(response, *sizes, rng) for sizes in (SEEN, NEW))
    coords = {"group": range(SEEN[0]), "effect": range(2), "row": range(len(y))}
    with pm.Model(coords=coords):
        build(*(pm.Data(key, values, dims="row") for key, values in seen.items()), y, rate)
        idata = bd.sample(300, tune=300, chains=2, cores=1, random_seed=0, progressbar=False)
        labels = {"group": [f"new {k}" for k in range(NEW[0])]}
        for noise in ("posterior", "loo") if rate else ("loo",):
            with pytensor.config.change_flags(mode="FAST_COMPILE"):
                drawn = bd.predict(idata, data=new, coords=labels, noise=noise, random_seed=0)
            drawn = np.concatenate(drawn.predictions["y"].values)
            pit = (drawn < y_new).mean(0) + rng.uniform(size=len(y_new)) * (drawn == y_new).mean(0)
            label = f"rate {rate:g}" + (", uncorrected" if noise == "posterior" else "")
            yield label, np.mean(abs(pit - 0.5) < 0.45)


if __name__ == "__main__":
    warnings.simplefilter("ignore", bd.exceptions.ConvergenceWarning)
    warnings.filterwarnings("ignore", "PyTensor could not link to a BLAS")
    table = {
        name: dict(pair for rate in RATES for pair in coverages(name, rate))
        for name in sys.argv[1:] or CASES
    }
    print(pd.DataFrame(table).T.to_string(float_format="{:.1%}".format))
