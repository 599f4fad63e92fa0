"""Matching a result's draws to a model."""

from collections.abc import Collection
from typing import Any

import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.averaged_model import AveragedModel
from bayesdrop._graph.evaluation import shapes_of
from bayesdrop._graph.mask import parameters_of
from bayesdrop._graph.model_graph import resolve_model
from bayesdrop._numerics.labels import as_index, places_of


def generative_model(model: pm.Model | None) -> pm.Model:
    """`model` or the enclosing one; for an averaged model, the one that it was made from."""
    model = resolve_model(model)
    return model._plan.density.model if isinstance(model, AveragedModel) else model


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


def _by_label(draws: xr.DataArray, model: pm.Model, growing: Collection[str]) -> xr.DataArray:
    """`draws` in the model's order of dims and labels, since PyMC pairs them by position."""
    dims = model.named_vars_to_dims.get(draws.name, ())
    if set(dims) != set(draws.dims[2:]):
        return draws
    for dim in dims:
        if model.coords.get(dim) is None or dim not in draws.indexes:
            continue
        own = as_index(model.coords[dim])
        if (places := places_of(own, draws.indexes[dim])) is None:
            continue
        if places.min() < 0 and dim not in growing:
            raise ValueError(
                f"The fit has no draws of {draws.name!r} for {dim} {own[places.argmin()]!r}. Give "
                "the model the fit's labels, or rename those of the draws with `assign_coords`."
            )
        draws = draws.isel({dim: places}).assign_coords({dim: own.to_numpy()})
    return draws.transpose("chain", "draw", *dims)
