"""Counts with extra zeros: articles by biochemists, some of whom do not publish at all.

    w, v ~ Normal(0, 0.5)
    w̃, ṽ are thinned by masks of their own
    y ~ Poisson(exp(intercept + X w̃)) with probability sigmoid(active + X ṽ), and otherwise 0

Each row has two predictors. Their masks are independent, so the expectation is still exact.
"""

import arviz as az
import pymc as pm

import bayesdrop as bd
from models.negative_binomial import load


def build(X, y, rate=0.1):
    with pm.Model(coords={"feature": X.columns, "student": X.index}) as model:
        features = pm.Data("X", X, dims=("student", "feature"))
        w_tilde = bd.Dropout("w_tilde", pm.Normal("w", 0, 0.5, dims="feature"), rate)
        v_tilde = bd.Dropout("v_tilde", pm.Normal("v", 0, 0.5, dims="feature"), rate)
        mean = pm.math.exp(pm.Normal("intercept", 0, 2) + features @ w_tilde)
        publishes = pm.math.sigmoid(pm.Normal("active", 0, 2) + features @ v_tilde)
        pm.ZeroInflatedPoisson("y", psi=publishes, mu=mean, observed=y, dims="student")
    return model


if __name__ == "__main__":
    idata = bd.sample(model=build(*load()), random_seed=0)
    print(az.summary(idata))
