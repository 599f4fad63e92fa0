"""How close each method comes to a known dropout posterior, and how long it takes.

python -m benchmarks.methods [linear] [logistic] [Pima] [non-affine] [large]
"""

import logging
import sys
import time
import warnings
from functools import partial

import numpy as np

import bayesdrop as bd
from benchmarks.reference_posteriors import (
    CASES,
    METHODS,
    PRIOR_SD,
    RATE,
    Moments,
    diabetes,
    fit,
    large_logistic,
)

PEER = "NUTS (PyMC's own)"


def conjugate():
    """GLM's normal family, in which σ is unknown, against its Student-t closed form."""
    X, y = diabetes()
    glm = bd.GLM(X, y, rate=RATE, prior_scale=PRIOR_SD, center=None)
    idata = glm.fit(2000, chains=2, method="conjugate", random_seed=1, progressbar=False)
    # The columns are centred, so the intercept drops out; the prior of σ² adds one row's worth.
    penalty = RATE / (1 - RATE) * np.sum(X**2, axis=0) + PRIOR_SD**-2
    inverse = np.linalg.inv(X.T @ X + np.diag(penalty))
    mean = inverse @ X.T @ y
    return idata, Moments(mean, np.sqrt((y @ y - y @ X @ mean) / (len(y) - 1) * np.diag(inverse)))


def runs(name):
    """(method, a function that fits it), the peer first."""
    case = CASES[name]()
    methods = {PEER: {"method": "nuts", "nuts_sampler": "pymc"}}
    methods |= {method: options for method, (options, *_) in METHODS.items()}
    if name in ("logistic", "non-affine"):
        methods = {method: methods[method] for method in methods if "VB," not in method}
        del methods["ADVI, diagonal"]
    # The references are found here, off the clock.
    _ = case.truth, "ADVI, diagonal" in methods and case.mean_field
    for method, options in methods.items():
        yield method, partial(fit, case, options)
    if name == "linear":
        yield "conjugate (`GLM`)", conjugate


def large():
    """The step where equation (10), its surrogate, is far from the posterior."""
    case, gaussian_mode = large_logistic()
    options = {"tune": 300, "chains": 1, "random_seed": 1, "progressbar": False}
    idata = bd.sample(1200, model=case.model, method="step", **options)
    error, ratio = Moments.of(idata).errors(case.truth)
    bias = np.max(np.abs(gaussian_mode - case.truth.mean) / case.truth.sd)
    print(f"20,000 rows: equation (10) is {bias:.1f} sd off; the step {error:.2f} sd, ", end="")
    print(f"sd ratio {ratio:.2f}, {diagnostic(idata)}", end="")
    print(f", sd of its correction {float(idata.sample_stats['correction'].std()):.2f}")


def diagnostic(idata):
    if "pareto_k" in idata.posterior.attrs:
        return f"k = {idata.posterior.attrs['pareto_k']:.2f}"
    if idata.posterior.attrs["method"] in ("step", "split_hmc"):
        return f"{float(idata.sample_stats['acceptance_rate'].mean()):.0%} accepted"
    return ""


def main(names):
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*Pareto k")  # The table shows it.
    print("| case | method | mean error | sd ratio | seconds | × PyMC's NUTS | diagnostic |")
    print("| --- " * 7 + "|")
    for name in (name for name in names if name != "large"):
        times = {}
        for method, run in runs(name):
            start = time.perf_counter()
            idata, truth = run()
            times[method] = seconds = time.perf_counter() - start
            error, ratio = Moments.of(idata).errors(truth)
            figures = f"{error:.2f} | {ratio:.2f} | {seconds:.1f} | {seconds / times[PEER]:.2f}"
            print(f"| {name} | {method} | {figures} | {diagnostic(idata)} |", flush=True)
    if "large" in names:
        large()


if __name__ == "__main__":
    main(sys.argv[1:] or [*CASES, "large"])
