"""Refusing data that leave nothing to fit, or whose units floating point cannot square."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesdrop._families.family import Family
from bayesdrop._families.response import Response
from bayesdrop._regression.design.columns import LARGEST_VALUE
from bayesdrop._regression.design.matrix import Design


def check_response(family: Family, response: Response) -> None:
    family.check(response)
    if family.support.contains(np.zeros(1)) and not family.link.in_units_of_y:
        _check_events(response)
    if family.link.in_units_of_y:
        target = (response.y - response.offset)[:, None]
        name = "y − offset" if response.offset.any() else "y"
        check_units(Design.build(target, None, weights=response.weights), [name], "{}")


def _check_events(response: Response) -> None:
    """At the edge of its range, a mean has no mode that the data would set."""
    y, most = response.y, 1 if response.classes else response.trials
    if len(y) > 1 and (not y.any() or np.all(y == most)):
        raise ValueError(
            f"y does not vary: it is {'as high as it can be' if y.any() else 0} in every row, so "
            "the fit would show only the prior. Check y, or add rows in which it differs."
        )


def check_units(design: Design, names: Sequence[Any], title: str = "Column {!r} of X") -> None:
    large = ~(np.maximum(np.abs(design.mean), design.scale) < LARGEST_VALUE)
    for j in np.flatnonzero(large | (design.scale < 1 / LARGEST_VALUE)).tolist():
        raise ValueError(
            f"{title.format(names[j])} is too {'large' if large[j] else 'small'} to be squared in "
            "floating point. Change its units, so that its spread is nearer to 1."
        )
