"""Every per-row argument stays with its row, however Dask orders the rows."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import bayesdrop as bd
from bayesdrop.sklearn import BayesianDropoutRegressor
from tests.builders.data import draws_of

pytestmark = pytest.mark.filterwarnings("ignore:method='laplace' approximates")

FEATURES = ["a", "b", "kind"]


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(120, 3)).round(), columns=["a", "b", "offset"])
    data["y"] = 2 * data.a - data.b + data.offset + rng.normal(size=120)
    data["kind"], data["key"] = rng.choice(["u", "v"], 120), rng.integers(12, size=120)
    with dask.config.set({"dataframe.shuffle.method": "disk"}):
        yield data


def scramble(part):
    return part.sample(frac=1, random_state=np.random.default_rng())


REORDERINGS = {
    "shuffle": lambda frame: frame.shuffle("key"),
    "merge": lambda frame: frame.merge(
        dd.from_pandas(pd.DataFrame({"key": range(12)}), 3), on="key", broadcast=False
    ),
    "set_index": lambda frame: frame.set_index("key"),
    "sort_values": lambda frame: frame.sort_values("key"),
    "every time": lambda frame: frame.map_partitions(scramble),
}


def build(data, **options):
    return bd.GLM(data[FEATURES], data["y"], offset=data["offset"], **{"rate": 0.2} | options)


@pytest.mark.parametrize("how", REORDERINGS)
def test_a_reordered_frame_gives_the_in_memory_fit(data, how):
    glm, lazy = build(data), build(REORDERINGS[how](dd.from_pandas(data, 3)))
    expected, found = (model.fit(20, chains=1, random_seed=0) for model in (glm, lazy))
    np.testing.assert_allclose(draws_of(found), draws_of(expected), atol=1e-8)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Pareto")
@pytest.mark.parametrize("how", ["shuffle", "every time"])
def test_predictions_carry_the_index_and_scores_stay_with_their_rows(data, how):
    frame = REORDERINGS[how](dd.from_pandas(data, 3))
    glm, lazy = build(data, rate="cv"), build(frame, rate="cv")
    pd.testing.assert_frame_equal(lazy.rate_selection.table, glm.rate_selection.table)
    idata, lazy_idata = (model.fit(200, chains=1, random_seed=0) for model in (glm, lazy))
    expected = glm.predict(idata).posterior_predictive["mu"]
    new = lazy.predict(lazy_idata, frame[FEATURES], offset=frame["offset"]).predictions
    for found in (new, lazy.predict(lazy_idata).posterior_predictive):
        np.testing.assert_allclose(found["mu"].sortby("index"), expected, atol=1e-8)
    assert lazy.loo(lazy_idata).elpd == pytest.approx(glm.loo(idata).elpd)


def test_an_estimator_gathers_x_and_y_together(data):
    frame = dd.from_pandas(data, 3).shuffle("key")
    expected, found = (
        BayesianDropoutRegressor(0.2).fit(rows[["a", "b"]], rows["y"], rows["key"])
        for rows in (data, frame)
    )
    np.testing.assert_allclose(found.coef_, expected.coef_)
    with pytest.raises(ValueError, match=r"cannot be paired.*persist"):
        found.score(frame[["a", "b"]], frame["y"])


def test_a_series_is_one_column_and_a_scalar_serves_every_row(data):
    frame = dd.from_pandas(data, 3).shuffle("key")
    expected = bd.GLM(data["a"], data["y"], offset=11, rate=0).fit(5, random_seed=0)
    for offset in (frame["key"].max(), np.array(11)):
        found = bd.GLM(frame["a"], frame["y"], offset=offset, rate=0).fit(5, random_seed=0)
        np.testing.assert_allclose(draws_of(found, "intercept"), draws_of(expected, "intercept"))


def test_rows_that_cannot_be_paired_are_refused(data):
    frame = dd.from_pandas(data, 3)
    shuffled, scrambled = frame.shuffle("key"), frame.map_partitions(scramble)
    for X, y in [
        (shuffled[FEATURES], data["y"]),
        (shuffled[FEATURES], frame["y"]),
        (data[FEATURES], shuffled["y"]),
        (shuffled[["a", "b"]].to_dask_array(), shuffled["y"].to_dask_array()),
        (scrambled[FEATURES], data["y"]),
    ]:
        with pytest.raises(ValueError, match=r"cannot be paired.*persist"):
            bd.GLM(X, y, rate=0)
    with pytest.raises(ValueError, match=r"other rows.*persist"):
        build(scrambled.clear_divisions().repartition(npartitions=6))
    kept = shuffled.persist()
    bd.GLM(kept[FEATURES], kept["y"].compute(), rate=0)


@pytest.mark.parametrize("method", ["disk", "tasks"])
@pytest.mark.parametrize("sort", ["sort_values", "set_index"])
def test_a_sorted_frame_is_not_paired_with_a_separate_y(data, sort, method):
    with dask.config.set({"dataframe.shuffle.method": method}):
        frame = getattr(dd.from_pandas(data, 3), sort)("key")
        y = data.sort_values("key")["y"]
        for held in (y, y.to_numpy(), dd.from_pandas(y, 3, sort=False)):
            for fit in (bd.GLM, BayesianDropoutRegressor().fit):
                with pytest.raises(ValueError, match=r"cannot be paired.*persist"):
                    fit(frame[FEATURES], held)
        found, expected = (build(rows).fit(5, random_seed=0) for rows in (frame, data))
    np.testing.assert_allclose(draws_of(found), draws_of(expected), atol=1e-8)


def test_a_frame_that_dask_sorted_by_its_index_is_not_paired_by_position(data):
    data = data[::-1]
    with pytest.raises(ValueError, match="same index labels in different orders"):
        bd.GLM(dd.from_pandas(data[FEATURES], 3), data["y"])


def test_predictions_that_could_not_be_told_apart_are_refused(data):
    glm, frame = bd.GLM(data[FEATURES], data["y"], rate=0), dd.from_pandas(data, 3).set_index("key")
    with pytest.raises(ValueError, match=r"no unique index.*persist"):
        glm.predict(glm.fit(5), frame[FEATURES])
    assert glm.predict(glm.fit(5), frame.persist()[FEATURES]).predictions.sizes["obs"] == 120


@pytest.mark.parametrize("name", ["chunks", "to_delayed", "drop_null", "dictionary"])
def test_a_column_may_have_the_name_of_an_attribute(data, name):
    expected = bd.GLM(data[FEATURES], data["y"], rate=0.2).fit(5, random_seed=0)
    X, y = data[FEATURES].rename(columns={"a": name}), data[["y"]].rename(columns={"y": name})
    for held in ((X, y), (dd.from_pandas(X, 3), dd.from_pandas(y, 3))):
        found = bd.GLM(*held, rate=0.2).fit(5, random_seed=0)
        np.testing.assert_allclose(draws_of(found), draws_of(expected), atol=1e-8)
