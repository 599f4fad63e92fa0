"""A fold's mode is that of its training rows, in whatever coordinates the sampler works."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.logprob.transforms import Transform

import bayesdrop as bd
from bayesdrop._inference.flat import plan_fit
from bayesdrop._routes.model.fits import prepare_modes
from bayesdrop._tuning.folds import read_folds


class Halved(Transform):
    name = "halved"

    def forward(self, value, *inputs):
        return value / 2

    def backward(self, value, *inputs):
        return value * 2

    def log_jac_det(self, value, *inputs):
        return pt.full_like(value, np.log(2))


@pytest.mark.parametrize("transform", [None, Halved()], ids=["plain", "transformed"])
def test_a_folds_mode_is_the_closed_form_of_its_training_rows(transform):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 3))
    y = rng.normal(X @ [1.0, -1.0, 0.5])
    with pm.Model() as model:
        w = pm.Normal("w", shape=3, default_transform=transform)
        pm.Normal("y", pm.Normal("intercept") + X @ bd.Dropout("w_tilde", w, 0.5), observed=y)
    centre = {"w": np.zeros((1, 3)), "intercept": np.zeros(1)}
    fold = read_folds(3, len(y), y=y)[0]
    draws = prepare_modes(plan_fit(model, "auto"), "y", centre, ["intercept", "w"])(fold)

    design = np.c_[np.ones(len(y)), X][fold.train]
    gram = design.T @ design
    penalty = np.diag(np.r_[0, np.diag(gram)[1:]])  # The odds of dropping are 1.
    exact = np.linalg.solve(gram + penalty + np.eye(4), design.T @ y[fold.train])
    found = np.r_[draws["intercept"].mean(), draws["w"].mean(axis=0)]
    np.testing.assert_allclose(found, exact, atol=1e-3)
