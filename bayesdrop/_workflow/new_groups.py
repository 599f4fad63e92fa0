"""Groups that the fit lacks: whether a model allows them, and drawing them from the population."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import support_point
from pymc.pytensorf import reseed_rngs
from pytensor import scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.einsum import Einsum

from bayesdrop._graph.entries import PRODUCTS, Entries, axis_of, over, sources
from bayesdrop._graph.evaluation import downstream, is_elemwise, substitute
from bayesdrop._graph.mask import parameters_of
from bayesdrop._numerics.labels import places_of
from bayesdrop.exceptions import UnsupportedModelError, _warn

# For each dim that has new groups, which of its labels they are.
type NewGroups = Mapping[str, np.ndarray]
# By variable, the factor on a new group's deviation from its parent. The default is 1.
type Widths = Mapping[str, Any]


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
    draws: xr.Dataset, model: pm.Model, new: NewGroups, widths: Widths, rng: np.random.Generator
) -> xr.Dataset:
    """`draws` with the new groups' entries drawn from the population, given each draw's parents."""
    variables = [model[name] for name in draws.data_vars]
    if not (changed := [rv for rv in variables if any(over(model, dim, [rv]) for dim in new)]):
        return draws
    given, values = population(model, variables, new, widths)
    function = forward(draws, given, [values[rv] for rv in changed])
    rows = function(range(draws.sizes["chain"] * draws.sizes["draw"]), rng.integers(2**62))
    return draws.assign(
        {
            rv.name: draws[rv.name].copy(data=np.reshape(drawn, draws[rv.name].shape))
            for rv, drawn in zip(changed, rows, strict=True)
        }
    )


def population(
    model: pm.Model,
    variables: Sequence[Variable],
    new: NewGroups,
    widths: Widths,
    *,
    children_follow: bool = False,
) -> tuple[dict[Variable, Variable], dict[Variable, Variable]]:
    """A stand-in for a draw of each variable, and its value once the new groups are drawn.

    With `children_follow`, any other variable keeps its deviation from a parent that is redrawn.
    """
    given = {rv: rv.type(rv.name) for rv in variables}
    values: dict[Variable, Variable] = {}
    for rv in (out for node in toposort(variables) for out in node.outputs if out in given):
        is_new, value = np.zeros((), bool), given[rv]
        for dim in (dim for dim in new if over(model, dim, [rv])):
            is_new = is_new | new[dim].reshape(-1, *[1] * (rv.ndim - axis_of(model, rv, dim) - 1))
        fresh, transform = substitute(rv, values), model.rvs_to_transforms[rv]
        if is_new.any():
            width = widths.get(rv.name)
            drawn = fresh if width is None else _moved(fresh, fresh, fresh, width, transform)
            value = pt.where(is_new, drawn, value)
        elif children_follow and can_widen(rv):
            parents = sources([other for other in variables if other is not rv], rv)
            if any(values[parent] is not given[parent] for parent in parents):
                before = substitute(rv, {parent: given[parent] for parent in parents})
                value = _moved(value, before, fresh, 1.0, transform)
        values[rv] = rv.type.filter_variable(value.astype(rv.dtype))
    return given, values


def _moved(x: Variable, old: Variable, new: Variable, width: Any, transform: Any) -> Variable:
    """The centre of `new`, plus `width` times the deviation of `x` from the centre of `old`."""
    if transform is None:
        return support_point(new) + width * (x - support_point(old))
    start, end = (transform.forward(support_point(rv), *rv.owner.inputs) for rv in (old, new))
    moved = end + width * (transform.forward(x, *old.owner.inputs) - start)
    return transform.backward(moved, *new.owner.inputs)


def can_widen(rv: Variable) -> bool:
    return rv.dtype.startswith("float")


def forward(
    draws: xr.Dataset,
    given: Mapping[Variable, Variable],
    outputs: list[Variable],
    extra: Sequence[Variable] = (),
) -> Callable[..., list[np.ndarray]]:
    """The `outputs`, as a function of which draws to take, a seed and the `extra` inputs."""
    used = set(ancestors(outputs))
    inputs = [var for var in given.values() if var in used]
    # Run a few thousand times only, so NumPy beats waiting for numba.
    function, updates = pm.compile(
        [*inputs, *extra],
        outputs,
        mode="FAST_COMPILE",
        on_unused_input="ignore",
        return_updates=True,
    )
    arrays = [np.concatenate(draws[var.name].values).astype(var.dtype) for var in inputs]

    def run(chosen: Sequence[int], seed: int, *more: Any) -> list[np.ndarray]:
        reseed_rngs(list(updates), seed)
        with np.errstate(all="ignore"):
            results = [function(*(array[s] for array in arrays), *more) for s in chosen]
        return [np.array(each) for each in zip(*results, strict=True)]

    return run


def has_population(model: pm.Model, rv: Variable) -> bool:
    """Whether anything that was fitted sets the prior of `rv`, or scales it as in τ·z."""
    others = [other for other in parameters_of(model) if other is not rv]
    if sources(others, rv):
        return True
    outputs = model.basic_RVs + model.deterministics
    below = downstream([rv], outputs)
    for var in below - {rv}:
        op = getattr(var.owner.op, "core_op", var.owner.op)
        is_product = is_elemwise(var, ps.Mul, ps.TrueDiv) or isinstance(op, (*PRODUCTS, Einsum))
        if is_product and any(x not in below and sources(others, x) for x in var.owner.inputs):
            return True
    return False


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
