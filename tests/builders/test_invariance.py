"""Predictions do not depend on the order of rows or columns, units, container or dtype."""

from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import bayesdrop as bd
from bayesdrop._families.family import coords_of
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from tests.builders.data import conjugate_of, design_of, draws_of

ROWS, NAMES = 30, ["continuous", "count", "flag", "constant"]
HIDDEN = 3
CONTAINERS = {
    "array": lambda data: data.to_numpy(),
    "lists": lambda data: data.to_numpy().tolist(),
    "sparse": lambda data: sparse.csc_array(data.to_numpy(float)),
    "pandas": lambda data: data,
    "nullable": lambda data: data.convert_dtypes(),
    "decimal": lambda data: data.astype(float).map(Decimal),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "dask frame": lambda data: dd.from_pandas(data, 2),
    "dask array": lambda data: da.from_array(data.to_numpy(), (20, 3)),
}


def glm_mean(X, y, columns):
    """Draws differ with the columns' order, so this predicts from their exact mean."""
    glm = bd.GLM(X, y)
    idata, theta = glm.fit(1, chains=1), conjugate_of(glm).mean
    idata["posterior"]["w"][:] = theta[1:]
    idata["posterior"]["intercept"][:] = theta[0] - design_of(glm).mean @ theta[1:]
    return draws_of(glm.predict(idata, X), "mu", "predictions")[0]


def mlp_mean(X, y, columns):
    """At made-up weights, which go with their columns."""
    mlp = bd.MLP(X.compute() if hasattr(X, "compute") else X, y, hidden=(HIDDEN,))
    rng, coords = np.random.default_rng(0), coords_of(mlp._shapes)
    draws = xr.Dataset(
        {
            name: (list(dims), rng.random([len(coords[dim]) for dim in dims]))
            for name, dims in mlp._shapes.items()
        }
    )
    draws = draws.isel(feature=columns).assign_coords(coords).expand_dims(chain=[0], draw=[0])
    predictions = mlp.predict(xr.DataTree.from_dict({"posterior": draws}), noise="posterior")
    return draws_of(predictions, "mu", "posterior_predictive")[0]


def regressor_mean_and_sd(X, y, columns):
    return np.transpose(BayesianDropoutRegressor().fit(X, y).predict(X, return_std=True))


def classifier_probabilities(X, y, columns):
    return BayesianDropoutClassifier(0.2).fit(X, y > np.median(y)).predict_proba(X)


@pytest.mark.slow
@pytest.mark.parametrize(
    "predict", [glm_mean, mlp_mean, regressor_mean_and_sd, classifier_probabilities]
)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    rows=st.permutations(range(ROWS)),
    columns=st.permutations(range(len(NAMES))),
    powers=st.none() | st.lists(st.floats(-130, 130), min_size=4, max_size=4),
    dtype=st.sampled_from(["float64", "float32", "int16"]),
    container=st.sampled_from(list(CONTAINERS)),
)
def test_the_same_data_give_the_same_predictions(
    predict, seed, rows, columns, powers, dtype, container
):
    rng = np.random.default_rng(seed)
    X = np.c_[
        rng.integers(-99, 99, ROWS), rng.poisson(0.5, ROWS), rng.random(ROWS) < 0.3, [7] * ROWS
    ]
    y = X @ [0.02, 1, -1, 0] + rng.normal(size=ROWS)
    data = pd.DataFrame(X, columns=NAMES).astype(dtype)
    if powers:
        data = (data.astype(float) + np.array([1000, 0, -3, 0])) * 10.0 ** np.array(powers)
    held = CONTAINERS[container](data.iloc[rows, columns].reset_index(drop=True))
    expected = predict(X.astype(float), y, range(len(NAMES)))[rows]
    np.testing.assert_allclose(predict(held, y[rows], columns), expected, atol=1e-4)
