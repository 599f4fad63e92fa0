"""New data must reach an output, and a row's prediction may not borrow from the other rows."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import bayesdrop as bd
from bayesdrop.exceptions import DropoutWarning
from tests.workflow.test_matching import NEW, W, X, Y, draws, means

DAYS = np.arange(12)


def model_of(predictor, values=X):
    with pm.Model() as model:
        w = bd.Dropout("t", pm.Normal("w", shape=3), 0.3)
        mu = pm.Deterministic("mu", predictor(pm.Data("X", values), w))
        pm.Normal("y", mu, observed=Y)
    idata = draws(w=W)
    idata["constant_data"] = xr.Dataset({"X": xr.DataArray(values)})
    return idata, model


@pytest.mark.parametrize("rows", [7, 12])
@pytest.mark.parametrize(
    "predictor", [lambda _, w: X @ w, lambda x, w: X @ w + pt.zeros_like(x[0, 0])]
)
def test_data_that_nothing_reads_are_named(predictor, rows):
    idata, model = model_of(predictor)
    with pytest.raises(ValueError, match=r"\['X'\] reach no output.*pm.Data\('X'"):
        bd.predict(idata, model=model, data={"X": X[:rows] + 1})
    pm.set_data({"X": X[:rows] + 1}, model)
    with pytest.raises(ValueError, match=r"\['X'\] reach no output"):
        bd.predict(idata, model=model)


def test_unread_data_are_named_beside_data_that_are_read():
    idata, model = model_of(lambda x, w: x @ w + DAYS)
    pm.Data("day", DAYS, model=model)
    with pytest.raises(ValueError, match=r"\['day'\] reach no output"):
        bd.predict(idata, model=model, data={"X": X + 1, "day": DAYS + 1})


READERS = {
    "a Potential": lambda z, w: pm.Potential("p", -((z * w[0]) ** 2).sum()),
    "another observed variable": lambda z, w: pm.Normal("v", z * w[0], observed=[0.0, 0.0]),
    "observations": lambda z, w: pm.Normal("v", w[0], observed=z),
    "a Deterministic": lambda z, w: pm.Deterministic("d", (z - z.mean()) * w[0]),
}


@pytest.mark.parametrize("reader", READERS)
def test_data_that_something_else_reads_are_accepted(reader):
    idata, model = model_of(lambda x, w: x @ w)
    with model:
        READERS[reader](pm.Data("z", [1.0, 2.0]), model["w"])
    np.testing.assert_allclose(means(idata, model, {"X": NEW, "z": [3.0, 5.0]}), NEW @ W)


def test_data_may_only_set_the_number_of_rows():
    with pm.Model():
        pm.Normal("y", pm.Normal("w", shape=1), shape=pm.Data("x", Y).shape, observed=Y)
        drawn = bd.predict(draws(w=[1.0]), data={"x": Y[:7]}).predictions["y"]
    assert drawn.shape == (1, 1, 7)


def test_data_that_only_a_fitted_variables_prior_reads_are_named():
    with pm.Model(coords={"obs": range(12)}):
        mean = pm.Data("X", X, dims=("obs", "feature")) @ pm.Normal("w", shape=3)
        eta = pm.Normal("eta", mean, 1e-9, dims="obs")
        pm.Normal("y", pm.Deterministic("mu", 1 * eta), observed=Y, dims="obs")
        idata = draws({"obs": range(12)}, w=W, eta=("obs", Y))
        with pytest.raises(ValueError, match=r"through the prior of 'eta'.*`coords`"):
            bd.predict(idata, data={"X": X + 1})
        found = means(idata, None, {"X": X + 1}, coords={"obs": range(12, 24)})
    np.testing.assert_allclose(found, (X + 1) @ W, atol=1e-6)


SUMMARIES = {
    "standardised": (lambda x, w: (x - x.mean(0)) / x.std(0) @ w, X),
    "less the lowest": (lambda x, w: (x - x.min()) * w[0], DAYS),
    "over the highest": (lambda x, w: x / x.max() * w[0], DAYS),
    "shares": (lambda x, w: pt.special.softmax(x @ w, axis=0), X),
    "a centred predictor": (lambda x, w: x @ w - (x @ w).mean(), X),
    "a projection": (lambda x, w: x @ (x.T @ x) @ w, X),
    "ranks": (lambda x, w: pt.argsort(pt.argsort(x)) * w[0], Y),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("summary", SUMMARIES)
def test_a_summary_of_the_new_rows_is_refused(summary, rows):
    predictor, values = SUMMARIES[summary]
    idata, model = model_of(predictor, values)
    bd.predict(idata, model=model, data={"X": values[::-1]})
    with pytest.raises(ValueError, match=r"other rows of \['X'\].*values.mean\(\)"):
        bd.predict(idata, model=model, data={"X": values[:rows]})
    pm.set_data({"X": values[:rows]}, model)
    with pytest.raises(ValueError, match="other rows"):
        bd.predict(idata, model=model)


WITHIN_ROWS = {
    "the training mean": lambda x, w, xp: (x - X.mean(0)) / X.std(0) @ w,
    "a sum": lambda x, w, xp: (x * w).sum(axis=1),
    "a mean": lambda x, w, xp: (x - x.mean(axis=1, keepdims=True)) @ w,
    "a mean of parameters": lambda x, w, xp: x @ (w - w.mean()),
    "a running sum": lambda x, w, xp: xp.cumsum(x, axis=1) @ w,
    "a sort": lambda x, w, xp: xp.sort(x, axis=1) @ w,
    "a transpose": lambda x, w, xp: (w[:, None] * x.T).sum(axis=0),
}


@pytest.mark.parametrize("kind", WITHIN_ROWS)
def test_summaries_within_a_row_and_of_parameters_are_accepted(kind):
    fit = model_of(lambda x, w: WITHIN_ROWS[kind](x, w, pt))
    np.testing.assert_allclose(means(*fit, {"X": NEW}), WITHIN_ROWS[kind](NEW, W, np))


def test_a_total_over_the_new_rows_may_be_asked_for():
    idata, model = model_of(lambda x, w: x @ w)
    with model:
        pm.Deterministic("total", (model["mu"] / model["X"].shape[0]).sum())
        found = bd.predict(idata, data={"X": NEW}, var_names=["y", "total"]).predictions
    assert found["total"].item() == pytest.approx(np.mean(NEW @ W))


def test_a_series_that_starts_afresh_warns_and_one_that_goes_on_does_not():
    fit, longer = model_of(lambda x, w: pt.cumsum(x @ w)), np.r_[X, NEW]
    with pytest.warns(DropoutWarning, match="come before it.*put its rows before them"):
        np.testing.assert_allclose(means(*fit, {"X": NEW}), np.cumsum(NEW @ W))
    np.testing.assert_allclose(means(*fit, {"X": longer}), np.cumsum(longer @ W))


@pytest.mark.parametrize("is_centred_in_the_model", [True, False])
def test_a_summary_of_the_groups_data_is_refused_when_the_groups_change(is_centred_in_the_model):
    with pm.Model(coords={"g": list("abc")}) as model:
        u = pm.Data("u", W, dims="g")
        a = u - (u if is_centred_in_the_model else W).mean() + pm.Normal("z", dims="g")
        pm.Normal("y", pm.Deterministic("mu", a[pm.Data("code", DAYS % 3)]), observed=Y)
    fit = draws({"g": list("abc")}, z=("g", [0.0] * 3)), model
    wanted = W[2] - W.mean()
    assert means(*fit, {"code": [0]}, coords={"g": list("cab")}) == pytest.approx(wanted)
    if is_centred_in_the_model:
        with pytest.raises(ValueError, match=r"other rows of \['u'\]"):
            means(*fit, {"code": [0]}, coords={"g": list("ca")})
    else:
        assert means(*fit, {"code": [0]}, coords={"g": list("ca")}) == pytest.approx(wanted)


@pytest.mark.filterwarnings("ignore:Data in x contains missing values")
@pytest.mark.filterwarnings("ignore:.*Pareto")  # An imputed row weighs too much to be left out.
@pytest.mark.parametrize("gaps", [0, 4])
def test_pits_are_given_an_observed_parent(gaps):
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    y = 2 * x + rng.normal(size=100)
    with pm.Model():
        feature = pm.Normal("x", observed=np.where(np.arange(100) < gaps, np.nan, x))
        pm.Normal("y", feature * bd.Dropout("t", pm.Normal("w", 0, 5), 0.01), observed=y)
        idata = bd.sample(500, chains=2, method="laplace", random_seed=0, progressbar=False)
        ours = bd.loo_pit(idata, var_name="y", random_seed=0)["loo_pit"]["y"]
        bd.predict(bd.compute_log_likelihood(idata), extend_inferencedata=True, random_seed=0)
        theirs = az.loo_pit(idata, var_names="y")["y"]
    wanted = stats.norm.cdf(y - float(idata.posterior["w"].mean()) * x)[gaps:]
    # Five errors of a share of 1,000 draws, and 0.03 for leaving a row out of a slope.
    for found in (ours, theirs):
        np.testing.assert_allclose(found[gaps:], wanted, atol=5 * 0.5 / np.sqrt(1000) + 0.03)


def test_new_data_still_pass_through_an_observed_parent():
    with pm.Model():
        mediator = pm.Normal("m", pm.Data("x", Y) * pm.Normal("w", shape=1), 1e-9, observed=Y)
        pm.Normal("y", mediator, 1e-9, observed=Y)
        drawn = bd.predict(draws(w=[3.0]), data={"x": Y + 1}, var_names="y").predictions["y"]
    np.testing.assert_allclose(drawn[0, 0], 3 * (Y + 1), atol=1e-6)
