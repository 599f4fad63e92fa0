"""Installations unlike a developer's: without an extra, or with nowhere to write."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from packaging.requirements import Requirement

import bayesdrop as bd

PACKAGE = Path(bd.__file__).parent
PROJECT = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]


def hide(monkeypatch, library):
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("extra", ["sklearn", "bambi"])
def test_a_module_without_its_extra_names_it(extra, monkeypatch):
    hide(monkeypatch, extra)
    monkeypatch.delitem(sys.modules, f"bayesdrop.{extra}", raising=False)
    monkeypatch.delitem(vars(bd), extra, raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        getattr(bd, extra)
    assert extra in PROJECT["optional-dependencies"]


@pytest.mark.parametrize(("option", "library"), [("nuts_sampler", "numpyro"), ("backend", "jax")])
def test_a_jax_sampler_without_its_extra_names_it(option, library, monkeypatch):
    hide(monkeypatch, library)
    with pm.Model() as model:
        pm.Normal("y", bd.Dropout("w_tilde", pm.Normal("w"), 0.3), observed=[0.8, 1.3])
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[jax\]"'):
        bd.sample(model=model, **{option: library})


def test_the_bambi_extra_allows_only_a_pymc_that_can_build_hsgp():
    wanted = map(Requirement, PROJECT["optional-dependencies"]["bambi"])
    [allowed] = (each.specifier for each in wanted if each.name == "pymc")
    assert version("pymc") in allowed
    assert "6.5.1" not in allowed


@pytest.mark.compiled
def test_bambi_fits_an_hsgp_term():
    """Its dim also has commas in its name, which nutpie cannot take."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": np.linspace(-3, 3, 150), "x": rng.normal(size=150)})
    frame["y"] = np.sin(frame.t) + frame.x + 0.2 * rng.normal(size=150)
    model = bmb.Model("y ~ x + hsgp(t, m=8, c=1.5)", frame)
    short = {"draws": 100, "tune": 150, "chains": 1, "compute_convergence_checks": False}
    idata = bd.bambi.fit(model, rate=0.1, random_seed=0, quiet=True, **short)
    new = pd.DataFrame({"t": np.linspace(-2.5, 2.5, 20), "x": 0.0})
    curve = model.predict(idata, data=new, inplace=False).posterior["mu"].mean(["chain", "draw"])
    assert np.corrcoef(curve, np.sin(new.t))[0, 1] > 0.95


READ_ONLY = """
import sys, numpy as np, bayesdrop as bd
assert bd.__file__.startswith(sys.argv[1])
for module in sys.argv[2:]:
    __import__(module)
X = np.linspace(-2, 2, 20)[:, None]
print(*bd.sklearn.BayesianDropoutClassifier(0.2).fit(X, X[:, 0] > 0).predict([[-2], [2]]))
glm = bd.GLM(X, X[:, 0] > 0, family="bernoulli", rate=0.2, prior_scale=1)
drawn = glm.predict(glm.fit(100, method="laplace"), X[-1:]).predictions["y"]
print(drawn.mean().item() > 0.5)
"""


@pytest.mark.slow
def test_it_runs_where_neither_the_package_nor_the_home_can_be_written(tmp_path):
    """A file lies where each cache's folder would go, which stops even the superuser."""
    shutil.copytree(PACKAGE, tmp_path / "bayesdrop", ignore=shutil.ignore_patterns("__pycache__"))
    for source in tmp_path.rglob("*.py"):
        (source.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    kernels = [f"bayesdrop._kernel.numba.{p.stem}" for p in PACKAGE.glob("_kernel/numba/[a-z]*.py")]
    moved = ("NUMBA_", "XDG_", "PYTENSOR", "MPL")
    env = {name: value for name, value in os.environ.items() if not name.startswith(moved)}
    run = subprocess.run(
        [sys.executable, "-c", READ_ONLY, tmp_path, *kernels],
        cwd=tmp_path,
        env=env | {"HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert run.stdout.split() == ["False", "True", "True"], run.stderr
