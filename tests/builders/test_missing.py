"""With missing="center" a gap is a dropped feature; by default one error names every fault."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from arviz_base import from_dict
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.utils import get_tags

import bayesdrop as bd
from bayesdrop._families.family import coords_of
from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.design.row_blocks import Rows, dense
from bayesdrop.exceptions import DropoutWarning
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from tests.builders.data import design_of, draws_of, frame, table

WHOLE, Y, _ = frame()
WHOLE["dose"] *= 1e6
GAPS = pd.DataFrame(np.random.default_rng(1).random(WHOLE.shape) < 0.25, columns=WHOLE.columns)
GAPS.loc[:19, ["colour", "dose"]] = True  # the whole of a first partition
DATA = WHOLE.astype({"flag": object}).mask(GAPS)
INDICATORS = pd.get_dummies(WHOLE, columns=["colour"], dtype=float).astype(float)
OBSERVED = INDICATORS.iloc[:, [0, 1, 3, 4, 5, 2]].to_numpy().copy()
OBSERVED[GAPS.to_numpy()[:, [0, 1, 2, 2, 2, 3]]] = np.nan


def mu(builder, idata, X=None):
    group = "posterior_predictive" if X is None else "predictions"
    return draws_of(builder.predict(idata, X), "mu", group)


@pytest.mark.parametrize("center", ["median", "mean", None, np.array([1990, 1, 0.2, 0.3, 0.5, 1])])
def test_a_gap_takes_the_centre_of_the_observed_values(center):
    means, medians = np.nanmean(OBSERVED, axis=0), np.nanmedian(OBSERVED, axis=0)
    medians[2:5] = means[2:5] == means[2:5].max()
    by_name = {"median": medians, "mean": means, None: np.zeros(6)}
    expected = center if isinstance(center, np.ndarray) else by_name[center]
    filled = np.where(np.isnan(OBSERVED), expected, OBSERVED)
    glm = bd.GLM(DATA, Y, rate=0.3, center=center, missing="center")
    design, idata = design_of(glm), glm.fit(5, random_seed=0)
    np.testing.assert_allclose(design.center, expected)
    np.testing.assert_allclose(design.matrix(), filled - expected, atol=1e-9)
    np.testing.assert_allclose(design.mean, filled.mean(axis=0))
    for place, column in enumerate(OBSERVED.T):
        alone = Design.build(column[~np.isnan(column), None])
        assert design.scale[place] == pytest.approx(alone.scale[0])
    draws = glm.calibrated(idata)
    by_hand = draws_of(draws, "intercept")[:, None] + draws_of(draws) @ filled.T
    np.testing.assert_allclose(mu(glm, idata, DATA), by_hand, atol=1e-8)


HOLDERS = {
    "nullable": lambda X: X.convert_dtypes(),
    "arrow-backed": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "category": lambda X: X.astype({"colour": "category"}),
    "polars": lambda X: pl.from_pandas(X.convert_dtypes()),
    "polars category": lambda X: pl.from_pandas(X.convert_dtypes()).cast(
        {"colour": pl.Categorical}
    ),
    "arrow": lambda X: pa.table(X.convert_dtypes()),
    "objects": lambda X: X.to_numpy(),
    "dask": lambda X: dd.from_pandas(X.convert_dtypes(), 3),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_any_holder_of_gaps_gives_one_fit(holder):
    found = []
    for X in (DATA, HOLDERS[holder](DATA)):
        glm = bd.GLM(X, Y, rate=0.3, missing="center")
        found.append(mu(glm, glm.fit(5, random_seed=0), X))
    np.testing.assert_allclose(*found, atol=1e-8)


@given(st.integers(0, 10**6), st.sampled_from([np.asarray, sparse.csr_array]), st.integers(1, 12))
def test_summaries_are_those_of_the_repeated_observed_values(seed, hold, step):
    rng = np.random.default_rng(seed)
    X = rng.integers(-2, 4, (12, 5)) * (rng.random((12, 5)) < rng.random(5)) * 1.0
    X[rng.random(X.shape) < rng.random(5)] = np.nan
    weights, starts = rng.integers(1, 4, 12), range(0, 12, step)
    blocks = [hold(X[start : start + step]) for start in starts]
    rows = Rows(blocks, [block.shape[0] for block in blocks])
    design = Design.build(hold(X), weights=weights * 1.0, rows=rows)
    for place, column in enumerate(np.repeat(X, weights, axis=0).T):
        seen = column[~np.isnan(column)]
        center = np.median(seen) if len(seen) else 0.0
        scale = Design.build(seen[:, None]).scale[0] if len(seen) else 1.0
        found = design.center[place], design.scale[place], design.mean[place]
        np.testing.assert_allclose(
            found, (center, scale, np.nan_to_num(column, nan=center).mean()), atol=1e-12
        )
    np.testing.assert_array_equal(dense(design.matrix()), np.nan_to_num(X - design.center))


def test_gaps_among_many_levels_stay_sparse():
    codes = pd.Series(np.r_[np.arange(600) % 150, [7] * 5, [np.nan] * 95]).astype("Int64")
    data = pd.DataFrame({"zip": codes.astype("category")})
    glm = bd.GLM(data, np.sin(np.arange(700)), rate=0.3, missing="center")
    filled = bd.GLM(data.fillna(7), np.sin(np.arange(700)), rate=0.3)
    assert (design_of(glm).matrix() != design_of(filled).matrix()).nnz == 0
    assert glm.fit(2).posterior["feature"][7] == "zip[7]"
    np.testing.assert_allclose(design_of(glm).scale, 1)


def test_unseen_levels_are_counted_and_take_the_centre():
    glm = bd.GLM(WHOLE, Y, rate=0.3, missing="center")
    idata, new = glm.fit(5, random_seed=0), WHOLE[:4].assign(colour=["pink", "tan", "pink", None])
    for held in (new, dd.from_pandas(new, 2)):
        with pytest.warns(DropoutWarning, match=r"'colour'.*\['pink', 'tan'\], in 3 rows") as said:
            found = mu(glm, idata, held)
        assert len(said) == 1
        np.testing.assert_allclose(found, mu(glm, idata, new.assign(colour="green")))
    np.testing.assert_allclose(found, mu(glm, idata, new.assign(colour=np.nan)))


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array, pd.DataFrame, da.from_array])
def test_a_column_without_values_is_ignored(hold):
    X, y, _ = table()
    with pytest.warns(DropoutWarning, match="no value at all"):
        glm = bd.GLM(hold(np.c_[X, np.full(40, np.nan)]), y, rate=0.3, missing="center")
    idata = glm.fit(5, random_seed=0)
    np.testing.assert_allclose(mu(glm, idata, hold(np.c_[X, 1e6 * y])), mu(glm, idata))


def test_infinite_values_and_a_missing_response_are_still_refused():
    with pytest.raises(ValueError, match="'year' of X is infinite in 60 rows"):
        bd.GLM(DATA.assign(year=np.inf), Y, missing="center")
    with pytest.raises(ValueError, match="Column 1 of X is infinite in 1 row"):
        bd.GLM(sparse.csr_array([[np.nan, np.inf], [1, 2]]), Y[:2], missing="center")
    with pytest.raises(ValueError, match="y is missing"):
        bd.GLM(DATA, np.r_[np.nan, Y[1:]], missing="center")
    with pytest.raises(ValueError, match="missing must be one of 'raise'"):
        bd.GLM(DATA, Y, missing="drop")


@pytest.mark.parametrize("hold", [pd.DataFrame, lambda X: dd.from_pandas(X, 3)])
def test_one_error_lists_every_fault(hold):
    data = DATA.convert_dtypes()
    with pytest.raises(ValueError, match="X has 5 faults") as error:
        bd.GLM(hold(data.assign(day=pd.Timestamp("2020"))), Y)
    for name, count in GAPS.sum().items():
        assert f"{name!r} of X is missing or infinite in {count} rows" in str(error.value)
    assert "'day' of X holds date" in str(error.value)
    assert "missing='center'" in str(error.value)

    glm, new = bd.GLM(WHOLE, Y, rate=0.3), data.assign(colour="pink", year="old")
    faults = r"(?s)lacks.*'flag'.*'year' of X must be real.*'dose'.*'pink'.*missing='center'"
    with pytest.raises(ValueError, match=faults):
        glm.predict(glm.fit(2), hold(new.drop(columns="flag")))


def test_a_saved_model_still_takes_gaps(tmp_path):
    glm = bd.GLM(DATA, Y, rate=0.3, missing="center")
    glm.save(tmp_path / "model.nc", idata := glm.fit(5))
    np.testing.assert_array_equal(mu(*bd.load(tmp_path / "model.nc"), DATA), mu(glm, idata, DATA))


@pytest.mark.filterwarnings("ignore:.*corrected on fewer than 25 draws")
def test_a_network_takes_a_gap_as_the_centre():
    mlp = bd.MLP(DATA, Y, hidden=(2,), missing="center")
    drawn = {name: np.ones((1, 1, *map(len, dims.values()))) for name, dims in mlp._shapes.items()}
    idata = from_dict(
        {"posterior": drawn},
        dims={name: list(dims) for name, dims in mlp._shapes.items()},
        coords=coords_of(mlp._shapes),
    )
    typical = DATA[["year", "dose"]].median().to_dict() | {"colour": "green", "flag": False}
    np.testing.assert_allclose(mu(mlp, idata, DATA), mu(mlp, idata, DATA.fillna(typical)))
    np.testing.assert_allclose(mu(mlp, idata, DATA), mu(mlp, idata))


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("kind", [BayesianDropoutRegressor, BayesianDropoutClassifier])
def test_the_estimators_equal_a_fit_to_filled_values(kind, hold):
    filled = np.where(np.isnan(OBSERVED), np.nanmedian(OBSERVED, axis=0), OBSERVED)
    y, plain = Y > 0, kind(0.3, prior_scale=0.5, calibrate=False)
    own = kind(0.3, prior_scale=0.5, missing="center", calibrate=False).fit(hold(OBSERVED), y)
    found, expected = (
        e.predict_proba(X) if hasattr(e, "classes_") else e.predict(X, return_std=True)
        for e, X in [(own, hold(OBSERVED)), (plain.fit(filled, y), filled)]
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert [get_tags(e).input_tags.allow_nan for e in (own, plain)] == [True, False]
    with pytest.raises(ValueError, match=r"(?s)X has 6 faults.*missing='center'"):
        plain.predict(hold(OBSERVED))
