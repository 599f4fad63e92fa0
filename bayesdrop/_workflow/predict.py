"""`bd.predict`: forward draws from a fitted model."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.evaluation import is_draw
from bayesdrop._graph.mask import is_mask, parameters_of
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._inference.results import Seed, as_generator
from bayesdrop._workflow.draws import generative_model, parameter_draws, posterior_of
from bayesdrop._workflow.fit_check import check_predicting
from bayesdrop._workflow.new_data import with_data


def predict(
    idata: xr.DataTree,
    *,
    model: pm.Model | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Sequence[Any]] | None = None,
    dropout: bool = False,
    var_names: Sequence[str] | None = None,
    random_seed: Seed = None,
) -> xr.DataTree:
    """Draw the observed variables, once for each posterior draw.

    By default the draws come from the test-stage model, in which every mask takes its mean.
    `pm.sample_posterior_predictive` would draw fresh masks instead, and so be noisier. Neither
    `idata` nor the model is changed.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `sample`.
    model : pm.Model, optional
        The model that was sampled; the enclosing one by default. It may have gained variables
        or new data since.
    data : dict, optional
        New values for `pm.Data` variables, by name. The observed variables take the number of
        rows that these imply. A data frame's columns are matched to the variable's last dim by
        name, if that has labels.
    coords : dict, optional
        Labels for the new rows. A dim that changes length is numbered from 0 by default.
    dropout : bool
        False predicts with the single test-stage model. True draws fresh masks for each draw.
    var_names : list of str, optional
        The observed variables, Deterministics and variables added since the fit to return;
        every observed variable by default.
    random_seed : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.DataTree
        With the group ``predictions``, or ``posterior_predictive`` when `data` is None.

    Raises
    ------
    ValueError
        If the new data disagree in their number of rows, hold NaN, or index a group that the fit
        lacks; if `idata` has no draws of a variable that is needed and is not in `var_names`; or
        if a dropout node that affects the predictions is not the fit's.

    Warns
    -----
    DropoutWarning
        If an observed variable has another distribution, link or parameters than in the fit.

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
    """
    rng, model = as_generator(random_seed), generative_model(model)
    if not isinstance(dropout, bool):
        raise TypeError(f"`dropout` must be True or False; got {dropout!r}.")
    if coords and data is None:
        raise ValueError("`coords` label new rows, so they need `data`.")
    posterior = posterior_of(idata)
    check_predicting(idata, model, dropout)
    model = model if dropout else without_dropout(model)
    model = with_data(model, {} if data is None else data, coords or {})
    draws = parameter_draws(posterior, model)
    names = _outputs(model, var_names, draws)
    _check_fitted(model, names, draws)
    return pm.sample_posterior_predictive(
        xr.DataTree.from_dict({"posterior": draws}),
        model=model,
        var_names=names,
        freeze_vars=list(draws.data_vars),
        predictions=data is not None,
        random_seed=int(rng.integers(2**30)),
        progressbar=False,
    )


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
