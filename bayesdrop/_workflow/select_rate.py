"""`bd.select_rate`: choosing the rate of any model, by leave-one-out or by refitting folds."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from joblib import Parallel, delayed, effective_n_jobs
from rich.progress import track

from bayesdrop._inference.results import as_generator
from bayesdrop._inference.sample import sample
from bayesdrop._kernel.laws import check_rate
from bayesdrop._numerics.folds import read_folds
from bayesdrop._workflow.draws import generative_model, whole
from bayesdrop._workflow.held_out import Score, cross_validate, prepare_fits
from bayesdrop._workflow.loo import loo, scored_variable
from bayesdrop._workflow.rate_selection import RateSelection, compare_rates
from bayesdrop._workflow.row_switches import check_separable, observations
from bayesdrop.exceptions import _warn

RATES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)

type Job = Callable[[], Score]


def select_rate(
    build: Callable[[float], Any],
    rates: Sequence[float] | None = None,
    *,
    cv: Any = None,
    groups: Any = None,
    var_name: str | None = None,
    n_jobs: int | None = None,
    **sample_kwargs: Any,
) -> RateSelection:
    """Fit a model at each rate, and compare how well the fits predict rows that they did not see.

    By default each rate is fitted once and scored by `loo`, which asks about one more row from the
    groups and times that were seen. Use `cv` to ask about new groups, or about the future.

    Parameters
    ----------
    build : callable
        Takes a rate and returns a `pm.Model`, or a builder such as `MLP`.
    rates : sequence of float, optional
        By default 0, 0.02, 0.05, 0.1, 0.2, 0.3 and 0.5.
    cv : splitter, iterable or int, optional
        A scikit-learn splitter, an iterable of (train rows, test rows), or a number of folds. Rows
        are positions along the observed variable's first axis, or boolean masks. Each rate is then
        refitted to each fold, by giving the other rows no weight. The effects of a group that is
        held out whole follow their prior, so that group is predicted as a new one.
    groups : array_like, optional
        A label for each row, which the splitter is given. A number of folds then holds out whole
        groups. The standard errors count groups, and not rows.
    var_name : str, optional
        The observed variable to score, needed if there are several. With `cv`, the others stay
        whole in every fit.
    n_jobs : int, optional
        How many rates joblib fits at once. Pass ``cores=1`` too, if each fit runs chains.
    **sample_kwargs
        Passed to `sample`, or to a builder's ``fit``. Every rate gets the same seed.

    Returns
    -------
    RateSelection
        With ``.rate``, ``.table`` and ``.plot()``. The table's ``unreliable`` column counts the
        rows whose score cannot be trusted: their Pareto k is too high or, with `cv`, their score
        rests on fewer than ten effective draws.

    Raises
    ------
    TypeError
        If `build` is not a function, or returns neither a model nor a builder.
    ValueError
        If `rates` is empty or has a value outside [0, 1), or if a fold is empty, has a row out of
        range, or trains on a row that it tests.
    UnsupportedModelError
        If `cv` is given and the likelihood is not a sum over the rows, as for an `MvNormal`.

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
    grid = read_grid(RATES if rates is None else rates, "rates")
    builds = {f"rate {rate:.15g}": partial(build, rate) for rate in grid}
    scores = score_each(builds, var_name, cv, groups, n_jobs, sample_kwargs)
    return tabulate(grid, scores)


def read_grid(rates: Iterable[float], name: str) -> list[float]:
    if not isinstance(rates, Iterable):
        raise TypeError(f"`{name}` must be a list of rates, such as [0, 0.1]; got {rates!r}.")
    if not (grid := np.unique(check_rate(list(rates), name)).tolist()):
        raise ValueError(f"`{name}` is empty.")
    return grid


def tabulate(grid: Sequence[float], scores: Sequence[Score], **more: Any) -> RateSelection:
    pointwise, unreliable = zip(*scores, strict=True)
    return compare_rates(grid, pointwise, unreliable=unreliable, **more)


def score_each(
    builds: Mapping[str, Callable[[], Any]],
    var_name: str | None,
    cv: Any,
    groups: Any,
    n_jobs: int | None,
    options: dict[str, Any],
) -> list[Score]:
    """The held-out score of each model. Its key in `builds` names it in warnings."""
    show = options.pop("progressbar", True)
    seed = int(as_generator(options.pop("random_seed", None)).integers(2**62))
    options = {"random_seed": seed, "progressbar": False, **options}
    if cv is not None:
        jobs = _fold_jobs(list(builds.values()), var_name, cv, groups, n_jobs, options)
    elif groups is not None:
        raise ValueError("`groups` is for a splitter. To hold out whole groups, pass `cv=5` too.")
    else:
        jobs = [partial(_by_loo, build, var_name, options) for build in builds.values()]

    results = Parallel(n_jobs, return_as="generator")(map(delayed(_with_warnings), jobs))
    scores = []
    bar = track(results, "Fitting each rate", len(jobs), transient=True, disable=not show)
    for label, (score, caught) in zip(builds, bar, strict=True):
        scores.append(score)
        for message, category in caught:
            _warn(f"At {label}: {message}", category)
    return scores


def _fold_jobs(
    builds: list[Callable[[], Any]],
    var_name: str | None,
    cv: Any,
    groups: Any,
    n_jobs: int | None,
    options: dict[str, Any],
) -> list[Job]:
    models = [_pymc_model(build()) for build in builds]
    name = scored_variable(models[0], var_name)
    y = observations(models[0], name)
    if not all(np.array_equal(observations(model, name), y) for model in models[1:]):
        raise ValueError(f"With `cv`, `build` must give {name!r} the same data at every rate.")
    codes = None if groups is None else _codes(groups)
    folds = read_folds(cv, len(y), y=y, groups=codes)
    check_separable(models[0], name, folds)

    if effective_n_jobs(n_jobs) == 1:
        pairs = zip(prepare_fits(models, name, options), models, strict=True)
        return [partial(cross_validate, fit, model, name, folds, codes) for fit, model in pairs]

    # Neither a model nor compiled code can be sent to another process, so each job makes its own.
    def alone(build: Callable[[], Any]) -> Score:
        model = _pymc_model(build())
        return cross_validate(prepare_fits([model], name, options)[0], model, name, folds, codes)

    return [partial(alone, build) for build in builds]


def _codes(groups: Any) -> np.ndarray:
    labels = np.asarray(groups)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1:
        raise ValueError(f"`groups` must have one label for each row; got shape {labels.shape}.")
    if missing := int(pd.isna(labels).sum()):
        raise ValueError(f"`groups` has {missing} missing labels. Give every row a group.")
    # Integers are kept, since a splitter may read them as times.
    return labels if labels.dtype.kind in "iu" else pd.factorize(labels, sort=True)[0]


def _pymc_model(built: Any) -> pm.Model:
    return generative_model(built if isinstance(built, pm.Model) else _builder(built).model)


def _builder(built: Any) -> Any:
    if not (hasattr(built, "fit") and hasattr(built, "loo")):
        raise TypeError(f"`build` must return a pm.Model or a builder; got {built!r}.")
    return built


def _by_loo(build: Callable[[], Any], var_name: str | None, options: dict[str, Any]) -> Score:
    model = build()
    if isinstance(model, pm.Model):
        name = scored_variable(model, var_name)
        score = loo(whole(sample(model=model, **options)), model=model, var_name=name)
    else:
        score = _builder(model).loo(whole(model.fit(**options)))
    return Score(score.elpd_i.to_numpy().ravel(), int((score.pareto_k > score.good_k).sum()))


def _with_warnings(job: Job) -> tuple[Score, list[tuple[str, type[Warning]]]]:
    """The score, and the warnings that a worker process could not have shown."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        score = job()
    return score, list(dict.fromkeys((str(each.message), each.category) for each in caught))
