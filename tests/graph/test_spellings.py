"""However a predictor is written, the exact expectation equals an enumeration of the masks."""

import numpy as np
import pymc as pm
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special, stats

import bayesdrop as bd
from bayesdrop._graph.expectations.kernel_op import CurveMean
from tests.oracles import (
    all_masks,
    bernoulli_loglik,
    expectation,
    interpreted,
    numerical_gradient,
    rows_and_gradient,
)

rng = np.random.default_rng(0)
N, D = 7, 4
X, X2 = rng.normal(size=(2, N, D))
SPARSE = sparse.csr_array(X * (rng.random((N, D)) < 0.4))
INDEX = rng.integers(D, size=N)
PAIRS = np.array([[0, 0], [1, 2], [3, 3], [2, 0], [1, 1], [0, 3], [2, 2]])
Y = np.array([0, 1, 1, 0, 1, 0, 1])
W, V = rng.normal(size=D), rng.normal(size=N)


def same(spelling):
    return spelling, spelling


# name -> (in PyTensor, in NumPy), each a function of thinned weights w and of free weights v
SPELLINGS = {
    "matmul": same(lambda w, v: v + X @ w),
    "transposed": same(lambda w, v: w @ X.T),
    "dot": (lambda w, v: pm.math.dot(X, w), lambda w, v: X @ w),
    "product and sum": same(lambda w, v: (X * w).sum(-1)),
    "mean": same(lambda w, v: (w[:, None] * X.T).mean(0)),
    "slices": same(lambda w, v: X[:, :2] @ w[2:] - X[:, 2:] @ w[::-1][2:] / 3),
    "one by one": same(lambda w, v: sum(X[:, j] * w[j] for j in range(D))),
    "index": same(lambda w, v: v + w[INDEX]),
    "index times data": same(lambda w, v: -w[INDEX] * X[:, 0]),
    "index repeats in a row": same(lambda w, v: w[PAIRS].sum(1)),
    "boolean index": same(lambda w, v: X[:, 1:] @ w[np.arange(D) > 0]),
    "two products": same(lambda w, v: X @ w + X2 @ w),
    "cancelling": same(lambda w, v: X @ w - X @ w + w[0] + 0 * v),
    "column": same(lambda w, v: (X @ w[:, None]).squeeze()),
    "matrix": same(lambda w, v: (X[:, :2] @ w.reshape((2, 2))).sum(1)),
    "matrix on the left": same(lambda w, v: (w.reshape((2, 2)) @ X[:, :2].T)[1]),
    "batched": same(lambda w, v: (X[:, None, :] @ w[None, :, None]).ravel()),
    "cumulative": same(lambda w, v: X @ w.cumsum()),
    "free scalar": same(lambda w, v: v[0] * (X @ w)),
    "free factor by row": same(lambda w, v: (X @ w) / (2 + v**2)),
    "free matrix": same(lambda w, v: (X * v[:, None] ** 2) @ w),
    "units": same(lambda w, v: (X * v[:, None] * w) @ v[:D]),
    "einsum": (lambda w, v: pt.einsum("ij,j->i", X, w), lambda w, v: X @ w),
    "tensordot": (lambda w, v: pt.tensordot(X, w, axes=1), lambda w, v: X @ w),
    "concatenate": (
        lambda w, v: pt.concatenate([w, v[:2], w[:1]]),
        lambda w, v: np.r_[w, v[:2], w[:1]],
    ),
    "stack": (lambda w, v: X[:, :2] @ pt.stack([w[0], v[1]]), lambda w, v: X[:, :2] @ [w[0], v[1]]),
    "where": (lambda w, v: pt.where(v > 0, X @ w, w[0]), lambda w, v: np.where(v > 0, X @ w, w[0])),
    "set": (lambda w, v: (X @ w)[:2].set(w[2:]), lambda w, v: np.r_[w[2:], (X @ w)[2:]]),
    "increment": (
        lambda w, v: v[[0, 0, 5, 5]].inc(w),
        lambda w, v: v + np.bincount([0, 0, 5, 5], w, N),
    ),
    "sparse": (
        lambda w, v: ps.dot(ps.as_sparse_variable(sparse.csr_matrix(SPARSE)), w),
        lambda w, v: SPARSE @ w,
    ),
    "structured sparse": (
        lambda w, v: ps.structured_dot(sparse.csc_matrix(SPARSE), w[:, None])[:, 0],
        lambda w, v: SPARSE @ w,
    ),
    "data": (
        lambda w, v: pm.Data("X", X) @ w + w[pm.Data("g", INDEX)],
        lambda w, v: X @ w + w[INDEX],
    ),
    "deterministic": (lambda w, v: pm.Deterministic("h", X @ w), lambda w, v: X @ w),
}


def observe(family, h):
    if family == "bernoulli":
        pm.Bernoulli("y", logit_p=h, observed=Y)
        return lambda h: bernoulli_loglik(Y, h)
    pm.Normal("y", h, 0.8, observed=Y)
    return lambda h: stats.norm.logpdf(Y, h, 0.8)


@pytest.mark.parametrize("family", ["bernoulli", "normal"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_equals_enumeration(spelling, family):
    symbolic, numeric = SPELLINGS[spelling]
    rates, center = np.array([0.3, 0.3, 0.0, 0.8]), np.array([0.5, 0.0, -1.0, 0.2])
    with pm.Model():
        w, v = pm.Normal("w", shape=D), pm.Normal("v", shape=N)
        loglik = observe(family, symbolic(bd.Dropout("w_tilde", w, rates, center=center), v))
        averaged = bd.average_masks(expectation="exact")

    def oracle(w):
        return expectation(lambda z: loglik(numeric(center + (w - center) * z, V)), rates)

    rows, gradient = rows_and_gradient(averaged, {"w": W, "v": V})
    np.testing.assert_allclose(rows, oracle(W), atol=1e-6, rtol=0)
    np.testing.assert_allclose(gradient, numerical_gradient(oracle, W).sum(0), atol=1e-6, rtol=0)


@given(
    n_terms=st.integers(1, 12),
    rate=st.sampled_from([0, 0.02, 0.3, 0.5, 0.8, 0.95]),
    scale=st.sampled_from([0.01, 0.3, 1, 5, 50]),
    per_feature=st.booleans(),
    shared=st.booleans(),
    rescale=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_logistic_row_for_any_node(n_terms, rate, scale, per_feature, shared, rescale, seed):
    rng = np.random.default_rng(seed)
    x, (w, center) = rng.normal(size=n_terms), rng.normal(size=(2, n_terms)) * scale
    entries = np.arange(n_terms) // (2 if shared else 1)
    rates = rate * (rng.random(entries[-1] + 1) if per_feature else np.ones(entries[-1] + 1))
    with pm.Model():
        options = {"center": center, "rescale": rescale, "mask_entries": entries}
        w_tilde = bd.Dropout("w_tilde", pm.Normal("w", shape=n_terms), rates, **options)
        pm.Bernoulli("y", logit_p=x @ w_tilde, observed=1)
        averaged = bd.average_masks(expectation="exact")

    masks, chances = all_masks(rates)
    factors = (masks / (1 - rates) if rescale else masks)[:, entries]
    h = (center + (w - center) * factors) @ x
    row, gradient = rows_and_gradient(averaged, {"w": w})
    if averaged._reaches_cap([{"w": w}], CurveMean):
        assert abs(row - chances @ bernoulli_loglik(1, h)) <= abs(h).max() / 2048 * np.log(2)
    else:
        assert row == pytest.approx(chances @ bernoulli_loglik(1, h), abs=1e-6)
        expected = (chances * special.expit(-h)) @ factors * x
        np.testing.assert_allclose(gradient, expected, atol=1e-6, rtol=0)


def test_several_nodes_and_several_observed_variables():
    with pm.Model():
        w, a = pm.Normal("w", shape=(2, 2)), pm.Normal("a", shape=D)
        rows_dropped = bd.Dropout("w_tilde", w, 0.4, mask_shape=(2, 1)).ravel()
        h = X @ rows_dropped + bd.Dropout("a_tilde", a, 0.1, rescale=False)[INDEX]
        pm.Bernoulli("y", logit_p=h, observed=Y)
        pm.Normal("z", 2 * h, 1.5, observed=V)
        averaged = bd.average_masks(expectation="exact")

    def loglik(z):
        h = X @ (W * np.repeat(z[:2], 2)) + (0.9 * V[:D] * z[2:])[INDEX]
        return (bernoulli_loglik(Y, h) + stats.norm.logpdf(V, 2 * h, 1.5)).sum()

    found = interpreted(averaged, averaged.observedlogp)({"w": W.reshape(2, 2), "a": V[:D]})
    assert found == pytest.approx(expectation(loglik, [0.4] * 2 + [0.1] * D), abs=1e-6)
    assert averaged.expectations == {"y": "exact", "z": "exact"}


def test_a_mask_for_each_row_gives_the_same_density():
    found = []
    for mask_shape in (D, (N, D)):
        with pm.Model():
            w_tilde = bd.Dropout("w_tilde", pm.Normal("w", shape=D), 0.3, mask_shape=mask_shape)
            observe("bernoulli", (X * w_tilde).sum(-1))
            found.append(rows_and_gradient(bd.average_masks(expectation="exact"), {"w": W}))
    np.testing.assert_allclose(np.concatenate(found[0]), np.concatenate(found[1]), atol=1e-7)


def test_a_thousand_groups_stay_sparse():
    groups = rng.integers(1000, size=20_000)
    with pm.Model():
        a_tilde = bd.Dropout("a_tilde", pm.Normal("a", shape=1000), 0.3)
        h = a_tilde[groups] + rng.normal(size=(20_000, 2)) @ a_tilde[:2]
        pm.Poisson("y", pt.exp(h), observed=np.ones(20_000))
        logp = bd.average_masks(expectation="exact").logp()
    from pytensor.graph.traversal import ancestors

    assert max(np.size(getattr(var, "data", 0)) for var in ancestors([logp])) <= 3 * 20_000
