"""The exact logistic value and gradient beside the plain model's, both compiled by PyMC.

On a processor with AVX-512 it runs a second time, with numba held to AVX2.
"""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pymc as pm
import pytensor.sparse
from scipy import sparse
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from bayesdrop._kernel.numba.tracing import WIDTH
from benchmarks.timing import best_times, report

ROWS, FEATURES, RATE = 10_000, 100, 0.3
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt"}


def logistic_data(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal features, and true log odds of sd 2."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    h = X @ rng.normal(size=features) * 2 / np.sqrt(features)
    return X, (rng.logistic(size=rows) < h).astype(int)


def logistic_model(X: np.ndarray, y: np.ndarray, rate: float | None) -> pm.Model:
    with pm.Model() as model:
        w = pm.Normal("w", shape=X.shape[1])
        thinned = w if rate is None else bd.Dropout("w_tilde", w, rate)
        h = pytensor.sparse.dot(X, thinned) if sparse.issparse(X) else X @ thinned
        pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 2) + h, observed=y)
    return model


def value_and_gradient(model: pm.Model):
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    return function


def main() -> None:
    X, y = logistic_data(ROWS, FEATURES)
    plain = value_and_gradient(logistic_model(X, y, None))
    exact = value_and_gradient(bd.average_masks(logistic_model(X, y, RATE), expectation="exact"))
    glm = bd.GLM(X, y, family="bernoulli", rate=RATE, prior_scale=1.0, center=None)
    draw = glm.fit(1, chains=1, method="laplace", random_seed=0).posterior["w"].to_numpy().ravel()
    direction = np.random.default_rng(1).normal(size=FEATURES)
    weights = {f"a posterior draw (sd {draw.std():.2f})": draw}
    weights |= {f"weights of sd {sd:g}": sd * direction for sd in (0.1, 0.3, 1)}

    with threadpool_limits(1):
        for name, w in weights.items():
            ours, peer = best_times(*(partial(f, np.r_[w, 0.0]) for f in (exact, plain)))
            report(f"Logistic value and gradient, {name}", 1e3 * ours, 1e3 * peer, "ms", "≤ 8")
        huge, ordinary = (partial(exact, np.r_[w, 0.0]) for w in (1e8 * direction, draw))
        if not np.isfinite(np.hstack(huge())).all():
            raise SystemExit("Weights of 1e8 gave a value or gradient that is not finite.")
        ours, peer = best_times(huge, ordinary, rounds=2, repeat=2)
        report("Weights of 1e8, beside a posterior draw", 1e3 * ours, 1e3 * peer, "ms", "≤ 200")


if __name__ == "__main__":
    print("With AVX-512:" if WIDTH == 8 else "Without AVX-512:", flush=True)
    main()
    if WIDTH == 8:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.kernel"], check=True, env=os.environ | AVX2
        )
