"""The folds of a search, as weights: how much of each row a fit trains on, and is tested on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._numerics.folds import Fold
from bayesdrop._regression.problem import Problem

_FEW_ROWS = 500  # Below this there are ten folds, not five.
_ENOUGH_HELD_OUT = 20_000


class Split(NamedTuple):
    train: NDArray  # a weight for every row
    test: NDArray  # positions
    test_weights: NDArray

    @classmethod
    def of(cls, fold: Fold, weights: NDArray) -> "Split":
        train = weights * np.bincount(fold.train, minlength=len(weights))
        return cls(train, fold.test, weights[fold.test])


def stratified_splits(problem: Problem) -> list[Split]:
    """Rows dealt out in order of y, so that every fold has its share of each value.

    Whole weights are counts, whose copies are dealt out as the repeated rows would be.
    """
    weights = problem.response.weights
    order = np.lexsort((_fingerprints(problem), problem.response.y))
    copies = weights if np.array_equal(weights, weights.round()) else np.ones(len(weights))
    ends = np.empty(len(weights))
    ends[order] = np.cumsum(copies[order])
    total = int(copies.sum())
    count = min(total, 10 if total < _FEW_ROWS else 5)
    splits = []
    for k in range(min(count, -(-_ENOUGH_HELD_OUT * count // len(weights)))):
        last = ends - 1 - (k + count // 2) % count
        held = (last // count - (last - copies) // count) * (weights / copies)
        splits.append(Split(weights - held, np.flatnonzero(held), held[held > 0]))
    return splits


def _fingerprints(problem: Problem) -> NDArray:
    """An order for rows with equal y that depends on neither units, nor rows' or columns' order."""
    design = problem.design
    projection = (1.5 + np.sin(50 * design.shift / design.scale)) / design.scale
    return design.dot(np.r_[0.0, projection]).round(6)
