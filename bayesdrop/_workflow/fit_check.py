"""Whether a model and its data are those that a result was fitted to."""

import json
from collections.abc import Mapping
from typing import Any

import pymc as pm
import xarray as xr
from pymc.pytensorf import extract_obs_data
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.evaluation import current_value
from bayesdrop._graph.mark import NO_DROPOUT, UNSCALED, digest, mark_of
from bayesdrop._graph.mask import is_mask
from bayesdrop.exceptions import _warn

_NOT_THE_FITS = "The model is not the fit's"


def stored_mark(idata: xr.DataTree) -> dict[str, Any]:
    """What `bd.sample` recorded of the model; empty for draws from elsewhere."""
    return json.loads(idata["posterior"].attrs.get("model_mark", "{}"))


def check_scoring(idata: xr.DataTree, model: pm.Model, name: str) -> None:
    """Leave-one-out removes a row from the fit, so it needs the very likelihood of the fit."""
    if _is_same_builder(idata, model):
        return
    fitted, own = stored_mark(idata), mark_of(model)
    cure = "Pass the model that was sampled, with its dropout nodes and data as they were."
    if fitted and (difference := _node_difference(fitted["nodes"], own["nodes"])):
        raise ValueError(f"{_NOT_THE_FITS}: {difference}. {cure}")
    # Two graphs can be compared only if the same releases of PyMC and PyTensor built them, and
    # both have the same nodes: even a node at rate 0 changes the graph.
    is_comparable = all(fitted.get(key) == own[key] for key in ("libraries", "nodes"))
    if is_comparable and fitted["likelihoods"].get(name) == own["likelihoods"][name]:
        return
    if changed := _changed_data(idata, model, name):
        raise ValueError(
            f"The data {changed} have changed since the fit, and leave-one-out scores the fit's "
            "own rows. Restore them with `pm.set_data`; `bd.predict(data=...)` leaves them alone."
        )
    if is_comparable or _outline_differs(fitted, own, name):
        raise ValueError(
            f"{_NOT_THE_FITS}: the likelihood of {name!r} or its data have changed. {cure}"
        )


def check_predicting(idata: xr.DataTree, model: pm.Model, dropout: bool) -> None:
    """Predictions may use new data, further variables and the test-stage model."""
    if _is_same_builder(idata, model) or not (fitted := stored_mark(idata)):
        return
    own = mark_of(model)
    nodes = own["nodes"] if dropout else getattr(model, "_removed_nodes", {}) | own["nodes"]
    # A rescaled node has no effect at the test stage, so the model may lack it.
    needed = {
        name: words
        for name, words in fitted["nodes"].items()
        if dropout or name in nodes or words.endswith(UNSCALED)
    }
    if difference := _node_difference(needed, nodes):
        message = f"{_NOT_THE_FITS}: {difference}. Pass the model that was sampled."
        if dropout:
            raise ValueError(message)
        _warn(message)
    shared = own["outlines"].keys() & fitted["outlines"].keys()
    if changed := sorted(name for name in shared if _outline_differs(fitted, own, name)):
        _warn(
            f"{_NOT_THE_FITS}: the distribution, link or parameters of {changed} differ. Pass the "
            "model that was sampled, or give a variable that is meant to differ a new name."
        )


def _is_same_builder(idata: xr.DataTree, model: pm.Model) -> bool:
    attrs = idata["posterior"].attrs
    if attrs.get("modeling_interface") == "bambi":
        _warn(
            "These draws are in Bambi's form, whose intercept is not that of its PyMC model if "
            "the predictors are centred. Use the Bambi model's own `predict`."
        )
    marks = attrs.get("builder_mark"), getattr(model, "_builder_mark", None)
    if None not in marks and marks[0] != marks[1]:
        raise ValueError(
            f"{_NOT_THE_FITS}: the draws come from a builder with other data or settings. Pass "
            "the `.model` of the builder that was fitted."
        )
    return None not in marks


def _node_difference(fitted: Mapping[str, str], own: Mapping[str, str]) -> str:
    return "; ".join(
        f"{name!r} had {fitted.get(name, 'no dropout')} in the fit, and has "
        f"{own.get(name, 'no dropout')} here"
        for name in sorted({*fitted, *own})
        if fitted.get(name, NO_DROPOUT) != own.get(name, NO_DROPOUT)
    )


def _outline_differs(fitted: Mapping[str, Any], own: Mapping[str, Any], name: str) -> bool:
    is_comparable = fitted.get("libraries") == own["libraries"]
    return is_comparable and fitted["outlines"].get(name) != own["outlines"][name]


def _changed_data(idata: xr.DataTree, model: pm.Model, name: str) -> list[str]:
    """Which of the data behind the observed variable `name` differ from the result's copy."""
    observations = model.rvs_to_values[model[name]]
    used = set(ancestors([model[name]], blockers=[v for v in model.free_RVs if not is_mask(v)]))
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
