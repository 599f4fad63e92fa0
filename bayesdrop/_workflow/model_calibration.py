"""Finding the calibration of a PyMC model's draws: as it is fitted, or else on first need."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pymc as pm
import xarray as xr
from pymc.model.transform.basic import remove_minibatched_nodes
from pytensor.compile import SharedVariable

from bayesdrop._compat.pymc import without_initvals
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.mark import nodes_of, present_and_removed_nodes
from bayesdrop._graph.mask import SUFFIX, parameters_of
from bayesdrop._graph.model_edits import add_dropout, without_dropout
from bayesdrop._graph.model_graph import to_graph, to_model
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.checks import InexactDrawsError
from bayesdrop._inference.choice import MOST_PARAMETERS
from bayesdrop._inference.results import posterior_of
from bayesdrop._routes.model.draws import parameter_draws
from bayesdrop._routes.model.fits import Fit, prepare_fits, prepare_modes
from bayesdrop._routes.model.route import ModelRoute
from bayesdrop._routes.model.row_switches import check_separable, observations
from bayesdrop._routes.model.rows import ModelRows
from bayesdrop._stage.calibration import Calibration, Draws, as_arrays
from bayesdrop._stage.dials import mean_draw
from bayesdrop._stage.fitting import calibrate
from bayesdrop._stage.record import FitRecord, amend_record
from bayesdrop._stage.staged import calibration_of
from bayesdrop._stage.weights import DRAWS
from bayesdrop._tuning.folds import read_folds
from bayesdrop._tuning.splits import fold_count
from bayesdrop._workflow.fit_check import has_fitted_likelihood
from bayesdrop.exceptions import DropoutWarning, UnsupportedModelError

_TUNE = 300


def calibrate_fit(idata: xr.DataTree, plan: Plan, options: Mapping[str, Any]) -> None:
    """Keep it with the draws, since at prediction the model may hold other data, or no nodes."""
    posterior, names = idata["posterior"], [rv.name for rv in parameters_of(plan.density.model)]
    if set(names) <= set(posterior) and not posterior.attrs.get("interrupted"):
        draws = as_arrays(posterior_of(idata)[names])
        amend_record(idata, calibration=_find(idata, plan, draws, options))


def model_calibration(idata: xr.DataTree, model: pm.Model, noise: str) -> Calibration:
    """`model` is the generative one, and may have changed as far as `bd.predict` allows."""
    return calibration_of(idata, noise, partial(find_calibration, idata, model))


def find_calibration(idata: xr.DataTree, model: pm.Model) -> Calibration:
    """For draws that hold none, such as those of `pm.sample`."""
    fitted = FitRecord.of(idata).nodes
    if fitted is None:
        fitted = present_and_removed_nodes(model)
    dropping = {name: node for name, node in fitted.items() if node.rate}
    if not dropping:
        return Calibration()
    if not dropping.items() <= nodes_of(model).items():
        return Calibration(doubt="calibrating these draws needs the model with its nodes.")
    try:
        fitted_model = remove_minibatched_nodes(without_initvals(with_fitted_data(model, idata)))
        draws = as_arrays(parameter_draws(posterior_of(idata), fitted_model))
        plan = Plan(MaskedDensity(fitted_model))
        if set(draws) != {rv.name for rv in parameters_of(fitted_model)}:
            raise ValueError("it has variables that the fit lacks")
    except ValueError as error:
        return Calibration(doubt=f"calibrating these draws needs the model as fitted ({error}).")
    return _find(idata, plan, draws, {})


def with_fitted_nodes(
    idata: xr.DataTree, model: pm.Model, calibration: Calibration
) -> tuple[pm.Model, Calibration]:
    """A model that lacks the nodes which have a gain gets them back, if that gives the fit's."""
    gained = [node for node, gain in calibration.gains.items() if gain]
    own = nodes_of(model)
    fitted = FitRecord.of(idata).nodes or own
    if any(own.get(node) not in (None, fitted.get(node, own.get(node))) for node in gained):
        model = without_dropout(model)  # A gain means something else at another rate.
    lacking = [node for node in gained if node + SUFFIX not in model]
    if not lacking:
        return model, calibration
    with suppress(KeyError, ValueError):
        restored = add_dropout(model, dict(calibration.sources[node] for node in lacking))
        if has_fitted_likelihood(idata, with_fitted_data(restored, idata)):
            names = {node: f"{calibration.sources[node][0]}_tilde" for node in lacking}
            gains, new_group_gains = (
                {names.get(node, node): gain for node, gain in each.items()}
                for each in (calibration.gains, calibration.new_group_gains)
            )
            return restored, replace(calibration, gains=gains, new_group_gains=new_group_gains)
    raise ValueError(
        f"The fit's predictions have a gain on the nodes {lacking}, which this model lacks. Pass "
        "the model that was sampled, or give this one its nodes with `bd.add_dropout`. With "
        "noise='posterior' no node is needed, and nothing is calibrated."
    )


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


def _find(idata: xr.DataTree, plan: Plan, draws: Draws, options: Mapping[str, Any]) -> Calibration:
    if not plan.density.terms:
        return Calibration()
    route = ModelRoute(plan, draws, partial(_refitted, plan, idata, options))
    try:
        return route.recentred(calibrate(route, draws), draws)
    except (UnsupportedModelError, InexactDrawsError):
        return Calibration(
            doubt="single rows weigh too much in this fit for leave-one-out, and its likelihood "
            "cannot be refitted to folds, so nothing is corrected."
        )


def _refitted(
    plan: Plan,
    idata: xr.DataTree,
    given: Mapping[str, Any],
    rows: ModelRows,
    draws: Draws,
    linear: list[str],
) -> list[tuple[ModelRows, Draws]]:
    """Fits to folds of these rows: one mode for each, if the predictor is `linear` in anything."""
    model, name = plan.density.model, rows.name
    y = observations(model, name)
    if len(y) < 2:
        raise UnsupportedModelError
    folds = read_folds(min(fold_count(len(y)), len(y)), len(y), y=y)
    check_separable(model, name, folds)
    is_smooth = not (plan.sampled or any(v.dtype.kind != "f" for v in draws.values()))
    # The fit itself has said whatever there is to say of its method.
    with warnings.catch_warnings(action="ignore", category=DropoutWarning):
        if linear and is_smooth and sum(draws[k][0].size for k in linear) <= MOST_PARAMETERS:
            fit = prepare_modes(plan, name, mean_draw(draws), linear)
        else:
            fit = _short_fit(plan, idata, given, name, draws)
        return [(rows.only(fold.test), fit(fold)) for fold in folds]


def _short_fit(
    plan: Plan, idata: xr.DataTree, given: Mapping[str, Any], name: str, draws: Draws
) -> Fit:
    """For a model such as a network, whose posterior no mode describes."""
    method = idata["posterior"].attrs.get("method")
    options = {"method": method, "chains": 1, "draws": DRAWS, "random_seed": 0, "quiet": True}
    options |= {key: given.get(key) for key in ("expectation", "n_masks")}
    if method in ("laplace", "regression_vb", "advi"):
        options["covariance"] = idata["posterior"].attrs.get("covariance")
    else:
        options |= {"method": "step" if plan.sampled else "nuts", "tune": _TUNE}
        options |= {key: given.get(key) for key in ("target_accept", "max_treedepth")}
    model = to_model(to_graph(plan.density.model), plan.density.model)
    for rv in parameters_of(model):  # The fit may have needed `initvals` to start.
        model.set_initval(rv, draws[rv.name][0])
    options = {key: value for key, value in options.items() if value is not None}
    return prepare_fits([model], name, options | {"progressbar": False}, is_checked=False)[0]
