"""When "auto" takes split HMC, and when it must not."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayesdrop as bd
from bayesdrop.exceptions import UnsupportedModelError
from benchmarks.reference_posteriors import Moments, large_logistic

pytestmark = pytest.mark.usefixtures("_quadrature_from_seven_terms")
QUIET = {"chains": 2, "random_seed": 1, "quiet": True, "progressbar": False}


@pytest.mark.compiled
def test_auto_takes_it_for_tall_data_in_forked_chains():
    case, _ = large_logistic()
    idata = bd.sample(model=case.model, cores=2, **QUIET)
    assert idata.posterior.attrs["method"] == "split_hmc"
    assert idata.sample_stats["n_steps"].max() == 0
    error, ratio = Moments.of(idata).errors(case.truth)
    assert error < 0.1
    assert abs(ratio - 1) < 0.1


def test_an_option_of_nuts_keeps_auto_on_nuts(chosen_method):
    assert chosen_method(model=large_logistic()[0].model, target_accept=0.9) == "nuts"


def test_two_peaks_send_auto_to_nuts_and_are_refused_by_name(chosen_method, monkeypatch):
    monkeypatch.setattr("bayesdrop._inference.choice._suits_split_hmc", lambda *_: True)
    with pm.Model():
        pm.Normal("y", pm.Normal("w", shape=4) ** 2, 0.1, observed=np.ones(4))
        assert chosen_method(**QUIET) == "nuts"
        with pytest.raises(UnsupportedModelError, match="one smooth peak"):
            bd.sample(method="split_hmc", **QUIET)


def wide_model(hierarchical=False):
    """Each of 150 weights has one row to itself, so their posteriors are alike and apart."""
    with pm.Model() as model:
        w = pm.Normal("w", 0, pm.HalfNormal("sd") if hierarchical else 1.5, shape=150)
        pm.Bernoulli("y", logit_p=bd.Dropout("w_tilde", w, 0.2), observed=np.ones(150))
    return model


def test_auto_takes_it_for_a_wide_model_whose_draws_follow_the_exact_posterior():
    grid = np.linspace(-8, 8, 1601)
    nodes, weights = special.roots_hermitenorm(40)

    def moments(values, chances):
        loglik = special.log_expit(np.outer(grid, values)) @ chances
        p = special.softmax(loglik + stats.norm.logpdf(grid, 0, 1.5))
        return np.array([p @ grid, p @ grid**2])

    truth = moments([0, 1 / 0.8], [0.2, 0.8])
    guide = moments(1 + nodes * np.sqrt(0.2 / 0.8), weights / weights.sum())
    idata = bd.sample(2000, model=wide_model(), cores=1, **QUIET)
    assert idata.posterior.attrs["method"] == "split_hmc"
    for power in (1, 2):
        average = (idata.posterior["w"].values ** power).mean(-1)
        error = float(az.mcse(average))
        assert abs(average.mean() - truth[power - 1]) < 4 * error
    assert abs(guide[1] - truth[1]) > 6 * error


def test_a_wide_hierarchical_model_stays_with_nuts(chosen_method, monkeypatch):
    monkeypatch.setattr("bayesdrop._inference.sample.run_split_hmc", None)
    assert chosen_method(model=wide_model(hierarchical=True)) == "nuts"
