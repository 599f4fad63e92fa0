"""One thread at a time in PyMC.

PyTensor's flags, BLAS's thread limits, log levels and warning filters belong to the process, and
PyMC changes each for a while and then puts back what it found. Two threads that overlap put back
each other's changes.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

_lock = RLock()


@contextmanager
def own_turn() -> Iterator[None]:
    """A context, or a decorator, that waits for other threads to finish theirs."""
    with _lock:
        yield


def _forget_other_threads() -> None:
    global _lock
    _lock = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
