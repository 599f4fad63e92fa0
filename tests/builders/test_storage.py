"""Saving and loading."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import bayesdrop as bd
from bayesdrop._families.family import FAMILIES
from tests.builders.data import draws_of, frame, table

pytestmark = pytest.mark.filterwarnings("ignore:method='laplace' approximates")

# Written once, by release 0.1.0. Never regenerate it: every release must open it as it is.
VERSION_1 = Path(__file__).parent / "glm-version-1.nc"


def odd_names():
    X, y, _ = frame()
    X = X.set_axis(["größe", "a/b", "$x$", "flag"], axis=1)
    return X.replace({"$x$": {"blue": "$\\beta$", "red": "röt/2"}}), y


@pytest.fixture
def saved(tmp_path):
    glm = bd.GLM(*odd_names())
    idata = glm.fit(20, random_seed=0)
    glm.save(tmp_path / "model.nc", idata)
    return glm, idata, tmp_path / "model.nc"


@pytest.mark.slow
def test_a_new_process_predicts_the_same(saved):
    glm, idata, path = saved
    X = odd_names()[0][:5]
    code = (
        "import json, sys, pandas as pd, bayesdrop as bd\n"
        "glm, idata = bd.load(sys.argv[1])\n"
        "drawn = glm.predict(idata, pd.DataFrame(json.loads(sys.argv[2])), random_seed=1)\n"
        "print(json.dumps(drawn.predictions['y'].values.tolist()))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, path, json.dumps(X.to_dict("list"))]
    )
    expected = glm.predict(idata, X, random_seed=1).predictions["y"]
    np.testing.assert_allclose(json.loads(output), expected, rtol=1e-10)


def test_names_draws_and_the_choice_of_rate_survive(saved):
    glm, idata, path = saved
    loaded, draws = bd.load(path)
    xr.testing.assert_equal(draws, idata)
    assert {"größe", "a/b", "$x$[röt/2]", "$x$[$\\beta$]"} < set(draws.posterior["feature"].values)
    assert draws.posterior.attrs["method"] == "conjugate"
    pd.testing.assert_frame_equal(loaded.rate_selection.table, glm.rate_selection.table)
    loaded.save(path, draws)
    assert bd.load(path)[0].rate == glm.rate


@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_model_fits_and_predicts_as_the_original(family, tmp_path):
    X, y, arguments = table(family)
    if family == "categorical":
        y = np.array(["a", "b/c", "ü", "$"])[y]
    else:
        arguments["offset"] = X[:, 2] / 2
    glm = bd.GLM(sparse.csr_array(X), y, family=family, rate=0.2, prior_scale=2, **arguments)
    how = {"method": "laplace", "expectation": "gaussian", "random_seed": 0}
    idata = glm.fit(15, **how)
    glm.save(tmp_path / "model.nc", idata)
    loaded, draws = bd.load(tmp_path / "model.nc")
    assert loaded.classes == glm.classes
    xr.testing.assert_equal(loaded.predict(draws, random_seed=0), glm.predict(idata, random_seed=0))
    if family in ("normal", "binomial"):
        np.testing.assert_array_equal(draws_of(loaded.fit(15, **how)), draws_of(idata))


def test_the_version_1_file_opens():
    glm, idata = bd.load(VERSION_1)
    X = pd.DataFrame({"größe": [2.0], "a/b": ["$y$"]})
    mu = draws_of(glm.predict(idata, X), "mu", "predictions")[:, 0]
    assert list(idata.posterior["feature"].values) == ["größe", "a/b[$x$]", "a/b[$y$]"]
    np.testing.assert_allclose(mu, draws_of(idata, "intercept") + draws_of(idata) @ [2, 0, 1])
    assert glm.rate == glm.rate_selection.rate
    # The stored draws were made from the stored data and prior, so a refit must agree with them.
    refit, stored = draws_of(glm.fit(2000, random_seed=0)), draws_of(idata)
    error = refit.std(axis=0) / np.sqrt(len(stored))
    assert np.all(np.abs(refit.mean(axis=0) - stored.mean(axis=0)) < 4 * error)


@pytest.mark.parametrize("kept", [0, 0.0001, 0.5, 0.99])
def test_a_truncated_file_is_called_so(saved, kept):
    path = saved[2]
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        bd.load(path)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy", "text", "draws alone"])
def test_another_programs_file_is_called_so(saved, engine):
    _, idata, path = saved
    if engine == "text":
        path.write_text("a,b\n1,2\n")
    elif engine == "draws alone":
        idata.to_netcdf(path)
    else:
        xr.Dataset({"rain": ("day", [1.0, 2.0])}).to_netcdf(path, engine=engine)
    with pytest.raises(ValueError, match="not written by bayesdrop"):
        bd.load(path)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("format_version", 5, "version 5, newer"),
        ("kind", "os", "lacks"),
        ("settings", "{}", "damaged"),
    ],
)
def test_a_file_that_this_release_cannot_read_says_why(saved, attribute, value, message):
    with h5netcdf.File(saved[2], "a") as file:
        file["bayesdrop"].attrs[attribute] = value
    with pytest.raises(ValueError, match=message):
        bd.load(saved[2])


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    glm, idata, path = saved
    before = path.read_bytes()

    def fill_the_disk(tree, target, **options):
        Path(target).write_bytes(b"half a file")
        raise OSError("No space left on device")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        glm.save(path, idata)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


class Swallowing:
    """Python discards what a finaliser raises, and h5py runs many."""

    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_ends_a_save_and_leaves_the_old_file(tmp_path, monkeypatch):
    glm = bd.GLM(*table()[:2], rate=0.1)
    glm.save(tmp_path / "fit.nc", glm.fit(10))
    old, write = (tmp_path / "fit.nc").read_bytes(), xr.DataTree.to_netcdf

    def interrupted(*arguments, **options):
        Swallowing()
        write(*arguments, **options)

    monkeypatch.setattr(xr.DataTree, "to_netcdf", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    with pytest.raises(KeyboardInterrupt):
        glm.save(tmp_path / "fit.nc", glm.fit(20))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
