"""Warnings for when the log density behind a result was not quite the dropout posterior's."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from bayesdrop._graph.averaged_model import AveragedModel, Point
from bayesdrop._graph.expectations.kernel_op import CurveMean, Refined
from bayesdrop._graph.expectations.rowwise.quadrature_op import TOO_ROUGH
from bayesdrop.exceptions import ApproximationWarning, _warn

_MASK_ERROR_LIMIT = 0.3


class InexactDrawsError(Exception):
    """Holds a term's name, and why its expectation failed on the draws that were kept."""


def telling_draws(variables: Iterable[NDArray]) -> NDArray:
    """Indices of evenly spaced draws, and of those in which each variable is largest.

    Checking every draw could cost as much as making it.
    """
    sizes = [np.abs(values).reshape(len(values), -1).sum(axis=1) for values in variables]
    spaced = np.linspace(0, len(sizes[0]) - 1, 32).astype(int)
    return np.unique(np.concatenate([spaced, *(np.argsort(size)[-16:] for size in sizes)]))


def warn_if_capped(model: AveragedModel, points: Sequence[Point]) -> None:
    """Past its cap a special form degrades gently, but a quadrature can be far out: that raises."""
    for name, count in model._reaches_cap(points, Refined).items():
        raise InexactDrawsError(name, f"in {count} of {len(points)} draws checked, {TOO_ROUGH}")
    if capped := max(model._reaches_cap(points, CurveMean).values(), default=0):
        _warn(
            f"In {capped} of {len(points)} draws checked, some row's predictor was so large that "
            "the exact kernel reached its cost cap, where it only approximates the expectation. "
            "Rescale the features, or give the weights a tighter prior.",
            ApproximationWarning,
        )


def report_mask_error(replicates: NDArray) -> float:
    """How far fixed masks move a posterior, from log densities by (set of masks, draw).

    An error common to all draws moves nothing. The sd of what is left is about the length, in
    posterior sds, of the shift that it causes.
    """
    centred = replicates - replicates.mean(axis=1, keepdims=True)
    error = float(np.sqrt(centred.var(axis=0, ddof=1).mean()))
    if not error <= _MASK_ERROR_LIMIT:
        _warn(
            f"The fixed masks may have moved this posterior by about {error:.2g} sd. Raise "
            "`n_masks`, or use method='step', which draws fresh ones.",
            ApproximationWarning,
        )
    return error
