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
from bayesdrop._graph.interpreter import over_draws_of
from bayesdrop._graph.mask import is_mask, parameters_of
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._inference.results import Seed, own_stream, posterior_of
from bayesdrop._numerics.labels import places_of
from bayesdrop._routes.model.dispersion import unscaled
from bayesdrop._routes.model.draws import generative_model, parameter_draws
from bayesdrop._routes.model.gained import NUDGE, PREDICTOR, gains_of, with_gains
from bayesdrop._routes.model.population import NewGroups, Population, with_typical_groups
from bayesdrop._stage.calibration import Calibration, as_arrays, deviations, with_values
from bayesdrop._stage.predictions import extended
from bayesdrop._stage.staged import as_fitted, check_noise
from bayesdrop._workflow.fit_check import check_predicting
from bayesdrop._workflow.matching import matched
from bayesdrop._workflow.model_calibration import (
    model_calibration,
    with_fitted_data,
    with_fitted_nodes,
)
from bayesdrop._workflow.new_data import given_observed_parents, with_data
from bayesdrop._workflow.new_groups import new_groups
from bayesdrop._workflow.reach import (
    changed_data,
    check_not_fitted_away,
    check_read,
    check_rows_apart,
)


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

    By default the draws come from the calibrated test stage, in which nothing is dropped.
    `pm.sample_posterior_predictive` would draw fresh masks instead, and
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
        Dropout shrinks what it thins, and σ and its like absorb the noise of the masks. ``"loo"``
        corrects both, by a gain for each node and shifts that suit rows which are left out; see
        `calibrated`. ``"posterior"`` is the paper's test stage, in which every mask takes its mean
        and nothing is corrected. ``dropout=True`` corrects nothing either.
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
        If the predictions could not be calibrated. The message says why.

    See Also
    --------
    without_dropout : The test-stage model itself.
    GLM.predict : Predictions from a table, for new groups too.

    Notes
    -----
    If rows depend only on those before them, as with a lag or a running sum, new rows are taken as
    a series of their own, with a warning. To continue the fitted series, put its rows first.

    One observed variable may depend on another, as a response does on a feature with imputed gaps.
    On the fit's own data it is drawn given that parent's observations, which is what leave-one-out
    checks need. With new data the parent is drawn too.

    You may add variables to a model after fitting it, and ask for them in `var_names`. A Gaussian
    process object belongs to the model that it was made in, and `bd.add_dropout` returns a new
    model. So call `gp.conditional` in the original model, and predict with that. `bd.predict` puts
    the fit's nodes back, so that their gains apply. That works for a node that thins one variable
    at one rate. With any other it raises an error, unless you pass `noise="posterior"`.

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
    rng = own_stream(random_seed, "predict")
    predicting, draws, names = ready_to_predict(
        idata, generative_model(model), data, coords, dropout, noise, var_names, rng
    )
    found = forward(draws, predicting, names, rng)
    found = _with_observations(found, generative_model(model)) if data is None else found
    return extended(idata, found) if extend_inferencedata else found


def ready_to_predict(
    idata: xr.DataTree,
    model: pm.Model,
    data: Mapping[str, Any] | None,
    coords: Mapping[str, Sequence[Any]] | None,
    dropout: bool,
    noise: str,
    var_names: Sequence[str] | None,
    rng: np.random.Generator,
) -> tuple[pm.Model, xr.Dataset, list[str]]:
    """The model on the new data, the draws that it predicts from, and the outputs' names."""
    if not isinstance(dropout, bool):
        raise TypeError(f"`dropout` must be True or False; got {dropout!r}.")
    if coords and data is None:
        raise ValueError("`coords` label new rows and their groups, so they need `data`.")
    if check_noise(noise) == "posterior" or dropout:
        idata, noise = as_fitted(idata), "posterior"
    posterior = posterior_of(idata)
    check_predicting(idata, model, dropout)
    predicting = model if dropout else without_dropout(model)
    arrays, coords = matched(predicting, {} if data is None else data, coords or {})
    predicting = plain = with_data(predicting, arrays, coords)
    names = _outputs(predicting, var_names, posterior)
    new = new_groups(posterior, predicting, names, coords)
    draws = parameter_draws(posterior, predicting, new)
    _check_fitted(predicting, names, draws)
    if changed := changed_data(idata, model, predicting):
        _check_new_data(idata, model, predicting, changed, arrays, names, draws)

    calibration = model_calibration(idata, model, noise)
    is_nudged = calibration.predictor_spread != 1
    if calibration.gains or is_nudged:
        model, calibration = with_fitted_nodes(idata, model, calibration)
        thinned = with_data(model, arrays, coords)
        gains = gains_of(thinned, calibration, new)
        predicting = with_gains(thinned, gains, calibration if is_nudged else None)
    if data is None and not changed:
        predicting = given_observed_parents(predicting)
    fitted = calibration.applied_to(posterior[list(draws)])
    draws = parameter_draws(fitted, plain, new)
    nudges = _nudges(draws, predicting, new, fitted, calibration, rng) if is_nudged else {}
    if new:
        population = Population(predicting, list(map(str, draws)))
        moves = calibration.new_group_moves
        draws = with_values(draws, population.with_new_groups(as_arrays(draws), new, moves, rng))
    return predicting, draws.assign(nudges), names


def _nudges(
    draws: xr.Dataset,
    model: pm.Model,
    new: NewGroups,
    fitted: xr.Dataset,
    calibration: Calibration,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """What the spread adds to each predictor. It does not touch a new group's own effect."""
    typical = with_typical_groups(as_arrays(draws), model, new, as_arrays(fitted))
    names = [var.name for var in model.deterministics if var.name.startswith(PREDICTOR)]
    if not names:
        return {}
    found = forward(with_values(draws, typical), model, names, rng)["predictions"]
    nudges = {}
    for name in names:
        h = found[name].to_numpy()
        nudge = deviations(np.concatenate(h), calibration.spread - 1).reshape(h.shape)
        nudges[name.replace(PREDICTOR, NUDGE)] = found[name].dims, nudge
    return nudges


def forward(
    draws: xr.Dataset, model: pm.Model, names: list[str], rng: np.random.Generator
) -> xr.DataTree:
    drawn = [rv for rv in model.basic_RVs if rv.name not in draws and not is_mask(rv)]
    count = draws.sizes["chain"] * draws.sizes["draw"]
    with over_draws_of(model, count), warnings.catch_warnings():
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
