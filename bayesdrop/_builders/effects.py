"""The table of `GLM.effects`: contrasts between the draws of a plain fit."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesdrop._builders.data.encoding import Encoding
from bayesdrop._builders.data.values import as_vector, factorise
from bayesdrop._families.family import Family
from bayesdrop._families.response import LOG, LOGIT
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.shrinkage import pose, shrinkage_of
from bayesdrop._regression.model.blocks import Predictor, Variables
from bayesdrop._regression.model.problem import Problem
from bayesdrop._regression.model.setting import Setting
from bayesdrop.exceptions import ApproximationWarning, _warn

_FEWEST_DEGREES = 3  # of freedom, below which a coefficient's t would have no sd

# By the name of each effect: the place of its feature, and of its baseline if it has one.
type Contrasts = dict[str, tuple[int, int | None]]


def check_summary(family: Family, ratio: Any, prob: Any) -> None:
    if not isinstance(ratio, bool | np.bool_):
        raise TypeError(f"`ratio` must be True or False; got {ratio!r}.")
    if ratio and not (family.per_class or family.link.inverse in (LOG.inverse, LOGIT.inverse)):
        raise ValueError(
            f"ratio=True needs a log or logit link, which family={family.name!r} lacks. Its "
            "effects are differences, so leave `ratio` out."
        )
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise ValueError(f"`prob` must be between 0 and 1, such as 0.9; got {prob!r}.")


def warn_of_gaps(gaps: Any) -> None:
    """`gaps` are by row and column, if any are allowed."""
    count = 0 if gaps is None else np.count_nonzero(gaps.sum(axis=1))
    if count:
        _warn(
            f"{count} row(s) have gaps, which these effects take to be their columns' centres. "
            "That can bias them, and their intervals do not allow for it. Compare them with those "
            "of a model of the complete rows.",
            ApproximationWarning,
        )


def contrasts_of(encoding: Encoding, baseline: Any) -> Contrasts:
    baselines = _read_baselines(encoding, baseline)
    contrasts: Contrasts = {}
    for entry, column in enumerate(encoding.columns):
        places = np.flatnonzero(encoding.entries == entry).tolist()
        base = places.pop(baselines.get(column, 0)) if column in encoding.levels else None
        contrasts |= {encoding.names[place]: (place, base) for place in places}
    return contrasts


def _read_baselines(encoding: Encoding, baseline: Any) -> dict[str, int]:
    """The place of each given baseline among its column's levels."""
    if baseline is None:
        return {}
    if not isinstance(baseline, Mapping):
        if len(encoding.levels) != 1:
            raise ValueError(
                "`baseline` must be a dict from column to level, since the categorical columns "
                f"are {list(encoding.levels) or 'none'}."
            )
        baseline = dict.fromkeys(encoding.levels, baseline)
    places = {}
    for column, level in baseline.items():
        levels = encoding.levels.get(str(column))
        if levels is None:
            raise ValueError(
                f"`baseline` names {column!r}, but the categorical columns are "
                f"{list(encoding.levels) or 'none'}."
            )
        [place], _ = factorise(as_vector([level], "baseline", 1), "baseline", levels)
        if not 0 <= place < len(levels):
            raise ValueError(f"`baseline`: {column!r} has no level {level!r}. It has {levels}.")
        places[str(column)] = int(place)
    return places


def with_residual_degrees(problem: Problem, draws: Variables, rng: np.random.Generator) -> NDArray:
    """The normal family's draws of w, as wide as the degrees of freedom that the fit leaves.

    Its prior is a multiple of σ, so its posterior divides the residual squares by all the rows.
    Where the residuals cannot tell σ, the spread of y stands in for them.
    """
    alone, response = problem, problem.response
    if problem.predictor.factors:
        alone = pose(problem.family, response, Predictor(problem.predictor.features))
    leverage = Conjugate(alone, shrinkage_of(alone, Setting())).precision.mean_leverage()
    rows = response.weights.sum()
    degrees = max(rows * (1 - leverage), 0.0)
    lacking = max(_FEWEST_DEGREES - degrees, 0.0)
    w, sigma = draws["w"], draws["sigma"]
    squares = rows / np.mean(sigma**-2.0) + lacking * response.spread**2
    widened = np.sqrt(squares / rng.chisquare(degrees + lacking, len(sigma)))
    deviations = (w - w.mean(axis=0)) * (widened / sigma)[:, None]
    return w.mean(axis=0) + deviations - deviations.mean(axis=0)


def tabulate_effects(
    w: NDArray, contrasts: Contrasts, classes: Any, ratio: bool, prob: float
) -> pd.DataFrame:
    """`w` is by draw and feature, and then by class if each class has its own."""
    effects = np.empty((len(w), len(contrasts), *w.shape[2:]))
    for k, (place, base) in enumerate(contrasts.values()):
        effects[:, k] = w[:, place] if base is None else w[:, place] - w[:, base]
    index = pd.Index(list(contrasts), name="effect")
    if w.ndim == 3:
        against_first = effects[..., 1:] - effects[..., :1]
        effects = against_first.transpose(0, 2, 1).reshape(len(w), -1)
        index = pd.MultiIndex.from_product([classes[1:], index], names=["class", "effect"])
    if ratio:
        effects = np.exp(effects)
    lower, upper = np.quantile(effects, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    columns = {"mean": effects.mean(axis=0), "sd": effects.std(axis=0, ddof=1)}
    return pd.DataFrame(columns | {"lower": lower, "upper": upper}, index)
