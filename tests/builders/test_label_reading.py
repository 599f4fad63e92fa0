"""Groups, levels and classes have one reader: large ids, space, blanks and case."""

from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from sklearn.model_selection import LeaveOneGroupOut

import bayesdrop as bd
from bayesdrop._builders.data.reading import read_inputs, read_training
from bayesdrop._families.family import FAMILIES
from bayesdrop.exceptions import DropoutWarning
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from tests.builders.data import draws_of, table

NORMAL, CATEGORICAL = FAMILIES["normal"], FAMILIES["categorical"]
X, NOISE, _ = table()
CODES = np.arange(40) % 4
Y = 10 * CODES + NOISE
IDS = [2**53 + k for k in range(4)]
UNSIGNED = [1, *(2**63 + k for k in range(3))]
HUGE = [-1, *(10**30 + k for k in range(3))]


def _masked(ids):
    return np.ma.masked_equal([0 if value is None else value for value in ids], 0)


HOLDERS = {
    "Int64": (IDS, lambda ids: pd.Series(ids, dtype="Int64")),
    "extension array": (IDS, lambda ids: pd.array(ids, "Int64")),
    "index": (IDS, lambda ids: pd.Index(ids, "Int64")),
    "frame": (IDS, lambda ids: pd.DataFrame({"id": pd.array(ids, "Int64")})),
    "arrow-backed": (IDS, lambda ids: pd.Series(ids, dtype="int64[pyarrow]")),
    "categorical": (IDS, lambda ids: pd.Categorical(ids, IDS)),
    "list with NaN": (IDS, lambda ids: [value or np.nan for value in ids]),
    "masked": (IDS, _masked),
    "polars": (IDS, pl.Series),
    "arrow": (IDS, pa.array),
    "dictionary": (IDS, lambda ids: pa.array(ids).dictionary_encode()),
    "dask": (IDS, lambda ids: dd.from_pandas(pd.Series(ids, dtype="Int64"), 2)),
    "UInt64": (UNSIGNED, lambda ids: pd.Series([v and np.uint64(v) for v in ids], dtype="UInt64")),
    "unsigned list": (UNSIGNED, list),
    "unsigned polars": (UNSIGNED, lambda ids: pl.Series(ids, dtype=pl.UInt64)),
    "128 bits": (HUGE, lambda ids: pl.Series(ids, dtype=pl.Int128)),
    "decimal": (HUGE, lambda ids: [value and Decimal(value) for value in ids]),
}


def places(training, groups, rows):
    return read_inputs(training, X[:rows], groups=groups)[0].factors[0].values.tolist()


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_large_id_keeps_its_group_and_its_class(holder):
    ids, hold = HOLDERS[holder]
    held = hold([ids[k] for k in CODES])
    training = read_training(X, held, CATEGORICAL, groups=held)
    assert training.predictor.factors[0].labels == training.response.classes == ids
    assert places(training, hold([*ids[::-1], None]), 5) == [3, 2, 1, 0, 4]
    # A missing label in a row of weight 0.
    held = hold([*ids, None])
    training = read_training(X[:5], Y[:5], NORMAL, groups=held, weights=[1, 1, 1, 1, 0])
    assert training.predictor.factors[0].labels == ids


def test_each_large_id_keeps_its_level():
    old = pd.DataFrame({"id": pd.Categorical([*IDS, None], IDS)})
    training = read_training(old, Y[:5], NORMAL, None, missing="center")
    new = pd.DataFrame({"id": pd.array([*IDS, None], "Int64")})
    for held in (old, new, pl.from_pandas(new), pa.table(new), dd.from_pandas(new, 2)):
        design = read_inputs(training, held)[0].features.design
        np.testing.assert_array_equal(design.rows.join(np.asarray), np.eye(5, 4))


def test_the_classifier_keeps_large_classes_apart():
    y, data = pd.Series(IDS, dtype="Int64")[CODES], np.eye(4)[CODES]
    assert BayesianDropoutClassifier(0).fit(data, y).predict(data).tolist() == y.tolist()


@pytest.mark.parametrize("ids", [np.float64(IDS), np.float32(2**24 + np.arange(4))])
def test_ids_that_floats_have_rounded_are_refused(ids):
    with pytest.raises(ValueError, match=r"as floats.*Int64"):
        bd.GLM(X, Y, groups=ids[CODES])
    with pytest.raises(ValueError, match=r"as floats.*Int64"):
        places(read_training(X, Y, NORMAL, groups=np.array(IDS)[CODES]), ids, 4)
    assert places(read_training(X[:2], Y[:2], NORMAL, groups=[1e18, 2.5e20]), [2.5e20], 1) == [1]


@pytest.mark.parametrize("ids", [IDS, UNSIGNED, HUGE])
def test_ids_of_any_size_survive_saving(ids, tmp_path):
    held = [ids[k] for k in CODES]
    glm = bd.GLM(X, Y, groups=held, rate=0)
    glm.save(tmp_path / "groups.nc", glm.fit(50, chains=1, random_seed=0))
    glm, idata = bd.load(tmp_path / "groups.nc")
    assert list(map(int, idata.posterior["group"].values)) == ids
    assert list(map(int, np.array(glm.model.coords["group"]))) == ids
    mu = draws_of(glm.predict(idata, np.zeros((4, 3)), groups=ids), "mu", "predictions")
    np.testing.assert_allclose(mu.mean(axis=0), [0, 10, 20, 30], atol=1)

    glm = bd.GLM(X, held, family="categorical", rate=0)
    glm.save(tmp_path / "classes.nc", glm.fit(5, method="laplace", random_seed=0))
    glm, idata = bd.load(tmp_path / "classes.nc")
    assert glm.classes == list(map(int, glm.predict(idata, X).predictions["class"].values)) == ids


CLEAN = np.array(["East", "West", "Genève", "West"])[CODES].tolist()
PADDED = ["East", "West ", "Gene\u0300ve", "\tWest\u00a0", *CLEAN[4:]]
TEXT = {
    "list": list,
    "numpy": np.array,
    "string": lambda text: pd.Series(text, dtype="string"),
    "categorical": pd.Categorical,
    "polars": pl.Series,
    "arrow": pa.array,
}


@pytest.mark.parametrize("holder", TEXT)
def test_space_around_a_label_does_not_count(holder):
    held, labels = TEXT[holder](PADDED), ["East", "Genève", "West"]
    training = read_training(pd.DataFrame({"side": held}), held, CATEGORICAL, None, groups=held)
    assert training.encoding.levels["side"] == training.response.classes == labels
    assert training.predictor.factors[0].labels == labels
    new = read_inputs(training, pd.DataFrame({"side": held}), groups=held)[0]
    wanted = np.searchsorted(labels, CLEAN)
    for found in (
        training.response.y,
        new.factors[0].values,
        new.features.design.matrix().argmax(axis=1),
    ):
        np.testing.assert_array_equal(found, wanted)


def test_an_ordered_response_keeps_its_order_when_padded():
    y = pd.Categorical.from_codes(CODES, ["low", " mid", "mid", "high "], ordered=True)
    assert read_training(X, y, FAMILIES["ordinal"]).response.classes == ["low", "mid", "high"]


@pytest.mark.parametrize("blank", ["", "  "])
@pytest.mark.parametrize("holder", TEXT)
def test_a_blank_is_missing(holder, blank):
    held = TEXT[holder]([blank, *CLEAN[1:]])
    for build in (
        lambda: bd.GLM(X, Y, groups=held),
        lambda: bd.GLM(X, held, family="categorical"),
        lambda: bd.MLP(pd.DataFrame({"side": held}), Y),
        lambda: BayesianDropoutClassifier().fit(X, held),
    ):
        with pytest.raises(ValueError, match="missing or infinite in 1 row"):
            build()
    training = read_training(X, Y, NORMAL, groups=CLEAN)
    assert places(training, TEXT[holder]([blank, "East", blank]), 3) == [3, 0, 4]


def test_a_blank_takes_its_columns_centre():
    found = []
    for gap in (" ", None):
        data = pd.DataFrame({"side": [gap, *CLEAN[1:]], "x": [gap, *X[1:, 0]]})
        glm = bd.GLM(data, Y, rate=0.2, missing="center")
        found.append(glm.predict(glm.fit(5, random_seed=0), data, random_seed=0))
    xr.testing.assert_equal(*found)


def test_the_estimators_read_labels_as_the_builders_do():
    data, y = np.eye(4)[CODES], [f" {label}" for label in CLEAN]
    classifier = BayesianDropoutClassifier(0).fit(data, [*PADDED[:4], *y[4:]])
    assert classifier.predict(data).tolist() == y
    assert classifier.score(data, PADDED) == 1
    assert classifier.score(data, ["North", *PADDED[1:]]) == 39 / 40
    found, expected = (
        BayesianDropoutRegressor(prior_scale=1, cv=LeaveOneGroupOut()).fit(X, NOISE, groups=groups)
        for groups in (PADDED, CLEAN)
    )
    pd.testing.assert_frame_equal(found.rate_selection_.table, expected.rate_selection_.table)


def test_a_saved_files_labels_match_exactly_before_they_are_trimmed():
    glm, _ = bd.load(Path(__file__).parents[1] / "release/9a8bfd7/glm-padded-labels.nc")
    assert glm._data.predictor.factors[0].labels == ["East", "West", "West ", "west"]
    assert glm._data.encoding.levels == {"kind": [" w", "u", "u "]}
    new = pd.DataFrame({"größe": 0, "a/b": 0, "kind": ["u ", "u", " u", "w"]})
    found = read_inputs(glm._data, new, groups=["West ", "West", " West", "west "])[0]
    design = found.features.design
    assert found.factors[0].values.tolist() == [2, 1, 1, 3]
    assert (design.matrix() + design.center)[:, 2:].argmax(axis=1).tolist() == [2, 1, 1, 0]


STATES = pd.Series(np.array(["KY", "TN", "KY", "ky"])[CODES], name="state")
COUNT_LABELS = {
    "group": lambda held: len(read_training(X, Y, NORMAL, groups=held).predictor.factors[0].labels),
    "level": lambda held: len(read_training(held, Y, NORMAL).encoding.names),
    "dask": lambda held: len(read_training(dd.from_pandas(held, 20), Y, NORMAL).encoding.names),
    "class": lambda held: len(bd.GLM(X, held, family="categorical", rate=0).classes),
    "classifier": lambda held: len(BayesianDropoutClassifier(0).fit(X, held).classes_),
}


@pytest.mark.parametrize("role", COUNT_LABELS)
def test_labels_that_differ_in_case_stay_apart_with_a_warning(role):
    with pytest.warns(DropoutWarning, match="only in case.*'KY' and 'ky'") as said:
        assert COUNT_LABELS[role](STATES) == 3
    assert len(said) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("role", COUNT_LABELS)
def test_a_categorical_dtype_declares_labels_that_differ_in_case(role):
    assert COUNT_LABELS[role](STATES.astype("category")) == 3


@pytest.mark.parametrize("missing", ["raise", "center"])
def test_a_new_label_that_differs_only_in_case_is_refused(missing):
    states = STATES.str.upper()
    glm = bd.GLM(states, Y, groups=states, rate=0, missing=missing)
    estimator = BayesianDropoutRegressor(0, missing=missing).fit(states.to_frame(), Y)
    for predict in (
        lambda: glm.predict(glm.fit(2), STATES, groups=states),
        lambda: glm.predict(glm.fit(2), states, groups=STATES),
        lambda: estimator.predict(STATES.to_frame()),
    ):
        with pytest.raises(
            ValueError, match="'ky', which differs only in case from the model's 'KY'"
        ):
            predict()
