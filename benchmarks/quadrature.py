"""What exact dropout costs under a likelihood with no special form, in effective draws a second.

python -m benchmarks.quadrature [brief] [masks]

With `brief` it gives only the ratios to nutpie. With `masks` it also runs the step on fresh masks,
which takes several minutes a likelihood.
"""

import sys

import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from benchmarks.sampling import OPTIONS, compare, effective_rates
from benchmarks.timing import report

ROWS, FEATURES, RATE = 2000, 50, 0.3


def regression(likelihood: str, rate: float | None) -> pm.Model:
    """Standard normal features, and a true predictor of sd 1.5."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, FEATURES))
    truth = X @ rng.normal(size=FEATURES) * 1.5 / np.sqrt(FEATURES)
    with pm.Model() as model:
        w = pm.Normal("w", shape=FEATURES)
        h = pm.Normal("b") + X @ (w if rate is None else bd.Dropout("w_tilde", w, rate))
        if likelihood == "Student-t":
            y = truth + rng.standard_t(4, ROWS)
            pm.StudentT("y", nu=4, mu=h, sigma=pm.HalfNormal("sigma"), observed=y)
        else:
            pm.Bernoulli("y", pm.math.invprobit(h), observed=truth > rng.normal(size=ROWS))
    return model


def main() -> None:
    for likelihood in ("Student-t", "probit"):
        model, plain = regression(likelihood, RATE), regression(likelihood, None)
        work = f"{likelihood} {ROWS:,} x {FEATURES}"
        # From PyMC's usual jittered start, its probit density is not finite.
        unjittered = {"compile_kwargs": {"jitter_rvs": set()}}
        ours, _ = compare(work, model, plain, ">= 0.5", 3, "brief" in sys.argv, **unjittered)
        if "masks" in sys.argv:
            masks = {"method": "step", "expectation": "monte_carlo", "random_seed": 0}
            fallback = effective_rates(bd.sample(model=model, **masks, **OPTIONS))
            report(f"{work}; the step on fresh masks", ours, fallback[0], "ESS/s", ">= 5")


if __name__ == "__main__":
    with threadpool_limits(1):  # For the peer too: each chain has one core.
        main()
