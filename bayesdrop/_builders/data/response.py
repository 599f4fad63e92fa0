"""Reading a response, and the other per-row arguments, for each family."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._builders.data.values import (
    Label,
    as_counts,
    as_numbers,
    as_vector,
    declared_order,
    factorise,
    is_numeric,
    match,
    positions,
)
from bayesdrop.exceptions import _warn

MOST_CLASSES = 100


def read_response(y: Any, family: str, rows: int) -> tuple[NDArray, list[Label] | None]:
    """`y` as float64, and the label of each code if the family has classes."""
    values = as_vector(y, "y", rows)
    if family in ("bernoulli", "ordinal", "categorical"):
        return _read_classes(values, declared_order(y), family)
    if family in ("binomial", "poisson", "negative_binomial"):
        return as_counts(values, "y"), None
    numbers = as_numbers(values, "y")
    if family == "gamma" and numbers.min() <= 0:
        raise ValueError(
            f"y must be positive for family='gamma', but {np.sum(numbers <= 0)} of its values "
            "are not."
        )
    return numbers, None


def _read_classes(
    values: NDArray, order: list[Label] | None, family: str
) -> tuple[NDArray, list[Label]]:
    codes, seen = factorise(values, "y")
    classes = [level for level in order if level in seen] if order else seen
    if family == "bernoulli" and len(classes) == 1:
        if classes[0] not in (-1, 0, 1):
            raise ValueError(
                f"y holds only {classes[0]!r}, which could mean success or failure. Code it as "
                "0 or 1."
            )
        classes = [-1, 1] if classes[0] == -1 else [0, 1]
    fewest, most = {"bernoulli": (2, 2), "ordinal": (3, MOST_CLASSES)}.get(
        family, (2, MOST_CLASSES)
    )
    if not fewest <= len(classes) <= most:
        needed = fewest if fewest == most else f"{fewest} to {most}"
        raise ValueError(
            f"family={family!r} needs {needed} distinct values of y, but there are "
            f"{len(classes)}: {classes[:5]}{' and more' if len(classes) > 5 else ''}. Use "
            "'bernoulli' for two classes, 'ordinal' or 'categorical' for a few, and 'normal' "
            "for a measurement."
        )
    if family == "ordinal" and not order and not is_numeric(values):
        raise ValueError(
            f"family='ordinal' cannot tell the order of {classes[:10]}. Pass y as numbers or as "
            "an ordered categorical."
        )
    return positions(seen, classes)[codes].astype(float), classes


def read_trials(trials: Any, family: str, rows: int) -> NDArray | None:
    if family != "binomial":
        if trials is not None:
            raise ValueError(f"trials applies to family='binomial' only, not {family!r}.")
        return None
    if trials is None:
        raise ValueError("family='binomial' needs trials: one number, or one for each row of X.")
    return as_counts(_per_row(trials, "trials", rows), "trials")


def read_offset(offset: Any, rows: int) -> NDArray:
    return as_numbers(_per_row(0.0 if offset is None else offset, "offset", rows), "offset")


def read_groups(groups: Any, rows: int) -> tuple[NDArray, list[Label]]:
    return factorise(as_vector(groups, "groups", rows), "groups")


def place_groups(groups: Any, rows: int, known: list[Label]) -> NDArray:
    """Each row's index among the `known` labels; new labels are numbered on from those."""
    codes, labels, places = match(as_vector(groups, "groups", rows), known, "groups")
    if labels and isinstance(labels[0], str) != isinstance(known[0], str):
        raise ValueError(
            f"groups holds labels such as {labels[0]!r}, but the model was built on labels such "
            f"as {known[0]!r}. Convert them, or every group would count as new."
        )
    if labels and np.all(places < 0):
        _warn(
            f"The model knows none of these groups, such as {labels[0]!r}, so each is drawn from "
            f"the population. If they are not all new, spell them like its own: {known[:3]}."
        )
    places[places < 0] = len(known) + np.arange(np.sum(places < 0))
    return places[codes]


def _per_row(values: Any, name: str, rows: int) -> NDArray:
    return as_vector(np.full(rows, values) if np.ndim(values) == 0 else values, name, rows)
