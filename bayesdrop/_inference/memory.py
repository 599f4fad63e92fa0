"""What a fit needs of memory at least, checked before it starts."""

from collections.abc import Mapping
from math import prod
from typing import Any

import psutil
import pymc as pm

from bayesdrop._graph.evaluation import shape_of
from bayesdrop._graph.mask import node_names

_SAMPLER_STATISTICS = 16  # About as many as a chain records beside each draw.


def check_memory(model: pm.Model, options: Mapping[str, Any], *, mcmc: bool) -> None:
    """Count the free variables and the Deterministics that are kept, in tuning too."""
    hidden = node_names(model.free_RVs)
    wanted = options.get("var_names", model.named_vars)
    kept = [*model.free_RVs, *(var for var in model.deterministics if var.name in wanted)]
    sizes = {var.name: _size(var) for var in kept if var.name not in hidden}
    count = options["chains"] * (options["draws"] + int(options.get("tune", 0)))
    needed = 8 * count * (sum(sizes.values()) + mcmc * _SAMPLER_STATISTICS)
    if needed > (memory := psutil.virtual_memory().total):
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"{count:,} draws would take {needed / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB. The largest variable is {largest!r}, of size "
            f"{sizes[largest]:,}. Ask for fewer draws, or leave Deterministics out of `var_names`."
        )


def _size(var: Any) -> int:
    try:
        return prod(shape_of(var))
    except Exception:  # Only running the model would tell, which must not bar it from running.
        return prod(length or 1 for length in var.type.shape)
