"""`bd.sample`: one call for every method."""

import json
from typing import Any

import pymc as pm
from xarray import DataTree

from bayesdrop._graph.mark import mark_of
from bayesdrop._graph.model_graph import resolve_model
from bayesdrop._graph.plan import N_MASKS, Plan
from bayesdrop._inference.approximate import approximate
from bayesdrop._inference.checks import InexactDrawsError
from bayesdrop._inference.choice import methods_to_try
from bayesdrop._inference.flat import plan_fit
from bayesdrop._inference.interrupt import plain_interrupts
from bayesdrop._inference.mcmc import run_nuts, run_step
from bayesdrop._inference.memory import check_memory
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.options import check_expectation, check_options, warn_of_unused_masks
from bayesdrop._inference.results import BUILDER_MARK, Seed, as_generator, chain_count
from bayesdrop._inference.split import run_split_hmc
from bayesdrop._numerics.arguments import check_choice, check_count
from bayesdrop._numerics.waiting import announcing, waiting
from bayesdrop.exceptions import ApproximationWarning, _warn

_FALLBACKS = {
    True: "Using the slower step, on fresh masks; method='step' chooses it without this warning.",
    False: "Using fixed Sobol masks; expectation='monte_carlo' chooses them without this warning.",
}


def sample(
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
) -> DataTree:
    """Draw from the dropout posterior of a model, or from an approximation of it.

    The dropout posterior is p(θ | y) ∝ prior(θ) · exp E[log likelihood(θ̃)], where θ̃ is θ thinned
    by a mask and E averages over the masks.

    Parameters
    ----------
    draws : int
        Draws in each chain.
    tune : int, optional
        Tuning iterations of an MCMC method; by default, the sampler's own number.
    chains : int, optional
        By default one for each core, from 2 to 4. An approximation's independent draws are laid
        out in chains too.
    model : pm.Model, optional
        The enclosing model by default. It is not changed.
    method : {"auto", "nuts", "step", "split_hmc", "laplace", "regression_vb", "advi"}
        NUTS, the step and split HMC draw from the posterior itself. The last three methods fit a
        normal to it, in unconstrained space. ``"auto"`` is usually NUTS. It is the step if some
        term needs sampled masks, a large enumeration or quadrature, and split HMC if the
        model is large and the posterior is close to normal.
    expectation : {"auto", "exact", "gaussian", "enumerate", "monte_carlo"}
        How each density term is averaged over the masks, as in `average_masks`.
    covariance : {"full", "diagonal"}, optional
        The covariance of a fitted normal. By default it is full, unless the model is too large.
    random_seed : int or numpy.random.Generator, optional
        Equal seeds give equal draws on one machine. As in PyMC, the run that first compiles a
        model can be an exception: its rounding may differ, and a chain amplifies that.
    progressbar : bool
        Whether to show progress, and to say what any long wait is for.
    **kwargs
        Every method takes ``var_names`` and ``quiet``, and all but split HMC take ``initvals``
        and ``n_masks``. NUTS and the step take ``cores``, ``target_accept``, ``max_treedepth``
        and most other options of `pm.sample`.
        Regression VB and ADVI take ``tolerance`` and ``max_iterations``. An option that the
        method does not take is an error that lists those it does.

    Returns
    -------
    xarray.DataTree
        ``posterior`` holds the free variables and the Deterministics at the test stage. Its
        ``attrs`` name the ``method`` and ``expectation`` used, and give an approximation's
        ``pareto_k``. They also hold a ``model_mark``, with which `loo` and `predict` check that
        they are given the model that was fitted. There is no ``log_likelihood`` group: use `loo`.

    Raises
    ------
    bayesdrop.exceptions.UnsupportedModelError
        If the method or the expectation does not apply to the model. The message says why.
    TypeError
        If an option is not one of the method's.
    ValueError
        If an argument is out of range, or the draws would not fit in memory.

    See Also
    --------
    average_masks : The same posterior as a model, for PyMC's own methods.
    predict : Predictions from the result.
    loo : Its leave-one-out score.

    References
    ----------
    Herlau, Mørup and Schmidt, "Bayesian Dropout", arXiv:1508.02905.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model():
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3)
    ...     y = pm.Normal("y", w_tilde, observed=[0.8, 1.3])
    ...     idata = bd.sample(method="laplace", random_seed=1, progressbar=False)
    >>> list(idata.posterior.data_vars), idata.posterior.attrs["expectation"]
    (['w'], 'exact')
    """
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
    with announcing(bool(progressbar) and not kwargs.get("quiet")):
        with waiting("Analysing the model"):
            plan = plan_fit(model, expectation, is_checked=True)
        idata = _fit(plan, method, kwargs | {"tune": tune, "covariance": covariance}, common)
    mark = mark_of(model, idata["posterior"].to_dataset())
    mark["n_masks"] = int(kwargs.get("n_masks") or N_MASKS)
    idata.posterior.attrs["model_mark"] = json.dumps(mark)
    if hasattr(model, "_builder_mark"):
        idata.posterior.attrs[BUILDER_MARK] = model._builder_mark
    return idata


def _fit(plan: Plan, method: str, given: dict[str, Any], common: dict[str, Any]) -> DataTree:
    """If the draws show that a term was not exact, this fits again without that expectation."""
    methods = methods_to_try(method, plan, given)
    options = check_options(methods[0], given, plan.density.model)
    warn_of_unused_masks(options.get("n_masks"), plan)
    # Whoever names the step or regression VB has asked for fresh masks, which carry no bias.
    if plan.sampled and plan.asked == "auto" and method not in ("step", "regression_vb"):
        _warn(f"{plan.fallback_reasons()} {_FALLBACKS[methods == ['step']]}", ApproximationWarning)
    try:
        with plain_interrupts():
            return _run(methods, plan, options | common)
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
