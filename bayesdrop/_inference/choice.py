"""What method="auto" picks."""

from collections.abc import Mapping
from typing import Any

import pymc as pm
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.average import expected_logp, terms_using
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.expectations.batching import largest_intermediate
from bayesdrop._graph.expectations.rowwise.quadrature_op import Quadrature
from bayesdrop._inference.methods import OPTIONS
from bayesdrop._inference.split import (
    FEWEST_WIDE_TERMS,
    MOST_PARAMETERS,
    ROWS_PER_PARAMETER,
    extent,
    parameters_of,
)

_MOST_WORK_FOR_NUTS = 2**18
# Split HMC is tried on a tall model from this many dropout terms.
_FEWEST_TERMS = 50_000


def methods_to_try(
    density: MaskedDensity, expectations: dict[str, str], options: Mapping[str, Any]
) -> list[str]:
    """The fastest first. All draw from the same posterior, and the last never declines."""
    if "monte_carlo" in expectations.values():
        return ["step"]
    given = {name for name, value in options.items() if value is not None}
    # NUTS pays for these at every leapfrog step, and the step once for each draw.
    work = sum(
        largest_intermediate(expected_logp(density, term, "enumerate"), density.parents)
        for term in density.terms
        if expectations[term.name] == "enumerate"
    )
    is_slow = work > _MOST_WORK_FOR_NUTS or terms_using(Quadrature, density, expectations)
    suits_step = given <= OPTIONS["step"] - {"nuts_sampler"}
    last = "step" if is_slow and suits_step and not density.model.discrete_value_vars else "nuts"
    if given <= OPTIONS["split_hmc"] and _suits_split_hmc(density, expectations):
        return ["split_hmc", last]
    return [last]


def _suits_split_hmc(density: MaskedDensity, expectations: dict[str, str]) -> bool:
    """Whether the kernel is what NUTS would wait for, and the posterior should be near normal.

    Either the rows promise that, or normal priors do, which rule where the rows say little.
    """
    if set(expectations.values()) != {"exact"} or density.model.discrete_value_vars:
        return False
    size, rows, terms = extent(density, expectations)
    if size > MOST_PARAMETERS:
        return False
    if size * ROWS_PER_PARAMETER > rows:
        return terms >= FEWEST_WIDE_TERMS and _has_normal_priors(density)
    return terms >= _FEWEST_TERMS or bool(terms_using(Quadrature, density, expectations))


def _has_normal_priors(density: MaskedDensity) -> bool:
    """Whether all are normal and none is hierarchical, which could make a funnel."""
    free = set(density.model.free_RVs)
    return all(
        isinstance(rv.owner.op, pm.Normal) and free.isdisjoint(ancestors(rv.owner.inputs))
        for rv in parameters_of(density)
    )
