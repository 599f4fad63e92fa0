"""Scoring models by fitting each fold's training rows and predicting its test rows.

With S draws θₛ from the dropout posterior of the training rows, a test row's score is

    log [ (1/S) Σₛ q(yᵢ | θₛ) ],      q being the calibrated test-stage model.

If the row's group was held out, its effects in θₛ come from their population, so the mean over
draws integrates them out.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from numpy.typing import NDArray
from scipy import special

from bayesdrop._graph.weighted import row_weights
from bayesdrop._inference.flat import plan_fit
from bayesdrop._routes.model.fits import Fit
from bayesdrop._routes.model.gained import gains_of
from bayesdrop._routes.model.route import ModelRoute
from bayesdrop._routes.model.row_switches import observations
from bayesdrop._stage.calibration import Calibration, Draws, deviations
from bayesdrop._stage.fitting import fit_calibration, folded, weighted
from bayesdrop._stage.weights import effective_share
from bayesdrop._tuning.folds import Fold, pool_scores
from bayesdrop._workflow.held_out_groups import HeldOutGroups
from bayesdrop._workflow.new_groups import with_typical_groups

# A mean that rests on fewer effective draws than this has an error above 0.3 in its logarithm.
_FEWEST_EFFECTIVE_DRAWS = 10


class Score(NamedTuple):
    """The held-out log density of each row or group, and how many rows cannot be trusted."""

    pointwise: NDArray
    unreliable: int


def cross_validate(
    fit: Fit, model: pm.Model, name: str, folds: Sequence[Fold], groups: Any, noise: str
) -> Score:
    """Each fold is scored by what `bd.predict` would give, had it been fitted alone."""
    fits = [fit(fold) for fold in folds]
    route = ModelRoute(plan_fit(model, "auto"), fits[0])
    found = (
        calibrations(route, name, folds, fits) if noise == "loo" else [Calibration()] * len(fits)
    )
    rows, new_in = route.rows_of(name), HeldOutGroups(model, name)
    scores, doubtful, weights = [], set(), row_weights(model[name])
    for fold, draws, calibration in zip(folds, fits, found, strict=True):
        moved, new = calibration.moved(draws), new_in(fold) if calibration.spread != 1 else {}
        gains = gains_of(model, calibration, new)
        h = rows.predictor(moved, gains)
        if calibration.spread != 1:  # It does not touch a new group's own effect.
            typical = rows.predictor(with_typical_groups(moved, model, new, moved), gains)
            h += deviations(typical, calibration.spread - 1)
        logp = np.fmax(rows.log_density(h, moved, gains), -1e100)
        logp = logp.reshape(len(logp), len(observations(model, name)), -1)[:, fold.test].sum(axis=2)
        counts = 1.0 if weights is None else weights[fold.test]
        scores.append(counts * (special.logsumexp(logp, axis=0) - np.log(len(logp))))
        doubtful.update(fold.test[effective_share(logp) * len(logp) < _FEWEST_EFFECTIVE_DRAWS])
    return Score(pool_scores(folds, scores, groups), len(doubtful))


def calibrations(
    route: ModelRoute, name: str, folds: Sequence[Fold], fits: Sequence[Draws]
) -> Iterator[Calibration]:
    """Each fold's, from its training rows. Where weights fail, the other folds' tests stand in."""
    knobs = route.knobs
    for fold, draws in zip(folds, fits, strict=True):
        if not (knobs.nodes or knobs.shifts):
            yield knobs.given.announced()
            continue
        own = route.given(name, fold.train)
        parts, source = weighted(own.rows(np.inf), draws), "leave-one-out"
        if parts is None:
            tests = (np.setdiff1d(other.test, fold.test) for other in folds)
            others = [(t, each) for t, each in zip(tests, fits, strict=True) if len(t)]
            parts = folded((route.rows_of(name).only(test), each) for test, each in others)
            source = "folds"
        if not parts:
            yield Calibration(doubt="one fold alone cannot both correct and score.").announced()
            continue
        yield fit_calibration(own, draws, parts, source).announced()
