"""Checks on the units that the default priors take from the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._regression.columns import dwarfed, is_constant
from bayesdrop._regression.design import Design
from bayesdrop._regression.problem import LOG_LINKED
from bayesdrop._regression.rows import Matrix
from bayesdrop.exceptions import _warn

_LARGEST = 1e140  # Sums of squares, and their reciprocals, must fit a float64.
_ROWS_CHECKED = 500
_VALUES_CHECKED = 1_000_000
_INTERCEPT_SD = 10.0


def check_columns(
    design: Design, X: Matrix, names: Sequence[Any], prior_scale: float | None = None
) -> None:
    """`X` holds the design's rows, or a sample. A given `prior_scale` uses no column's unit."""
    _check(X, design.mean, design.scale, "Column {!r} of X", names, prior_scale is None)


def check_response(y: NDArray, family: str, offset: NDArray | None = None) -> None:
    shift = 0.0 if offset is None else offset
    if family == "normal":
        target = (y - shift)[:, None]
        design = Design.build(target, None)
        _check(target, design.mean, design.scale, "{}", ["y" if offset is None else "y − offset"])
    elif family in LOG_LINKED:
        level = y * np.exp(np.min(shift) - shift)
        flat = is_constant(level.min(), level.max()) if family == "gamma" else not y.any()
        if flat and len(y) > 1:
            raise ValueError(
                f"y does not vary, so family={family!r} has no "
                f"{'spread' if family == 'gamma' else 'events'} to learn from. Check y, or add "
                "rows in which it differs."
            )
    elif abs(np.mean(shift) - np.median(shift)) > _INTERCEPT_SD:
        _warn(
            f"Extreme values of offset move its mean to {np.mean(shift):.3g}, and the intercept's "
            "prior with it. Correct them, or clip them: a logit of ±40 is already a certainty."
        )


def _sample(X: Matrix) -> Matrix:
    """Some hundreds of rows show a dense column's spread; a rare sparse one needs many more."""
    rows = X.shape[0]
    size = max(rows * _VALUES_CHECKED // max(X.size, 1), 50)
    size = size if sparse.issparse(X) else min(size, _ROWS_CHECKED)
    return X if size >= rows else X[np.random.default_rng(0).choice(rows, size, replace=False)]


def _check(
    X: Matrix, mean: NDArray, scale: NDArray, title: str, names: Sequence[Any], used: bool = True
) -> None:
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
