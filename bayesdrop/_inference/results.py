"""What every method shares without PyMC: seeds, counts and the result."""

from collections.abc import Mapping, Sequence
from typing import Any

import joblib
import numpy as np
from arviz_base import from_dict
from numpy.typing import ArrayLike
from xarray import Dataset, DataTree

from bayesdrop._numerics.arguments import check_count

Seed = int | np.random.Generator | None


def as_generator(random_seed: Seed) -> np.random.Generator:
    """An integer, and a fresh generator made from it, give the same stream."""
    try:
        return np.random.default_rng(random_seed)
    except (TypeError, ValueError) as error:
        raise type(error)(
            "random_seed must be None, a non-negative integer or a numpy Generator, "
            f"not {random_seed!r}."
        ) from None


def own_stream(random_seed: Seed, use: str) -> np.random.Generator:
    """For a `use` of a fit's draws, whose random numbers must not repeat those that made them."""
    entropy = as_generator(random_seed).integers(2**63)
    return np.random.default_rng([entropy, *use.encode()])


def posterior_of(idata: Any) -> Dataset:
    """With chain and draw first."""
    if not isinstance(idata, DataTree) or "posterior" not in idata.children:
        raise TypeError(
            "`idata` must be a DataTree with a posterior group: the result of fit(), or of "
            "`bd.sample`."
        )
    posterior = idata["posterior"].to_dataset()
    for dim in ("chain", "draw"):
        if not posterior.sizes.get(dim):
            raise ValueError(
                f"The posterior of `idata` has no {dim!r} dim, or an empty one. Select with a list "
                f"or a slice, which keeps the dim, as in idata.sel({dim}=[0])."
            )
    return posterior.transpose("chain", "draw", ...)


def chain_count(chains: int | None) -> int:
    """One default for every method, so that all results have the same coordinates."""
    if chains is None:
        return max(2, min(4, joblib.cpu_count()))
    return check_count("chains", chains)


def make_result(
    posterior: Mapping[str, np.ndarray],
    *,
    chains: int,
    method: str,
    expectation: str,
    observed_data: Mapping[str, ArrayLike],
    constant_data: Mapping[str, ArrayLike] | None = None,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, str | float] | None = None,
) -> DataTree:
    """Arrange independent draws as ``pm.sample`` would.

    Each array of `posterior` holds chains × draws values along its first axis. `attrs` join
    the method and the expectation in ``posterior.attrs``.
    """
    by_chain = {
        name: values.reshape(chains, len(values) // chains, *values.shape[1:])
        for name, values in posterior.items()
    }
    groups = {"posterior": by_chain}
    for group, data in (("observed_data", observed_data), ("constant_data", constant_data)):
        if data:
            groups[group] = {name: np.array(values) for name, values in data.items()}
    return from_dict(
        groups,
        sample_dims=["chain", "draw"],
        dims={name: list(names) for name, names in (dims or {}).items()},
        coords={dim: np.array(held) for dim, held in (coords or {}).items() if held is not None},
        attrs={"posterior": {"method": method, "expectation": expectation, **(attrs or {})}},
        check_conventions=False,
    )
