"""The parent of a group effect: where its prior is located, in centred or non-centred form."""

from math import prod

import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Add, Exp, Sub
from pytensor.tensor.elemwise import Elemwise

from bayesdrop._graph.affine.linear_ops import rule_for
from bayesdrop._graph.evaluation import is_draw, is_elemwise, is_random, shapes_of
from bayesdrop._graph.mask import is_mask

# Which parameter of PyMC's random Op is its location.
_LOCATION = {
    **dict.fromkeys(["normal", "multivariate_normal", "truncated_normal", "skewnormal"], 0),
    **dict.fromkeys(["laplace", "cauchy", "logistic", "gumbel", "lognormal"], 0),
    **dict.fromkeys(["t", "studentt", "multivariate_studentt"], 1),
}


def parent_of(x: Variable) -> Variable | None:
    """`x` without its own deviation, if what is left is random. It broadcasts against `x`."""
    if x.owner is None:
        return None
    op, inputs = x.owner.op, list(x.owner.inputs)
    if (index := _LOCATION.get(getattr(op, "name", ""))) is not None:
        location = op.dist_params(x.owner)[index]
        if not is_random(location):
            return None
        return pt.exp(location) if op.name == "lognormal" else location
    random = [k for k, var in enumerate(inputs) if is_random(var)]
    is_sum = is_elemwise(x, Add, Sub) and len(random) > 1
    if is_sum:
        random = [_deviation(x, random)]
    elif not random or not (is_elemwise(x, Exp) or rule_for(x, random)):
        return None
    parents = {k: parent_of(inputs[k]) for k in random}
    if not is_sum and all(parent is None for parent in parents.values()):
        return None
    for k, parent in parents.items():
        parent = pt.zeros((), inputs[k].dtype) if parent is None else parent
        if not isinstance(op, Elemwise):
            parent = pt.broadcast_to(parent, constant_fold(list(inputs[k].shape), False))
        inputs[k] = parent
    return op.make_node(*inputs).outputs[x.index]


def _deviation(total: Variable, random: list[int]) -> int:
    """Which term of parent + τ·z is τ·z: the one with a value for each entry, and a scale."""
    [shape] = shapes_of([total])

    def rank(k: int) -> tuple[bool, int, int]:
        sizes = [prod(own) for own in shapes_of(_nearest_draws(total.owner.inputs[k]))]
        return prod(shape) in sizes, min(max(sizes, default=0), prod(shape)), len(sizes)

    *_, second, first = sorted(random, key=rank)
    if rank(first) == rank(second):
        names = [rv.name for rv in _nearest_draws(total)]
        raise ValueError(
            f"What is thinned is a sum over {names}, and either part could be the other's parent. "
            "Pass the value that a dropped entry takes as `center=`: the parent, or 0."
        )
    return first


def _nearest_draws(x: Variable) -> list[Variable]:
    draws = set(filter(is_draw, ancestors([x])))
    return [v for v in ancestors([x], draws) if v in draws and v.name and not is_mask(v)]
