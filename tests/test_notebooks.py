import os
import re
from itertools import pairwise

import matplotlib.pyplot as plt
import nbformat
import pytest

from notebooks.execute import FOLDER, NOTEBOOKS, client_for, main
from notebooks.slider import slider
from tests.conftest import COMPILING

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
DEBRIS = re.compile(
    r"Warning\b|\x1b\[|\r|[━█]|Output\(\)"  # warnings and progress bars
    r"|(?<![\w/.<])/(home|Users|root|work|tmp|opt|usr)/|[A-Z]:\\\\?Users|site-packages"  # paths
    r"| at 0x[0-9a-f]+>"  # an object shown by mistake
)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def faults(notebook):
    for output in outputs(notebook):
        data = output.get("data", {})
        if output.output_type == "error" or output.get("name") == "stderr":
            yield output
        texts = [] if any(kind.startswith("image/") for kind in data) else data.values()
        yield from filter(DEBRIS.search, [output.get("text", ""), *texts])


def test_index_links_every_notebook():
    links = re.findall(r"\]\((\w+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert links == [path.name for path in NOTEBOOKS]


def test_the_class_fills_its_time_with_sections_that_exist():
    text = (FOLDER / "README.md").read_text(encoding="utf-8")
    steps = re.findall(r"^\| (\d+)–(\d+) \| ?(\d*) \| ?(.*?) \|", text, re.MULTILINE)
    assert (steps[0][0], steps[-1][1]) == ("0", "90")
    assert all(before[1] == after[0] for before, after in pairwise(steps))
    for *_, number, section in (step for step in steps if step[2]):
        cells = nbformat.read(NOTEBOOKS[int(number) - 1], as_version=4).cells
        assert any(f"## {section}" in cell.source.splitlines() for cell in cells), section


def test_a_slider_holds_every_frame_and_shows_the_first():
    def draw(value):
        return plt.figure(figsize=(1, 1), facecolor=str(value))

    before, html = plt.get_fignums(), slider("rate", draw, [0, 0.1, 0.5]).data
    images, styles = zip(*re.findall(r'<img src="(.+?)".*?style="(.*?)"', html), strict=True)
    assert len(set(images)) == 3
    assert styles == ("", "display: none", "display: none")
    assert 'max="2"' in html
    assert plt.get_fignums() == before


@pytest.mark.parametrize(
    "text", ["UserWarning: no", "Sampling ━━━━ 10%", "in /home/me/x.py", "<Legend at 0x7f00>"]
)
def test_debris_is_recognised(text):
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("stream", text=text)])
    assert list(faults(nbformat.v4.new_notebook(cells=[cell]))) == [text]


@each_notebook
def test_committed_outputs_are_complete_and_clean(path):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not any(cell.metadata for cell in notebook.cells)
    assert list(faults(notebook)) == []
    assert figures(notebook) >= 2
    for cell in (cell for cell in code if "model_to_graphviz" in cell.source):
        assert any("image/svg+xml" in output.get("data", {}) for output in cell.outputs)
    assert path.stat().st_size < 500_000


@pytest.fixture(scope="module")
def client():
    """One kernel for all, since a new one spends a quarter of a minute on imports and numba."""
    env = os.environ | {"BAYESDROP_QUICK": "1", "PYTENSOR_FLAGS": COMPILING}
    del env["MPLBACKEND"]  # The kernel's own backend shows the figures.
    client = client_for(nbformat.v4.new_notebook())
    with client.setup_kernel(env=env):
        yield client


@pytest.mark.slow
@each_notebook
@pytest.mark.long
def test_runs_at_a_small_size(path, client):
    client.nb = notebook = nbformat.read(path, as_version=4)
    committed = figures(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    for index, cell in enumerate(notebook.cells):
        client.execute_cell(cell, index)
    assert figures(notebook) == committed


def test_an_unknown_name_is_refused():
    with pytest.raises(SystemExit, match="No notebook starts with 'radon'"):
        main(["radon"])
