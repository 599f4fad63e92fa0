"""The softmax's gap, compiled and in plain arrays, against enumeration."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special, stats

from bayesdrop._kernel import reference
from bayesdrop._kernel.gumbel import Accuracy
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.softmax_gap import softmax_gap
from tests.oracles import all_masks, numerical_gradient

pytestmark = pytest.mark.slow


def by_class(terms):
    """From (rows, classes, terms), with a weight of 1 for each term of each row."""
    size, width = terms.size, terms.shape[-1]
    return sparse.csr_array((terms.ravel(), np.arange(size), np.arange(0, size + 1, width)))


def compiled(mu, terms, rates, count=1, variance=0.0, weights=None):
    layout = Layout.of(by_class(terms), np.broadcast_to(rates, terms.shape).ravel())
    weights = np.ones(len(mu)) if weights is None else weights
    accuracy = Accuracy.of(count)
    return softmax_gap(layout, mu, variance + 0 * mu, np.ones(terms.size), accuracy, weights)


def enumerated(mu, terms, rates):
    """The gap, and its slopes in μ and in each term. Terms that are always 0 get no mask."""
    rates = np.broadcast_to(rates, terms.shape[1:]) * terms.any(axis=0)
    masks, chances = all_masks(rates[rates > 0])
    noise = np.zeros((len(masks), *rates.shape))
    noise[:, rates > 0] = masks / (1 - rates[rates > 0]) - 1
    h = mu + np.einsum("ikj,mkj->mik", terms, noise)
    p = chances[:, None, None] * special.softmax(h, axis=2)
    gap = chances @ special.logsumexp(h, axis=2) - special.logsumexp(mu, axis=1)
    return gap, p.sum(axis=0) - special.softmax(mu, axis=1), np.einsum("mik,mkj->ikj", p, noise)


def assert_exact(mu, terms, rates, count=1):
    weights = np.linspace(-1, 1, len(mu)) + 0.01
    found = compiled(mu, terms, rates, count, weights=weights)
    gap, d_mu, d_terms = enumerated(mu, terms, rates)
    assert not found.capped
    close = {"atol": 1e-6 / count, "rtol": 0}
    np.testing.assert_allclose(found.value, gap, **close)
    np.testing.assert_allclose(found.d_mu / weights[:, None], d_mu, **close)
    # The gradient in a term's weight is that in the term, times the term.
    d_w = found.d_w.reshape(terms.shape) / weights[:, None, None]
    np.testing.assert_allclose(d_w / np.where(terms, terms, 1), d_terms, **close)


def random_rows(classes, size, spread, seed, n_terms=10):
    """Eleven rows, whose terms are dealt out to the classes in turn."""
    rng, width = np.random.default_rng(seed), -(-n_terms // classes)
    is_dealt = n_terms > np.arange(width * classes).reshape(width, classes).T
    terms = size * rng.uniform(-1, 1, (11, classes, width)) * is_dealt
    return spread * rng.normal(size=(11, classes)), terms


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("classes", [2, 3, 5, 10, 20])
def test_value_and_gradient_equal_enumeration(classes, rate):
    for size in (1e-6, 0.1, 1, 4):
        assert_exact(*random_rows(classes, size, np.geomspace(0.001, 40, 11)[:, None], 0), rate)


@given(
    classes=st.integers(2, 20),
    rates=st.lists(st.floats(0.001, 0.9), min_size=2, max_size=2),
    log_size=st.floats(-10, 1.5),
    spread=st.floats(0, 10),
    count=st.sampled_from([1, 30, 10**4, 10**6]),
    seed=st.integers(0, 2**32),
)
def test_so_they_do_at_mixed_rates_and_times_any_count(
    classes, rates, log_size, spread, count, seed
):
    mu, terms = random_rows(classes, np.exp(log_size), spread, seed, n_terms=8)
    assert_exact(mu, terms, np.resize(rates, terms.shape[1:]), count)


@pytest.mark.parametrize(("classes", "each"), [(3, 200), (20, 3), (100, 1)])
@pytest.mark.parametrize(("term", "rate"), [(0.03, 0.05), (0.5, 0.5), (0.25, 0.8)])
def test_every_class_may_have_terms(classes, each, term, rate):
    """With equal terms, Σ exp h depends only on how many classes keep each number of them."""
    term, kept = term * min(1, 3 / each**0.5), np.arange(each + 1)
    h, chances = term * (kept / (1 - rate) - each), stats.binom.pmf(kept, each, 1 - rate)
    if classes == 3:
        h, chances = h[chances > 1e-14], chances[chances > 1e-14]
        total = reduce(np.add.outer, [np.exp(h)] * 3)
        wanted = np.log(total / 3) @ chances @ chances @ chances
    else:
        counts = np.indices([classes + 1] * each).reshape(each, -1).T
        counts = np.c_[counts, classes - counts.sum(axis=1)][counts.sum(axis=1) <= classes]
        wanted = stats.multinomial.pmf(counts, classes, chances) @ np.log(
            counts @ np.exp(h) / classes
        )
    found = compiled(np.zeros((1, classes)), np.full((1, classes, each), term), rate)
    assert found.value == pytest.approx(wanted, abs=1e-6)


def test_a_factor_that_vanishes_leaves_the_gradient_right():
    """At rate ½ a term's factor is cos(ta), and these terms put its zeros on the frequencies."""
    terms = np.arange(1, 34).reshape(11, 3, 1) * Accuracy.of().step / 4
    assert_exact(np.zeros((11, 3)), terms, 0.5)


@pytest.mark.parametrize("nodes", [24, 64])
def test_the_array_form_agrees_where_it_says_that_it_does(nodes):
    mu, terms = random_rows(4, 1, 3, 0)
    variance, rates = np.random.default_rng(0).random(mu.shape), np.array([0.3])

    def plain(more):
        flat = terms.reshape(mu.size, -1)
        kinds = np.zeros(flat.shape, int)
        noise = reference.DenseNoise(np, mu.ravel(), (variance + more).ravel(), flat, kinds, rates)
        return reference.softmax_gap(noise, 4, nodes, Accuracy.of())

    found, (value, is_exact) = compiled(mu, terms, 0.3, variance=variance), plain(0)
    assert is_exact.tolist() == [nodes == 64] * 11
    if nodes == 64:
        np.testing.assert_allclose(found.value, value, atol=1e-7)
        slopes = numerical_gradient(lambda more: plain(more)[0], np.zeros(4))
        np.testing.assert_allclose(found.d_variance, slopes, atol=1e-6)


def test_a_row_that_is_not_finite_spoils_no_other():
    mu, terms = random_rows(3, 1, 1, 0)
    wanted = enumerated(mu, terms, 0.3)[0]
    mu[0, 0], mu[1, 1], terms[2, 0, 0], terms[3, 1, 1] = np.nan, np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        found = compiled(mu, terms, 0.3).value
    assert np.isnan(found[:4]).all()
    np.testing.assert_allclose(found[4:], wanted[4:], atol=1e-6)
