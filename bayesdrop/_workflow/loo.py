"""`bd.loo` and `bd.loo_pit`: leave-one-out cross-validation of any model with dropout."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.stats.log_density import compute_log_density

from bayesdrop._graph.average import build_average
from bayesdrop._graph.averaged_model import AveragedModel
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.evaluation import current_value, shapes_of
from bayesdrop._graph.interpreter import over_draws_of
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._graph.model_graph import resolve_model
from bayesdrop._graph.plan import N_MASKS, Plan
from bayesdrop._graph.provenance import provenance_of
from bayesdrop._graph.weighted import row_weights
from bayesdrop._inference.results import Seed, own_stream, posterior_of
from bayesdrop._numerics.rounding import are_whole
from bayesdrop._routes.model.draws import generative_model, parameter_draws
from bayesdrop._routes.model.rows import ModelRows
from bayesdrop._stage.calibration import as_arrays
from bayesdrop._stage.elpd import FLATTERED, LeaveOneOut
from bayesdrop._stage.record import FitRecord
from bayesdrop._stage.route import log_densities as densities_of
from bayesdrop._stage.staged import as_fitted
from bayesdrop._stage.weights import one_copy
from bayesdrop._workflow.fit_check import check_scoring
from bayesdrop._workflow.model_calibration import model_calibration
from bayesdrop._workflow.predict import predict
from bayesdrop.exceptions import ApproximationWarning, _warn


def loo(
    idata: xr.DataTree,
    *,
    model: pm.Model | None = None,
    var_name: str | None = None,
    noise: str = "loo",
) -> Any:
    """Estimate how well the test-stage model predicts each row when that row is left out.

    Nothing is refitted. To remove a row, the draws are reweighted by the inverse of the factor that
    the row put into the fit, which comes from its log-likelihood averaged over the masks. The row
    is then scored by the model that makes predictions, in which every mask takes its mean.
    After `compute_log_likelihood`, `az.loo` gives the same score.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`.
    model : pm.Model, optional
        The model that was sampled, with its data as they were; the enclosing one by default.
    var_name : str, optional
        The observed variable to score, needed if there are several.
    noise : {"loo", "posterior"}
        Which predictions to score, as in `predict`.

    Returns
    -------
    arviz.ELPDData
        ``elpd`` is the held-out log density, summed over the rows; higher is better. ``elpd_i``
        has each row's share. A row's ``pareto_k`` above ``good_k`` says that its score cannot be
        trusted. `az.compare` accepts a dict of these results.

    Raises
    ------
    ValueError
        If the model or its data are not those of the fit, if `var_name` names no observed
        variable, or if there are fewer than 25 draws.

    See Also
    --------
    select_rate : Compare several rates by this score.
    loo_pit : Check the calibration of the same predictions.
    predict : Draw from the model that is scored here.

    References
    ----------
    Vehtari, Gelman and Gabry, "Practical Bayesian model evaluation using leave-one-out
    cross-validation and WAIC", Statistics and Computing 27, 2017.

    Notes
    -----
    The record by which draws know their model survives saving, slicing and thinning. `bd.predict`
    is less strict: it accepts other data, and any model with the same test stage, and warns of a
    changed likelihood.

    Draws from `pm.sample` carry no such description, so only their data are checked. If you sampled
    a model from `bd.average_masks` yourself, pass that same model to `bd.loo`.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model():
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3)
    ...     y = pm.Normal("y", w_tilde, observed=[0.8, 1.3, 0.2, 1.1])
    ...     score = bd.loo(bd.sample(method="laplace", random_seed=1, progressbar=False))
    >>> score.elpd_i.shape
    (4,)
    """
    name = scored_variable(generative_model(model), var_name)
    rows = left_out(idata, model, name)
    return rows.score(at_test_stage(idata, model, name, noise, rows))


def loo_pit(
    idata: xr.DataTree,
    *,
    model: pm.Model | None = None,
    var_name: str | None = None,
    noise: str = "loo",
    random_seed: Seed = None,
) -> xr.DataTree:
    """Check the calibration of the test-stage model, by leaving out each row in turn.

    A row's probability integral transform (PIT) is the probability that a prediction, made without
    that row, falls below the value that was observed. If the predictions are calibrated, the PITs
    are uniform on (0, 1). Rows are left out by the same weights as in `loo`. For a discrete
    response, ties are broken at random.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`.
    model : pm.Model, optional
        The model that was sampled, with its data as they were; the enclosing one by default.
    var_name : str, optional
        The observed variable to check, needed if there are several.
    noise : {"loo", "posterior"}
        Which predictions to check, as in `predict`.
    random_seed : int or numpy.random.Generator, optional
        For the predictive draws, and for breaking ties.

    Returns
    -------
    xarray.DataTree
        The group ``loo_pit`` has each row's PIT, and the group ``pareto_k`` says how far it can be
        trusted. Plot it with ``az.plot_ecdf_pit(result, group="loo_pit")``.

    Raises
    ------
    ValueError
        As `loo` does, and if a row is a vector, which has no PIT.

    Warns
    -----
    ApproximationWarning
        If some row's Pareto k is too high.

    See Also
    --------
    loo : The score of the same predictions.

    Examples
    --------
    >>> import arviz as az, bayesdrop as bd, numpy as np, pymc as pm
    >>> data = np.random.default_rng(0).normal(1, 1, size=50)
    >>> with pm.Model():
    ...     y = pm.Normal("y", bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3), observed=data)
    ...     pit = bd.loo_pit(bd.sample(method="laplace", random_seed=1, progressbar=False))
    >>> pit["loo_pit"]["y"].shape
    (50,)
    >>> plots = az.plot_ecdf_pit(pit, group="loo_pit")
    """
    rng, own = own_stream(random_seed, "loo_pit"), generative_model(model)
    name = scored_variable(own, var_name)
    rows = left_out(idata, model, name)
    if getattr(own[name].owner.op, "ndim_supp", 0):
        raise ValueError(
            f"A PIT needs one number for each density, but {name!r} is multivariate. Compare its "
            "draws from `bd.predict` with the data instead."
        )
    drawn = predict(idata, model=own, var_names=[name], noise=noise, random_seed=rng)
    observed = current_value(own.rvs_to_values[own[name]])
    return rows.pit(drawn["posterior_predictive"][name], observed, rng)


def left_out(
    idata: xr.DataTree, model: pm.Model | None, name: str, shown: xr.DataTree | None = None
) -> LeaveOneOut:
    """A row is removed by the same factor that put it in.

    `shown` is the result that ArviZ will be given, if that is not `idata`.
    """
    shown, idata = shown or idata, as_fitted(idata)
    given, posterior = resolve_model(model), posterior_of(idata)
    model = generative_model(given)
    check_scoring(idata, model, name)
    if provenance_of(model).has_seen_rows:
        _warn(FLATTERED, ApproximationWarning)
    how, n_masks = _sampled_expectation(idata, given, name)
    plan = Plan(MaskedDensity(model), {name: how})
    if how == "auto" and plan.expectations.get(name) == "monte_carlo":
        reasons = plan.fallback_reasons()
        _warn(f"{reasons} The leave-one-out weights use fixed Sobol masks.", ApproximationWarning)
    fitted = build_average(plan, n_masks) if name in plan.expectations else without_dropout(model)
    expected, weights = (
        pointwise(parameter_draws(posterior, model), fitted, name),
        row_weights(model[name]),
    )
    if weights is None:
        return LeaveOneOut(shown, expected)
    removed = one_copy(weights, are_whole(weights))
    return LeaveOneOut(shown, expected / weights, weights, removed)


def at_test_stage(
    idata: xr.DataTree, model: pm.Model | None, name: str, noise: str, rows: LeaveOneOut
) -> Any:
    """For each draw, the log density that predicts one copy of each row."""
    model = generative_model(model)
    draws = parameter_draws(posterior_of(as_fitted(idata)), model)
    calibration = model_calibration(as_fitted(idata), model, noise)
    own = ModelRows(Plan(MaskedDensity(model), "monte_carlo"), name, calibration.shifts)
    with np.errstate(all="ignore"):
        return densities_of(own, as_arrays(draws), calibration, rows.log_weights)


def _sampled_expectation(idata: xr.DataTree, model: pm.Model, name: str) -> tuple[str, int]:
    """How the fit averaged the term `name` over the masks, and how many masks it used.

    "auto" stands for the true expectation, however the fit computed it.
    """
    record = FitRecord.of(idata)
    if not record.expectations and isinstance(model, AveragedModel):
        return model.expectations[name], model._n_masks
    how = record.expectations.get(name) or record.expectations.get("", "auto")
    if how == "monte_carlo" and record.n_masks:
        return how, record.n_masks
    return (how if how in ("gaussian", "enumerate") else "auto"), N_MASKS


def scored_variable(model: pm.Model, var_name: str | None) -> str:
    observed = [rv.name for rv in model.observed_RVs]
    if var_name is None and len(observed) == 1:
        return observed[0]
    if var_name is None or var_name not in observed:
        raise ValueError(
            f"`var_name` must be one of the observed variables {observed}; got {var_name!r}."
        )
    return var_name


def pointwise(draws: xr.Dataset, copy: pm.Model, name: str) -> xr.DataArray:
    return log_densities(draws, copy, [name], "likelihood")[name]


def log_densities(draws: xr.Dataset, copy: pm.Model, names: list[str], kind: Any) -> xr.Dataset:
    # PyMC's next transform refuses initial values, and this copy has no use for them.
    copy.rvs_to_initial_values.update(dict.fromkeys(copy.free_RVs))
    # PyMC misreads a value's name if its transform's has an underscore, as an LKJCorr's does.
    for rv in copy.free_RVs:
        copy.rvs_to_values[rv].name = rv.name
    # A variable added since the fit has no draws, and no bearing on the likelihood.
    added = [rv for rv in copy.free_RVs if rv.name not in draws]
    sizes = [draws.sizes["chain"], draws.sizes["draw"]]
    for rv, shape in zip(added, shapes_of(added), strict=True):
        dims = ["chain", "draw", *(f"{rv.name}_{axis}" for axis in range(rv.ndim))]
        draws = draws.assign({rv.name: (dims, np.broadcast_to(0, (*sizes, *shape)))})
    tree = xr.DataTree.from_dict({"posterior": draws})
    how = {"var_names": names, "kind": kind, "extend_inferencedata": False, "progressbar": False}
    with over_draws_of(copy, sizes[0] * sizes[1]):
        return compute_log_density(tree, model=copy, **how)
