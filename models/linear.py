"""Linear regression: the progress of diabetes a year after ten baseline measurements.

    w ~ Normal(0, τ),   τ ~ HalfNormal(0.5)
    w̃ = w·m/(1 − rate),   m ~ Bernoulli(1 − rate), one for each feature
    y ~ Normal(intercept + X w̃, σ)

The columns are centred, so a dropped feature takes its mean.
"""

import arviz as az
import pymc as pm
from sklearn.datasets import load_diabetes

import bayesdrop as bd


def load():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    return (X - X.mean()) / X.std(), (y - y.mean()) / y.std()


def build(X, y, rate=0.1):
    with pm.Model(coords={"feature": X.columns, "patient": X.index}) as model:
        features = pm.Data("X", X, dims=("patient", "feature"))
        intercept = pm.Normal("intercept", 0, 1)
        w = pm.Normal("w", 0, pm.HalfNormal("tau", 0.5), dims="feature")
        w_tilde = bd.Dropout("w_tilde", w, rate)
        sigma = pm.HalfNormal("sigma", 1)
        pm.Normal("y", intercept + features @ w_tilde, sigma, observed=y, dims="patient")
    return model


if __name__ == "__main__":
    idata = bd.sample(model=build(*load()), random_seed=0)
    print(az.summary(idata))
