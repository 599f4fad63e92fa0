"""Logistic regression with few rows and many junk features: is a breast tumour benign?

    w ~ Normal(0, τ),   τ ~ HalfNormal(0.5)
    w̃ = w·m/(1 − rate),   m ~ Bernoulli(1 − rate), one for each feature
    y ~ Bernoulli(logistic(intercept + X w̃))

There are 2²³⁰ masks, and the expectation over them is exact.
"""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from sklearn.datasets import load_breast_cancer

import bayesdrop as bd


def load(n_rows=100, n_junk=200, seed=0):
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(y))[:n_rows]
    X = X.join(pd.DataFrame(rng.normal(size=(len(y), n_junk))).add_prefix("junk ")).iloc[rows]
    return (X - X.mean()) / X.std(), y.iloc[rows]


def build(X, y, rate=0.5):
    with pm.Model(coords={"feature": X.columns, "tumour": X.index}) as model:
        features = pm.Data("X", X, dims=("tumour", "feature"))
        intercept = pm.Normal("intercept", 0, 2.5)
        tau = pm.HalfNormal("tau", 0.5)
        w = pm.Deterministic("w", tau * pm.Normal("z", dims="feature"), dims="feature")
        w_tilde = bd.Dropout("w_tilde", w, rate)
        pm.Bernoulli("y", logit_p=intercept + features @ w_tilde, observed=y, dims="tumour")
    return model


if __name__ == "__main__":
    idata = bd.sample(500, model=build(*load()), random_seed=0)
    w = idata.posterior["w"].mean(("chain", "draw")).to_series()
    print(az.summary(idata, var_names=["w"], coords={"feature": list(w.abs().nlargest(10).index)}))
