"""What a fit records of itself, so that its draws are used with their own model and calibration.

The record is JSON in two attributes of the posterior, and so survives saving, slicing and thinning.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayesdrop._stage.calibration import Calibration, Shift
from bayesdrop._stage.record_migrations import upgraded

_MARK, _CALIBRATION = "model_mark", "calibration"
_VERSION = 2


@dataclass(frozen=True)
class NodeSetting:
    """How one node drops."""

    rate: float | str = 0.0  # or the digest of its entries' rates, if they differ
    noise: str = "bernoulli"
    is_rescaled: bool = True

    def __str__(self) -> str:
        words = f"rates #{self.rate}" if isinstance(self.rate, str) else f"rate {self.rate:.9g}"
        if self.noise != NodeSetting.noise:
            words += f", {self.noise} noise"
        return words if self.is_rescaled else f"{words}, not rescaled"


@dataclass(frozen=True)
class Fingerprint:
    """Each observed variable in outline, and by its log density at one draw."""

    libraries: str = ""  # whose graphs the outlines describe
    outlines: Mapping[str, str] = field(default_factory=dict)
    values: Mapping[str, list[float] | None] | None = None
    draw: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FitRecord:
    """Draws from elsewhere, such as those of `pm.sample`, have all the defaults."""

    nodes: Mapping[str, NodeSetting] | None = None
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    builder: str | None = None  # its digest, as "version:part-part"
    expectations: Mapping[str, str] = field(default_factory=dict)  # by density term
    n_masks: int | None = None  # of the Sobol masks, if the whole fit kept to them
    drops_to_zero: bool = False  # An early release took 0 for a centre that was not given.
    calibration: Calibration | None = None

    @classmethod
    def of(cls, idata: xr.DataTree | xr.Dataset) -> Self:
        posterior = idata["posterior"] if isinstance(idata, xr.DataTree) else idata
        fields = json.loads(posterior.attrs.get(_MARK, "{}"))
        if fields.pop("version", 1) != _VERSION:
            fields = upgraded(fields, posterior.attrs)
        if fields["nodes"] is not None:
            fields["nodes"] = {name: NodeSetting(**node) for name, node in fields["nodes"].items()}
        fields["fingerprint"] = Fingerprint(**fields["fingerprint"])
        return cls(**fields, calibration=_read_calibration(posterior))

    def keep_in(self, idata: xr.DataTree) -> None:
        posterior = idata["posterior"]
        fields = asdict(replace(self, calibration=None))
        del fields["calibration"]
        posterior.attrs[_MARK] = json.dumps(fields | {"version": _VERSION})
        if self.calibration is not None:
            posterior.attrs[_CALIBRATION] = _written(self.calibration, posterior)

    def is_builders(self, digest: str | None) -> bool | None:
        """Whether these are the draws of the builder with this digest.

        None if either lacks one, or their versions differ. A part that one lacks is not compared.
        """
        if self.builder is None or digest is None:
            return None
        if self.builder.rpartition(":")[0] != digest.rpartition(":")[0]:
            return None
        parts = zip(self.builder.split("-"), digest.split("-"), strict=False)
        return all(own == other for own, other in parts)


def amend_record(idata: xr.DataTree, **fields: Any) -> None:
    replace(FitRecord.of(idata), **fields).keep_in(idata)


def _written(calibration: Calibration, posterior: Any) -> str:
    fields = asdict(calibration)
    fields["shifts"] = {name: shift._asdict() for name, shift in calibration.shifts.items()}
    fields["moves"] = {
        name: _labelled(move, posterior.get(name)) for name, move in calibration.moves.items()
    }
    return json.dumps(fields | {"version": _VERSION}, default=lambda array: array.tolist())


def _read_calibration(posterior: Any) -> Calibration | None:
    fields = json.loads(posterior.attrs.get(_CALIBRATION, "{}"))
    if fields.pop("version", 1) != _VERSION:  # It has no gain, and so is found again.
        return None
    fields["shifts"] = {name: Shift(**shift) for name, shift in fields["shifts"].items()}
    fields["moves"] = {
        name: _in_order(move, posterior.get(name)) for name, move in fields["moves"].items()
    }
    fields["spread_variables"] = tuple(fields["spread_variables"])
    return Calibration(**fields)


def _labelled(move: Any, draws: Any) -> Any:
    """A number if every entry moves alike. Otherwise with labels, as draws may be reordered."""
    if np.ptp(move) == 0:
        return float(np.ravel(move)[0])
    dims = [] if draws is None else [dim for dim in draws.dims if dim not in ("chain", "draw")]
    return {"values": move, "labels": {dim: list(map(str, draws[dim].values)) for dim in dims}}


def _in_order(move: Any, draws: Any) -> Any:
    if not isinstance(move, dict):
        return move
    values, labels = np.array(move["values"]), move["labels"]
    if draws is None or set(draws.dims) != {"chain", "draw", *labels}:
        return values
    for axis, (dim, known) in enumerate(labels.items()):
        own, fitted = list(map(str, draws[dim].values)), pd.Index(known)
        if fitted.is_unique and set(own) <= set(known):
            values = values.take(fitted.get_indexer(own), axis)
    return values.transpose([list(labels).index(dim) for dim in draws.dims if dim in labels])
