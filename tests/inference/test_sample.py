"""What `bd.sample` promises whatever the method."""

from functools import cache

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import special
from threadpoolctl import ThreadpoolController
from xarray import Dataset, DataTree

import bayesdrop as bd
from bayesdrop._inference import sample as inference
from bayesdrop.exceptions import (
    ApproximationWarning,
    ConvergenceWarning,
    DropoutWarning,
    UnsupportedModelError,
)
from benchmarks.reference_posteriors import Moments, logistic_model

METHODS = ("nuts", "step", "split_hmc", "laplace", "regression_vb", "advi")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = RNG.normal(X @ [1.0, -1.0, 0.0], 0.5)


def run(model, method="auto", draws=200, random_seed=1, **options):
    if method in ("auto", *METHODS[:3]):
        options = {"tune": 200, "cores": 1} | options
    options |= {"chains": 2, "random_seed": random_seed, "quiet": True}
    return bd.sample(draws, model=model, method=method, **options)


@cache
def model():
    with pm.Model(coords={"feature": ["größe", "a/b", "c"]}) as model:
        w = pm.Normal("w", dims="feature", initval=np.full(3, 0.1))
        sigma = pm.HalfNormal("sigma", initval=2.0)
        mu = pm.Deterministic("mu", pm.Data("X", X) @ bd.Dropout("w_tilde", w, 0.2, rescale=False))
        pm.Normal("y", mu, sigma, observed=Y)
    return model


@cache
def result(method):
    # Only the form of ADVI's result is at stake here, so it may stop early.
    return run(model(), method, **({"tolerance": 1} if method == "advi" else {}))


@pytest.mark.parametrize("method", METHODS)
def test_every_result_has_the_same_form(method, tmp_path):
    idata, nuts = result(method), result("nuts")
    stats = {"sample_stats"} if method in METHODS[:3] else set()
    assert set(idata.children) == {"posterior", "observed_data", "constant_data"} | stats
    posterior = idata.posterior.to_dataset()
    assert {name: var.dims[2:] for name, var in posterior.items()} == {
        "w": ("feature",),
        "sigma": (),
        "mu": ("mu_dim_0",),
    }
    xr.testing.assert_equal(posterior.coords.to_dataset(), nuts.posterior.coords.to_dataset())
    np.testing.assert_allclose(posterior["mu"], 0.8 * posterior["w"].values @ X.T, atol=1e-12)
    np.testing.assert_array_equal(idata.observed_data["y"], Y)
    assert (posterior.attrs["method"], posterior.attrs["expectation"]) == (method, "exact")
    assert ("pareto_k" in posterior.attrs) == (not stats)
    assert len(az.summary(idata, var_names=["w", "sigma"])) == 4
    az.plot_dist(idata, var_names="sigma")
    plt.close("all")
    idata.to_netcdf(tmp_path / "result.nc")


@pytest.mark.parametrize("method", METHODS)
def test_equal_seeds_give_equal_draws(method):
    options = {"tolerance": 1} if method == "advi" else {}
    again = run(model(), method, random_seed=np.random.default_rng(1), var_names="w", **options)
    assert list(again.posterior.data_vars) == ["w"]
    np.testing.assert_array_equal(again.posterior["w"], result(method).posterior["w"])


def test_the_model_is_left_as_it_was():
    result("laplace")
    assert [rv.name for rv in model().free_RVs] == ["w", "sigma", "w_tilde_mask"]
    assert model().rvs_to_initial_values[model()["sigma"]] == 2.0


@pytest.mark.filterwarnings("ignore:.*Pareto k")
def test_laplace_takes_the_mode_in_unconstrained_space_with_its_jacobian():
    with pm.Model() as gamma:
        pm.Gamma("tau", 3, 1)
    log_tau = np.log(run(gamma, "laplace", draws=10_000).posterior["tau"].values)
    assert log_tau.mean() == pytest.approx(1.0986, abs=0.015)
    assert log_tau.std() == pytest.approx(0.5774, abs=0.01)


def test_a_diagonal_fit_of_a_correlated_posterior_warns_that_it_is_poor():
    with pm.Model() as ridge:
        pm.Normal("b", pm.Normal("a"), 0.05)
    with pytest.warns(ApproximationWarning, match="Pareto k"):
        idata = run(ridge, "regression_vb", covariance="diagonal")
    assert idata.posterior.attrs["pareto_k"] > 0.7
    assert run(ridge, "regression_vb").posterior.attrs["pareto_k"] == 0


@pytest.mark.filterwarnings("ignore:.*Pareto k")
@pytest.mark.parametrize("method", ["nuts", "laplace", "regression_vb"])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_perfectly_separated_data_give_finite_estimates(rate, method):
    w = run(logistic_model(X, X[:, 0] > 0, np.full(3, rate)), method).posterior["w"]
    assert np.isfinite(w).all()
    assert 1 < w.sel(feature="x0").mean() < 10


def test_draws_that_reach_the_kernels_cap_warn():
    with pm.Model(coords={"feature": ["x0", "x1", "x2"]}) as huge:
        w = bd.Dropout("w_tilde", pm.Normal("w", 1e4, 1e-3, dims="feature"), np.full(3, 0.3))
        pm.Bernoulli("y", logit_p=X @ w, observed=X[:, 0] > 0)
    with pytest.warns(ApproximationWarning, match="cost cap"):
        run(huge, "laplace", draws=10)


@pytest.fixture(scope="module")
def kinked():
    """No exact form, since the clip is a kink, though one too far out to move the posterior."""
    x, y = X[:, 0], Y + X[:, 1]
    with pm.Model() as model:
        w = bd.Dropout("w_tilde", pm.Normal("w"), 0.3, noise="gaussian")
        pm.StudentT("y", nu=3, mu=(x * w).clip(-50, 50), sigma=0.5, observed=y)
    nodes, weights = special.roots_hermitenorm(80)
    grid = np.linspace(0, 2, 201)
    thinned = np.outer(grid, 1 + np.sqrt(0.3 / 0.7) * nodes)[..., None]
    loglik = -2 * np.log1p((y - x * thinned) ** 2 / 0.75).sum(-1) @ weights / weights.sum()
    p = special.softmax(loglik - grid**2 / 2)
    return model, Moments(np.array([p @ grid]), np.sqrt([p @ (grid - p @ grid) ** 2]))


@pytest.mark.compiled
def test_auto_takes_the_step_where_nothing_is_exact_and_says_so_once(kinked):
    model, truth = kinked
    with pytest.warns(ApproximationWarning, match="'y' has no exact expectation.*step") as caught:
        idata = run(model, draws=1500)
    assert sum(issubclass(each.category, DropoutWarning) for each in caught) == 1
    assert idata.posterior.attrs["method"] == "step"
    assert idata.posterior.attrs["expectation"] == "monte_carlo"
    error, ratio = Moments.of(idata).errors(truth)
    assert error < 0.15
    assert abs(ratio - 1) < 0.15


@pytest.mark.parametrize("method", ["nuts", "laplace"])
def test_fixed_masks_report_their_error(kinked, method):
    model, truth = kinked
    with pytest.warns(ApproximationWarning, match="fixed Sobol masks"):
        idata = run(model, method, draws=1000, n_masks=64)
    assert 0 < idata.posterior.attrs["expectation_error"] < 0.1
    assert Moments.of(idata).errors(truth)[0] < 0.2


@pytest.mark.filterwarnings("ignore:.*Pareto k")
def test_too_few_fixed_masks_warn():
    with pm.Model() as sharp:
        pm.Normal("y", X @ bd.Dropout("w_tilde", pm.Normal("w", shape=3), 0.3), 0.05, observed=Y)
    with pytest.warns(ApproximationWarning, match="fixed masks may have moved"):
        run(sharp, "laplace", expectation="monte_carlo", n_masks=2)


@pytest.mark.parametrize(("features", "method"), [(3, "nuts"), (12, "step")])
def test_auto_leaves_a_large_enumeration_to_the_step(features, method, chosen_method):
    with pm.Model():
        w = bd.Dropout("w_tilde", pm.Normal("w", shape=features), 0.3)
        mu = np.random.default_rng(0).normal(size=(200, features)) @ w
        pm.Laplace("y", mu, 1, observed=np.zeros(200))
        assert chosen_method() == method


def test_nuts_leaves_a_discrete_variable_to_pymc():
    with pm.Model() as mixed:
        w = bd.Dropout("w_tilde", pm.Normal("w"), 0.5)
        pm.Normal("y", w + 2 * pm.Bernoulli("shift", 0.5), observed=2.0)
    # The expected log density is that of y ~ N(w + 2 shift, 1) with w's precision raised to 2.
    odds = np.exp(2**2 / (2 * 1.5))
    shift = run(mixed, draws=2000, nuts_sampler="pymc").posterior["shift"]
    assert shift.mean() == pytest.approx(odds / (1 + odds), abs=0.04)


# ArviZ divides by the variance within chains that never move. `pytest.warns` raises that again
# from a module of its own, which no filter by module would match.
@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")
def test_chains_that_disagree_warn():
    starts = [{"w": np.full(3, 50.0)}, {"w": np.full(3, -50.0)}]
    with pytest.warns(ConvergenceWarning, match="R-hat"):
        run(model(), "step", tune=0, initvals=starts, max_treedepth=1)


def test_an_option_left_over_from_a_sampler_warns():
    with pytest.warns(DropoutWarning, match="`tune` has no effect"):
        run(model(), "laplace", tune=100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hmc"}, "method must be one of 'auto', 'nuts'"),
        ({"expectation": "mean"}, "expectation must be one of"),
        ({"method": "step", "expectation": "gaussian"}, "correction an approximation"),
        ({"method": "step", "n_masks": 4}, "n_masks.*at least 16"),
        ({"draws": 0}, "draws must be"),
        ({"draws": 10.5}, "draws must be"),
        ({"tune": -1}, "tune must be"),
        ({"chains": 0}, "chains must be"),
        ({"random_seed": -1}, "random_seed must be"),
        ({"target_accept": 1.5}, "target_accept must be"),
        ({"covariance": "diagonal"}, "'nuts' takes no option 'covariance'"),
        ({"method": "advi", "covariance": "low_rank"}, "covariance must be one of"),
        ({"method": "advi", "tolerance": 0}, "tolerance must be"),
        ({"method": "laplace", "target_accept": 0.9}, "takes no option 'target_accept'"),
        ({"idata_kwargs": {"log_likelihood": True}}, "takes no option 'idata_kwargs'"),
        ({"var_names": ["w_tilde"]}, "var_names must be one of 'w', 'sigma', 'mu'"),
        ({"initvals": {"b": 0}}, "initvals must be one of 'w', 'sigma'"),
        ({"model": "linear"}, "must be a pm.Model"),
    ],
)
def test_a_bad_argument_is_named_before_any_compiling(options, message, monkeypatch):
    options = {"model": model()} | options
    monkeypatch.setattr(pytensor, "function", None)
    with pytest.raises((TypeError, ValueError), match=message):
        bd.sample(**options)


def test_minibatches_are_sent_to_pm_fit():
    with pm.Model() as batched:
        x, y = pm.Minibatch(X, Y, batch_size=8)
        w = bd.Dropout("w_tilde", pm.Normal("w", shape=3), 0.3)
        pm.Normal("y", x @ w, observed=y, total_size=40)
    with pytest.raises(UnsupportedModelError, match=r"pm\.fit"):
        bd.sample(model=batched)


@pytest.mark.slow
def test_a_glm_takes_every_method(monkeypatch):
    def draw_posterior(*_, method, **options):
        return DataTree.from_dict({"posterior": Dataset(attrs={"method": method})}), None

    monkeypatch.setattr(inference, "draw_posterior", draw_posterior)
    glm = bd.GLM(X, Y, rate=0.3, groups=np.arange(40) % 4)
    used = (glm.fit(method=method).posterior.attrs["method"] for method in inference.METHODS)
    assert tuple(used) == ("collapsed", *inference.METHODS[1:])


@pytest.mark.compiled(always=True)
def test_parallel_chains_share_the_threads_of_blas(monkeypatch):
    def threads():
        return {each["num_threads"] for each in openblas.info()}

    def sample(**options):
        raise RuntimeError(f"{threads()} threads")

    openblas = ThreadpoolController().select(internal_api="openblas")
    if not openblas.info():
        pytest.skip("only OpenBLAS is limited")
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.setattr(pm, "sample", sample)
    with openblas.limit(limits=2):
        for cores, expected in [(1, 2), (2, 1)]:
            with pytest.raises(RuntimeError, match=f"{expected}. threads"):
                run(model(), "nuts", cores=cores)
            assert threads() == {2}
