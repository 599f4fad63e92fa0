"""Likelihoods with no special form, against enumeration of densities that are not PyMC's."""

import warnings
from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bayesdrop as bd
from bayesdrop._graph.expectations.kernel_op import RowMeans
from bayesdrop.exceptions import ApproximationWarning, UnsupportedModelError
from tests.oracles import all_masks, interpreted, rows_and_gradient

ROWS = 6
REAL, POSITIVE = np.array([0.3, -1, 2, 0, 1.5, -0.4]), np.array([0.3, 1, 2, 0.1, 4, 0.7])
BINARY, COUNTS = np.array([0, 1, 1, 0, 1, 0]), np.array([0, 3, 0, 1, 7, 2])
STEPS = np.array([-1.0, 0.2, 1.5])
sigmoid = pm.math.sigmoid


def log_cloglog(h):
    return np.where(h < -30, h, np.log(-np.expm1(-np.exp(np.maximum(h, -30)))))


def log_beta(y, h, k):
    a, b = 8 * k * special.expit(h), 8 * k * special.expit(-h)
    return (a - 1) * np.log(y) + (b - 1) * np.log1p(-y) - special.betaln(a, b)


def log_zip(y, h, psi):
    counted = np.log(psi) + y * h - np.exp(h) - special.gammaln(y + 1)
    return np.where(y == 0, np.logaddexp(np.log1p(-psi), counted), counted)


def log_censored(y, h, k):
    below, above = special.log_ndtr((y - h) / k), special.log_ndtr((h - y) / k)
    return np.select([y <= -1, y >= 2], [below, above], stats.norm.logpdf(y, h, k))


def log_weibull(y, h, k):
    z = 2 * k * (np.log(y) - h)
    return np.log(2 * k / y) + z - np.exp(z)


def log_ordered_probit(y, h, k):
    edges = np.r_[-np.inf, k * STEPS, np.inf]
    lower, upper = edges[y] - h, edges[y + 1] - h
    lower, upper = np.where(lower > 0, -upper, lower), np.where(lower > 0, -lower, upper)
    larger = special.log_ndtr(upper)
    return larger + np.log1p(-np.exp(special.log_ndtr(lower) - larger))


def hyperbolic(y, h, k):
    return -pt.sqrt(k + (y - h) ** 2) - pt.log(k)


# name -> (its PyMC spelling, its log density, observations), with a free parameter k = 0.7
CASES = {
    "StudentT": (
        lambda h, k, **y: pm.StudentT("y", nu=6 * k, mu=h, sigma=k, **y),
        lambda y, h, k: stats.t.logpdf(y, 6 * k, h, k),
        REAL,
    ),
    "probit": (
        lambda h, k, **y: pm.Bernoulli("y", pm.math.invprobit(h), **y),
        lambda y, h, k: special.log_ndtr((2 * y - 1) * h),
        BINARY,
    ),
    "probit by erf": (
        lambda h, k, **y: pm.Binomial("y", 7, (1 + pt.erf(h / np.sqrt(2))) / 2, **y),
        lambda y, h, k: (
            np.log(special.comb(7, y)) + y * special.log_ndtr(h) + (7 - y) * special.log_ndtr(-h)
        ),
        COUNTS,
    ),
    "cloglog": (
        lambda h, k, **y: pm.Bernoulli("y", 1 - pt.exp(-pt.exp(h)), **y),
        lambda y, h, k: np.where(y, log_cloglog(h), -np.exp(h)),
        BINARY,
    ),
    "Beta": (
        lambda h, k, **y: pm.Beta("y", mu=sigmoid(h), nu=8 * k, **y),
        log_beta,
        special.expit(REAL),
    ),
    "ZeroInflatedPoisson": (
        lambda h, k, **y: pm.ZeroInflatedPoisson("y", k, pt.exp(h), **y),
        log_zip,
        COUNTS,
    ),
    "Censored Normal": (
        lambda h, k, **y: pm.Censored("y", pm.Normal.dist(h, k), -1, 2, **y),
        log_censored,
        REAL,
    ),
    "Weibull": (lambda h, k, **y: pm.Weibull("y", 2 * k, pt.exp(h), **y), log_weibull, POSITIVE),
    "Censored Weibull": (
        lambda h, k, **y: pm.Censored("y", pm.Weibull.dist(2 * k, pt.exp(h)), None, 2, **y),
        lambda y, h, k: np.where(y < 2, log_weibull(y, h, k), -np.exp(2 * k * (np.log(y) - h))),
        np.minimum(POSITIVE, 2),
    ),
    "OrderedProbit": (
        lambda h, k, **y: pm.OrderedProbit("y", h, k * STEPS, compute_p=False, **y),
        log_ordered_probit,
        np.array([0, 3, 1, 2, 2, 0]),
    ),
    "CustomDist": (
        lambda h, k, **y: pm.CustomDist("y", h, k, logp=hyperbolic, **y),
        lambda y, h, k: -np.sqrt(k + (y - h) ** 2) - np.log(k),
        REAL,
    ),
}
# The same for two predictors.
PAIRS = {
    "mean and log scale": (
        lambda h, g, k, **y: pm.Normal("y", h, k * pt.exp(g), **y),
        lambda y, h, g, k: stats.norm.logpdf(y, h, k * np.exp(g)),
        REAL,
    ),
    "count and inflation": (
        lambda h, g, k, **y: pm.ZeroInflatedPoisson("y", sigmoid(g), k * pt.exp(h), **y),
        lambda y, h, g, k: np.where(
            y == 0,
            np.logaddexp(special.log_expit(-g), special.log_expit(g) - k * np.exp(h)),
            special.log_expit(g) + y * (h + np.log(k)) - k * np.exp(h) - special.gammaln(y + 1),
        ),
        COUNTS,
    ),
}
RATES = (0.05, 0.5, 0.8)


@cache
def evaluator(name, terms, rate):
    """Each row has terms of its own, so the gradient of the sum is that of each row."""
    spelling, _, y = (CASES | PAIRS)[name]
    with pm.Model():
        b, k = pm.Flat("b", shape=(2, ROWS)), pm.Flat("k")
        a = pm.Flat("a", shape=(2, ROWS, terms))
        h = b + bd.Dropout("a_tilde", a, rate, mask_shape=(2, 1, terms)).sum(axis=2)
        spelling(*(h[j] for j in range(1 + (name in PAIRS))), k, observed=y)
        model = bd.average_masks()
    assert model.expectations == {"y": "exact"}
    [rows] = model.logp(vars=[model["y"]], sum=False)
    [node] = [n for n in pytensor.graph.traversal.toposort([rows]) if isinstance(n.op, RowMeans)]
    values = [model.rvs_to_values[model[name]] for name in "abk"]
    gradients = pytensor.grad(rows.sum(), values, disconnected_inputs="ignore")
    return interpreted(model, [rows, *gradients, node.outputs[-1]])


def outcomes(terms, rate):
    """Each outcome's m/p, with its chance. Sixty terms are equal, so only their count matters."""
    if terms < 60:
        masks, chances = all_masks([rate] * terms)
        return masks / (1 - rate), chances
    kept = np.arange(terms + 1)
    return np.tile(kept[:, None] / terms / (1 - rate), terms), stats.binom.pmf(
        kept, terms, 1 - rate
    )


def random_point(rng, terms, norm):
    a = rng.normal(size=(2, ROWS, terms if terms < 60 else 1)) * np.ones(terms)
    norms = norm * np.array([1, 1, 1, 1, 0.5, 0.1])[rng.permutation(ROWS), None]
    a *= norms / np.linalg.norm(a, axis=2, keepdims=True)
    return {"a": a, "b": rng.normal(size=(2, ROWS)) - a.sum(axis=2), "k": 0.7}


def enumerated(name, point, rate):
    """The value, the gradients in a and b, and that of the sum in k."""
    _, density, y = (CASES | PAIRS)[name]
    z, chances = outcomes(point["a"].shape[2], rate)
    h = point["b"][..., None] + point["a"] @ z.T
    if name in PAIRS:
        arguments, chances = [h[0][:, :, None], h[1][:, None, :]], np.outer(chances, chances)
    else:
        arguments = [h[0]]
    y, axes = y.reshape(-1, *[1] * len(arguments)), range(1, len(arguments) + 1)

    def weighted(position=None, step=0.0):
        moved = [x + step * (j == position) for j, x in enumerate([*arguments, point["k"]])]
        with np.errstate(all="ignore"):
            return chances * density(y, *moved)

    def slope(position):
        near, far = (weighted(position, s) - weighted(position, -s) for s in (1e-4, 2e-4))
        return (8 * near - far) / 12e-4

    by_outcome = np.zeros_like(h)
    for j in range(len(arguments)):
        by_outcome[j] = slope(j).sum(axis=tuple(set(axes) - {j + 1}))
    return weighted().sum(tuple(axes)), by_outcome @ z, by_outcome.sum(2), slope(len(axes)).sum()


def error(found, wanted):
    return np.max(np.abs(found - wanted) / np.maximum(1, np.abs(wanted)))


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("terms", [12, 60])
@pytest.mark.parametrize("name", [*CASES, *PAIRS])
def test_value_and_gradient_equal_enumeration(name, terms, rate):
    terms = 8 if name in PAIRS and terms == 12 else terms
    point = random_point(np.random.default_rng(0), terms, 2)
    value, *gradients, inexact = evaluator(name, terms, rate)(point)
    wanted, *wanted_gradients = enumerated(name, point, rate)
    assert inexact == 0
    assert error(value, wanted) <= 1e-6
    assert max(map(error, gradients, wanted_gradients)) <= 1e-5


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(list(CASES)),
    terms=st.sampled_from([12, 60]),
    rate=st.sampled_from(RATES),
    norm=st.floats(-2, 3).map(np.exp),
    k=st.floats(-3, 0).map(np.exp),
    shift=st.floats(-8, 8),
    seed=st.integers(0, 2**32),
)
def test_no_row_is_both_called_exact_and_wrong(name, terms, rate, norm, k, shift, seed):
    point = random_point(np.random.default_rng(seed), terms, norm) | {"k": k}
    point["b"] += shift
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
        warnings.simplefilter("always")
        value, *_, inexact = evaluator(name, terms, rate)(point)
        wanted = enumerated(name, point, rate)[0]
    is_wrong = np.abs(value - wanted) > 1e-6 * np.maximum(1, np.abs(wanted))
    assert (is_wrong & np.isfinite(wanted)).sum() <= inexact
    assert any(w.category is ApproximationWarning for w in caught) == bool(inexact)


@pytest.mark.parametrize(
    ("observe", "wanted"),
    [
        (lambda h: pm.StudentT("y", nu=4, mu=h, sigma=0.5, observed=0.3), -1.9332362800),
        (lambda h: pm.Bernoulli("y", pm.math.invprobit(h), observed=1), -0.2445072024),
        (lambda h: pm.ZeroInflatedPoisson("y", 0.7, pt.exp(h), observed=0), -1.0070596610),
    ],
)
@pytest.mark.parametrize("padding", [0, 9])
def test_three_terms_alone_or_among_zeros(observe, wanted, padding):
    with pm.Model():
        observe(0.5 + bd.Dropout("a_tilde", pm.Flat("a", shape=3 + padding), 0.3).sum())
        model = bd.average_masks(expectation="exact")
    point = {"a": np.r_[0.3, -0.6, 0.9, np.zeros(padding)]}
    assert interpreted(model, model.logp())(point) == pytest.approx(wanted, abs=1e-6)


def regression(observe, features=30, rows=ROWS, rate=0.3):
    X = np.random.default_rng(0).normal(size=(rows, features))
    with pm.Model() as model:
        w = pm.Normal("w", 0, 0.3, shape=features)
        observe(X @ bd.Dropout("w_tilde", w, rate))
    return model


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_the_gradient_is_right_where_the_predictor_does_not_vary(unit):
    X = np.random.default_rng(0).normal(size=(ROWS, 30))
    model = regression(
        lambda h: pm.StudentT("y", nu=4, mu=unit * h, sigma=unit, observed=unit * REAL)
    )
    rows, gradient = rows_and_gradient(bd.average_masks(model), {"w": np.zeros(30)})
    np.testing.assert_allclose(rows, stats.t.logpdf(REAL, 4) - np.log(unit), atol=1e-6)
    np.testing.assert_allclose(gradient, (5 * REAL / (4 + REAL**2)) @ X, atol=1e-4)


ROUGH = {
    "Laplace": (lambda h: pm.Laplace("y", h, 1, observed=REAL), "kink"),
    "quantile": (lambda h: pm.AsymmetricLaplace("y", q=0.2, mu=h, b=1, observed=REAL), "kink"),
    "hinge": (lambda h: pm.Potential("y", -(pt.maximum(0, 1 - h) ** 2)), "kink"),
    "clipped": (lambda h: pm.Bernoulli("y", pt.clip(h, 0.01, 0.99), observed=BINARY), "kink"),
    "Uniform": (lambda h: pm.Uniform("y", h - 5, h + 5, observed=REAL), "support"),
    "identity link": (lambda h: pm.Poisson("y", 3 + h, observed=COUNTS), "support"),
    "shared masks": (lambda h: pm.Normal("y", h[::-1], pt.exp(h), observed=REAL), "share"),
}


@pytest.mark.parametrize("name", ROUGH)
def test_what_quadrature_cannot_do_is_never_called_exact(name):
    observe, why = ROUGH[name]
    model = regression(observe)
    with pytest.raises(UnsupportedModelError, match=f"'y'.*{why}"):
        bd.average_masks(model, expectation="exact")
    with pytest.warns(ApproximationWarning, match=why):
        assert bd.average_masks(model, n_masks=2).expectations == {"y": "monte_carlo"}


@pytest.mark.filterwarnings("ignore::bayesdrop.exceptions.ConvergenceWarning")
def test_draws_past_the_cap_fall_back_or_raise():
    model = regression(lambda h: pm.Cauchy("y", h, 1e-5, observed=REAL))
    options = {"model": model, "method": "step", "tune": 20, "chains": 1, "progressbar": False}
    with pytest.raises(UnsupportedModelError, match=r"'y'.*draws checked.*too sharp"):
        bd.sample(5, expectation="exact", random_seed=0, **options)
    with pytest.warns(ApproximationWarning, match=r"'y' has no exact.*too sharp"):
        idata = bd.sample(5, random_seed=0, **options | {"method": "auto"})
    assert idata.posterior.attrs["expectation"] == "monte_carlo"


@pytest.mark.parametrize("terms", [7, 8])
def test_by_default_a_row_of_few_terms_is_enumerated_to_the_same_value(terms, monkeypatch):
    monkeypatch.undo()  # The other tests here bring the quadrature in from seven terms.
    point = random_point(np.random.default_rng(0), terms, 2)
    spelling, _, y = CASES["StudentT"]
    with pm.Model() as model:
        thinned = bd.Dropout("t", pm.Flat("w", shape=terms), 0.3)
        spelling(point["b"][0] + point["a"][0] @ thinned, point["k"], observed=y)
    averaged = bd.average_masks(model)
    [rows] = averaged.logp(vars=[averaged["y"]], sum=False)
    assert averaged.expectations == {"y": "exact"}
    assert not RowMeans.calls_in([rows])
    found = interpreted(averaged, rows)({"w": np.ones(terms)})
    assert error(found, enumerated("StudentT", point, 0.3)[0]) <= 1e-12


@pytest.mark.parametrize(("rows", "is_enumerated"), [(1000, True), (1001, False)])
def test_many_rows_of_eight_terms_are_left_to_the_quadrature(rows, is_enumerated, monkeypatch):
    monkeypatch.undo()
    X = np.random.default_rng(0).normal(size=(rows, 8))
    with pm.Model() as model:
        pm.StudentT("y", 4, mu=X @ bd.Dropout("t", pm.Normal("w", shape=8), 0.3), observed=X[:, 0])
    assert bool(RowMeans.calls_in([bd.average_masks(model).logp()])) != is_enumerated
