"""What new data reach: some output must read them, and no row may borrow from the other rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import NDArray
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, graph_replace
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.entries import distribution_parameters, sources
from bayesdrop._graph.evaluation import current_value, downstream, shape_of, shapes_of
from bayesdrop._graph.mark import digest
from bayesdrop._routes.model.dispersion import unscaled
from bayesdrop._routes.model.over_draws import interpreted
from bayesdrop._workflow.matching import dims_of, row_axis
from bayesdrop.exceptions import _warn


def changed_data(idata: xr.DataTree, model: pm.Model, predicting: pm.Model) -> list[str]:
    """The data of `predicting` that differ from the fit's record, or else from the model's own."""
    recorded = idata["constant_data"].data_vars if "constant_data" in idata.children else {}
    changed = []
    for var in predicting.data_vars:
        old = recorded[var.name].values if var.name in recorded else current_value(model[var.name])
        if isinstance(var, SharedVariable) and digest(old) != digest(current_value(var)):
            changed.append(var.name)
    return changed


def check_read(
    fitted: pm.Model,
    model: pm.Model,
    changed: Sequence[str],
    given: Collection[str],
    names: Sequence[str],
) -> None:
    """Refuse new data that nothing reads, where the model may be reading their old values.

    It cannot be, if they have a new number of rows and the outputs `names` have followed.
    """
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    outputs = model.basic_RVs + model.deterministics + model.potentials + observations
    unread = [name for name in changed if downstream([model[name]], outputs).isdisjoint(outputs)]
    if len(unread) < len(changed):
        unread = [name for name in unread if name in given]

    def is_resized(name: str) -> bool:
        return shape_of(fitted[name]) != shape_of(model[name])

    if any(map(is_resized, names)):
        unread = [name for name in unread if not is_resized(name)]
    if unread:
        raise ValueError(
            f"The data {unread} reach no output: nothing in the model reads their values. Compute "
            f"the predictor from the variable that pm.Data({unread[0]!r}, ...) returns, and not "
            "from the array that was put in it; or leave them as they were."
        )


def check_not_fitted_away(
    model: pm.Model,
    changed: Sequence[str],
    names: Sequence[str],
    fitted: Collection[str],
    relabelled: Collection[str],
) -> None:
    """Refuse new data that reach the outputs only through variables whose draws are fixed."""
    outputs, fixed = [model[name] for name in names], [model[name] for name in fitted]
    stand_ins = {rv: rv.type() for rv in fixed}
    cut = graph_replace(outputs, stand_ins, strict=False)
    needed = set(ancestors(outputs))
    for name in changed:
        if not downstream([model[name]], cut).isdisjoint(cut):
            continue
        readers = [rv for rv in fixed if rv in needed and sources([model[name]], rv)]
        dims = {dim for rv in readers for dim in dims_of(model, rv)}
        if readers and dims.isdisjoint(relabelled):
            raise ValueError(
                f"The data {name!r} reach no output but through the prior of {readers[0].name!r}, "
                "whose draws are those of the fit. To draw its entries afresh, give it a dim, and "
                "name the new entries in `coords`."
            )


def check_rows_apart(
    fitted: pm.Model,
    new: Mapping[str, NDArray],
    names: Sequence[str],
    draw: Mapping[str, NDArray],
    relabelled: Collection[str],
) -> None:
    """Refuse outputs in which a row depends on a summary of all the rows, such as their mean.

    `fitted` is the test-stage model on the fit's data, and `draw` holds its free variables.
    """
    outputs = list(_outputs_by_row(fitted, names, draw))
    row_counts = {shape[0] for shape in shapes_of([fitted[name] for name in names]) if shape}
    for length, axes in _by_length(fitted, new).items():
        dims = {dims_of(fitted, var)[axis] for var, axis in axes.items()}
        if length in row_counts:
            watched = outputs
        elif not dims.isdisjoint(relabelled):  # Groups are watched until they are handed to rows.
            random = downstream(fitted.basic_RVs, outputs)
            watched = [var for var in ancestors(outputs, fitted.basic_RVs) if var not in random]
        else:
            continue
        sees_later, sees_earlier = _dependence(fitted, watched, axes, draw)
        title = f"Each row's prediction depends on the other rows of {[var.name for var in axes]}"
        if sees_later:
            raise ValueError(
                f"{title}, as when the model takes their mean, sd or range, so new rows would not "
                "be treated as the fit's were. Compute such a summary from the training array "
                "itself, as in (x - values.mean()) / values.std(), where x is the pm.Data."
            )
        if sees_earlier and not all(_extends(var, new[var.name], k) for var, k in axes.items()):
            _warn(
                f"{title} that come before it, as with a lag or a running sum. The new rows are "
                "taken as a series of their own. To continue the fit's, put its rows before them."
            )


def _outputs_by_row(
    model: pm.Model, names: Sequence[str], fitted: Collection[str]
) -> Iterator[Variable]:
    """The Deterministics that are asked for, and the parameters of whatever is drawn."""
    outputs = [model[name] for name in names]
    yield from (var for var in outputs if var in model.deterministics)
    for rv in ancestors(outputs, blockers=[model[name] for name in fitted]):
        if rv in model.basic_RVs and rv.name not in fitted:
            yield from (var for var, _ in distribution_parameters(unscaled(rv)))


def _by_length(model: pm.Model, new: Mapping[str, NDArray]) -> dict[int, dict[Variable, int]]:
    """Each variable's axis of rows, by its length. A mere reordering changes no summary."""
    found: dict[int, dict[Variable, int]] = {}
    for name, values in new.items():
        if not (var := model[name]).ndim:
            continue
        old, axis = current_value(var), row_axis(model, var)
        if old.shape[axis] > 1 and not np.array_equal(np.sort(old, axis), np.sort(values, axis)):
            found.setdefault(old.shape[axis], {})[var] = axis
    return found


def _extends(var: Variable, values: NDArray, axis: int) -> bool:
    old = np.moveaxis(current_value(var), axis, 0)
    return np.array_equal(old, np.moveaxis(values, axis, 0)[: len(old)])


def _dependence(
    model: pm.Model, graphs: Sequence[Variable], axes: Mapping[Variable, int], draw: Mapping
) -> tuple[bool, bool]:
    """Whether the first half of the rows feels the second, and whether the second feels the first.

    Each half is put at the data's lowest values and at their highest, which any summary shows.
    """
    below = downstream(axes, graphs)
    graphs = [var for var in graphs if var in below and isinstance(var, pt.TensorVariable)]
    if not graphs:
        return False, False
    inputs = {var: var.type() for var in axes}
    constants = {
        rv: rv.type.filter_variable(pt.constant(np.asarray(value, rv.dtype)))
        for rv in ancestors(graphs, blockers=model.basic_RVs)
        if rv in model.basic_RVs
        for value in [draw[rv.name] if rv.name in draw else np.ones(shape_of(rv))]
    }
    graphs = graph_replace(graphs, inputs | constants, strict=False)
    _, evaluate = interpreted(graphs, list(inputs.values()))
    [length] = {shape_of(var)[axis] for var, axis in axes.items()}
    found = {}
    for ends in product((np.min, np.max), repeat=2):
        try:
            found[ends] = evaluate(*(_halves(var, axis, *ends) for var, axis in axes.items()))
        except np.linalg.LinAlgError:  # Equal rows make a kernel singular, which shows nothing.
            return False, False

    def differ(first: Any, second: Any, rows: slice) -> bool:
        for a, b in zip(found[first], found[second], strict=True):
            places = tuple(rows if size == length else slice(None) for size in a.shape)
            is_by_row = length in a.shape and a.shape == b.shape
            if is_by_row and not np.allclose(a[places], b[places], 1e-9, 1e-12, equal_nan=True):
                return True
        return False

    early, late = slice(length // 2), slice(length // 2, None)
    sees_later = any(differ((end, np.min), (end, np.max), early) for end in (np.min, np.max))
    sees_earlier = any(differ((np.min, end), (np.max, end), late) for end in (np.min, np.max))
    return sees_later, sees_earlier


def _halves(var: Variable, axis: int, first: Any, second: Any) -> NDArray:
    values = np.array(current_value(var))
    rows = np.moveaxis(values, axis, 0)
    half = len(rows) // 2
    rows[:half], rows[half:] = first(rows, axis=0), second(rows, axis=0)
    return values
