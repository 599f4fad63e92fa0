"""The groups that a fold holds out whole, drawn as `bd.predict` draws new ones."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._graph.entries import over
from bayesdrop._graph.mark import nodes_of
from bayesdrop._graph.mask import parameters_of
from bayesdrop._graph.model_edits import without_dropout
from bayesdrop._tuning.folds import Fold
from bayesdrop._workflow.calibration import Calibration, Draws, HeldOut, as_arrays
from bayesdrop._workflow.model_stage import ModelStage
from bayesdrop._workflow.new_groups import (
    NewGroups,
    Widths,
    can_widen,
    follow_groups,
    with_new_groups,
)
from bayesdrop._workflow.row_switches import observations
from bayesdrop._workflow.widening import find_width, thinned_effects


class HeldOutGroups:
    """Of the dims along which `bd.predict` would take new labels."""

    def __init__(self, model: pm.Model, stage: ModelStage, name: str) -> None:
        self._model, self._stage, self._name = model, stage, name
        self._thinned = {dim: thinned_effects(model, dim, nodes_of(model)) for dim in model.coords}

    def held_out(self, draws: Draws, fold: Fold, calibration: Calibration) -> HeldOut:
        """The test rows, with their new groups' spread corrected on the training rows."""
        is_corrected = any(self._thinned.values()) or calibration.spread != 1
        if not (new := self._new(fold) if is_corrected else {}):
            return self._stage.held_out(draws, self._name, fold.test)
        calibrated = self._labelled(calibration.applied(draws))
        observed, widths = {self._name: self._y}, dict[str, float]()
        for dim in new:
            if names := self._thinned[dim]:
                width = find_width(self._plain, calibrated, observed, dim, names, fold.train)
                widths |= {name: max(width, widths.get(name, 1)) for name in names}
        part = self._redrawn(draws, fold, new, widths)
        if calibration.spread == 1:
            return part
        # The predictor's spread is scaled, but not that of the population.
        typical = {name: 0.0 for name in draws if can_widen(self._plain[name])}
        return part._replace(predictor=self._redrawn(draws, fold, new, typical).predictor)

    def _redrawn(self, draws: Draws, fold: Fold, new: NewGroups, widths: Widths) -> HeldOut:
        if any(width != 1 for width in widths.values()):
            rng = np.random.default_rng(0)
            draws = as_arrays(with_new_groups(self._labelled(draws), self._plain, new, widths, rng))
        return self._stage.held_out(draws, self._name, fold.test)

    def _new(self, fold: Fold) -> NewGroups:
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

    def _labelled(self, draws: Draws) -> xr.Dataset:
        def dims(name: str) -> list[str]:
            own = self._model.named_vars_to_dims.get(name) or [None] * self._model[name].ndim
            return ["chain", "draw", *(dim or f"{name} {k}" for k, dim in enumerate(own))]

        return xr.Dataset({name: (dims(name), values[None]) for name, values in draws.items()})
