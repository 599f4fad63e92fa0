"""Building the model whose posterior is (9)."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import model_potential
from pytensor.graph import FunctionGraph, Variable

from bayesdrop._graph.averaged_model import AveragedModel, AveragedRV
from bayesdrop._graph.choices import EXPECTATIONS
from bayesdrop._graph.density import DensityTerm, MaskedDensity
from bayesdrop._graph.evaluation import NotApplicable, substitute
from bayesdrop._graph.expectations.exact import exact_logp
from bayesdrop._graph.expectations.strategies import (
    CHEAP_WORK,
    enumerated_logp,
    gaussian_logp,
    monte_carlo_logp,
    sobol_masks,
)
from bayesdrop._graph.expectations.summed import summed_logp
from bayesdrop._graph.model_graph import named_outputs, remove_nodes, resolve_model, to_model
from bayesdrop.exceptions import ApproximationWarning, UnsupportedModelError, _warn

N_MASKS = 1024


def average_masks(
    model: pm.Model | None = None, *, expectation: str = "auto", n_masks: int = N_MASKS
) -> AveragedModel:
    """Return a model whose log density is averaged over the masks, so its posterior is (9).

    `pm.sample`, `pm.fit` and `pm.find_MAP` work on it unchanged. Its Deterministics and its
    forward draws are at the test stage. Its data are frozen, so `pm.set_data` on it raises.

    Parameters
    ----------
    model : pm.Model, optional
        A model with dropout nodes; the enclosing one by default. It is not changed.
    expectation : {"auto", "exact", "gaussian", "enumerate", "monte_carlo"}
        How each density term is averaged. ``"auto"`` takes the exact form, else enumerates
        if that is cheap, else warns and uses Monte Carlo. Any other raises where it does not
        apply.
    n_masks : int
        How many fixed scrambled-Sobol masks Monte Carlo uses: a power of two.

    Returns
    -------
    pm.Model
        With the same free variables less the masks. Its ``expectations`` maps each term to the
        expectation used, and ``expectation_error(point)`` is the Monte Carlo standard error of
        its log density.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model() as model:
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w"), rate=0.5)
    ...     y = pm.Bernoulli("y", logit_p=w_tilde, observed=1)
    >>> bd.average_masks(model).expectations
    {'y': 'exact'}
    """
    check_expectation(expectation)
    if not isinstance(n_masks, int | np.integer) or n_masks < 2 or n_masks & (n_masks - 1):
        raise ValueError(f"`n_masks` must be a power of two, such as 1024; got {n_masks!r}.")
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


def check_expectation(expectation: Any) -> None:
    if not isinstance(expectation, str) or expectation not in EXPECTATIONS:
        raise ValueError(f"`expectation` must be one of {EXPECTATIONS}; got {expectation!r}.")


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
    best, found = density.best.get(term, (None, None))
    if expectation == best and isinstance(found, Variable):
        return found
    try:
        if expectation == "monte_carlo":
            return monte_carlo_logp(term, sobol_masks(term, n_masks, np.random.default_rng(0)))
        builders = {"exact": exact_logp, "gaussian": gaussian_logp, "enumerate": enumerated_logp}
        return builders[expectation](term, density.affine)
    except NotApplicable as why:
        raise UnsupportedModelError(
            f"expectation={expectation!r} does not apply to {term.name!r}: {why}. With "
            "expectation='auto', `bd.sample()` finds a route that does."
        ) from None


def with_logps(density: MaskedDensity, logps: Mapping[str, Variable]) -> pm.Model:
    """The test-stage model, with the given log density for each of the density's terms."""
    graph, twins = density.graph.clone_get_equiv(check_integrity=False, attach_feature=False)
    graph._coords = dict(density.graph._coords)
    graph._dim_lengths = dict(density.graph._dim_lengths)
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
            try:
                density.best[term] = "enumerate", enumerated_logp(term, density.affine, CHEAP_WORK)
            except NotApplicable as no_table:
                density.best[term] = "monte_carlo", f"{no_formula}, and {no_table}"
    return density.best[term]
