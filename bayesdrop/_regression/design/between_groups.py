"""How much of each column's variance lies between the groups of a factor."""

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.design.matrix import Design, indicators


def share_between(design: Design, groups: NDArray) -> NDArray:
    """The adjusted R²: 1 if a column is constant within groups, and about 0 if they are alike.

    It is 0 where every group has one row, as a held-out row's group is then new.
    """
    sizes, rows = np.bincount(groups), len(groups)
    sums = design.rows.sum(lambda Z, part: indicators(len(sizes), part).T @ Z, groups)
    squares = design.penalty(np.ones(rows))[0]
    parts = squares - (1 / sizes) @ sums**2, squares - sums.sum(axis=0) ** 2 / rows
    within, total = (np.bincount(design.entries, part)[design.entries] for part in parts)
    with np.errstate(divide="ignore", invalid="ignore"):
        unexplained = within / total * (rows - 1) / (rows - len(sizes))
    return np.clip(1 - np.nan_to_num(unexplained, nan=1.0, neginf=1.0), 0, 1).round(9)
