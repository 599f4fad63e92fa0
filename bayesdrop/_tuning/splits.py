"""The folds of a regression, as weights: how much of each row a fit trains on, and is tested on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.model.problem import Problem
from bayesdrop._regression.precision.tall import Curvature
from bayesdrop._tuning.folds import Fold

_FEW_ROWS = 500  # Below this a fit would miss a fifth of its rows, so there are ten folds.


class Split(NamedTuple):
    train: NDArray  # a weight for every row
    test: NDArray  # positions
    test_weights: NDArray

    @property
    def is_tested(self) -> NDArray:
        return np.isin(np.arange(len(self.train)), self.test)


def fold_count(rows: float) -> int:
    return 10 if rows < _FEW_ROWS else 5


def make_splits(problem: Problem, cv: list[Fold] | int | None) -> list[Split]:
    if not isinstance(cv, list):
        return _dealt(problem, cv or fold_count(problem.observations))
    y, weights = problem.response.y, problem.response.weights
    is_unseen = (~np.isin(y[fold.test], y[fold.train]) for fold in cv)
    if problem.response.classes and np.concatenate(list(is_unseen)).mean() > 0.5:
        raise ValueError(
            "In the folds of `cv`, most test rows belong to a class that the training rows lack, "
            "as when the rows are sorted by class. Use StratifiedKFold, or a number of folds."
        )
    return [
        Split(weights * np.bincount(train, minlength=len(y)), test, weights[test])
        for train, test in cv
    ]


def _dealt(problem: Problem, count: int) -> list[Split]:
    """Observations dealt out in order of y, so that every fold has its share of each value.

    The rows lie end to end, each as long as the observations that it holds, and the folds take
    turns at each unit of that line. So the folds change little when the weights do.
    """
    weights, (ranks, places) = problem.response.weights, _ordering(problem)
    lengths = weights / problem.one_row
    # Rows that stay whole come first, where no fraction can shift them across a cut.
    order = np.lexsort((weights, places, ranks, lengths > 1))
    ends = np.empty(len(order))
    ends[order] = np.cumsum(lengths[order])

    def held_below(place: NDArray, fold: int) -> NDArray:
        turns, rest = np.divmod(place, count)
        return turns + np.clip(rest - fold, 0, 1)

    splits = []
    for fold in range(count):
        share = ((held_below(ends, fold) - held_below(ends - lengths, fold)) / lengths).round(12)
        if share.any():
            test = np.flatnonzero(share)
            splits.append(Split(weights * (1 - share), test, (weights * share)[test]))
    return splits


def _ordering(problem: Problem) -> tuple[NDArray, NDArray]:
    """Keys for the rows that no order of rows, columns or labels moves, nor any unit or sign.

    The second is a row's place along the direction in which its class, or y, leans.
    """
    design, y, has_classes = problem.design, problem.response.y, problem.response.classes
    codes = y.astype(int) if has_classes else np.zeros(len(y), int)
    targets = np.eye(codes.max() + 1)[codes] if has_classes else y[:, None] / (y.std() or 1.0)
    ones = np.ones(len(y))
    squares = Curvature(design, ones).gram_diagonal[1:] - design.tdot(ones)[1:] ** 2 / len(y)
    is_flat = squares <= 1e-12 * design.scale**2
    leanings = design.tdot(targets - targets.mean(axis=0))
    leanings[1:] /= np.where(is_flat, np.inf, squares)[:, None]
    places = design.dot(leanings)
    places = (places - places.mean(axis=0))[np.arange(len(y)), codes].round(8)
    tops = np.full(codes.max() + 1, -np.inf)
    np.maximum.at(tops, codes, places)
    return (tops.argsort().argsort()[codes] if has_classes else y), places
