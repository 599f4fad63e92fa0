"""Reading a user's X, and the arguments with a value for each of its rows, into blocks."""

from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesdrop._builders.data.encoding import Encoding, Table
from bayesdrop._builders.data.factors import check_names, place_groups, split_factors, title
from bayesdrop._builders.data.response import read_offset, read_response, read_trials
from bayesdrop._builders.data.scales import check_columns
from bayesdrop._builders.data.values import as_vector, factorise, is_dask
from bayesdrop._families.family import Family
from bayesdrop._families.response import Response
from bayesdrop._regression.blocks import Block, Factor, Features, Predictor
from bayesdrop._regression.design import Design
from bayesdrop._regression.rows import Rows


class Data(NamedTuple):
    """All that a model keeps of the data that it was built on, in the order of X's rows."""

    encoding: Encoding
    predictor: Predictor
    response: Response
    labels: pd.Index | None = None  # the index of a Dask frame, whose rows have no fixed positions


def read_training(
    X: Any, y: Any, family: Family, center: Any = "median", prior_scale: Any = None, **by_row: Any
) -> Data:
    """`by_row` may hold trials, offset and groups."""
    factors = split_factors(by_row.pop("groups", None))
    by_row |= {title(name): labels for name, labels in factors.items()}
    encoding, matrix, given, index = _open(X, {"y": y} | by_row, None)
    rows, lazy = (matrix.count, matrix) if is_dask(X) else (matrix.shape[0], None)
    response = read_response(family, given, rows)
    if lazy:
        from bayesdrop._builders.data.partitions import sample_rows

        matrix = sample_rows(lazy, len(encoding.entries))
    design = Design.build(matrix, encoding.by_name(center), encoding.entries, rows=lazy)
    blocks: list[Block] = [feature_block(design, matrix, encoding.names, family, prior_scale)]
    check_names(
        list(factors), [blocks[0].shapes(), *(p.shapes() for p in family.parameters(response))]
    )
    for name in factors:
        places, labels = factorise(as_vector(given[title(name)], title(name), rows), title(name))
        blocks.append(Factor(name=name, labels=labels, values=places))
    if given.get("offset") is not None:
        blocks.append(Block(name="offset", values=response.offset))
    return Data(encoding, Predictor(blocks), response, index)


def feature_block(design: Design, X: Any, names: Any, family: Family, prior_scale: Any) -> Features:
    """With the user's prior scale, or else the default. `X` holds the rows, or a sample."""
    scale = read_prior_scale(prior_scale) or (10.0 if family.conjugate else 2.5)
    features = Features(design=design, labels=names, scale=scale, standardised=prior_scale is None)
    check_columns(features, X)
    return features


def read_prior_scale(prior_scale: Any) -> float | None:
    if prior_scale is None:
        return None
    if not isinstance(prior_scale, Real) or not 0 < float(prior_scale) < np.inf:
        raise ValueError(f"prior_scale must be None or a positive number, not {prior_scale!r}.")
    return float(prior_scale)


def read_inputs(data: Data, X: Any, **given: Any) -> tuple[Predictor, NDArray | None, Any]:
    """The blocks, trials and index of new rows.

    Without `X` they are the training rows, with any arguments that are given replaced.
    """
    (encoding, predictor, response, index), design = data, data.predictor.features.design
    built_with = {"groups" if isinstance(block, Factor) else block.name for block in predictor}
    built_with |= set() if response.trials is None else {"trials"}
    for name, values in given.items():
        if name not in built_with and values is not None:
            raise ValueError(f"The model was built without {name}, so predict takes none.")
        if name in built_with and values is None and X is not None:
            raise ValueError(f"The model was built with {name}; pass {name}= for the new rows.")
    factors = split_factors(given.pop("groups", None), [f.name for f in predictor.factors])
    given |= {title(name): labels for name, labels in factors.items()}
    if X is None:
        given = gather(given, design.rows)
    else:
        _, matrix, given, index = _open(X, given, encoding)
        design = design.at(matrix if is_dask(X) else Rows.split(matrix))
    rows, blocks = design.shape[0], list(predictor.changed(0, design=design))
    for place, block in enumerate(blocks):
        if isinstance(block, Factor):
            if factors:
                places = place_groups(
                    given[title(block.name)], rows, block.labels, title(block.name)
                )
                blocks[place] = replace(block, values=places)
        elif block.name == "offset" and given.get("offset") is not None:
            blocks[place] = replace(block, values=read_offset(given["offset"], rows))
    trials = read_trials(given.get("trials"), rows)
    return Predictor(blocks), response.trials if trials is None else trials, index


def _open(
    X: Any, given: dict[str, Any], encoding: Encoding | None
) -> tuple[Encoding, Any, dict[str, Any], pd.Index | None]:
    """The encoding, learned unless given; X encoded; the arguments in memory; and the index."""
    if is_dask(X):
        from bayesdrop._builders.data.partitions import open_partitions

        return open_partitions(X, given, encoding)
    table = Table(X)
    if encoding is None:
        encoding = Encoding.learn(table)
        encoding.warn_of_misread_numbers([table.names[index] for index in table.categorical])
    return encoding, encoding.encode(table), gather({"X": X} | given), None


def gather(given: dict[str, Any], rows: Rows | None = None) -> dict[str, Any]:
    """The arguments in memory, paired with X among them, or with `rows` read earlier."""
    if (rows is None or rows.in_memory) and not any(map(is_dask, given.values())):
        return given
    from bayesdrop._builders.data.partitions import gather_together

    return gather_together(given, None if rows is None else [] if rows.in_memory else rows.blocks)
