"""Reading a user's X, and the arguments with a value for each of its rows, into blocks."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesdrop._builders.data.containers import check_indexes, is_categorical, is_dask
from bayesdrop._builders.data.encoding import Encoding
from bayesdrop._builders.data.factors import check_names, place_groups, split_factors, title
from bayesdrop._builders.data.observations import read_offset, read_response, read_trials
from bayesdrop._builders.data.scales import check_units
from bayesdrop._builders.data.survey import Survey
from bayesdrop._builders.data.table import Table
from bayesdrop._builders.data.values import as_vector, factorise, warn_of_case
from bayesdrop._builders.data.weights import kept_rows, kept_values
from bayesdrop._families.family import Family
from bayesdrop._families.response import Response
from bayesdrop._numerics.labels import index_of
from bayesdrop._regression.design.gaps import all_gaps
from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.design.row_blocks import Rows
from bayesdrop._regression.model.blocks import Factor, Features, Predictor
from bayesdrop._stage.predictions import row_labels

TYPICAL = object()  # as `groups`: one whose effects are all 0


class Data(NamedTuple):
    """All that a model keeps of the data that it was built on, in the order of X's rows."""

    encoding: Encoding
    predictor: Predictor
    response: Response
    labels: pd.Index | None = None  # the index of a Dask frame, whose rows have no fixed positions
    kept: NDArray | None = None  # whether each row of X had weight, if some had none
    row_labels: NDArray | None = None  # of all the rows of X, if it has any

    @property
    def obs(self) -> NDArray:
        """The labels of its rows in results."""
        return self.positions if self.row_labels is None else self.row_labels[self.positions]

    @property
    def positions(self) -> NDArray:
        """Of its rows in X."""
        return np.arange(len(self.response.y)) if self.kept is None else np.flatnonzero(self.kept)


def read_training(
    X: Any,
    y: Any,
    family: Family,
    center: Any = "median",
    *,
    never_drop: Any = None,
    missing: str = "raise",
    **by_row: Any,
) -> Data:
    """`X` may be a `Table` already. `by_row` may hold weights, trials, offset and groups."""
    labelled = split_factors(by_row.pop("groups", None))
    by_row |= {title(name): labels for name, labels in labelled.items()}
    encoding, matrix, whole, index, kept = _open(X, {"y": y} | by_row, None, missing)
    rows, lazy = (matrix.count, matrix) if is_dask(X) else (matrix.shape[0], None)
    given, sampled = kept_values(whole, kept), None
    response = read_response(family, given, rows, whole["y"])
    if lazy:
        from bayesdrop._builders.data.partitions import sample_rows

        matrix, sampled = sample_rows(lazy, len(encoding.entries))
    center = encoding.by_name(center)
    features = Features(
        design=Design.build(matrix, center, encoding.entries, response.weights, lazy, sampled),
        labels=encoding.names,
        never_drop=encoding.features_of(never_drop, "never_drop"),
        gaps=_gaps(encoding, lazy or Rows.split(matrix)),
    )
    check_units(features.design, features.labels)
    check_names(list(labelled), [Predictor(features), *family.parameters(response)])
    factors = []
    for name in labelled:
        places, labels = factorise(as_vector(given[title(name)], title(name), rows), title(name))
        if not is_categorical(whole[title(name)]):
            warn_of_case(labels, title(name))
        factors.append(Factor(name, labels, places))
    offset = None if given.get("offset") is None else response.offset
    return Data(
        encoding, Predictor(features, factors, offset), response, index, kept, row_labels(X)
    )


def read_inputs(data: Data, X: Any, **given: Any) -> tuple[Predictor, NDArray | None, Any]:
    """The blocks, trials and index of new rows.

    Without `X` they are the training rows, with any arguments that are given replaced.
    """
    encoding, (features, factors, offset), response, index, kept, _ = data
    if given.get("groups") is TYPICAL:
        factors, given["groups"] = [], None
    built_with = {"groups": factors or None, "offset": offset, "trials": response.trials}
    for name, values in given.items():
        if built_with[name] is None and values is not None:
            raise ValueError(f"The model was built without {name}, so predict takes none.")
        if built_with[name] is not None and values is None and X is not None:
            raise ValueError(f"The model was built with {name}; pass {name}= for the new rows.")
    labelled = split_factors(given.pop("groups", None), [factor.name for factor in factors])
    given |= {title(name): labels for name, labels in labelled.items()}
    if X is None:
        given = kept_values(gather(given, features.design.rows), kept)
    else:
        _, matrix, given, index, _ = _open(X, given, encoding)
        new = matrix if is_dask(X) else Rows.split(matrix)
        features = features._replace(design=features.design.at(new), gaps=_gaps(encoding, new))
    rows = features.design.shape[0]
    if labelled:
        factors = [
            replace(f, values=place_groups(given[title(f.name)], rows, f.labels, title(f.name)))
            for f in factors
        ]
    if given.get("offset") is not None:
        offset = read_offset(given["offset"], rows)
    trials = response.trials if given.get("trials") is None else read_trials(given["trials"], rows)
    return Predictor(features, factors, offset), trials, index


def _gaps(encoding: Encoding, X: Rows) -> Any:
    return all_gaps(X, encoding.entries) if encoding.missing == "center" else None


def _open(
    X: Any, given: dict[str, Any], encoding: Encoding | None, missing: str = "raise"
) -> tuple[Encoding, Any, dict[str, Any], pd.Index | None, NDArray | None]:
    """The encoding, learned unless given; X encoded; the arguments in memory; X's index; and which
    rows are kept. Only the arguments still hold the rows of weight 0."""
    if is_dask(X):
        from bayesdrop._builders.data.partitions import open_partitions

        return open_partitions(X, given, encoding, missing)
    table, given = X if isinstance(X, Table) else Table(X), gather({"X": None} | given)
    check_indexes(index_of(X), given)
    table = table.take(kept := kept_rows(given.get("weights"), table.rows))
    encoding = Survey(table, encoding).conclude(missing)
    return encoding, encoding.encode(table), given, None, kept


def gather(given: dict[str, Any], rows: Rows | None = None) -> dict[str, Any]:
    """The arguments in memory, paired with X among them, or with `rows` read earlier."""
    if (rows is None or rows.in_memory) and not any(map(is_dask, given.values())):
        return given
    from bayesdrop._builders.data.partitions import gather_together

    return gather_together(given, None if rows is None else [] if rows.in_memory else rows.blocks)
