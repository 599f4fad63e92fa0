"""What a `GLM` holds, and what it derives from that."""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._builders import glm_draws
from bayesdrop._builders.base import Builder, State
from bayesdrop._builders.mark import ATTRIBUTE, make_mark
from bayesdrop._inference.results import (
    Seed,
    as_generator,
    make_result,
)
from bayesdrop._regression.conjugate import Conjugate, Linear
from bayesdrop._regression.problem import Problem, Setting
from bayesdrop._workflow.rate_selection import RateSelection
from bayesdrop.exceptions import ApproximationWarning, UnsupportedModelError, _warn


class GLMState(Builder):
    _kind = "GLM"
    _group_rate: float
    _prior_scale: float | None
    _setting: Setting
    _selection: RateSelection | None

    _trials = property(lambda self: self._data.inputs.trials)
    _offset = property(lambda self: self._data.inputs.offset)
    _groups = property(lambda self: self._data.inputs.groups)
    _group_labels = property(lambda self: self._data.group_labels)

    @cached_property
    def _mark(self) -> str:  # type: ignore[override]
        settings = (
            self._family,
            *map(float, (*self._setting, self._group_rate)),
            self._prior_scale,
        )
        by_row = (self._y, self._trials, self._offset, self._groups)
        return make_mark((self._kind, self._coords, *settings), self._design, by_row)

    @cached_property
    def _problem(self) -> Problem:
        """Without the groups."""
        rows = len(self._y)
        offset = np.zeros(rows) if self._offset is None else self._offset
        classes = len(self._classes or []) if self._family != "bernoulli" else 0
        return Problem(
            self._design,
            self._family,
            self._y,
            np.ones(rows),
            offset,
            self._trials,
            classes,
            self._prior_scale,
        )

    @cached_property
    def _flat(self) -> Problem:
        """With the groups as further columns, whose prior sd is a constant."""
        if self._groups is None:
            return self._problem
        count = len(self._group_labels)
        design = self._design.with_groups(self._groups, count)
        return replace(self._problem, design=design, groups=count, group_rate=self._group_rate)

    @cached_property
    def _linear(self) -> Linear:
        return Linear(self._flat)

    @cached_property
    def _conjugate(self) -> Conjugate:
        return Conjugate(self._linear, self._setting)

    @cached_property
    def _coords(self) -> dict[str, Any]:
        coords: dict[str, Any] = {"feature": self._features.names}
        classes = self._classes or []
        if self._family == "categorical":
            coords["class"] = classes
        if self._family == "ordinal":
            coords["cutpoint"] = [f"{low}|{high}" for low, high in pairwise(classes)]
            coords["gap"] = classes[1:-1]
        return coords | ({"group": self._group_labels} if self._group_labels else {})

    def _fit_directly(
        self, method: str, expectation: str, count: int, chains: int, random_seed: Seed
    ) -> xr.DataTree:
        problem, rng = self._problem, as_generator(random_seed)
        gaussian = expectation == "gaussian" and self._family != "normal"
        if self._family == "categorical" and self._setting.rate and not gaussian:
            gaussian = True
            reason = "The categorical likelihood of 'y' has no exact expectation"
            if expectation == "exact":
                raise UnsupportedModelError(f"{reason}. Use expectation='gaussian' or 'auto'.")
            _warn(
                f"{reason}, so Laplace's method used the Gaussian approximation. method='step' "
                "corrects it; expectation='gaussian' accepts it.",
                ApproximationWarning,
            )
        attrs: dict[str, Any] = {}
        if method == "conjugate":
            variables = glm_draws.conjugate_variables(problem, self._conjugate, count, rng)
        elif self._family == "normal":
            variables, attrs = glm_draws.normal_laplace_variables(
                problem, self._conjugate, count, rng
            )
        else:
            variables, attrs = glm_draws.laplace_variables(
                problem, self._setting, gaussian, count, rng
            )
        return make_result(
            variables,
            chains=chains,
            method=method,
            expectation="gaussian" if gaussian else "exact",
            observed_data={"y": problem.observed},
            dims=glm_draws.variable_dims(self._family, grouped=False) | {"y": ["obs"]},
            coords=self._coords,
            attrs=attrs | {ATTRIBUTE: self._mark},
        )

    def _noise_factor(self, variables: glm_draws.Variables) -> float:
        sigma = variables["sigma"]
        if self._groups is None:
            fit = self._conjugate
        else:
            group_scale = float(np.mean(variables["group_sd"] / sigma))
            fit = Conjugate(self._linear, self._setting._replace(group_scale=group_scale))
        return float(np.sqrt(fit.calibrated_variance() / np.mean(sigma**2)))

    def _state(self) -> State:
        table = None if self._selection is None else self._selection.table.reset_index()
        settings = {
            "rate": self._setting.rate,
            "scale": self._setting.scale,
            "prior_scale": self._prior_scale,
            "group_rate": self._group_rate,
            "group_labels": self._group_labels,
            "rate_selection": None if table is None else table.to_dict("list"),
        }
        arrays = {"trials": self._trials, "offset": self._offset, "groups": self._groups}
        return settings, {name: values for name, values in arrays.items() if values is not None}

    def _restore(self, settings: dict[str, Any], arrays: dict[str, NDArray]) -> None:
        self._setting = Setting(settings["rate"], settings["scale"])
        self._prior_scale, self._group_rate = settings["prior_scale"], settings["group_rate"]
        table = settings["rate_selection"]
        self._selection = table and RateSelection(pd.DataFrame(table).set_index("rate"))
