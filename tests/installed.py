"""What `make wheel` runs in a new environment: `python installed.py EXTRA[,EXTRA...]`."""

import re
import sys
import warnings
from importlib.metadata import requires, version
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import bayesdrop as bd
from bayesdrop.exceptions import DropoutWarning

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 2))
Y = X @ [2, -1] + RNG.normal(size=100)
SHORT = {"draws": 200, "tune": 200, "chains": 1, "random_seed": 0, "progressbar": False}


def data():
    """The README's examples, whose fits are then saved and loaded."""
    names = {"__name__": "__main__"}
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    for block in re.findall(r"^```python\n(.*?)^```", readme, re.M | re.S):
        exec(block, names)
    glm, idata = names["glm"], names["idata"]
    idata.to_netcdf("idata.nc")
    xr.testing.assert_equal(xr.open_datatree("idata.nc")["posterior"], idata["posterior"])
    fit = glm.fit(method="laplace", random_seed=0)
    glm.save("glm.nc", fit)
    loaded, draws = bd.load("glm.nc")
    xr.testing.assert_equal(loaded.predict(draws, random_seed=0), glm.predict(fit, random_seed=0))
    assert loaded.loo(draws).elpd == glm.loo(fit).elpd


def sklearn():
    assert bd.sklearn.BayesianDropoutClassifier().fit(X, Y > 0).score(X, Y > 0) > 0.75


def bambi():
    import bambi as bmb

    frame = pd.DataFrame({"y": Y, "x": X[:, 0], "t": X[:, 1]})
    model = bmb.Model("y ~ x + hsgp(t, m=5, c=1.5)", frame)
    idata = bd.bambi.fit(model, 0.1, compute_convergence_checks=False, **SHORT)
    assert idata.posterior["x"].mean() > 1


def dask():
    import dask.dataframe as dd

    frame = pd.DataFrame(X, columns=["a", "b"])
    fits = (bd.GLM(x, Y, rate=0.1).fit(random_seed=0) for x in (frame, dd.from_pandas(frame, 2)))
    xr.testing.assert_allclose(*(fit.posterior["w"] for fit in fits))


def jax():
    glm = bd.GLM(X, Y > 0, family="bernoulli", rate=0.1)
    idata = glm.fit(method="nuts", nuts_sampler="numpyro", **SHORT)
    assert idata.posterior["w"][..., 0].mean() > 0.5


if __name__ == "__main__":
    assert Path(bd.__file__).is_relative_to(sys.prefix), f"Not the wheel: {bd.__file__}"
    warnings.simplefilter("error", DropoutWarning)
    extras = sys.argv[1].split(",")
    for extra in extras:
        globals()[extra]()
    used = (
        line
        for line in requires("bayesdrop")
        if re.search(rf"^[^;]*$|({'|'.join(extras)}).$", line)
    )
    names = sorted({re.match(r"[\w-]+", line)[0] for line in used})
    print("Passed with", ", ".join(f"{name} {version(name)}" for name in names))
