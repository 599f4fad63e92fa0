"""The search's scorer for PyMC models and builders: by leave-one-out, or by refitting folds."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from joblib import Parallel, delayed, effective_n_jobs, wrap_non_picklable_objects
from rich.progress import track
from xarray import DataTree

from bayesdrop._graph.evaluation import current_value, shape_of
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.results import as_generator
from bayesdrop._inference.sample import draw_posterior
from bayesdrop._regression.model.setting import Setting
from bayesdrop._routes.model.draws import generative_model, whole
from bayesdrop._routes.model.fits import prepare_fits
from bayesdrop._routes.model.refits import Refits
from bayesdrop._routes.model.row_switches import check_separable, log_density, observations
from bayesdrop._tuning.folds import Fold, read_folds
from bayesdrop._tuning.rate_selection import label_of
from bayesdrop._tuning.rule import Scored, cautious
from bayesdrop._tuning.search import Grids, Paths, search_by_paths
from bayesdrop._workflow.held_out import Score, cross_validate, noting_failure
from bayesdrop._workflow.loo import at_test_stage, left_out, scored_variable
from bayesdrop._workflow.model_calibration import calibrate_fit
from bayesdrop.exceptions import UnsupportedModelError, _warn

_MOST_UNRELIABLE = 0.05  # the share of rows whose Pareto k may be too high

type Build = Callable[[Setting], Any]
type Job = Callable[[], tuple[Score, DataTree | None]]


class Scoring(NamedTuple):
    """The arguments of `select_rate` that say how a model is fitted and scored."""

    var_name: str | None
    cv: Any
    groups: Any
    noise: str
    n_jobs: int | None
    options: dict[str, Any]
    caution: float
    must_use_groups: bool = True


class _UnreliableError(Exception):
    """Importance weights that fail flatter the least regularised fits the most."""


def search_models(build: Build, grids: Grids, how: Scoring) -> tuple[Scored, Paths, Any]:
    """The winner, the paths that lead to it, and its fit to all the rows if one was made."""
    if how.cv is None and how.groups is not None:
        raise ValueError("`groups` is for a splitter. To hold out whole groups, pass `cv=5` too.")

    def by(scorer: _Scorer) -> tuple[Scored, Paths, Any]:
        best, paths = search_by_paths(scorer, grids, how.caution)
        return best, paths, scorer.fits.get(best.setting)

    if how.cv is not None:
        return by(_ByFolds(build, grids, how))
    if prod(map(len, grids.values())) > 1:
        with suppress(_UnreliableError):
            return by(_ByLoo(build, grids, how, _MOST_UNRELIABLE))
        options = how.options.copy()
        if options.get("method") not in METHODS:  # A builder's own method has no such folds.
            options.pop("method", None)
        with suppress(UnsupportedModelError):
            return by(_ByFolds(build, grids, how._replace(options=options)))
    return by(_ByLoo(build, grids, how, 1.0))


def with_one_seed(options: dict[str, Any]) -> dict[str, Any]:
    """So that every rate gets the same, and the winner's fit can be made again."""
    rng = as_generator(seed := options.get("random_seed"))
    return options | {
        "random_seed": int(seed if isinstance(seed, Integral) else rng.integers(2**62))
    }


def run_jobs(
    jobs: Sequence[Callable[[], Any]], labels: Iterable[str], n_jobs: int | None, show: bool
) -> list[Any]:
    """Their results. Each warning says which of them gave it."""
    results = Parallel(n_jobs, return_as="generator")(map(delayed(_with_warnings), jobs))
    done = list(track(results, "Fitting each rate", len(jobs), transient=True, disable=not show))
    for label, (_, caught) in zip(labels, done, strict=True):
        for message, category in caught:
            _warn(f"At {label}: {message}", category)
    return [result for result, _ in done]


class _Scorer:
    """Scores several settings at once, and none twice. `fits` holds the best one's, if any."""

    def __init__(self, build: Build, grids: Grids, how: Scoring) -> None:
        # joblib's own pickler fails on a model.
        self._build, self._grids = wrap_non_picklable_objects(build), grids
        self._show = how.options.get("progressbar", True)
        self._how = how._replace(options=how.options | {"progressbar": False})
        self._tried: dict[Setting, Scored] = {}
        self.fits: dict[Setting, DataTree | None] = {}

    def __call__(self, settings: list[Setting]) -> list[Scored]:
        if new := [setting for setting in settings if setting not in self._tried]:
            results = run_jobs(self._jobs(new), map(self._label, new), self._how.n_jobs, self._show)
            for setting, (score, idata) in zip(new, results, strict=True):
                self._tried[setting] = _scored(setting, score, is_refitted=idata is None)
                self.fits[setting] = idata
            block = max(self._grids, key=lambda name: len({s.rate_of(name) for s in settings}))
            best = cautious([self._tried[s] for s in settings], block, self._how.caution).setting
            self.fits = {best: self.fits.get(best)}
        return [self._tried[setting] for setting in settings]

    def _jobs(self, settings: list[Setting]) -> list[Job]:
        raise NotImplementedError

    def _label(self, setting: Setting) -> str:
        rates = {block: setting.rate_of(block) for block in self._grids}
        return " and ".join(label_of(block, rate) for block, rate in rates.items())


def _scored(setting: Setting, score: Score, is_refitted: bool) -> Scored:
    notes = {"mcse": score.mcse, "unreliable": score.unreliable, "unconverged": score.unconverged}
    notes["refitted"] = int(is_refitted)
    pointwise = score.pointwise
    return Scored(setting, pointwise.sum(), pointwise.view, notes=notes, mcse=score.mcse)


class _ByLoo(_Scorer):
    def __init__(self, build: Build, grids: Grids, how: Scoring, most_unreliable: float) -> None:
        super().__init__(build, grids, how)
        self._most = most_unreliable

    def _jobs(self, settings: list[Setting]) -> list[Job]:
        return [partial(_by_loo, partial(self._build, s), self._how, self._most) for s in settings]


def _by_loo(build: Callable[[], Any], how: Scoring, most: float) -> tuple[Score, DataTree]:
    model = build()
    if isinstance(model, pm.Model):
        generative = generative_model(model)
        name = scored_variable(generative, how.var_name)
        _check_rows(generative, name)
        (idata, plan), failed = noting_failure(partial(draw_posterior, model=model, **how.options))
        rows = left_out(whole(idata), model, name)
        if rows.is_unreliable.mean() > most:  # before the calibration, which would refit folds too
            raise _UnreliableError
        calibrate_fit(idata, plan, how.options)
        test_stage = at_test_stage(idata, model, name, how.noise, rows)
        score = rows.score(test_stage)
    else:
        idata, failed = noting_failure(partial(_builder(model).fit, **how.options))
        rows, test_stage, refitted = model._scoring(whole(idata), how.noise)
        score = rows.score(test_stage) if refitted is None else rows.refitted(refitted, test_stage)
    is_unreliable = (score.pareto_k > score.good_k).to_numpy()
    if is_unreliable.mean() > most:
        raise _UnreliableError
    pointwise, mcse = score.elpd_i.to_numpy().ravel(), rows.monte_carlo_error(test_stage)
    return Score(pointwise, mcse, int(is_unreliable.sum()), int(failed)), idata


def _check_rows(model: pm.Model, name: str) -> None:
    """One density has no standard error, and nothing is left to fit once it is held out."""
    data = current_value(model.rvs_to_values[model[name]])
    if prod(shape_of(log_density(model[name], data, model.basic_RVs))) < 2:
        raise UnsupportedModelError(
            f"A search needs a likelihood that separates by row, and {name!r} has one joint "
            "density for all its values. For a time series, write the lags as rows, as in "
            "pm.Normal('y', c + rho_tilde * y[:-1], sigma, observed=y[1:]), and pass "
            "cv=TimeSeriesSplit()."
        )


class _ByFolds(_Scorer):
    def __init__(self, build: Build, grids: Grids, how: Scoring) -> None:
        super().__init__(build, grids, how)
        highest = Setting()
        for block, rates in grids.items():
            highest = highest.with_rate(block, rates[-1])
        # With every rate at its highest, this shows the compiler all the numbers that will change.
        self._highest, self._model = highest, pymc_model(build(highest))
        self._name = scored_variable(self._model, how.var_name)
        _check_rows(self._model, self._name)
        y, cv = observations(self._model, self._name), how.cv
        self._codes = None if how.groups is None else group_codes(self._model, how.groups)
        cv = min(5, len(y)) if cv is None else cv
        self._folds = read_folds(
            cv, len(y), y=y, groups=self._codes, must_use_groups=how.must_use_groups
        )
        check_separable(self._model, self._name, self._folds)
        self._shared: list[Refits] = []

    def _jobs(self, settings: list[Setting]) -> list[Job]:
        built = {s: pymc_model(self._build(s)) for s in settings if s != self._highest}
        models = built | {self._highest: self._model}
        check_same_rows(list(models.values()), self._name)
        how = self._how._replace(cv=None, groups=None)
        score = partial(_by_folds, self._name, self._folds, self._codes, how)
        if effective_n_jobs(how.n_jobs) > 1:
            # Compiled code cannot be sent to another process, so each job makes its own.
            return [partial(score, partial(self._build, setting), None) for setting in settings]
        prepared = prepare_fits(list(models.values()), self._name, how.options, self._shared)
        fits = dict(zip(models, prepared, strict=True))
        return [partial(score, partial(models.get, s), fits[s]) for s in settings]


def _by_folds(
    name: str, folds: list[Fold], codes: Any, how: Scoring, build: Callable[[], Any], fit: Any
) -> tuple[Score, None]:
    model = pymc_model(build())
    fit = fit or prepare_fits([model], name, how.options)[0]
    return cross_validate(fit, model, name, folds, codes, how.noise), None


def check_same_rows(models: Sequence[pm.Model], name: str) -> None:
    y = observations(models[0], name)
    if not all(np.array_equal(observations(model, name), y) for model in models[1:]):
        raise ValueError(f"With `cv`, `build` must give {name!r} the same data at every rate.")


def group_codes(model: pm.Model, groups: Any) -> np.ndarray:
    """From a label for each row, or from the name of the model's data that holds them."""
    if isinstance(groups, str):
        if groups not in (names := [var.name for var in model.data_vars]):
            raise ValueError(
                f"`groups` must be a label for each row, or name one of the model's pm.Data, which "
                f"are {names}; got {groups!r}."
            )
        groups = current_value(model[groups])
    labels = np.asarray(groups)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1:
        raise ValueError(f"`groups` must have one label for each row; got shape {labels.shape}.")
    if missing := int(pd.isna(labels).sum()):
        raise ValueError(f"`groups` has {missing} missing labels. Give every row a group.")
    # Integers are kept, since a splitter may read them as times.
    return labels if labels.dtype.kind in "iu" else pd.factorize(labels, sort=True)[0]


def pymc_model(built: Any) -> pm.Model:
    return generative_model(built if isinstance(built, pm.Model) else _builder(built).model)


def _builder(built: Any) -> Any:
    if not (hasattr(built, "fit") and hasattr(built, "loo")):
        raise TypeError(f"`build` must return a pm.Model or a builder; got {built!r}.")
    return built


def _with_warnings(job: Callable[[], Any]) -> tuple[Any, list[tuple[str, type[Warning]]]]:
    """The result, and the warnings that a worker process could not have shown."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        result = job()
    return result, list(dict.fromkeys((str(each.message), each.category) for each in caught))
