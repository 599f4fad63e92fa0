"""Data as users hold it give the fit of a clean array, or an error that names the cause."""

import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pytensor.graph import ancestors
from scipy import sparse

import bayesdrop as bd
from tests.builders.data import design_of, draws_of, frame, table

pytestmark = pytest.mark.filterwarnings("ignore:method='laplace' approximates")

X, Y, _ = table()
X = np.round(4 * X)
X[:, 2] = X[:, 2] > 0
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
BINARY = (Y > 0).astype(int)


def fitted(X, y, family="normal", rate=0.3, **arguments):
    glm = bd.GLM(X, y, family=family, rate=rate, **arguments)
    method = "conjugate" if family == "normal" else "laplace"
    return draws_of(glm.fit(5, method=method, random_seed=0))


def repeated_entries(X):
    coo = sparse.coo_array(X)
    return sparse.coo_array((np.tile(coo.data / 2, 2), np.tile(coo.coords, 2)), shape=X.shape)


HOLDERS = {
    "int": X.astype(np.int8),
    "float32": X.astype(np.float32),
    "fortran": np.asfortranarray(X),
    "object": X.astype(object),
    "lists": X.tolist(),
    "masked": np.ma.masked_array(X),
    "mixed frame": FRAME.astype({"a": int, "b": "float32", "c": bool}),
    "nullable": FRAME.astype({"a": "Int64", "b": "Float32", "c": "boolean"}),
    "arrow-backed": FRAME.astype({"c": bool}).convert_dtypes(dtype_backend="pyarrow"),
    "decimal": FRAME.map(Decimal),
    "sparse frame": FRAME.astype(pd.SparseDtype(float, 0.0)),
    "numbered columns": pd.DataFrame(X),
    "polars": pl.from_pandas(FRAME.astype({"c": bool})),
    "arrow": pa.table(FRAME),
    "csr matrix": sparse.csr_matrix(X.astype(int)),
    "csc": sparse.csc_array(X),
    "coo with repeats": repeated_entries(X),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_any_holder_of_x_gives_the_float64_fit(holder):
    np.testing.assert_allclose(fitted(HOLDERS[holder], Y), fitted(X, Y), atol=1e-9)


@pytest.mark.parametrize(
    "y",
    [
        Y[:, None],
        list(Y),
        pd.DataFrame(Y),
        pd.Series(Y, dtype="Float64"),
        pl.Series(Y),
        pa.array(Y),
    ],
    ids=["column", "list", "frame", "nullable", "polars", "arrow"],
)
def test_any_holder_of_y_gives_one_fit(y):
    np.testing.assert_array_equal(fitted(X, y), fitted(X, Y))


def test_rows_pair_by_position():
    index = np.random.default_rng(0).integers(10, size=40)
    found = fitted(FRAME.set_axis(index), pd.Series(Y, index=index))
    np.testing.assert_allclose(found, fitted(X, Y))


@pytest.mark.parametrize("name", ["y", "weights", "offset", "trials", "groups"])
def test_the_same_index_in_another_order_is_refused(name):
    given = {
        "y": BINARY,
        "weights": 1 + BINARY,
        "offset": Y,
        "trials": 2 + BINARY,
        "groups": BINARY,
    }
    given = {key: pd.Series(values) for key, values in given.items()}
    given[name] = given[name][::-1]
    for data in (FRAME, X):
        with pytest.raises(ValueError, match=rf"{name}.*different orders.*\.loc.*to_numpy"):
            bd.GLM(data, family="binomial", rate=0, **given)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.arange(40) // 2),
        pd.Index([f"row {k}" for k in range(40)]),
        pd.date_range("2020", periods=40),
        pd.MultiIndex.from_product([range(20), ["a", "b"]]),
    ],
)
def test_any_kind_of_index_is_compared(index):
    data, y = FRAME.set_axis(index), pd.Series(Y, index)
    for build in (bd.GLM, bd.MLP):
        with pytest.raises(ValueError, match="y and X hold the same index labels"):
            build(data, y[::-1])
    glm = bd.GLM(data, y, offset=y / 2, rate=0)
    with pytest.raises(ValueError, match="offset and X hold the same index labels"):
        glm.predict(glm.fit(2), data, offset=y[::-1])
    # An unrelated index says nothing.
    np.testing.assert_allclose(fitted(data, pd.Series(Y, np.arange(140, 100, -1))), fitted(X, Y))


@pytest.mark.parametrize(
    "given",
    [
        {"groups": "Clinic"},
        {"groups": ["Clinic", "Doctor"]},
        {"groups": {"clinic": "Clinic"}},
        {"groups": "Clinic", "weights": np.arange(40)},
        {"weights": "Freq"},
        {"offset": "exposure"},
        {"trials": "n", "family": "binomial"},
        {"y": "price"},
    ],
)
def test_a_name_in_place_of_values_is_told_what_to_pass(given):
    with pytest.raises(ValueError, match=r"got \[?'\w+'.*values and not its name.*frame\[name\]"):
        bd.GLM(**{"X": FRAME, "y": BINARY} | given)


def test_one_label_for_all_new_rows_is_told_what_to_pass():
    glm = bd.GLM(X, Y, groups=["KY", "TN"] * 20, rate=0)
    with pytest.raises(ValueError, match=r"got 'KY'.*\[value\] \* len\(X\)"):
        glm.predict(glm.fit(2), X[:3], groups="KY")


@pytest.mark.parametrize(
    "dtype", [object, "string", "category", "string[pyarrow]", "polars", "lists"]
)
def test_a_text_column_is_one_feature_for_each_level(dtype):
    data, y, _ = frame()
    if dtype == "polars":
        held = pl.from_pandas(data).cast({"colour": pl.Categorical})
    else:
        held = data.to_numpy().tolist() if dtype == "lists" else data.astype({"colour": dtype})
    np.testing.assert_allclose(fitted(held, y), fitted(data, y))


def test_levels_are_sorted_observed_and_dropped_to_the_commonest():
    data, y, _ = frame()
    data["colour"] = pd.Categorical(data.colour, ["red", "unused", "green", "blue"])
    glm = bd.GLM(data, y, rate=0.3)
    names = ["year", "dose", "colour[blue]", "colour[green]", "colour[red]", "flag"]
    assert list(glm.fit(2).posterior["feature"]) == names
    assert list(design_of(glm).center[2:5]) == [0, 1, 0]
    assert list(design_of(glm).entries) == [0, 1, 2, 2, 2, 3]


def test_many_levels_stay_sparse_and_an_identifier_is_refused():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=2500), "zip": pd.Categorical(np.arange(2500) % 150)})
    glm = bd.GLM(data, data.x, rate=0.3)
    assert sparse.issparse(design_of(glm).matrix())
    assert np.isfinite(draws_of(glm.fit(5))).all()
    with pytest.raises(ValueError, match=r"'id' of X has 2,500 levels.*groups"):
        bd.GLM(data.assign(id=np.arange(2500).astype(str)), data.x)


@pytest.mark.parametrize(
    "y",
    [
        2 * BINARY - 1,
        BINARY == 1,
        BINARY * 1.0,
        np.array(["no", "yes"])[BINARY],
        pd.Series(BINARY).astype("boolean"),
        pd.Categorical.from_codes(BINARY, ["low", "high"], ordered=True),
    ],
)
def test_any_coding_of_a_binary_response_gives_one_fit(y):
    np.testing.assert_array_equal(fitted(X, y, "bernoulli"), fitted(X, BINARY, "bernoulli"))


@pytest.mark.slow
def test_an_ordinal_response_keeps_its_declared_order():
    data, codes, _ = table("ordinal")
    labels = ["poor", "fair", "good", "best"]
    ordered = pd.Series(pd.Categorical.from_codes(codes, labels, ordered=True))
    for y in (ordered, pl.Series(list(ordered), dtype=pl.Enum(labels)), 10 * codes + 5):
        np.testing.assert_array_equal(fitted(data, y, "ordinal"), fitted(data, codes, "ordinal"))
    assert bd.GLM(data, ordered, family="ordinal", rate=0).classes == labels
    with pytest.raises(ValueError, match="cannot tell the order"):
        bd.GLM(data, list(ordered), family="ordinal")


def with_gaps(values, gap):
    values = values.copy()
    values[[3, 5]] = gap
    return values


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME.assign(b=with_gaps(FRAME.b, np.nan)), "Column 'b' of X"),
        (FRAME.assign(b=with_gaps(FRAME.b, -np.inf)), "Column 'b' of X"),
        (FRAME.assign(b=with_gaps(FRAME.b.astype("Int64"), pd.NA)), "Column 'b' of X"),
        (FRAME.assign(b=with_gaps(FRAME.b.astype(str), None)), "Column 'b' of X"),
        (pl.DataFrame({"b": with_gaps(Y, np.nan)}), "Column 'b' of X"),
        (np.c_[Y, with_gaps(Y, np.inf)], "Column 1 of X"),
        (np.c_[Y, with_gaps(Y.astype(object), pd.NA)], "Column 1 of X"),
        (np.ma.masked_equal(np.c_[Y, with_gaps(Y, -99)], -99), "Column 1 of X"),
        (sparse.csr_array(np.c_[Y, with_gaps(Y, np.nan)]), "Column 1 of X"),
    ],
)
def test_missing_values_in_x_are_named_and_counted(data, message):
    with pytest.raises(ValueError, match=f"{message} is missing or infinite in 2 rows"):
        bd.GLM(data, Y)


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
@pytest.mark.parametrize("gap", [np.nan, np.inf, pd.NA, None])
def test_missing_values_in_y_are_counted(family, gap):
    with pytest.raises(ValueError, match="y is missing or infinite in 2 rows"):
        bd.GLM(X, with_gaps(BINARY.astype(object), gap), family=family)


@pytest.mark.usefixtures("_brief_pareto_check")
@pytest.mark.parametrize("family", ["normal", "bernoulli", "poisson"])
@pytest.mark.parametrize("rate", [0, 0.3, "cv"])
@pytest.mark.parametrize("case", ["constant", "duplicated", "one row", "wide", "constant y"])
def test_degenerate_data_give_a_finite_fit(case, rate, family):
    data, y = {
        "constant": (np.c_[X, np.full(40, 0.1)], BINARY),
        "duplicated": (np.c_[X, X], BINARY),
        "one row": (X[:1], BINARY[:1]),
        "wide": (table(rows=6, columns=20)[0], np.arange(6) % 2),
        "constant y": (X, np.ones(40)),
    }[case]
    if (case, family) == ("constant y", "bernoulli"):
        with pytest.raises(ValueError, match="y does not vary"):
            fitted(data, y, family, rate)
    else:
        assert np.isfinite(fitted(data, y, family, rate)).all()


@pytest.mark.parametrize("rate", [0, 0.3])
def test_perfect_separation_gives_finite_estimates(rate):
    assert np.abs(fitted(X, X[:, 0] > 0, "bernoulli", rate)).max() < 10


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
def test_a_sparse_matrix_is_never_made_dense(family, monkeypatch):
    rng = np.random.default_rng(0)
    data = sparse.random_array((20_000, 1000), density=0.005, rng=rng, format="csr")
    y = rng.integers(2, size=20_000)
    monkeypatch.setattr(
        "bayesdrop._regression.drawing.laplace_draws.pareto_draws", lambda *sizes: 30
    )
    fitted(sparse.csr_array(X), BINARY, family)  # Imports and kernels are not the data's memory.
    tracemalloc.start()
    glm = bd.GLM(data, y, family=family, rate=0.3)
    glm.predict(glm.fit(25, chains=1, method="laplace", random_seed=0), data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 1000 * 8 * 0.75
    constants = [v.data for v in ancestors([glm.model["y"]]) if hasattr(v, "data")]
    assert [sparse.issparse(c) for c in constants if np.shape(c) == data.shape] == [True]


@pytest.mark.parametrize("rate", [1, -0.1, np.nan, 30, "half"])
def test_a_bad_rate_says_what_a_rate_is(rate):
    with pytest.raises(ValueError, match=r"probability of dropping.*\[0, 1\)"):
        bd.GLM(X, Y, rate=rate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"family": "gaussian"}, "family must be one of 'normal'"),
        ({"rate": [0.1, 0.2, 0.3]}, "one number"),
        ({"prior_scale": 0}, "prior_scale"),
        ({"center": "mode"}, "center must be"),
        ({"center": "mean", "X": sparse.csr_array(X)}, "dense"),
        ({"y": Y[:39]}, "each of the 40 rows"),
        ({"y": np.c_[Y, Y]}, r"shape is \(40, 2\)"),
        ({"y": Y.astype(str)}, "y must be real numbers"),
        ({"X": X[:0], "y": Y[:0]}, "at least one row"),
        ({"X": X[:, :, None]}, "rows × features"),
        ({"X": X + 1j}, "complex"),
        ({"X": FRAME.assign(day=pd.Timestamp("2020"))}, "'day' of X holds date"),
        ({"X": FRAME.assign(b=[1, "n/a"] * 20)}, "'b' of X mixes text and numbers"),
        ({"X": FRAME.assign(**{"b": "u", "b[u]": 1})}, r"named 'b\[u\]'"),
        ({"family": "bernoulli"}, "needs 2 distinct values"),
        ({"family": "bernoulli", "y": ["yes"] * 40}, "success or failure"),
        ({"family": "poisson", "y": BINARY - 1}, "not negative"),
        ({"family": "poisson", "y": BINARY / 2}, "whole numbers"),
        ({"family": "gamma"}, "positive"),
        ({"family": "binomial", "y": BINARY}, "needs trials"),
        ({"family": "binomial", "y": 3 * BINARY, "trials": 2}, "exceeds trials"),
        ({"trials": 3}, "binomial' only"),
        ({"offset": Y[:3]}, "offset must hold"),
        ({"group_rate": 0.2}, "needs groups"),
        ({"groups": [None, "a"] * 20}, "groups is missing or infinite in 20 rows"),
        ({"family": "categorical", "y": BINARY, "offset": 1}, "no offset"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bd.GLM(**{"X": X, "y": Y} | arguments)


@pytest.mark.parametrize("hold", [np.array, sparse.csr_array])
def test_the_model_neither_changes_its_arguments_nor_follows_them(hold):
    data, y = hold(X), Y.copy()
    glm = bd.GLM(data, y, rate=0.3, center=None)
    assert (data != hold(X)).sum() == 0
    data *= 2
    y += 1
    np.testing.assert_allclose(draws_of(glm.fit(5, random_seed=0)), fitted(X, Y, center=None))


def test_a_row_given_as_a_series_is_told_how_to_be_a_frame():
    frame = pd.DataFrame({"a": np.arange(9.0), "b": np.arange(9.0) % 2})
    glm = bd.GLM(frame, np.arange(9.0) % 4, rate=0)
    with pytest.raises(ValueError, match=r"X\.iloc\[\[i\]\]"):
        glm.predict(glm.fit(30), frame.iloc[0])
