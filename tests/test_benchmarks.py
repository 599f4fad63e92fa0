"""The benchmarks are too slow to run here, but they share helpers, which must still exist."""

import pkgutil
from importlib import import_module

import pytest

import benchmarks

NAMES = [each.name for each in pkgutil.iter_modules(benchmarks.__path__) if each.name != "__main__"]


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_imports_and_says_what_it_measures(name):
    assert import_module(f"benchmarks.{name}").__doc__
