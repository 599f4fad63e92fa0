"""How much memory each further NUTS fit keeps, beside plain PyMC."""

import gc

import numpy as np
import psutil
import pymc as pm

import bayesdrop as bd
from benchmarks.timing import report

FITS = 4
SHORT = {
    "draws": 20,
    "tune": 20,
    "chains": 1,
    "progressbar": False,
    "quiet": True,
    "compute_convergence_checks": False,
}


def ours(X, y):
    bd.GLM(X, y, family="bernoulli", rate=0.3).fit(method="nuts", **SHORT)


def plain(X, y):
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("b") + X @ pm.Normal("w", shape=2), observed=y)
        pm.sample(**SHORT)


def same_model(X, y):
    pm.sample(model=bd.without_dropout(bd.GLM(X, y, family="bernoulli", rate=0.3).model), **SHORT)


def growth(fit, seed):
    """MB for each fit after the first. Without a seed, no fit's data are in PyTensor's cache."""
    sizes = []
    for _ in range(FITS + 1):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(300, 2))
        fit(X, (X @ [2, -1] + rng.normal(size=300) > 0).astype(int))
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return (sizes[-1] - sizes[0]) / FITS


if __name__ == "__main__":
    for data, seed in (("new data", None), ("the same data", 0)):
        mine = growth(ours, seed)
        for name, peer in (("a hand-written model", plain), ("ours without dropout", same_model)):
            report(f"Kept by a fit to {data}, beside {name}", mine, growth(peer, seed), "MB", "≤ 1")
