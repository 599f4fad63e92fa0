"""Models written with `pymc.dims`, against their ordinary twins."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest

import bayesdrop as bd
from bayesdrop._graph.model_graph import resolve_model
from bayesdrop.exceptions import UnsupportedModelError

rng = np.random.default_rng(0)
X, GROUP = rng.normal(size=(30, 2)), np.arange(30) % 5
Y = X @ [1.0, -0.5] + rng.normal(size=5)[GROUP] + rng.normal(0, 0.5, 30)
COORDS = {"row": range(30), "feature": ["p", "q"], "g": list("abcde")}


def same(name, x, **_):
    return x


def regression(drop=same, named=True):
    with pm.Model(coords=COORDS) as model:
        p = pmd if named else pm
        x, w = p.Data("X", X, dims=("row", "feature")), p.Normal("w", dims="feature")
        h = p.Normal("b") + x.dot(drop("w_tilde", w))
        p.Bernoulli("y", logit_p=h, observed=p.Data("seen", 1 * (Y > 0), dims="row"), dims="row")
    return model


def hierarchy(drop=same, named=True):
    with pm.Model(coords=COORDS) as model:
        p = pmd if named else pm
        a = p.Normal("w", p.Normal("m"), p.HalfNormal("s"), dims="g")
        mu = p.Deterministic(
            "mu", drop("w_tilde", a)[p.Data("group", GROUP, dims="row")], dims="row"
        )
        y = pmd.as_xtensor(Y, dims=("row",)) if named else Y
        p.Normal("y", mu, p.HalfCauchy("sigma", 1), observed=y, dims="row")
    return model


def slopes(drop=same, named=True):
    """Non-centred, with dims in an order that `pymc.dims` gets by transposing."""
    with pm.Model(coords=COORDS) as model:
        p, dims = pmd if named else pm, ("feature", "g")
        m, s = p.Normal("m", dims="feature"), p.Uniform("s", 0.1, 2, dims="feature")
        if named:
            z = p.Normal("z", 0, s, dims=dims)
            w = drop("w_tilde", p.Deterministic("w", m + z))
            rows = w.isel(g=p.Data("group", GROUP, dims="row"))
            h = (rows * p.Data("X", X, dims=("row", "feature"))).sum("feature")
        else:
            z = p.Normal("z", 0, s[:, None], dims=dims)
            w = drop("w_tilde", p.Deterministic("w", m[:, None] + z, dims=dims))
            h = (w.T[p.Data("group", GROUP, dims="row")] * p.Data("X", X)).sum(axis=1)
        y = np.round(abs(Y)).astype(int)
        p.Poisson("y", p.math.exp(h), observed=pmd.as_xtensor(y, dims=("row",)) if named else y)
    return model


def dropout(**options):
    return lambda name, x: bd.Dropout(name, x, 0.3, **options)


def assert_same_density(ours, theirs):
    start, rng = theirs.initial_point(0), np.random.default_rng(0)
    assert ours.initial_point(0).keys() == start.keys()
    point = {name: value + rng.normal(0, 0.3, value.shape) for name, value in start.items()}
    assert ours.compile_logp()(point) == pytest.approx(theirs.compile_logp()(point), rel=1e-12)


@pytest.mark.parametrize("build", [regression, hierarchy, slopes])
def test_the_log_density_is_that_of_the_ordinary_twin(build):
    theirs = bd.average_masks(build(dropout(), named=False), expectation="enumerate")
    for model in (build(dropout()), bd.add_dropout(build(), {"w": 0.3})):
        ours = bd.average_masks(model)
        assert ours.expectations == {"y": "exact"}
        assert_same_density(ours, bd.average_masks(build(dropout(), named=False)))
        point = {name: value + 0.2 for name, value in theirs.initial_point(0).items()}
        assert ours.compile_logp()(point) == pytest.approx(theirs.compile_logp()(point), abs=1e-5)


def test_a_nodes_arguments_are_matched_by_dim():
    def named(name, x):
        rate = pmd.as_xtensor([0.1, 0.4], dims=("feature",))
        return bd.Dropout(name, x, rate, center=pm.modelcontext(None)["s"], mask_dims="feature")

    def plain(name, x):
        center = pm.modelcontext(None)["s"][:, None]
        return bd.Dropout(name, x, [0.1, 0.4], center=center, mask_dims="feature")

    assert_same_density(bd.average_masks(slopes(named)), bd.average_masks(slopes(plain, False)))
    with regression() as model:
        thinned = bd.Dropout("by_row", model["w"], 0.3, mask_dims=("row", "feature"))
        assert thinned.dims == ("row", "feature")
        assert pm.draw(thinned).shape == (30, 2)
        with pytest.raises(ValueError, match="Use `mask_dims`"):
            bd.Dropout("bad", model["w"], 0.3, mask_shape=(30, 2))


def test_every_kind_of_variable_keeps_its_density():
    with pm.Model(coords=COORDS) as model:
        s = pmd.Gamma("s", 2, 1, dims="feature")
        pmd.Normal("n", dims="feature", initval=np.array([1.0, 2.0]))
        shares = pmd.Dirichlet("shares", s + 1, core_dims="feature")
        z = pmd.ZeroSumNormal("z", core_dims="g")
        cov = pmd.as_xtensor(np.eye(2) + 0.5, dims=("feature", "other"))
        v = pmd.MvNormal("v", s, cov, core_dims=("feature", "other"), dims=("g", "feature"))
        t = pmd.TruncatedNormal("t", z, 1, lower=-1)
        plain = pm.Normal("plain", v.values, pmd.Beta("b", 2, 2).values)
        pmd.Potential("pull", -((t * shares) ** 2) - plain.sum() ** 2)
        y = pmd.as_xtensor([0.0, 1, 0, 2, 3], dims=("g",))
        pmd.Censored("y", pmd.Normal.dist(t, 1), lower=0, observed=y)
    twin = resolve_model(model)
    assert_same_density(twin, model)
    np.testing.assert_allclose(twin.initial_point(0)["n"], [1, 2])
    assert twin.named_vars_to_dims == model.named_vars_to_dims


def test_a_distribution_with_no_ordinary_form_is_named():
    with pm.Model(coords=COORDS):
        pmd.CustomDist("c", 0.0, logp=lambda value, m: -((value - m) ** 2), dims="g")
        with pytest.raises(UnsupportedModelError, match="distribution of 'c' has no ordinary"):
            bd.average_masks()


@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
@pytest.mark.filterwarnings("ignore::bayesdrop.exceptions.ApproximationWarning")
@pytest.mark.parametrize("build", [regression, hierarchy])
def test_sample_predict_and_loo_give_the_twins_results(build):
    ours, theirs = build(dropout()), build(dropout(), named=False)
    options = {"chains": 1, "method": "laplace", "random_seed": 0, "progressbar": False}
    idata = bd.sample(200, model=ours, **options)
    assert idata.posterior["w"].dims[2:] == ours["w"].dims
    np.testing.assert_allclose(*(bd.loo(idata, model=m).elpd_i for m in (ours, theirs)))
    new = {"data": {"X": X[:3]}}
    if build is hierarchy:
        new = {"data": {"group": [0, 1, 1]}, "coords": {"g": ["e", "new"]}, "var_names": "mu"}
    a, b = (bd.predict(idata, model=m, random_seed=0, **new).predictions for m in (ours, theirs))
    assert a.sizes["row"] == 3
    for name in a.data_vars:
        np.testing.assert_allclose(a[name], b[name])
