"""How close each method comes to a known dropout posterior, and how long it takes.

python -m benchmarks.methods [linear] [logistic] [Pima] [non-affine] [network] [large]
"""

import logging
import sys
import time
import warnings
from collections import defaultdict

import numpy as np

import bayesdrop as bd
from benchmarks.reference_posteriors import (
    CASES,
    METHODS,
    RATE,
    Method,
    Moments,
    conjugate,
    deep_network,
    fit,
    large_logistic,
)

PEER = "NUTS (PyMC's own)"


def runs(name):
    """(method, result, seconds, its target, the posterior), the peer first."""
    case = CASES[name]()
    peer = Method({"method": "nuts", "nuts_sampler": "pymc"}, "truth", METHODS["NUTS"].limits)
    for method, (options, target, _) in ({PEER: peer} | METHODS).items():
        start = time.perf_counter()
        idata = fit(case, options)
        yield method, idata, time.perf_counter() - start, getattr(case, target), case.truth
    if name == "linear":
        start = time.perf_counter()
        idata, truth = conjugate()
        yield "conjugate (`GLM`)", idata, time.perf_counter() - start, truth, truth


def network():
    model, truth = deep_network()
    options = {"method": "step", "expectation": "monte_carlo", "chains": 2, "cores": 1}
    idata = bd.sample(1000, tune=600, model=model, random_seed=1, progressbar=False, **options)
    for label, rate in (("the dropout posterior", RATE), ("no dropout", 0.0)):
        error, ratio = Moments.of(idata, ("f", "size")).errors(truth(rate)[0])
        print(f"network: the step is {error:.2f} sd from {label}, sd ratio {ratio:.2f}")


def large():
    """The step where the Gaussian approximation, its surrogate, is far from the posterior."""
    case, gaussian_mode = large_logistic()
    options = {"tune": 300, "chains": 1, "random_seed": 1, "progressbar": False}
    idata = bd.sample(1200, model=case.model, method="step", **options)
    error, ratio = Moments.of(idata).errors(case.truth)
    bias = np.max(np.abs(gaussian_mode - case.truth.mean) / case.truth.sd)
    print(f"20,000 rows: Gaussian predictors are {bias:.1f} sd off; ", end="")
    print(f"the step {error:.2f} sd, sd ratio {ratio:.2f}, {diagnostic(idata)}", end="")
    print(f", sd of its correction {float(idata.sample_stats['correction'].std()):.2f}")


def diagnostic(idata):
    if "pareto_k" in idata.posterior.attrs:
        return f"{idata.posterior.attrs['pareto_k']:.2f}"
    if idata.posterior.attrs["method"] in ("step", "split_hmc"):
        return f"{float(idata.sample_stats['acceptance_rate'].mean()):.0%} accepted"
    return ""


def main(names):
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*Pareto k")  # The table shows it.
    cases = [name for name in names if name in CASES]
    titles = "Against its target", "Against the posterior", "Seconds"
    tables = {title: defaultdict(dict) for title in titles}
    for name in cases:
        peer = None
        for method, idata, seconds, *references in runs(name):
            peer = peer or seconds
            own, true = ("{:.2f}, {:.2f}".format(*Moments.of(idata).errors(r)) for r in references)
            cells = own, f"{true} ({diagnostic(idata)})", f"{seconds:.1f} ({seconds / peer:.2f}×)"
            for table, cell in zip(tables.values(), cells, strict=True):
                table[method][name] = cell.removesuffix(" ()")
    for title, table in tables.items() if cases else ():
        print(f"\n{title}\n\n| method | {' | '.join(cases)} |\n{'| --- ' * len(cases)}| --- |")
        for method, row in table.items():
            print(f"| {method} | {' | '.join(row.get(name, '') for name in cases)} |")
    if "network" in names:
        network()
    if "large" in names:
        large()


if __name__ == "__main__":
    main(sys.argv[1:] or [*CASES, "network", "large"])
