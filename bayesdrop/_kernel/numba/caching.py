"""numba's disk cache, wherever there is a folder to keep it in."""

from collections.abc import Callable
from typing import Any


def cached(compiler: Callable[..., Any], *signature: Any, **options: Any) -> Callable[..., Any]:
    """numba's `njit` or `cfunc` as a decorator. With nowhere to write, each process compiles."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return compiler(*signature, cache=True, **options)(function)
        except RuntimeError:  # numba has no way to ask first. Any other fault will come again.
            return compiler(*signature, **options)(function)

    return decorate
