"""Reading what a user asks of the search: a setting to start from, and what is left to choose."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesdrop._builders.data.reading import Data
from bayesdrop._builders.data.weights import kept_folds
from bayesdrop._kernel.laws import read_rates
from bayesdrop._numerics.arguments import check_choice
from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.choose import Request
from bayesdrop._tuning.folds import Fold, group_folds, is_count, read_folds
from bayesdrop._tuning.rule import CLEARLY, read_caution
from bayesdrop._tuning.search import RATES
from bayesdrop.exceptions import _warn


def read_request(
    setting: Any,
    rate: Any,
    rates: Any,
    prior: str,
    prior_scale: Any,
    caution: Any,
    group_rate: Any = 0.0,
    factors: Sequence[str] = (),
) -> Request:
    by_block = {None: rate} | _by_factor(group_rate, factors)
    # People read the posterior of a search that they never asked for, so that one is more wary.
    cautions = {block: read_caution(caution, 1.0 if block else CLEARLY) for block in by_block}
    check_choice("prior", prior, ("auto", "normal", "sparse"))
    if setting is not None:
        if not isinstance(setting, Setting):
            raise TypeError(f"setting must be a bd.Setting, such as glm.setting; got {setting!r}.")
        is_plain = rate == "cv" and prior == "auto" and not any(list(by_block.values())[1:])
        if not (is_plain and rates is None and prior_scale is None):
            raise ValueError(
                "setting= holds the rates and the prior, so it cannot be given with rate, rates, "
                "group_rate, prior or prior_scale. To change one, use dataclasses.replace(setting)."
            )
        _by_factor(dict(setting.group_rates), factors, "setting")
        return Request(setting)
    start = Setting(prior="sparse" if prior == "sparse" else "normal", prior_scale=prior_scale)
    grid = RATES if rates is None else read_rates(rates)
    grids: dict[str | None, Sequence[float]] = {}
    for block, value in by_block.items():
        if not isinstance(value, str):
            start = start.with_rate(block, value)
        elif value == "cv":
            grids[block] = grid if block is None else RATES
        else:
            rule = "must be 'cv', or the probability of dropping, in [0, 1)"
            raise ValueError(f"`{'group_' * bool(block)}rate` {rule}; got {value!r}.")
    if rates is not None and None not in grids:
        _warn(f"`rates` has no effect with rate={rate!r}: it is the grid that rate='cv' searches.")
    tunes = prior_scale is None and (None in grids or prior == "sparse")
    return Request(start, grids, cautions, tunes, tunes and prior == "auto")


def _by_factor(group_rate: Any, factors: Sequence[str], name: str = "group_rate") -> dict[Any, Any]:
    """A dict leaves the factors that it does not name at 0."""
    if not isinstance(group_rate, dict):
        if not factors and (isinstance(group_rate, str) or Setting(rate=group_rate).rate):
            raise ValueError("group_rate needs groups: one label for each row of X.")
        return dict.fromkeys(factors, group_rate)
    given = {str(factor): rate for factor, rate in group_rate.items()}
    if unknown := [factor for factor in given if factor not in factors]:
        cure = f"the factors are {list(factors)}" if factors else "that needs groups"
        raise ValueError(f"{name} names {unknown[0]!r}, but {cure}.")
    return {factor: given.get(factor, 0.0) for factor in factors}


def read_cv(cv: Any, data: Data, y: Any) -> list[Fold] | int | None:
    """A GLM's. A splitter is shown `y`, and the groups if there is one factor."""
    by_name = {factor.name: factor.values for factor in data.predictor.factors}
    only = next(iter(by_name.values())) if len(by_name) == 1 else None
    if isinstance(cv, str):
        if not by_name:
            raise ValueError(f"cv={cv!r} holds out whole groups, so it needs groups=.")
        if (groups := by_name.get(cv, only if cv == "groups" else None)) is None:
            choices = list(by_name) if only is None else ["groups"]
            raise ValueError(
                f"cv={cv!r} does not say whose groups to hold out. Use one of {choices}."
            )
        return group_folds(groups)
    # Fixed positions, as in scikit-learn's ``PredefinedSplit``, count the rows of weight 0 too.
    is_fixed = hasattr(cv, "test_fold") or (np.iterable(cv) and not hasattr(cv, "split"))
    if is_fixed and data.kept is not None:
        return kept_folds(read_folds(cv, len(data.kept)), data.kept)
    if cv is None or is_count(cv, len(y)):
        return cv
    return read_folds(cv, len(y), y=y, groups=only, must_use_groups=False)
