"""The calibrated test stage of a hand-written model, and the groups that ArviZ reads."""

import json
import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import optimize, special, stats

import bayesdrop as bd
from bayesdrop._stage.calibration import as_arrays
from bayesdrop._stage.record import amend_record
from bayesdrop._workflow.model_calibration import find_calibration
from bayesdrop.exceptions import ApproximationWarning

rng = np.random.default_rng(0)
ROWS, RATE, NOISE, PRIOR = 120, 0.3, 0.3, 1.0
X = rng.normal(size=(ROWS, 2))
Y = X @ [2.0, -1.0] + NOISE * rng.normal(size=ROWS)


def build(rate=RATE, X=X, y=Y):
    with pm.Model(coords={"obs": range(len(y))}) as model:
        w = bd.Dropout("w_tilde", pm.Normal("w", 0, PRIOR, shape=X.shape[1]), rate)
        h = pm.Deterministic("mu", pm.Data("X", X, dims=("obs", "feature")) @ w, dims="obs")
        pm.Normal("y", h, pm.LogNormal("sigma", 0, 2), observed=y, dims="obs")
    return model


def exact(rate=RATE, X=X, y=Y, count=2000, prior_power=1.0):
    """Independent draws: σ from a grid with w integrated out, and then w from its normal."""
    rng, sigma = np.random.default_rng(1), np.geomspace(0.02, 30, 3000)
    scales, axes = np.linalg.eigh(X.T @ X + np.diag(rate / (1 - rate) * (X**2).sum(0)))
    precision = scales / sigma[:, None] ** 2 + prior_power / PRIOR**2
    mean = (axes.T @ X.T @ y) / sigma[:, None] ** 2 / precision
    log_p = (mean**2 * precision - np.log(precision)).sum(1) / 2 - y @ y / sigma**2 / 2
    log_p += prior_power * stats.lognorm.logpdf(sigma, 2) + (1 - len(y)) * np.log(sigma)
    k = rng.choice(len(sigma), count, p=special.softmax(log_p))
    w = (mean[k] + rng.normal(size=mean[k].shape) / precision[k] ** 0.5) @ axes.T
    draws = {"w": w.reshape(2, count // 2, -1), "sigma": sigma[k].reshape(2, -1)}
    groups = {"posterior": draws, "observed_data": {"y": y}, "constant_data": {"X": X}}
    return az.from_dict(groups, dims={"y": ["obs"], "X": ["obs", "feature"]})


def flat(idata, name):
    return np.concatenate(idata.posterior[name].values)


def shift_of(idata):
    return json.loads(idata.posterior.attrs["calibration"])["shifts"]["sigma"]["by"]


@pytest.fixture(scope="module")
def fitted():
    return bd.sample(200, model=build(), method="laplace", random_seed=0, progressbar=False)


@pytest.fixture(scope="module")
def refits():
    """For each row, draws of its mean and of σ from a fit without it."""
    fits = (exact(X=np.delete(X, i, 0), y=np.delete(Y, i)) for i in range(ROWS))
    return np.array([(flat(f, "w") @ x, flat(f, "sigma")) for f, x in zip(fits, X, strict=True)])


def refitted_score(refits, gain=1.0, shift=0.0):
    """The predictor's spread is of no account beside σ, so it is left as it is."""
    means = refits[:, 0].mean(axis=1, keepdims=True)
    h = refits[:, 0] + (gain - 1) * means
    terms = stats.norm.logpdf(Y[:, None], h, refits[:, 1] * np.exp(shift))
    return np.sum(special.logsumexp(terms, axis=1) - np.log(terms.shape[1]))


@pytest.fixture(scope="module")
def best(refits):
    return optimize.minimize(lambda at: -refitted_score(refits, *at), [1, 0], method="Nelder-Mead")


def test_the_gain_and_the_shift_are_those_that_real_refits_choose(fitted, refits, best):
    draws = bd.calibrated(fitted, model=build()).posterior
    gain = draws["w_tilde"].mean(("chain", "draw")) / flat(fitted, "w").mean(axis=0)
    # The mean of 400 draws of w errs by 0.4%.
    np.testing.assert_allclose(gain, best.x[0], rtol=4 * 0.004)
    h = np.concatenate(draws["mu"].values)
    ours = np.mean(draws["sigma"].values ** 2) + h.var(axis=0).mean()
    wanted = np.mean(refits[:, 1] ** 2) * np.exp(2 * best.x[1]) + refits[:, 0].var(axis=1).mean()
    # σ and the predictor's spread trade off. Their sum is known to 13% from 120 rows.
    assert ours == pytest.approx(wanted, rel=0.13)
    assert best.x[1] < -0.4


@pytest.mark.parametrize("noise", ["loo", "posterior"])
def test_both_loos_agree_with_real_refits(refits, best, noise):
    idata, model = exact(), build()
    ours = bd.loo(idata, model=model, noise=noise)
    assert bd.compute_log_likelihood(idata, model=model, noise=noise) is idata
    theirs = az.loo(idata, pointwise=True)
    np.testing.assert_allclose(theirs.elpd_i, ours.elpd_i, atol=1e-8)
    np.testing.assert_allclose(theirs.pareto_k, ours.pareto_k, atol=1e-6)
    # The sum's sd over draws is near 20, so its mean over 2,000 errs by 0.45.
    wanted = -best.fun if noise == "loo" else refitted_score(refits)
    assert ours.elpd == pytest.approx(wanted, abs=4 * 0.45)


def test_at_rate_0_the_groups_are_pymcs_own():
    idata, model = exact(0, count=200), build(0)
    theirs = pm.compute_log_likelihood(
        idata.copy(), model=bd.without_dropout(model), progressbar=False
    )
    pm.stats.compute_log_prior(theirs, model=bd.without_dropout(model), progressbar=False)
    bd.compute_log_prior(bd.compute_log_likelihood(idata, model=model), model=model)
    for group in "log_likelihood", "log_prior":
        xr.testing.assert_allclose(idata[group].dataset, theirs[group].dataset, atol=1e-8)
    assert bd.loo(idata, model=model).elpd == pytest.approx(az.loo(theirs).elpd, abs=1e-6)


def test_power_scaling_agrees_with_a_refit_under_the_scaled_prior():
    rows, power = slice(8), 1.5
    idata = bd.compute_log_prior(
        exact(X=X[rows], y=Y[rows], count=8000), model=build(RATE, X[rows], Y[rows])
    )
    total = idata.log_prior["w"].sum("w_dim_0") + idata.log_prior["sigma"]
    weights = np.exp(
        total.azstats.power_scale_lw(alpha=power, dim=["chain", "draw"])
    ).values.ravel()
    w = flat(idata, "w")[:, 0]
    refit = flat(exact(X=X[rows], y=Y[rows], count=80_000, prior_power=power), "w")[:, 0]
    error = w.std() * np.sqrt(np.sum((weights / weights.sum()) ** 2) + 1 / len(refit))
    assert np.average(w, weights=weights) == pytest.approx(refit.mean(), abs=4 * error)
    assert abs(w.mean() - refit.mean()) > 8 * error


def test_the_log_likelihood_moves_with_the_draws_as_the_fits_does():
    idata = bd.compute_log_likelihood(exact(count=100), model=build())
    w, sigma = flat(idata, "w"), flat(idata, "sigma")[:, None]
    expected = (
        stats.norm.logpdf(Y, w @ X.T, sigma) - RATE / (1 - RATE) * w**2 @ X.T**2 / sigma**2 / 2
    )
    gaps = np.concatenate(idata.log_likelihood["y"].values) - expected
    np.testing.assert_allclose(gaps - gaps[0], 0, atol=1e-8)
    assert "not log densities" in idata.log_likelihood.attrs["description"]


def test_a_prior_that_a_mask_reaches_is_averaged():
    with pm.Model() as model:
        a = pm.Normal("a", bd.Dropout("t", pm.Normal("mu"), RATE), shape=2)
        pm.Normal("y", a, observed=[0.0, 1.0])
    mu, a = rng.normal(size=(1, 5)), rng.normal(size=(1, 5, 2))
    found = bd.compute_log_prior(az.from_dict({"posterior": {"mu": mu, "a": a}}), model=model)
    kept, dropped = stats.norm.logpdf(a, mu[..., None] / (1 - RATE)), stats.norm.logpdf(a)
    np.testing.assert_allclose(found.log_prior["a"], (1 - RATE) * kept + RATE * dropped)


def sd_and_mu(idata, model, **options):
    drawn = bd.predict(idata, model=model, var_names=["y", "mu"], random_seed=0, **options)
    drawn = drawn["predictions" if "data" in options else "posterior_predictive"]
    return float((drawn["y"] - drawn["mu"]).std()), drawn["mu"].values


def test_the_calibration_survives_saving_and_thinning(fitted, tmp_path):
    model, factor = build(), np.exp(shift_of(fitted))
    fitted.to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    thinned = xr.load_datatree(tmp_path / "draws.nc").isel(draw=slice(0, 60, 10))
    plain = bd.without_dropout(model)
    (wide, flat_mu), (narrow, mu) = (
        sd_and_mu(thinned, plain, noise=n) for n in ("posterior", "loo")
    )
    assert narrow / wide == pytest.approx(factor)
    wanted = (X @ np.linalg.lstsq(X, Y)[0]).std()
    assert (mu.std(), flat_mu.std()) == pytest.approx((wanted, (1 - RATE) * wanted), rel=0.05)
    assert sd_and_mu(thinned, model, dropout=True)[0] == pytest.approx(wide, rel=0.1)


def test_draws_from_elsewhere_are_calibrated_on_the_data_that_they_record():
    idata, model = exact(count=200), build()
    before = idata.copy(deep=True)
    first = sd_and_mu(idata, model, data={"X": X[:7]})[0]
    pm.set_data({"X": X[:7]}, model, coords={"obs": range(7)})
    assert sd_and_mu(idata, model, data={"X": X[:7]})[0] == pytest.approx(first)
    assert first < 0.7 * flat(idata, "sigma").mean()
    assert idata.identical(before)
    assert "y" not in bd.predict(idata, model=model).get("observed_data", ())


def test_a_correction_that_cannot_be_trusted_says_so():
    with pytest.warns(ApproximationWarning, match="needs the model with its nodes"):
        bd.predict(exact(count=50), model=bd.without_dropout(build()))
    with pytest.warns(ApproximationWarning, match="fewer than 25 draws"):
        bd.predict(exact(count=10), model=build())
    with pytest.raises(ValueError, match="noise must be one of"):
        bd.predict(exact(count=10), model=build(), noise="fitted", dropout=True)


def test_nothing_is_computed_at_rate_0(monkeypatch):
    monkeypatch.setattr("bayesdrop._workflow.model_calibration.ModelRoute", None)
    idata = bd.sample(30, model=build(0), method="laplace", random_seed=0, progressbar=False)
    assert json.loads(idata.posterior.attrs["calibration"])["shifts"] == {}


@pytest.mark.parametrize(
    ("rate", "source"), [(0.02, "folds"), (0.2, "folds"), (0.6, "leave-one-out")]
)
def test_a_wide_model_is_calibrated(rate, source, monkeypatch):
    def exact_fits(models, name, options, is_checked):
        return [lambda fold: as_arrays(exact(rate, X[fold.train], y[fold.train], 200).posterior)]

    # Ten runs of NUTS would take most of this file's time. The next test has real refits.
    monkeypatch.setattr("bayesdrop._workflow.model_calibration.prepare_fits", exact_fits)
    rng = np.random.default_rng(2)
    X = rng.normal(size=(1080, 50))
    y = X @ rng.normal(size=50) * 0.4 + NOISE * rng.normal(size=len(X))
    model, idata = build(rate, X[:80], y[:80]), exact(rate, X[:80], y[:80], 400)
    found = find_calibration(idata, model)
    amend_record(idata, calibration=found)
    assert (found.source, found.spread < 0.9) == (source, True)
    drawn = bd.predict(idata, model=model, data={"X": X[80:]}, random_seed=0).predictions
    assert list(drawn.data_vars) == ["y"]
    mean, sd = drawn["y"].mean(("chain", "draw")), drawn["y"].std(("chain", "draw"))
    # Held-out rows share their fits, which about halves their number.
    assert abs(np.log(((y[80:] - mean) / sd).std())) < 3 * np.sqrt(1 / 80)
    with warnings.catch_warnings(action="ignore"):  # of Pareto k
        score = bd.loo(idata, model=model)
    fresh = stats.norm.logpdf(y[80:], mean, sd).mean()
    if source == "folds":  # Unreliable weights flatter the fit, and ArviZ says so.
        assert score.warning
    else:
        assert score.elpd == pytest.approx(80 * fresh, abs=4 * score.se)


def test_folds_stand_in_for_weights_that_are_unreliable(monkeypatch, fitted):
    monkeypatch.setattr("bayesdrop._stage.weights._RELIABLE_WEIGHTS", 2)
    monkeypatch.setattr("bayesdrop._workflow.model_calibration.fold_count", lambda rows: 3)
    monkeypatch.setattr("bayesdrop._routes.model.refits.PARETO_DRAWS", 30)
    found = find_calibration(fitted, build())
    assert found.source == "folds"
    assert found.shifts["sigma"].by == pytest.approx(shift_of(fitted), abs=np.sqrt(1 / ROWS))


def test_a_frames_index_labels_the_rows(fitted):
    new = pd.DataFrame(X[:3], index=["größe", "a/b", "$x$"])
    drawn = bd.predict(fitted, model=build(), data={"X": new}).predictions
    assert list(drawn["obs"].values) == list(new.index)
    twice = bd.predict(fitted, model=build(), data={"X": new.iloc[[0, 0]]}).predictions
    assert list(twice["obs"].values) == [0, 1]


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_arviz_runs_its_own_checks(fitted):
    idata = fitted.copy()
    with build():
        assert bd.predict(idata, extend_inferencedata=True, random_seed=0) is idata
        bd.compute_log_prior(bd.compute_log_likelihood(idata))
        ours = bd.loo_pit(idata, random_seed=0)["loo_pit"]["y"]
    # Two sets of 400 predictive draws, whose PITs each have an sd of 0.025 at most.
    assert float((az.loo_pit(idata)["y"] - ours).std()) < 0.04
    errors = Y - X @ np.linalg.lstsq(X, Y)[0]
    assert az.loo_metrics(idata).mean == pytest.approx(errors.std(), rel=0.1)
    assert az.loo_r2(idata, "y").mean == pytest.approx(1 - errors.var() / Y.var(), abs=0.03)
    assert len(az.psense_summary(idata, var_names=["w", "sigma"])) == 3
    for plot in az.plot_ppc_dist, az.plot_loo_pit, az.plot_loo_interval:
        plot(idata)
    az.plot_psense_dist(idata, var_names="sigma")
    plt.close("all")


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_no_fault_in_the_calibration_loses_the_fit(fault, monkeypatch):
    def fail(*_):
        raise fault("no")

    monkeypatch.setattr("bayesdrop._routes.model.route.find_dispersions", fail)
    monkeypatch.setattr("bayesdrop._inference.approximate.PARETO_DRAWS", 100)
    with warnings.catch_warnings(record=True, action="always") as caught:
        idata = bd.sample(30, model=build(), method="laplace", random_seed=0, progressbar=False)
    monkeypatch.undo()
    words = "Interrupted while calibrating" if fault is KeyboardInterrupt else "RuntimeError: no"
    assert words in str(caught[-1].message)
    assert sd_and_mu(idata, build())[0] < 0.7 * flat(idata, "sigma").mean()


@pytest.mark.filterwarnings("ignore:invalid value")  # at the start that the fit avoids
def test_refits_start_where_the_fit_ended(monkeypatch):
    monkeypatch.setattr("bayesdrop._stage.weights._RELIABLE_WEIGHTS", 2)
    monkeypatch.setattr("bayesdrop._workflow.model_calibration.fold_count", lambda rows: 2)
    with pm.Model(), warnings.catch_warnings(action="ignore", category=ApproximationWarning):
        h = X[:, 0] * bd.Dropout("t", pm.Normal("w"), RATE) + pm.math.log(pm.Normal("c"))
        pm.Normal("y", h, pm.HalfNormal("sigma"), observed=Y)
        idata = bd.sample(
            30, method="laplace", initvals={"c": 1.0}, random_seed=0, progressbar=False
        )
    assert json.loads(idata.posterior.attrs["calibration"])["source"] == "folds"


def test_a_likelihood_with_a_total_size_is_predicted():
    with pm.Model() as model:
        h = X @ bd.Dropout("w_tilde", pm.Normal("w", shape=2), RATE)
        pm.Normal("y", h, pm.HalfNormal("sigma"), observed=Y, total_size=2 * ROWS)
    drawn = bd.predict(exact(count=200), model=model, random_seed=0).posterior_predictive["y"]
    assert float(drawn.std(("chain", "draw")).mean()) < 0.7 * flat(exact(), "sigma").mean()
