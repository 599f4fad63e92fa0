"""One graph gives one answer, whether NumPy runs it or numba does."""

from contextlib import contextmanager, suppress
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from pytensor.link.numba import NumbaLinker
from scipy import sparse

import bayesdrop as bd
from bayesdrop._graph import interpreter
from bayesdrop._graph.interpreter import INTERPRETED, Function
from bayesdrop._inference import quick_nuts
from bayesdrop._inference.flat import FlatDensity, plan_fit
from benchmarks.first_answer import MODELS, build

OPTIONS = {"chains": 2, "random_seed": 0, "progressbar": False}
OPERATIONS = [pt.add, pt.mul, pt.sub, pt.true_div, pt.maximum, pt.gt, pt.power]


@pytest.fixture
def compilations(monkeypatch):
    calls, own = [], NumbaLinker.jit_compile
    monkeypatch.setattr(NumbaLinker, "jit_compile", lambda *args: calls.append(1) or own(*args))
    return calls


@given(
    steps=st.lists(st.sampled_from(OPERATIONS), min_size=2, max_size=2),
    dtypes=st.lists(st.sampled_from(["int8", "float32", "float64"]), min_size=3, max_size=3),
)
def test_types_and_values_are_those_of_pytensors_own_python(steps, dtypes):
    a, b, c = inputs = [pt.vector(dtype=dtype) for dtype in dtypes]
    output = steps[1](steps[0](a, b), c)[None].T.sum(axis=1)
    values = [
        np.array(each, dtype) for each, dtype in zip(([9, 2], [2, 7], [1, 2]), dtypes, strict=True)
    ]
    found, wanted = (
        pytensor.function(inputs, output, mode=m)(*values) for m in (INTERPRETED, "FAST_COMPILE")
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_slices_and_switches_are_those_of_pytensors_own_python_and_spare_their_inputs(sign):
    x, c = inputs = [pt.dmatrix(), pt.dscalar()]
    outputs = [x[1, ::-1], x[0, 2], x[:, 1:].inc(c), x[-1].set(x[0]), x[:, None, :].mT]
    outputs += [pt.switch(c > 0, x, -np.inf), pt.switch(c > 0, x[0], x), pt.switch(c > 0, 1, c)]
    values = np.arange(6.0).reshape(2, 3), sign
    found, wanted = (
        pytensor.function(inputs, outputs, mode=m)(*values) for m in (INTERPRETED, "FAST_COMPILE")
    )
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert not np.shares_memory(ours, values[0])
    np.testing.assert_array_equal(values[0].ravel(), np.arange(6))


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["logistic_hierarchy", "censored"])
def test_the_density_and_its_gradient_are_those_that_numba_gives(name, compilations):
    flat = FlatDensity(plan_fit(build(*MODELS[name], 0.3)[0], "auto"))
    points = np.random.default_rng(0).normal(0, 0.5, (3, flat.size))
    interpreted = [np.hstack(flat.under([])(point)) for point in points]
    assert not compilations
    flat.compile(calls=10**9)
    assert compilations
    compiled = [np.hstack(flat.under([])(point)) for point in points]
    np.testing.assert_allclose(interpreted, compiled, rtol=1e-9, atol=1e-9)


@pytest.mark.compiled
def test_a_function_is_compiled_once_interpreting_has_cost_as_much(monkeypatch, compilations):
    monkeypatch.setattr(interpreter, "_COMPILING", 1e-4)
    x = pt.dvector()
    function = Function({x: np.ones(2)}, pt.exp(x).sum(), is_small=True)
    for _ in range(int(function.calls_left) - 1):
        function(np.zeros(2))
    assert not compilations
    assert [function(np.zeros(2)) for _ in range(3)] == [2, 2, 2]
    assert len(compilations) == 1


@pytest.mark.compiled
def test_a_small_analysis_compiles_nothing_and_agrees_with_a_compiled_one(
    monkeypatch, compilations
):
    model, new = build(*MODELS["logistic"], 0.3)
    with model:
        quick, again = (bd.sample(500, **OPTIONS) for _ in range(2))
        bd.compute_log_prior(bd.compute_log_likelihood(quick))
        bd.predict(quick, data=new)
        assert not compilations
        assert quick["posterior"].dataset.equals(again["posterior"].dataset)
        # So few gradients are allowed that the run starts, and then gives way.
        monkeypatch.setattr(interpreter, "_COMPILING", 0.25)
        compiled = bd.sample(500, **OPTIONS)
    assert compilations
    assert set(quick.sample_stats) == set(compiled.sample_stats)
    assert set(quick.children) >= set(compiled.children)
    a, b = (az.summary(idata, round_to="none") for idata in (quick, compiled))
    for kind in "mean", "sd":
        error = np.hypot(a[f"mcse_{kind}"], b[f"mcse_{kind}"])
        np.testing.assert_array_less(abs(a[kind] - b[kind]), 4 * error)


@pytest.mark.compiled
def test_large_data_and_a_named_mode_are_not_interpreted():
    def model(rows):
        with pm.Model() as found:
            pm.Normal("y", pm.Normal("m"), observed=np.zeros(rows))
        return found

    assert interpreter.may_interpret(model(20_000))
    assert not interpreter.may_interpret(model(20_001))
    with pytensor.config.change_flags(mode="NUMBA"):
        assert not interpreter.may_interpret(model(2))


def test_ctrl_c_keeps_the_interpreted_draws_so_far(monkeypatch):
    expand, drawn = quick_nuts._Run.expand, []

    @contextmanager
    def interrupting(kind):
        if len(drawn) > 150:
            raise KeyboardInterrupt
        with suppress(kind):
            yield

    monkeypatch.setattr(quick_nuts._Run, "expand", lambda *a: drawn.append(1) or expand(*a))
    monkeypatch.setattr(quick_nuts, "suppress", interrupting)
    with pytest.warns(bd.exceptions.ConvergenceWarning, match="interrupted.*1 of 2 chains"):
        idata = bd.sample(10**5, tune=100, model=build(*MODELS["normal"], 0.3)[0], **OPTIONS)
    assert 40 < idata.posterior.sizes["draw"] == idata.sample_stats.sizes["draw"] < 10**5
    assert np.isfinite(idata.posterior["sigma"]).all()


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # of draws that are made up
@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_a_sparse_design_gives_the_dense_ones_density_and_scores(family):
    X = np.random.default_rng(0).poisson(0.3, (30, 4)).astype(float)
    found = []
    for product in (
        partial(pt.dot, X),
        partial(ps.dot, ps.as_sparse_variable(sparse.csr_matrix(X))),
    ):
        with pm.Model() as model:
            h = 0.1 - product(bd.Dropout("t", pm.Normal("w", shape=4), 0.3))
            y = np.arange(30) % 3
            pm.Normal("y", h, observed=y) if family == "normal" else pm.Poisson(
                "y", pt.exp(h), observed=y
            )
        draws = xr.Dataset(
            {"w": (("chain", "draw", "k"), np.random.default_rng(0).normal(0, 0.01, (1, 100, 4)))}
        )
        idata = xr.DataTree.from_dict({"posterior": draws})
        value, gradient = FlatDensity(plan_fit(model, "auto")).under([])(np.arange(4) / 5)
        drawn = bd.predict(
            idata, model=model, noise="posterior", random_seed=0
        ).posterior_predictive["y"]
        found.append(
            [
                value,
                *gradient,
                bd.loo(idata, model=model, noise="posterior").elpd,
                drawn.mean().item(),
            ]
        )
    np.testing.assert_allclose(*found)


def test_a_node_at_rate_0_changes_neither_the_variables_order_nor_a_seeds_draws():
    plain = build(*MODELS["logistic_hierarchy"], None)[0]
    models = plain, bd.add_dropout(bd.add_dropout(plain, {"w": 0.0}), {"z": 0.0})
    first, second = (bd.sample(3, tune=3, model=m, **OPTIONS).posterior for m in models)
    names = [rv.name for rv in plain.free_RVs]
    assert list(first) == list(second)[: len(names)] == names
    for name in names:
        np.testing.assert_allclose(first[name], second[name], rtol=1e-6)
