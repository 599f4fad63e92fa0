"""Ctrl-C, which PyMC and nutpie swallow and numba disguises."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pymc as pm
from xarray import DataTree

from bayesdrop._compat.pymc import NO_DRAWS
from bayesdrop._compat.pytensor import forget_ops
from bayesdrop._graph.turns import own_turn
from bayesdrop._numerics.waiting import waiting
from bayesdrop.exceptions import ConvergenceWarning, _warn


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """An interrupt that arrives inside a numba function comes out as a SystemError's cause."""
    try:
        with own_turn():
            yield
    except SystemError as error:
        cause = error.__cause__
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise
    finally:
        forget_ops()


def sample_interruptibly(model: pm.Model, options: dict[str, Any]) -> DataTree:
    """`pm.sample`. If cut short it warns and keeps the finished draws, or raises without any."""
    # nutpie splits a dim's name at its commas, as in Bambi's "bs(x, df=4)_dim".
    if any("," in str(dim) for dim in model.coords) and not options.get("step"):
        options = {"nuts_sampler": "pymc"} | options
    # A callback would keep PyMC from choosing nutpie, which needs none.
    by_pymc = options.get("step") or options.get("callback") or model.discrete_value_vars
    if options["cores"] == 1 and (by_pymc or options.get("nuts_sampler") == "pymc"):
        options = options | {"callback": _ending_later_chains(options)}
    try:
        with waiting("Compiling the sampler", only_in="compile"):
            idata = pm.sample(model=model, **options)
    except ValueError as error:
        if NO_DRAWS in str(error):
            raise KeyboardInterrupt from None
        raise
    return finished_draws(idata, model.free_RVs[0].name, options)


def finished_draws(idata: DataTree, name: str, options: dict[str, Any]) -> DataTree:
    """`name` is any variable of the posterior."""
    # nutpie pads the slower chains with NaN.
    is_drawn = idata.posterior[name].notnull()
    lengths = is_drawn.all(set(is_drawn.dims) - {"chain", "draw"}).sum("draw").to_numpy()
    if len(lengths) >= options["chains"] and lengths.min() >= options["draws"]:
        return idata
    if not lengths.any():
        raise KeyboardInterrupt
    [chains] = lengths.nonzero()
    draws = int(lengths[chains].min())
    for group in {"posterior", "sample_stats"} & set(idata.children):
        idata[group] = idata[group].isel(chain=chains, draw=slice(draws))
    idata.posterior.attrs["interrupted"] = 1
    _warn(
        f"Sampling was interrupted: the result has {len(chains)} of {options['chains']} chains, "
        f"with {draws} of {options['draws']} draws each.",
        ConvergenceWarning,
    )
    return idata


def _ending_later_chains(options: dict[str, Any]) -> Callable[..., None]:
    """On one core PyMC goes on to the next chain after an interrupt; this callback stops it."""
    kept: Counter[int] = Counter()

    def callback(*, trace: Any, draw: Any) -> None:
        if draw.chain and kept[draw.chain - 1] < options["draws"]:
            raise KeyboardInterrupt
        kept[draw.chain] += not draw.tuning
        if options.get("callback"):
            options["callback"](trace=trace, draw=draw)

    return callback
