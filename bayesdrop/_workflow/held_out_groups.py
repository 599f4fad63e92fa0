"""The groups that a fold holds out whole."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pymc as pm
from numpy.typing import NDArray

from bayesdrop._graph.entries import over
from bayesdrop._graph.mask import parameters_of
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._routes.model.population import NewGroups
from bayesdrop._routes.model.row_switches import observations
from bayesdrop._tuning.folds import Fold
from bayesdrop._workflow.new_groups import follow_groups


class HeldOutGroups:
    """Of the dims along which `bd.predict` would take new labels."""

    def __init__(self, model: pm.Model, name: str) -> None:
        self._model, self._name = model, name

    def __call__(self, fold: Fold) -> NewGroups:
        """The groups that own a test row, and no row that was fitted."""
        found = {}
        for dim, (length, owners) in self._owners.items():
            own = owners[self._name]
            own = np.broadcast_to(own, self._y.shape[: max(own.ndim, 1)])
            others = [each for name, each in owners.items() if name != self._name]
            fitted = np.concatenate([each.ravel() for each in (own[fold.train], *others)])
            is_new = np.isin(np.arange(length) + 1, np.setdiff1d(own[fold.test], fitted))
            if is_new.any() and fitted.min() >= 0:
                found[dim] = is_new
        return found

    @cached_property
    def _y(self) -> NDArray:
        return observations(self._model, self._name)

    @cached_property
    def _plain(self) -> pm.Model:
        return without_dropout(self._model)

    @cached_property
    def _owners(self) -> dict[str, tuple[int, dict[str, NDArray]]]:
        """For each dim, its length and the owner of each observed row."""
        found = {}
        for dim, labels in self._plain.coords.items():
            if labels is not None and over(self._plain, dim, parameters_of(self._plain)):
                with suppress(ValueError):  # Entries that depend on each other cannot be new.
                    rows = follow_groups(self._plain, dim, labels, labels[1:]).rows
                    found[dim] = len(labels), rows
        return found
