import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import models
from bayesdrop._inference import mcmc
from models import demo, logistic, sparse_text

FOLDER = Path(models.__file__).parent
INDEX = (FOLDER / "README.md").read_text(encoding="utf-8")
CLAIMS = dict(re.findall(r"^\| \[(\w+)\]\(.* \| (\w+) \|$", INDEX, re.MULTILINE))


@pytest.fixture
def _short_chains(monkeypatch):
    sample, interruptibly = pm.sample, mcmc.sample_interruptibly
    short = {"draws": 50, "tune": 150, "chains": 1, "cores": 1, "progressbar": False}
    monkeypatch.setattr(pm, "sample", lambda **options: sample(**options | short))
    # bd.sample must know too, or it takes the short chains for an interrupt.
    monkeypatch.setattr(
        mcmc, "sample_interruptibly", lambda model, options: interruptibly(model, options | short)
    )


def test_index_lists_every_model_with_its_graph():
    files = {path.stem for path in FOLDER.glob("*.py")} - {"__init__", "demo", "draw_graphs"}
    assert files == set(models.NAMES) == set(CLAIMS)
    for name in models.NAMES:
        assert f"(graphs/{name}.svg)" in INDEX
        assert "_tilde_mask" in (FOLDER / "graphs" / f"{name}.svg").read_text(encoding="utf-8")


@pytest.mark.usefixtures("_short_chains")
@pytest.mark.parametrize("name", models.NAMES)
def test_script_samples_by_the_expectation_in_the_index(name, capsys):
    posterior = runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")["idata"].posterior
    assert posterior.attrs.get("expectation", "none") == CLAIMS[name]
    for variable, draws in posterior.data_vars.items():
        assert np.isfinite(draws).all()
        assert (draws.std("draw") > 0).any(), variable
    assert "r_hat" in capsys.readouterr().out


def test_held_out_rows_are_apart_from_the_training_rows():
    (X, _), (X_test, _) = logistic.load(), logistic.load(held_out=True)
    assert X.index.intersection(X_test.index).empty
    np.testing.assert_allclose(X.mean(), 0, atol=1e-12)
    assert list(sparse_text.load(50)[2]) == list(sparse_text.load(50, held_out=True)[2])


@pytest.mark.parametrize(
    ("gap", "outcome"), [(-1, "dropout wins"), (1, "dropout loses"), (0.01, "no clear difference")]
)
def test_demo_says_who_won(gap, outcome):
    losses = pd.DataFrame({"ridge": 2.0, "rate 0.1": 2 + gap + np.linspace(-1, 1, 50)})
    assert demo.verdict("Error", losses, "ridge").endswith(outcome)


@pytest.mark.usefixtures("_short_chains")
def test_demo_beats_guessing_and_writes_its_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main(n_junk=5, n_words=200)
    scores = re.findall(r"held-out rows: .* (0\.\d{4}), .* (0\.\d{4})", capsys.readouterr().out)
    *tumours, reviews = np.array(scores, float)
    assert np.shape(tumours) == (2, 2)
    assert np.max(tumours) < np.log(2) / 2
    assert (reviews < sparse_text.load(held_out=True)[1].var()).all()
    assert (tmp_path / demo.PLOT).read_bytes().startswith(b"\x89PNG")
