"""What the default search must not depend on, and what it must leave alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import bayesdrop as bd
from bayesdrop._regression.drawing import laplace_draws
from bayesdrop._regression.fitting import conjugate, mode
from bayesdrop._regression.precision import wide
from bayesdrop._tuning import choose, splits
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor
from tests.builders.data import draws_of, response

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:method='laplace' approximates"),
    pytest.mark.filterwarnings("ignore:The categorical likelihood"),
    pytest.mark.usefixtures("_brief_pareto_check"),
]
SEEDS = st.integers(0, 10**6)
FAMILIES = ["normal", "bernoulli", "poisson", "negative_binomial", "ordinal", "categorical"]


def examples(count):
    """A smaller seed is no simpler a case, so failures are not shrunk."""
    return settings(max_examples=count, phases=[Phase.generate])


def simulated(family, seed, rows=48, columns=4):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, response(family, X @ rng.normal(size=columns) / np.sqrt(columns), rng)[0], rng


def scrambled(X, rng):
    """With its columns reordered, negated and shifted, and a constant one added."""
    moved = X[:, rng.permutation(X.shape[1])] * rng.choice([-1, 1], X.shape[1]) + 7
    return np.insert(moved, 1, 3.0, axis=1)


def predictions(X, y, new, weights=None, **options):
    if y.dtype.kind == "f":
        fit = BayesianDropoutRegressor(**options).fit(X, y, weights)
        return np.column_stack(fit.predict(new, return_std=True))
    return BayesianDropoutClassifier(**options).fit(X, y, weights).predict_proba(new)


@pytest.mark.parametrize("family", FAMILIES)
@examples(3)
@given(seed=SEEDS, grouped=st.booleans())
def test_the_search_ignores_order_sign_labels_and_constant_columns(family, seed, grouped):
    X, y, rng = simulated(family, seed)
    grouped &= family in ("normal", "poisson")
    order, groups, kinds = rng.permutation(48), np.arange(48) % 6, np.arange(48) % 3
    relabelled = y.max() - y if family in ("bernoulli", "categorical") else y
    one, other = (
        bd.GLM(
            pd.DataFrame(x).assign(kind=np.array(list(names))[kinds]).iloc[rows],
            each[rows],
            family=family,
            groups=labels[rows] if grouped else None,
            rates=[0, 0.3],
        )
        for x, each, names, labels, rows in (
            (X, y, "abc", groups, slice(None)),
            (scrambled(X, rng), relabelled, "cab", 5 - groups, order),
        )
    )
    assert replace(other.setting, noise=one.setting.noise) == one.setting
    np.testing.assert_allclose(*(g.rate_selection.table["elpd"] for g in (one, other)), atol=0.01)


@pytest.mark.parametrize("family", ["normal", "bernoulli", "categorical"])
@examples(4)
@given(seed=SEEDS, rate=st.sampled_from(["cv", 0.3]))
def test_predictions_ignore_order_sign_labels_and_constant_columns(family, seed, rate):
    X, y, rng = simulated(family, seed, columns=5)
    order, moved, is_normal = rng.permutation(48), scrambled(X, rng), family == "normal"
    expected = predictions(X, y, X, rate=rate)
    found = predictions(moved[order], (y if is_normal else -y)[order], moved, rate=rate)
    np.testing.assert_allclose(found if is_normal else found[:, ::-1], expected, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES[:3])
@examples(4)
@given(seed=SEEDS)
def test_units_matter_only_through_the_prior_in_the_columns_own_units(family, seed):
    X, y, rng = simulated(family, seed)
    one, other = (bd.GLM(x, y, family=family) for x in (X, X * 10.0 ** rng.integers(-6, 6, 4)))
    if not (one.setting.own_units or other.setting.own_units):
        np.testing.assert_allclose(*(g.rate_selection.table["elpd"] for g in (one, other)), 1e-5)


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
@examples(6)
@given(seed=SEEDS, recurs=st.booleans())
def test_predictions_move_little_with_the_weights(family, seed, recurs):
    X, y, rng = simulated(family, seed)
    X, weights = X[np.arange(48) // 3] if recurs else X, rng.integers(1, 6, 48)
    nudged = weights + 1e-4 * rng.uniform(-1, 1, 48)
    np.testing.assert_allclose(*(predictions(X, y, X, w) for w in (weights, nudged)), atol=0.005)


@pytest.mark.parametrize(
    ("family", "rows", "columns", "module", "name", "values"),
    [
        ("bernoulli", 500, 10, splits, "_FEW_ROWS", (500, 501)),
        ("bernoulli", 1000, 10, choose, "_AMPLE_ROWS", (100, 101)),
        ("normal", 1000, 10, choose, "_AMPLE_ROWS", (100, 101)),
        ("normal", 10_000, 100, conjugate, "_MANY_ROWS", (10_000, 10_001)),
        ("bernoulli", 1200, 400, mode, "_WIDEST_FACTORISED", (400, 399)),
        ("normal", 1200, 400, wide, "LARGEST_FACTOR", (401, 400)),
    ],
)
def test_predictions_agree_across_each_threshold(
    family, rows, columns, module, name, values, monkeypatch
):
    X, y, rng = simulated(family, 0, rows, columns)
    new, found = rng.normal(size=(200, columns)), []
    for value in values:
        monkeypatch.setattr(module, name, value)
        found.append(predictions(X, y, new, rates=[0, 0.1, 0.5])[:, 0])
    # A prediction's own standard error is about √(columns/rows) times the noise, here 0.5.
    assert np.std(found[0] - found[1]) < 0.5 * 0.5 * np.sqrt(columns / rows)


@pytest.mark.parametrize("family", ["bernoulli", "negative_binomial", "ordinal", "categorical"])
def test_laplace_predicts_alike_with_either_hessian(family, monkeypatch):
    X, y, _ = simulated(family, 0, rows=300, columns=20)
    glm, found = bd.GLM(X, y, family=family, rate=0.3), []
    for most in (400, 0):
        monkeypatch.setattr(laplace_draws, "MOST_FOR_EXACT_HESSIAN", most)
        idata = glm.fit(1000, method="laplace", random_seed=0)
        found.append(draws_of(glm.predict(idata, X[:30]), "mu", "predictions"))
    exact, crude = found
    assert np.max(abs(crude.mean(axis=0) - exact.mean(axis=0)) / exact.std(axis=0)) < 0.2
    assert np.mean(crude.std(axis=0) / exact.std(axis=0)) == pytest.approx(1, abs=0.1)


def test_var_names_only_choose_what_is_returned():
    X, y, _ = simulated("poisson", 0)
    glm = bd.GLM(X, y, family="poisson", groups=np.arange(48) % 6, rate=0.1)
    whole, some = (
        glm.fit(20, method="laplace", random_seed=0, var_names=names).posterior
        for names in (None, ["w", "group_sd"])
    )
    assert some.to_dataset().equals(whole.to_dataset()[["w", "group_sd"]])


@pytest.mark.parametrize("family", FAMILIES[:3])
@pytest.mark.parametrize("between", [False, True])
@examples(2)
@given(seed=SEEDS)
def test_a_single_clear_effect_keeps_its_size_and_its_uncertainty(family, between, seed):
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(30), 10)
    X = rng.normal(size=(300, 5))
    X[:, 0] = (groups if between else np.arange(300)) % 2
    h = (2.5 if family == "bernoulli" else 1.5) * (X[:, 0] - 0.5)
    y = response(family, h + 0.4 * rng.normal(size=30)[groups], rng)[0]
    how = {"method": "auto" if family == "normal" else "laplace", "chains": 2, "random_seed": 0}
    found, plain = (
        draws_of(bd.GLM(X, y, family=family, groups=groups, **options).fit(400, **how))[:, 0]
        for options in ({"rates": [0, 0.1, 0.5, 0.9]}, {"rate": 0})
    )
    assert found.mean() == pytest.approx(plain.mean(), abs=plain.std())
    assert found.std() == pytest.approx(plain.std(), rel=0.2)
