"""What exact dropout costs a sampler: effective draws per second, and the wait for the first.

python -m benchmarks.sampling [rate] [wait]
"""

import subprocess
import sys

import arviz as az
import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from benchmarks.kernel import logistic_data, logistic_model, value_and_gradient
from benchmarks.timing import best_times, report

OPTIONS = {"draws": 1000, "chains": 2, "cores": 2, "quiet": True}
FIRST_DRAWS = """
import numpy as np, pymc as pm{imports}
rng = np.random.default_rng(0)
X = rng.normal(size=(200, 5))
with pm.Model():
    w = pm.Normal("w", shape=5)
    pm.Bernoulli("y", logit_p=X @ {weights}, observed=X[:, 0] > rng.logistic(size=200))
    {library}.sample(100, tune=100, chains=2, cores=2, random_seed=1, quiet=True)
"""


def effective_rate(idata):
    """The worst parameter's bulk ESS over the seconds of tuning and drawing, without compiling."""
    ess = min(float(each.min()) for each in az.ess(idata).data_vars.values())
    return ess / idata.posterior.attrs["sampling_time"]


def rate():
    X, y = logistic_data(2000, 50)
    plain, dropout = logistic_model(X, y, None), logistic_model(X, y, 0.3)
    runs = [
        (
            bd.sample(model=dropout, random_seed=seed, progressbar=False, **OPTIONS),
            pm.sample(model=plain, random_seed=seed, nuts_sampler="nutpie", **OPTIONS),
        )
        for seed in range(3)
    ]
    ours, peer = np.median([[effective_rate(idata) for idata in pair] for pair in runs], axis=0)
    work = f"Logistic 2,000 x 50, {runs[0][0].posterior.attrs['method']}"
    report(f"{work}; nutpie, plain model", ours, peer, "ESS/s", ">= 0.25")

    # A whole run on fixed masks takes most of an hour. Its posterior has the plain one's shape,
    # so this credits it with as many effective draws for each gradient as nutpie made there.
    fixed = value_and_gradient(bd.average_masks(dropout, expectation="monte_carlo"))
    point = 0.2 * np.random.default_rng(0).normal(size=51)
    [seconds] = best_times(lambda: fixed(point), rounds=3, repeat=2)
    idata = runs[0][1]
    ess = effective_rate(idata) * idata.posterior.attrs["sampling_time"]
    best_case = ess / (float(idata.sample_stats["n_steps"].sum()) * seconds / OPTIONS["cores"])
    report(f"{work}; 1,024 masks (estimate, no tuning)", ours, best_case, "ESS/s", ">= 100")


def wait():
    thinned = "bd.Dropout('w_tilde', w, 0.3)"
    scripts = (
        FIRST_DRAWS.format(imports=", bayesdrop as bd", weights=thinned, library="bd"),
        FIRST_DRAWS.format(imports="", weights="w", library="pm"),
    )
    calls = [lambda s=s: subprocess.run([sys.executable, "-c", s], check=True) for s in scripts]
    # The first round fills PyTensor's cache on disk, and the least time is that of a later one.
    ours, peer = best_times(*calls, rounds=3, repeat=1)
    report("First draws in a new process, logistic 200 x 5; plain PyMC", ours, peer, "s", "<= 1.5")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["rate", "wait"]:
        with threadpool_limits(1):  # For the peer too: each chain has one core.
            {"rate": rate, "wait": wait}[part]()
