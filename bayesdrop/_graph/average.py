"""Building the model whose posterior is the dropout posterior,

    p(θ | y) ∝ q(θ) · exp E[log q(y | θ̃)],

where q is the user's model and E averages over the masks, drawn from their own law. Each density
term that a mask reaches is replaced by its expectation, and the rest of the model stays as it is.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import model_potential
from pytensor.graph import FunctionGraph, Variable

from bayesdrop._compat.pymc import clone_model_graph
from bayesdrop._graph.averaged_model import AveragedModel, AveragedRV
from bayesdrop._graph.choices import EXPECTATIONS
from bayesdrop._graph.density import DensityTerm, MaskedDensity
from bayesdrop._graph.evaluation import NotApplicable, substitute
from bayesdrop._graph.expectations.kernel_op import RowMeans
from bayesdrop._graph.expectations.strategies import (
    CHEAP_WORK,
    enumerated_logp,
    exact_logp,
    gaussian_logp,
    monte_carlo_logp,
    rough_logp,
    sobol_masks,
)
from bayesdrop._graph.expectations.summed import summed_logp
from bayesdrop._graph.model_graph import named_outputs, remove_nodes, resolve_model, to_model
from bayesdrop._numerics.arguments import check_choice, check_n_masks
from bayesdrop.exceptions import ApproximationWarning, UnsupportedModelError, _warn

N_MASKS = 1024
_BUILDERS: dict[str, Callable[..., Variable]] = {
    "exact": exact_logp,
    "gaussian": gaussian_logp,
    "enumerate": enumerated_logp,
    "rough": rough_logp,
}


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
    density = MaskedDensity(resolve_model(model))
    averaged = build_average(density, expectation, n_masks)
    if expectation == "auto" and (reasons := fallback_reasons(density)):
        _warn(
            f"{reasons} The averaged model uses {n_masks} fixed Sobol masks (monte_carlo), and its "
            "`expectation_error(point)` gives their error. `bd.sample()` needs no such "
            "approximation.",
            ApproximationWarning,
        )
    return averaged


def best_expectations(density: MaskedDensity) -> dict[str, str]:
    """What "auto" picks for each term: "exact", "enumerate" or "monte_carlo"."""
    return {term.name: _best(density, term)[0] for term in density.terms}


def fallback_reasons(density: MaskedDensity) -> str:
    """A sentence for each term that "auto" must approximate; empty if there is none."""
    best = {term.name: _best(density, term) for term in density.terms}
    return " ".join(
        f"{name!r} has no exact expectation: {why}."
        for name, (how, why) in best.items()
        if how == "monte_carlo"
    )


def terms_using(
    kernel: type[RowMeans], density: MaskedDensity, expectations: Mapping[str, str]
) -> list[DensityTerm]:
    """The terms whose exact expectation calls a kernel of this kind, and so is costly."""
    exact = (term for term in density.terms if expectations[term.name] == "exact")
    return [term for term in exact if kernel.calls_in([expected_logp(density, term, "exact")])]


def build_average(
    density: MaskedDensity,
    expectation: str | Mapping[str, str],
    n_masks: int = N_MASKS,
    *,
    summed: bool = False,
) -> AveragedModel:
    """The averaged model, by one expectation or one for each term. This never warns.

    With `summed` a term may give only its total, where that is faster.
    """
    used, logps = {}, {}
    for term in density.terms:
        how = expectation if isinstance(expectation, str) else expectation[term.name]
        used[term.name] = how = _best(density, term)[0] if how == "auto" else how
        logps[term.name] = expected_logp(density, term, how, n_masks)
        if summed and how == "exact":
            with suppress(NotApplicable):
                logps[term.name] = summed_logp(term, density.affine)
    model = with_logps(density, logps)
    model.__class__ = AveragedModel
    model._density, model._n_masks = density, n_masks
    model._expectations, model._logps = used, logps
    return model


def expected_logp(
    density: MaskedDensity, term: DensityTerm, expectation: str, n_masks: int = N_MASKS
) -> Variable:
    """One term's log density averaged over its masks, as a graph of the stand-ins."""
    if expectation == "exact":
        _best(density, term)  # It is asked for often, and this keeps it.
    best, found = density.best.get(term, (None, None))
    if expectation == best and isinstance(found, Variable):
        return found
    try:
        if expectation == "monte_carlo":
            return monte_carlo_logp(term, sobol_masks(term, n_masks, np.random.default_rng(0)))
        return _BUILDERS[expectation](term, density.affine)
    except NotApplicable as why:
        raise refusal(expectation, term.name, why) from None


def refusal(expectation: str, name: str, why: object) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"expectation={expectation!r} does not apply to {name!r}: {why}. With expectation='auto', "
        "`bd.sample()` finds a route that does."
    )


def with_logps(density: MaskedDensity, logps: Mapping[str, Variable]) -> pm.Model:
    """The test-stage model, with the given log density for each of the density's terms."""
    graph, twins = clone_model_graph(density.graph)
    parents = {stand_in: twins[var] for stand_in, var in density.parents.items()}
    for term in density.terms:
        # Inputs that lend only their shape may still name a mask.
        _install(graph, density, term, density.affine.at_test_stage(logps[term.name]), parents)
    remove_nodes(graph)
    return to_model(graph, density.model)


def _install(
    graph: FunctionGraph,
    density: MaskedDensity,
    term: DensityTerm,
    logp: Variable,
    parents: dict[Variable, Variable],
) -> None:
    marker = named_outputs(graph)[term.name].owner
    if term.kind == "latent":
        # The variable keeps its own prior, hence its transform, and a Potential adds the rest.
        plain = density.affine.at_test_stage(term.logp)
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


def _best(density: MaskedDensity, term: DensityTerm) -> tuple[str, Any]:
    """An exact expectation's name and graph, or "monte_carlo" and why there is none."""
    if term not in density.best:
        try:
            density.best[term] = "exact", exact_logp(term, density.affine)
        except NotApplicable as no_formula:
            rule_out_exact(density, term, str(no_formula))
    return density.best[term]


def rule_out_exact(density: MaskedDensity, term: DensityTerm, why: str) -> None:
    """From now on "auto" takes the next best expectation of the term."""
    try:
        density.best[term] = "enumerate", enumerated_logp(term, density.affine, CHEAP_WORK)
    except NotApplicable as no_table:
        density.best[term] = "monte_carlo", f"{why}, and {no_table}"
