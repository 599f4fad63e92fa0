"""Reading ``groups=``: one factor or several, in training and in prediction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._builders.data.containers import has
from bayesdrop._builders.data.values import Label, as_vector, factorise
from bayesdrop.exceptions import _warn

ONLY_FACTOR = "group"


def split_factors(groups: Any, known: list[str] | None = None) -> dict[str, Any]:
    """Each factor's labels by its name. For a prediction, those of the `known` factors."""
    if groups is None:
        return {}
    is_dict = isinstance(groups, Mapping)
    keys = list(groups if is_dict else _column_names(groups))
    by_name = {str(key): key for key in keys}
    if len(by_name) < len(keys):
        raise ValueError("Two factors of groups have the same name. Rename one.")
    if is_dict and not keys:
        raise ValueError("groups holds no factor. Give a dict of names and labels, or None.")
    if not is_dict and len(keys) < 2 and known in (None, [ONLY_FACTOR]):
        return {ONLY_FACTOR: groups}
    if not keys and known and len(known) == 1:
        return {known[0]: groups}
    if missing := [name for name in known or [] if name not in by_name]:
        raise ValueError(
            f"groups lacks the factor {missing[0]!r}. Pass a dict or a frame that has {known}; "
            "where a row's group is unknown, give None as its label."
        )
    return {name: groups[by_name[name]] for name in known or by_name}


def _column_names(groups: Any) -> Any:
    if len(getattr(groups, "shape", ())) != 2:
        return ()
    is_arrow = has(groups, "column_names")  # whose `columns` are the values
    return groups.column_names if is_arrow else getattr(groups, "columns", ())


def title(factor: str) -> str:
    return "groups" if factor == ONLY_FACTOR else f"groups[{factor!r}]"


def check_names(factors: list[str], others: list[Any]) -> None:
    """A factor's name is a dim, and starts the names of variables. `others` have shapes too."""
    taken = {"chain", "draw", "obs", "y", "w_tilde", "w_tilde_mask"}
    taken |= {name for part in others for k, dims in part.shapes().items() for name in (k, *dims)}
    endings = ("effect", "sd", "effect_tilde", "effect_tilde_mask")
    taken |= {f"{factor}_{ending}" for factor in factors for ending in endings}
    for name in factors:
        if name in taken or not name or "/" in name or "::" in name:
            raise ValueError(
                f"A factor of groups cannot be named {name!r}: the name is empty, holds '/' or "
                "'::', or is one that the model uses. Rename it."
            )


def place_groups(groups: Any, rows: int, known: list[Label], name: str = "groups") -> NDArray:
    """Each row's index among the `known` labels; new groups are numbered on from those.

    Rows with the same new label share a group. A row without a label has a group of its own.
    """
    places, labels = factorise(as_vector(groups, name, rows, gaps=True), name, known)
    new, missing = labels[len(known) :], places < 0
    if new and isinstance(new[0], str) != isinstance(known[0], str):
        raise ValueError(
            f"{name} holds labels such as {new[0]!r}, but the model was built on labels such "
            f"as {known[0]!r}. Convert them, or every group would count as new."
        )
    if new and np.all(places[~missing] >= len(known)):
        _warn(
            f"The model knows none of these {name}, such as {new[0]!r}, so each is drawn from "
            f"the population. If they are not all new, spell them like its own: {known[:3]}."
        )
    return np.where(missing, len(labels) - 1 + np.cumsum(missing), places)
