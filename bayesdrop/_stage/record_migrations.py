"""Reading the record of a fit by an earlier release, which spread it over several attributes."""

import json
from collections.abc import Mapping
from typing import Any


def upgraded(mark: Mapping[str, Any], attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """The fields of a `FitRecord`, from a posterior's first kind of mark and its attributes."""
    nodes, drops_to_zero = None, False
    if "nodes" in mark:
        nodes = {name: _node(words) for name, words in mark["nodes"].items()}
        drops_to_zero = "values" not in mark
    if "term_rates" in attrs:  # through Bambi
        rates = json.loads(attrs["term_rates"])
        nodes = {f"{term}_tilde": {"rate": rate} for term, rate in rates.items()}
        drops_to_zero = "terms_drop_to" not in attrs
    known = {"libraries", "outlines", "values", "draw"} & mark.keys()
    return {
        "nodes": nodes,
        "fingerprint": {key: mark[key] for key in known},
        "builder": attrs.get("builder_mark"),
        "expectations": _expectations(attrs.get("expectation", "")),
        "n_masks": mark.get("n_masks") if attrs.get("method") == "nuts" else None,
        "drops_to_zero": drops_to_zero,
    }


def _node(words: str) -> dict[str, Any]:
    """From words such as "rate 0.2, gaussian noise, not rescaled"."""
    rate, *others = words.split(", ")
    rate = rate.split()[1]
    noises = [other.removesuffix(" noise") for other in others if other.endswith(" noise")]
    return {
        "rate": rate[1:] if rate.startswith("#") else float(rate),
        "noise": noises[0] if noises else "bernoulli",
        "is_rescaled": "not rescaled" not in others,
    }


def _expectations(words: str) -> dict[str, str]:
    """From "exact", which holds for every term and gets the name "", or from "y: exact, z: ..."."""
    pairs = (part.rpartition(": ") for part in words.split(", ") if part)
    return {name: how for name, _, how in pairs}
