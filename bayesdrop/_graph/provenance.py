"""What a model carries of where it came from, which its graph cannot show."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bayesdrop._stage.record import NodeSetting


@dataclass(frozen=True)
class Provenance:
    builder: str | None = None  # the digest of the builder that made it
    has_seen_rows: bool = False  # Its prior was fitted to y.
    removed_nodes: Mapping[str, NodeSetting] = field(default_factory=dict)


def provenance_of(model: Any) -> Provenance:
    return getattr(model, "_provenance", Provenance())


def set_provenance(model: Any, provenance: Provenance) -> None:
    model._provenance = provenance
