"""Bringing the contents of an older file up to date, in place, one version at a time.

Version 3 has no `floors` and no `gaps`, and its draws hold the builder's mark as `builder_mark`.
Version 2 also has no `setting`. One is made from the keys `rate`, `scale`, `prior_scale`, `prior`
and `noise`, each factor's `rate`, and the variable `relative`, each feature's multiple of `scale`.
Version 1 also has no weights, and holds one factor at most, in `groups`, `group_labels` and
`group_rate`. Its one search is in `rate_selection`, and its `mark` may be absent.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import FAMILIES


def _from_version_1(settings: dict[str, Any], arrays: dict[str, NDArray]) -> None:
    """It had one factor at most, and the scores of one search."""
    labels, rate = settings.pop("group_labels", None), settings.pop("group_rate", 0.0)
    settings["factors"] = [{"name": "group", "labels": labels, "rate": rate}] if labels else []
    if "groups" in arrays:
        arrays["groups_0"] = arrays.pop("groups")
    table = settings.pop("rate_selection", None)
    settings["selections"] = {"feature": table} if table else {}


def _from_version_2(settings: dict[str, Any], arrays: dict[str, NDArray]) -> None:
    """Its rates and prior lay among the data. It keeps the priors that it was fitted with."""
    settings |= {"never_drop": settings.get("never_drop", []), "sigma_floor": 1e-3}
    group_rates = {factor["name"]: factor.pop("rate") for factor in settings["factors"]}
    if "network" in settings:
        return
    default = 10.0 if FAMILIES[settings["family"]].conjugate else 2.5
    given, prior = settings.get("prior_scale"), settings.get("prior", "normal")
    width = 1.0 if given else settings.get("scale", default) / default
    relative = arrays.pop("relative", None)
    widths = width * (np.ones(len(arrays["scale"])) if relative is None else relative)
    rates = np.full(len(widths), settings["rate"], float)
    rates[settings["never_drop"]] = 0.0
    sizes = [len(factor["labels"]) for factor in settings["factors"]]
    arrays["widths"] = np.r_[1.0, widths, np.ones(sum(sizes))]
    arrays["rates"] = np.r_[rates, np.repeat(list(group_rates.values()), sizes)]
    arrays["one_row"] = np.minimum(arrays.get("weights", np.ones(len(arrays["y"]))), 1.0)
    own_units = relative is not None and prior != "sparse"
    settings["default_scale"] = default
    settings["setting"] = {
        "rate": settings["rate"],
        "group_rates": group_rates,
        "prior": prior,
        "width": np.sqrt(np.mean(widths**2)) if own_units else width,
        "sparse_width": width if prior == "sparse" else 1.0,
        "own_units": own_units,
        "prior_scale": given,
        "noise": settings.get("noise") or 1.0,
    }


def _from_version_3(settings: dict[str, Any], arrays: dict[str, NDArray]) -> None:
    """Its Student-t priors had no floors, and any weights were taken for counts."""
    settings |= {"floors": {}, "are_counts": True}


MIGRATIONS = (_from_version_1, _from_version_2, _from_version_3)
