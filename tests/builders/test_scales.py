"""No prior silently takes its unit from rounding noise or from a wild value."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bayesdrop as bd
from bayesdrop.exceptions import DropoutWarning
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from tests.builders.data import design_of, draws_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
Y = X @ [2, -1] + RNG.normal(size=300)
BUILDERS = {
    "GLM": lambda X, y: bd.GLM(X, y, rate=0),
    "MLP": bd.MLP,
    "regressor": BayesianDropoutRegressor(0).fit,
}
ONE = np.float32(1)


def with_value(values, place, value):
    values = np.array(values, float)
    values[place] = value
    return values


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "pair",
    [(0.3, 0.1 + 0.2), (-3e19, -1e20 * (0.1 + 0.2)), (ONE, np.nextafter(ONE, 2)), (1.7e18, 1.7e18)],
)
def test_a_column_that_varies_only_by_rounding_is_constant(pair, hold):
    data, new = hold(np.c_[X, np.tile(pair, 150)]), np.array([[0, 0, pair[0] * (1 + 1e-5)]])
    expected = np.linalg.lstsq(np.c_[np.ones(300), X], Y)[0][0]
    glm = bd.GLM(data, Y, rate=0)
    mu = draws_of(glm.predict(glm.fit(100, random_seed=0), new), "mu", "predictions")
    assert mu.mean() == pytest.approx(expected, abs=0.2)
    assert mu.std() < 1.5
    assert BUILDERS["regressor"](data, Y).predict(new) == pytest.approx(expected, abs=0.01)
    assert abs(design_of(bd.MLP(data, Y)).scale[2]) >= 1


@pytest.mark.parametrize("level", [1e7, 20240102, 1e13])
def test_a_small_true_difference_is_kept(level):
    flag = 2.0 * (Y > 0)[:, None]
    found, expected = (BayesianDropoutRegressor(0).fit(x, Y).coef_ for x in (level + flag, flag))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("builder", BUILDERS)
def test_wild_values_are_named(builder):
    counts = np.maximum(X - 1, 0)
    for data in (
        with_value(X, (0, 1), 1e6),
        with_value(X, (0, 1), 400),
        with_value(X, (slice(9), 1), -9999),
        with_value(X > 0, (0, 1), 1e6),
        sparse.csr_array(with_value(counts, (0, 1), 1e6)),
    ):
        with pytest.warns(DropoutWarning, match=r"Column '?x?1'? of X has a few extreme.*clip"):
            BUILDERS[builder](data, Y)
    with pytest.warns(DropoutWarning, match="y has a few extreme"):
        BUILDERS[builder](X, with_value(Y, 0, 1e6))


def test_wild_values_are_named_in_classification_and_over_partitions():
    data = with_value(X, (0, 0), 1e6)
    with pytest.warns(DropoutWarning, match="Column 'dose'"):
        BayesianDropoutClassifier(0).fit(pd.DataFrame(data, columns=["dose", "age"]), Y > 0)
    with pytest.warns(DropoutWarning, match="Column 'x0'"):
        bd.GLM(da.from_array(data, (100, 2)), Y > 0, family="bernoulli", rate=0)
    with pytest.warns(DropoutWarning, match="values of offset"):
        bd.GLM(X, Y > 0, family="bernoulli", rate=0, offset=with_value(0 * Y, 0, 1e6))


def test_skewed_and_rare_columns_are_not_wild():
    rng = np.random.default_rng(1)
    data = np.c_[np.exp(2 * X), rng.standard_t(2, 300), np.arange(300) == 0, rng.poisson(0.05, 300)]
    for hold in (np.asarray, sparse.csr_array):
        assert np.isfinite(BayesianDropoutRegressor().fit(hold(data), Y).coef_).all()


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize(("unit", "word"), [(1e160, "large"), (1e-170, "small")])
def test_units_that_cannot_be_squared_are_refused(builder, unit, word):
    for hold in (np.asarray, sparse.csr_array):
        with pytest.raises(ValueError, match=f"Column '?x?1'? of X is too {word}"):
            BUILDERS[builder](hold(X * [1, unit]), Y)
    with pytest.raises(ValueError, match=f"y is too {word}"):
        BUILDERS[builder](X, Y * unit)


@pytest.mark.parametrize(
    ("family", "y", "offset"),
    [
        ("gamma", np.full(300, 2.0), None),
        ("gamma", np.tile([0.3, 0.1 + 0.2], 150), None),
        ("gamma", 2 * np.exp(X[:, 0]), X[:, 0]),
    ],
)
def test_a_response_with_nothing_to_learn_from_is_refused(family, y, offset):
    with pytest.raises(ValueError, match="y does not vary"):
        bd.GLM(X, y, family=family, offset=offset)


@pytest.mark.filterwarnings("ignore:method='laplace' approximates")
@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_counts_that_are_all_zero_are_fitted_with_a_warning(family):
    with pytest.warns(DropoutWarning, match="y does not vary"):
        glm = bd.GLM(X, 0 * Y, family=family, rate=0.2)
    # No event in 300 rows puts the mean below 3/300, by the rule of three.
    assert np.exp(np.median(draws_of(glm.fit(method="laplace", random_seed=0), "intercept"))) < 0.01
