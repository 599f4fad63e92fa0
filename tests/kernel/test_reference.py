"""The plain array reference against enumeration, and the compiled forms against it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from bayesdrop._kernel import numba as kernel
from bayesdrop._kernel.quadrature import CompiledNoise, expect
from bayesdrop._kernel.reference import DenseNoise, expectation
from tests.oracles import all_masks, normal_expectation, numerical_gradient

RATES = np.array([0.05, 0.3, 0.5, 0.8])


def student(h):
    return -2.5 * np.log1p((h - 0.3) ** 2 / 4)


def softplus(h):
    return np.logaddexp(0, h)


def noise_of(X, w, kinds, mu, variance):
    return DenseNoise(np, mu, variance, X * w, np.broadcast_to(kinds, X.shape), RATES)


@pytest.mark.parametrize(("nodes", "size"), [(18, 0.05), (96, 0.3), (1024, 1.5)])
@pytest.mark.parametrize("g", [student, softplus, lambda h: -np.exp(h)])
def test_each_rule_equals_enumeration(g, nodes, size):
    rng = np.random.default_rng(0)
    X, kinds, mu = rng.normal(size=(4, 8)), np.arange(8) % 4, rng.normal(size=4)
    variance = size**2 * np.array([0, 0, 0.3, 0.1])
    value, is_exact = expectation(g, [noise_of(X, size / 2, kinds, mu, variance)], nodes)
    masks, chances = all_masks(RATES[kinds])
    h = mu + (masks / (1 - RATES[kinds]) - 1) @ X.T * size / 2
    assert is_exact.all()
    wanted = chances @ normal_expectation(g, h, variance**0.5)
    np.testing.assert_allclose(value, wanted, atol=1e-6, rtol=1e-6)


def test_the_larger_hermite_rule_settles_many_terms_that_the_smaller_cannot():
    noise, kept = noise_of(np.full((1, 50), 0.14), 1.0, 1, np.zeros(1), np.zeros(1)), np.arange(51)
    (_, [is_enough]), ([value], [is_exact]) = (expectation(student, [noise], k) for k in (18, 40))
    assert (is_enough, is_exact) == (False, True)
    wanted = stats.binom.pmf(kept, 50, 0.7) @ student(0.14 * (kept / 0.7 - 50))
    assert value == pytest.approx(wanted, abs=1e-6)


def test_a_rule_that_is_too_small_says_so():
    X = np.full((1, 8), 3.0)
    noise = noise_of(X, 1.0, 2, np.zeros(1), np.zeros(1))
    assert [expectation(student, [noise], k)[1][0] for k in (18, 40, 96, 1024)] == [0, 0, 0, 1]


def test_a_wall_beyond_the_usual_range_is_found():
    normal = CompiledNoise(
        np.array([-170.0]), np.array([400.0]), np.empty(0), kernel.Layout.empty(1)
    )
    found = expect(lambda rows, h: h - np.exp(h), [normal])
    assert found.inexact[0] or found.value[0] == pytest.approx(-170 - np.exp(30), rel=1e-6)


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    rows=st.integers(1, 20),
    columns=st.integers(1, 25),
    n_rates=st.integers(1, 4),
    size=st.floats(0.01, 2),
    is_sparse=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_the_compiled_forms_equal_it(rows, columns, n_rates, size, is_sparse, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.7)
    w, kinds = size * rng.normal(size=columns) / columns**0.5, rng.integers(n_rates, size=columns)
    mu, variance, weights = rng.normal(size=rows), rng.random(rows) / 4, rng.random(rows)
    layout = kernel.Layout.of(sparse.csr_array(X) if is_sparse else X, RATES[kinds])

    def plain(g, w=w, mu=mu, variance=variance):
        return expectation(g, [noise_of(X, w, kinds, mu, variance)], 512)[0]

    found = expect(lambda rows, h: student(h), [CompiledNoise(mu, variance, w, layout)], weights)
    np.testing.assert_allclose(found.value, plain(student), atol=1e-6, rtol=1e-6)
    direction, [slopes] = rng.normal(size=columns), found.slopes
    along = numerical_gradient(
        lambda t: weights @ plain(student, w + t[0] * direction, mu + t[1], variance + t[2]),
        np.zeros(3),
    )
    own = slopes.d_w @ direction, weights @ slopes.d_mu, weights @ slopes.d_variance
    np.testing.assert_allclose(own, along, atol=1e-5 * rows, rtol=1e-5)

    special_form = kernel.evaluate("softplus", layout, mu, variance, w).value
    np.testing.assert_allclose(special_form, plain(softplus), atol=1e-6)
    log_mean = noise_of(X, w, kinds, mu, variance).log_mean_exp(np.ones(rows))
    gap = kernel.evaluate("exp_gap", layout, mu, variance, w).value
    np.testing.assert_allclose(gap, np.exp(mu) * np.expm1(log_mean), rtol=1e-9)
