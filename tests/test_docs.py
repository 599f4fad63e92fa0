"""The code in the README, the manual and the docstrings runs as printed."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import matplotlib.pyplot as plt
import pymc as pm
import pytest
from scipy import special, stats

import bayesdrop as bd
from bayesdrop._families.family import FAMILIES
from tests.oracles import expectation, rows_and_gradient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [
    *(f"bayesdrop:{name}" for name in bd.__all__),
    *(f"bayesdrop.bambi:{name}" for name in bd.bambi.__all__),
    *(f"bayesdrop.sklearn:BayesianDropout{kind}" for kind in ("Regressor", "Classifier")),
]
# These run chains or refits. For the others, compiling would take longer than interpreting.
COMPILED = {"README.md", "bambi.md", "groups.md", "inference.md", "workflow.md"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    return namespace


def marks_of(name):
    marks = [pytest.mark.compiled] if name in COMPILED else []
    # ArviZ rightly flags the outliers of `sleepstudy`, and that page says that it does.
    flagged = pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
    return marks + [flagged] * (name == "workflow.md")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=marks_of(page.name)) for page in filter(blocks, PAGES)],
)
def test_a_page_runs_without_error_or_warning(page):
    assert len(run(page)) > 2


@pytest.mark.slow  # doctest would report the skip of `--quick` as a failure.
@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_holds_and_is_in_the_reference(name):
    module, attribute = name.split(":")
    found = doctest.DocTestFinder().find(getattr(import_module(module), attribute), globs={})
    assert any(test.examples for test in found)
    assert not any(doctest.DocTestRunner().run(test).failed for test in found)
    assert f"::: {module}.{attribute}\n" in (ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_the_family_that_the_manual_adds_is_exact(monkeypatch):
    monkeypatch.setitem(FAMILIES, "geometric", run(ROOT / "docs/extending.md")["geometric"])
    with pm.Model():
        pm.Geometric("y", pm.math.sigmoid(bd.Dropout("t", pm.Flat("w"), 0.3)), observed=4)
        row, _ = rows_and_gradient(bd.average_masks(expectation="exact"), {"w": 0.8})
    wanted = expectation(lambda z: stats.geom.logpmf(4, special.expit(0.8 * z[0])), [0.3])
    assert row == pytest.approx(wanted, abs=1e-6)
