"""The sufficient statistics of a Normal term give the total of its rows."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import ancestors

import bayesdrop as bd
from bayesdrop._graph.average import build_average
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.plan import Plan
from tests.oracles import interpreted

rng = np.random.default_rng(0)
N = 9000
X, GROUPS = rng.normal(size=(N, 3)) + np.array([0, 0, 1e4]), rng.integers(3, size=N)


@pytest.mark.parametrize(
    ("mean", "shrinks"),
    [
        (lambda w, v, s: s + X @ w + X[:, 0], True),
        (lambda w, v, s: (X * w).sum(1) + (s * v)[GROUPS] + X @ pt.exp(v), True),
        (lambda w, v, s: w[0], True),
        (lambda w, v, s: s * (X @ w), False),
        (lambda w, v, s: X @ w + pt.tanh(X @ v), False),
    ],
)
def test_the_total_and_its_gradient_are_unchanged(mean, shrinks):
    with pm.Model() as model:
        w, v, s = pm.Normal("w", shape=3), pm.Normal("v", shape=3), pm.HalfNormal("s")
        pm.Normal("y", mean(bd.Dropout("t", w, [0.3, 0.1, 0]), v, s), s, observed=X.sum(1))
    point = {"w": np.ones(3), "v": rng.normal(size=3), "s_log__": 0.3}
    plan = Plan(MaskedDensity(model), "exact")
    by_row, summed = (build_average(plan, summed=s) for s in (False, True))
    wanted, found = (interpreted(m, [m.logp(), m.dlogp()])(point) for m in (by_row, summed))
    np.testing.assert_allclose(np.hstack(found), np.hstack(wanted), rtol=1e-8)
    largest = max(np.size(getattr(var, "data", 0)) for var in ancestors([summed._logps["y"]]))
    assert (largest < N) == shrinks
