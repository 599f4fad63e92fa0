"""A `GLM`'s errors on seen groups and on new ones, from refits on arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesdrop._builders.glm import GLM
from bayesdrop._numerics.waiting import waiting
from bayesdrop._regression.fitting.point_fit import mode_by_name
from bayesdrop._regression.fitting.shrinkage import shrinkage_of
from bayesdrop._routes.regression import RegressionRoute
from bayesdrop._stage.route import scale_spread
from bayesdrop._tuning.splits import make_splits
from bayesdrop._workflow.trade import MEAN_DRAWS, Panel, squared_errors

_MOST_VALUES = 2**24  # draws × rows; past it, the many rows average out the noise of fewer draws


@waiting("Fitting each rate")
def trade_of_glm(glm: GLM, rates: Sequence[float], groups: Any, cv: Any) -> pd.DataFrame:
    """The rate is that of one factor. All else stays as in the model's setting."""
    problem, family = glm._problem, glm._problem.family
    factors = {factor.name: factor for factor in problem.predictor.factors}
    if groups is None and len(factors) == 1:
        [groups] = factors
    if not isinstance(groups, str) or groups not in factors:
        raise ValueError(
            f"A GLM's trade is that of its own groups, and it has {list(factors) or 'none'}. Build "
            "it with `groups=`. Here, leave `groups` out, or name one factor of several."
        )
    factor = factors[groups]
    panel = Panel.split(factor.values, problem.response.weights, cv)
    count = int(np.clip(_MOST_VALUES // len(panel.groups), 100, MEAN_DRAWS))

    def errors(rate: float) -> Iterator[NDArray]:
        setting = glm.setting.with_rate(groups, rate)
        route = RegressionRoute(problem, setting, shrinkage := shrinkage_of(problem, setting))
        noise = {} if family.conjugate else mode_by_name(problem, shrinkage)
        splits = make_splits(problem, panel.folds)
        for split, (rows, draws) in zip(splits, route.refits(splits, noise, count), strict=True):
            alone = RegressionRoute(problem.taking(split.train > 0), setting, shrinkage)
            calibration, some = alone.calibration(draws), rows.problem
            moved = route.gained(calibration.moved(draws), {})
            # A new group is drawn about 0, wherever the seen ones are moved.
            is_seen = np.bincount(factor.values, split.train, len(factor.labels)) > 0
            moved[factor.effect] = np.where(is_seen, moved[factor.effect], draws[factor.effect])
            h = rows.predictor(moved, calibration.gains)
            scale_spread(h, calibration.spread)
            params = {p.argument: moved[p.argument][:, None] for p in problem.parameters}
            params |= {} if some.response.trials is None else {"trials": some.response.trials}
            means = family.means(family.link.inverse(h[..., 0]), **params)
            mean = means["p" if "p" in means else "mu"].mean(axis=0)
            yield squared_errors(some.response.y, mean, mean.ndim > 1)

    return panel.table(rates, (list(errors(rate)) for rate in rates))
