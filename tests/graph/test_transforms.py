"""The averaged, test-stage and spike-and-slab models as PyMC sees them."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.testing import assert_no_rvs
from scipy import stats

import bayesdrop as bd
from bayesdrop._graph.expectations.kernel_op import CurveMean
from tests.oracles import bernoulli_loglik, expectation, interpreted, rows_and_gradient

rng = np.random.default_rng(3)
X, Y, W = rng.normal(size=(40, 3)), rng.integers(2, size=40), rng.normal(size=3)
EXPECTATIONS = ["auto", "exact", "gaussian", "enumerate", "monte_carlo"]


def logistic(rate=None, **options):
    with pm.Model(coords={"feature": list("abc"), "row": range(40)}) as model:
        w = pm.Normal("w", dims="feature", initval=pt.ones(3))
        if rate is not None:
            w = bd.Dropout("w_tilde", w, pm.Data("rate", rate), **options)
        h = pm.Deterministic("h", pm.Data("X", X, dims=("row", "feature")) @ w, dims="row")
        pm.Bernoulli("y", logit_p=h, observed=pm.Data("labels", Y, dims="row"), dims="row")
    return model


def logp(model, **point):
    return interpreted(model, model.logp())({"w": W, **point})


def test_one_row_by_hand():
    with pm.Model():
        pm.Bernoulli("y", logit_p=bd.Dropout("t", pm.Flat("w"), 0.5), observed=1)
        assert logp(bd.average_masks(), w=1.0) == pytest.approx(-0.4100375958, abs=1e-8)


@pytest.mark.parametrize("how", EXPECTATIONS)
def test_the_density_is_deterministic(how):
    model = logistic(0.3)
    averaged = bd.average_masks(model, expectation=how)
    assert_no_rvs(averaged.logp())
    again = cloudpickle.loads(cloudpickle.dumps(bd.average_masks(model, expectation=how)))
    assert logp(averaged) == logp(averaged) == logp(again)


@pytest.mark.parametrize("how", EXPECTATIONS)
def test_rate_zero_is_the_model_without_the_node(how):
    assert logp(bd.average_masks(logistic(0.0), expectation=how)) == pytest.approx(
        logp(logistic()), abs=1e-12
    )


@pytest.mark.compiled
def test_the_compiled_density_and_gradient_equal_the_interpreted_ones():
    sparse_index = np.arange(40) % 20
    with pm.Model():
        w_tilde = bd.Dropout("w_tilde", pm.Flat("w", shape=20), 0.3)
        pm.Bernoulli("y", logit_p=X @ w_tilde[:3], observed=Y)
        pm.Poisson("counts", pt.exp(w_tilde[sparse_index]), observed=Y)
        averaged = bd.average_masks()
    point = {"w": rng.normal(size=20)}
    logp = averaged.logp()
    outputs = [logp, pt.grad(logp, averaged.value_vars[0])]
    compiled = averaged.compile_fn(outputs)
    sweeps = [
        node for node in compiled.f.maker.fgraph.apply_nodes if isinstance(node.op, CurveMean)
    ]
    assert len(sweeps) == 2, "one for each variable's value and gradient together"
    for found, wanted in zip(compiled(point), interpreted(averaged, outputs)(point), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-10)


def test_the_observed_variable_scores_other_values_too():
    averaged = bd.average_masks(logistic(0.3))
    [rows] = averaged.replace_rvs_by_values([pm.logp(averaged["y"], 1 - Y)])
    wanted = expectation(lambda z: bernoulli_loglik(1 - Y, X @ (W * z)), [0.3] * 3)
    np.testing.assert_allclose(interpreted(averaged, rows)({"w": W}), wanted, atol=1e-6)


@pytest.mark.parametrize("transform", [bd.average_masks, bd.without_dropout])
def test_test_stage_models_keep_all_but_the_node(transform):
    model = logistic(0.2, rescale=False)
    before = dict(model.named_vars), dict(model.rvs_to_initial_values)
    new = transform(model)
    assert (dict(model.named_vars), dict(model.rvs_to_initial_values)) == before
    assert set(new.named_vars) == {"w", "h", "y", "X", "labels", "rate"}
    assert [rv.name for rv in new.free_RVs + new.observed_RVs] == ["w", "y"]
    assert new.coords == model.coords
    assert new.named_vars_to_dims["y"] == ("row",)
    np.testing.assert_array_equal(new.initial_point()["w"], np.ones(3))
    [h] = new.replace_rvs_by_values([new["h"]])
    np.testing.assert_allclose(interpreted(new, h)({"w": np.full(3, 10.0)}), X @ np.full(3, 8.0))


def test_set_data_never_leaves_an_averaged_model_stale():
    model = logistic(0.3)
    averaged = bd.average_masks(model)
    with pytest.raises(TypeError, match=r"frozen.*bd\.average_masks"):
        pm.set_data({"X": 2 * X}, model=averaged)
    pm.set_data({"X": 2 * X, "rate": 0.6}, model=model)
    wanted = expectation(lambda z: bernoulli_loglik(Y, 2 * X @ (W * z)), [0.6] * 3)
    np.testing.assert_allclose(
        rows_and_gradient(bd.average_masks(model), {"w": W})[0], wanted, atol=1e-6
    )
    pm.set_data({"rate": 1.5}, model=model)
    with pytest.raises(ValueError, match="`rate` of `w_tilde` is the probability"):
        bd.average_masks(model)


@pytest.mark.filterwarnings("ignore:`find_MAP` will")
def test_pymc_optimises_and_predicts_at_the_test_stage():
    x = np.linspace(-1, 1, 40)
    with pm.Model():
        pm.Normal("y", x * bd.Dropout("w_tilde", pm.Flat("w"), 0.5), 0.01, observed=4 * x)
        averaged = bd.average_masks()
    assert pm.find_MAP(model=averaged, progressbar=False)["w"] == pytest.approx(2, abs=1e-4)
    drawn = pm.sample_posterior_predictive(
        [{"w": np.array(2.0)}] * 3,
        model=averaged,
        progressbar=False,
        random_seed=0,
        return_inferencedata=False,
    )
    assert abs(drawn["y"] - 2 * x).max() < 0.05


@pytest.mark.parametrize("bad", [{"expectation": "exactly"}, {"n_masks": 1000}, {"model": "m"}])
def test_bad_arguments_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"^`?{next(iter(bad))}`? must be"):
        bd.average_masks(**{"model": logistic(0.3), **bad})


def test_add_dropout_equals_writing_the_node():
    plain = logistic()
    added = bd.add_dropout(plain, {"w": 0.3})
    assert "w_tilde" not in plain.named_vars
    assert added.named_vars_to_dims["w_tilde"] == ("feature",)
    assert logp(bd.average_masks(added)) == pytest.approx(logp(bd.average_masks(logistic(0.3))))
    np.testing.assert_array_equal(bd.without_dropout(added).initial_point()["w"], np.ones(3))


def test_add_dropout_at_two_levels_and_after_a_deterministic():
    def build(drop):
        with pm.Model() as model:
            mu = pm.Normal("mu")
            a = pm.Normal("w", drop("mu_tilde", mu, 0.2), shape=3)
            h = pm.Deterministic("h", X @ a)
            pm.Normal("y", drop("h_tilde", h, 0.1, center=mu), observed=Y)
        return model

    added = bd.add_dropout(
        build(lambda name, x, *a, **k: x), {"h": {"rate": 0.1, "center": "mu"}, "mu": 0.2}
    )
    assert logp(bd.average_masks(added), mu=0.7) == pytest.approx(
        logp(bd.average_masks(build(bd.Dropout)), mu=0.7)
    )


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ({"v": 0.3}, "'v' is no free variable"),
        ({"y": 0.3}, "'y' is no free variable"),
        ({"w": 1.0}, "probability of dropping"),
        ({"w": {"center": 0}}, "needs a 'rate'"),
        ({"w": {"rate": 0.3, "center": "mu"}}, "`center` of 'w'"),
        ({"w": {"rate": 0.3, "mask_shape": (2, 3)}}, "enlarge"),
    ],
)
def test_add_dropout_names_what_is_wrong(rates, message):
    with pytest.raises(ValueError, match=message):
        bd.add_dropout(logistic(), rates)


@pytest.mark.parametrize(
    ("noise", "mask", "prior"),
    [
        ("bernoulli", np.array([1, 0, 1]), stats.bernoulli(0.7).logpmf),
        ("gaussian", np.array([0.2, 1.0, 0.9]), stats.norm(0.7, np.sqrt(0.21)).logpdf),
    ],
)
def test_learn_masks_is_the_joint_density(noise, mask, prior):
    learnt = bd.learn_masks(logistic(0.3, noise=noise))
    wanted = (stats.norm.logpdf(W) + prior(mask)).sum() + bernoulli_loglik(
        Y, X @ (W * mask / 0.7)
    ).sum()
    assert logp(learnt, w_tilde_mask=mask) == pytest.approx(wanted)
    assert learnt.named_vars_to_dims["w_tilde_mask"] == ("feature",)


@pytest.mark.parametrize("transform", [bd.average_masks, bd.without_dropout, bd.learn_masks])
def test_variables_keep_their_order(transform):
    with pm.Model() as model:
        a, b, c = (pm.Normal(name) for name in "abc")
        pm.Normal("y", c + b * bd.Dropout("t", a, 0.3), observed=1.0)
    assert [var.name for var in transform(model).value_vars][:3] == list("abc")
