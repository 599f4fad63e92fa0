"""Drawing from the dropout posterior: one call for every method."""

from typing import Any

import pymc as pm
from xarray import DataTree

from bayesdrop._graph.mark import fingerprint_of, nodes_of
from bayesdrop._graph.model_graph import resolve_model
from bayesdrop._graph.plan import N_MASKS, Plan
from bayesdrop._graph.provenance import provenance_of
from bayesdrop._inference.approximate import approximate
from bayesdrop._inference.checks import InexactDrawsError
from bayesdrop._inference.choice import methods_to_try
from bayesdrop._inference.flat import plan_fit
from bayesdrop._inference.interrupt import plain_interrupts
from bayesdrop._inference.mcmc import run_nuts, run_step
from bayesdrop._inference.memory import check_memory
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.options import check_expectation, check_options, warn_of_unused_masks
from bayesdrop._inference.results import Seed, as_generator, chain_count
from bayesdrop._inference.split import run_split_hmc
from bayesdrop._numerics.arguments import check_choice, check_count
from bayesdrop._numerics.labels import check_single_level
from bayesdrop._numerics.waiting import announcing, waiting
from bayesdrop._stage.record import FitRecord
from bayesdrop.exceptions import ApproximationWarning, _warn

_FALLBACKS = {
    True: "Using the slower step, on fresh masks; method='step' chooses it without this warning.",
    False: "Using fixed Sobol masks; expectation='monte_carlo' chooses them without this warning.",
}


def draw_posterior(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = None,
    model: pm.Model | None = None,
    method: str = "auto",
    expectation: str = "auto",
    covariance: str | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
    **kwargs: Any,
) -> tuple[DataTree, Plan]:
    """As `bayesdrop.sample`, without the test stage's calibration; and how it was averaged."""
    check_choice("method", method, METHODS)
    check_expectation(expectation, method)
    rng = as_generator(random_seed)
    common = {
        "draws": check_count("draws", draws),
        "chains": chain_count(chains),
        "random_seed": rng,
        "progressbar": progressbar,
    }
    model = resolve_model(model)
    for dim in filter(None, set().union(*model.named_vars_to_dims.values())):
        check_single_level(model.coords[dim], dim)
    with announcing(bool(progressbar) and not kwargs.get("quiet")):
        with waiting("Analysing the model"):
            plan = plan_fit(model, expectation, is_checked=True)
        idata, plan = _fit(plan, method, kwargs | {"tune": tune, "covariance": covariance}, common)
    posterior = idata["posterior"].to_dataset()
    # Only NUTS keeps to masks that can be made again; the other methods draw their own.
    is_nuts = posterior.attrs["method"] == "nuts"
    FitRecord(
        nodes=nodes_of(model),
        fingerprint=fingerprint_of(model, posterior),
        builder=provenance_of(model).builder,
        expectations=dict(plan.expectations),
        n_masks=int(kwargs.get("n_masks") or N_MASKS) if is_nuts else None,
    ).keep_in(idata)
    return idata, plan


def _fit(
    plan: Plan, method: str, given: dict[str, Any], common: dict[str, Any]
) -> tuple[DataTree, Plan]:
    """If the draws show that a term was not exact, this fits again without that expectation."""
    methods = methods_to_try(method, plan, given)
    options = check_options(methods[0], given, plan.density.model)
    warn_of_unused_masks(options.get("n_masks"), plan)
    # Whoever names the step or regression VB has asked for fresh masks, which carry no bias.
    if plan.sampled and plan.asked == "auto" and method not in ("step", "regression_vb"):
        _warn(f"{plan.fallback_reasons()} {_FALLBACKS[methods == ['step']]}", ApproximationWarning)
    try:
        with plain_interrupts():
            return _run(methods, plan, options | common), plan
    except InexactDrawsError as error:
        plan = plan.without_exact(*error.args)
    return _fit(plan, method, given, common)


def _run(methods: list[str], plan: Plan, options: dict[str, Any]) -> DataTree:
    is_mcmc = methods[0] in ("nuts", "step", "split_hmc")
    check_memory(plan.density.model, options, mcmc=is_mcmc)
    if not is_mcmc:
        return approximate(methods[0], plan, options)
    # PyMC copies a generator, and so would repeat itself when handed the same one twice.
    options["random_seed"] = int(options["random_seed"].integers(2**62))
    if methods[0] == "split_hmc":
        idata = run_split_hmc(plan, options, insist=len(methods) == 1)
        if idata is not None:
            return idata
    return (run_step if methods[-1] == "step" else run_nuts)(plan, options)
