"""Finding the calibration of a PyMC model's draws: as it is fitted, or else on first need."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import pymc as pm
import xarray as xr
from pymc.model.transform.basic import remove_minibatched_nodes
from pytensor.compile import SharedVariable

from bayesdrop._compat.pymc import without_initvals
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.mark import NO_DROPOUT, nodes_of
from bayesdrop._graph.mask import parameters_of
from bayesdrop._graph.model_graph import to_graph, to_model
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.checks import InexactDrawsError
from bayesdrop._inference.results import posterior_of
from bayesdrop._numerics.waiting import waiting
from bayesdrop._tuning.folds import read_folds
from bayesdrop._tuning.splits import fold_count
from bayesdrop._workflow.calibration import (
    DRAWS,
    Calibration,
    Draws,
    as_arrays,
    calibration_of,
    or_doubt,
)
from bayesdrop._workflow.dispersion import Dispersions, find_dispersions
from bayesdrop._workflow.draws import parameter_draws
from bayesdrop._workflow.fit_check import stored_mark
from bayesdrop._workflow.held_out import by_folds, prepare_fits
from bayesdrop._workflow.model_stage import ModelStage
from bayesdrop._workflow.row_switches import check_separable, observations
from bayesdrop.exceptions import DropoutWarning, UnsupportedModelError

_TUNE = 300


def calibrate_fit(idata: xr.DataTree, plan: Plan, options: Mapping[str, Any]) -> None:
    """Keep it with the draws, since at prediction the model may hold other data, or no nodes."""
    posterior = idata["posterior"]
    is_whole = all(rv.name in posterior for rv in parameters_of(plan.density.model))
    if not is_whole or posterior.attrs.get("interrupted"):
        return

    def find() -> Calibration:
        model = plan.density.model
        names = [rv.name for rv in parameters_of(model)]
        found = find_dispersions(model, draws := as_arrays(posterior_of(idata)[names]))
        return _find(idata, plan, draws, found, options) if any(found) else Calibration()

    or_doubt(find if plan.density.terms else Calibration).keep_in(idata)


def model_calibration(idata: xr.DataTree, model: pm.Model, noise: str) -> Calibration:
    """`model` is the generative one, and may have changed as far as `bd.predict` allows."""
    return calibration_of(idata, noise, partial(find_calibration, idata, model))


def find_calibration(idata: xr.DataTree, model: pm.Model) -> Calibration:
    """For draws that hold none, such as those of `pm.sample`."""
    fitted = stored_mark(idata).get("nodes", getattr(model, "_removed_nodes", {}) | nodes_of(model))
    dropping = {name: words for name, words in fitted.items() if words != NO_DROPOUT}
    if not dropping:
        return Calibration()
    fitted_model = remove_minibatched_nodes(without_initvals(with_fitted_data(model, idata)))
    draws = as_arrays(parameter_draws(posterior_of(idata), fitted_model))
    has_nodes = dropping.items() <= nodes_of(model).items()
    if not any(found := find_dispersions(fitted_model, draws, every=not has_nodes)):
        return Calibration()
    if not has_nodes:
        return Calibration(doubt="correcting these draws' noise needs the model with its nodes.")
    return _find(idata, Plan(MaskedDensity(fitted_model)), draws, found, {})


def with_fitted_data(model: pm.Model, idata: xr.DataTree) -> pm.Model:
    """A copy of `model` whose `pm.Data` are those that `idata` records."""
    copy = to_model(to_graph(model), model)
    kept: dict[Any, xr.DataArray] = {}
    for group in {"constant_data", "observed_data"} & idata.children.keys():
        kept |= dict(idata[group].data_vars)
    holders = {var.name: var for var in copy.data_vars}
    holders |= {rv.name: copy.rvs_to_values[rv] for rv in copy.observed_RVs}
    for name, values in kept.items():
        if isinstance(holder := holders.get(name), SharedVariable) and holder.ndim == values.ndim:
            holder.set_value(values.to_numpy().astype(holder.dtype))
        for dim in set(values.dims) & set(copy.named_vars_to_dims.get(name, ())):
            if isinstance(copy.dim_lengths[dim], SharedVariable):
                copy.set_dim(dim, values.sizes[dim], values[dim].to_numpy())
    for dim, labels in idata["posterior"].indexes.items():
        if isinstance(copy.dim_lengths.get(dim), SharedVariable):
            copy.set_dim(dim, len(labels), labels)
    return copy


@waiting("Calibrating the noise")
def _find(
    idata: xr.DataTree, plan: Plan, draws: Draws, found: Dispersions, options: Mapping[str, Any]
) -> Calibration:
    stage = ModelStage(plan, draws, found)
    try:
        return stage.by_weights(draws) or _by_refitting(stage, plan, idata, draws, options)
    except (UnsupportedModelError, InexactDrawsError):
        return Calibration(
            doubt="single rows weigh too much in this fit for leave-one-out, and its likelihood "
            "cannot be split into folds, so the noise is not corrected."
        )


def _by_refitting(
    stage: ModelStage, plan: Plan, idata: xr.DataTree, draws: Draws, given: Mapping[str, Any]
) -> Calibration:
    """Short fits to folds of the largest variable whose noise is to be corrected."""
    model, method = plan.density.model, idata["posterior"].attrs.get("method")
    name = max(stage.names, key=lambda name: len(observations(model, name)))
    if len(y := observations(model, name)) < 2:
        raise UnsupportedModelError
    check_separable(model, name, folds := read_folds(min(fold_count(len(y)), len(y)), len(y), y=y))
    options = {"method": method, "chains": 1, "draws": DRAWS, "random_seed": 0, "quiet": True}
    options |= {key: given.get(key) for key in ("expectation", "n_masks")}
    if method in ("laplace", "regression_vb", "advi"):
        options["covariance"] = idata["posterior"].attrs.get("covariance")
    else:
        options |= {"method": "step" if plan.sampled else "nuts", "tune": _TUNE}
        options |= {key: given.get(key) for key in ("target_accept", "max_treedepth")}
    model = to_model(to_graph(model), model)
    for rv in parameters_of(model):  # The fit may have needed `initvals` to start.
        model.set_initval(rv, draws[rv.name][0])
    # The fit itself has said whatever there is to say of its method.
    with warnings.catch_warnings(action="ignore", category=DropoutWarning):
        options = {key: value for key, value in options.items() if value is not None}
        [fit] = prepare_fits([model], name, options | {"progressbar": False})
        return by_folds(stage, name, folds, [fit(fold) for fold in folds])
