"""`bd.predict`: forward draws from a fitted model."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.backends.arviz import find_observations
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.entries import sources
from bayesdrop._graph.evaluation import current_value, is_draw
from bayesdrop._graph.mask import is_mask, parameters_of
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._inference.results import Seed, own_stream, posterior_of
from bayesdrop._numerics.labels import places_of
from bayesdrop._workflow.calibration import TOO_WIDE, Calibration, check_noise
from bayesdrop._workflow.dispersion import additive_location, unscaled
from bayesdrop._workflow.draws import generative_model, parameter_draws
from bayesdrop._workflow.fit_check import check_predicting
from bayesdrop._workflow.matching import matched
from bayesdrop._workflow.model_calibration import model_calibration, with_fitted_data
from bayesdrop._workflow.new_data import given_observed_parents, with_data
from bayesdrop._workflow.new_groups import Widths, can_widen, new_groups, with_new_groups
from bayesdrop._workflow.predictions import extended
from bayesdrop._workflow.reach import (
    changed_data,
    check_not_fitted_away,
    check_read,
    check_rows_apart,
)
from bayesdrop._workflow.widening import widths_of


def predict(
    idata: xr.DataTree,
    *,
    model: pm.Model | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Sequence[Any]] | None = None,
    dropout: bool = False,
    noise: str = "loo",
    var_names: Sequence[str] | None = None,
    extend_inferencedata: bool = False,
    random_seed: Seed = None,
) -> xr.DataTree:
    """Draw the observed variables, once for each posterior draw.

    By default the draws come from the test-stage model, in which every mask takes its mean, and
    their noise is calibrated. `pm.sample_posterior_predictive` would draw fresh masks instead, and
    so be noisier. The model is not changed. On the fit's own data, a variable that depends on
    another observed one is drawn given that one's observations, as its density is in `loo`.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`.
    model : pm.Model, optional
        The model that was sampled; the enclosing one by default. It may have gained variables
        or new data since.
    data : dict, optional
        New values for `pm.Data` variables, by name. The observed variables take the number of
        rows that these imply. Whatever labels a Series, frame or DataArray has are matched to
        those of the variable's dims, and its rows to those of the other data. An array, or a
        default index, pairs by position.
    coords : dict, optional
        Labels, by dim. For a dim of groups, they are the groups that the index in `data` counts.
        A label that the fit has keeps its draws, and any other is a new group, drawn from the
        population once for all its rows. Rows are labelled by default by a pandas index, if the
        data have one with no repeats, and otherwise a dim that changes length is numbered from 0.
    dropout : bool
        False predicts with the single test-stage model. True draws fresh masks for each draw.
    noise : {"loo", "posterior"}
        Under dropout, σ and the other parameters of dispersion also absorb the noise of the masks,
        which the test stage lacks, and the groups' sd shrinks. ``"loo"`` shifts the former to fit
        rows that are left out, and widens new groups to match those that were seen.
        ``"posterior"`` uses both as they were fitted, as ``dropout=True`` always does.
    var_names : list of str, optional
        The observed variables, Deterministics and variables added since the fit to return;
        every observed variable by default.
    extend_inferencedata : bool
        Whether to add the predictions to `idata`, and return that.
    random_seed : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.DataTree
        With the group ``predictions``, or ``posterior_predictive`` and ``observed_data`` when
        `data` is None.

    Raises
    ------
    ValueError
        If the new data disagree in their rows or labels, hold NaN, reach no output, or index a
        group that has no label; if a row's prediction would depend on a summary of the new rows,
        such as their mean; if `idata` has no draws of a variable that is needed and is not in
        `var_names`; or if a dropout node that affects the predictions is not the fit's.
    bayesdrop.exceptions.UnsupportedModelError
        If the groups' labels change, and a variable's entries depend on each other along that dim,
        as those of a zero-sum prior, a random walk or a GP do.

    Warns
    -----
    DropoutWarning
        If an observed variable has another distribution, link or parameters than in the fit; if a
        new group is drawn from a prior that has no fitted parameter; or if new rows depend on
        those before them, and do not start with the fit's.
    ApproximationWarning
        If the noise could not be calibrated. The message says why.

    See Also
    --------
    without_dropout : The test-stage model itself.
    GLM.predict : Predictions from a table, for new groups too.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model():
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3)
    ...     y = pm.Normal("y", pm.Data("x", [1.0, 2.0]) * w_tilde, observed=[0.8, 2.3])
    ...     idata = bd.sample(500, chains=2, method="laplace", progressbar=False)
    ...     bd.predict(idata, data={"x": [3.0, 4.0, 5.0]}).predictions["y"].shape
    (2, 500, 3)

    A school that was seen, and a new one:

    >>> with pm.Model(coords={"school": ["A", "B", "C"]}):
    ...     a = pm.Normal("a", pm.Normal("mean"), 1, dims="school")
    ...     y = pm.Normal("y", a[pm.Data("code", [0, 1, 2])], observed=[0.8, 2.3, 1.1])
    ...     idata = bd.sample(500, chains=2, method="laplace", progressbar=False)
    ...     new = bd.predict(idata, data={"code": [0, 1, 1]}, coords={"school": ["C", "Z"]})
    >>> new.predictions["y"].shape
    (2, 500, 3)
    """
    rng, model = own_stream(random_seed, "predict"), generative_model(model)
    if not isinstance(dropout, bool):
        raise TypeError(f"`dropout` must be True or False; got {dropout!r}.")
    if coords and data is None:
        raise ValueError("`coords` label new rows and their groups, so they need `data`.")
    posterior = posterior_of(idata)
    check_predicting(idata, model, dropout)
    predicting = model if dropout else without_dropout(model)
    arrays, coords = matched(predicting, {} if data is None else data, coords or {})
    predicting = with_data(predicting, arrays, coords)
    names = _outputs(predicting, var_names, posterior)
    new = new_groups(posterior, predicting, names, coords)
    draws = parameter_draws(posterior, predicting, new)
    _check_fitted(predicting, names, draws)
    if changed := changed_data(idata, model, predicting):
        _check_new_data(idata, model, predicting, changed, arrays, names, draws)
    elif data is None:
        predicting = given_observed_parents(predicting)
    noise = "posterior" if check_noise(noise) and dropout else noise
    calibration = model_calibration(idata, model, noise)
    widths: Widths = {}
    if new and noise == "loo":
        widths = widths_of(idata, calibration.applied(posterior), model, new)

    def draw(names: list[str], widths: Widths) -> xr.DataTree:
        whole = calibration.applied(with_new_groups(draws, predicting, new, widths, rng))
        return _forward(whole, predicting, names, rng)

    locations = _locations(predicting, names, calibration)
    found = draw([*names, *locations.values()], widths)
    located = drawn = found["predictions"].to_dataset()
    if locations and new:  # The predictor's spread is scaled, but not that of the population.
        typical = {str(name): 0.0 for name in draws.data_vars if can_widen(predicting[name])}
        located = draw(list(locations.values()), typical)["predictions"].to_dataset()
    for name, location in locations.items():
        nudge = calibration.nudge(np.concatenate(located[location].values))
        drawn[name] = drawn[name] + nudge.reshape(drawn[name].shape)
        drawn = drawn.drop_vars([location, *drawn[location].dims[2:]])
    found["predictions"] = drawn
    found = _with_observations(found, model) if data is None else found
    return extended(idata, found) if extend_inferencedata else found


def _forward(
    draws: xr.Dataset, model: pm.Model, names: list[str], rng: np.random.Generator
) -> xr.DataTree:
    drawn = [rv for rv in model.basic_RVs if rv.name not in draws and not is_mask(rv)]
    with warnings.catch_warnings():
        if not any(sources(drawn, potential) for potential in model.potentials):
            # The draws already hold all that these Potentials say.
            warnings.filterwarnings("ignore", "The effect of Potentials on other parameters")
        return pm.sample_posterior_predictive(
            xr.DataTree.from_dict({"posterior": draws}),
            model=model,
            var_names=names,
            freeze_vars=list(draws.data_vars),
            predictions=True,
            random_seed=int(rng.integers(2**30)),
            progressbar=False,
        )


def _with_observations(found: xr.DataTree, model: pm.Model) -> xr.DataTree:
    """As predictions of the model's own rows, unless `pm.set_data` has left y behind."""
    drawn = found["predictions"].to_dataset()
    observed = {
        name: drawn[name].isel(chain=0, draw=0, drop=True).copy(data=values)
        for name, values in find_observations(model).items()
        if name in drawn and drawn[name].shape[2:] == np.shape(values)
    }
    groups = {"posterior_predictive": drawn, "observed_data": xr.Dataset(observed)}
    if "predictions_constant_data" in found.children:
        groups["constant_data"] = found["predictions_constant_data"].to_dataset()
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group})


def _locations(copy: pm.Model, names: list[str], calibration: Calibration) -> dict[str, str]:
    """Add a Deterministic for the location of each variable whose spread is to be scaled."""
    added = {}
    for rv in copy.observed_RVs if calibration.spread != 1 else ():
        is_shifted = any(var.name in calibration.shifts for var in ancestors([rv], copy.free_RVs))
        if rv.name not in names or not is_shifted:
            continue
        if (location := additive_location(unscaled(rv))) is None:
            Calibration(doubt=TOO_WIDE).announced()
        else:
            added[rv.name] = pm.Deterministic(f"{rv.name}'s location", location, copy).name
    return added


def _check_new_data(
    idata: xr.DataTree,
    model: pm.Model,
    predicting: pm.Model,
    changed: list[str],
    given: Collection[str],
    names: list[str],
    draws: xr.Dataset,
) -> None:
    posterior = posterior_of(idata)
    fitted = with_fitted_data(without_dropout(model), idata)
    relabelled = [
        dim
        for dim, labels in posterior.indexes.items()
        if predicting.coords.get(dim) and places_of(predicting.coords[dim], labels) is not None
    ]
    check_read(fitted, predicting, changed, given, names)
    check_not_fitted_away(predicting, changed, names, list(map(str, draws)), relabelled)
    new = {name: current_value(predicting[name]) for name in changed}
    draw = {str(name): posterior[name].to_numpy()[0, 0] for name in draws}
    check_rows_apart(fitted, new, names, draw, relabelled)


def _outputs(model: pm.Model, var_names: Sequence[str] | None, draws: xr.Dataset) -> list[str]:
    observed = [rv.name for rv in model.observed_RVs]
    added = [rv for rv in parameters_of(model) if rv.name not in draws]
    choices = observed + [var.name for var in model.deterministics + added]
    names = (
        observed if var_names is None else [var_names] if isinstance(var_names, str) else var_names
    )
    if not names or not set(names) <= set(choices):
        raise ValueError(f"`var_names` must name some of {choices}; got {var_names!r}.")
    return list(names)


def _check_fitted(model: pm.Model, names: list[str], draws: xr.Dataset) -> None:
    fitted = [model[name] for name in draws.data_vars]
    known = {*fitted, *model.observed_RVs, *(model[name] for name in names)}
    known |= set(map(unscaled, model.observed_RVs))
    unfitted = {
        var.name
        for var in ancestors([model[name] for name in names], blockers=fitted)
        if var.name and is_draw(var)
        if var not in known and not is_mask(var) and isinstance(var, pt.TensorVariable)
    }
    if unfitted:
        raise ValueError(
            f"The predictions need {sorted(unfitted)}, which the fit lacks. To draw a new variable "
            "from its prior, name it in `var_names`. An object such as a GP belongs to the model "
            "that it was made in: extend that model, and predict with it."
        )
