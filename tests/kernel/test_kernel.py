"""The compiled kernel against enumeration, binomial sums and published check values."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special, stats

from bayesdrop._families.likelihood import expected_loglik
from bayesdrop._kernel import numba as kernel
from bayesdrop._kernel.laws import spread_uniforms
from bayesdrop._kernel.terms import Terms
from tests.oracles import LIKELIHOODS, all_masks, expectation, numerical_gradient


def softplus_row(a, b, rate):
    """E softplus(b + Σ a·m/p), and its gradient in a."""
    a = np.asarray(a, dtype=float)
    layout = kernel.Layout.of(np.ones((1, len(a))), np.full(len(a), rate))
    means = kernel.evaluate("softplus", layout, np.array([b + a.sum()]), 0, a, 1)
    return means, means.d_w + means.d_mu


@pytest.mark.parametrize(
    ("a", "b", "rate", "value"),
    [
        ([1], 0, 0.5, 1.4100375958),
        ([1, -2, 3], 0.5, 0.3, 2.8935103143),
        ([5, 5, -5, 0.1], -1, 0.9, 9.1575839269),
        ([30, -30], 0, 0.5, 15.3465735903),
    ],
)
def test_check_values(a, b, rate, value):
    assert softplus_row(a, b, rate)[0].value[0] == pytest.approx(value, abs=2e-8)


@pytest.mark.slow
@settings(max_examples=400)
@given(
    curve=st.sampled_from(["softplus", "softplus_gap", "exp_gap"]),
    n_rows=st.integers(1, 20),
    n_terms=st.integers(1, 12),
    scale=st.sampled_from([0.01, 0.1, 0.3, 1, 5, 50]),
    rate=st.sampled_from([0.001, 0.02, 0.3, 0.5, 0.8, 0.95]),
    mixed_rates=st.booleans(),
    form=st.sampled_from([np.asarray, sparse.csr_array]),
    seed=st.integers(0, 2**16),
)
def test_equals_enumeration(curve, n_rows, n_terms, scale, rate, mixed_rates, form, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_terms)) * (rng.random((n_rows, n_terms)) < 0.8)
    rates = np.where(mixed_rates & (rng.random(n_terms) < 0.5), 0.95 * rng.random(n_terms), rate)
    w = rng.normal(size=n_terms) * (scale if curve != "exp_gap" else min(scale, 1 - rate))
    mu = X @ w + 3 * rng.normal(size=n_rows)
    masks, chances = all_masks(rates)
    noise = masks / (1 - rates) - 1
    h = mu[:, None] + (X * w) @ noise.T
    shapes = [np.exp] * 2 if curve == "exp_gap" else [lambda x: np.logaddexp(0, x), special.expit]
    value, slope = (f(h) - curve.endswith("gap") * f(mu[:, None]) for f in shapes)

    layout = kernel.Layout.of(form(X), rates)
    means = kernel.evaluate(curve, layout, mu, 0, w)
    if means.capped:
        assert (abs(means.value - value @ chances) <= abs(h).max(1) / 2048 * np.log(2) + 1e-6).all()
        return
    d_w = X * ((slope * chances) @ noise)
    tolerance = {"atol": 1e-6, "rtol": 1e-10 if curve == "exp_gap" else 0}
    np.testing.assert_allclose(means.value, value @ chances, **tolerance)
    np.testing.assert_allclose(means.d_mu, slope @ chances, **tolerance)
    partials = [kernel.evaluate(curve, layout, mu, 0, w, row).d_w for row in np.eye(n_rows)]
    np.testing.assert_allclose(partials, d_w, **tolerance)


@pytest.mark.parametrize("count", [60, 1000])
@pytest.mark.parametrize("rate", [0.02, 0.3, 0.5, 0.95])
# 0.549 is the largest jump that the series takes, so its worst case.
@pytest.mark.parametrize("jump", [0.01, 0.1, 0.549, 0.551, 2, 10])
def test_equal_terms_against_a_binomial_sum(count, rate, jump):
    kept, keep = np.arange(count + 1), 1 - rate
    b, chances = 1 - count * keep * jump, stats.binom.pmf(kept, count, keep)
    means, gradient = softplus_row(np.full(count, jump * keep), b, rate)
    assert means.value[0] == pytest.approx(chances @ np.logaddexp(0, b + kept * jump), abs=1e-6)
    wanted = chances @ (special.expit(b + kept * jump) * kept) / (count * keep)
    np.testing.assert_allclose(gradient, wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize("family", LIKELIHOODS)
def test_every_family_against_a_binomial_sum(family):
    loglik, y, params = LIKELIHOODS[family]
    y, x = np.array(y), np.array([0.01, -0.02, 0.05, 0.1, -0.07])
    offset = 0.3 - 60 * x
    chances = stats.binom.pmf(np.arange(61), 60, 0.7)
    wanted = sum(c * loglik(y, offset + k * x / 0.7, **params) for k, c in enumerate(chances))
    terms = Terms.build(np.tile(x[:, None], 60), 0.3)
    found = expected_loglik(family, y, np.full(5, 0.3), params, terms, np.ones(60))
    np.testing.assert_allclose(found.rows, wanted, atol=1e-6, rtol=0)


def test_the_gradient_survives_a_vanishing_factor():
    # At rate ½ these whole numbers put nodes on zeros of the characteristic function.
    for size in range(1, 21):
        _, gradient = softplus_row([size, -size], 0, 0.5)
        wanted = expectation(lambda z, s=size: special.expit(s * (z[0] - z[1])) * z, [0.5, 0.5])
        np.testing.assert_allclose(gradient, wanted, atol=1e-6)


@pytest.mark.parametrize("size", [2100, 1e4, 1e8, 1e100])
def test_huge_weights_stay_within_the_bound(size):
    means, gradient = softplus_row([size / 2, -size / 2], 0, 0.5)
    truth = expectation(lambda z: np.logaddexp(0, size / 2 * (z[0] - z[1])), [0.5, 0.5])
    assert means.capped == 1
    assert abs(means.value[0] - truth) <= size / 2048 * np.log(2)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(("b", "value", "slope"), [(1e9, 1e9 + 3, 1), (-1e9, 0, 0)])
def test_far_from_zero_is_exact_and_not_capped(b, value, slope):
    means, gradient = softplus_row([1, 2], b, 0.3)
    assert (means.value[0], means.capped, *gradient) == pytest.approx(
        [value, 0, slope, slope], rel=0, abs=1e-12
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_non_finite_row_spoils_only_itself(bad, form):
    X, mu, rates = np.ones((3, 2)), np.zeros(3), np.full(2, 0.3)
    clean = kernel.evaluate("softplus", kernel.Layout.of(X, rates), mu, 0 * mu, np.ones(2))
    X[0, 0], spoiled = bad, np.array([0, bad, 0])
    means = kernel.evaluate(
        "softplus", kernel.Layout.of(form(X), rates), spoiled, 0 * mu, np.ones(2)
    )
    assert not np.isfinite(means.value[:2]).any()
    assert means.value[2] == pytest.approx(clean.value[2], abs=1e-7)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_chunks_add_up_to_the_whole(form, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3001, 150)) * (rng.random((3001, 150)) < rng.random((3001, 1)))
    w, weights, rates = 0.2 * rng.normal(size=150), rng.random(3001), np.full(150, 0.3)
    whole = kernel.evaluate("softplus", kernel.Layout.of(X, rates), X @ w, 0, w, weights)
    monkeypatch.setattr(kernel.calls, "_CHUNK_TERMS", 1)
    means = kernel.evaluate("softplus", kernel.Layout.of(form(X), rates), X @ w, 0, w, weights)
    np.testing.assert_allclose(means.value, whole.value, atol=1e-7)
    np.testing.assert_allclose(means.d_w, whole.d_w, atol=1e-4)


@given(seed=st.integers(0, 2**16), form=st.sampled_from([np.asarray, sparse.csr_array]))
def test_columns_that_share_a_mask_entry_are_added_first(seed, form):
    rng = np.random.default_rng(seed)
    Z, w = rng.normal(size=(5, 6)) * (rng.random((5, 6)) < 0.6), rng.normal(size=6)
    entries, rates = rng.integers(4, size=6), np.array([0.3, 0.5, 0.0, 0.1])
    loglik, y, _ = LIKELIHOODS["bernoulli"]

    def oracle(w):
        return expectation(lambda z: loglik(np.array(y), Z @ (w * z[entries])), rates)

    found = expected_loglik(
        "bernoulli", y, Z @ w, {}, Terms.build(form(Z), rates[entries], entries), w
    )
    np.testing.assert_allclose(found.rows, oracle(w), atol=1e-6)
    np.testing.assert_allclose(
        found.d_w + found.d_mu @ Z, numerical_gradient(oracle, w).sum(0), atol=1e-6
    )


def test_uniforms_are_stratified_past_sobols_last_dimension():
    uniforms = spread_uniforms(8, 21_300, np.random.default_rng(0))
    assert (np.sort(np.floor(8 * uniforms), axis=0) == np.arange(8)[:, None]).all()


@pytest.mark.parametrize("rate", [0.05, 0.5])
@pytest.mark.parametrize("jumps", [(0.7, 1.1), (1.0, 2 * np.pi), (3.0, 6.0)])
def test_many_large_terms_against_two_binomial_sums(rate, jumps):
    """Their φ dies early and so ends the nodes, unless equal terms make it rise again."""
    kept, keep = np.arange(41), 1 - rate
    chances = np.outer(*[stats.binom.pmf(kept, 40, keep)] * 2)
    h = 0.3 + np.subtract.outer(*np.outer(jumps, kept - 40 * keep))
    a = np.repeat(np.multiply(jumps, [keep, -keep]), 40)
    means, gradient = softplus_row(a, 0.3 - a.sum(), rate)
    assert means.value[0] == pytest.approx((chances * np.logaddexp(0, h)).sum(), abs=1e-7)
    slopes = chances * special.expit(h) / (40 * keep)
    wanted = np.repeat([kept @ slopes.sum(1), kept @ slopes.sum(0)], 40)
    np.testing.assert_allclose(gradient, wanted, atol=1e-6, rtol=0)


@given(mu=st.floats(-60, 60), sd=st.sampled_from([0, 1e-3, 0.5, 3, 40]), other=st.floats(0, 100))
def test_a_normal_predictor_against_the_trapezoid_rule(mu, sd, other):
    z = np.linspace(-9, 9, 4001)
    h, chances = mu + sd * z, special.softmax(-z * z / 2)
    curves = np.logaddexp(0, h), special.expit(h), special.expit(h) * special.expit(-h) / 2
    means = kernel.evaluate("softplus", kernel.Layout.empty(2), [mu, other], [sd**2, other], [])
    np.testing.assert_allclose(np.array(means[:3])[:, 0], curves @ chances, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_four_lanes_give_what_enumeration_does():
    """Processors without AVX-512 get other code, which a machine with it would never run."""
    tests = "equal_terms or many_large or chunks_add_up or spoils_only"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", tests]
    plain = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    run = subprocess.run(command, env=plain, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
