"""Taking 0 · ∞ as 0 in the gradient of a formula that is compiled as a graph.

The gradient of a branch that is not taken, or of an infinite bound, is 0 times something that may
be infinite. That NaN must be dropped before it is added to another path's share.
"""

from collections import Counter
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort

from bayesdrop._compat.pytensor import register_vectorize


class _Guard(ViewOp):
    """The identity, whose gradient turns NaN into 0. Compiling removes it, as any ViewOp."""

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [pt.where(pt.isnan(cotangents[0]), 0, cotangents[0])]


@register_vectorize(_Guard)
def _guard_batch(op: _Guard, node: Apply, x: Variable) -> Apply:
    return op.make_node(x)


def guarded(value: Variable, inputs: dict[Variable, Variable], like: Variable) -> Variable:
    """The scalar graph `value` on arrays that broadcast to `like`."""
    nodes = list(toposort([value]))
    uses = Counter(var for node in nodes for var in node.inputs)
    # Broadcast first, or one row's NaN would take the other rows' shares with it.
    new = {var: pt.second(like, x) if "float" in x.dtype else x for var, x in inputs.items()}

    def read(var: Variable) -> Variable:
        is_merge = var in new and "float" in var.dtype and (uses[var] > 1 or var in inputs)
        return _Guard()(new[var]) if is_merge else new.get(var, var)

    for node in nodes:
        new.update(
            zip(node.outputs, node.op(*map(read, node.inputs), return_list=True), strict=True)
        )
    return new.get(value, value)
