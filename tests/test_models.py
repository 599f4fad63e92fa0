import re
import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayesdrop as bd
import models
from models import demo
from tests.oracles import all_masks, interpreted

FOLDER = Path(models.__file__).parent
INDEX = (FOLDER / "README.md").read_text(encoding="utf-8")
CLAIMS = dict(re.findall(r"^\| \[(\w+)\]\(.* \| (\w+) \|$", INDEX, re.MULTILINE))


@pytest.fixture
def _short_chains(monkeypatch):
    short = {"draws": 50, "tune": 150, "chains": 2, "cores": 1, "progressbar": False}
    sample, select_rate, plain = bd.sample, bd.select_rate, pm.sample
    monkeypatch.setattr(bd, "sample", lambda *_, **options: sample(**options | short))
    monkeypatch.setattr(bd, "select_rate", lambda *a, **options: select_rate(*a, **options | short))
    monkeypatch.setattr(pm, "sample", lambda **options: plain(**options | short))


def test_index_lists_every_model_with_its_graph():
    files = {path.stem for path in FOLDER.glob("*.py")} - {"__init__", "demo", "draw_graphs"}
    assert files == set(models.NAMES) == set(CLAIMS)
    for name in models.NAMES:
        assert f"(graphs/{name}.svg)" in INDEX
        assert "_tilde_mask" in (FOLDER / "graphs" / f"{name}.svg").read_text(encoding="utf-8")


@pytest.mark.usefixtures("_short_chains")
@pytest.mark.parametrize("name", models.NAMES)
@pytest.mark.compiled
@pytest.mark.filterwarnings("ignore::bayesdrop.exceptions.ConvergenceWarning")  # of short chains
@pytest.mark.long
def test_script_samples_by_the_expectation_in_the_index(name, capsys):
    posterior = runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")["idata"].posterior
    assert posterior.attrs.get("expectation", "none") == CLAIMS[name]
    for variable, draws in posterior.data_vars.items():
        assert np.isfinite(draws).all()
        assert (draws.std("draw") > 0).any(), variable
    assert "r_hat" in capsys.readouterr().out


def few(name, *kept):
    """The rows of a model's data whose labels are among the first so many of each column."""
    columns = [column.reset_index(drop=True) for column in import_module(f"models.{name}").load()]
    is_kept = np.ones(len(columns[0]), bool)
    for column, count in zip(columns, kept, strict=False):
        is_kept &= column.isin(column[is_kept].unique()[:count])
    return [column[is_kept] for column in columns]


SMALL = {
    "factor_analysis": lambda: few("factor_analysis", 4, 3),
    "matrix_factorisation": lambda: few("matrix_factorisation", 4, 3),
    "item_response": lambda: few("item_response", 3, 3),
    "autoregression": lambda: import_module("models.autoregression").load(lags=4),
    "nested_groups": lambda: [
        pd.Series(v)
        for v in (list("AAABBB"), list("ppqrss"), [0, 1, 0, 1, 0, 1], [0.3, 1.2, -1, 0.4, 2, 2.5])
    ],
}


@pytest.mark.parametrize("name", SMALL)
def test_a_small_version_matches_enumeration(name):
    model = import_module(f"models.{name}").build(*SMALL[name]())
    averaged, learned = bd.average_masks(model), bd.learn_masks(model)
    assert averaged.expectations == {"y": "exact"}
    rng = np.random.default_rng(0)
    point = {k: rng.normal(0, 0.5, v.shape) for k, v in averaged.initial_point().items()}
    masks = [rv for rv in model.free_RVs if rv.name.endswith("_mask")]
    rates = [np.broadcast_to(rv.owner.inputs[2].eval(), rv.shape.eval()) for rv in masks]
    given, total = interpreted(learned, learned.observedlogp), 0.0
    for row, chance in zip(*all_masks(np.concatenate(rates)), strict=True):
        parts = np.split(row.astype(int), np.cumsum([len(each) for each in rates])[:-1])
        total += chance * given(point | {rv.name: m for rv, m in zip(masks, parts, strict=True)})
    assert interpreted(averaged, averaged.observedlogp)(point) == pytest.approx(total, rel=1e-6)


@pytest.mark.filterwarnings("ignore::bayesdrop.exceptions.ConvergenceWarning")  # of short chains
def test_a_new_pupil_is_nearer_to_a_seen_school_than_to_a_new_one():
    module = import_module("models.nested_groups")
    school, pupil, year, y = module.load(4)
    y = y + 3 * (school == school.iloc[0])
    with module.build(school, pupil, year, y) as model:
        idata = bd.sample(100, tune=150, chains=2, random_seed=0, progressbar=False)
        coords = {"school": ["new", model.coords["school"][0]], "pupil": ["a", "b"]}
        rows = {"school_of_pupil": [1, 0], "pupil_of_row": [0, 1], "year": [0.5, 0.5]}
        new = bd.predict(idata, data=rows, coords=coords, random_seed=0).predictions["y"]
    in_seen, in_new = np.concatenate(new.values).T
    assert in_seen.mean() == pytest.approx(y[school == school.iloc[0]].mean(), abs=0.5)
    assert in_new.mean() < in_seen.mean() - 1
    assert in_new.std() > in_seen.std()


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
