"""A fit asks for no more memory than there is, and leaves the process as it found it."""

import gc
import logging
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import matplotlib as mpl
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from threadpoolctl import threadpool_info

import bayesdrop as bd
from bayesdrop._graph.averaged_model import AveragedRV

X = np.random.default_rng(0).normal(size=(20, 2))
Y = X @ [2, -1] + np.sin(np.arange(20))
SHORT = {"tune": 5, "chains": 1, "quiet": True, "progressbar": False, "random_seed": 0}
# Python stands in for numba, whose compiling would take most of the time.
INTERPRETED = SHORT | {"nuts_sampler": "pymc", "compile_kwargs": {"mode": "FAST_COMPILE"}}


def model_with(size=1):
    with pm.Model() as model:
        w = pm.Normal("w", shape=2)
        pm.Deterministic("wide", pt.broadcast_to(w[0], (size,)))
        pm.Normal("y", X @ bd.Dropout("w_tilde", w, 0.3), observed=Y)
    return model


@pytest.mark.parametrize("method", ["auto", "nuts", "step", "split_hmc", "laplace", "advi"])
def test_draws_that_the_machine_cannot_hold_are_refused(method):
    with pytest.raises(ValueError, match=r"GB.*'w'.*fewer draws"):
        bd.sample(10**13, model=model_with(), method=method)
    with pytest.raises(ValueError, match=r"GB.*'wide'.*var_names"):
        bd.sample(10**6, model=model_with(10**7), method=method)


def test_tuning_counts_too():
    with pytest.raises(ValueError, match="GB"):
        bd.sample(10, tune=10**13, model=model_with())


def test_a_size_that_only_the_parameters_tell_is_no_obstacle():
    with pm.Model():
        w = pm.Flat("w", shape=2)
        pm.Deterministic("finite", w[pt.isfinite(w)])
        pm.Normal("y", X @ bd.Dropout("w_tilde", w, 0.3), observed=Y)
        idata = bd.sample(5, method="nuts", **INTERPRETED)
    assert idata.posterior["finite"].shape == (1, 5, 2)


@pytest.mark.slow
def test_a_fit_frees_its_densities():
    def living():
        gc.collect()
        return [thing for thing in gc.get_objects() if type(thing) is AveragedRV]

    before = living()
    bd.sample(5, model=model_with(), method="nuts", **INTERPRETED)
    assert not [op for op in living() if not any(op is old for old in before)]


def global_settings():
    loggers = [logging.getLogger(name) for name in ("", "pymc", "pytensor", "pymc.sampling.mcmc")]
    return (
        {name: getattr(pytensor.config, name) for name in ("mode", "cxx", "traceback__limit")},
        [library["num_threads"] for library in threadpool_info()],
        [(logger.level, list(logger.filters)) for logger in loggers],
        list(warnings.filters),
        dict.copy(mpl.rcParams),
        np.geterr(),
    )


def test_two_threads_take_turns():
    """Each thread waits, in mid-fit, for the other to be in mid-fit too."""
    meeting, met = threading.Barrier(2, timeout=1), []

    def meet(**_):
        with suppress(threading.BrokenBarrierError):
            met.append(meeting.wait())

    def fit(callback):
        idata = bd.GLM(X, Y, rate=0.3).fit(5, method="nuts", callback=callback, **INTERPRETED)
        return idata.posterior["w"].values

    alone = fit(None)
    before = global_settings()
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(fit, [meet, meet]))
    assert not met
    assert global_settings() == before
    np.testing.assert_array_equal(together, [alone, alone])
