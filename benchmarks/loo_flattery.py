"""How far `az.loo` flatters a dropout fit, whose gain was fitted to the rows that it leaves out.

    python -m benchmarks.loo_flattery [simulations]

A fit's flattery is its leave-one-out total less the score of as many fresh rows. Each figure is the
mean of that at rate 0.5 less that at rate 0, on the same data. Seen groups get the fresh rows.
"""

import sys
import warnings

import arviz as az
import numpy as np

import bayesdrop as bd

ROWS, FRESH, GROUPS = 100, 5000, 10
W = np.array([1.0, -0.5, 0.5, 0.0])
CASES = {
    "linear": ("normal", False),
    "logistic": ("bernoulli", False),
    "grouped": ("normal", True),
}


def flattery(rng, family, has_groups):
    """At rate 0.5 and at rate 0."""
    X, groups = rng.normal(size=(ROWS + FRESH, len(W))), np.arange(ROWS + FRESH) % GROUPS
    h = X @ W + has_groups * rng.normal(size=GROUPS)[groups]
    y = rng.normal(h) if family == "normal" else rng.logistic(h) > 0
    seen, fresh = (groups[:ROWS], groups[ROWS:]) if has_groups else (None, None)
    for rate in 0.5, 0:
        rates = {"rate": rate, "group_rate": rate * has_groups}
        glm = bd.GLM(X[:ROWS], y[:ROWS], family=family, groups=seen, **rates)
        method = "auto" if family == "normal" else "laplace"
        idata = glm.fit(250, chains=2, method=method, random_seed=rng, progressbar=False)
        score = glm.score(idata, X[ROWS:], y[ROWS:], groups=fresh).elpd * ROWS / FRESH
        yield az.loo(glm.compute_log_likelihood(idata)).elpd - score


def main(simulations="100"):
    warnings.simplefilter("ignore")
    for name, case in CASES.items():
        rngs = map(np.random.default_rng, range(int(simulations)))
        excess = np.array([np.subtract(*flattery(rng, *case)) for rng in rngs])
        print(f"| {name} | {excess.mean():.2f} ± {excess.std(ddof=1) / len(excess) ** 0.5:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
