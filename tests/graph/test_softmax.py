"""The softmax's expectation in models, however it is written, against enumeration."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from pytensor.tensor.special import log_softmax, softmax
from scipy import sparse, special, stats

import bayesdrop as bd
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.plan import expected_logp
from bayesdrop.exceptions import ApproximationWarning, UnsupportedModelError
from tests.oracles import all_masks, numerical_gradient, rows_and_gradient

rng = np.random.default_rng(0)
X, W, B = rng.normal(size=(5, 3)), rng.normal(size=(3, 3)), np.array([0.5, 0, -0.5])
RATES = np.array([[0.05], [0.5], [0.8]]) + np.zeros(3)
Y, ROWS, AGAIN = np.array([0, 2, 1, 1, 2]), np.arange(5), np.array([4, 0, 0, 2, 1])
COUNTS = np.array([[0, 0, 1], [3, 1, 0], [0, 0, 0], [20, 30, 50], [3_000_000, 1, 5_000_000]])
OFFERED = np.array([[1, 1, 0], [0, 1, 1], [0, 1, 0], [1, 1, 1], [1, 1, 1]], bool)


def linear(w):
    return B + X @ w


def chosen(h):
    return special.log_softmax(h, axis=-1)[..., ROWS, Y]


def padded(h, sides):
    return np.pad(h, [(0, 0)] * (h.ndim - 1) + [sides])


def by_logits(f):
    return lambda w: pm.Categorical("y", logit_p=f(w), observed=Y)


def by_chances(f):
    return lambda w: pm.Categorical("y", f(linear(w)), observed=Y)


def normalised(e):
    return e / e.sum(axis=1, keepdims=True)


def last_is_reference(h):
    total = 1 + pt.exp(h).sum(axis=1, keepdims=True)
    return pt.concatenate([pt.exp(h) / total, 1 / total], axis=1)


def multinomial(h):
    coefficient = special.gammaln(COUNTS.sum(1) + 1) - special.gammaln(COUNTS + 1).sum(1)
    return coefficient + (COUNTS * special.log_softmax(h, axis=-1)).sum(-1)


SAME = {
    "logit_p": by_logits(linear),
    "softmax": by_chances(lambda h: pm.Deterministic("p", softmax(h, axis=-1))),
    "exp over its sum": by_chances(lambda h: normalised(pt.exp(h))),
    "less its largest": by_chances(lambda h: normalised(pt.exp(h - h.max(1, keepdims=True)))),
    "less logsumexp": by_chances(lambda h: pt.exp(h - pt.logsumexp(h, axis=1, keepdims=True))),
    "log_softmax": by_logits(lambda w: log_softmax(linear(w), axis=1)),
    "transposed": by_chances(lambda h: softmax(h.T, axis=0).T),
    "less its mean": by_chances(lambda h: softmax(h - h.mean(1, keepdims=True), axis=1)),
    "less its first": by_chances(lambda h: softmax(h - h[:, :1], axis=1)),
    "einsum": by_logits(lambda w: B + pt.einsum("ij,jk->ik", X, w)),
    "class by class": by_logits(lambda w: pt.stack([B[k] + X @ w[:, k] for k in range(3)]).T),
    "sparse": by_logits(lambda w: B + ps.dot(sparse.csr_matrix(X), w)),
    "Potential": lambda w: pm.Potential("y", log_softmax(linear(w), axis=1)[ROWS, Y]),
    "Potential by logsumexp": lambda w: pm.Potential(
        "y", linear(w)[ROWS, Y] - pt.logsumexp(linear(w), axis=1)
    ),
}
CASES = {name: (observe, lambda w: chosen(linear(w))) for name, observe in SAME.items()} | {
    "first is reference": (
        by_logits(lambda w: pt.concatenate([pt.zeros((5, 1)), linear(w)], axis=1)),
        lambda w: chosen(padded(linear(w), (1, 0))),
    ),
    "last is reference": (
        by_chances(last_is_reference),
        lambda w: chosen(padded(linear(w), (0, 1))),
    ),
    "indexed": (
        by_chances(lambda h: softmax(h, axis=1)[AGAIN]),
        lambda w: chosen(linear(w)[..., AGAIN, :]),
    ),
    "one row for all": (by_logits(lambda w: X[0] @ w), lambda w: chosen(X[0 * ROWS] @ w)),
    "classes ruled out": (
        by_logits(lambda w: pt.where(OFFERED, linear(w), -np.inf)),
        lambda w: chosen(np.where(OFFERED, linear(w), -np.inf)),
    ),
    "classes take turns at a mask": (
        by_logits(lambda w: pt.stack([pt.roll(X[i] @ w, i) for i in ROWS])),
        lambda w: chosen(np.stack([np.roll(X[i] @ w, i, axis=-1) for i in ROWS], axis=-2)),
    ),
    "Multinomial": (
        lambda w: pm.Multinomial("y", COUNTS.sum(1), softmax(linear(w), axis=1), observed=COUNTS),
        lambda w: multinomial(linear(w)),
    ),
}


def generative(observe, rate=RATES, shape=(3, 3), **node):
    with pm.Model() as model:
        observe(bd.Dropout("w_tilde", pm.Normal("w", shape=shape), rate, **node))
    return model


def enumerated(loglik, rates=RATES):
    masks, chances = all_masks(rates)
    return lambda w: chances @ loglik(w * masks / (1 - rates))


def assert_exact(model, wanted, w=W):
    averaged = bd.average_masks(model, expectation="exact")
    rows, gradient = rows_and_gradient(averaged, {"w": w})
    np.testing.assert_allclose(rows, wanted(w), atol=1e-6, rtol=1e-9)
    slopes = numerical_gradient(lambda w: wanted(w).sum(), w, 1e-3)
    np.testing.assert_allclose(gradient, slopes, atol=1e-6, rtol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_every_spelling_equals_enumeration(name):
    observe, loglik = CASES[name]
    assert_exact(generative(observe), enumerated(loglik))


@pytest.mark.parametrize("mask_shape", [(3, 2), (3, 1)])
def test_two_classes_are_exact_even_if_they_share_masks(mask_shape):
    rates, y = RATES[:, : mask_shape[1]], Y % 2
    model = generative(
        lambda w: pm.Categorical("y", logit_p=X @ w, observed=y),
        rates,
        (3, 2),
        mask_shape=mask_shape,
    )
    wanted = enumerated(lambda w: special.log_softmax(X @ w, axis=-1)[:, ROWS, y], rates)
    assert_exact(model, wanted, W[:, :2])


def normal_noise(w):
    """By Gauss–Hermite quadrature in each of the three classes."""
    nodes, weights = special.roots_hermitenorm(30)
    z = np.stack(np.meshgrid(*[nodes] * 3), axis=-1).reshape(-1, 1, 3)
    chances = np.einsum("i,j,k", *[weights / weights.sum()] * 3).ravel()
    return chances @ chosen(linear(w) + z * np.sqrt(X**2 @ (w**2 * RATES / (1 - RATES))))


def test_normal_noise_is_exact_and_is_what_gaussian_means():
    assert_exact(generative(SAME["logit_p"], noise="gaussian"), normal_noise, W / 3)
    averaged = bd.average_masks(generative(SAME["logit_p"]), expectation="gaussian")
    rows, _ = rows_and_gradient(averaged, {"w": W / 3})
    np.testing.assert_allclose(rows, normal_noise(W / 3), atol=1e-6)


@pytest.mark.parametrize("name", ["logit_p", "first is reference", "classes take turns at a mask"])
def test_the_samplers_guide_is_right_to_first_order_in_the_variance(name):
    observe, loglik = CASES[name]
    [term], w = MaskedDensity(generative(observe)).terms, W / 100
    inputs = {var.name: var for var in term.density.parents}
    rough = expected_logp(term, "rough").eval({inputs["w"]: w, inputs["y"]: Y})
    np.testing.assert_allclose(rough - loglik(w), enumerated(loglik)(w) - loglik(w), rtol=0.03)


@pytest.mark.parametrize(
    ("observe", "node", "why"),
    [
        (SAME["logit_p"], {"rate": 0.3, "mask_shape": (3, 1)}, "share masks"),
        # Only the first entry is shared, and in one row.
        (by_logits(lambda w: linear(w)[3, 1].inc(w[0, 0])), {}, "share masks"),
        (by_chances(lambda h: normalised(softmax(h, axis=1).clip(1e-12, 1))), {}, ""),
        (by_chances(lambda h: normalised(pt.softplus(h))), {}, ""),
        (by_chances(lambda h: normalised(softmax(h, axis=0))), {}, ""),
        (by_logits(lambda w: pt.tanh(linear(w))), {}, ""),
        (lambda w: pm.Potential("y", log_softmax(linear(w), axis=1)[ROWS, Y] ** 2), {}, ""),
        (lambda w: pm.Potential("y", w[0, 0] * pt.logsumexp(linear(w), axis=1)), {}, ""),
    ],
)
def test_what_only_looks_like_it_is_refused(observe, node, why):
    with pytest.raises(UnsupportedModelError, match=f"'y'.*{why}"):
        bd.average_masks(generative(observe, **node), expectation="exact")


def test_an_impossible_response_has_no_density():
    counts = [[2, 1, 1]] * 3 + [[2, 2, 1], [5, 0, -1]]
    for observe in (
        lambda w: pm.Categorical("y", logit_p=X @ w, observed=[0, 1, 2, 3, -1]),
        lambda w: pm.Multinomial("y", 4, softmax(X @ w, axis=1), observed=counts),
    ):
        rows, _ = rows_and_gradient(bd.average_masks(generative(observe)), {"w": W})
        assert np.isfinite(rows).tolist() == [True] * 3 + [False] * 2


def test_a_row_past_the_largest_rule_is_reported():
    averaged = bd.average_masks(generative(SAME["logit_p"]))
    with pytest.warns(ApproximationWarning, match="'y' is not exact"):
        rows, _ = rows_and_gradient(averaged, {"w": 1000 * W})
    np.testing.assert_allclose(rows, enumerated(CASES["logit_p"][1])(1000 * W), rtol=0.05)


def test_draws_and_their_leave_one_out_scores_match_a_grid():
    x = np.random.default_rng(1).normal(size=40)
    y = np.argmax(np.outer(x, [0, 1, -1]) + np.random.default_rng(2).gumbel(size=(40, 3)), axis=1)
    with pm.Model() as model:
        w_tilde = bd.Dropout("w_tilde", pm.Normal("w", shape=2), 0.4)
        pm.Categorical("y", logit_p=x[:, None] * pt.concatenate([[0.0], w_tilde]), observed=y)
        idata = bd.sample(500, chains=2, cores=1, random_seed=0, quiet=True)
    assert (idata.posterior.attrs["method"], idata.posterior.attrs["expectation"]) == (
        "split_hmc",
        "exact",
    )

    def loglik(w):
        return special.log_softmax(x[:, None] * padded(w, (1, 0))[..., None, :], -1)[
            ..., range(40), y
        ]

    grid = np.stack(np.meshgrid(*[np.linspace(-3, 3, 61)] * 2), axis=-1).reshape(-1, 2)
    masks, chances = all_masks([0.4, 0.4])
    rows = np.tensordot(chances, loglik(masks[:, None] * grid / 0.6), 1)
    height = rows.sum(axis=1) + stats.norm.logpdf(grid).sum(axis=1)
    error = idata.posterior["w"].mean(("chain", "draw")) - special.softmax(height) @ grid
    assert (abs(error) < 4 * az.mcse(idata)["w"]).all()
    scores = special.logsumexp(special.log_softmax(height[:, None] - rows, 0) + loglik(grid), 0)
    # A row's score has a posterior sd of at most 0.4, and there are over 500 effective draws.
    np.testing.assert_allclose(
        bd.loo(idata, model=model, noise="posterior").elpd_i, scores, atol=4 * 0.4 / 500**0.5
    )
