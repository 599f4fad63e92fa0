"""Frequency weights. A row of weight 0 is removed before anything else is read from it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._builders.data.containers import as_array
from bayesdrop._builders.data.values import as_numbers, as_vector, for_each_row, rows_of
from bayesdrop._numerics.rounding import are_whole
from bayesdrop._tuning.folds import Fold
from bayesdrop.exceptions import _warn

_USUAL_MEAN = 3.0  # Weights whose mean is further from 1 change an interval's width by over 70%.


def read_weights(weights: Any, rows: int, name: str = "weights") -> NDArray:
    """One for each row, from None, one number or a column."""
    values = as_numbers(for_each_row(1.0 if weights is None else weights, name, rows), name)
    if negative := int(np.sum(values < 0)):
        raise ValueError(f"{name} counts rows, but is negative in {rows_of(negative)}.")
    if rows and not values.any():
        raise ValueError(f"{name} is zero in every row, which leaves nothing to fit.")
    return values


def warn_of_scale(weights: NDArray, name: str = "weights") -> None:
    """Only the user knows whether weights that are not counts are meant to add up as they do."""
    weights = weights[weights > 0]
    if not are_whole(weights) and not 1 / _USUAL_MEAN <= weights.mean() <= _USUAL_MEAN:
        _warn(
            f"The {rows_of(len(weights))} stand for {weights.sum():,.6g} rows, which is the total "
            f"of {name}, and intervals are as narrow or as wide as that many would make them. If "
            f"these are survey or importance weights, rescale them: {name} / {name}.mean()."
        )


def kept_rows(weights: Any, rows: int) -> NDArray | None:
    """Whether each row has weight; None if all do."""
    kept = None if weights is None else read_weights(weights, rows) > 0
    return None if kept is None or kept.all() else kept


def kept_values(given: dict[str, Any], kept: NDArray | None) -> dict[str, Any]:
    """The per-row arguments at the rows that are kept."""
    if kept is None:
        return given
    by_row = {name: values for name, values in given.items() if as_array(values).ndim}
    return given | {k: as_vector(v, k, len(kept), gaps=True)[kept] for k, v in by_row.items()}


def kept_folds(folds: list[Fold], kept: NDArray | None) -> list[Fold]:
    """Folds of all the rows, as folds of those that are kept."""
    if kept is None:
        return folds
    places = np.cumsum(kept) - 1
    folds = [Fold(*(places[rows[kept[rows]]] for rows in fold)) for fold in folds]
    if not (folds := [fold for fold in folds if min(map(len, fold))]):
        raise ValueError("No fold of `cv` has weight in both its train and its test rows.")
    return folds
