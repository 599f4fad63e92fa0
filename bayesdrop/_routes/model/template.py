"""One graph that stands for several which differ only in their numbers, so it is compiled once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorConstant

type Twins = tuple[Variable, ...]  # the variable that each graph has in one place


@dataclass(frozen=True)
class Template:
    """`outputs` are those of graph k while each shared variable in `numbers` has its k-th value."""

    outputs: list[Variable]
    numbers: dict[Variable, list[Any]]

    def select(self, k: int) -> None:
        for shared, values in self.numbers.items():
            shared.set_value(values[k], borrow=True)

    def admit(self, graph: Sequence[Variable]) -> bool:
        """Add one more graph, if it differs from the others only where they do."""
        found: dict[Variable, Variable] = {}
        waiting, seen = list(zip(self.outputs, graph, strict=True)), set()
        while waiting:
            own, other = pair = waiting.pop()
            if pair in seen or _is_same(own, other):
                continue
            seen.add(pair)
            if own in self.numbers:
                is_number = isinstance(other, TensorConstant) and other.type == own.type
                if not (is_number and _is_same(found.setdefault(own, other), other)):
                    return False
            elif own.owner and _is_alike(own, other):
                waiting += zip(own.owner.inputs, other.owner.inputs, strict=True)
            else:
                return False
        for shared, values in self.numbers.items():
            values.append(np.array(found[shared].data, order="C"))
        return True


def common_template(graphs: Sequence[Sequence[Variable]]) -> Template | None:
    """The template of `graphs`, or None if they differ in more than floating-point constants."""
    outputs: list[Twins] = list(zip(*graphs, strict=True))
    merged: dict[Twins, Variable] = {}
    numbers: dict[Variable, list[Any]] = {}
    waiting = list(outputs)
    while waiting:
        first, *others = twins = waiting.pop()
        if twins in merged:
            continue
        if all(_is_same(first, other) for other in others):
            merged[twins] = first
        elif not all(_is_alike(first, other) for other in others):
            return None
        elif first.owner is None:
            name = f"number_{len(numbers)}"
            merged[twins] = pytensor.shared(np.array(first.data), name, shape=first.type.shape)
            numbers[merged[twins]] = [np.array(var.data, order="C") for var in twins]
        else:
            inputs = list(zip(*(var.owner.inputs for var in twins), strict=True))
            if unmerged := [each for each in inputs if each not in merged]:
                waiting += [twins, *unmerged]
                continue
            node = first.owner.clone_with_new_inputs([merged[each] for each in inputs])
            siblings = zip(*(var.owner.outputs for var in twins), strict=True)
            merged.update(zip(siblings, node.outputs, strict=True))
    return Template([merged[twins] for twins in outputs], numbers)


def _is_same(a: Variable, b: Variable) -> bool:
    return a is b or (isinstance(a, Constant) and isinstance(b, Constant) and a.equals(b))


def _is_alike(a: Variable, b: Variable) -> bool:
    if a.type != b.type:
        return False
    if a.owner is None or b.owner is None:
        # Integers are indices and shapes, on which the compiled code may rely.
        return all(isinstance(v, TensorConstant) and v.dtype.startswith("float") for v in (a, b))
    same_place = a.index == b.index and len(a.owner.inputs) == len(b.owner.inputs)
    return same_place and a.owner.op == b.owner.op
