import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import models
from bayesdrop._inference import mcmc
from models import demo

FOLDER = Path(models.__file__).parent
INDEX = (FOLDER / "README.md").read_text(encoding="utf-8")
CLAIMS = dict(re.findall(r"^\| \[(\w+)\]\(.* \| (\w+) \|$", INDEX, re.MULTILINE))
# Short chains of these take less time than compiling, and other tests compile their exact forms.
INTERPRETED = {"linear", "logistic", "ordinal", "robust", "survival", "varying_slopes"}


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
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in INTERPRETED else pytest.mark.compiled) for n in models.NAMES],
)
@pytest.mark.long
def test_script_samples_by_the_expectation_in_the_index(name, capsys):
    posterior = runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")["idata"].posterior
    assert posterior.attrs.get("expectation", "none") == CLAIMS[name]
    for variable, draws in posterior.data_vars.items():
        assert np.isfinite(draws).all()
        assert (draws.std("draw") > 0).any(), variable
    assert "r_hat" in capsys.readouterr().out


@pytest.mark.parametrize(("gap", "outcome"), [(-0.5, "wins"), (0.5, "loses"), (0.01, "ties")])
def test_demo_judges_dropout_against_the_best_peer(gap, outcome):
    ours = 2 + gap + np.linspace(-1, 1, 50)
    losses = pd.DataFrame({"tuned L2": 3.0, "tuned L1": 2.0, demo.OURS: ours})
    assert demo.verdict(losses, 0.3) == f"Dropout {outcome}, at rate 0.3"


@pytest.mark.parametrize("statistic", ["mean", "sd"])
def test_demo_would_report_draws_that_differ(statistic):
    nuts = pd.DataFrame({"mean": [0.0], "sd": 1.0, "mcse_mean": 0.02, "mcse_sd": 0.02})
    ours = nuts.assign(**{statistic: nuts[statistic] + 0.2})
    assert "DIFFER" in demo.agreement({demo.BY_US: ours, demo.BY_NUTS: nuts})


@pytest.mark.slow
@pytest.mark.compiled
def test_demo_shows_what_the_readme_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main()
    printed = capsys.readouterr().out
    for verdict in ("Dropout wins", "Dropout turned off: it ties", "The draws agree with NUTS"):
        assert verdict in printed
    assert (tmp_path / demo.PLOT).read_bytes().startswith(b"\x89PNG")
