"""The warnings and errors that bayesdrop raises, for use in filters and ``except`` clauses."""

import contextlib
import os
import warnings

__all__ = [
    "ApproximationWarning",
    "ConvergenceWarning",
    "DropoutWarning",
    "UnaveragedMaskError",
    "UnsupportedModelError",
]


class DropoutWarning(UserWarning):
    """Base class of every warning from bayesdrop."""


class ApproximationWarning(DropoutWarning):
    """A result approximates the dropout posterior where an exact one might be expected."""


class ConvergenceWarning(DropoutWarning):
    """An optimiser, a variational fit or a sampler's tuning stopped short of its goal."""


class UnsupportedModelError(ValueError):
    """The method or expectation asked for does not apply to a variable of the model."""


class UnaveragedMaskError(RuntimeError):
    """PyMC asked for the density of a dropout mask, which would let the data teach it."""


def _warn(message: str, category: type[Warning] = DropoutWarning) -> None:
    """Warn from the caller's own line, however deep in the package the cause lies."""
    decorators = contextlib.__file__.removesuffix(".py")
    skipped = os.path.dirname(__file__) + os.sep, decorators
    warnings.warn(message, category, skip_file_prefixes=skipped)
