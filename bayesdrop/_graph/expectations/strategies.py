"""The ways to find E log q(y | θ̃), a density term averaged over its masks m.

exact         a formula in the moments or the characteristic function of the predictor h
gaussian      E log q(y | h) for a normal h with the true mean and variance
enumerate     Σₘ P(m) log q(y | θ̃(m)), over every mask
monte_carlo   the mean of log q(y | θ̃(m)) over a sample of masks
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesdrop._graph.density import DensityTerm
from bayesdrop._graph.evaluation import NotApplicable
from bayesdrop._graph.expectations import jax_loader  # noqa: F401 (it registers itself)
from bayesdrop._graph.expectations.batching import all_masks, largest_intermediate, sum_over
from bayesdrop._graph.expectations.classes import softmax_of
from bayesdrop._graph.expectations.exact import family_logp
from bayesdrop._graph.expectations.rowwise.row_density import rowwise
from bayesdrop._kernel.laws import spread_uniforms

# Masks times the size of the largest array, for one evaluation: what "auto" takes for cheap,
# and what "enumerate" accepts when asked for by name.
CHEAP_WORK, MOST_WORK = 2**21, 2**30
MOST_ENUMERATED_ENTRIES = 20
MOST_SOBOL_VALUES = 2**27


def exact_logp(term: DensityTerm) -> Variable:
    with suppress(NotApplicable):
        return family_logp(term)
    if softmax := softmax_of(term):
        return softmax.exact()
    return rowwise(term).exact()


def gaussian_logp(term: DensityTerm) -> Variable:
    with suppress(NotApplicable):
        # The kernel integrates against a normal better than Gauss–Hermite, at any variance.
        return family_logp(term, as_normal=True)
    return (softmax_of(term) or rowwise(term)).gaussian()


def rough_logp(term: DensityTerm) -> Variable:
    """A normal predictor on a few nodes: no answer in itself, but a cheap guide for a sampler."""
    return (softmax_of(term) or rowwise(term)).gaussian(rough=True)


def enumerated_logp(term: DensityTerm, most_work: int = MOST_WORK) -> Variable:
    if others := [mask.name for mask in term.masks if not mask.law.two_point]:
        raise NotApplicable(f"{others[0]!r} is not a mask of zeros and ones")
    n_entries = sum(int(np.count_nonzero(mask.rates)) for mask in term.masks)
    size = largest_intermediate(term.logp, [mask.variable for mask in term.masks])
    build: Callable[[], Variable] = partial(_over_all_masks, term)
    with suppress(NotApplicable):
        rows = rowwise(term)
        if rows.most_terms() < n_entries:
            n_entries, size, build = rows.most_terms(), rows.n_rows, rows.enumerated
    if n_entries > MOST_ENUMERATED_ENTRIES or 2**n_entries * size > most_work:
        raise NotApplicable(f"its 2^{n_entries} masks are too many to enumerate")
    return build()


def _over_all_masks(term: DensityTerm) -> Variable:
    rates = np.concatenate([mask.rates.ravel() for mask in term.masks])
    table = np.ones((2 ** np.count_nonzero(rates), len(rates)), dtype=np.int8)
    table[:, rates > 0] = all_masks(int(np.count_nonzero(rates)))
    chance = pt.dscalar("chance")
    batches = _by_mask(term, table) | {chance: np.where(table, 1 - rates, rates).prod(axis=1)}
    return sum_over(chance * term.logp, batches)


def sobol_masks(term: DensityTerm, count: int, rng: np.random.Generator) -> dict[Variable, Any]:
    """`count` evenly spread draws of each of the term's masks."""
    n_entries = sum(mask.rates.size for mask in term.masks)
    if count * n_entries > MOST_SOBOL_VALUES:
        raise NotApplicable(f"{count} masks of {n_entries} entries are too large; lower `n_masks`")
    uniforms = _by_mask(term, spread_uniforms(count, n_entries, rng))
    return {
        mask.variable: mask.law.quantile(uniforms[mask.variable], mask.rates).astype(
            np.int8 if mask.law.two_point else float
        )
        for mask in term.masks
    }


def monte_carlo_logp(term: DensityTerm, masks: dict[Variable, Any]) -> Variable:
    count = pt.as_tensor_variable(next(iter(masks.values()))).type.shape[0]
    return sum_over(term.logp, masks) / count


def _by_mask(term: DensityTerm, table: np.ndarray) -> dict[Variable, np.ndarray]:
    """Cut a table with one column per mask entry into one batch per mask."""
    ends = np.cumsum([mask.rates.size for mask in term.masks])
    return {
        mask.variable: columns.reshape(len(table), *mask.rates.shape)
        for mask, columns in zip(term.masks, np.split(table, ends[:-1], axis=1), strict=True)
    }
