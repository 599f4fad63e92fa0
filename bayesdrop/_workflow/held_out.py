"""Scoring models by fitting each fold's training rows and predicting its test rows.

With S draws θₛ from the dropout posterior of the training rows, a test row's score is

    log [ (1/S) Σₛ q(yᵢ | θₛ) ],      q being the calibrated test-stage model.

If the row's group was held out, its effects in θₛ come from their population, so the mean over
draws integrates them out.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from numpy.typing import NDArray
from scipy import special

from bayesdrop._graph.weighted import row_weights
from bayesdrop._inference.flat import plan_fit
from bayesdrop._routes.model.fits import Fit
from bayesdrop._routes.model.gained import gains_of
from bayesdrop._routes.model.population import Population, with_typical_groups
from bayesdrop._routes.model.route import ModelRoute
from bayesdrop._routes.model.row_switches import observations
from bayesdrop._stage.calibration import Calibration, Draws, Gains, deviations
from bayesdrop._stage.elpd import is_unreliable, monte_carlo_error
from bayesdrop._stage.fitting import fit_calibration, folded, weighted
from bayesdrop._tuning.folds import Fold, pool_scores
from bayesdrop._workflow.held_out_groups import HeldOutGroups
from bayesdrop.exceptions import ConvergenceWarning, _warn

_NEW_GROUP_DRAWS = 8000  # Few draws of a new effect come near its rows, so each θₛ gets several.


class Score(NamedTuple):
    """The held-out log density of each row or group, and how far it can be trusted."""

    pointwise: NDArray
    mcse: float  # the Monte Carlo error of their total
    unreliable: int  # rows
    unconverged: int  # fits


def cross_validate(
    fit: Fit, model: pm.Model, name: str, folds: Sequence[Fold], groups: Any, noise: str
) -> Score:
    """Each fold is scored by what `bd.predict` would give, had it been fitted alone."""
    fits, failures = zip(*(noting_failure(partial(fit, fold)) for fold in folds), strict=True)
    stage, weights = FoldStage(model, name, folds, fits, noise), row_weights(model[name])
    scores, errors, doubtful = [], [], set()
    for k, fold in enumerate(folds):
        logp = stage.log_densities(k)
        counts = np.ones(len(fold.test)) if weights is None else weights[fold.test]
        scores.append(counts * (special.logsumexp(logp, axis=0) - np.log(len(logp))))
        errors.append(monte_carlo_error((special.softmax(logp, axis=0) - 1 / len(logp)) @ counts))
        doubtful.update(fold.test[is_unreliable(logp)])
    mcse = float(np.linalg.norm(errors))
    return Score(pool_scores(folds, scores, groups), mcse, len(doubtful), sum(failures))


def noting_failure[T](fit: Callable[[], T]) -> tuple[T, bool]:
    """The fit, and whether it warned that it had not converged."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        result = fit()
    for each in caught:
        _warn(str(each.message), each.category)
    return result, any(issubclass(each.category, ConvergenceWarning) for each in caught)


class FoldStage:
    """The test stage of each fold's fit, in which the groups that it holds out are new."""

    def __init__(
        self, model: pm.Model, name: str, folds: Sequence[Fold], fits: Sequence[Draws], noise: str
    ) -> None:
        self._model, self._folds, self._fits = model, folds, fits
        route = ModelRoute(plan_fit(model, "auto"), fits[0])
        self._rows, self._n_rows = route.rows_of(name), len(observations(model, name))
        self._population = Population(model, fits[0].keys())
        self._new = list(map(HeldOutGroups(model, name), folds))
        self._calibrations = [Calibration()] * len(folds)
        if noise == "loo":
            self._calibrations = list(_calibrations(route, name, folds, fits))

    def gains(self, k: int) -> Gains:
        return gains_of(self._model, self._calibrations[k], self._new[k])

    def draws(self, k: int) -> Draws:
        """With as much of the spread as draws can hold."""
        applied = self._calibrations[k].applied(self._fits[k])
        return self._with_new_groups(k, applied)

    def log_densities(self, k: int) -> NDArray:
        """By draw and test row."""
        calibration, gains, rows = self._calibrations[k], self.gains(k), self._rows
        applied, spread = calibration.applied(self._fits[k]), calibration.predictor_spread
        count = len(next(iter(applied.values())))
        copies = -(-_NEW_GROUP_DRAWS // count) if self._new[k] else 1
        repeated = {name: values.repeat(copies, axis=0) for name, values in applied.items()}
        draws, nudge = self._with_new_groups(k, repeated), np.zeros((count, 1, 1))
        if spread != 1:  # It does not touch a new group's own effect.
            typical = with_typical_groups(applied, self._model, self._new[k], applied)
            nudge = deviations(rows.predictor(typical, gains), spread - 1)
        found = []
        for copy in range(copies):
            some = {name: values[copy::copies] for name, values in draws.items()}
            logp = rows.log_density(rows.predictor(some, gains) + nudge, some, gains)
            found.append(logp.reshape(count, self._n_rows, -1)[:, self._folds[k].test].sum(axis=2))
        return np.fmax(np.stack(found, axis=1).reshape(count * copies, -1), -1e100)

    def _with_new_groups(self, k: int, draws: Draws) -> Draws:
        """Afresh, since chains mix slowly over effects with no rows. All rates share the seed."""
        moves, rng = self._calibrations[k].new_group_moves, np.random.default_rng(k)
        return self._population.with_new_groups(draws, self._new[k], moves, rng)


def _calibrations(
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
        yield own.recentred(fit_calibration(own, draws, parts, source), draws).announced()
