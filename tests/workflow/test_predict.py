import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import bayesdrop as bd
from bayesdrop._stage.calibration import Calibration
from bayesdrop._stage.record import amend_record

rng = np.random.default_rng(0)
NAMES, W, A = ["größe", "a/b", "$x$"], np.array([1.0, -2.0, 0.5]), np.array([10.0, 20.0])
X, NEW = rng.normal(size=(16, 3)), rng.normal(size=(18, 3))
DRAWS = 1000


def build(rows="obs", response=np.asarray, **node):
    with pm.Model(coords={"feature": NAMES, "obs": list("abcdefghijklmnop")}) as model:
        w, a = pm.Normal("w", dims="feature", initval=np.ones(3)), pm.Normal("a", shape=2)
        design = pm.Data("X", X, dims=rows and (rows, "feature"))
        h = design @ bd.Dropout("w_tilde", w, 0.2, **node) + a[pm.Data("group", np.array(1))]
        mu = pm.Deterministic("mu", h, dims=rows)
        pm.Normal("y", mu, 0.01, observed=response(np.zeros(16)), dims=rows)
    return model


def fixed_draws(count=2):
    """Every draw the same, with a stale Deterministic and a mask that must both be ignored."""
    values = {"w": W, "a": A, "mu": np.zeros(16), "w_tilde_mask": np.zeros(3)}
    variables = {
        k: (("chain", "draw", f"{k}_0"), np.tile(v, (1, count, 1))) for k, v in values.items()
    }
    idata = xr.DataTree.from_dict(
        {"posterior": xr.Dataset(variables, {"chain": [0], "draw": range(count)})}
    )
    amend_record(idata, calibration=Calibration())  # So they predict as they are.
    return idata


@pytest.mark.parametrize(
    "options", [{}, {"rows": None}, {"rows": None, "response": lambda y: pm.Data("y_seen", y)}]
)
def test_fit_on_16_rows_predict_18_then_1(options):
    model, idata = build(**options), fixed_draws()
    for new in (NEW, NEW[:1]):
        drawn = bd.predict(idata, model=model, data={"X": new}).predictions["y"]
        np.testing.assert_allclose(drawn[0], np.tile(new @ W + 20, (2, 1)), atol=0.06)
    assert idata.identical(fixed_draws())
    np.testing.assert_array_equal(model["X"].get_value(), X)
    assert len(model.coords["obs"]) == 16


def test_without_data_the_group_is_the_posterior_predictive_at_the_test_stage():
    with build(rescale=False):
        drawn = bd.predict(fixed_draws(), var_names=["mu"]).posterior_predictive["mu"]
    np.testing.assert_allclose(drawn[0, 0], 0.8 * X @ W + 20)
    assert list(drawn["obs"]) == list("abcdefghijklmnop")


def test_dropout_draws_fresh_masks():
    drawn = bd.predict(
        fixed_draws(DRAWS),
        model=build(),
        data={"X": np.eye(3)},
        dropout=True,
        var_names="mu",
        random_seed=0,
    )
    masks = (drawn.predictions["mu"][0] - 20) * 0.8 / W
    np.testing.assert_allclose(masks * (1 - masks), 0, atol=1e-9)
    np.testing.assert_allclose(masks.mean("draw"), 0.8, atol=4 * np.sqrt(0.16 / DRAWS))


def test_equal_seeds_give_equal_draws():
    a, b, other = (
        bd.predict(fixed_draws(), model=build(), random_seed=seed).posterior_predictive["y"]
        for seed in (1, np.random.default_rng(1), 2)
    )
    assert a.equals(b)
    assert not a.equals(other)


def test_a_frame_is_matched_by_name_and_rows_take_their_labels():
    frame = pd.DataFrame(NEW[:2], columns=NAMES).convert_dtypes()[NAMES[::-1]]
    data, coords = {"X": frame, "group": 0.0}, {"obs": ["x", "y"]}
    drawn = bd.predict(fixed_draws(), model=build(), data=data, coords=coords, var_names=["mu"])
    assert drawn.predictions["mu"].sel(obs="y")[0, 0] == pytest.approx(NEW[1] @ W + 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {"Z": NEW}}, "'Z' is not among"),
        ({"data": {"X": NEW[0]}}, "2 axes"),
        ({"data": {"X": NEW[:, :2]}}, "'w' has shape"),
        ({"data": {"X": NEW * np.nan}}, "54 values that are NaN"),
        ({"data": {"X": pd.DataFrame(NEW, columns=list("abc"))}}, "lacks the columns"),
        ({"data": {"group": 2}}, r"\['group'\] index past the end"),
        ({"data": {"group": 0.5}}, "do not fit"),
        ({"data": {"group": -1}}, r"\['group'\] give 'a' the index -1"),
        ({"data": {"X": NEW}, "coords": {"obs": [1]}}, "1 labels for 18"),
        ({"coords": {"obs": [1]}}, "need `data`"),
        ({"var_names": ["w"]}, "`var_names`"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bd.predict(fixed_draws(), model=build(), **arguments)


@pytest.mark.parametrize(
    ("data", "message"),
    [({"x": [1, 2, 3]}, "sizes do not agree"), ({"group": [0, 2]}, "index past the end")],
)
def test_data_that_go_together_are_checked_together(data, message):
    with pm.Model() as model:
        h = pm.Normal("a", shape=2)[pm.Data("group", [0, 1])] + pm.Data("x", [1.0, 2.0])
        pm.Normal("y", h, observed=[0, 0])
    with pytest.raises(ValueError, match=message):
        bd.predict(fixed_draws(), model=model, data=data)


def shifted(mu, size):
    return pm.Normal.dist(mu, 1e-3, size=size)


def jittered(mu, rng=None, size=None):
    return rng.normal(mu, 1e-3, size)


def twins(mu):
    return pm.Normal.dist(mu[:, None] + np.zeros(2), 1e-3)


# Each draws close to its mean, `mu`.
SHARP = {
    "zero-inflated": lambda mu, **y: pm.ZeroInflatedPoisson("y", 1 - 1e-12, mu, **y),
    "censored": lambda mu, **y: pm.Censored("y", pm.Normal.dist(mu), 0, None, **y),
    "truncated": lambda mu, **y: pm.Truncated("y", pm.Logistic.dist(mu), lower=0, **y),
    "hurdle": lambda mu, **y: pm.HurdleGamma("y", 1 - 1e-12, mu=mu, sigma=100, **y),
    "custom dist": lambda mu, **y: pm.CustomDist("y", mu, dist=shifted, **y),
    "censored custom": lambda mu, **y: pm.Censored(
        "y", pm.CustomDist.dist(mu, dist=shifted), 0, None, **y
    ),
    "custom random": lambda mu, **y: pm.CustomDist("y", mu, random=jittered, **y),
    "total_size": lambda mu, **y: pm.Normal("y", mu, total_size=99, **y),
    "mixture": lambda mu, **y: pm.Mixture("y", [0.5, 0.5], twins(mu), **y),
}


@pytest.mark.parametrize("likelihood", SHARP)
def test_every_distribution_takes_the_new_number_of_rows(likelihood):
    with pm.Model():
        h = pm.Data("X", X) @ bd.Dropout("w_tilde", pm.Normal("w", shape=3), 0.2)
        SHARP[likelihood](1e6 * (20 + h), observed=np.ones(16))
        for new in (NEW[:7], NEW[:1]):
            drawn = bd.predict(fixed_draws(), data={"X": new}, random_seed=0).predictions["y"]
            assert drawn.shape == (1, 2, len(new))
            np.testing.assert_allclose(drawn[0, 0] / 1e6, 20 + new @ W, atol=0.03)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_parameter_left_with_the_training_rows_is_named(rows):
    with pm.Model():
        h = pm.Data("X", X) @ pm.Normal("w", shape=3)
        pm.Censored("y", pm.Normal.dist(h), None, np.arange(16.0), observed=np.zeros(16))
        with pytest.raises(ValueError, match="sizes do not agree in the parameters of 'y'"):
            bd.predict(fixed_draws(), data={"X": NEW[:rows]})


@pytest.mark.parametrize("rows", [1, 7])
def test_rows_set_on_the_model_are_predicted(rows):
    with build(rows=None):
        pm.set_data({"X": NEW[:rows]})
        drawn = bd.predict(fixed_draws(), random_seed=0).posterior_predictive["y"]
    assert drawn.shape == (1, 2, rows)
    np.testing.assert_allclose(drawn[0, 0], NEW[:rows] @ W + 20, atol=0.06)


def test_draws_are_paired_with_the_model_by_label():
    posterior = fixed_draws()["posterior"].to_dataset().rename(w_0="feature")
    labelled = posterior.assign_coords(feature=NAMES).sortby("feature")
    with build():
        drawn = bd.predict(xr.DataTree.from_dict({"posterior": labelled}), var_names="mu")
        np.testing.assert_allclose(drawn.posterior_predictive["mu"][0, 0], X @ W + 20)
        others = posterior.assign_coords(feature=list("pqr"))
        with pytest.raises(ValueError, match="no draws of 'w' for feature 'größe'"):
            bd.predict(xr.DataTree.from_dict({"posterior": others}))
