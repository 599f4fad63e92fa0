"""Imports that only an optional extra provides."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """An import in this block that finds no module says which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This needs the extra bayesdrop[{extra}]: in a clone of bayesdrop, run "
            f'`pip install ".[{extra}]"`.',
            name=error.name,
        ) from error
