"""`bd.compute_log_likelihood` and `bd.compute_log_prior`: the groups that ArviZ's checks read."""

from collections.abc import Sequence
from typing import Any

import pymc as pm
import xarray as xr

from bayesdrop._graph.average import build_average
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.evaluation import substitute
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.results import posterior_of
from bayesdrop._numerics.arguments import check_choice
from bayesdrop._routes.model.draws import generative_model, parameter_draws
from bayesdrop._routes.model.over_draws import over_draws
from bayesdrop._stage.calibration import as_arrays
from bayesdrop._stage.elpd import as_log_likelihood
from bayesdrop._stage.staged import as_fitted
from bayesdrop._workflow.fit_check import check_predicting
from bayesdrop._workflow.loo import at_test_stage, left_out, log_densities


def compute_log_likelihood(
    idata: xr.DataTree,
    *,
    model: pm.Model | None = None,
    var_names: Sequence[str] | None = None,
    noise: str = "loo",
) -> xr.DataTree:
    """Add the ``log_likelihood`` group with which ArviZ's own calls are right under dropout.

    A dropout model is fitted with one likelihood and predicts with another. The group holds the
    first, averaged over the masks, plus a constant for each row that makes `az.loo` give the score
    of the second. So `az.loo` equals `loo`, and importance weights and power-scaling are those of
    the dropout posterior. Under dropout the values themselves are not log densities.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`. It is changed in place.
    model : pm.Model, optional
        The model that was sampled, with its data as they were; the enclosing one by default.
    var_names : list of str, optional
        The observed variables to include; all of them by default.
    noise : {"loo", "posterior"}
        Which predictions to score, as in `predict`.

    Returns
    -------
    xarray.DataTree
        `idata` itself.

    Raises
    ------
    ValueError
        As `loo` does.

    See Also
    --------
    compute_log_prior : The other group that `az.psense_summary` needs.
    predict : With ``extend_inferencedata=True``, the group that `az.loo_pit` needs.

    Examples
    --------
    >>> import arviz as az, bayesdrop as bd, pymc as pm
    >>> with pm.Model():
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3)
    ...     y = pm.Normal("y", w_tilde, observed=[0.8, 1.3, 0.2, 1.1])
    ...     idata = bd.sample(method="laplace", random_seed=1, progressbar=False)
    ...     difference = az.loo(bd.compute_log_likelihood(idata)).elpd - bd.loo(idata).elpd
    >>> bool(abs(difference) < 1e-6)
    True
    """
    names = _some(var_names, [rv.name for rv in generative_model(model).observed_RVs])
    idata["log_likelihood"] = log_likelihood(idata, model, names, noise, idata)
    return idata


def log_likelihood(
    idata: xr.DataTree, model: pm.Model | None, names: list[str], noise: str, shown: xr.DataTree
) -> xr.Dataset:
    """For ArviZ to read beside the posterior of `shown`."""
    arrays = []
    for name in names:
        rows = left_out(idata, model, name, shown)
        arrays.append(rows.for_arviz(rows.scores(at_test_stage(idata, model, name, noise, rows))))
    return as_log_likelihood(arrays, noise)


def compute_log_prior(
    idata: xr.DataTree, *, model: pm.Model | None = None, var_names: Sequence[str] | None = None
) -> xr.DataTree:
    """Add the ``log_prior`` group, with which `az.psense_summary` scales the prior.

    The masks have no posterior, and are left out. A prior that a mask reaches is averaged over the
    masks, as it was in the fit.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`. It is changed in place.
    model : pm.Model, optional
        The model that was sampled; the enclosing one by default.
    var_names : list of str, optional
        The free variables to include; all of them by default.

    Returns
    -------
    xarray.DataTree
        `idata` itself.

    Raises
    ------
    ValueError
        If the model's dropout nodes or variables are not those of the fit.

    See Also
    --------
    compute_log_likelihood : The other group that `az.psense_summary` needs.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model():
    ...     y = pm.Normal("y", bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3), observed=[0.8, 1.3])
    ...     idata = bd.compute_log_prior(bd.sample(method="laplace", progressbar=False))
    >>> list(idata.log_prior.data_vars)
    ['w']
    """
    model, posterior = generative_model(model), posterior_of(as_fitted(idata))
    check_predicting(idata, model, dropout=True)
    draws = parameter_draws(posterior, model)
    names = _some(var_names, list(draws))
    found, density = (
        log_densities(draws, without_dropout(model), names, "prior"),
        MaskedDensity(model),
    )
    density.terms = [term for term in density.terms if term.name in names]
    if density.terms:
        averaged = build_average(Plan(density))
        stand_ins = {rv: rv.type(rv.name) for rv in averaged.free_RVs}
        for term in density.terms:
            penalty = substitute(averaged[f"{term.name}_dropout_penalty"], stand_ins)
            [values] = over_draws([penalty])(as_arrays(draws))
            found[term.name] = found[term.name] + values.reshape(found[term.name].shape)
    idata["log_prior"] = found
    return idata


def _some(var_names: Any, choices: list[Any]) -> list[str]:
    names = (
        choices if var_names is None else [var_names] if isinstance(var_names, str) else var_names
    )
    return [check_choice("Each of var_names", name, choices) for name in names]
