"""Groups that the fit lacks: which they are, and whether a model allows them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph import Variable

from bayesdrop._graph.entries import Entries, axis_of, has_population, over, sources
from bayesdrop._graph.mask import parameters_of
from bayesdrop._numerics.labels import places_of
from bayesdrop._routes.model.population import NewGroups
from bayesdrop.exceptions import UnsupportedModelError, _warn


def new_groups(
    posterior: xr.Dataset, model: pm.Model, outputs: Sequence[str], given: Collection[str]
) -> NewGroups:
    """The model's labels that the fit lacks, if its densities and `outputs` allow its labels.

    The caller has `given` the labels of some dims, and so expects them to be matched.
    """
    found, fitted = {}, [rv for rv in parameters_of(model) if rv.name in posterior]
    for dim, labels in model.coords.items():
        if labels is None:
            continue
        if not (own := over(model, dim, fitted)):
            _check_not_groups(posterior, model, dim, fitted)
            continue
        if bare := [rv.name for rv in own if dim not in posterior[rv.name].indexes]:
            if dim in given:
                raise ValueError(
                    f"The draws of {bare} have no labels for {dim!r}, so `coords` cannot be "
                    "matched to them. Give them the fit's labels with `rename` and `assign_coords`."
                )
            continue
        if (places := places_of(labels, posterior.indexes[dim])) is not None:
            follow_groups(model, dim, labels, posterior.indexes[dim], [model[n] for n in outputs])
            if (places < 0).any():
                found[dim] = places < 0
                for rv in own:
                    _check_population(model, rv, _lacks(repr(rv.name), dim, labels, places < 0))
    return found


def _check_not_groups(
    posterior: xr.Dataset, model: pm.Model, dim: str, fitted: Sequence[Variable]
) -> None:
    """``Deterministic("a", τ * z, dims="g")`` does not label the entries of z."""
    known = posterior.indexes.get(dim)
    if known is None or over(model, dim, model.observed_RVs):
        return
    bare = [
        rv.name
        for var in over(model, dim, model.deterministics)
        for rv in sources(fitted, var)
        if rv.name not in model.named_vars_to_dims and len(known) in posterior[rv.name].shape[2:]
    ]
    if bare and places_of(model.coords[dim], known) is not None:
        raise ValueError(
            f"The labels of {dim!r} are not the fit's, but {bare[0]!r} does not have that dim, so "
            f"its draws cannot be matched to them. Declare it with dims={dim!r}."
        )


def follow_groups(
    model: pm.Model,
    dim: str,
    labels: Sequence[Any],
    known: Sequence[Any],
    outputs: Sequence[Variable] = (),
) -> Entries:
    """Refuse to go from the `known` labels to `labels` if the groups depend on each other."""
    variables, places = over(model, dim, parameters_of(model)), np.array(places_of(labels, known))

    def refusal(tied: Sequence[Variable], why: str) -> UnsupportedModelError:
        names = ", ".join(repr(rv.name) for rv in tied)
        change = f"The labels of {names} are not the fit's"
        change = _lacks(names, dim, labels, places < 0) if places.min() < 0 else change
        return UnsupportedModelError(
            f"{change}, and the entries depend on each other along {dim!r}: {why}. Keep the fit's "
            "labels, in their order. A group that is in the fit with no rows is predicted as new."
        )

    for rv in variables if places.min() < 0 else ():
        transform = model.rvs_to_transforms[rv]
        joint = max(getattr(each, "ndim_supp", 0) or 0 for each in (rv.owner.op, transform))
        if axis_of(model, rv, dim) >= rv.ndim - joint:
            raise refusal([rv], "they have one joint prior")
    try:
        entries = Entries(model, dim, outputs)
    except (AssertionError, IndexError, ValueError) as error:
        raise ValueError(
            f"The sizes along {dim!r} do not agree. Everything that has a value for each of its "
            "labels must be a pm.Data with new values, or be sized by `dims` and not by `shape`."
        ) from error
    is_shuffle = len(places) == len(known) and places.min() >= 0
    for tie, is_ordered in entries.ties:
        if is_ordered or not is_shuffle:
            how = "the model combines them, as a sum, a centring or a GP does"
            how = f"the Potential {tie.name!r} weighs them" if tie in model.potentials else how
            raise refusal(sources(variables, tie) or variables, how)
    return entries


def _check_population(model: pm.Model, rv: Variable, lacks: str) -> None:
    if rv.owner.op.name in ("flat", "half_flat"):
        raise UnsupportedModelError(f"{lacks}, and its flat prior cannot be drawn from.")
    if not has_population(model, rv):
        _warn(
            f"{lacks}, and learnt no population for it, since its prior is constant. So new labels "
            "are drawn from that prior. If that is too wide, fit the effects' mean and sd."
        )


def _lacks(names: str, dim: str, labels: Any, is_new: np.ndarray) -> str:
    label = pd.Index(list(labels)).to_list()[is_new.argmax()]
    return f"The fit has no draws of {names} for {dim} {label!r}"
