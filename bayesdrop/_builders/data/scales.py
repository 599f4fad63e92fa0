"""Checks on the units that the default priors take from the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from bayesdrop._families.family import Family
from bayesdrop._families.response import Response
from bayesdrop._regression.blocks import Features
from bayesdrop._regression.columns import dwarfed
from bayesdrop._regression.design import Design
from bayesdrop._regression.rows import Matrix
from bayesdrop.exceptions import _warn

_LARGEST = 1e140  # Sums of squares, and their reciprocals, must fit a float64.
_ROWS_CHECKED = 500
_VALUES_CHECKED = 1_000_000


def check_columns(features: Features, X: Matrix) -> None:
    """`X` holds the design's rows, or a sample. A given `prior_scale` uses no column's unit."""
    _check(X, features.design, "Column {!r} of X", features.labels, features.standardised)


def check_response(family: Family, response: Response) -> None:
    family.check(response)
    family.link.check(response)
    if family.link.in_units_of_y:
        target = (response.y - response.offset)[:, None]
        name = "y − offset" if response.offset.any() else "y"
        _check(target, Design.build(target, None, weights=response.weights), "{}", [name], True)


def _sample(X: Matrix) -> Matrix:
    """Some hundreds of rows show a dense column's spread; a rare sparse one needs many more."""
    rows = X.shape[0]
    size = max(rows * _VALUES_CHECKED // max(X.size, 1), 50)
    size = size if sparse.issparse(X) else min(size, _ROWS_CHECKED)
    return X if size >= rows else X[np.random.default_rng(0).choice(rows, size, replace=False)]


def _check(X: Matrix, design: Design, title: str, names: Sequence[Any], used: bool) -> None:
    mean, scale = design.mean, design.scale
    large = ~(np.maximum(np.abs(mean), scale) < _LARGEST)
    for j in np.flatnonzero(large | (used & (scale < 1 / _LARGEST))).tolist():
        raise ValueError(
            f"{title.format(names[j])} is too {'large' if large[j] else 'small'} to be squared in "
            "floating point. Change its units, so that its spread is nearer to 1."
        )
    if used and (found := np.flatnonzero(dwarfed(_sample(X), scale)).tolist()):
        others = f" So do those of {len(found) - 1} more columns." if len(found) > 1 else ""
        _warn(
            f"{title.format(names[found[0]])} has a few extreme values that set its scale, "
            f"{scale[found[0]]:.3g}, far above the spread of the rest.{others} The default prior "
            "follows that scale, so the fit may miss what the other rows show. Correct or clip "
            "those values, or take logarithms."
        )
