"""The analysis that writes a predictor as h = μ + Σⱼ aⱼ(mⱼ/pⱼ − 1), with independent masks mⱼ.

μ is the predictor's value at the test stage. Each term aⱼ is a constant, such as a feature's
value, times a symbolic weight.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from scipy import sparse

from bayesdrop._graph.affine.linear_ops import LinearRule, rule_for
from bayesdrop._graph.affine.noise_maps import NoiseMap, Shape, broadcast, joined, times_vector
from bayesdrop._graph.evaluation import (
    NotApplicable,
    downstream,
    shape_of,
    substitute,
    value_inputs,
)
from bayesdrop._kernel.laws import MaskLaw
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.terms import Terms

CLASSES_SHARE = "the classes of its softmax share masks"


@dataclass(frozen=True, eq=False)
class Mask:
    """A mask as the input of a graph. Its entries are numbered from `offset` across the model."""

    name: str
    variable: Variable
    rates: np.ndarray
    law: MaskLaw
    offset: int


class WeightedTerms(NamedTuple):
    """The terms of one mask law, with the symbolic ``terms.weights(w)``."""

    terms: Terms
    weights: Variable

    def variance(self) -> Variable:
        return times_vector(self.terms.matrix**2, self.terms.odds * self.weights**2)


class AffineAnalysis:
    """Proves variables affine in the masks. Where it cannot, it raises `NotApplicable`."""

    def __init__(self, masks: Sequence[Mask]) -> None:
        self.masks = {mask.variable: mask for mask in masks}
        self.rates = np.concatenate([np.empty(0), *(mask.rates.ravel() for mask in masks)])

    def moved(self, outputs: Sequence[Variable]) -> set[Variable]:
        """The masks, and every ancestor of `outputs` whose value they move."""
        return downstream(self.masks, outputs)

    def is_masked(self, var: Variable) -> bool:
        return var in self.moved([var])

    def masks_of(self, var: Variable) -> list[Mask]:
        """Those that move it."""
        return [mask for v, mask in self.masks.items() if var in downstream([v], [var])]

    def at_test_stage(self, var: Variable) -> Variable:
        means = {v: pt.constant(1 - mask.rates, dtype=v.dtype) for v, mask in self.masks.items()}
        return substitute(var, means)

    def is_affine(self, var: Variable) -> bool:
        """Whether `var` is built from the masks by linear Ops. This builds no matrix."""
        return all(rule for _, rule, _ in self._steps(inlined(var, self.masks)))

    def frontier(self, var: Variable) -> list[Variable]:
        """The last affine variables on the way from the masks to `var`, which must be inlined."""
        affine = set(self.masks)
        found: list[Variable] = []
        for out, rule, masked in reversed(list(self._steps(var))):
            inputs = [out.owner.inputs[k] for k in masked]
            if rule and affine.issuperset(inputs):
                affine.add(out)
            else:
                found += affine.intersection(inputs)
        return list(dict.fromkeys(found))

    def split(self, var: Variable, shape: Shape, *, apart: bool = False) -> list[WeightedTerms]:
        """The terms of `var`, broadcast to `shape` and flattened: one set for each mask law.

        With `apart`, no two elements that differ only along the last axis may share a mask entry.
        """
        maps = broadcast(self.maps(var), shape_of(var), shape)
        by_law: dict[MaskLaw, list[NoiseMap]] = {}
        for noise_map in maps:
            if (noise_map := noise_map.pruned()).entries.size:
                by_law.setdefault(self.mask_of(noise_map.entries[0]).law, []).append(noise_map)
        totals = {law: joined(maps) for law, maps in by_law.items()}
        if apart and any(each.shares_within(shape[-1], self.rates > 0) for each in totals.values()):
            raise NotApplicable(CLASSES_SHARE)
        found = [self._merged(total, law) for law, total in totals.items()]
        return [part for part in found if part.terms.matrix.shape[1]]

    def maps(self, var: Variable) -> list[NoiseMap]:
        """`var` less its test-stage value. Each noise map draws on one mask."""
        var, steps = inlined(var, self.masks), []
        for out, rule, masked in self._steps(var):
            if rule is None:
                raise NotApplicable(f"a mask passes through {out.owner.op}, which is not linear")
            steps.append((out, rule, masked))
        found = {v: [_own_map(mask)] for v, mask in self.masks.items()}
        for out, rule, masked in reversed(steps):
            inputs = out.owner.inputs
            found[out] = [noise_map for k in masked for noise_map in rule(out, k, found[inputs[k]])]
        return found.get(var, [])

    def _steps(self, var: Variable) -> Iterator[tuple[Variable, LinearRule | None, list[int]]]:
        """From `var` back to the masks: each variable, its rule, and its masked inputs."""
        moved, needed = self.moved([var]), {var}
        for node in reversed(list(toposort([var], blockers=self.masks))):
            for out in node.outputs:
                if out in needed and out in moved:
                    skipped = len(node.inputs) - len(value_inputs(node))
                    masked = [k for k, v in enumerate(node.inputs) if v in moved and k >= skipped]
                    yield out, rule_for(out, masked), masked
                    needed.update(node.inputs[k] for k in masked)

    def mask_of(self, entry: int) -> Mask:
        return max((m for m in self.masks.values() if m.offset <= entry), key=lambda m: m.offset)

    def _merged(self, noise_map: NoiseMap, law: MaskLaw) -> WeightedTerms:
        terms = Terms.build(noise_map.matrix, self.rates[noise_map.entries], noise_map.entries)
        weights = self.at_test_stage(noise_map.weights)
        weights = weights if terms.mix is None else times_vector(terms.mix, weights)
        return WeightedTerms(replace(terms, law=law), weights)


def total_variance(parts: Iterable[WeightedTerms], n_rows: int) -> Variable:
    return sum((part.variance() for part in parts), pt.zeros(n_rows))


def kernel_inputs(
    parts: list[WeightedTerms], n_rows: int, as_normal: bool = False
) -> tuple[Variable, Any, Layout]:
    """The variance of the normal terms, then the weights and layout of the two-point ones."""
    masked = next((part for part in parts if part.terms.law.two_point and not as_normal), None)
    others = [part for part in parts if part is not masked]
    for terms, _ in others:
        if not (terms.law.normal or as_normal):
            raise NotApplicable(f"its {terms.law.name} noise has no exact form")
    if masked is None:
        return total_variance(others, n_rows), np.empty(0), Layout.empty(n_rows)
    return total_variance(others, n_rows), masked.weights, masked.terms.layout


def _own_map(mask: Mask) -> NoiseMap:
    """m − p = p · (m/p − 1)."""
    keep = 1 - mask.rates.ravel()
    entries = mask.offset + np.arange(len(keep))
    return NoiseMap(sparse.eye_array(len(keep), format="csr"), pt.constant(keep), entries)


def inlined(var: Variable, masks: Iterable[Variable]) -> Variable:
    """`var` with composite Ops, such as einsum, opened up wherever a mask passes through."""
    moved = downstream(masks, [var])
    for node in reversed(list(toposort([var]))):
        if isinstance(node.op, OpFromGraph) and node.outputs[0] in moved:
            opened = node.op.fgraph.bind(node.inputs)
            return inlined(substitute(var, dict(zip(node.outputs, opened, strict=True))), masks)
    return var
