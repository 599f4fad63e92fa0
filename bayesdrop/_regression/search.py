"""Trying each rate for one block of a predictor, by held-out log density."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from bayesdrop._regression.blocks import Predictor
from bayesdrop._regression.held_out import Scored

RATES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9)

_SCALE_RANGE = (2.0**-12, 2.0**12)
_WORTH_A_STEP = 0.05  # nats; on a plateau the narrower prior is kept

type Scorer = Callable[[Predictor], Scored]


def search(
    scorer: Scorer, predictor: Predictor, place: int, rates: Sequence[float]
) -> Iterator[tuple[Predictor, NDArray]]:
    """The predictor with each of `rates` in the block at `place`, and its pointwise scores.

    With the features' rate goes the best scale of their prior, unless the user gave one.
    """
    if tunes := place == 0 and predictor.features.standardised:
        # Start where the prior still matters: under it the predictor's variance is about 1.
        width = min(len(predictor.features.labels), 256)
        predictor = predictor.changed(0, scale=2.0 ** -round(np.log2(width) / 2))
    for rate in rates:
        predictor = predictor.changed(place, rate=rate)
        scored = scorer(predictor)
        if tunes:
            predictor, scored = _climb(scorer, predictor, scored)
        yield predictor, scored[1]()


def _climb(scorer: Scorer, start: Predictor, scored: Scored) -> tuple[Predictor, Scored]:
    """Double or halve the features' scale for as long as that pays."""
    best = start
    for factor in (2.0, 0.5):
        while _SCALE_RANGE[0] <= (scale := best.features.scale * factor) <= _SCALE_RANGE[1]:
            candidate = best.changed(0, scale=scale)
            rescored = scorer(candidate)
            if not rescored[0] > scored[0] + _WORTH_A_STEP:
                break
            best, scored = candidate, rescored
        if best is not start:
            break
    return best, scored
