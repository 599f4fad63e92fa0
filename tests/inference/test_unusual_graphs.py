"""Models with parts that NumPy cannot run as it does the rest."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from pytensor.conditional.op import ifelse

import bayesdrop as bd
from bayesdrop._graph.interpreter import INTERPRETED, Function

pytestmark = pytest.mark.filterwarnings("ignore:method='laplace'", "ignore:Estimated shape")
OPTIONS = {"chains": 1, "random_seed": 0, "progressbar": False}
X, Z = np.hsplit(np.random.default_rng(0).normal(size=(60, 35)), [2])
Y = np.random.default_rng(1).normal(X[:, 0])


def regression(offset=lambda: 0, sigma=lambda: 1):
    with pm.Model() as model:
        thinned = bd.Dropout("t", pm.Normal("w", shape=2), 0.2)
        pm.Normal("y", X @ thinned + offset(), sigma(), observed=Y)
    return model


def branching(choose):
    a = pm.Normal("a")
    return choose(a > 0, a, 2 * a)


def many_terms(add):
    b = pm.Normal("b", 0, 0.05, shape=33)
    return add(b)


def correlation(transform):
    pm.LKJCorr("C", n=2, eta=2, **transform)
    return 0


# An unusual offset, and a usual one with the same density.
TWINS = {
    "ifelse": (lambda: branching(ifelse), lambda: branching(pt.switch)),
    "33 terms": (
        lambda: many_terms(lambda b: sum(b[j] * Z[:, j] for j in range(33))),
        lambda: many_terms(lambda b: Z @ b),
    ),
    "LKJCorr": (lambda: correlation({}), lambda: correlation({"default_transform": None})),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_fit_scores_and_predicts_as_its_usual_twin_would(name):
    model, twin = map(regression, TWINS[name])
    value_names = [var.name for var in model.value_vars]
    idata = bd.sample(100, method="laplace", model=model, **OPTIONS)
    draws = type(idata).from_dict({"posterior": idata.posterior.to_dataset().drop_attrs()})
    assert bd.loo(idata, model=model).elpd == pytest.approx(bd.loo(draws, model=twin).elpd, abs=0.1)
    ours, usual = (
        bd.predict(draws, model=each, noise="posterior", random_seed=0).posterior_predictive["y"]
        for each in (model, twin)
    )
    np.testing.assert_allclose(ours, usual)
    assert [var.name for var in model.value_vars] == value_names


def test_a_part_with_no_gradient_is_left_to_pymcs_own_steps():
    doubled = wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])(lambda s: np.array(2 * s))
    model = regression(sigma=lambda: doubled(pm.HalfNormal("s")))
    idata = bd.sample(60, tune=60, model=model, cores=1, **OPTIONS)
    assert "nstep_in" in idata.sample_stats  # of the slice sampler
    assert 2 * idata.posterior["s"].mean() == pytest.approx(np.std(Y - X[:, 0]), rel=0.4)


@pytest.mark.compiled
def test_what_python_takes_one_value_at_a_time_is_soon_compiled():
    a, x = pt.dscalar(), np.linspace(0.1, 2, 1000)

    def calls(graph):
        return Function({a: np.array(2.0)}, graph, is_small=True).calls_left

    assert calls(pytensor.grad(pt.gammainc(a, x).sum(), a)) <= 1
    assert calls(pt.gammainc(a, x).sum()) > 10_000


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_sum_of_forty_arrays_keeps_its_type(dtype):
    inputs = [pt.vector(dtype=dtype) for _ in range(40)]
    total = pytensor.function(inputs, pt.add(*inputs), mode=INTERPRETED)
    np.testing.assert_array_equal(
        total(*np.ones((40, 2), dtype)), np.full(2, 40, dtype), strict=True
    )


def test_no_variables_at_all_are_refused():
    with pytest.raises(ValueError, match="at least one of"):
        bd.sample(model=regression(), var_names=[])
