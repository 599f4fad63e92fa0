"""A label means the same whatever holds it."""

from datetime import date
from decimal import Decimal
from fractions import Fraction

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bayesdrop as bd
from bayesdrop._builders.data.factors import place_groups
from bayesdrop._builders.data.reading import read_inputs, read_training
from bayesdrop._families.family import FAMILIES
from bayesdrop.exceptions import DropoutWarning
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from tests.builders.data import design_of, table

NORMAL = FAMILIES["normal"]
X, CODES, _ = table("ordinal")
GRADES = ["poor", "fair", "good", "best"]
ORDERED = pd.Categorical.from_codes(CODES, GRADES, ordered=True)
ARROW = pa.DictionaryArray.from_arrays(CODES, GRADES, ordered=True)
DAYS = [date(2024, 1, day) for day in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (pd.CategoricalIndex(ORDERED), GRADES),
        (pd.DataFrame({"y": ORDERED}), GRADES),
        (dd.from_pandas(pd.Series(ORDERED), 3), GRADES),
        (ARROW, GRADES),
        (pa.chunked_array([ARROW[:9], ARROW[9:]]), GRADES),
        (pa.table({"y": ARROW}), GRADES),
        (pd.Series(pd.arrays.ArrowExtensionArray(ARROW)), GRADES),
        (pa.DictionaryArray.from_arrays(CODES, [4, 3, 2, 1], ordered=True), [4, 3, 2, 1]),
        (ORDERED.rename_categories(list(map(Decimal, "4321"))), [4, 3, 2, 1]),
        ([Decimal(5 * int(code)) for code in CODES], [0, 5, 10, 15]),
        ([Fraction(9 * int(code), 2) for code in CODES], [0, 4.5, 9, 13.5]),
        (pl.Series(5 * CODES).cast(pl.Decimal(9, 2)), [0, 5, 10, 15]),
    ],
)
def test_an_ordinal_response_keeps_its_order(y, classes):
    training = read_training(X, y, FAMILIES["ordinal"])
    assert training.response.classes == classes
    np.testing.assert_array_equal(training.response.y, CODES)


def test_a_gap_in_an_arrow_dictionary_is_missing():
    y = pa.DictionaryArray.from_arrays([None, *CODES[1:]], GRADES, ordered=True)
    series = pd.Series(pd.arrays.ArrowExtensionArray(y))
    for held in (y, pa.chunked_array([y]), pa.table({"y": y}), series):
        with pytest.raises(ValueError, match="missing or infinite in 1 row"):
            read_training(X, held, FAMILIES["ordinal"])
        with pytest.raises(ValueError, match="missing or infinite in 1 row"):
            read_training(held, CODES, NORMAL)


NOON = pd.date_range("2024-01-01 12:00", periods=4, tz="UTC")
SPELLINGS = {
    "days": [DAYS, pd.to_datetime(DAYS), pl.Series(DAYS), pa.array(DAYS), list(map(str, DAYS))],
    "zones": [NOON, NOON.tz_convert("Asia/Tokyo")],
    "numbers": [[1, 2, 10, 20], np.float32([1, 2, 10, 20]), list(map(Decimal, [1, 2, 10, 20]))],
    "fractions": [[0.1, 0.2, 0.5, 1], np.float32([0.1, 0.2, 0.5, 1])],
    "text": [list("abcd"), np.array(list("abcd"), "T"), np.array(list("abcd"), "S")],
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_groups_match_in_every_spelling(kind):
    for old in SPELLINGS[kind]:
        training = read_training(X[:4], CODES[:4], NORMAL, groups=old)
        for new in SPELLINGS[kind]:
            assert list(read_inputs(training, X[:4], groups=new)[0].factors[0].values) == [
                0,
                1,
                2,
                3,
            ]


def test_levels_match_in_every_spelling():
    old, new = (pd.DataFrame({"day": pd.Categorical(days)}) for days in SPELLINGS["days"][:2])
    training = read_training(old, CODES[:4], NORMAL, None)
    np.testing.assert_array_equal(read_inputs(training, new)[0].features.design.matrix(), np.eye(4))


def test_labels_as_the_first_file_format_holds_them_still_match():
    assert list(place_groups([Decimal("5.0"), Decimal(10)], 2, ["10", "5.0"])) == [1, 0]
    assert list(place_groups(DAYS[:2], 2, ["2024-01-02 00:00:00"])) == [1, 0]
    assert list(place_groups(pd.to_datetime(DAYS[:2]), 2, ["2024-01-02"])) == [1, 0]


def test_groups_that_are_all_new_are_warned_of():
    with pytest.warns(DropoutWarning, match="knows none of these groups, such as 'c'"):
        assert list(place_groups(["c", "d"], 2, ["a", "b"])) == [2, 3]


def test_numbers_of_mixed_types_are_one_numeric_column():
    column = pd.Series([Decimal("1.5"), 2, True, Fraction(1, 4)], name="x")
    design = read_training(column, CODES[:4], NORMAL, None).predictor.features.design
    np.testing.assert_array_equal(design.matrix()[:, 0], [1.5, 2, 1, 0.25])


TEXT = [f"{value:.1f}" for value in X[:, 0] + 5]
DATES = pd.date_range("2024-01-01", periods=30).repeat(2)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["?", *TEXT[1:]], r"measurements.*beside '\?'"),
        ([value.replace(".", ",") for value in TEXT], r"measurements.*'\d,\d'"),
        ([f"{value}%" for value in TEXT], "measurements.*%'"),
        (TEXT, "measurements, but holds them as text"),
        (["unweighed", *TEXT[1:]], "measurements.*beside 'unweighed'"),
        (["?", *["10", "20", "40", "80"] * 9], r"measurements.*beside '\?'"),
        (["#DIV/0!", *["0.5", "1", "2", "4"] * 9], "measurements.*beside '#DIV/0!'"),
        (["#VALUE!", "0.5", "1"] * 9, "measurements.*beside '#VALUE!'"),
        (["about 1.5", *["0.5", "1", "2", "4"] * 3], "measurements.*beside 'about 1.5'"),
        (["<1", "ten", *["10", "20"] * 15], "measurements.*beside '<1'"),
        (["soon", *DATES[:4].astype(str).repeat(5)], "dates.*beside 'soon'"),
        ([" ", *["10", "20", "40", "80"] * 9], "measurements.*beside ' '"),
        (["n/a", "-", *["0.5", "1"] * 9], "measurements"),
        (["0,5", "1", "1,5", "2"] * 9, "measurements.*'0,5'"),
        (DATES.astype(str), "dates.*'2024-01-01'"),
        (DATES.strftime("%d.%m.%Y"), "dates"),
        (DATES.strftime("%m/%d/%y %H:%M"), "dates"),
        (DATES.strftime("%b %d, %Y"), "dates"),
        (DATES.strftime("%d-%b-%y"), "dates"),
    ],
)
def test_numbers_and_dates_held_as_text_are_refused(column, message):
    data, y = pd.DataFrame({"dose": column}), np.sin(np.arange(len(column)))
    for build, held in [
        (bd.GLM, data),
        (bd.MLP, data),
        (bd.GLM, dd.from_pandas(data, 2)),
        (lambda X, y, **options: BayesianDropoutRegressor(**options).fit(X, y), data),
    ]:
        with pytest.raises(ValueError, match=f"'dose' of X looks like {message}.*categorical"):
            build(held, y, rate=0, missing="center")
        build(held.astype("category"), y, rate=0, missing="center")


@pytest.mark.parametrize(
    "levels",
    [
        ["1st", "2nd", "3rd", "4th", "5th", "Crew"],
        ["18-24", "25-34", "35-44", "45-54", "55-64", "65+"],
        ["0", "1", "2", "3", "4", "5+"],
        ["2", "3", "4", "more"],
        ["02130", "02131", "10001", "10002", "10003"],
        ["02130", "02131", "?"],
        ["1.2.3", "1.2.4", "4-4-2", "2010-11"],
    ],
)
def test_codes_are_not_measurements(levels):
    data = pd.DataFrame({"kind": np.resize(levels, 40)})
    assert read_training(data, CODES, NORMAL).encoding.levels == {"kind": sorted(levels)}


def test_a_labelled_centre_is_matched_by_name():
    data = pd.DataFrame(X + np.arange(3), columns=["a", "b", "c"])
    centre = data.mean()
    np.testing.assert_array_equal(
        design_of(bd.GLM(data, CODES, center=centre[::-1])).center, centre
    )
    fits = [
        BayesianDropoutRegressor(0.5, center=c).fit(data, CODES) for c in (centre[::-1], "mean")
    ]
    np.testing.assert_allclose(fits[0].coef_, fits[1].coef_)


@pytest.mark.parametrize("absent", [0, 1, 2])
@pytest.mark.parametrize("classes", [3, 4])
def test_a_class_without_weight_has_probability_zero(classes, absent):
    y = np.minimum(CODES, classes - 1)
    kept = y != absent
    weighted = BayesianDropoutClassifier(0.1).fit(X, y, sample_weight=kept)
    others = BayesianDropoutClassifier(0.1).fit(X[kept], y[kept])
    assert list(weighted.classes_) == list(range(classes))
    expected = np.insert(others.predict_proba(X), absent, 0, axis=1)
    np.testing.assert_allclose(weighted.predict_proba(X), expected)
    np.testing.assert_array_equal(weighted.predict(X), others.predict(X))
