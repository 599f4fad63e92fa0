import numpy as np
import pytest

from bayesdrop._inference.advi import advi
from bayesdrop._numerics.multivariate_normal import Normal
from bayesdrop.exceptions import ConvergenceWarning

SHAPES, UNITS = np.array([3.0, 10.0]), np.array([1e-4, 1e4])


def log_gammas(x):
    u = x / UNITS
    return SHAPES @ u - np.exp(u).sum(), (SHAPES - np.exp(u)) / UNITS


def test_it_travels_to_the_closed_form_optimum_whatever_the_units():
    fit = advi(log_gammas, Normal(np.zeros(2), np.diag(UNITS)), np.random.default_rng(0))
    best = Normal(UNITS * (np.log(SHAPES) - 0.5 / SHAPES), UNITS / np.sqrt(SHAPES))
    np.testing.assert_allclose(fit.difference(best), 0, atol=0.1)


def test_stopping_short_warns():
    with pytest.warns(ConvergenceWarning, match="not settled after 50 steps"):
        advi(log_gammas, Normal(np.zeros(2), UNITS), np.random.default_rng(0), max_iterations=50)
