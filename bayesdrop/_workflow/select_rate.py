"""`bd.select_rate`: choosing the rate of any model, by leave-one-out or by refitting folds."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from joblib import Parallel, delayed, effective_n_jobs
from rich.progress import track

from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.results import as_generator
from bayesdrop._kernel.laws import read_rates
from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.folds import read_folds
from bayesdrop._tuning.rate_selection import RateSelection, tabulate
from bayesdrop._tuning.rule import Scored
from bayesdrop._tuning.search import Grids, search_all
from bayesdrop._workflow.calibration import check_noise
from bayesdrop._workflow.draws import generative_model, whole
from bayesdrop._workflow.held_out import Score, cross_validate, prepare_fits
from bayesdrop._workflow.loo import loo, scored_variable
from bayesdrop._workflow.row_switches import check_separable, observations
from bayesdrop._workflow.sample import sample
from bayesdrop.exceptions import UnsupportedModelError, _warn

RATES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
_MOST_UNRELIABLE = 0.05  # the share of rows whose Pareto k may be too high

type Job = Callable[[], Score]


def select_rate(
    build: Callable[[float], Any],
    rates: Sequence[float] | None = None,
    *,
    cv: Any = None,
    groups: Any = None,
    var_name: str | None = None,
    noise: str = "loo",
    n_jobs: int | None = None,
    **sample_kwargs: Any,
) -> RateSelection:
    """Fit a model at each rate, and compare how well the fits predict rows that they did not see.

    By default each rate is fitted once and scored by `loo`, which asks about one more row from the
    groups and times that were seen. If that is unreliable for over one row in twenty, every rate
    is refitted to five folds instead. Use `cv` to ask about new groups, or about the future. The
    best score wins, but rate 0 is kept unless another beats it by 1.5.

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
        A label for each row, which the splitter must use. A number of folds then holds out whole
        groups. The standard errors count groups, and not rows.
    var_name : str, optional
        The observed variable to score, needed if there are several. With `cv`, the others stay
        whole in every fit.
    noise : {"loo", "posterior"}
        Which predictions to score, as in `predict`.
    n_jobs : int, optional
        How many rates joblib fits at once. Pass ``cores=1`` too, if each fit runs chains.
    **sample_kwargs
        Passed to `sample`, or to a builder's ``fit``. Every rate gets the same seed.

    Returns
    -------
    RateSelection
        With ``.rate``, ``.table`` and ``.plot()``. The table's ``unreliable`` column counts the
        rows whose score cannot be trusted: their Pareto k is too high or, with `cv`, their score
        rests on fewer than ten effective draws. ``refitted`` is 1 for folds, and 0 for `loo`.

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
    grids: Grids = {None: read_rates(RATES if rates is None else rates)}
    how = Scoring(var_name, cv, groups, check_noise(noise), n_jobs, sample_kwargs)
    return select(lambda setting: build(setting.rate), grids, how)[None]


class Scoring(NamedTuple):
    """The arguments of `select_rate` that say how a model is fitted and scored."""

    var_name: str | None
    cv: Any
    groups: Any
    noise: str
    n_jobs: int | None
    options: dict[str, Any]
    must_use_groups: bool = True


def select(
    build: Callable[[Setting], Any], grids: Grids, how: Scoring
) -> dict[str | None, RateSelection]:
    """For each block, the scores of its rates, each at the best rates of the others."""
    if how.cv is None and how.groups is not None:
        raise ValueError("`groups` is for a splitter. To hold out whole groups, pass `cv=5` too.")
    best, paths = search_all(partial(_score_all, build, how), grids)
    found = {block: tabulate(block, path, best.setting) for block, path in paths.items()}
    for block, other in permutations(paths, 2):
        name = found[other].table.index.name
        found[block].table[name] = [scored.setting.rate_of(other) for scored in paths[block]]
    for selection in found.values():
        del selection.table["chosen"]  # The table holds numbers alone.
    return found


def _score_all(
    build: Callable[[Setting], Any], how: Scoring, settings: list[Setting]
) -> list[Scored]:
    options = how.options.copy()
    show = options.pop("progressbar", True)
    options["random_seed"] = int(as_generator(options.get("random_seed")).integers(2**62))
    options["progressbar"] = False
    builds = [partial(build, setting) for setting in settings]

    def run(jobs: list[Job]) -> list[tuple[Score, list[tuple[str, type[Warning]]]]]:
        results = Parallel(how.n_jobs, return_as="generator")(map(delayed(_with_warnings), jobs))
        return list(
            track(results, "Fitting each rate", len(jobs), transient=True, disable=not show)
        )

    if refitted := how.cv is not None:
        results = run(_fold_jobs(builds, how._replace(options=options)))
    else:
        results = run([partial(_by_loo, each, how.var_name, how.noise, options) for each in builds])
        shares = [score.unreliable / len(score.pointwise) for score, _ in results]
        if len(shares) > 1 and max(shares) > _MOST_UNRELIABLE:
            # Importance weights that fail flatter the least regularised fits the most.
            if options.get("method") not in METHODS:  # A builder's own method has no such folds.
                options.pop("method", None)
            with suppress(UnsupportedModelError):
                results = run(_fold_jobs(builds, how._replace(options=options)))
                refitted = True
    tried = []
    for setting, (score, caught) in zip(settings, results, strict=True):
        label = "".join(f" and group rate {rate:.15g}" for _, rate in setting.group_rates)
        for message, category in caught:
            _warn(f"At rate {setting.rate:.15g}{label}: {message}", category)
        notes = {"unreliable": score.unreliable, "refitted": int(refitted)}
        tried.append(Scored(setting, score.pointwise.sum(), score.pointwise.view, None, notes))
    return tried


def _fold_jobs(builds: Sequence[Callable[[], Any]], how: Scoring) -> list[Job]:
    var_name, cv, groups, noise, n_jobs, options, must_use_groups = how
    models = [_pymc_model(build()) for build in builds]
    name = scored_variable(models[0], var_name)
    y = observations(models[0], name)
    if not all(np.array_equal(observations(model, name), y) for model in models[1:]):
        raise ValueError(f"With `cv`, `build` must give {name!r} the same data at every rate.")
    codes = None if groups is None else _codes(groups)
    if cv is None and len(y) < 2:
        raise UnsupportedModelError("One row cannot be split into folds.")
    cv = min(5, len(y)) if cv is None else cv
    folds = read_folds(cv, len(y), y=y, groups=codes, must_use_groups=must_use_groups)
    check_separable(models[0], name, folds)

    if effective_n_jobs(n_jobs) == 1:
        pairs = zip(prepare_fits(models, name, options), models, strict=True)
        return [
            partial(cross_validate, fit, model, name, folds, codes, noise) for fit, model in pairs
        ]

    # Neither a model nor compiled code can be sent to another process, so each job makes its own.
    def alone(build: Callable[[], Any]) -> Score:
        model = _pymc_model(build())
        return cross_validate(
            prepare_fits([model], name, options)[0], model, name, folds, codes, noise
        )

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


def _by_loo(
    build: Callable[[], Any], var_name: str | None, noise: str, options: dict[str, Any]
) -> Score:
    model = build()
    if isinstance(model, pm.Model):
        name = scored_variable(model, var_name)
        score = loo(whole(sample(model=model, **options)), model=model, var_name=name, noise=noise)
    else:
        score = _builder(model).loo(whole(model.fit(**options)), noise=noise)
    return Score(score.elpd_i.to_numpy().ravel(), int((score.pareto_k > score.good_k).sum()))


def _with_warnings(job: Job) -> tuple[Score, list[tuple[str, type[Warning]]]]:
    """The score, and the warnings that a worker process could not have shown."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        score = job()
    return score, list(dict.fromkeys((str(each.message), each.category) for each in caught))
