"""`bd.calibrated` and `bd.score`: the draws that predict, and their score on fresh rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import explicit_graph_inputs

from bayesdrop._graph.density import without_checks
from bayesdrop._graph.evaluation import downstream, shape_of, substitute
from bayesdrop._graph.mask import SUFFIX, parameters_of
from bayesdrop._inference.results import Seed, own_stream, posterior_of
from bayesdrop._numerics.labels import Labelled, as_index, is_numbered, order_of
from bayesdrop._routes.model.dispersion import unscaled
from bayesdrop._routes.model.draws import generative_model, parameter_draws
from bayesdrop._routes.model.gained import with_gains
from bayesdrop._routes.model.over_draws import over_draws
from bayesdrop._stage.calibration import Calibration, as_arrays, warn_of_lacking_spread
from bayesdrop._stage.elpd import fresh_score
from bayesdrop._stage.staged import is_calibrated, with_stage
from bayesdrop._workflow.fit_check import check_predicting
from bayesdrop._workflow.loo import scored_variable
from bayesdrop._workflow.matching import dims_of
from bayesdrop._workflow.model_calibration import (
    model_calibration,
    with_fitted_data,
    with_fitted_nodes,
)
from bayesdrop._workflow.predict import ready_to_predict


def calibrated(idata: xr.DataTree, *, model: pm.Model | None = None) -> xr.DataTree:
    """Return the draws that predict: the test stage, calibrated on rows that are left out.

    Dropout shrinks what it thins by about 1 − rate, and σ grows to cover the masks' noise. So each
    node gets a *gain*, the intercept and any unmasked coefficients move to suit it, each dispersion
    is shifted, and in a wide model the draws are drawn together. `predict`, `loo` and `score` do
    that themselves. Call this to look at the result.

    The gain is in each node's Deterministic, such as ``w_tilde``, and in all that is below it. The
    variable that the node thins does not have it.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`. It is not changed.
    model : pm.Model, optional
        The model that was sampled; the enclosing one by default.

    Returns
    -------
    xarray.DataTree
        Its ``posterior`` holds the calibrated draws, with the nodes' Deterministics, and its
        ``dropout_posterior`` those of the fit. Calibrating it again changes nothing.

    Warns
    -----
    ApproximationWarning
        If the draws could not be calibrated, or cannot hold all of their correction.

    See Also
    --------
    predict : Draw responses from them.

    Notes
    -----
    The calibration is found during the fit, and stored as JSON in
    ``posterior.attrs["calibration"]``, which says what was moved and how far. It survives saving,
    slicing and thinning the draws. For draws that lack it, such as those of `pm.sample`, it is
    computed when first needed.

    A node's gain is (1 − rate)^(−γ), where γ is fitted. If its entries have several rates, that is
    the gain at the highest. The others exceed 1 in proportion to their odds, rate / (1 − rate).

    Coefficients that are never dropped have already taken up part of what a gain adds. So its
    least-squares projection on their columns is taken out of them. For a node on group effects only
    the intercept gives anything back.

    A dispersion is a variable that changes rows' spread and leaves their location alone. So where σ
    has its own predictor only its intercept moves. A vector of sds, or a covariance matrix, moves
    as a whole, so its correlations are not corrected. In a `CustomDist` that has only a `logp`, any
    argument that no mask reaches may move.

    The spread is hard to tell from σ, so it starts from a usual value. That halves, on the log
    scale, what the gain adds to the posterior's sd, and then narrows it as much as the likelihood
    was narrowed. Another value must score better by 1.5 in log density. If the predictor is not
    linear in the draws, the spread acts on the predictor, and `bd.calibrated` warns that its draws
    lack it.

    Your priors still hold. If the gained values would lower the log prior by more than 4, it joins
    the objective, so a pinned slope stays pinned. An entry that a gain would take out of its
    support keeps its own value.

    A new group's effect is drawn from the population, and multiplied so that it varies as the seen
    groups' calibrated effects do. Under a log link the seen effects may not average 0, and new ones
    are then centred where they are.

    Under `select_rate` with folds, each fold is calibrated on its own training rows. Where their
    weights fail, the other folds' fits predict those rows.

    The sum takes 50 to 200 draws. A `GLM` takes about 2,000 of its rows, and then sets the level on
    all of them.

    A fold's mode is that of the coefficients, with the scales held at their posterior means.

    Examples
    --------
    >>> import bayesdrop as bd, numpy as np, pymc as pm
    >>> x = np.linspace(-2, 2, 100)
    >>> with pm.Model():
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w", 0, 5), rate=0.5)
    ...     y = pm.Normal("y", x * w_tilde, 0.5, observed=2 * x)
    ...     idata = bd.sample(method="laplace", random_seed=1, progressbar=False)
    ...     draws = bd.calibrated(idata).posterior
    >>> round(float(draws["w"].mean()), 1), round(float(draws["w_tilde"].mean()), 1)
    (1.0, 2.0)
    """
    model, posterior = generative_model(model), posterior_of(idata)
    if is_calibrated(idata):
        return idata.copy()
    check_predicting(idata, model, dropout=False)
    calibration = model_calibration(idata, model, "loo")
    warn_of_lacking_spread(calibration)
    model, renamed = with_fitted_nodes(idata, model, calibration)
    nodes = [var.name for var in model.deterministics if var.name + SUFFIX in model]
    draws = with_deterministics(posterior, with_fitted_data(model, idata), renamed, nodes)
    return with_stage(idata, draws, calibration.remainder(has_nodes=True))


def with_deterministics(
    posterior: xr.Dataset, model: pm.Model, calibration: Calibration, added: Sequence[str] = ()
) -> xr.Dataset:
    """The calibrated free variables, and the Deterministics computed afresh from them."""
    draws, gained = calibration.applied_to(posterior), with_gains(model, calibration.gains)
    free = parameter_draws(draws, gained)
    unfitted = [rv for rv in parameters_of(gained) if rv.name not in free] + gained.observed_RVs
    drawn = downstream(unfitted, gained.deterministics)
    wanted = [var for var in gained.deterministics if var.name in (*draws, *added)]
    if not (wanted := [var for var in wanted if var not in drawn]):
        return draws
    stand_ins = {rv: rv.type(rv.name) for rv in gained.free_RVs}
    sizes = draws.sizes["chain"], draws.sizes["draw"]
    for var in wanted:
        [values] = over_draws([substitute(var, stand_ins)])(as_arrays(free), sizes[0] * sizes[1])
        draws[var.name] = _labelled(values.reshape(*sizes, *values.shape[1:]), gained, var)
    return draws


def _labelled(values: np.ndarray, model: pm.Model, var: Any) -> xr.DataArray:
    own = dims_of(model, var)[: values.ndim - 2]
    dims = [dim or f"{var.name}_dim_{axis}" for axis, dim in enumerate(own)]
    coords = {dim: list(model.coords[dim]) for dim in own if dim and model.coords[dim] is not None}
    return xr.DataArray(values, coords, ("chain", "draw", *dims))


def score(
    idata: xr.DataTree,
    data: Mapping[str, Any],
    observed: Any,
    *,
    coords: Mapping[str, Sequence[Any]] | None = None,
    model: pm.Model | None = None,
    var_name: str | None = None,
    noise: str = "loo",
    random_seed: Seed = 0,
) -> Any:
    """Score the predictions for rows that the fit never saw, by their log density.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`.
    data : dict
        New values for `pm.Data` variables, as in `predict`.
    observed : array_like or dict
        The new rows' responses, or a dict of them by the observed variable's name. The dict must
        also hold any other observed variable that the scored one depends on.
    coords : dict, optional
        As in `predict`. A new group's effect is drawn from the population.
    model : pm.Model, optional
        The model that was sampled; the enclosing one by default.
    var_name : str, optional
        The observed variable to score, needed if `observed` does not say which of several.
    noise : {"loo", "posterior"}
        Which predictions to score, as in `predict`.
    random_seed : int or numpy.random.Generator
        For the effects of new groups.

    Returns
    -------
    arviz.ELPDData
        ``elpd`` is the sum of the rows' log predictive densities, ``se`` its standard error, and
        ``elpd_i`` has each row's. `az.compare` accepts a dict of these results.

    Raises
    ------
    ValueError
        As `predict` does, and if the responses are missing or do not match the new rows.

    See Also
    --------
    loo : The same score, estimated from the fit's own rows.

    Examples
    --------
    >>> import bayesdrop as bd, numpy as np, pymc as pm
    >>> x = np.linspace(-2, 2, 100)
    >>> with pm.Model():
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w", 0, 5), rate=0.5)
    ...     y = pm.Normal("y", pm.Data("x", x) * w_tilde, 0.5, observed=2 * x)
    ...     idata = bd.sample(method="laplace", random_seed=1, progressbar=False)
    ...     found = bd.score(idata, {"x": [1.0, 3.0]}, [2.1, 5.8])
    >>> found.elpd_i.shape
    (2,)
    """
    model = generative_model(model)
    if isinstance(observed, Mapping) and len(observed) == 1:
        var_name = var_name or next(iter(observed))
    name = scored_variable(model, var_name)
    observed = observed if isinstance(observed, Mapping) else {name: observed}
    rng = own_stream(random_seed, "score")
    predicting, draws, _ = ready_to_predict(idata, model, data, coords, False, noise, [name], rng)
    rv = predicting[name]
    stand_ins = {var: var.type(var.name) for var in predicting.basic_RVs if var is not rv}
    given = substitute(unscaled(rv), stand_ins)
    logp = pm.logp(given, _responses(predicting, name, observed), warn_rvs=False)
    parents = [var for var in explicit_graph_inputs([logp]) if var.name not in draws]
    logp = substitute(logp, {var: _responses(predicting, var.name, observed) for var in parents})
    sizes = draws.sizes["chain"], draws.sizes["draw"]
    [values] = over_draws([without_checks(logp)])(as_arrays(draws), sizes[0] * sizes[1])
    return fresh_score(_labelled(values.reshape(*sizes, *values.shape[1:]), predicting, rv))


def _responses(model: pm.Model, name: str, observed: Mapping[str, Any]) -> Any:
    if name not in observed:
        raise ValueError(f"`observed` must be a dict that holds the new rows' values of {name!r}.")
    rv = model[name]
    given = Labelled.read(observed[name], dims_of(model, rv))
    for axis, dim in enumerate(dims_of(model, rv)[: given.values.ndim]):
        labels = model.coords.get(dim)
        if labels is not None and not is_numbered(as_index(labels)):
            cure = "Label it as the new rows are, or pass an array."
            places = order_of(labels, given.labels[axis], "`observed` lacks the labels", cure)
            given = given.take(places, axis)
    values, shape = np.asarray(given.values, float), shape_of(rv)
    values = values[..., 0] if values.shape == (*shape, 1) else values
    if values.shape != shape:
        raise ValueError(f"`observed` has shape {values.shape}, but {name!r} now has {shape}.")
    if not np.isfinite(values).all():
        raise ValueError(f"`observed` has missing or infinite values of {name!r}. Drop those rows.")
    if rv.dtype[0] != "f" and (values % 1).any():
        raise ValueError(f"`observed` must hold whole numbers, since {name!r} is discrete.")
    return rv.type.filter_variable(pt.constant(values.astype(rv.dtype)))
