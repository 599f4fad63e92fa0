"""Exact Bayesian dropout for PyMC models."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayesdrop._graph.node import Dropout as Dropout

__version__ = version("bayesdrop")

# Names load on first use, so that the scikit-learn estimators start without PyMC.
_HOMES = {
    "Dropout": "_graph.node",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in ("bambi", "exceptions", "sklearn"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
