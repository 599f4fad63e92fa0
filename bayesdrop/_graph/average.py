"""Building the model whose posterior is the dropout posterior,

    p(θ | y) ∝ q(θ) · exp E[log q(y | θ̃)],

where q is the user's model and E averages over the masks, drawn from their own law. Each density
term that a mask reaches is replaced by its expectation, and the rest of the model stays as it is.
"""

from collections.abc import Mapping
from contextlib import suppress

import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import model_potential
from pytensor.graph import FunctionGraph, Variable

from bayesdrop._compat.pymc import clone_model_graph
from bayesdrop._graph.averaged_model import AveragedModel, AveragedRV
from bayesdrop._graph.choices import EXPECTATIONS
from bayesdrop._graph.density import DensityTerm, MaskedDensity
from bayesdrop._graph.evaluation import NotApplicable, substitute
from bayesdrop._graph.expectations.summed import summed_logp
from bayesdrop._graph.model_graph import named_outputs, remove_nodes, resolve_model, to_model
from bayesdrop._graph.plan import N_MASKS, Plan, expected_logp
from bayesdrop._numerics.arguments import check_choice, check_n_masks
from bayesdrop.exceptions import ApproximationWarning, _warn


def average_masks(
    model: pm.Model | None = None, *, expectation: str = "auto", n_masks: int = N_MASKS
) -> AveragedModel:
    """Return a model whose log density is averaged over the masks.

    Its posterior is the dropout posterior, p(θ | y) ∝ prior(θ) · exp E[log likelihood(θ̃)], where
    θ̃ is θ thinned by a mask and E averages over the masks. `pm.sample`, `pm.fit` and `pm.find_MAP`
    work on it unchanged. Its Deterministics and its forward draws are at the test stage, where
    every mask takes its mean. It holds a frozen copy of the data, so `pm.set_data` on it raises.

    Parameters
    ----------
    model : pm.Model, optional
        A model with dropout nodes; the enclosing one by default. It is not changed.
    expectation : {"auto", "exact", "gaussian", "enumerate", "monte_carlo"}
        How each density term is averaged. ``"gaussian"`` replaces each linear predictor by a
        normal variable, ``"enumerate"`` sums over every mask, and ``"monte_carlo"`` averages a
        fixed sample of masks. ``"auto"`` takes the exact form where there is one. Otherwise it
        enumerates if that is cheap, and failing that it warns and uses Monte Carlo.
    n_masks : int
        How many fixed scrambled-Sobol masks Monte Carlo uses: a power of two.

    Returns
    -------
    pm.Model
        It has the same free variables, less the masks. Its attribute ``expectations`` says which
        expectation each term uses. Its method ``expectation_error(point)`` gives the Monte Carlo
        standard error of the log density.

    Raises
    ------
    bayesdrop.exceptions.UnsupportedModelError
        If an `expectation` other than ``"auto"`` does not apply to a term. The message names the
        variable and the reason.
    ValueError
        If the observations lie outside their likelihood's support, or have the wrong shape.

    See Also
    --------
    sample : Average the masks and draw from the posterior in one call.
    without_dropout : The model that predicts.

    References
    ----------
    Herlau, Mørup and Schmidt, "Bayesian Dropout", arXiv:1508.02905.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model() as model:
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w"), rate=0.5)
    ...     y = pm.Bernoulli("y", logit_p=w_tilde, observed=1)
    >>> bd.average_masks(model).expectations
    {'y': 'exact'}
    """
    check_choice("expectation", expectation, EXPECTATIONS)
    check_n_masks(n_masks)
    plan = Plan(MaskedDensity(resolve_model(model)), expectation)
    averaged = build_average(plan, n_masks)
    if expectation == "auto" and (reasons := plan.fallback_reasons()):
        _warn(
            f"{reasons} The averaged model uses {n_masks} fixed Sobol masks (monte_carlo), and its "
            "`expectation_error(point)` gives their error. `bd.sample()` needs no such "
            "approximation.",
            ApproximationWarning,
        )
    return averaged


def build_average(plan: Plan, n_masks: int = N_MASKS, *, summed: bool = False) -> AveragedModel:
    """This never warns. With `summed` a term may give only its total, where that is faster."""
    logps = {}
    for term in plan.density.terms:
        how = plan.expectations[term.name]
        logps[term.name] = expected_logp(term, how, n_masks)
        if summed and how == "exact":
            with suppress(NotApplicable):
                logps[term.name] = summed_logp(term)
    model = with_logps(plan.density, logps)
    model.__class__ = AveragedModel
    model._plan, model._n_masks, model._logps = plan, n_masks, logps
    return model


def with_logps(density: MaskedDensity, logps: Mapping[str, Variable]) -> pm.Model:
    """The test-stage model, with the given log density for each of the density's terms."""
    graph, twins = clone_model_graph(density.graph)
    parents = {stand_in: twins[var] for stand_in, var in density.parents.items()}
    for term in density.terms:
        # Inputs that lend only their shape may still name a mask.
        _install(graph, term, density.affine.at_test_stage(logps[term.name]), parents)
    remove_nodes(graph)
    return to_model(graph, density.model)


def _install(
    graph: FunctionGraph, term: DensityTerm, logp: Variable, parents: dict[Variable, Variable]
) -> None:
    marker = named_outputs(graph)[term.name].owner
    if term.kind == "latent":
        # The variable keeps its own prior, hence its transform, and a Potential adds the rest.
        plain = term.density.affine.at_test_stage(term.logp)
        penalty = substitute(pt.where(pt.isinf(plain), 0, logp - plain), parents)
        graph.add_output(
            model_potential(penalty, f"{term.name}_dropout_penalty"), import_missing=True
        )
        return
    old = marker.inputs[0]
    if term.kind == "potential":
        new = old.type.filter_variable(substitute(logp, parents).astype(old.dtype))
    else:
        new = AveragedRV.wrap(old, logp, term.value, parents)
    graph.change_node_input(marker, 0, new, import_missing=True)
