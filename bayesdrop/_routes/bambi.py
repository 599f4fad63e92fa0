"""Bambi predicts from its coefficients and effects alone, so the test stage is folded into them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr
from bambi import Model
from bambi.utils import get_aliased_name

from bayesdrop._stage.calibration import Calibration, gain_factor
from bayesdrop.exceptions import ApproximationWarning, _warn

_SAMPLE_DIMS = ("chain", "draw")


def folded(
    draws: xr.Dataset, spec: Model, calibration: Calibration, rates: Mapping[str, float]
) -> xr.Dataset:
    """`draws` are calibrated, and hold each node's values. Each term now takes those instead."""
    found = draws.copy()
    for part in spec.conditional_parameters.values():
        common = [get_aliased_name(term) for term in part.common_terms.values()]
        effects = [get_aliased_name(term) for term in part.group_specific_terms.values()]
        dropped = [name for name in (*common, *effects) if name in rates]
        for name in dropped:
            found[name] = draws[name].copy(data=draws[f"{name}_tilde"].to_numpy())
        is_centred = part.intercept_term and spec.center_predictors
        if not is_centred and set(common) & set(dropped):
            _restore_level(found, draws, spec, part)
        if dropped:
            intercept = [get_aliased_name(part.intercept_term)] if part.intercept_term else []
            _spread(found, [*intercept, *common, *effects], calibration.predictor_spread)
        for name in set(effects) & set(dropped):
            gain = calibration.new_group_gains.get(f"{name}_tilde", 0.0)
            _widen_population(found, name, gain_factor(gain, rates[name]))
        for name in effects:
            _follow_effect(found, name)
    return found.drop_vars([f"{name}_tilde" for name in rates])


def _restore_level(found: xr.Dataset, draws: xr.Dataset, spec: Model, part: Any) -> None:
    """A gain acts about the columns' means. Where Bambi left those in, it has moved the level."""
    names = [get_aliased_name(term) for term in part.common_terms.values()]
    columns = [np.reshape(term.data, (len(term.data), -1)) for term in part.common_terms.values()]
    sizes = draws.sizes["chain"], draws.sizes["draw"]
    level = np.zeros(())  # by chain, draw and output
    for name, own in zip(names, columns, strict=True):
        added = (found[name] - draws[name]).to_numpy().reshape(*sizes, own.shape[1], -1)
        level = level + np.einsum("j,cdjk->cdk", own.mean(axis=0), added)
    if part.intercept_term:
        name = get_aliased_name(part.intercept_term)
        found[name] = found[name] - level.reshape(found[name].shape)
    elif thresholds := spec.marginal_parameters.get("threshold"):
        name = thresholds.alias or thresholds.name
        found[name] = found[name] + level
    else:
        ones = _ones_from(np.hstack(columns))
        ends = np.cumsum([own.shape[1] for own in columns])
        for name, own in zip(names, np.split(ones, ends[:-1]), strict=True):
            step = np.einsum("j,cdk->cdjk", own, level)
            found[name] = found[name] - step.reshape(found[name].shape)


def _ones_from(design: np.ndarray) -> np.ndarray:
    """The coefficients whose predictor is nearest to 1 in every row."""
    ones = np.linalg.lstsq(design, np.ones(len(design)))[0]
    has_means = np.any(np.abs(design.mean(axis=0)) > 0.01 * design.std(axis=0))
    if has_means and not np.allclose(design @ ones, 1):
        _warn(
            "The formula has no intercept, so `posterior` holds the calibrated predictions only as "
            "nearly as its columns allow. Add an intercept, or pass noise='posterior'.",
            ApproximationWarning,
        )
    return ones


def _spread(found: xr.Dataset, names: Collection[str], spread: float) -> None:
    for name in names if spread != 1 else ():
        mean = found[name].mean(_SAMPLE_DIMS)
        found[name] = (found[name] - mean) * spread + mean


def _widen_population(found: xr.Dataset, effect: str, factor: float) -> None:
    if (sd := f"{effect}_sigma") in found:
        found[sd] = found[sd] * factor


def _follow_effect(found: xr.Dataset, effect: str) -> None:
    """A non-centred effect is its z times its sd."""
    if {f"{effect}_offset", f"{effect}_sigma"} <= set(found):
        found[f"{effect}_offset"] = found[effect] / found[f"{effect}_sigma"]
