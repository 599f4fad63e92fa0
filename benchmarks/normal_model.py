"""Effective draws per second of a hand-written Normal model, beside the plain one under nutpie."""

import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from benchmarks.sampling import compare


def normal_model(X: np.ndarray, y: np.ndarray, rate: float | None) -> pm.Model:
    with pm.Model() as model:
        w = pm.Normal("w", shape=X.shape[1])
        thinned = w if rate is None else bd.Dropout("w_tilde", w, rate)
        pm.Normal("y", pm.Normal("b", 0, 2) + X @ thinned, pm.HalfNormal("sigma"), observed=y)
    return model


def main() -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_000, 50))
    y = X @ rng.normal(size=50) / np.sqrt(50) + rng.normal(size=10_000)
    compare("Normal 10,000 x 50", normal_model(X, y, 0.3), normal_model(X, y, None), ">= 1", 3)


if __name__ == "__main__":
    with threadpool_limits(1):  # For the peer too: each chain has one core.
        main()
