"""How a GLM's time and memory grow with its data. Each fit has a process of its own.

    python -m benchmarks.growth [CASE ...]

Time is processor time on one thread. Memory is the peak resident size, on Linux; "extra" is what
lies beyond the imports, X and the draws.
"""

import argparse
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
from scipy import sparse
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from bayesdrop.exceptions import ApproximationWarning

DRAWS = 200


def dense(rows, rng):
    return rng.standard_normal((rows, 50))


def wide(columns, rng):
    return rng.standard_normal((500, columns))


def words(rows, rng, each=50):
    """Rows of ones among 100,000 columns, whose frequencies fall off as those of words do."""
    edges = np.geomspace(40, 100_040, each + 1).round().astype(np.int32) - 40
    edges = np.maximum(edges, 3 * np.arange(each + 1, dtype=np.int32))
    columns = rng.integers(edges[:-1], edges[1:], (rows, each), dtype=np.int32)
    starts = np.arange(0, rows * each + 1, each, dtype=np.int32)
    return sparse.csr_array((np.ones(columns.size), columns.ravel(), starts), (rows, 100_000))


def fuller(each, rng):
    return words(20_000, rng, each)


# The data, and its size before it grows tenfold: rows, columns or non-zeros in each row.
SHAPES = {
    "dense": (dense, 30_000),
    "wide": (wide, 4000),
    "sparse": (words, 20_000),
    "fuller": (fuller, 20),
}
CASES = [f"{shape}-{method}" for shape in SHAPES for method in ("conjugate", "laplace")]


def fit(X, h, method, draws):
    family = "normal" if method == "conjugate" else "bernoulli"
    glm = bd.GLM(X, h if family == "normal" else h > 0, family=family, rate=0.3, prior_scale=1)
    return glm.fit(draws, chains=1, method=method, random_seed=0)


def measure(make, size, method):
    """Seconds, then the bytes of X, of the extra memory and of the whole process."""
    warnings.simplefilter("ignore", ApproximationWarning)  # Pareto k, with 100,000 parameters.
    rng = np.random.default_rng(0)
    small = dense(200, rng)[:, :3]  # Imports and kernels load here.
    fit(
        small if make in (dense, wide) else sparse.csr_array(small), rng.normal(size=200), method, 5
    )
    X = make(size, rng)
    h = X @ rng.normal(size=X.shape[1])
    h = 2 * (h - h.mean()) / h.std() + rng.logistic(size=len(h))
    before, start = psutil.Process().memory_info().rss, time.process_time()
    with threadpool_limits(1):
        idata = fit(X, h, method, DRAWS)
    seconds = time.process_time() - start
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    held = X.data.nbytes + X.indices.nbytes if sparse.issparse(X) else X.nbytes
    return seconds, held, peak - before - idata.posterior["w"].nbytes, peak


def run(case):
    shape, method = case.split("-")
    make, size = SHAPES[shape]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        small, large = (pool.submit(measure, make, n, method).result() for n in (size, 10 * size))
    seconds, held, extra, peak = large
    print(
        f"| {case} | {held / 1e6:.0f} MB | {seconds:.1f} s | {seconds / small[0]:.1f}× | "
        f"{extra / held:.1f}× X | {extra / small[2]:.1f}× | {peak / 1e9:.2f} GB |",
        flush=True,
    )


def main(cases=CASES):
    print("| case | X | time | its growth | extra memory | its growth | whole process |")
    for case in cases:
        run(case)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="all of them by default")
    main(parser.parse_args().cases or CASES)
