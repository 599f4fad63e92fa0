"""What exact dropout costs NumPyro: its whole time on a logistic model, compiling included.

python -m benchmarks.jax_sampling [small] [tall] [device]

`device` times only the array form that an accelerator runs, and is not run by default.
"""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from bayesdrop._kernel import on_device
from bayesdrop._kernel.numba import Layout
from benchmarks.timing import best_times, report

RATE = 0.3


def whole_time(rows: int, features: int, target: str) -> None:
    # Imported here so that `device` needs only NumPy, SciPy and JAX.
    import pymc as pm

    import bayesdrop as bd
    from benchmarks.kernel import logistic_data, logistic_model
    from benchmarks.sampling import OPTIONS

    def run(sample, rate, **options):
        jax.clear_caches()
        model = logistic_model(*logistic_data(rows, features), rate)
        sample(model=model, nuts_sampler="numpyro", random_seed=0, **OPTIONS | options)

    run(pm.sample, None, draws=5, tune=5, compute_convergence_checks=False)  # Pays for imports.
    calls = partial(run, bd.sample, RATE), partial(run, pm.sample, None)
    ours, peer = best_times(*calls, rounds=1, repeat=1)
    report(f"NumPyro, logistic {rows:,} x {features}; plain model", ours, peer, "s", target)


def gradients(rows: int, features: int) -> None:
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(rows, features)), jnp.asarray(rng.normal(size=features) / features**0.5)
    noise_of = on_device.noise_maker(Layout.of(X, np.full(features, RATE)))

    def plain(w):
        return jax.nn.softplus(X @ w).sum()

    def thinned(w):
        return plain(w) + on_device.softplus_gap(noise_of(X @ w, jnp.zeros(rows), w))[0].sum()

    calls, waits = [], []
    for function in (thinned, plain):
        began, compiled = time.perf_counter(), jax.jit(jax.value_and_grad(function))
        calls.append(lambda compiled=compiled: jax.block_until_ready(compiled(w)))
        calls[-1]()
        waits.append(time.perf_counter() - began)
    work = f"Arrays on {jax.default_backend()}, logistic {rows:,} x {features}"
    report(f"{work}; compiling", *waits, "s", "none")
    report(f"{work}; a gradient", *1e3 * np.array(best_times(*calls, rounds=3)), "ms", "none")


def device() -> None:
    jax.config.update("jax_enable_x64", True)
    gradients(189, 2)
    gradients(2000, 50)


PARTS = {
    "small": partial(whole_time, 189, 2, "<= 5"),
    "tall": partial(whole_time, 2000, 50, "<= 10"),
    "device": device,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or ("small", "tall"):
        PARTS[part]()
