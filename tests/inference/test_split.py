"""When "auto" takes split HMC, and when it must not."""

import numpy as np
import pymc as pm
import pytest

import bayesdrop as bd
from bayesdrop.exceptions import UnsupportedModelError
from benchmarks.reference_posteriors import Moments, large_logistic

QUIET = {"chains": 2, "random_seed": 1, "quiet": True, "progressbar": False}


def test_auto_takes_it_for_tall_data_in_forked_chains():
    case, _ = large_logistic()
    idata = bd.sample(model=case.model, cores=2, **QUIET)
    assert idata.posterior.attrs["method"] == "split_hmc"
    assert idata.sample_stats["n_steps"].max() == 1
    error, ratio = Moments.of(idata).errors(case.truth)
    assert error < 0.1
    assert abs(ratio - 1) < 0.1


def test_an_option_of_nuts_keeps_auto_on_nuts(chosen_method):
    assert chosen_method(model=large_logistic()[0].model, target_accept=0.9) == "nuts"


def test_two_peaks_send_auto_to_nuts_and_are_refused_by_name(chosen_method, monkeypatch):
    monkeypatch.setattr("bayesdrop._inference.sample.is_worth_trying", lambda *_: True)
    with pm.Model():
        pm.Normal("y", pm.Normal("w", shape=4) ** 2, 0.1, observed=np.ones(4))
        assert chosen_method(**QUIET) == "nuts"
        with pytest.raises(UnsupportedModelError, match="one smooth peak"):
            bd.sample(method="split_hmc", **QUIET)
