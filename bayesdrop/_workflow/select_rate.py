"""`bd.select_rate`: choosing the rate of any model by leave-one-out."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
from joblib import Parallel, delayed
from rich.progress import track

from bayesdrop._inference.results import as_generator
from bayesdrop._inference.sample import sample
from bayesdrop._kernel.laws import check_rate
from bayesdrop._workflow.loo import loo, scored_variable
from bayesdrop._workflow.rate_selection import RateSelection, compare_rates
from bayesdrop.exceptions import _warn

RATES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


def select_rate(
    build: Callable[[float], Any],
    rates: Sequence[float] | None = None,
    *,
    var_name: str | None = None,
    n_jobs: int | None = None,
    **sample_kwargs: Any,
) -> RateSelection:
    """Fit a model at each rate, and score the fits by `loo`.

    Parameters
    ----------
    build : callable
        Takes a rate and returns a `pm.Model`, or a builder such as `MLP`.
    rates : sequence of float, optional
        By default 0, 0.02, 0.05, 0.1, 0.2, 0.3 and 0.5.
    var_name : str, optional
        The observed variable to score, needed if there are several.
    n_jobs : int, optional
        How many rates joblib fits at once. Pass ``cores=1`` too, if each fit runs chains.
    **sample_kwargs
        Passed to `sample`, or to a builder's ``fit``. Every rate gets the same seed.

    Returns
    -------
    RateSelection
        With ``.rate``, ``.table`` and ``.plot()``. The table's ``unreliable`` column counts the
        rows whose Pareto k is too high for their score to be trusted.

    Raises
    ------
    TypeError
        If `build` is not a function, or returns neither a model nor a builder.
    ValueError
        If `rates` is empty, or has a value outside [0, 1).

    See Also
    --------
    loo : The score of one fit.
    GLM : A regression that chooses its own rate, much faster.

    Examples
    --------
    >>> import bayesdrop as bd
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> choice = bd.select_rate(lambda rate: bd.GLM(X, y, rate=rate), [0, 0.9], progressbar=False)
    >>> choice.rate
    0.0
    """
    if not callable(build):
        raise TypeError("`build` must be a function that takes a rate and returns a model.")
    grid = np.unique(check_rate(RATES if rates is None else list(rates), "rates")).tolist()
    if not grid:
        raise ValueError("`rates` is empty.")
    show = sample_kwargs.pop("progressbar", True)
    seed = int(as_generator(sample_kwargs.pop("random_seed", None)).integers(2**62))
    options = {"random_seed": seed, "progressbar": False, **sample_kwargs}

    jobs = (delayed(_score)(build, rate, var_name, options) for rate in grid)
    results = Parallel(n_jobs, return_as="generator")(jobs)
    scores = []
    bar = track(results, "Fitting each rate", len(grid), transient=True, disable=not show)
    for rate, (score, caught) in zip(grid, bar, strict=True):
        scores.append(score)
        for message, category in caught:
            _warn(f"At rate {rate:g}: {message}", category)
    return compare_rates(
        grid,
        [score.elpd_i.to_numpy().ravel() for score in scores],
        unreliable=[int((score.pareto_k > score.good_k).sum()) for score in scores],
    )


def _score(
    build: Callable[[float], Any], rate: float, var_name: str | None, options: dict[str, Any]
) -> tuple[Any, list[tuple[str, type[Warning]]]]:
    """The score, and the warnings that a worker process could not have shown."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        model = build(rate)
        if isinstance(model, pm.Model):
            name = scored_variable(model, var_name)
            score = loo(_whole(sample(model=model, **options)), model=model, var_name=name)
        elif hasattr(model, "fit") and hasattr(model, "loo"):
            score = model.loo(_whole(model.fit(**options)))
        else:
            raise TypeError(f"`build` must return a pm.Model or a builder; got {model!r}.")
    return score, [(str(warning.message), warning.category) for warning in caught]


def _whole(idata: Any) -> Any:
    """Ctrl-C ends one fit early with its draws so far, and should end the whole search."""
    if idata.posterior.attrs.get("interrupted"):
        raise KeyboardInterrupt
    return idata
