"""What exact dropout costs under a likelihood with no special form, in effective draws a second.

python -m benchmarks.quadrature
"""

import arviz as az
import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from benchmarks.timing import report

ROWS, FEATURES, RATE = 2000, 50, 0.3
OPTIONS = {"chains": 2, "cores": 2, "progressbar": False, "quiet": True}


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


def rates(idata) -> np.ndarray:
    """The worst parameter's bulk and tail ESS, over the seconds of tuning and drawing."""
    sizes = [az.ess(idata, method=method).data_vars.values() for method in ("bulk", "tail")]
    worst = np.array([min(float(each.min()) for each in by_name) for by_name in sizes])
    return worst / idata.posterior.attrs["sampling_time"]


def main() -> None:
    for likelihood in ("Student-t", "probit"):
        model, plain = regression(likelihood, RATE), regression(likelihood, None)
        # From PyMC's usual jittered start, its probit density is not finite.
        start = {"nuts_sampler": "nutpie", "compile_kwargs": {"jitter_rvs": set()}}
        runs = [
            (
                bd.sample(1000, model=model, random_seed=seed, **OPTIONS),
                pm.sample(1000, model=plain, random_seed=seed, **start, **OPTIONS),
            )
            for seed in range(3)
        ]
        ours, peer = np.median([[rates(idata) for idata in pair] for pair in runs], axis=0)
        masks = {"method": "step", "expectation": "monte_carlo", "random_seed": 0}
        fallback = rates(bd.sample(1000, model=model, **masks, **OPTIONS))
        work = f"{likelihood} {ROWS:,} x {FEATURES}, {runs[0][0].posterior.attrs['method']}"
        report(f"{work}; nutpie, plain model", ours[0], peer[0], "ESS/s", ">= 0.25")
        report(f"{work}; the same, in the tails", ours[1], peer[1], "ESS/s", "none")
        report(f"{work}; the step on fresh masks", ours[0], fallback[0], "ESS/s", ">= 5")


if __name__ == "__main__":
    with threadpool_limits(1):  # For the peer too: each chain has one core.
        main()
