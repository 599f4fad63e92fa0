"""Dask collections give the in-memory fit, on a local cluster, without being gathered."""

import threading
import time

import dask
import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import bayesdrop as bd
from bayesdrop._builders.data import partitions
from bayesdrop.exceptions import UnsupportedModelError
from tests.builders.data import EXACT_FAMILIES, design_of, draws_of, frame, table

pytestmark = pytest.mark.filterwarnings("ignore:method='laplace' approximates")

WORKER_MEMORY = 700e6


@pytest.fixture
def in_process():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def client():
    settings = {"threads_per_worker": 1, "memory_limit": WORKER_MEMORY, "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, host="127.0.0.1", **settings) as cluster,
        Client(cluster) as client,
    ):
        yield client


def fitted(X, y, family="normal", **arguments):
    glm = bd.GLM(X, y, family=family, **{"rate": 0.3} | arguments)
    method = "conjugate" if family == "normal" else "laplace"
    return glm, glm.fit(10, method=method, random_seed=0)


@pytest.fixture(autouse=True)
def few_pareto_draws(monkeypatch):
    monkeypatch.setattr(
        "bayesdrop._regression.drawing.laplace_draws.pareto_draws", lambda *sizes: 30
    )


@pytest.mark.parametrize("family", EXACT_FAMILIES)
def test_an_array_gives_the_in_memory_fit(family, in_process):
    X, y, arguments = table(family, rows=90)
    _, expected = fitted(X, y, family, **arguments)
    _, found = fitted(da.from_array(X, (40, 2)), da.from_array(y, 25), family, **arguments)
    np.testing.assert_allclose(draws_of(found), draws_of(expected), atol=1e-5)


@pytest.mark.slow
def test_a_frame_gives_the_in_memory_rate_fit_and_predictions(in_process):
    X, y, _ = frame(rows=90)
    order = np.argsort(X.colour.to_numpy())  # No partition holds every level.
    X, y = X.iloc[order].reset_index(drop=True), y[order]
    parts = [X[:20], X[:0], X[20:70], X[70:]]
    lazy = dd.from_delayed([dask.delayed(part) for part in parts], meta=X[:0])
    (glm, idata), (lazy_glm, lazy_idata) = (fitted(data, y, rate="cv") for data in (X, lazy))
    pd.testing.assert_frame_equal(lazy_glm.rate_selection.table, glm.rate_selection.table)
    found, expected = lazy_glm.predict(lazy_idata, lazy), glm.predict(idata, X)
    np.testing.assert_allclose(found.predictions["mu"], expected.predictions["mu"], atol=1e-6)
    with pytest.raises(UnsupportedModelError, match="would gather"):
        lazy_glm.fit(method="nuts")
    with pytest.raises(ValueError, match="cannot be saved"):
        lazy_glm.save("unused.nc", lazy_idata)


@pytest.mark.slow
def test_folds_choose_the_same_rate_over_partitions(in_process):
    X, y, _ = table("poisson", rows=90)
    found, expected = (
        bd.GLM(x, y, family="poisson", cv=2, rates=[0, 0.2]) for x in (da.from_array(X, (50, 3)), X)
    )
    pd.testing.assert_frame_equal(found.rate_selection.table, expected.rate_selection.table)


def test_the_median_of_many_rows_is_a_samples(in_process, monkeypatch):
    monkeypatch.setattr(partitions, "_MOST_SAMPLED_ROWS", 400)
    X, y, _ = table(rows=4000)
    X = np.sort(X, axis=0)
    glm, found = fitted(da.from_array(X, (1000, 3)), y)
    centre = design_of(glm).center
    assert 0 < np.abs(centre - np.median(X, axis=0)).max() < 4 * 1.25 / np.sqrt(400)
    np.testing.assert_allclose(draws_of(found), draws_of(fitted(X, y, center=centre)[1]))


@pytest.mark.slow
def test_laplace_and_folds_run_on_a_cluster(client):
    X, y, _ = table("poisson")
    found, expected = (fitted(x, y, "poisson")[1] for x in (da.from_array(X, (15, 3)), X))
    np.testing.assert_allclose(draws_of(found), draws_of(expected), atol=1e-5)
    with joblib.parallel_config("dask"):
        spread = bd.GLM(X, y, family="poisson", prior_scale=1, n_jobs=2)
    local = bd.GLM(X, y, family="poisson", prior_scale=1)
    pd.testing.assert_frame_equal(spread.rate_selection.table, local.rate_selection.table)


@pytest.mark.slow
@pytest.mark.parametrize("merged", [False, True])
def test_rows_stay_paired_after_a_shuffle_between_workers(client, merged):
    X, y, _ = table()
    data = pd.DataFrame(X).rename(columns=str).assign(y=y, key=np.arange(len(y)) % 7)
    lazy, keys = dd.from_pandas(data, 3), dd.from_pandas(pd.DataFrame({"key": range(7)}), 3)
    lazy = lazy.merge(keys, on="key", broadcast=False) if merged else lazy.shuffle("key")
    found = fitted(lazy[["0", "1", "2"]], lazy["y"])[1]
    np.testing.assert_allclose(draws_of(found), draws_of(fitted(X, y)[1]), atol=1e-8)
    with pytest.raises(ValueError, match="cannot be paired"):
        bd.GLM(lazy[["0", "1", "2"]], y)


@pytest.mark.filterwarnings("ignore:Sending large graph")  # y is in memory.
@pytest.mark.slow
@pytest.mark.long
def test_a_fit_larger_than_the_workers_survives_losing_one(client, monkeypatch):
    monkeypatch.setattr(partitions, "_MOST_SAMPLED_ROWS", 10_000)
    X = da.random.default_rng(0).random((1_800_000, 100), chunks=(20_000, 100))
    assert X.nbytes > 2 * WORKER_MEMORY
    y = (2 * X[:, 0] - X[:, 1]).compute() + np.random.default_rng(1).normal(size=len(X))
    victim, lost = next(iter(client.nthreads())), threading.Event()

    def lose_a_busy_worker():
        while not client.processing().get(victim):
            time.sleep(0.01)
        client.restart_workers([victim])
        lost.set()

    saboteur = threading.Thread(target=lose_a_busy_worker, daemon=True)
    saboteur.start()
    glm = bd.GLM(X, y, rate=0.5)  # This takes every pass over X.
    w = draws_of(glm.fit(100, random_seed=0))
    assert lost.wait(60)
    assert victim not in client.nthreads()
    # With independent columns, dropout shrinks each coefficient by the factor 1 − rate.
    np.testing.assert_allclose(w.mean(axis=0), np.r_[1, -0.5, np.zeros(98)], atol=0.01)
