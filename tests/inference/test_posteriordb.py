"""At rate 0 the samplers reproduce three reference posteriors from posteriordb."""

import json

import numpy as np
import pymc as pm
import pytest

import bayesdrop as bd
from benchmarks.reference_posteriors import Moments


def sblrc(data):
    beta = bd.Dropout("beta_tilde", pm.Normal("beta", 0, 10, shape=5), 0)
    pm.Normal("y", data["X"] @ beta, pm.HalfNormal("sigma", 10), observed=data["y"])


def kidiq(data):
    X = np.column_stack([np.ones(data["N"]), data["mom_hs"], data["mom_iq"]])
    beta = bd.Dropout("beta_tilde", pm.Flat("beta", shape=3), 0)
    pm.Normal("y", X @ beta, pm.HalfCauchy("sigma", 2.5), observed=data["kid_score"])


def eight_schools(data):
    z = bd.Dropout("z_tilde", pm.Normal("z", shape=8), 0)
    theta = pm.Deterministic("theta", pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * z)
    pm.Normal("y", theta, data["sigma"], observed=data["y"])


@pytest.mark.parametrize("method", ["nuts", "step"])
@pytest.mark.parametrize(
    ("name", "build", "options"),
    [
        ("sblrc-blr", sblrc, {"draws": 2500}),
        ("kidiq-kidscore_momhsiq", kidiq, {"draws": 2500}),
        # τ has a kurtosis of 9: it takes this many to put the limit on its sd at five errors.
        # With its default step, NUTS can stick in τ's tail, which inflates that sd.
        (
            "eight_schools-eight_schools_noncentered",
            eight_schools,
            {"draws": 10_000, "target_accept": 0.95},
        ),
    ],
)
@pytest.mark.compiled
def test_rate_zero_is_plain_bayes(data_dir, name, build, options, method):
    posterior = json.loads((data_dir / f"{name}.json").read_text())
    with pm.Model():
        build({key: np.array(value) for key, value in posterior["data"].items()})
        idata = bd.sample(
            **options,
            chains=2,
            cores=1,
            method=method,
            nuts_sampler="pymc",
            random_seed=1,
            quiet=True,
        )
    reference = posterior["reference"]["parameters"]
    truth = Moments(
        *(np.array([each[key] for each in reference.values()]) for key in ("mean", "sd"))
    )
    names = dict.fromkeys(label.partition("[")[0] for label in reference)
    error, ratio = Moments.of(idata, names).errors(truth)
    assert error < 0.1
    assert abs(ratio - 1) < 0.1
