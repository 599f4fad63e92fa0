"""For contrast, spike-and-slab regression on the diabetes data. This is not dropout.

    w ~ Normal(0, 1)
    w̃ = w·m/(1 − rate),   m ~ Bernoulli(1 − rate), one for each feature
    y ~ Normal(intercept + X w̃, σ)

The generative process is that of linear.py, but here the data teach the mask. The result selects
features, where dropout spreads the weight among them.
"""

import arviz as az
import pymc as pm
from sklearn.datasets import load_diabetes

import bayesdrop as bd


def load():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    return (X - X.mean()) / X.std(), (y - y.mean()) / y.std()


def build(X, y, rate=0.3):
    with pm.Model(coords={"feature": X.columns, "patient": X.index}) as model:
        features = pm.Data("X", X, dims=("patient", "feature"))
        w_tilde = bd.Dropout("w_tilde", pm.Normal("w", 0, 1, dims="feature"), rate)
        mean = pm.Normal("intercept", 0, 1) + features @ w_tilde
        pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=y, dims="patient")
    return bd.learn_masks(model)


if __name__ == "__main__":
    idata = pm.sample(model=build(*load()), random_seed=0)
    print(az.summary(idata, var_names="w_tilde"))
    print("Posterior probability of being kept:")
    print(idata.posterior["w_tilde_mask"].mean(("chain", "draw")).to_series().round(2).to_string())
