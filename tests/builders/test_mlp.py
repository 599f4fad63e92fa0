import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse, stats

import bayesdrop as bd
from bayesdrop.exceptions import ApproximationWarning
from tests.conftest import compiling
from tests.oracles import bernoulli_loglik, expectation, interpreted, rows_and_gradient

rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, size=(300, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1] ** 2 / 2 + 0.1 * rng.normal(size=300)


def random_point(mlp):
    return {k: rng.normal(size=v.shape) for k, v in mlp.model.initial_point().items()}


def as_result(mlp, point, count=1):
    values = point | {"sigma": np.exp(point.get("sigma_log__", 0))}
    dims = mlp.model.named_vars_to_dims
    variables = {
        k: (("chain", "draw", *dims.get(k, ())), np.broadcast_to(v, (1, count, *v.shape)))
        for k, v in values.items()
    }
    coords = {dim: list(labels) for dim, labels in mlp.model.coords.items() if dim != "obs"}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables, coords)})


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
@pytest.mark.parametrize("hidden", [(5,), (3, 2)])
def test_the_density_equals_enumeration(family, hidden):
    x, y = X[:20], Y[:20] if family == "normal" else Y[:20] > 0.5
    mlp = bd.MLP(x, y, hidden=hidden, family=family, rate=0.3)
    point = random_point(mlp)

    def loglik(z):
        units = (x - np.median(x, 0)) / (x.std(0) * 20 / 19)
        for k, factors in enumerate(np.split(z, np.cumsum(hidden)[:-1]), 1):
            units = np.tanh(point[f"b_{k}"] + units @ point[f"w_{k}"]) * factors
        h = point["intercept"] + units @ point["w"]
        if family == "bernoulli":
            return bernoulli_loglik(y, h)
        return stats.norm.logpdf(y, y.mean() + y.std() * h, np.exp(point["sigma_log__"]))

    averaged, wanted = bd.average_masks(mlp.model), expectation(loglik, [0.3] * 5)
    assert averaged.expectations == {"y": "exact" if len(hidden) == 1 else "enumerate"}
    np.testing.assert_allclose(rows_and_gradient(averaged, point)[0], wanted, atol=1e-6)
    if len(hidden) == 1:
        np.testing.assert_allclose(
            mlp._expected(mlp._draws(as_result(mlp, point)), False)[0], wanted, atol=1e-6
        )


def test_masked_predictions_average_to_the_test_stage_network():
    mlp = bd.MLP(X, Y, hidden=6, rate=0.3)
    point = random_point(mlp)
    idata, plain = as_result(mlp, point, 2000), bd.without_dropout(mlp.model)
    [mean] = plain.replace_rvs_by_values([plain["y"].owner.inputs[2]])
    single = mlp.predict(idata, X[:3], noise="posterior").predictions["mu"][0]
    np.testing.assert_allclose(single[0], interpreted(plain, mean)(point)[:3])
    masked = mlp.predict(idata, X[:3], dropout=True, random_seed=0).predictions["mu"][0]
    assert (abs(masked.mean("draw") - single[0]) < 4 * masked.std("draw") / np.sqrt(2000)).all()


def test_frames_and_sparse_matrices_give_the_same_network():
    mlp = bd.MLP(X, Y, hidden=3)
    point = random_point(mlp)
    found = [
        rows_and_gradient(bd.average_masks(bd.MLP(form(X), Y[:, None], hidden=3).model), point)[0]
        for form in (np.asarray, pd.DataFrame, sparse.csr_array)
    ]
    np.testing.assert_allclose(found[1:], [found[0]] * 2)


@pytest.fixture(scope="module")
def fitted():
    mlp = bd.MLP(X[:150], Y[:150], hidden=(12,), rate=0.02)
    with compiling():
        return mlp, mlp.fit(300, tune=300, chains=2, cores=1, random_seed=0, progressbar=False)


def test_a_curve_is_predicted_better_than_by_a_glm_with_honest_intervals(fitted):
    mlp, idata = fitted
    glm = bd.GLM(X[:150], Y[:150])
    curved, straight = (
        model.predict(draws, X[150:], random_seed=0).predictions
        for model, draws in ((mlp, idata), (glm, glm.fit(random_seed=0)))
    )
    errors = [
        float(((p["mu"].mean(("chain", "draw")) - Y[150:]) ** 2).mean()) for p in (curved, straight)
    ]
    assert errors[0] < errors[1] / 2
    low, high = curved["y"].quantile([0.05, 0.95], ("chain", "draw"))
    # Binomial error on the held-out rows, and as much again for the rows that set the scale.
    assert abs(((low < Y[150:]) & (Y[150:] < high)).mean() - 0.9) < 3 * np.sqrt(2 * 0.09 / 150)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_equals_that_of_the_model(fitted):
    mlp, idata = fitted
    np.testing.assert_allclose(
        mlp.loo(idata).elpd_i, bd.loo(idata, model=mlp.model).elpd_i, atol=1e-6
    )


def test_a_saved_network_predicts_the_same(fitted, tmp_path):
    mlp, idata = fitted
    mlp.save(tmp_path / "net.nc", idata)
    again, draws = bd.load(tmp_path / "net.nc")
    assert repr(again) == repr(mlp)
    assert again.predict(draws, X[:4], random_seed=1).equals(
        mlp.predict(idata, X[:4], random_seed=1)
    )


@pytest.mark.filterwarnings(
    "ignore::bayesdrop.exceptions.ConvergenceWarning", "ignore:Estimated shape"
)
def test_a_deep_network_goes_through_the_step():
    mlp = bd.MLP(X[:40], Y[:40] > 0.5, hidden=(12, 10), family="bernoulli", rate=0.05)
    idata = mlp.fit(40, tune=100, chains=1, max_treedepth=5, random_seed=0, progressbar=False)
    assert (idata.posterior.attrs["method"], idata.posterior.attrs["expectation"]) == (
        "step",
        "monte_carlo",
    )
    with pytest.warns(ApproximationWarning, match="deep network"):
        assert mlp.loo(idata).elpd > 40 * np.log(0.5)


@pytest.mark.parametrize(
    "bad",
    [
        {"hidden": ()},
        {"hidden": (0,)},
        {"hidden": 2.5},
        {"family": "poisson"},
        {"rate": 1},
        {"prior_scale": -1},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        bd.MLP(X, Y, **bad)
