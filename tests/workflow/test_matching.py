"""Whatever carries labels is matched by them, and whatever cannot be matched is an error."""

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesdrop as bd
from bayesdrop._stage.calibration import Calibration
from bayesdrop._stage.record import amend_record
from bayesdrop.exceptions import UnsupportedModelError
from bayesdrop.sklearn import BayesianDropoutClassifier, BayesianDropoutRegressor

rng = np.random.default_rng(0)
W, X, NEW = np.array([1.0, -2.0, 0.5]), rng.normal(size=(12, 3)), rng.normal(size=(3, 3))
Y, ORDER, SITES = X @ W + rng.normal(0, 0.1, 12), [2, 0, 1], list("abc")
LABELS = {
    "text": ["größe", "a/b", "$x$"],
    "years": [2019, 2020, 2021],
    "floats": [0.5, 1.5, 2.5],
    "dates": pd.date_range("2020-01-01", periods=3),
    "places": [0, 1, 2],
}
CONTAINERS = {
    "frame": lambda frame: frame,
    "DataArray": lambda frame: xr.DataArray(frame, dims=("obs", "feature")),
    "DataArray with its own dims": lambda frame: xr.DataArray(frame, dims=("row", "column")),
    "list of Series": lambda frame: [row for _, row in frame.iterrows()],
    "Series that disagree": lambda f: [row[:: (-1) ** k] for k, row in f.iterrows()],
    "list of DataArrays": lambda frame: list(xr.DataArray(frame)),
    "records": lambda frame: frame.to_dict("records"),
    "Polars": lambda frame: pl.DataFrame({str(k): frame[k].to_numpy() for k in frame}),
    "Arrow": lambda frame: pa.table({str(k): frame[k].to_numpy() for k in frame}),
}


def draws(coords=None, **values):
    """One draw. Each value is an array, or a pair of its dim and an array."""
    pairs = {k: v if isinstance(v, tuple) else (f"{k}_0", v) for k, v in values.items()}
    variables = {k: (("chain", "draw", d), np.array(v)[None, None]) for k, (d, v) in pairs.items()}
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset(variables, coords)})
    amend_record(idata, calibration=Calibration())  # So it predicts as it is.
    return idata


def means(idata, model, data, **options):
    found = bd.predict(idata, model=model, data=data, var_names="mu", **options)
    return found.predictions["mu"][0, 0]


def regression(labels, dims=("obs", "feature")):
    with pm.Model(coords={"feature": labels}) as model:
        h = pm.Data("X", X, dims=dims) @ bd.Dropout("t", pm.Normal("w", dims="feature"), 0.3)
        pm.Normal("y", pm.Deterministic("mu", h, dims=dims and "obs"), observed=Y)
    return draws({"feature": labels}, w=("feature", W)), model


def shuffled(labels):
    return pd.DataFrame(NEW, columns=labels).iloc[:, ORDER]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", LABELS)
def test_columns_are_matched_in_any_container_and_by_any_label(container, kind):
    new = CONTAINERS[container](shuffled(LABELS[kind]))
    np.testing.assert_allclose(means(*regression(LABELS[kind]), {"X": new}), NEW @ W)


def test_a_data_array_is_matched_by_its_dims_too():
    new = xr.DataArray(shuffled(LABELS["text"]), dims=("obs", "feature")).T
    np.testing.assert_allclose(means(*regression(LABELS["text"]), {"X": new}), NEW @ W)


@pytest.mark.parametrize(
    ("labels", "columns"),
    [
        (LABELS["years"], [2019, 2020, 2022]),
        (LABELS["years"], list("abc")),
        (LABELS["dates"], LABELS["dates"].shift(1)),
        (LABELS["text"], ["größe", "größe", "a/b"]),
    ],
)
def test_columns_that_cannot_be_matched_are_refused(labels, columns):
    with pytest.raises(ValueError, match=r"'X' lacks the columns.*to_numpy"):
        means(*regression(labels), {"X": pd.DataFrame(NEW, columns=columns)})


def test_data_without_dims_may_not_reorder_the_labels_of_a_dim():
    fit = regression(LABELS["text"], dims=None)
    with pytest.raises(ValueError, match=r"labels of 'feature' in another order.*`dims`"):
        means(*fit, {"X": shuffled(LABELS["text"])})
    frame = pd.DataFrame(NEW, columns=LABELS["text"])
    np.testing.assert_allclose(means(*fit, {"X": frame}), NEW @ W)


@pytest.mark.parametrize(
    ("labels", "frame"),
    [
        (LABELS["text"], pd.DataFrame(NEW)),
        (LABELS["places"], pd.DataFrame(NEW, columns=list("abc"))),
        (LABELS["text"], pd.DataFrame(NEW, [90, 17, 4], LABELS["text"])),
        (LABELS["text"], pd.DataFrame(NEW, list("ppq"), LABELS["text"]).assign(note="more")),
    ],
)
def test_ordinary_frames_need_no_more(labels, frame):
    np.testing.assert_allclose(means(*regression(labels), {"X": frame}), NEW @ W)


def two_columns(dims):
    with pm.Model(coords={"obs": SITES}) as model:
        w = pm.Normal("w", shape=2)
        h = w[0] * pm.Data("u", X[:3, 0], dims=dims) + w[1] * pm.Data("v", X[:3, 1], dims=dims)
        pm.Normal("y", pm.Deterministic("mu", h, dims=dims), observed=Y[:3])
    return draws(w=W[:2]), model


@pytest.mark.parametrize("dims", ["obs", None])
@settings(max_examples=5)
@given(first=st.permutations(range(3)), second=st.permutations(range(3)))
def test_rows_of_several_data_are_matched_to_each_other(dims, first, second):
    new = pd.DataFrame(NEW, list("pqr"))
    data = {"u": new[0].iloc[first], "v": xr.DataArray(new[1].iloc[second])}
    np.testing.assert_allclose(means(*two_columns(dims), data), (NEW[:, :2] @ W[:2])[first])


def test_rows_are_matched_to_coords_and_to_the_data_that_stay():
    u = pd.Series(NEW[:, 0], SITES).iloc[ORDER]
    found = means(*two_columns("obs"), {"u": u})
    np.testing.assert_allclose(found.sel(obs=SITES), NEW[:, 0] * W[0] + X[:3, 1] * W[1])
    found = means(*two_columns("obs"), {"u": u, "v": NEW[:, 1]}, coords={"obs": SITES})
    np.testing.assert_allclose(found, NEW[:, :2] @ W[:2])


@pytest.mark.parametrize(
    ("indexes", "message"),
    [
        ({"u": list("pqr"), "v": list("pqs")}, "cannot be paired"),
        ({"u": range(3), "v": ORDER}, "differ in order"),
        ({"u": list("ppq"), "v": list("pqp")}, "differ in order"),
        ({"u": list("pqr")}, r"\['v'\] keep the model's rows"),
    ],
)
def test_rows_that_cannot_be_matched_are_refused(indexes, message):
    with pytest.raises(ValueError, match=message):
        means(*two_columns("obs"), {k: pd.Series(NEW[0], index) for k, index in indexes.items()})


def test_a_default_index_pairs_with_any_other():
    data = {"u": pd.Series(NEW[:, 0]), "v": pd.Series(NEW[:, 1], [90, 17, 4])}
    found = means(*two_columns("obs"), data)
    np.testing.assert_allclose(found.sel(obs=[90, 17, 4]), NEW[:, :2] @ W[:2])


def row_effects(labels=SITES, dims="site"):
    with pm.Model(coords={"site": labels}) as model:
        z = pm.Normal("z", 0, pm.HalfNormal("s", shape=1), dims="site")
        mu = pm.Deterministic("mu", z + pm.Data("x", X[:3, 0], dims=dims), dims="site")
        pm.Normal("y", mu, observed=Y[:3], dims="site")
    return draws({"site": labels}, z=("site", [10.0, 20, 30]), s=[1e-9]), model


@pytest.mark.parametrize("dims", ["site", "obs", None])
@pytest.mark.parametrize(
    ("labels", "new"),
    [(SITES, list("pqr")), (SITES, list("abr")), (range(3), range(3, 6)), (range(3), list("pqr"))],
)
def test_new_sites_do_not_get_the_old_sites_effects(labels, new, dims):
    x = pd.Series(NEW[0], new)
    with pytest.raises(ValueError, match=r"coords=\{'site'"):
        means(*row_effects(labels, dims), {"x": x})
    found = means(*row_effects(labels, dims), {"x": x}, coords={"site": x.index})
    effects = pd.Series([10.0, 20, 30], labels).reindex(new).fillna(0)
    np.testing.assert_allclose(found.sel(site=list(new)), x + effects, atol=1e-6)


@pytest.mark.parametrize("dims", ["site", None])
@pytest.mark.parametrize("x", [pd.Series(NEW[0], SITES).iloc[ORDER], pd.Series(NEW[0]), NEW[0]])
def test_old_sites_keep_their_effects(x, dims):
    np.testing.assert_allclose(means(*row_effects(dims=dims), {"x": x}), NEW[0] + [10, 20, 30])


@pytest.fixture(scope="module", params=["text", "years"])
def fitted_glm(request):
    labels = LABELS[request.param]
    glm = bd.GLM(pd.DataFrame(X, columns=labels), Y, rate=0.1)
    return labels, glm, glm.fit(30, random_seed=0)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_builder_matches_columns_too(fitted_glm, container):
    labels, glm, idata = fitted_glm
    found, wanted = (
        glm.predict(idata, new).predictions["mu"].values
        for new in (CONTAINERS[container](shuffled(labels)), NEW)
    )
    np.testing.assert_allclose(found, wanted)


@pytest.mark.parametrize("container", ["frame", "DataArray", "list of Series"])
@pytest.mark.parametrize("kind", ["text", "years"])
@pytest.mark.parametrize("estimator", [BayesianDropoutRegressor, BayesianDropoutClassifier])
def test_an_estimator_matches_columns_too(estimator, kind, container):
    hold, labels = CONTAINERS[container], LABELS[kind]
    fit = estimator(0.1).fit(hold(pd.DataFrame(X, columns=labels)), Y > 0)
    predict = getattr(fit, "decision_function", fit.predict)
    wanted = predict(pd.DataFrame(NEW, columns=labels))
    np.testing.assert_allclose(predict(hold(shuffled(labels))), wanted)


@pytest.mark.parametrize("hold", [pd.Series, dict, xr.DataArray])
def test_a_centre_is_matched_by_label(hold):
    frame, center = pd.DataFrame(X, columns=SITES), pd.Series(W, SITES)
    found = bd.GLM(frame, Y, rate=0.1, center=hold(center.iloc[ORDER]))
    np.testing.assert_array_equal(found._problem.design.center, W)
    with pytest.raises(ValueError, match=r"center lacks the features \['c'\]"):
        bd.GLM(frame, Y, rate=0.1, center=hold(center.rename({"c": "d"})))


def test_a_data_array_of_responses_in_another_order_is_refused():
    y = xr.DataArray(pd.Series(Y)[::-1])
    with pytest.raises(ValueError, match="same index labels in different orders"):
        bd.GLM(pd.DataFrame(X), y)


@pytest.mark.parametrize("dims", [{}, {"mask_dims": "feature"}])
def test_a_nodes_rates_and_centres_are_matched_by_label(dims):
    rate, center = pd.Series([0.0, 0.5, 1 - 1e-12], SITES), pd.Series(W, SITES)
    with pm.Model(coords={"feature": SITES}):
        w = pm.Normal("w", 7, 1e-9, dims="feature")
        thinned = bd.Dropout("t", w, rate.iloc[ORDER], center=center.iloc[ORDER], **dims)
        with pytest.raises(ValueError, match=r"`rate` lacks the labels \['a'\]"):
            bd.Dropout("u", w, rate.rename({"a": "z"}), **dims)
    np.testing.assert_allclose(pm.draw(thinned, 5)[:, [0, 2]], [[7, W[2]]] * 5)


@pytest.mark.parametrize(("old", "new"), [([1, 2], 0.5), ([True, False], 0.5), ([1, 2], 1e30)])
def test_data_of_a_narrow_dtype_come_with_the_cure(old, new):
    def model_of(days):
        with pm.Model() as model:
            mu = pm.Deterministic("mu", pm.Data("day", days) * pm.Normal("w", shape=1))
            pm.Normal("y", mu, observed=[0, 0])
        return draws(w=[2.0]), model

    with pytest.raises(ValueError, match=r"pm.Data\('day', np.asarray\(values, float\)\)"):
        means(*model_of(np.array(old)), {"day": [new]})
    assert means(*model_of(np.asarray(old, float)), {"day": [new]}) == 2 * new


@pytest.mark.parametrize("method", ["laplace", "nuts", "step", "split_hmc"])
def test_a_multi_index_is_refused_before_the_fit(method, monkeypatch):
    monkeypatch.delattr("bayesdrop._inference.sample._fit")
    index = pd.MultiIndex.from_product([["a"], [1, 2, 3]])
    with pm.Model(coords={"feature": index}):
        pm.Normal("y", X @ pm.Normal("w", dims="feature"), observed=Y)
        with pytest.raises(ValueError, match=r"'feature' are a MultiIndex.*one label"):
            bd.sample(method=method)


def test_a_multi_index_is_refused_as_new_labels_but_may_index_rows():
    index, fit = pd.MultiIndex.from_product([["a"], [1, 2, 3]]), regression(SITES)
    with pytest.raises(ValueError, match="'obs' are a MultiIndex"):
        means(*fit, {"X": NEW}, coords={"obs": index})
    np.testing.assert_allclose(means(*fit, {"X": pd.DataFrame(NEW, index, SITES)}), NEW @ W)


@pytest.mark.parametrize("lost", [{"chain": 0}, {"draw": 0}, {"draw": []}])
def test_a_posterior_that_lost_a_sample_dim_is_named(lost, fitted_glm):
    _, glm, idata = fitted_glm
    calls = [glm.predict, glm.loo, glm.loo_pit, glm.compute_log_prior]
    for call in (bd.predict, bd.loo, bd.loo_pit, bd.compute_log_likelihood, bd.compute_log_prior):
        calls.append(lambda idata, call=call: call(idata, model=glm.model))
    for call in calls:
        with pytest.raises(ValueError, match=rf"idata.sel\({next(iter(lost))}=\[0\]\)"):
            call(idata.isel(lost, missing_dims="ignore"))


def with_a_gap(how):
    y = np.r_[np.nan, Y[1:]]
    with pm.Model(coords={"obs": range(12)}) as model:
        if how == "pymc.dims":
            h = pmd.Data("x", X[:, 0], dims="obs") * bd.Dropout("t", pmd.Normal("w"), 0.3)
            pmd.Normal("y", h, observed=pmd.as_xtensor(y, dims=("obs",)), dims="obs")
            return model
        h = X[:, 0] * bd.Dropout("t", pm.Normal("w"), 0.3)
        if how == "pm.observe":
            pm.Normal("y", h)
            return pm.observe(model, {"y": y})
        pm.Normal("y", h, observed=pm.Data("seen", Y))
        pm.set_data({"seen": y})
    return model


@pytest.mark.parametrize("how", ["pm.observe", "pymc.dims", "pm.set_data"])
def test_a_missing_response_gets_one_error_however_it_is_given(how):
    for call in (bd.sample, bd.average_masks):
        with pytest.raises(UnsupportedModelError, match=r"'y' has missing values.*Drop those rows"):
            call(model=with_a_gap(how))


@pytest.mark.parametrize("call", [pm.compute_log_likelihood, pm.stats.compute_log_prior])
def test_pymcs_log_densities_point_to_ours(call):
    idata, model = regression(SITES)
    idata["posterior"]["t_mask"] = ("chain", "draw", "feature"), np.ones((1, 1, 3))
    for each in (az.from_dict({"posterior": {"w": W[None, None]}}), idata):
        with pytest.raises(RuntimeError, match=f"bd.{call.__name__}"):
            call(each, model=model, progressbar=False)
