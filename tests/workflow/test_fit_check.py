import json
import subprocess
import sys

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special, stats

import bayesdrop as bd
from bayesdrop._graph.mark import digest, fingerprint_of, nodes_of
from bayesdrop._graph.provenance import Provenance, set_provenance
from bayesdrop._stage.record import FitRecord
from bayesdrop.exceptions import DropoutWarning

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 2))
Y = X @ [2, -1] + rng.normal(size=40)


def build(rate=0.2, sigma=1.0, link=lambda h: h, rows=X, **node):
    with pm.Model() as model:
        w = pm.Normal("w", shape=2)
        w = w if rate is None else bd.Dropout("w_tilde", w, rate, **node)
        pm.Normal("y", link(pm.Data("X", rows) @ w), sigma, observed=Y)
    return model


def fit(model, **options):
    options |= {"chains": 1, "random_seed": 0, "progressbar": False}
    return bd.sample(100, model=model, method="laplace", **options)


@pytest.fixture(scope="module")
def idata():
    return fit(build())


def mark(model):
    """As the first version of the record had it."""
    found = fingerprint_of(model, xr.Dataset({"w": (("chain", "draw", "k"), [[[2.0, -1.0]]])}))
    return vars(found) | {"nodes": {name: str(node) for name, node in nodes_of(model).items()}}


def with_attrs(idata, **attrs):
    tree = idata.copy()
    tree["posterior"].attrs = attrs
    return tree


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rate": 0.9}, "not the fit's: 'w_tilde' had rate 0.2 in the fit, and has rate 0.9"),
        ({"rate": None}, "not the fit's.*has no dropout"),
        ({"rate": [0.2, 0.3]}, "not the fit's"),
        ({"noise": "gaussian"}, "not the fit's.*gaussian noise"),
        ({"rescale": False}, "not the fit's.*not rescaled"),
        ({"center": 1.0}, "not the fit's: the likelihood of 'y'"),
        ({"mask_shape": ()}, "not the fit's: the likelihood of 'y'"),
        ({"sigma": 1.01}, "not the fit's: the likelihood of 'y'"),
        ({"rows": X + 1e-6}, r"data \['X'\] have changed"),
        ({"sigma": 2.0}, "not the fit's: the likelihood of 'y'"),
        ({"link": lambda h: -h}, "not the fit's: the likelihood of 'y'"),
        ({"rows": X[::-1]}, r"data \['X'\] have changed"),
    ],
)
def test_loo_refuses_another_model(idata, other, message):
    with pytest.raises(ValueError, match=message):
        bd.loo(idata, model=build(**other))


def test_changed_data_are_predicted_but_not_scored(idata):
    bare = xr.DataTree.from_dict({"posterior": idata["posterior"].to_dataset()})
    with build():
        pm.set_data({"X": X + 1})
        for draws in (idata, with_attrs(idata), bare):
            with pytest.raises(ValueError, match=r"data.* have changed"):
                bd.loo(draws)
        drawn = bd.predict(idata, random_seed=0).posterior_predictive["y"].mean(("chain", "draw"))
    w = bd.calibrated(idata, model=build()).posterior["w_tilde"][0].mean("draw").values
    np.testing.assert_allclose(drawn, (X + 1) @ w, atol=0.4)


def test_the_fits_own_draws_score_however_they_travelled(idata, tmp_path):
    idata.to_netcdf(tmp_path / "fit.nc")
    loaded = xr.load_datatree(tmp_path / "fit.nc")
    assert (
        "model_mark" in loaded.isel(draw=slice(0, None, 2), missing_dims="ignore").posterior.attrs
    )
    with build(rows=np.asfortranarray(X)) as extended:
        pm.Deterministic("later", extended["w"] * pm.Normal("extra"))
    wanted = bd.loo(with_attrs(idata), model=build()).elpd
    assert bd.loo(loaded, model=extended).elpd == pytest.approx(wanted, rel=1e-12)
    assert bd.loo(idata, model=bd.add_dropout(build(None), {"w": 0.2})).elpd == pytest.approx(
        wanted, rel=1e-12
    )


def test_a_graph_that_another_release_builds_otherwise_is_scored(idata):
    def respelled(h):  # With a constant in single precision, as in PyMC 6.5.1's Matérn.
        return pm.math.sqrt(np.float32(5)) * pm.math.log(pm.math.exp(h)) / np.sqrt(5)

    wanted = bd.loo(idata, model=build()).elpd
    assert bd.loo(idata, model=build(link=respelled)).elpd == pytest.approx(wanted, abs=1e-4)

    upgraded = json.loads(idata.posterior.attrs["model_mark"])
    upgraded["fingerprint"]["libraries"] = "6.4.9 3.4.0"
    draws = with_attrs(idata, model_mark=json.dumps(upgraded))
    bd.predict(draws, model=build(link=respelled))
    with pytest.raises(ValueError, match="not the fit's: the likelihood of 'y'"):
        bd.loo(draws, model=build(sigma=2.0))


def test_a_mark_that_holds_no_values_is_known_by_its_nodes_and_data(idata):
    saved = {"nodes": {"w_tilde": "rate 0.2"}, "libraries": "6.5 3.4", "n_masks": 1024}
    saved |= {"outlines": {"y": "0" * 12}, "likelihoods": {"y": "0" * 12}}
    draws = with_attrs(idata, model_mark=json.dumps(saved))
    assert bd.loo(draws, model=build()).elpd == bd.loo(idata, model=build()).elpd
    bd.predict(draws, model=build())
    for other in (build(rate=0.5), build(rows=X[::-1])):
        with pytest.raises(ValueError, match=r"not the fit's|have changed"):
            bd.loo(draws, model=other)


def test_such_a_mark_dropped_to_zero_where_it_had_no_center(idata):
    draws = with_attrs(idata, model_mark=json.dumps({"nodes": {"w_tilde": "rate 0.2"}}))
    draws["posterior"]["mu"] = draws.posterior["w"].mean("w_dim_0")
    with pm.Model() as plain:
        pm.Normal("y", X @ pm.Normal("w", pm.Normal("mu"), shape=2), observed=Y)
    with pytest.raises(ValueError, match=r"'w_tilde' drops to its parent here.*center=0"):
        bd.loo(draws, model=bd.add_dropout(plain, {"w": 0.2}))
    score = bd.loo(draws, model=bd.add_dropout(plain, {"w": {"rate": 0.2, "center": 0}}))
    assert score.elpd == pytest.approx(bd.loo(idata, model=build()).elpd)


def test_a_vector_that_is_partly_missing_does_not_cost_a_fit_its_mark():
    with build() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.MvNormal("x", np.zeros(2), np.eye(2), observed=np.array([[0, 1], [1, np.nan]]))
    assert mark(model)["values"] == {"y": mark(build())["values"]["y"], "x_observed": None}


def test_draws_in_bambis_form_are_refused(idata):
    for use in (bd.loo, bd.predict):
        with pytest.raises(ValueError, match="Bambi's form"):
            use(with_attrs(idata, modeling_interface="bambi"), model=build())


def test_the_mark_is_the_same_in_another_process():
    code = (
        "import json; from tests.workflow.test_fit_check import *; print(json.dumps(mark(build())))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert json.loads(printed) == mark(build())


@given(st.lists(st.integers(-1000, 1000), min_size=2, max_size=20, unique=True))
def test_a_digest_sees_values_and_order_but_not_dtype_or_rounding(values):
    array = np.array(values)
    assert digest(array) == digest(array.astype("float32")) == digest(array / 49 * 49)
    assert digest(array) not in (digest(array[::-1]), digest(array + 1e-6))
    assert digest(sparse.csc_matrix(array)) == digest(sparse.csr_array(array[None]))


def test_predict_takes_the_test_stage_and_doubts_other_models(idata):
    models = (
        build(),
        build(0.9),
        build(None),
        bd.without_dropout(build()),
        bd.average_masks(build()),
    )
    first, *others = (
        bd.predict(idata, model=m, random_seed=0).posterior_predictive for m in models
    )
    for other in others:
        np.testing.assert_allclose(other["y"], first["y"])
    for rate in (0.9, None):
        with pytest.raises(ValueError, match="not the fit's"):
            bd.predict(idata, model=build(rate), dropout=True)
    with pytest.raises(ValueError, match=r"not the fit's.*not rescaled"):
        bd.predict(idata, model=build(rescale=False))
    with pytest.warns(DropoutWarning, match="not the fit's"):
        bd.predict(idata, model=build(link=pm.math.exp))


def test_the_plain_model_is_not_the_test_stage_of_an_unscaled_node(idata):
    unscaled = with_attrs(idata, model_mark=json.dumps(mark(build(rescale=False))))
    bd.predict(unscaled, model=bd.without_dropout(build(rescale=False)), noise="posterior")
    with pytest.raises(ValueError, match="not rescaled in the fit"):
        bd.predict(unscaled, model=build(None))


@pytest.mark.parametrize(
    "node", [{}, {"noise": "gaussian"}, {"rescale": False}, {"rate": [0, 0.4]}]
)
def test_an_earlier_record_is_read_as_the_same_nodes(idata, node):
    model = build(**node)
    old = with_attrs(idata, model_mark=json.dumps(mark(model)), expectation="y: exact, z: gaussian")
    record = FitRecord.of(old)
    assert record.nodes == nodes_of(model)
    assert record.expectations == {"y": "exact", "z": "gaussian"}
    record.keep_in(new := with_attrs(idata))
    assert FitRecord.of(new) == record


def test_a_builders_mark_travels_with_its_draws():
    own, other = build(), build()
    set_provenance(own, Provenance("one"))
    set_provenance(other, Provenance("another"))
    idata = fit(own)
    assert FitRecord.of(idata).builder == "one"
    for use in (bd.loo, bd.predict):
        use(idata, model=own)
        with pytest.raises(ValueError, match="builder with other data"):
            use(idata, model=other)


@pytest.mark.parametrize("route", ["attrs", "averaged model"])
def test_loo_weights_by_the_masks_that_were_sampled(idata, route):
    model = build()
    averaged = bd.average_masks(model, expectation="monte_carlo", n_masks=2)
    with pytest.warns(DropoutWarning, match=r"bd\.compute_log_likelihood"):
        expected = pm.compute_log_likelihood(idata.copy(), model=averaged, progressbar=False)
    if route == "attrs":
        own = json.dumps(mark(model) | {"n_masks": 2})
        said = {"method": "nuts", "expectation": "xy: exact, y: monte_carlo", "model_mark": own}
        score = bd.loo(with_attrs(idata, **said), model=model, noise="posterior")
    else:
        score = bd.loo(with_attrs(idata), model=averaged, noise="posterior")
    weights = special.softmax(-expected.log_likelihood["y"][0].values, axis=0)
    test_stage = stats.norm.logpdf(Y, idata.posterior["w"][0].values @ X.T)
    wanted = special.logsumexp(test_stage, b=weights, axis=0).sum()
    exact = bd.loo(idata, model=model, noise="posterior").elpd
    assert abs(score.elpd - wanted) < abs(exact - wanted) / 3


def test_the_averaged_models_log_prior_is_the_plain_one(idata):
    found = pm.stats.compute_log_prior(
        idata.copy(), model=bd.average_masks(build()), progressbar=False
    )
    np.testing.assert_allclose(found.log_prior["w"], stats.norm.logpdf(idata.posterior["w"]))


def test_a_gp_predicts_from_the_model_that_it_was_made_in():
    x = np.linspace(0, 1, 9)[:, None]
    with pm.Model() as plain:
        gp = pm.gp.HSGP(m=[4], c=2.0, cov_func=pm.gp.cov.ExpQuad(1, 0.3))
        pm.Normal("y", pm.Deterministic("mu", gp.prior("f", X=x)), observed=np.zeros(9))
    values = {"f_hsgp_coeffs": (("chain", "draw", "k"), rng.normal(size=(1, 3, 4)))}
    draws = xr.DataTree.from_dict(
        {"posterior": xr.Dataset(values, {"chain": [0], "draw": range(3)})}
    )
    with bd.add_dropout(plain, {"f_hsgp_coeffs": 0.2}):
        gp.conditional("stray", x)
        with pytest.raises(ValueError, match=r"need \['f_hsgp_coeffs'\], which the fit lacks"):
            bd.predict(draws, var_names=["stray"])
    with plain:
        gp.conditional("again", x)
        found = bd.predict(draws, var_names=["again", "mu"]).posterior_predictive
    np.testing.assert_allclose(found["again"], found["mu"])


def test_a_variable_added_since_the_fit_is_drawn_given_the_fit(idata):
    w = bd.calibrated(idata, model=build()).posterior["w"].values
    with build() as model:
        pm.Deterministic("twice", 2 * pm.Normal("near", model["w"], 1e-6))
        found = bd.predict(idata, var_names=["near", "twice"]).posterior_predictive
        np.testing.assert_allclose(found["twice"], 2 * w, atol=1e-4)
        with pytest.raises(ValueError, match=r"need \['near'\]"):
            bd.predict(idata, var_names=["twice"])


@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
def test_total_size_weights_a_row_but_does_not_scale_its_score(idata):
    with pm.Model():
        w_tilde = bd.Dropout("w_tilde", pm.Normal("w", shape=2), 0.2)
        pm.Normal("y", X @ w_tilde, observed=Y, total_size=80)
        score = bd.loo(with_attrs(idata), noise="posterior")
    test_stage = stats.norm.logpdf(Y, idata.posterior["w"][0].values @ X.T)
    weights = np.exp(score.log_weights.transpose("chain", "draw", ...)[0].values)
    np.testing.assert_allclose(score.elpd_i, special.logsumexp(test_stage, b=weights, axis=0))
