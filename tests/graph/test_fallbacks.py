"""Terms with no exact formula: enumeration, the Gaussian approximation and Monte Carlo."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from scipy import sparse, special, stats

import bayesdrop as bd
from bayesdrop._graph.expectations import batching
from bayesdrop.exceptions import ApproximationWarning, UnsupportedModelError
from tests.oracles import (
    expectation,
    interpreted,
    normal_expectation,
    numerical_gradient,
    rows_and_gradient,
)

rng = np.random.default_rng(2)
X, W, Y = rng.normal(size=(6, 4)), rng.normal(size=4), rng.normal(size=6)
CLASSES = np.array([0, 1, 1, 0, 1, 0])
RATES = np.array([0.3, 0.5, 0.0, 0.1])

# name -> (adds the term `y`, its log density, why it has no exact form if it has none)
TERMS = {
    "student": (
        lambda w: pm.StudentT("y", nu=4, mu=X @ w, observed=Y),
        lambda w: stats.t.logpdf(Y, 4, X @ w),
        None,
    ),
    "scale": (
        lambda w: pm.Normal("y", X @ w, pt.exp(w[0]), observed=Y),
        lambda w: stats.norm.logpdf(Y, X @ w, np.exp(w[0])),
        "share masks",
    ),
    "potential": (
        lambda w: pm.Potential("y", -((X @ w) ** 4).sum()),
        lambda w: -((X @ w) ** 4).sum(),
        None,
    ),
    "curved": (
        lambda w: pm.Normal("y", pt.tanh(X @ w), observed=Y),
        lambda w: stats.norm.logpdf(Y, np.tanh(X @ w)),
        None,
    ),
    "interaction": (
        lambda w: pm.Normal("y", w[0] * (X @ w), observed=Y),
        lambda w: stats.norm.logpdf(Y, w[0] * (X @ w)),
        "share masks",
    ),
    "probit": (
        lambda w: pm.Bernoulli("y", pm.math.invprobit(X @ w / 3), observed=CLASSES),
        lambda w: stats.norm.logcdf((2 * CLASSES - 1) * (X @ w) / 3),
        None,
    ),
    "softmax": (
        lambda w: pm.Categorical("y", logit_p=X[:, :2] @ w.reshape((2, 2)), observed=CLASSES),
        lambda w: special.log_softmax(X[:, :2] @ w.reshape(2, 2), 1)[np.arange(6), CLASSES],
        None,
    ),
    "gamma by its sd": (
        lambda w: pm.Gamma("y", mu=pt.exp(X @ w / 9), sigma=1, observed=Y**2),
        lambda w: stats.gamma.logpdf(Y**2, np.exp(X @ w / 4.5), scale=np.exp(-X @ w / 9)),
        None,
    ),
    "multivariate": (
        lambda w: pm.MvNormal("y", X @ w, np.eye(6) + 1, observed=Y),
        lambda w: stats.multivariate_normal.logpdf(Y, X @ w, np.eye(6) + 1),
        "a SolveTriangular stands",
    ),
    "sparse": (
        lambda w: pm.Laplace("y", ps.dot(sparse.csr_matrix(X), w), 1, observed=Y),
        lambda w: stats.laplace.logpdf(Y, X @ w),
        "kink",
    ),
}


def generative(name, **node):
    with pm.Model() as model:
        TERMS[name][0](bd.Dropout("w_tilde", pm.Flat("w", shape=4), RATES, **node))
    return model


def enumerated(name):
    return lambda w: expectation(lambda z: TERMS[name][1](w * z), RATES)


@pytest.mark.parametrize("asked", ["auto", "enumerate"])
@pytest.mark.parametrize("name", TERMS)
def test_auto_is_exact_or_enumerates_and_exact_says_why_it_cannot(name, asked):
    model, why = generative(name), TERMS[name][2]
    if why:
        with pytest.raises(UnsupportedModelError, match=f"'y'.*{why}.*expectation='auto'"):
            bd.average_masks(model, expectation="exact")

    averaged, oracle = bd.average_masks(model, expectation=asked), enumerated(name)
    assert averaged.expectations == {"y": "exact" if asked == "auto" and not why else "enumerate"}
    rows, gradient = rows_and_gradient(averaged, {"w": W})
    np.testing.assert_allclose(rows, oracle(W), atol=1e-6)
    np.testing.assert_allclose(
        gradient, numerical_gradient(lambda w: oracle(w).sum(), W), atol=1e-5
    )


def test_enumeration_in_batches_gives_the_same(monkeypatch):
    monkeypatch.setattr(batching, "_BATCH_ELEMENTS", 20)
    averaged = bd.average_masks(generative("scale"), expectation="enumerate")
    rows, _ = rows_and_gradient(averaged, {"w": W})
    np.testing.assert_allclose(rows, enumerated("scale")(W))


def test_rows_with_few_terms_are_enumerated_however_large_the_mask():
    groups, a = np.array([0, 7, 7, 99, 50, 1]), rng.normal(size=100)
    with pm.Model():
        a_tilde = bd.Dropout("a_tilde", pm.Flat("w", shape=100), 0.3)
        pm.Laplace("y", a_tilde[groups] + X[:, 0] * a_tilde[1], 1, observed=Y)
        averaged = bd.average_masks()
    used, position = np.unique(groups, return_inverse=True)

    def loglik(z):
        thinned = a[used] * z
        return stats.laplace.logpdf(Y, thinned[position] + X[:, 0] * thinned[1])

    assert averaged.expectations == {"y": "enumerate"}
    np.testing.assert_allclose(
        rows_and_gradient(averaged, {"w": a})[0], expectation(loglik, [0.3] * 5)
    )


@pytest.mark.parametrize("name", ["student", "probit", "curved", "potential"])
def test_gaussian_equals_quadrature_and_has_a_gradient_at_zero(name):
    of_predictor = {
        "student": lambda h: stats.t.logpdf(Y, 4, h),
        "probit": lambda h: stats.norm.logcdf((2 * CLASSES - 1) * h / 3),
        "curved": lambda h: stats.norm.logpdf(Y, np.tanh(h)),
        "potential": lambda h: -(h**4).sum(),
    }[name]
    averaged, w = bd.average_masks(generative(name), expectation="gaussian"), W / 3
    sd = np.sqrt(X**2 @ (w**2 * RATES / (1 - RATES)))
    rows, _ = rows_and_gradient(averaged, {"w": w})
    np.testing.assert_allclose(rows, normal_expectation(of_predictor, X @ w, sd), atol=1e-6)
    assert np.isfinite(rows_and_gradient(averaged, {"w": 0 * w})[1]).all()


@pytest.mark.parametrize(
    ("name", "expectation", "node"),
    [
        ("scale", "gaussian", {}),
        ("multivariate", "gaussian", {}),
        ("student", "enumerate", {"noise": "gaussian"}),
    ],
)
def test_an_expectation_asked_for_by_name_raises_where_it_does_not_apply(name, expectation, node):
    with pytest.raises(UnsupportedModelError, match=f"{expectation}.*'y'"):
        bd.average_masks(generative(name, **node), expectation=expectation)


@pytest.fixture
def wide():
    """Too many masks to enumerate, but with equal terms, so a binomial sum is an oracle."""
    with pm.Model() as model:
        total = bd.Dropout("w_tilde", pm.Flat("w", shape=60), 0.3).sum()
        pm.Laplace("y", total, 1, observed=Y)
    return model


def test_auto_reports_monte_carlo_which_is_within_its_error(wide):
    with pytest.warns(ApproximationWarning, match="'y'.*kink.*2\\^60.*monte_carlo") as caught:
        averaged = bd.average_masks(wide)
    assert [warning.filename for warning in caught] == [__file__]
    assert averaged.expectations == {"y": "monte_carlo"}

    point, kept = {"w": np.full(60, 0.05)}, np.arange(61)
    truth = stats.binom.pmf(kept, 60, 0.7) @ stats.laplace.logpdf(
        Y, kept[:, None] * 0.05 / 0.7
    ).sum(1)
    error = averaged.expectation_error(point)
    # The error has 7 degrees of freedom, and plain Monte Carlo would be near 0.06.
    assert (
        abs(interpreted(averaged, averaged.logp())(point) - truth) < stats.t.isf(0.001, 7) * error
    )
    assert 0 < error < 0.02


def test_too_many_masks_are_refused(wide):
    with pytest.raises(UnsupportedModelError, match="2\\^60 masks"):
        bd.average_masks(wide, expectation="enumerate")
    with pytest.raises(UnsupportedModelError, match="n_masks"):
        bd.average_masks(wide, expectation="monte_carlo", n_masks=2**24)


def test_dropout_above_a_latent_variable():
    with pm.Model():
        w_tilde = bd.Dropout("w_tilde", pm.Flat("w", shape=4), RATES)
        a = pm.Normal("a", X @ w_tilde, 0.5)
        s = pm.LogNormal("s", w_tilde[0])
        pm.Normal("y", a, s, observed=Y)
        averaged = bd.average_masks()

    def joint(z):
        latent = stats.norm.logpdf(-Y, X @ (W * z), 0.5).sum() + stats.norm.logpdf(0.3, W[0] * z[0])
        return latent + stats.norm.logpdf(Y, -Y, np.exp(0.3)).sum()

    assert averaged.expectations == {"a": "exact", "s": "exact"}
    found = interpreted(averaged, averaged.logp())({"w": W, "a": -Y, "s_log__": 0.3})
    assert found == pytest.approx(expectation(joint, RATES))


def test_nodes_in_series_are_enumerated():
    with pm.Model():
        twice = bd.Dropout("b", bd.Dropout("a", pm.Flat("w", shape=4), 0.3), 0.5, mask_shape=())
        pm.Normal("y", X @ twice, observed=Y)
        rows, _ = rows_and_gradient(bd.average_masks(), {"w": W})
    wanted = expectation(lambda z: stats.norm.logpdf(Y, X @ (W * z[:4]) * z[4]), [0.3] * 4 + [0.5])
    np.testing.assert_allclose(rows, wanted)


def test_a_shared_variable_outside_the_model_never_goes_stale():
    design = pytensor.shared(X)
    with pm.Model():
        pm.Normal("y", design @ bd.Dropout("w_tilde", pm.Flat("w", shape=4), RATES), observed=Y)
        averaged = bd.average_masks(expectation="exact")
    design.set_value(2 * X)
    wanted = expectation(lambda z: stats.norm.logpdf(Y, 2 * X @ (W * z)), RATES)
    np.testing.assert_allclose(rows_and_gradient(averaged, {"w": W})[0], wanted)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda w: pm.Normal("y", X @ w, observed=[np.nan, *Y[1:]]), "'y' has missing.*Drop those"),
        (lambda w: pm.Uniform("u", w[0], 9), "bounds of 'u'"),
        (lambda w: pm.Normal("y", X @ w, observed=Y[:, None]), "'y' have shape"),
    ],
)
def test_unsupported_constructs_are_named(add, message):
    with pm.Model():
        add(bd.Dropout("w_tilde", pm.Flat("w", shape=4), 0.3))
        with pytest.raises(ValueError, match=message):
            bd.average_masks()
