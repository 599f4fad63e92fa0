"""What exact dropout costs a sampler: effective draws per second.

python -m benchmarks.sampling [tall] [wide] [sparse]
"""

import sys

import arviz as az
import numpy as np
import pymc as pm
from scipy import sparse
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from benchmarks.kernel import logistic_data, logistic_model, value_and_gradient
from benchmarks.timing import best_times, report

OPTIONS = {"draws": 1000, "chains": 2, "cores": 2, "quiet": True, "progressbar": False}


def word_counts(rows, words):
    """About 30 words a row, with frequencies by Zipf's law, and true log odds of sd 2."""
    rng, frequencies = np.random.default_rng(0), 1 / (10 + np.arange(words))
    X = rng.poisson(30 * frequencies / frequencies.sum(), (rows, words)).astype(float)
    h = X @ rng.normal(size=words)
    return sparse.csr_matrix(X), (rng.logistic(size=rows) < 2 * (h - h.mean()) / h.std()).astype(
        int
    )


def effective_rates(idata):
    """The worst parameter's bulk and tail ESS, over the seconds of tuning and drawing."""
    sizes = [az.ess(idata, method=method).data_vars.values() for method in ("bulk", "tail")]
    worst = np.array([min(float(each.min()) for each in by_name) for by_name in sizes])
    return worst / idata.posterior.attrs["sampling_time"]


def compare(work, dropout, plain, target, seeds, is_brief=False, **peer_options):
    """Report the medians over seeds. Returns our bulk rate, and nutpie's last run.

    Unless it `is_brief`, our own sampler runs on the plain model too.
    """
    found, options = [], OPTIONS | {"compute_convergence_checks": False}
    for seed in range(seeds):
        ours = bd.sample(model=dropout, random_seed=seed, **options)
        method = ours.posterior.attrs["method"]
        peer = pm.sample(
            model=plain, random_seed=seed, nuts_sampler="nutpie", **peer_options, **options
        )
        runs = [ours, peer]
        if not is_brief:
            runs.append(bd.sample(model=plain, method=method, random_seed=seed, **options))
        found.append([effective_rates(idata) for idata in runs])
    rates, by_nutpie, *by_ours = np.median(found, axis=0)
    report(f"{work}; nutpie, plain model", rates[0], by_nutpie[0], "ESS/s", target)
    report(f"{work}; the same, in the tails", rates[1], by_nutpie[1], "ESS/s", "none")
    for bulk, _ in by_ours:
        report(f"{work}; {method}, plain model", rates[0], bulk, "ESS/s", "none")
    return rates[0], peer


def logistic_rates(work, data, rate, target, seeds):
    return compare(work, logistic_model(*data, rate), logistic_model(*data, None), target, seeds)


def tall():
    work, data = "Logistic 2,000 x 50", logistic_data(2000, 50)
    ours, idata = logistic_rates(work, data, 0.3, ">= 0.7", seeds=3)

    # A whole run on fixed masks takes most of an hour. Its posterior has the plain one's shape,
    # so this credits it with as many effective draws for each gradient as nutpie made there.
    averaged = bd.average_masks(logistic_model(*data, 0.3), expectation="monte_carlo")
    fixed, point = value_and_gradient(averaged), 0.2 * np.random.default_rng(0).normal(size=51)
    [seconds] = best_times(lambda: fixed(point), rounds=3, repeat=2)
    ess = effective_rates(idata)[0] * idata.posterior.attrs["sampling_time"]
    best_case = ess / (float(idata.sample_stats["n_steps"].sum()) * seconds / OPTIONS["cores"])
    report(f"{work}; 1,024 masks (estimate, no tuning)", ours, best_case, "ESS/s", ">= 100")


def wide():
    logistic_rates("Logistic 100 x 230", logistic_data(100, 230), 0.5, ">= 0.25", seeds=3)


def counts():
    logistic_rates("Sparse counts 2,000 x 1,000", word_counts(2000, 1000), 0.5, ">= 0.25", seeds=1)


PARTS = {"tall": tall, "wide": wide, "sparse": counts}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with threadpool_limits(1):  # For the peer too: each chain has one core.
            PARTS[part]()
