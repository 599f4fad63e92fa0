"""Groups that the fit lacks: whether a model allows them, and drawing them from the population."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, toposort

from bayesdrop._graph.entries import Entries, axis_of, has_population, over, sources
from bayesdrop._graph.evaluation import joint_shape, substitute
from bayesdrop._graph.mask import parameters_of
from bayesdrop._numerics.labels import places_of
from bayesdrop._stage.calibration import Draws, with_values
from bayesdrop.exceptions import UnsupportedModelError, _warn

# For each dim that has new groups, which of its labels they are.
type NewGroups = Mapping[str, np.ndarray]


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


def with_new_groups(
    draws: xr.Dataset, model: pm.Model, new: NewGroups, rng: np.random.Generator
) -> xr.Dataset:
    """`draws` with the new groups' entries drawn from the population, given each draw's parents."""
    variables = [model[name] for name in draws.data_vars]
    if not (changed := [rv for rv in variables if np.any(_is_new(model, rv, new))]):
        return draws
    given = {rv: rv.type(rv.name) for rv in variables}
    values: dict[Variable, Variable] = {}
    for rv in (out for node in toposort(variables) for out in node.outputs if out in given):
        value = given[rv]
        if rv in changed:
            value = pt.where(_is_new(model, rv, new), substitute(rv, values), value)
        values[rv] = rv.type.filter_variable(value.astype(rv.dtype))
    outputs = [values[rv] for rv in changed]
    inputs = [var for var in given.values() if var in set(ancestors(outputs))]
    # Run a few thousand times only, so NumPy beats waiting for numba.
    function = pm.compile(inputs, outputs, int(rng.integers(2**62)), mode="FAST_COMPILE")
    arrays = [np.concatenate(draws[var.name].values).astype(var.dtype) for var in inputs]
    with np.errstate(all="ignore"):
        drawn = [function(*each) for each in zip(*arrays, strict=True)]
    by_variable = zip(changed, zip(*drawn, strict=True), strict=True)
    return with_values(draws, {rv.name: np.array(each) for rv, each in by_variable})


def with_typical_groups(draws: Draws, model: pm.Model, new: NewGroups, fitted: Draws) -> Draws:
    """With each new group at the mean of the `fitted` ones, and so free of their sd."""
    typical = dict(draws)
    for name, values in draws.items():
        for dim in (dim for dim in new if over(model, dim, [model[name]])):
            mean = fitted[name].mean(axis=1 + axis_of(model, model[name], dim), keepdims=True)
            if joint_shape(mean.shape, values.shape) != values.shape:
                mean = fitted[name].mean(axis=tuple(range(1, values.ndim)), keepdims=True)
            is_new = _is_new(model, model[name], {dim: new[dim]})
            typical[name] = np.where(is_new, mean, typical[name]).astype(values.dtype)
    return typical


def _is_new(model: pm.Model, rv: Variable, new: NewGroups) -> np.ndarray:
    """It broadcasts against `rv`."""
    is_new = np.zeros((), bool)
    for dim in (dim for dim in new if over(model, dim, [rv])):
        is_new = is_new | new[dim].reshape(-1, *[1] * (rv.ndim - axis_of(model, rv, dim) - 1))
    return is_new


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
