"""No prior takes its unit from rounding noise or from a wild value."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import bayesdrop as bd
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
ZERO_AT_THE_EDGE = ("bernoulli", "probit", "binomial", "poisson", "negative_binomial")
ZERO_AT_THE_EDGE += ("zero_inflated_poisson", "exponential")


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


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array, partial(da.from_array, chunks=100)])
@pytest.mark.parametrize(
    ("clean", "rows", "value"),
    [(X, 1, 1e6), (X, 1, 400), (X + 1e4, 9, 0), (X > 0, 1, 1e6), (np.maximum(X - 1, 0), 1, 1e30)],
)
def test_wild_values_set_neither_the_unit_nor_the_mean_row(clean, rows, value, hold):
    wild, middle = (with_value(clean, (slice(rows), 1), v) for v in (value, np.median(clean[:, 1])))
    found, expected = (design_of(bd.GLM(x, Y, rate=0)) for x in (hold(wild), middle))
    np.testing.assert_allclose(found.scale, expected.scale, rtol=0.01)
    np.testing.assert_allclose(found.mean, expected.mean, atol=0.01)
    np.testing.assert_allclose(design_of(bd.MLP(wild, Y)).scale, found.scale)


@pytest.mark.parametrize(("rows", "value"), [(60, 300), (300, 1e6)])
@pytest.mark.parametrize("rate", [0, "cv"])
def test_a_wild_cell_that_agrees_with_its_label_leaves_the_slope(rows, value, rate):
    x = X[:rows, :1]
    y = with_value(np.random.default_rng(1).logistic(size=rows) < 2 * x[:, 0], 0, 1)
    wild, without = (
        BayesianDropoutClassifier(rate).fit(*data).coef_
        for data in ((with_value(x, 0, value), y), (x[1:], y[1:]))
    )
    np.testing.assert_allclose(wild, without, rtol=0.05)


def test_a_wild_offset_leaves_the_intercept():
    offset, y = with_value(0 * Y, np.argmax(Y), 1e6), Y > 0
    fits = [bd.GLM(X, y, family="bernoulli", rate=0, offset=o) for o in (offset, None)]
    wild, plain = (draws_of(g.fit(method="laplace", random_seed=0), "intercept") for g in fits)
    assert wild.mean() == pytest.approx(plain.mean(), abs=0.1 * plain.std())


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_ordinary_and_rare_columns_keep_their_units(hold):
    counts = np.random.default_rng(1).poisson(0.05, 300)
    data = np.c_[np.exp(X[:, 0]), np.arange(300) == 0, counts, with_value(0 * Y, [0, 1], [1, 99])]
    tied = np.mean(data == data.min(axis=0), axis=0)
    expected = np.sqrt(data.var(axis=0) / ((1 - tied) * np.maximum(tied, 1 - tied)))
    np.testing.assert_allclose(design_of(bd.GLM(hold(data), Y, rate=0)).scale, expected)


@pytest.mark.filterwarnings("ignore:method='laplace' approximates")
@pytest.mark.parametrize("method", ["laplace", "nuts"])
@pytest.mark.compiled
def test_student_t_finds_the_mode_that_sets_outliers_aside(method):
    rng = np.random.default_rng(1)
    y = X[:200] @ [1, -0.5] + 0.1 * rng.normal(size=200)
    y[:60] = 999 + rng.normal(size=60)
    glm = bd.GLM(X[:200], y, family="student_t", rate=0)
    w = glm.fit(400, method=method, chains=4, random_seed=0, progressbar=False).posterior["w"]
    # In every chain, within five of the clean rows' standard errors.
    np.testing.assert_allclose(w.mean("draw"), [[1, -0.5]] * 4, atol=5 * 0.1 / np.sqrt(140))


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
        *((family, 0 * Y, None) for family in ZERO_AT_THE_EDGE),
        ("bernoulli", np.ones(300), None),
        ("binomial", np.full(300, 3), None),
    ],
)
def test_a_response_with_nothing_to_learn_from_is_refused(family, y, offset):
    with pytest.raises(ValueError, match="y does not vary"):
        bd.GLM(X, y, family=family, offset=offset, trials=3 if family == "binomial" else None)
