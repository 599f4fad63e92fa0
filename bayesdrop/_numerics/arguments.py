"""Checks of the kinds of argument that many calls share. Each error names the argument."""

from collections.abc import Collection
from numbers import Integral
from typing import Any


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_n_masks(value: Any, minimum: int = 2) -> None:
    if check_count("n_masks", value, minimum).bit_count() > 1:
        raise ValueError(f"n_masks must be a power of two, such as 256, not {value!r}.")
