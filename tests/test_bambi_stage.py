"""On a result of `bambi.fit`, Bambi's own calls and ArviZ's give the calibrated test stage."""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesdrop as bd

rng = np.random.default_rng(0)
x = rng.normal(5, 1, 1300)
FRAME = pd.DataFrame({"x": x, "y": rng.normal(2 * x, 0.3 * np.exp(0.2 * (x - 5)))})
TRAIN, FRESH = FRAME[:300], FRAME[300:]
OPTIONS = {"draws": 200, "chains": 2, "method": "laplace", "random_seed": 0, "progressbar": False}


@pytest.mark.parametrize(
    ("formulas", "shifted"), [(["y ~ x"], "sigma"), (["y ~ x", "sigma ~ x"], "sigma_Intercept")]
)
def test_bambis_predictions_and_arvizs_score_are_calibrated(formulas, shifted):
    model = bmb.Model(bmb.Formula(*formulas), TRAIN)
    idata = bd.bambi.fit(model, 0.2, **OPTIONS)
    fitted = idata["dropout_posterior"].to_dataset()
    assert idata.posterior[shifted].mean() < fitted[shifted].mean()
    assert idata.posterior["x"].mean() == pytest.approx(2, abs=3 * 0.3 / np.sqrt(300))
    assert az.loo(idata).elpd == pytest.approx(bd.bambi.loo(model, idata).elpd, abs=1e-6)
    assert az.loo(idata).elpd > bd.bambi.loo(model, idata, noise="posterior").elpd + 20
    assert len(az.psense_summary(idata)) == len(fitted)

    drawn = model.predict(idata, "response", FRESH, inplace=False, random_seed=0)
    y = np.concatenate(drawn.posterior_predictive["y"].values)
    errors = (FRESH["y"] - y.mean(axis=0)) / y.std(axis=0)
    assert abs(np.log(errors.std())) < 3 * np.sqrt(1 / 600 + 1 / 2000)
    with pytest.raises(ValueError, match="lost its `dropout_posterior`"):
        bd.bambi.loo(model, idata.drop_nodes("dropout_posterior"))


@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x", {"center_predictors": False}),
        ("y ~ 0 + side + x", {}),
        ("grade ~ x", {"family": "cumulative"}),
        ("grade ~ x", {"family": "categorical"}),
    ],
)
def test_bambi_predicts_what_was_calibrated_whatever_it_centred(formula, options):
    noisy = TRAIN["y"] + rng.normal(0, 2, len(TRAIN))
    rows = TRAIN.assign(
        side=np.resize(["a", "b"], len(TRAIN)), grade=pd.qcut(noisy, 3, list("pqr"))
    )
    model = bmb.Model(formula, rows, **options)
    idata = bd.bambi.fit(model, 0.5, log_densities=False, **OPTIONS)
    # On the fit's own rows, the score exceeds leave-one-out's by the number of parameters or so.
    score = bd.bambi.score(model, idata, rows)
    assert 0 < score.elpd - bd.bambi.loo(model, idata).elpd < 10
    last = rows["grade"] == "r"
    np.testing.assert_allclose(
        bd.bambi.score(model, idata, rows[last]).elpd_i, score.elpd_i[last.values]
    )


def test_interpret_reads_the_test_stage():
    model = bmb.Model("y ~ x", TRAIN)
    idata = bd.bambi.fit(model, 0.2, log_densities=False, **OPTIONS)
    found = bmb.interpret.predictions(model, idata, {"x": [4.0, 6.0]}).summary["estimate"]
    means = idata.posterior.to_dataset().mean()
    np.testing.assert_allclose(
        found, float(means["Intercept"]) + float(means["x"]) * np.array([4, 6])
    )
    assert "log_likelihood" not in idata.children


def test_the_noise_can_be_left_as_it_was_fitted():
    idata = bd.bambi.fit(bmb.Model("y ~ x", TRAIN), 0.2, noise="posterior", **OPTIONS)
    xr.testing.assert_equal(idata["posterior"].dataset, idata["dropout_posterior"].dataset)
