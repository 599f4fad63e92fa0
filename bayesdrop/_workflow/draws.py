"""Matching a result's draws to a model."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.averaged_model import AveragedModel
from bayesdrop._graph.evaluation import shapes_of
from bayesdrop._graph.mask import parameters_of
from bayesdrop._graph.model_graph import resolve_model


def generative_model(model: pm.Model | None) -> pm.Model:
    """`model` or the enclosing one; for an averaged model, the one that it was made from."""
    model = resolve_model(model)
    return model._plan.density.model if isinstance(model, AveragedModel) else model


def posterior_of(idata: Any) -> xr.Dataset:
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("`idata` must be a DataTree with a posterior group, as from `bd.sample`.")
    return idata["posterior"].to_dataset().transpose("chain", "draw", ...)


def whole(idata: Any) -> Any:
    """Ctrl-C ends one fit early with its draws so far, and should end a whole search."""
    if idata.posterior.attrs.get("interrupted"):
        raise KeyboardInterrupt
    return idata


def parameter_draws(
    posterior: xr.Dataset, model: pm.Model, growing: Collection[str] = ()
) -> xr.Dataset:
    """The draws of the free variables alone, so that all else is computed afresh from them.

    A variable that no observation depends on may have been added since the fit, and is left out.
    The dims in `growing` may have labels that the fit lacks, whose entries are placeholders.
    """
    fitted = set(ancestors(model.observed_RVs + model.potentials))
    free = [rv for rv in parameters_of(model) if rv in fitted or rv.name in posterior]
    if not free:
        raise ValueError("`idata` has no draws of this model's variables. Pass its own result.")
    draws = {}
    for rv, shape in zip(free, shapes_of(free), strict=True):
        if rv.name not in posterior:
            raise ValueError(f"`idata` has no draws of {rv.name!r}. Pass this model's own result.")
        draws[rv.name] = own = _by_label(posterior[rv.name], model, growing)
        if own.shape[2:] != shape:
            raise ValueError(
                f"{rv.name!r} has shape {shape} in the model and {own.shape[2:]} "
                "in `idata`. A free variable changes in size only with its labels: size it by "
                "`dims` alone, and give `bd.predict` the labels in `coords`."
            )
    return xr.Dataset(draws)


def places_of(labels: Sequence[Any], known: Sequence[Any]) -> np.ndarray | None:
    """Where each label is among the `known`, or −1; None if they are the same labels in order.

    308 and "308" are one label, since an array or a file that holds any text holds only text.
    """
    own, fitted = (pd.Index(list(each)).to_flat_index() for each in (labels, known))
    if own.equals(fitted) or not fitted.is_unique:
        return None
    as_text = {str(label): place for place, label in enumerate(fitted)}
    places = fitted.get_indexer(own)
    places[places < 0] = [as_text.get(str(label), -1) for label in own[places < 0]]
    return None if np.array_equal(places, range(len(fitted))) else places


def _by_label(draws: xr.DataArray, model: pm.Model, growing: Collection[str]) -> xr.DataArray:
    """`draws` in the model's order of dims and labels, since PyMC pairs them by position."""
    dims = model.named_vars_to_dims.get(draws.name, ())
    if set(dims) != set(draws.dims[2:]):
        return draws
    for dim in dims:
        if model.coords.get(dim) is None or dim not in draws.indexes:
            continue
        own = pd.Index(model.coords[dim])
        if (places := places_of(own, draws.indexes[dim])) is None:
            continue
        if places.min() < 0 and dim not in growing:
            raise ValueError(
                f"The fit has no draws of {draws.name!r} for {dim} {own[places.argmin()]!r}. Give "
                "the model the fit's labels, or rename those of the draws with `assign_coords`."
            )
        draws = draws.isel({dim: places}).assign_coords({dim: own.to_numpy()})
    return draws.transpose("chain", "draw", *dims)
