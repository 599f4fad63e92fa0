"""Under JAX, by the compiled kernels as on a CPU and by array operations as on an accelerator."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import bayesdrop as bd
from bayesdrop.exceptions import ApproximationWarning
from tests.oracles import all_masks, bernoulli_loglik, numerical_gradient

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
X, W = rng.normal(size=(6, 9)), rng.normal(size=9)
RATES, ROWS = np.resize([0.05, 0.3, 0.5, 0.8], 9), np.arange(6)
Y, TRIALS = np.array([0, 1, 1, 0, 2, 1]), np.array([1, 3, 1, 50, 2, 10**6])
ROW_WEIGHTS = np.array([1, -2, 0, 0.5, 3, 1])


def logits(w):
    return X[:, :3] @ w.reshape((*w.shape[:-1], 3, 3) if w.ndim > 1 else (3, 3))


CASES = {
    "Bernoulli": (
        lambda w: pm.Bernoulli("y", logit_p=X @ w, observed=Y > 0),
        lambda w: bernoulli_loglik(Y > 0, w @ X.T),
    ),
    "Binomial": (
        lambda w: pm.Binomial("y", TRIALS, logit_p=X @ w, observed=Y),
        lambda w: (
            np.log(special.comb(TRIALS, Y)) + Y * (h := w @ X.T) - TRIALS * np.logaddexp(0, h)
        ),
    ),
    "Poisson": (
        lambda w: pm.Poisson("y", pt.exp(X @ w / 9), observed=Y),
        lambda w: stats.poisson.logpmf(Y, np.exp(w @ X.T / 9)),
    ),
    "StudentT": (
        lambda w: pm.StudentT("y", 4, mu=X @ w, observed=Y),
        lambda w: stats.t.logpdf(Y, 4, w @ X.T),
    ),
    "Categorical": (
        lambda w: pm.Categorical("y", logit_p=logits(w), observed=Y),
        lambda w: special.log_softmax(logits(w), axis=-1)[:, ROWS, Y],
    ),
}


def averaged_rows(name):
    with pm.Model():
        CASES[name][0](bd.Dropout("w_tilde", pm.Flat("w", shape=9), RATES))
        model = bd.average_masks(expectation="exact")
    return model.value_vars, model.logp(vars=[model["y"]], sum=False)[0]


def enumerated(name, w):
    masks, chances = all_masks(RATES)
    return chances @ CASES[name][1](w * masks / (1 - RATES))


def assert_exact(name, w, weights, rows, gradient):
    np.testing.assert_allclose(rows, enumerated(name, w), atol=1e-6, rtol=1e-6)
    wanted = numerical_gradient(lambda w: enumerated(name, w) @ weights, w)
    np.testing.assert_allclose(gradient, wanted, atol=1e-4, rtol=1e-6)


@pytest.fixture(params=["cpu", "gpu"])
def _each_backend(request, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: request.param)


@pytest.mark.usefixtures("_each_backend")
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_equal_enumeration_however_the_rows_are_weighted(name):
    import jax
    from pymc.sampling.jax import get_jaxified_graph

    inputs, rows = averaged_rows(name)
    rows_at = get_jaxified_graph(inputs, [rows])

    def total(w, weights):
        [found] = rows_at(w)
        return found @ weights, found

    gradient_and_rows = jax.jit(jax.grad(total, has_aux=True))
    # From no noise at all to rows that need a large grid.
    for size, weights in ((0, ROW_WEIGHTS), (0.1, -np.ones(6)), (1.5, ROW_WEIGHTS)):
        gradient, found = gradient_and_rows(size * W, weights)
        assert_exact(name, size * W, weights, found, gradient)


@pytest.mark.usefixtures("_each_backend")
def test_pytensor_may_take_the_gradient_and_jax_may_batch_it():
    import jax
    from pymc.sampling.jax import get_jaxified_graph

    inputs, rows = averaged_rows("Bernoulli")
    both = get_jaxified_graph(inputs, [rows, pytensor.grad(rows @ ROW_WEIGHTS, inputs[0])])
    points = np.stack([W, W / 10])
    for w, found, gradient in zip(points, *jax.jit(jax.vmap(both))(points), strict=True):
        assert_exact("Bernoulli", w, ROW_WEIGHTS, found, gradient)


def test_an_accelerator_warns_of_a_row_past_the_cost_cap(monkeypatch):
    import jax
    from pymc.sampling.jax import get_jaxified_graph

    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    inputs, rows = averaged_rows("Bernoulli")
    rows_at = jax.jit(get_jaxified_graph(inputs, [rows]))
    with pytest.warns(ApproximationWarning, match="logit link"):
        [found], _ = jax.block_until_ready(rows_at(1000 * W)), jax.effects_barrier()
    np.testing.assert_allclose(found, enumerated("Bernoulli", 1000 * W), rtol=0.01, atol=1)


def test_the_array_forms_import_without_pytensor_or_numba():
    loaded = "{'pytensor', 'numba', 'pandas'} & sys.modules.keys()"
    script = f"import sys, bayesdrop._kernel.on_device; assert not {loaded}"
    subprocess.run([sys.executable, "-c", script], check=True)
