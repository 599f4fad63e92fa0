import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayesdrop as bd
from bayesdrop.exceptions import UnaveragedMaskError

COORDS = {"unit": list("abc"), "out": list("xyz")}


def draw(variables, draws=1):
    return pm.draw(variables, draws, random_seed=0, mode="FAST_COMPILE")


@pytest.fixture
def model():
    with pm.Model(coords=COORDS) as model:
        w = pm.Normal("w", dims="unit")
        pm.Normal("y", bd.Dropout("w_tilde", w, 0.3).sum(), observed=[0.0, 1.0])
    return model


def test_the_graph_shows_theta_then_its_thinned_copy_then_y(model):
    parents = pm.model_graph.ModelGraph(model).make_compute_graph()
    assert parents["w_tilde"] == {"w", "w_tilde_mask"}
    assert parents["y"] == {"w_tilde"}
    assert not parents["w_tilde_mask"]
    assert "DropoutMask" in model.str_repr()


def test_prior_draws_hold_the_mask_and_the_thinned_weights(model):
    prior = pm.sample_prior_predictive(2000, model=model, random_seed=0).prior
    assert prior["w_tilde"].dims == prior["w_tilde_mask"].dims == ("chain", "draw", "unit")
    np.testing.assert_allclose(prior["w_tilde"], prior["w"] * prior["w_tilde_mask"] / 0.7)
    assert abs(prior["w_tilde_mask"].mean() - 0.7) < 4 * np.sqrt(0.21 / 6000)


@pytest.mark.filterwarnings("ignore:`find_MAP` will")
@pytest.mark.parametrize("call", [pm.sample, pm.fit, pm.find_MAP])
def test_plain_inference_names_the_right_call(model, call):
    with pytest.raises(UnaveragedMaskError, match=r"w_tilde_mask.*bd\.sample.*bd\.average_masks"):
        call(model=model)


@pytest.mark.parametrize("noise", ["bernoulli", "gaussian"])
@pytest.mark.parametrize(("rescale", "factor"), [(True, 1.0), (False, 0.8)])
def test_both_laws_have_the_same_two_moments(noise, rescale, factor):
    n = 40_000
    with pm.Model():
        thinned = draw(
            bd.Dropout("t", np.full(n, 5.0), 0.2, center=1, noise=noise, rescale=rescale)
        )
    sd = 4 * factor * 0.5
    assert thinned.mean() == pytest.approx(1 + 4 * factor, abs=4 * sd / np.sqrt(n))
    assert thinned.std() == pytest.approx(sd, abs=4 * sd / np.sqrt(n))


@pytest.mark.parametrize(
    ("options", "shared_axis"),
    [
        ({"mask_shape": (3, 1)}, 1),
        ({"mask_shape": 3}, 0),
        ({"mask_dims": "unit"}, 1),
        ({"mask_dims": "out"}, 0),
        ({"mask_entries": [0, 1, 2]}, 1),
    ],
)
def test_a_smaller_mask_drops_whole_groups(options, shared_axis):
    with pm.Model(coords=COORDS):
        w = pm.Normal("w", dims=("unit", "out"))
        dropped = draw(bd.Dropout("t", w, 0.5, **options), 30) == 0
    assert (dropped.all(1 + shared_axis) == dropped.any(1 + shared_axis)).all()
    assert (dropped.all(2 - shared_axis) != dropped.any(2 - shared_axis)).any()


def test_rates_as_users_hold_them():
    for rate in ([0, 0.5], pd.Series([0, 0.5]), np.array([0, 0.5], dtype="float32")):
        with pm.Model():
            assert set(draw(bd.Dropout("t", [1, 1], rate), 30).ravel()) == {0, 1, 2}


def test_the_mask_follows_data_that_change_size():
    with pm.Model():
        thinned = bd.Dropout("t", pm.Data("x", np.ones(3)), pm.Data("rate", 0.5))
        pm.set_data({"x": np.ones(5), "rate": 0.0})
    np.testing.assert_array_equal(draw(thinned), np.ones(5))


@pytest.mark.parametrize("rate", [1, -0.1, np.nan, 30, [0.1, 0.2, 1.0]])
def test_a_bad_rate_gives_the_range_and_the_meaning(model, rate):
    with model, pytest.raises(ValueError, match=r"`rate` is the probability of dropping.*\[0, 1\)"):
        bd.Dropout("t", model["w"], rate)


@pytest.mark.parametrize(
    "bad",
    [
        {"rate": "cv"},
        {"rate": None},
        {"rate": True},
        {"rate": [0.1, 0.2]},
        {"noise": "uniform"},
        {"rescale": "no"},
        {"center": [1, 2]},
        {"center": np.nan},
        {"center": "mu"},
        {"mask_shape": 2},
        {"mask_shape": -3},
        {"mask_shape": 1.5},
        {"mask_dims": "nowhere"},
        {"mask_entries": [0, 1]},
        {"mask_entries": [0.5, 1, 1]},
        {"name": "w_tilde"},
        {"x": "w"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_and_leaves_the_model_as_it_was(model, bad):
    before = set(model.named_vars)
    with model, pytest.raises((TypeError, ValueError), match=f"`{next(iter(bad))}`"):
        bd.Dropout(**{"name": "t", "x": model["w"], "rate": 0.3, **bad})
    assert set(model.named_vars) == before


def test_a_random_rate_is_refused(model):
    with model, pytest.raises(TypeError, match="not a random variable"):
        bd.Dropout("t", model["w"], pm.Beta("f", 1, 1) / 2)
