"""NUTS on the averaged model, and the step, with the checks that their draws need."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import arviz as az
import joblib
import numpy as np
import pymc as pm
from pytensor.gradient import NullTypeGradError
from threadpoolctl import ThreadpoolController
from xarray import DataTree

from bayesdrop._graph.average import build_average
from bayesdrop._graph.averaged_model import AveragedModel
from bayesdrop._graph.evaluation import substitute
from bayesdrop._graph.interpreter import AS_WRITTEN, may_interpret, over_draws_of
from bayesdrop._graph.plan import N_MASKS, Plan
from bayesdrop._inference.chain import Settings
from bayesdrop._inference.checks import report_mask_error, telling_draws, warn_if_capped
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._inference.interrupt import finished_draws, sample_interruptibly
from bayesdrop._inference.options import take
from bayesdrop._inference.quick_nuts import OPTIONS as QUICK_OPTIONS
from bayesdrop._inference.quick_nuts import quick_nuts
from bayesdrop._inference.step import DropoutStep
from bayesdrop._numerics.waiting import waiting
from bayesdrop.exceptions import ConvergenceWarning, _warn

_ERROR_POINTS = 16


def run_nuts(plan: Plan, options: dict[str, Any]) -> DataTree:
    n_masks = options.pop("n_masks", N_MASKS)
    is_plain = options.keys() <= {*QUICK_OPTIONS, "progressbar", "var_names"}
    is_smooth = not (plan.sampled or plan.density.model.discrete_value_vars)
    if is_plain and is_smooth and may_interpret(plan.density.model):
        flat = FlatDensity(plan)
        idata = _run_interpreted(flat, options)
        if idata is not None:
            return _checked(idata, flat.model, "nuts", options)
    if tuning := take(options, "target_accept", "max_treedepth"):
        if twice := tuning.keys() & options.get("nuts", {}).keys():
            raise TypeError(f"{twice.pop()!r} is given both by itself and inside `nuts`.")
        options["nuts"] = options.get("nuts", {}) | tuning
    return run_chains(build_average(plan, n_masks, summed=True), "nuts", options)


def _run_interpreted(flat: FlatDensity, options: dict[str, Any]) -> DataTree | None:
    try:
        flat.compile()
    except (NotImplementedError, NullTypeGradError):  # With no gradient, PyMC picks another step.
        return None
    with waiting("Sampling"):
        drawn = quick_nuts(flat, options)
    if drawn is None:
        return None
    if "vector" not in drawn["posterior"]:
        raise KeyboardInterrupt
    drawn = finished_draws(drawn, "vector", options)
    points, attrs = drawn["posterior"]["vector"].to_numpy(), drawn["posterior"].attrs
    names = _kept_names(flat.model, options)
    idata = flat.result(
        np.concatenate(points), names, chains=len(points), method="nuts", attrs=attrs
    )
    chains = idata["posterior"]["chain"].to_numpy()
    idata["sample_stats"] = drawn["sample_stats"].to_dataset().assign_coords(chain=chains)
    return idata


def run_step(plan: Plan, options: dict[str, Any]) -> DataTree:
    settings = Settings(**take(options, *Settings._fields))
    step, model = DropoutStep._at_test_stage(plan, settings)
    return run_chains(model, "step", options | {"step": step})


def run_chains(model: AveragedModel, method: str, options: dict[str, Any]) -> DataTree:
    options["cores"] = min(options["chains"], options.get("cores") or joblib.cpu_count())
    given = options | {"var_names": _kept_names(model, options)}
    # A step brings its own density, and leaves PyMC only the trace to compute.
    mode = nullcontext() if method == "nuts" else over_draws_of(model, options["draws"])
    with _sharing_blas_threads(options), mode:
        idata = sample_interruptibly(model, given)
    return _checked(idata, model, method, options)


def _kept_names(model: pm.Model, options: Mapping[str, Any]) -> list[str] | None:
    """The checks need every free variable."""
    if options.get("var_names") is None:
        return None
    return list(dict.fromkeys([rv.name for rv in model.free_RVs] + options["var_names"]))


def _checked(
    idata: DataTree, model: AveragedModel, method: str, options: Mapping[str, Any]
) -> DataTree:
    free, wanted = [rv.name for rv in model.free_RVs], options.get("var_names")
    posterior = idata.posterior.to_dataset()
    attrs: dict[str, Any] = {"method": method, "expectation": model._plan.describe()}
    draws = {name: np.concatenate(posterior[name].values) for name in free}
    checked = telling_draws(draws.values())
    points = value_points(model, {name: values[checked] for name, values in draws.items()})
    with waiting("Checking the draws"):
        warn_if_capped(model, points)
    if method == "nuts" and model._plan.sampled:
        chosen = points[:: max(1, len(points) // _ERROR_POINTS)]
        attrs["expectation_error"] = report_mask_error(model._replicates(chosen))
    if options.get("compute_convergence_checks", True):
        warn_if_unconverged(idata, free)

    if wanted is not None:
        posterior = posterior[wanted]
    idata["posterior"] = DataTree(posterior.assign_attrs(attrs))
    # Samplers differ in the empty groups that they leave.
    return idata.drop_nodes([name for name, group in idata.children.items() if not group.data_vars])


def _sharing_blas_threads(options: dict[str, Any]) -> Any:
    """PyMC leaves each forked chain, and each of nutpie's, all of BLAS's threads."""
    if "blas_cores" in options:
        return nullcontext()
    # PyMC avoids setting threads before a fork, so this keeps to the BLAS that is tested here.
    openblas = ThreadpoolController().select(internal_api="openblas")
    share = joblib.cpu_count() // options["cores"]
    allowed = (library["num_threads"] for library in openblas.info())
    return openblas.limit(limits=max(1, min([share, *allowed])))


def value_points(model: pm.Model, draws: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Each draw of the free variables as a point of the value variables."""
    given = {rv: rv.type() for rv in model.free_RVs}
    values = [
        substitute(transform.forward(rv, *rv.owner.inputs), given) if transform else given[rv]
        for rv, transform in ((rv, model.rvs_to_transforms[rv]) for rv in model.free_RVs)
    ]
    forward = pm.compile(list(given.values()), values, mode=AS_WRITTEN)
    names = [model.rvs_to_values[rv].name for rv in given]
    stacked = [draws[rv.name].astype(rv.dtype) for rv in given]
    return [dict(zip(names, forward(*draw), strict=True)) for draw in zip(*stacked, strict=True)]


@waiting("Checking convergence")
def warn_if_unconverged(idata: DataTree, names: list[str]) -> None:
    """Warn of gross failures, which PyMC only logs, and under nutpie does not look for."""
    faults = []
    if (share := float(np.mean(idata.sample_stats.get("diverging", 0)))) > 0.02:
        faults.append(f"{share:.0%} of the draws diverged")
    sizes = idata.posterior.sizes
    if sizes["chain"] > 1 and sizes["draw"] >= 100:
        with np.errstate(all="ignore"):
            rhat = az.rhat(idata.posterior.to_dataset()[names]).max().fillna(1)
        worst = max(names, key=lambda name: float(rhat[name]))
        # Short chains reach a high R-hat by chance.
        if rhat[worst] > 1.05 + 20 / sizes["draw"]:
            faults.append(f"R-hat is {float(rhat[worst]):.2f} for {worst!r}")
    if faults:
        _warn(
            f"The chains may not have converged: {' and '.join(faults)}. Raise `tune` or "
            "`target_accept`, or reparametrise the model; `az.summary` shows the details.",
            ConvergenceWarning,
        )
