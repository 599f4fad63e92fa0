"""Reading a response as its family's support says, and the other per-row arguments."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._builders.data import values as column
from bayesdrop._builders.data.containers import check_indexes, declared_order, is_categorical
from bayesdrop._builders.data.scales import check_response
from bayesdrop._builders.data.values import Label, as_counts, as_numbers, as_vector, for_each_row
from bayesdrop._builders.data.weights import read_weights
from bayesdrop._families.family import FAMILIES, Family
from bayesdrop._families.response import Response
from bayesdrop._numerics.labels import index_of
from bayesdrop._numerics.rounding import are_whole


def read_response(family: Family, given: dict[str, Any], rows: int, original: Any) -> Response:
    """From y, weights, trials and offset. The `original` y may declare its classes."""
    support, values, classes = family.support, as_vector(given["y"], "y", rows), None
    if support.classes:
        y, classes = _read_classes(values, original, family)
    else:
        _refuse_text(values, family)
        y = (as_counts if support.whole else as_numbers)(values, "y")
    if outside := np.sum(np.logical_not(support.contains(y))):
        raise ValueError(
            f"y must be {support.words} for family={family.name!r}, but {outside} of its values "
            "are not."
        )
    trials, offset = given.get("trials"), given.get("offset")
    if family.takes_trials and trials is None:
        raise ValueError(f"family={family.name!r} needs trials: one number, or one for each row.")
    if trials is not None and not family.takes_trials:
        raise ValueError(f"trials applies to family='binomial' only, not {family.name!r}.")
    weights = read_weights(given.get("weights"), rows)
    response = Response(y, weights, read_offset(offset, rows), read_trials(trials, rows), classes)
    check_response(family, response)
    response = replace(response, are_counts=are_whole(weights))
    return replace(response, floors=family.floors(response))


def read_fresh(
    family: Family, fitted: Response, X: Any, y: Any, weights: Any, trials: Any, predictor: Any
) -> Response:
    """The responses of new rows, whose classes must be the `fitted` ones."""
    rows = predictor.features.design.shape[0]
    check_indexes(index_of(X), {"y": y, "weights": weights})
    values = as_vector(y, "y", rows)
    if fitted.classes:
        codes, labels = column.factorise(values, "y", fitted.classes)
        if unseen := labels[len(fitted.classes) :]:
            raise ValueError(f"y holds {unseen[:5]}, but the classes are {fitted.classes[:10]}.")
        numbers = codes.astype(float)
    else:
        numbers = (as_counts if family.support.whole else as_numbers)(values, "y")
    if not np.all(family.support.contains(numbers)) or (
        trials is not None and any(numbers > trials)
    ):
        most = ", and no more than its trials" * (trials is not None)
        raise ValueError(f"y must be {family.support.words}{most} for family={family.name!r}.")
    return Response(numbers, read_weights(weights, rows), np.zeros(rows), trials)


def _refuse_text(values: NDArray, family: Family) -> None:
    if values.dtype.kind not in "OUST" or not isinstance(values[0], str | bytes):
        return
    labels = column.factorise(values, "y")[1]
    fitting = [
        repr(name) + " (given an ordered categorical)" * other.support.ordered
        for name, other in FAMILIES.items()
        if len(labels) in (other.support.classes or ())
    ]
    cure = f"For classes, use a GLM's family={' or '.join(fitting)}. " if fitting else ""
    raise ValueError(
        f"y must be real numbers for family={family.name!r}, but holds text: {len(labels):,} "
        f"distinct labels, such as {labels[:5]}. {cure}If they stand for numbers, convert them."
    )


def _read_classes(values: NDArray, original: Any, family: Family) -> tuple[NDArray, list[Label]]:
    allowed: Any = family.support.classes
    codes, seen = column.factorise(values, "y")
    classes, order = seen, declared_order(original)
    if order is not None:
        places, levels = column.factorise(order, "y")
        classes = [v for v in dict.fromkeys(levels[k] for k in places if k >= 0) if v in seen]
    if allowed[-1] == 2 and len(classes) == 1:
        if classes[0] not in (-1, 0, 1):
            raise ValueError(
                f"y holds only {classes[0]!r}, which could mean success or failure. Code it as "
                "0 or 1."
            )
        classes = [-1, 1] if classes[0] == -1 else [0, 1]
    if len(classes) not in allowed:
        needed = allowed[0] if len(allowed) == 1 else f"{allowed[0]} to {allowed[-1]}"
        raise ValueError(
            f"family={family.name!r} needs {needed} distinct values of y, but there are "
            f"{len(classes)}: {classes[:5]}{' and more' if len(classes) > 5 else ''}. Use "
            "'bernoulli' for two classes, 'ordinal' or 'categorical' for a few, and 'normal' "
            "for a measurement."
        )
    if family.support.ordered and order is None and not column.is_numeric(values):
        raise ValueError(
            f"family={family.name!r} cannot tell the order of {classes[:10]}. Pass y as numbers "
            "or as an ordered categorical."
        )
    if not is_categorical(original):
        column.warn_of_case(seen, "y")
    return column.positions(seen, classes)[codes].astype(float), classes


def read_trials(trials: Any, rows: int) -> NDArray | None:
    return None if trials is None else as_counts(for_each_row(trials, "trials", rows), "trials")


def read_offset(offset: Any, rows: int) -> NDArray:
    return as_numbers(for_each_row(0.0 if offset is None else offset, "offset", rows), "offset")
