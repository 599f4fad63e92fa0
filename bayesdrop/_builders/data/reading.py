"""Reading X together with the arguments that hold one value for each of its rows."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from bayesdrop._builders.data.features import Features, Table
from bayesdrop._builders.data.response import (
    place_groups,
    read_groups,
    read_offset,
    read_response,
    read_trials,
)
from bayesdrop._builders.data.scales import check_columns, check_response
from bayesdrop._builders.data.values import Label, is_dask
from bayesdrop._regression.design import Design
from bayesdrop._regression.rows import Rows


@dataclass(frozen=True)
class Inputs:
    """Rows as a model sees them. Every array is in the order of the design's rows."""

    design: Design  # Z = X − center, with each feature's mean, scale and mask entry
    trials: NDArray | None = None
    offset: NDArray | None = None
    groups: NDArray | None = None  # each row's place among the labels
    index: pd.Index | None = None  # of a Dask frame, whose rows have no fixed positions


@dataclass(frozen=True)
class Training:
    """All that a model keeps of the data that it was built on."""

    features: Features
    inputs: Inputs
    y: NDArray
    classes: list[Label] | None
    group_labels: list[Label]


def read_training(
    X: Any,
    y: Any,
    family: str,
    center: Any = "median",
    *,
    trials: Any = None,
    offset: Any = None,
    groups: Any = None,
    prior_scale: float | None = None,
) -> Training:
    given = {"y": y, "trials": trials, "offset": offset, "groups": groups}
    features, matrix, given, index = _open(X, given, None)
    rows = matrix.count if is_dask(X) else matrix.shape[0]
    y, classes = read_response(given["y"], family, rows)
    trials = read_trials(given["trials"], family, rows)
    if trials is not None and (excess := (y > trials).sum()):
        raise ValueError(f"y counts successes, but exceeds trials in {excess} of the rows.")
    offset = None if offset is None else read_offset(given["offset"], rows)
    groups, labels = (None, []) if groups is None else read_groups(given["groups"], rows)
    check_response(y, family, offset)
    center = features.by_name(center)
    if is_dask(X):
        from bayesdrop._builders.data.partitions import design_over

        design, matrix = design_over(matrix, center, features.entries)
    else:
        design = Design.build(matrix, center, features.entries)
    check_columns(design, matrix, features.names, prior_scale)
    return Training(features, Inputs(design, trials, offset, groups, index), y, classes, labels)


def read_inputs(
    training: Training, X: Any, *, trials: Any = None, offset: Any = None, groups: Any = None
) -> Inputs:
    """New rows; without `X`, the training rows with any arguments that are given replaced."""
    own, given = training.inputs, {"groups": groups, "trials": trials, "offset": offset}
    for name, values in given.items():
        if getattr(own, name) is None and values is not None:
            raise ValueError(f"The model was built without {name}, so predict takes none.")
        if getattr(own, name) is not None and values is None and X is not None:
            raise ValueError(f"The model was built with {name}; pass {name}= for the new rows.")
    if X is None:
        design, index, given = own.design, own.index, gather(given, own.design.rows)
    else:
        _, matrix, given, index = _open(X, given, training.features)
        design = own.design.at(matrix if is_dask(X) else Rows.split(matrix))
    rows, labels = design.shape[0], training.group_labels
    return Inputs(
        design,
        own.trials if trials is None else read_trials(given["trials"], "binomial", rows),
        own.offset if offset is None else read_offset(given["offset"], rows),
        own.groups if groups is None else place_groups(given["groups"], rows, labels),
        index,
    )


def _open(
    X: Any, given: dict[str, Any], features: Features | None
) -> tuple[Features, Any, dict[str, Any], pd.Index | None]:
    """The features, learned unless given; X encoded; the arguments in memory; and the index."""
    if is_dask(X):
        from bayesdrop._builders.data.partitions import open_partitions

        return open_partitions(X, given, features)
    table = Table(X)
    if features is None:
        features = Features.learn(table)
        features.warn_of_misread_numbers([table.names[index] for index in table.categorical])
    return features, features.encode(table), gather({"X": X} | given), None


def gather(given: dict[str, Any], rows: Rows | None = None) -> dict[str, Any]:
    """The arguments in memory, paired with X among them, or with `rows` read earlier."""
    if (rows is None or rows.in_memory) and not any(map(is_dask, given.values())):
        return given
    from bayesdrop._builders.data.partitions import gather_together

    return gather_together(given, None if rows is None else [] if rows.in_memory else rows.blocks)
