"""With no `center`, a group effect drops to its parent."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import bayesdrop as bd
from tests.oracles import expectation, interpreted

U, REGION = np.array([0.5, -1.0, 2.0]), np.array([0, 1, 1])


def z(*shape):
    return pm.Normal("z", shape=shape or 3)


def chol():
    return pm.math.expand_packed_triangular(2, pm.HalfNormal("chol", shape=3))


# Of m, which has two entries, and the scale t: the effect, and its parent in NumPy.
FORMS = {
    "centred": (lambda m, t: pm.Normal("a", m[0], t, shape=3), lambda m: m[0]),
    "heavy tails": (lambda m, t: pm.StudentT("a", 3, mu=2 * m[0], shape=3), lambda m: 2 * m[0]),
    "nested": (lambda m, t: pm.Normal("a", m[REGION], t), lambda m: m[REGION]),
    "indexed": (lambda m, t: pm.Normal("a", m[1], t, shape=2)[REGION], lambda m: m[1]),
    "correlated": (lambda m, t: pm.MvNormal("a", m, chol=chol(), shape=(3, 2)), lambda m: m),
    "lognormal": (lambda m, t: pm.LogNormal("a", m[0], t, shape=3), lambda m: np.exp(m[0])),
    "non-centred": (lambda m, t: pm.Deterministic("a", m[0] + t * z()), lambda m: m[0]),
    "its exponential": (lambda m, t: pt.exp(m[0] + t * z()), lambda m: np.exp(m[0])),
    "fixed scale": (lambda m, t: z(3, 2) / 2 + m, lambda m: m),
    "subtracted": (lambda m, t: 10 * (m[REGION] - t * z()) + 1, lambda m: 10 * m[REGION] + 1),
    "regression": (lambda m, t: t * z() + m[1] * U + m[0], lambda m: m[0] + m[1] * U),
    "by row": (lambda m, t: m[0] + (t * z())[[0, 1, 2, 2, 0]], lambda m: m[0]),
    "slopes": (lambda m, t: m + pt.dot(chol(), z(2, 3)).T, lambda m: m),
    "one slope": (lambda m, t: (chol() @ z(2, 3) + m[:, None]).T[:, 1], lambda m: m[1]),
    "stacked": (lambda m, t: pt.stack([m[0] + t * z(), t * U], 1), lambda m: [m[0], 0]),
    "only scaled": (lambda m, t: pm.Normal("a", 0, t, shape=3), lambda m: 0),
    "a prior guess": (lambda m, t: pm.Normal("a", 5, t, shape=3), lambda m: 0),
    "activations": (lambda m, t: pt.tanh(m[0] + t * z()), lambda m: 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_dropped_entry_takes_its_parent(form):
    effect, parent = FORMS[form]
    with pm.Model() as model:
        m = pm.Normal("m", shape=2)
        a = effect(m, pm.HalfNormal("t"))
        thinned = bd.Dropout("thinned", a, 0.6), bd.Dropout("zero", a, 0.6, center=0)
    variables = [m, a, *thinned, model["thinned_mask"], model["zero_mask"]]
    m, a, found, zero, mask, other = pm.draw(variables, random_seed=0, mode="FAST_COMPILE")
    np.testing.assert_allclose(found, parent(m) + (a - parent(m)) * mask / 0.4)
    np.testing.assert_allclose(zero, a * other / 0.4)


def test_a_sum_with_no_clear_parent_needs_a_center():
    with pm.Model() as model:
        total = pm.Normal("u", shape=3) + pm.Normal("v", shape=3)
        with pytest.raises(ValueError, match=r"sum over \['[uv]', '[uv]'\].*`center=`"):
            bd.Dropout("thinned", total, 0.3)
        assert set(model.named_vars) == {"u", "v"}
        bd.Dropout("thinned", total, 0.3, center=0)


def hierarchy(centred, x, group, y):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 50), pm.HalfNormal("tau", 2)
        n = len(set(group))
        a = pm.Normal("a", mu, tau, shape=n) if centred else pm.Deterministic("a", mu + tau * z(n))
        pm.Normal("y", a[group] + pm.Normal("w", 0, 10) * x, 1, observed=y)
    return model


@pytest.mark.parametrize("centred", [True, False])
def test_add_dropout_averages_an_effect_about_its_parent(centred):
    x, group, y = np.array([3.0, 2, 4, 3.5]), np.array([0, 1, 2, 1]), np.array([23.0, 21, 25, 22])
    model = bd.average_masks(bd.add_dropout(hierarchy(centred, x, group, y), {"a": 0.1}))
    point = {"mu": 20.0, "tau_log__": 0.0, "a": 20 + U, "z": U, "w": 1.0}
    wanted = expectation(lambda m: stats.norm.logpdf(y, 20 + (U * m)[group] + x).sum(), [0.1] * 3)
    assert model.expectations == {"y": "exact"}
    assert interpreted(model, model.observedlogp)(point) == pytest.approx(wanted)


@pytest.mark.filterwarnings("ignore::bayesdrop.exceptions.ApproximationWarning")
def test_a_parent_far_from_zero_does_not_leak_into_a_slope():
    rng = np.random.default_rng(0)
    x, group = rng.normal(3, 1, 200), np.arange(200) % 10
    y = rng.normal(rng.normal(20, 1, 10)[group] + x)
    model = bd.add_dropout(hierarchy(False, x, group, y), {"a": 0.1})
    fit = bd.sample(model=model, method="laplace", random_seed=0, progressbar=False).posterior
    # Four standard errors of estimates from ten groups, and from 200 rows.
    assert fit["mu"].mean() == pytest.approx(20, abs=4 * np.sqrt(1 / 10 + 10 / 200))
    assert fit["w"].mean() == pytest.approx(1, abs=4 / np.sqrt(200))
