"""`bd.sample`: the dropout posterior, and what its predictions will need."""

from typing import Any

import pymc as pm
from xarray import DataTree

from bayesdrop._inference.results import Seed
from bayesdrop._inference.sample import draw_posterior
from bayesdrop._numerics.waiting import announcing
from bayesdrop._stage.staged import sparing_draws
from bayesdrop._workflow.model_calibration import calibrate_fit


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
        term needs sampled masks, a large enumeration, quadrature or a softmax, and split HMC if the
        model is large or costly, and the posterior is close to normal.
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
        they are given the model that was fitted, and the ``calibration`` that turns them
        into draws that predict. For a ``log_likelihood`` group, call `compute_log_likelihood`.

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
    kwargs |= {"tune": tune, "chains": chains, "method": method, "expectation": expectation}
    kwargs |= {"covariance": covariance, "random_seed": random_seed, "progressbar": progressbar}
    idata, plan = draw_posterior(draws, model=model, **kwargs)
    with announcing(bool(progressbar) and not kwargs.get("quiet")), sparing_draws(idata):
        calibrate_fit(idata, plan, kwargs)
    return idata
