"""The errors on seen groups and on new ones, from the same refits."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import NDArray
from pytensor.graph.traversal import ancestors

from bayesdrop._graph.evaluation import current_value, substitute
from bayesdrop._graph.interpreter import AS_WRITTEN
from bayesdrop._graph.weighted import row_weights
from bayesdrop._routes.model.dispersion import additive_location, unscaled
from bayesdrop._routes.model.fits import Fit, prepare_fits
from bayesdrop._routes.model.gained import with_gains
from bayesdrop._routes.model.row_switches import check_separable, observations
from bayesdrop._stage.calibration import Draws
from bayesdrop._stage.weights import spaced
from bayesdrop._tuning.folds import Fold, read_folds
from bayesdrop._tuning.rate_selection import label_of
from bayesdrop._workflow.held_out import FoldStage
from bayesdrop._workflow.loo import scored_variable
from bayesdrop._workflow.model_scorer import check_same_rows, group_codes, run_jobs

_SEEN_SHARE = 0.1  # of each seen group's rows that a fold holds out
MEAN_DRAWS = 1000  # Their mean adds a thousandth of the predictive variance to a squared error.


class Panel(NamedTuple):
    """Each row's group and weight, and folds that test both whole groups and a few other rows."""

    groups: NDArray
    weights: NDArray
    folds: list[Fold]

    @classmethod
    def split(cls, groups: NDArray, weights: NDArray, cv: Any) -> "Panel":
        folds = read_folds(cv, len(weights), groups=groups)
        _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
        place = order.argsort() - (np.cumsum(sizes) - sizes)[codes]
        count = np.minimum(np.ceil(_SEEN_SHARE * sizes), sizes - 1)[codes]
        both = []
        for k, (train, test) in enumerate(folds):
            if np.isin(codes[test], codes[train]).any() or len(train) + len(test) < len(codes):
                raise ValueError("`cv` must hold out whole groups, and train on all the others.")
            is_held = ((place - k * count) % sizes[codes] < count)[train]
            both.append(Fold(train[~is_held], np.union1d(test, train[is_held])))
        if all(len(new.test) == len(old.test) for new, old in zip(both, folds, strict=True)):
            raise ValueError("No group has a second row, so none can be predicted as a seen group.")
        return cls(codes, weights, both)

    def table(self, rates: Sequence[float], errors: Iterable[Sequence[NDArray]]) -> pd.DataFrame:
        """From the squared error of each test row, by rate and then by fold."""
        rows = np.concatenate([fold.test for fold in self.folds])
        is_seen = np.concatenate(
            [np.isin(self.groups[fold.test], self.groups[fold.train]) for fold in self.folds]
        )
        found = np.array([np.concatenate(by_fold) for by_fold in errors])
        means, gaps = {}, {}
        for kind, is_own in {"seen": is_seen, "new": ~is_seen}.items():
            groups, weights = self.groups[rows[is_own]], self.weights[rows[is_own]]
            totals = np.bincount(groups, weights)
            sums = np.array([np.bincount(groups, weights * own[is_own]) for own in found])
            by_group = sums[:, totals > 0] / totals[totals > 0]
            means[kind] = by_group.mean(axis=1)
            gaps[f"{kind}_dse"] = pd.DataFrame(by_group - by_group[0]).sem(axis=1).to_numpy()
        return pd.DataFrame(means | gaps, pd.Index(rates, dtype=float, name="rate"))


def squared_errors(y: NDArray, means: NDArray, has_classes: bool) -> NDArray:
    """One for each row. Classes have probabilities on the last axis, and get the Brier score."""
    y = np.eye(means.shape[-1])[y.astype(int)] if has_classes else y
    return np.square(y - means).reshape(len(y), -1).sum(axis=1)


def trade_of_models(
    models: Sequence[pm.Model],
    rates: Sequence[float],
    groups: Any,
    cv: Any,
    var_name: str | None,
    options: dict[str, Any],
) -> pd.DataFrame:
    name = scored_variable(models[0], var_name)
    check_same_rows(models, name)
    weights = row_weights(models[0][name])
    weights = np.ones(len(observations(models[0], name))) if weights is None else weights
    panel = Panel.split(group_codes(models[0], groups), weights, cv)
    check_separable(models[0], name, panel.folds)
    fits = prepare_fits(models, name, options | {"progressbar": False})
    jobs = [partial(_errors, *pair, name, panel.folds) for pair in zip(fits, models, strict=True)]
    labels = (label_of(None, rate) for rate in rates)
    return panel.table(rates, run_jobs(jobs, labels, 1, options.get("progressbar", True)))


def _errors(fit: Fit, model: pm.Model, name: str, folds: Sequence[Fold]) -> list[NDArray]:
    """Of the means that `bd.predict` would give, had each fold been fitted alone."""
    y, fits, errors = observations(model, name), [fit(fold) for fold in folds], []
    stage = FoldStage(model, name, folds, fits, "loo")
    for k, fold in enumerate(folds):
        mean, has_classes = _predictive_mean(with_gains(model, stage.gains(k)), name)
        errors.append(squared_errors(y, mean(stage.draws(k)), has_classes)[fold.test])
    return errors


def _predictive_mean(plain: pm.Model, name: str) -> tuple[Callable[[Draws], NDArray], bool]:
    """Of a model with no masks, and whether it holds the probabilities of classes."""
    rv = unscaled(plain[name])
    if has_classes := isinstance(rv.owner.op, pm.Categorical):
        [graph] = rv.owner.op.dist_params(rv.owner)
    elif (graph := additive_location(rv)) is None:
        graph = rv
    others = [var for var in plain.basic_RVs if var is not plain[name]]
    parents = {var: var.type(var.name) for var in ancestors([graph], others) if var in others}
    data = {var.name: current_value(plain.rvs_to_values[var]) for var in plain.observed_RVs}
    inputs = list(parents.values())
    at = pm.compile(
        inputs, substitute(graph, parents), 0, mode=AS_WRITTEN, on_unused_input="ignore"
    )

    def mean(draws: Draws) -> NDArray:
        total, chosen = np.zeros(()), spaced(len(next(iter(draws.values()))), MEAN_DRAWS)
        for s in chosen:
            values = (data[v.name] if v.name in data else draws[v.name][s] for v in inputs)
            total = total + at(*map(np.asarray, values, (v.dtype for v in inputs)))
        return total / len(chosen)

    return mean, has_classes
