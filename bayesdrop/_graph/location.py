"""Whether a variable's prior is located at another random variable."""

from pytensor.compile import ViewOp
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Add, Mul
from pytensor.tensor.elemwise import DimShuffle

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
    while x.owner and isinstance(x.owner.op, ViewOp | DimShuffle):
        x = x.owner.inputs[0]
    for location in _locations(x):
        for var in ancestors([location]):
            if var.name and not is_mask(var) and is_random(var) and is_random(location):
                return var.name
    return None


def _locations(x: Variable) -> list[Variable]:
    if x.owner and (index := _LOCATION.get(getattr(x.owner.op, "name", ""))) is not None:
        return [x.owner.op.dist_params(x.owner)[index]]
    if is_elemwise(x, Add):
        # parent + scale · offset
        parts = x.owner.inputs
        scaled = [v for v in parts if is_elemwise(v, Mul) and all(map(is_random, v.owner.inputs))]
        return [v for v in parts if v not in scaled] if scaled else []
    return []
