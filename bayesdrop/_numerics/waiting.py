"""Long waits, which say what they are for and which Ctrl-C ends."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from traceback import walk_stack
from types import FrameType

_QUIET_SECONDS, _RETRY_SECONDS = 3.0, 0.02
_is_announcing = ContextVar("is_announcing", default=False)


@contextmanager
def announcing(is_wanted: bool) -> Iterator[None]:
    """Whether the waits in this context speak. Outside any, they are silent."""
    token = _is_announcing.set(is_wanted)
    try:
        yield
    finally:
        _is_announcing.reset(token)


@contextmanager
def waiting(doing: str, *, only_in: str = "") -> Iterator[None]:
    """If this context lasts a few seconds, say once on standard error what it is `doing`.

    Around another library's call that does several things, `only_in` names the one meant: some
    function whose name begins so must be running.
    """
    worker, is_over = threading.get_ident(), threading.Event()

    def watch() -> None:
        while not is_over.wait(_QUIET_SECONDS):
            stack = walk_stack(sys._current_frames()[worker])
            if any(frame.f_code.co_name.startswith(only_in) for frame, _ in stack):
                print(f"{doing}...", file=sys.stderr, flush=True)
                return

    watcher = threading.Thread(target=watch, daemon=True)
    if _is_announcing.get():
        watcher.start()
    try:
        with _unswallowed_interrupts():
            yield
    finally:
        is_over.set()
        if watcher.is_alive():
            watcher.join()


@contextmanager
def held_interrupts() -> Iterator[None]:
    """Ctrl-C takes effect as this context ends, for code that would swallow it or keep a lock."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


@contextmanager
def _unswallowed_interrupts() -> Iterator[None]:
    """A handler that the user has set stays in charge."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _interrupt_when_safe)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _interrupt_when_safe(number: int, frame: FrameType | None) -> None:
    """Python discards an exception raised in a finaliser, or in one of LLVM's callbacks.

    A callback is just where it would land, as the first Python to run after LLVM's long silence.
    """
    for each, _ in walk_stack(frame):
        module = each.f_globals.get("__name__") or ""
        if each.f_code.co_name == "__del__" or module.startswith(("llvmlite.binding", "weakref")):
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main).start()
            return
    raise KeyboardInterrupt
