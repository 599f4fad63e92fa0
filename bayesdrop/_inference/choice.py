"""What method="auto" picks."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.evaluation import shape_of
from bayesdrop._graph.expectations.batching import largest_intermediate
from bayesdrop._graph.expectations.kernel_op import Refined, RowMeans
from bayesdrop._graph.mask import parameters_of
from bayesdrop._graph.plan import Plan, expected_logp
from bayesdrop._inference.methods import OPTIONS

_MOST_WORK_FOR_NUTS = 2**18
# Split HMC is tried on a tall model from this many dropout terms.
_FEWEST_TERMS = 50_000
# A model with fewer rows for each parameter is wide, and tried from this many.
_ROWS_PER_PARAMETER, _FEWEST_WIDE_TERMS = 10, 20_000
MOST_PARAMETERS = 2000


def methods_to_try(method: str, plan: Plan, options: Mapping[str, Any]) -> list[str]:
    """The fastest first. All draw from the same posterior, and the last never declines."""
    if method != "auto":
        return [method]
    if plan.sampled:
        return ["step"]
    if plan.density.model.discrete_value_vars:
        return ["nuts"]
    given = {name for name, value in options.items() if value is not None}
    # NUTS pays for these at every leapfrog step, and the step once for each draw.
    tables = [expected_logp(term, "enumerate") for term in plan.terms_by("enumerate")]
    tables += [expected_logp(term, "exact") for term in plan.costly_terms]
    work = sum(largest_intermediate(table, plan.density.parents) for table in tables)
    is_slow = work > _MOST_WORK_FOR_NUTS or plan.terms_using(Refined)
    last = "step" if is_slow and given <= OPTIONS["step"] - {"nuts_sampler"} else "nuts"
    if given <= OPTIONS["split_hmc"] and _suits_split_hmc(plan):
        return ["split_hmc", last]
    return [last]


def is_large_and_wide(plan: Plan) -> bool:
    size, rows, terms = _extent(plan)
    return size * _ROWS_PER_PARAMETER > rows and terms >= _FEWEST_WIDE_TERMS


def _suits_split_hmc(plan: Plan) -> bool:
    """Whether the kernel is what NUTS would wait for, and the posterior should be near normal.

    Either the rows promise that, or normal priors do, which rule where the rows say little.
    """
    if set(plan.expectations.values()) != {"exact"}:
        return False
    size, rows, terms = _extent(plan)
    if size > MOST_PARAMETERS:
        return False
    if size * _ROWS_PER_PARAMETER > rows:
        return is_large_and_wide(plan) and _has_normal_priors(plan.density.model)
    return terms >= _FEWEST_TERMS or bool(plan.costly_terms)


def _extent(plan: Plan) -> tuple[int, int, int]:
    """The number of parameters, and of the rows and dropout terms that need a kernel."""
    needing = plan.terms_using(RowMeans) + plan.costly_terms
    costly = [term for term in plan.density.terms if term in needing]
    rows = [prod(shape_of(term.logp if term.value is None else term.value)) for term in costly]
    entries = [sum(np.count_nonzero(mask.rates) for mask in term.masks) for term in costly]
    size = sum(prod(shape_of(rv)) for rv in parameters_of(plan.density.model))
    return size, sum(rows), int(np.array(rows) @ np.array(entries))


def _has_normal_priors(model: pm.Model) -> bool:
    """Whether all are normal and none is hierarchical, which could make a funnel."""
    free = set(model.free_RVs)
    return all(
        isinstance(rv.owner.op, pm.Normal) and free.isdisjoint(ancestors(rv.owner.inputs))
        for rv in parameters_of(model)
    )
