"""`bd.plot_paths`: how a GLM's coefficients shrink under dropout and under ridge."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayesdrop._builders.glm import GLM
from bayesdrop._kernel.laws import check_rate
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.mode import fit_mode
from bayesdrop._regression.fitting.objective import LogPosterior
from bayesdrop._regression.fitting.shrinkage import shrinkage_of
from bayesdrop._workflow.plots import draw_paths

_POINTS = 19


def plot_paths(glm: GLM, rates: Sequence[float] | None = None, *, axes: Any = None) -> Any:
    """Draw each coefficient's posterior mode against the rate, beside its ridge path.

    The left panel keeps the model's prior and varies the rate. The right has rate 0 and varies
    the prior's precision, which is the ridge penalty. The ten largest paths are named.
    Columns in the model's `never_drop` keep rate 0 and their prior throughout.

    Parameters
    ----------
    glm : GLM
        Of any family but the categorical, and without groups.
    rates : sequence of float, optional
        From 0 to 0.9 by default.
    axes : pair of matplotlib.axes.Axes, optional
        Where to draw; a new figure by default.

    Returns
    -------
    pair of matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If the model has groups, or several coefficients for each feature.

    Examples
    --------
    >>> import bayesdrop as bd
    >>> from sklearn.datasets import load_diabetes
    >>> left, right = bd.plot_paths(bd.GLM(*load_diabetes(return_X_y=True), rate=0.1))
    """
    if not isinstance(glm, GLM):
        raise TypeError(f"`glm` must be a bd.GLM; got {type(glm).__name__}.")
    problem, predictor = glm._problem, glm._data.predictor
    if problem.family.per_class or predictor.factors:
        raise ValueError("Paths need one coefficient per feature: no groups, and not categorical.")
    rows, columns = problem.response.weights.sum(), problem.design.shape[1]

    def at(**changes: Any) -> np.ndarray:
        fit = problem, shrinkage_of(problem, replace(glm.setting, **changes))
        mode = Conjugate(*fit).mean if problem.family.conjugate else fit_mode(LogPosterior(*fit))[0]
        return mode[1 : columns + 1] * problem.design.scale

    grid = np.linspace(0, 0.9, _POINTS) if rates is None else np.unique(check_rate(rates, "rates"))
    # From the model's own prior to one that outweighs the data ten times.
    scale = glm.setting.prior_scale or problem.scale
    penalties = np.geomspace(min((scale * glm.setting.width) ** -2, rows), 10 * rows, _POINTS)
    by_rate = np.array([at(rate=rate) for rate in grid])
    by_penalty = np.array([at(rate=0.0, width=penalty**-0.5 / scale) for penalty in penalties])
    return draw_paths(predictor.features.labels, (grid, by_rate), (penalties, by_penalty), axes)
