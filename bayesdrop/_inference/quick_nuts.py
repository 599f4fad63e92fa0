"""nutpie's NUTS on an interpreted density, for runs that would end before a compiler did."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import nutpie
from numpy.typing import NDArray
from nutpie.compiled_pyfunc import from_pyfunc
from xarray import DataTree

from bayesdrop._inference.flat import FlatDensity

_IN_NUTPIE = {name: name for name in ("draws", "tune", "chains", "cores", "target_accept")}
_IN_NUTPIE["max_treedepth"] = "maxdepth"
OPTIONS = {*_IN_NUTPIE, "random_seed", "quiet", "compute_convergence_checks"}
_TUNE = 400  # nutpie's default
_POLL_SECONDS = 0.1
_HEAD_START = 0.25  # of the calls allowed, since the first draws of tuning take the most


def nutpie_options(options: Mapping[str, Any]) -> dict[str, Any]:
    # nutpie cannot do with no tuning at all.
    given = {new: options[old] or 1 for old, new in _IN_NUTPIE.items() if old in options}
    return given | {"seed": options["random_seed"], "save_warmup": False, "progress_bar": False}


def quick_nuts(flat: FlatDensity, options: Mapping[str, Any]) -> DataTree | None:
    """nutpie's result, with the draws as "vector"; None once it is clear that compiling pays."""
    tune = options.get("tune", _TUNE)
    run = _Run(flat, draws=options["chains"] * (options["draws"] + tune))
    centre = flat.start(None, np.random.default_rng(options["random_seed"]))
    if flat.interpreted_calls < run.draws or not np.isfinite(np.hstack(run.logp(centre))).all():
        return None
    # A kept entry is multiplied by 1/p, so at a high rate the usual scatter starts far too wide.
    masks = flat.plan.density.affine.masks.values()
    scatter = 1 - max((mask.rates.max() for mask in masks), default=0.0)

    def start(seed: int) -> NDArray:
        return centre + np.random.default_rng(seed).uniform(-scatter, scatter, flat.size)

    model = from_pyfunc(
        flat.size,
        lambda: run.logp,
        lambda *_: run.expand,
        [np.dtype(float)],
        [(flat.size,)],
        ["vector"],
        make_initial_point_fn=start,
    )
    began = time.perf_counter()
    # Python runs one thread at a time, and chains that take turns make the count repeatable.
    sampler = nutpie.sample(model, blocking=False, **nutpie_options(options) | {"cores": 1})
    idata = _result(sampler, run)
    if idata is None:
        flat.stop_interpreting()
        return None
    idata["posterior"].attrs["sampling_time"] = time.perf_counter() - began
    idata["posterior"].attrs["tuning_steps"] = tune
    return idata


class _Run:
    """What nutpie calls. An exception would crash its threads, so this only sets a flag."""

    def __init__(self, flat: FlatDensity, draws: int) -> None:
        self.draws, self.has_given_up = draws, False
        self._log_density, self._allowed = flat.under([]), flat.interpreted_calls
        self._calls = self._drawn = 0

    def logp(self, vector: NDArray) -> tuple[float, NDArray]:
        self._calls += 1
        if self._calls >= self._allowed * min(_HEAD_START + self._drawn / self.draws, 1):
            self.has_given_up = True
        if not self.has_given_up:
            try:
                return self._log_density(vector)
            except Exception:  # The compiled run will meet the same fault, and say what it is.
                self.has_given_up = True
        return -float(vector @ vector) / 2, -vector

    def expand(self, vector: NDArray) -> dict[str, NDArray]:
        self._drawn += 1
        return {"vector": np.array(vector)}


def _result(sampler: Any, run: _Run) -> DataTree | None:
    """After Ctrl-C, the draws so far."""
    try:
        while not run.has_given_up:
            with suppress(TimeoutError):
                idata = sampler.wait(timeout=_POLL_SECONDS)
                return None if run.has_given_up else idata
    except KeyboardInterrupt:
        idata = sampler.abort()
        if run.has_given_up:
            raise
        return idata
    sampler.cancel()
    return None
