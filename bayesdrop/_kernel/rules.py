"""What the plain and the compiled quadrature share: the ladder of rules, and the test of a row.

`xp` is NumPy or ``jax.numpy``.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayesdrop._kernel.fourier import FourierRule
from bayesdrop._kernel.hermite import HermiteRule

type Rule = HermiteRule | FourierRule

# The estimated error allowed in a row, relative to the row's value where that exceeds 1.
TOLERANCE = 5e-7
# The numbers of nodes that a row tries in turn. Up to `MOST_HERMITE` they are Hermite's.
LEVELS, MOST_HERMITE = np.array([18, 40, 96, 144, 256, 512, 1024, 2048, 4096]), 40


def least_width(mu: Any, level: int) -> Any:
    """The spread of the nodes where h does not vary. It shrinks for a g that bends sharply."""
    return 1e-4 / 4.0**level + 1e-10 * abs(mu)


def hides_peak(xp: Any, rules: Sequence[Rule], log: Any) -> Any:
    """For each (row, predictor), whether a mixture's component may peak between two nodes.

    A narrow component leaves no trace on g where a wide one outweighs it, so no estimate from g
    could see it. But its own `log` is smooth, and bends by (spacing / scale)² at its highest node.
    """
    found = []
    for axis, rule in enumerate(rules, 1):
        along = xp.moveaxis(log, axis, 1)[:, : rule.n_ordered]
        rises = along[:, 1:] - along[:, :-1]
        # Log-sum-exp takes the largest component from all, so one that is 0 is in plain sight.
        is_top = (rises[:, :-1] >= 0) & (rises[:, 1:] <= 0) & (along[:, 1:-1] != 0)
        rounding = 1e-12 * xp.abs(along[:, 1:-1])
        is_sharp = rises[:, :-1] - rises[:, 1:] > 1 + rounding
        found.append((is_top & is_sharp).any(tuple(range(1, log.ndim))))
    return xp.stack(found, axis=1)


def integrate(
    xp: Any, rules: Sequence[Rule], changes: Any, centre: Any, hidden: Any
) -> tuple[Any, Any, Any]:
    """E g from g(μ) and the changes g − g(μ) at the nodes, which have an axis for each predictor.

    Also returns each (row, predictor)'s error as a share of that allowed, and each rule's slopes.
    Where a peak is `hidden`, the error is taken to be as large as the value.
    """
    marginals = [changes]
    if rules[1:]:
        marginals = [xp.matvec(changes, rules[1].weights()), xp.vecmat(rules[0].weights(), changes)]
    found = (rule.integrate(values) for rule, values in zip(rules, marginals, strict=True))
    totals, errors, slopes = zip(*found, strict=True)
    value = centre + totals[0]
    sizes = xp.abs(value)
    if rules[1:]:
        # One predictor can make the value huge, and the other's gradient must still be right.
        spreads = xp.stack([xp.ptp(values, axis=1) for values in marginals])
        sizes = xp.clip(spreads, 1e-4 * sizes, sizes)
    shares = xp.stack(errors) * len(rules) / (TOLERANCE * xp.maximum(1, sizes))
    shares = shares + hidden.T / TOLERANCE
    return value, xp.where(xp.isfinite(shares + value), shares, xp.inf).T, slopes


def change_along(
    xp: Any, changes: Callable[[list[Any]], Any], bounds: Sequence[Any], axis: int, offsets: Any
) -> Any:
    """|g − g(μ)| at offsets of one predictor: the most over a few values of the other.

    g's growth in one predictor may show only where the other is away from its mean.
    """
    aside = [xp.outer(xp.sqrt(proxy), xp.asarray([-3.0, 0.0, 3.0])) for _, proxy in bounds]
    found = xp.abs(changes([offsets if k == axis else each for k, each in enumerate(aside)]))
    return xp.moveaxis(found, axis + 1, 1).reshape(*offsets.shape, -1).max(axis=2)


def crossed(arrays: list[Any]) -> list[Any]:
    """Give each predictor's (rows, nodes) array an axis of its own."""
    return [arrays[0][:, :, None], arrays[1][:, None, :]] if arrays[1:] else arrays
