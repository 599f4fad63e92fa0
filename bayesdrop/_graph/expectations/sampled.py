"""Density terms as functions of masks that are drawn afresh, outside the graph.

For masks m drawn from their law, log q(y | θ̃(m)) is an unbiased estimate of E log q(y | θ̃).
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.affine.analysis import Mask
from bayesdrop._graph.density import DensityTerm
from bayesdrop._graph.evaluation import NotApplicable
from bayesdrop._graph.expectations.batching import at_each, largest_intermediate
from bayesdrop._graph.expectations.own_masks import OwnMasks
from bayesdrop._kernel.laws import spread_uniforms

type Masks = list[np.ndarray]

_BITS = 2**32
_BITS_AT_ONCE = 2**20
# Entries this far apart share a Sobol coordinate, each under a shift of its own.
_SOBOL_DIMS = 4096


class _Source(NamedTuple):
    """One input of the graph: (draws, values), each value an entry of `mask` in some row."""

    variable: Variable
    mask: Mask
    entries: np.ndarray
    rates: np.ndarray


class SampledTerms:
    """An unbiased estimate of the terms' expected log density from each of many draws of masks.

    `estimates` is a graph of the density's stand-ins and of `inputs`, whose values come from
    `draw`. Each row has masks of its own where `per_row`; `work` is the size of one draw's
    largest arrays.
    """

    def __init__(self, terms: Sequence[DensityTerm]) -> None:
        self._sources: list[_Source] = []
        self.per_row, self.work = True, 0
        self.estimates = pt.add(0.0, *map(self._estimates, terms))
        self.inputs = [source.variable for source in self._sources]

    def draw(self, rng: np.random.Generator, count: int, batches: int = 1) -> Masks:
        """Independent batches, one after another, of `count` evenly spread draws each.

        A batch is a scrambled Sobol set under a random digital shift for each row and entry, so
        every single draw follows the masks' law exactly.
        """
        points, masks, offset = _sobol_bits(count), [], 0
        for variable, mask, entries, rates in self._sources:
            shifts = rng.integers(_BITS, size=(batches, 1, len(entries)), dtype=np.uint32)
            columns = (entries + offset) % _SOBOL_DIMS
            values = np.empty((batches, count, len(entries)), variable.dtype)
            at_once = max(1, _BITS_AT_ONCE // shifts.size)
            for start in range(0, count, at_once):
                bits = points[start : start + at_once].take(columns, axis=1) ^ shifts
                values[:, start : start + at_once] = _from_bits(bits, mask, rates)
            masks.append(values.reshape(batches * count, -1))
            offset += mask.rates.size
        return masks

    def _estimates(self, term: DensityTerm) -> Variable:
        try:
            own = OwnMasks(term.logp, term.density.affine)
            total, used = own.total.sum(), set(ancestors([own.total]))
            slots = {slot: held for slot, held in own.slots.items() if slot in used}
        except NotApplicable:
            self.per_row, total = False, term.logp.sum()
            slots = {
                m.variable: (m, np.arange(m.rates.size).reshape(m.rates.shape)) for m in term.masks
            }
        if not slots:  # The masks cancel, or meet only zeros.
            return total
        self.work += largest_intermediate(total, slots)
        return at_each(total, dict(pair for m in term.masks for pair in self._feed(m, slots)))

    def _feed(
        self, mask: Mask, slots: dict[Variable, tuple[Mask, np.ndarray]]
    ) -> Iterator[tuple[Variable, Variable]]:
        """Each of the mask's slots, read from one input that holds every key once."""
        keys = {slot: held for slot, (owner, held) in slots.items() if owner is mask}
        if not keys:
            return
        distinct = np.unique(np.concatenate([held.ravel() for held in keys.values()]))
        dtype = "bool" if mask.law.two_point else "float64"
        source = pt.tensor(mask.name, dtype=dtype, shape=(None, len(distinct)))
        entries = distinct % mask.rates.size
        self._sources.append(_Source(source, mask, entries, mask.rates.ravel()[entries]))
        for slot, held in keys.items():
            in_order = np.array_equal(held.ravel(), distinct)
            values = source if in_order else source[:, np.searchsorted(distinct, held.ravel())]
            yield slot, values.reshape((source.shape[0], *held.shape)).astype(slot.dtype)


def _from_bits(bits: np.ndarray, mask: Mask, rates: np.ndarray) -> np.ndarray:
    if mask.law.two_point:  # As its quantile function would, without leaving the integers.
        return bits >= (rates * _BITS).astype(np.uint32)
    return mask.law.quantile((bits + 0.5) / _BITS, rates)


@lru_cache(maxsize=4)
def _sobol_bits(count: int) -> np.ndarray:
    return (spread_uniforms(count, _SOBOL_DIMS, np.random.default_rng(0)) * _BITS).astype(np.uint32)
