"""Graphs are interpreted, which beats waiting for numba unless one is called thousands of times.

Mark a test
- `slow` if it takes over a second before it runs any graph. `make quick` leaves it out.
- `long` if it takes over half a minute in all. Only `make long` runs it.
- `compiled` if it runs long chains, or checks compiled code. It gets the users' default, in which
  small fits are still interpreted, unless it has `always=True`.
"""

import gc
import os
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "Agg")
# Compiling makes millions of objects. Collecting them, and recording where each graph node was
# made, take about a tenth of a fit's profile under the defaults.
gc.set_threshold(100_000)
# Given a C++ compiler, PyTensor spends seconds on it for each Op inside an interpreted graph.
_FLAGS = "traceback__limit=0,cxx=," + os.environ.get("PYTENSOR_FLAGS", "")
# For a few thousand calls Python beats waiting for numba, so tests must ask for a compiled graph.
os.environ["PYTENSOR_FLAGS"] = f"{_FLAGS},mode=FAST_COMPILE"
COMPILING = f"{_FLAGS},mode=Mode"  # PyTensor's default, for other processes

_COMPILES = "runs a graph"


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out the tests marked slow or compiled, and skip any other that runs a graph",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = {item for item in items if {"slow", "compiled"} & item.keywords.keys()}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session", autouse=True)
def _no_graphs_when_quick(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("quick"):
            patch.setattr(
                "pytensor.compile.maker.FunctionMaker.__init__",
                lambda *_, **__: pytest.skip(_COMPILES),
            )
        yield


# test function -> whether each of its cases so far was skipped for compiling
_COMPILED = defaultdict(list)


def pytest_runtest_logreport(report):
    if report.when == "call":
        is_compiling = report.skipped and _COMPILES in report.longrepr[2]
        _COMPILED[report.nodeid.partition("[")[0]].append(is_compiling)


def pytest_runtest_setup(item):
    """Building models only to skip them would take a third of the quick run."""
    if _COMPILED[item.nodeid.partition("[")[0]][:2] == [True, True]:
        pytest.skip(f"each of its first cases {_COMPILES}")


def compiling():
    """A context for a shared fixture, which is set up before any test's mark takes effect."""
    import pytensor

    return pytensor.config.change_flags(mode="Mode")


@pytest.fixture(autouse=True)
def _compiled_when_marked(request, monkeypatch):
    if mark := request.node.get_closest_marker("compiled"):
        # Under the default mode small fits are still interpreted, and under a named one none is.
        monkeypatch.setattr(
            "pytensor.config.mode", "NUMBA" if mark.kwargs.get("always") else "Mode"
        )
        monkeypatch.setenv("PYTENSOR_FLAGS", COMPILING)


@pytest.fixture
def _brief_pareto_check(monkeypatch):
    """Most of a small GLM's Laplace fit is its Pareto k, which most tests do not read."""
    monkeypatch.setattr("bayesdrop._regression.drawing.laplace_draws.pareto_draws", lambda *_: 30)


@pytest.fixture
def _quadrature_from_seven_terms(monkeypatch):
    """So that the quadrature meets rows whose masks an oracle can quickly enumerate."""
    monkeypatch.setattr("bayesdrop._graph.expectations.rowwise.row_density._FEW_ROWS", 0)


@pytest.fixture
def data_dir():
    """The folder of evaluation data that no package ships."""
    if not os.environ.get("BAYESDROP_DATA"):
        pytest.skip("set BAYESDROP_DATA to the folder of evaluation data")
    return Path(os.environ["BAYESDROP_DATA"])


@pytest.fixture
def chosen_method(monkeypatch):
    """`bd.sample`, with NUTS and the step only saying that they were chosen."""
    from xarray import Dataset, DataTree

    import bayesdrop as bd

    for name in ("nuts", "step"):
        result = DataTree.from_dict({"posterior": Dataset(attrs={"method": name})})
        monkeypatch.setattr(f"bayesdrop._inference.sample.run_{name}", lambda *_, r=result: r)
    return lambda **options: bd.sample(**options).posterior.attrs["method"]
