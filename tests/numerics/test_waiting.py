import signal
import threading

import pytest
from numba import njit
from numba.core.codegen import JITCodeLibrary

from bayesdrop._numerics.waiting import announcing, waiting


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("bayesdrop._numerics.waiting._QUIET_SECONDS", 0.01)


def pause(seconds=0.3):
    threading.Event().wait(seconds)


@pytest.mark.parametrize(
    ("is_wanted", "only_in", "said"),
    [(True, "", "Idling...\n"), (True, "pause", "Idling...\n"), (True, "nap", ""), (False, "", "")],
)
def test_a_wait_speaks_once_if_wanted(capsys, is_wanted, only_in, said):
    threads = threading.active_count()
    with announcing(is_wanted), waiting("Idling", only_in=only_in):
        pause()
    assert capsys.readouterr().err == said
    assert threading.active_count() == threads


def test_a_short_wait_is_silent(capsys, monkeypatch):
    monkeypatch.setattr("bayesdrop._numerics.waiting._QUIET_SECONDS", 600)
    with announcing(True), waiting("Idling"):
        pause(0.01)
    assert not capsys.readouterr().err


@pytest.fixture
def usual_handler():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach the main thread only")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.default_int_handler
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_inside_llvms_callback_is_not_lost(usual_handler, monkeypatch):
    sent = []

    def interrupt_once(_):
        if not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        return False

    # numba reads this attribute in the callback from LLVM, and nowhere else while compiling.
    reader = property(interrupt_once, lambda *_: None)
    njit(lambda: 0)()
    monkeypatch.setattr(JITCodeLibrary, "_object_caching_enabled", reader, raising=False)

    @waiting("Compiling")
    def compile_and_go_on():
        njit(lambda x: x + 1)(1)
        for _ in range(200):
            pause(0.05)

    with pytest.raises(KeyboardInterrupt):
        compile_and_go_on()
    assert signal.getsignal(signal.SIGINT) is usual_handler


def test_the_users_own_handler_stays_in_charge(usual_handler):
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append(True))
    with waiting("Idling"):
        signal.raise_signal(signal.SIGINT)
    assert seen == [True]
