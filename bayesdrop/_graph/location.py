"""Whether a variable's prior is located at another random variable."""

from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Add, Cast, Identity, Mul, Sub, TrueDiv

from bayesdrop._graph.affine.linear_ops import REARRANGING, UNCHANGING
from bayesdrop._graph.evaluation import is_elemwise, is_random
from bayesdrop._graph.mask import is_mask

# Which parameter of PyMC's random Op is its location.
_LOCATION = {
    **dict.fromkeys(["normal", "multivariate_normal", "truncated_normal", "skewnormal"], 0),
    **dict.fromkeys(["laplace", "cauchy", "logistic", "gumbel", "lognormal"], 0),
    **dict.fromkeys(["t", "studentt", "multivariate_studentt"], 1),
}


def random_location(x: Variable) -> str | None:
    """The name of the variable at which `x` is located, in centred or non-centred form."""
    for location in filter(is_random, _locations(x)):
        if names := _random_names(location):
            return names[0]
    return None


def _locations(x: Variable) -> list[Variable]:
    if x.owner is None:
        return []
    op = x.owner.op
    if (index := _LOCATION.get(getattr(op, "name", ""))) is not None:
        return [op.dist_params(x.owner)[index]]
    if isinstance(op, (*REARRANGING, *UNCHANGING)):
        return _locations(x.owner.inputs[0])
    if not is_elemwise(x, Add, Sub, Mul, TrueDiv, Cast, Identity):
        return []
    parts = list(filter(is_random, x.owner.inputs))
    if len(parts) == 1:
        return _locations(parts[0])
    if not is_elemwise(x, Add, Sub):
        return []
    # Of parent + offset, the parent is the part that is broadcast, or else the simpler one.
    return sorted(parts, key=lambda v: (-sum(v.type.broadcastable), len(_random_names(v))))


def _random_names(x: Variable) -> list[str]:
    return [var.name for var in ancestors([x]) if var.name and not is_mask(var) and is_random(var)]
