"""The total of the training rows' predictive means by Laplace's method, over that by NUTS.

python -m benchmarks.laplace_means [family ...]
"""

import sys
import warnings

import arviz as az
import numpy as np
from scipy import special

import bayesdrop as bd

SHAPES, RATE = [(300, 40), (150, 2000)], 0.3


def simulate(family, rows, columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    h = X[:, :3] @ [0.6, -0.5, 0.4]
    if family == "bernoulli":
        return X, rng.binomial(1, special.expit(h - 2))
    return X, rng.poisson(np.exp(h))


def totals(glm, **options):
    idata = glm.fit(chains=1, random_seed=0, progressbar=False, **options)
    return glm.predict(idata, noise="posterior").posterior_predictive["mu"].sum("obs").to_numpy()


def main(families):
    warnings.filterwarnings("ignore", ".*Pareto k")
    print("| family | rows × columns | NUTS, over the observed total | Laplace, over NUTS |")
    for family in families or ("bernoulli", "poisson"):
        for shape in SHAPES:
            X, y = simulate(family, *shape)
            glm = bd.GLM(X, y, family=family, rate=RATE)
            exact = totals(glm, draws=400, method="nuts", tune=300)
            ratio = totals(glm, draws=4000, method="laplace").mean() / exact.mean()
            error = float(az.mcse(exact)) / exact.mean()
            cells = f"{shape[0]} × {shape[1]:,}", f"{exact.mean() / y.sum():.3f}"
            print(f"| {family} | {' | '.join(cells)} | {ratio:.3f} ± {error:.3f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
