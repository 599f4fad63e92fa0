"""`bd.loo`: leave-one-out cross-validation of any model with dropout."""

from typing import Any

import pymc as pm
import xarray as xr

from bayesdrop._graph.average import build_average, fallback_reasons
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.transforms import without_dropout
from bayesdrop._workflow.draws import generative_model, parameter_draws
from bayesdrop._workflow.elpd import leave_one_out
from bayesdrop.exceptions import ApproximationWarning, _warn


def loo(idata: xr.DataTree, *, model: pm.Model | None = None, var_name: str | None = None) -> Any:
    """Estimate how well the test-stage model predicts each row when that row is left out.

    Draws are reweighted by each row's expected log-likelihood, with Pareto smoothing, and then
    scored by its test-stage log-likelihood. `az.loo` alone would use one of these for both.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`.
    model : pm.Model, optional
        The generative model; the enclosing one by default.
    var_name : str, optional
        The observed variable to score, needed if there are several.

    Returns
    -------
    arviz.ELPDData
        Pointwise, with Pareto k. `az.compare` accepts a dict of these.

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
    model = generative_model(model)
    name = scored_variable(model, var_name)
    draws = xr.DataTree.from_dict({"posterior": parameter_draws(idata, model)})
    density = MaskedDensity(model)
    test_stage = _pointwise(draws, without_dropout(model), name)
    if name not in (term.name for term in density.terms):
        return leave_one_out(test_stage, test_stage)

    # A row is removed by the same factor that put it in.
    expectation = "gaussian" if idata.posterior.attrs.get("expectation") == "gaussian" else "auto"
    averaged = build_average(density, expectation)
    if averaged.expectations[name] == "monte_carlo":
        _warn(
            f"{fallback_reasons(density)} The leave-one-out weights use fixed Sobol masks.",
            ApproximationWarning,
        )
    return leave_one_out(_pointwise(draws, averaged, name), test_stage)


def scored_variable(model: pm.Model, var_name: str | None) -> str:
    observed = [rv.name for rv in model.observed_RVs]
    if var_name is None and len(observed) == 1:
        return observed[0]
    if var_name is None or var_name not in observed:
        raise ValueError(
            f"`var_name` must be one of the observed variables {observed}; got {var_name!r}."
        )
    return var_name


def _pointwise(draws: xr.DataTree, copy: pm.Model, name: str) -> xr.DataArray:
    # PyMC's next transform refuses initial values, and this copy has no use for them.
    copy.rvs_to_initial_values.update(dict.fromkeys(copy.free_RVs))
    return pm.compute_log_likelihood(
        draws, model=copy, var_names=[name], extend_inferencedata=False, progressbar=False
    )[name]
