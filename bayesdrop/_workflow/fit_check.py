"""Whether a model and its data are those that a result was fitted to."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import xarray as xr
from pymc.pytensorf import extract_obs_data
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.evaluation import current_value
from bayesdrop._graph.mark import (
    LIBRARIES,
    digest,
    likelihood_values,
    nodes_of,
    outline,
    present_and_removed_nodes,
)
from bayesdrop._graph.mask import SUFFIX, is_mask, parameters_of
from bayesdrop._graph.provenance import provenance_of
from bayesdrop._stage.record import Fingerprint, FitRecord, NodeSetting
from bayesdrop.exceptions import _warn

_NOT_THE_FITS = "The model is not the fit's"
# How far a typical row's log density may move: by rounding, and by another release's formula.
_ROUNDING, _NEGLIGIBLE = 1e-12, 1e-4


def check_scoring(idata: xr.DataTree, model: pm.Model, name: str) -> None:
    """Leave-one-out removes a row from the fit, so it needs the very likelihood of the fit."""
    if _is_same_builder(idata, model):
        return
    record = FitRecord.of(idata)
    cure = "Pass the model that was sampled, with its dropout nodes and data as they were."
    if record.nodes is not None:
        if difference := _node_difference(record.nodes, nodes_of(model)):
            raise ValueError(f"{_NOT_THE_FITS}: {difference}. {cure}")
        if record.drops_to_zero:
            _check_no_found_parent(model, record.nodes)
    moved = _likelihood_change(record.fingerprint, model, name)
    if moved is not None and moved <= _ROUNDING:
        return
    if changed := _changed_data(idata, model, name):
        raise ValueError(
            f"The data {changed} have changed since the fit, and leave-one-out scores the fit's "
            "own rows. Restore them with `pm.set_data`; `bd.predict(data=...)` leaves them alone."
        )
    if moved is not None and moved > _NEGLIGIBLE:
        raise ValueError(
            f"{_NOT_THE_FITS}: the likelihood of {name!r} or its data have changed. {cure}"
        )


def check_predicting(idata: xr.DataTree, model: pm.Model, dropout: bool) -> None:
    """Predictions may use new data, further variables and the test-stage model."""
    record = FitRecord.of(idata)
    if _is_same_builder(idata, model) or record.nodes is None:
        return
    nodes = nodes_of(model) if dropout else present_and_removed_nodes(model)
    # A rescaled node has no effect at the test stage, so there it may differ or be missing.
    both = record.nodes, nodes
    unscaled = {name for each in both for name, node in each.items() if not node.is_rescaled}
    if difference := _node_difference(*both, among=None if dropout else unscaled):
        raise ValueError(f"{_NOT_THE_FITS}: {difference}. Pass the model that was sampled.")
    # With other data the values differ anyway. Graphs compare only within one release.
    outlines = record.fingerprint.outlines if record.fingerprint.libraries == LIBRARIES else {}
    shared = [rv for rv in model.observed_RVs if rv.name in outlines]
    if changed := sorted(rv.name for rv in shared if outline(model, rv) != outlines[rv.name]):
        _warn(
            f"{_NOT_THE_FITS}: the distribution, link or parameters of {changed} differ. Pass the "
            "model that was sampled, or give a variable that is meant to differ a new name."
        )


def has_fitted_likelihood(idata: xr.DataTree, model: pm.Model) -> bool:
    """Whether its values, with the masks at their means and beside them, are the fit's."""
    fitted = FitRecord.of(idata).fingerprint
    changes = [_likelihood_change(fitted, model, name) for name in fitted.values or ()]
    return bool(changes) and all(moved is not None and moved <= _NEGLIGIBLE for moved in changes)


def _is_same_builder(idata: xr.DataTree, model: pm.Model) -> bool:
    if idata["posterior"].attrs.get("modeling_interface") == "bambi":
        raise ValueError(
            "These draws are in Bambi's form, whose intercept is not that of its PyMC model if "
            "the predictors are centred. Use the Bambi model's own `predict`, and `bd.bambi.loo`."
        )
    is_same = FitRecord.of(idata).is_builders(provenance_of(model).builder)
    if is_same is False:
        raise ValueError(
            f"{_NOT_THE_FITS}: the draws come from a builder with other data or settings. Pass "
            "the `.model` of the builder that was fitted."
        )
    return bool(is_same)


def _node_difference(
    fitted: Mapping[str, NodeSetting], own: Mapping[str, NodeSetting], among: set[str] | None = None
) -> str:
    return "; ".join(
        f"{name!r} had {fitted.get(name, 'no dropout')} in the fit, and has "
        f"{own.get(name, 'no dropout')} here"
        for name in sorted({*fitted, *own} if among is None else among)
        if fitted.get(name, NodeSetting()) != own.get(name, NodeSetting())
    )


def _check_no_found_parent(model: pm.Model, nodes: Mapping[str, NodeSetting]) -> None:
    for mask in filter(is_mask, model.free_RVs):
        name = mask.name.removesuffix(SUFFIX)
        if mask.owner.op.found_parent and nodes.get(name, NodeSetting()).rate:
            raise ValueError(
                f"{_NOT_THE_FITS}: {name!r} drops to its parent here, but these draws come from a "
                "release that dropped to 0 by default. Give it the fit's `center`, or `center=0`."
            )


def _likelihood_change(fitted: Fingerprint, model: pm.Model, name: str) -> float | None:
    """How far a typical row's log density is from the fit's; None if the fit did not record it."""
    if fitted.values is None or fitted.values.get(name, ()) is None:
        return None
    recorded = fitted.values.get(name)
    own = recorded and likelihood_values(model, model[name], fitted.draw)
    return float(np.abs(np.subtract(own, recorded)).max()) if own and recorded else np.inf


def _changed_data(idata: xr.DataTree, model: pm.Model, name: str) -> list[str]:
    """Which of the data behind the observed variable `name` differ from the result's copy."""
    observations = model.rvs_to_values[model[name]]
    used = set(ancestors([model[name]], blockers=parameters_of(model)))
    groups = {
        "constant_data": {var.name: current_value(var) for var in model.data_vars if var in used},
        "observed_data": {name: extract_obs_data(observations)},
    }
    return [
        key
        for group, values in groups.items()
        if group in idata.children
        for key, value in values.items()
        if key in idata[group].data_vars and digest(idata[group][key].values) != digest(value)
    ]
