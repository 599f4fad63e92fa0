"""Predicting groups that the fit lacks."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import bayesdrop as bd
from bayesdrop._stage.calibration import Calibration, Shift
from bayesdrop._stage.record import amend_record
from bayesdrop.exceptions import DropoutWarning, UnsupportedModelError

rng = np.random.default_rng(0)
SEEN, UNSEEN = [f"s{k}" for k in range(12)], ["n0", "n1"]
GROUP, X = np.arange(72) % 12, rng.normal(size=72)
Y = 1 + rng.normal(size=12)[GROUP] + (0.5 + rng.normal(size=12)[GROUP]) * X + rng.normal(0, 0.4, 72)
NOISE = 8.0
# What is known of each group: a predictor, and its region. The last region has no rows.
U = pd.Series(rng.normal(size=14), SEEN + UNSEEN)
REGION = pd.Series([*"abc" * 4, "a", "d"], SEEN + UNSEEN)


def centred(g, x, groups):
    return pm.Normal("a", pm.Normal("m"), pm.Gamma("s", 4, 4), dims="g")[g]


def non_centred(g, x, groups):
    return (pm.Normal("m") + pm.Gamma("s", 4, 4) * pm.Normal("a", dims="g"))[g]


def positive(g, x, groups):
    return pt.log(pm.Gamma("a", 3, pm.Gamma("s", 4, 4), dims="g"))[g]


def _cholesky():
    sd = pm.Gamma.dist(4, 4, shape=2)
    return pm.math.expand_packed_triangular(2, pm.LKJCholeskyCov("c", 2, 2, sd, compute_corr=False))


def correlated(g, x, groups):
    a = pm.MvNormal("a", pm.Normal("m", shape=2), chol=_cholesky(), dims=("g", "effect"))
    return a[g, 0] + a[g, 1] * x


def correlated_non_centred(g, x, groups):
    a = pm.Normal("m", shape=2) + (_cholesky() @ pm.Normal("a", dims=("effect", "g"))).T
    return a[g, 0] + a[g, 1] * x


def with_predictor(g, x, groups):
    location = pm.Normal("m") * pm.Data("u", U[groups], dims="g")
    return pm.Normal("a", location, pm.Gamma("s", 4, 4), dims="g")[g]


def nested(g, x, groups):
    region = pm.Data("region_of", pd.factorize(REGION[groups])[0], dims="g")
    b = pm.Normal("m") + pm.Gamma("t", 4, 4) * pm.Normal("b", dims="region")
    return pm.Normal("a", b[region], pm.Gamma("s", 4, 4), dims="g")[g]


def crossed(g, x, groups):
    b = pm.Gamma("t", 4, 4) * pm.Normal("b", dims="region")
    return centred(g, x, groups) + b[pm.Data("r", np.arange(72) // 24)]


FORMS = [centred, non_centred, positive, correlated, correlated_non_centred]
FORMS += [with_predictor, nested, crossed]


def build(form, groups=SEEN):
    coords = {"g": groups, "effect": [0, 1], "region": REGION[groups].unique()}
    with pm.Model(coords=coords) as model:
        g, x = pm.Data("group", GROUP, dims="row"), pm.Data("x", X, dims="row")
        mu = pm.Deterministic("mu", form(g, x, groups), dims="row")
        pm.Normal("y", mu, NOISE, observed=Y, dims="row")
    return model


def result(posterior, **groups):
    return xr.DataTree.from_dict({"posterior": posterior, **groups})


def from_prior(model, draws=3):
    prior = pm.sample_prior_predictive(draws, model, random_seed=0)
    return result(prior["prior"].to_dataset())


@pytest.mark.parametrize("form", FORMS)
def test_new_groups_agree_with_a_fit_that_included_them_with_no_rows(form):
    # That fit, exactly and with nothing to compile: the prior's draws, weighted by the likelihood.
    whole = from_prior(build(form, SEEN + UNSEEN), 1500)["posterior"].to_dataset()
    weights = special.softmax(stats.norm.logpdf(Y, whole["mu"].values, NOISE).sum(axis=-1))
    # Groups with no rows tell nothing, so without their draws this is the fit that lacks them.
    seen = whole.sel(g=SEEN).drop_sel(region="d") if "b" in whole else whole.sel(g=SEEN)
    labels = ["n1", "s3", "n0"]
    data = {"group": [0, 0, 2, 1], "x": [-1.0, 1.0, 0.0, 0.0]}
    coords = {"g": labels} | ({"region": ["d", "a"]} if "b" in whole else {})
    more = {"u": U, "region_of": [0, 1, 1], "r": [0, 1, 0, 0]}
    data |= {name: values for name, values in more.items() if name in build(form)}
    ours, theirs = (
        bd.predict(
            result(draws),
            model=build(form, groups),
            data=data,
            coords=coords,
            var_names="mu",
            random_seed=0,
        ).predictions["mu"]
        for draws, groups in ((seen, SEEN), (whole, SEEN + UNSEEN))
    )
    ours, theirs = (np.tanh(mu - theirs.mean(("chain", "draw"))).values for mu in (ours, theirs))
    gaps = [ours[..., i] - theirs[..., i] for i in range(4)]
    gaps += [
        ours[..., i] * ours[..., j] - theirs[..., i] * theirs[..., j]
        for i in range(4)
        for j in range(i + 1)
    ]
    for gap in gaps:
        assert abs(np.sum(weights * gap)) <= 4 * np.linalg.norm(weights * gap) < 0.25


@pytest.mark.parametrize("labels", [["s7", "s2"], SEEN[::-1], ["n0", "s5"], ["n0"], SEEN + UNSEEN])
def test_known_labels_keep_their_draws_and_a_new_one_is_drawn_once(labels):
    model = bd.add_dropout(build(with_predictor), {"a": 0.2})
    idata, group = from_prior(model), np.tile(range(len(labels)), 2)
    before = idata.copy(deep=True)
    data = {"group": group, "x": 0.0 * group} | ({"u": U[::-1]} if "n0" in labels else {})
    options = {"model": model, "data": data, "coords": {"g": labels}, "var_names": ["mu"]}
    mu = bd.predict(idata, **options, noise="posterior").predictions["mu"].values
    np.testing.assert_array_equal(*np.split(mu, 2, axis=-1))
    for k, label in enumerate(labels):
        if label in SEEN:
            np.testing.assert_allclose(mu[..., k], idata.posterior["a"].sel(g=label))
        else:
            assert not np.isin(mu[..., k], idata.posterior["a"]).any()
    assert idata.identical(before)
    assert model.coords["g"] == tuple(SEEN)
    assert bd.predict(idata, **options, dropout=True).predictions["mu"].shape == mu.shape


def test_labels_may_come_from_set_data_or_a_rebuilt_model():
    idata, labels = from_prior(build(with_predictor)), ["n0", *SEEN[::-1]]
    options = {"var_names": ["mu"], "random_seed": 1}
    data = {"group": GROUP, "u": U[labels].to_numpy()}
    asked = bd.predict(
        idata, model=build(with_predictor), data=data, coords={"g": labels}, **options
    ).predictions["mu"]
    with build(with_predictor) as changed:
        pm.set_data(data, coords={"g": labels})
    for model in (changed, build(with_predictor, labels)):
        drawn = bd.predict(idata, model=model, **options).posterior_predictive["mu"]
        np.testing.assert_array_equal(drawn, asked)
    np.testing.assert_array_equal(asked[..., 1], idata.posterior["a"].sel(g="s11"))


def one_factor(effects, labels=(10, 20, 30), index=lambda a, g: a[g]):
    with pm.Model(coords={"g": labels, "g2": labels}) as model:
        mu = index(effects(pm.HalfNormal("s")), pm.Data("group", np.arange(4) % len(labels)))
        pm.Normal("y", pm.Deterministic("mu", mu), observed=np.zeros(4))
    return model


def iid(s):
    return pm.Normal("a", 0, s, dims="g")


def penalised(s):
    a = iid(s)
    pm.Potential("soft_zero", -(a.sum() ** 2))
    return a


def gaussian_process(s):
    places = pm.Data("place", np.arange(3.0), dims="g")[:, None]
    return pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, s)).prior("a", places, dims="g")


DEPENDENT = {
    "zero-sum": lambda s: pm.ZeroSumNormal("a", s, dims="g"),
    "walk": lambda s: pm.GaussianRandomWalk("a", 0, s, init_dist=pm.Normal.dist(), dims="g"),
    "multivariate": lambda s: pm.MvNormal("a", 0, s * np.eye(3), dims="g"),
    "Dirichlet": lambda s: pm.Dirichlet("a", s * np.ones(3), dims="g"),
    "ordered": lambda s: pm.Normal(
        "a", 0, s, dims="g", transform=pm.distributions.transforms.ordered
    ),
    "cumsum": lambda s: iid(s).cumsum(),
    "centred": lambda s: (a := iid(s)) - a.mean(),
    "reference": lambda s: (a := iid(s)) - a[0],
    "softmax": lambda s: pt.special.softmax(iid(s)),
    "mixed": lambda s: np.tri(3) @ iid(s),
    "GP": gaussian_process,
    "Potential": penalised,
}


def fixed(model):
    return result(
        xr.Dataset(
            {
                rv.name: (("chain", "draw", *model.named_vars_to_dims.get(rv.name, ())), values)
                for rv in model.free_RVs
                for values in [np.arange(1.0, 4).reshape(1, 1, 3) if rv.ndim else [[1.0]]]
            },
            {"g": [10, 20, 30]},
        )
    )


@pytest.mark.parametrize("kind", DEPENDENT)
def test_entries_that_depend_on_each_other_are_refused_by_name(kind):
    model = one_factor(DEPENDENT[kind])
    with pytest.raises(UnsupportedModelError, match=r"'a\w*' for g 99.*depend on each other"):
        bd.predict(fixed(model), model=model, data={"group": [1]}, coords={"g": [10, 99]})


@pytest.mark.parametrize("labels", [[99], [10, 20], [30, 20, 10]])
def test_a_rebuilt_model_is_refused_too(labels):
    model = one_factor(DEPENDENT["cumsum"], labels)
    with pytest.raises(UnsupportedModelError, match=r"'a'.*depend on each other"):
        bd.predict(fixed(model), model=model)


@pytest.mark.parametrize(
    ("effects", "labels", "expected"),
    [
        (DEPENDENT["zero-sum"], [30, 10], [3, 1]),
        (DEPENDENT["centred"], [30, 10, 20], [1, -1]),
        (iid, xr.DataArray([30, 10]), [3, 1]),
        (iid, np.append([30, 10], "new"), [3, 1]),
    ],
)
def test_known_labels_may_move_where_that_changes_nothing(effects, labels, expected):
    with one_factor(effects) as model:
        pm.Deterministic("unused", model["a"].cumsum())
        options = {"data": {"group": [0, 1]}, "coords": {"g": labels}, "var_names": "mu"}
        np.testing.assert_allclose(
            bd.predict(fixed(model), **options).predictions["mu"][0, 0], expected
        )


@pytest.mark.parametrize(
    ("index", "data", "expected"),
    [
        (lambda a, g: a[g] - a[pm.Data("rival", [1, 2, 0, 1])], {"rival": [0, 2]}, [0, 1]),
        (lambda a, g: pm.Data("Z", np.eye(4, 3)) @ a, {"Z": np.eye(3)[[0, 0]]}, [3, 3]),
    ],
)
def test_rows_may_have_two_groups_or_indicators(index, data, expected):
    with one_factor(iid, index=index) as model:
        options = {"coords": {"g": [30, 99, 20]}, "var_names": "mu"}
        drawn = bd.predict(fixed(model), data={"group": [0, 0]} | data, **options)
    np.testing.assert_allclose(drawn.predictions["mu"][0, 0], expected)


@pytest.mark.parametrize(
    ("effects", "index", "arguments", "message"),
    [
        (iid, None, {"data": {"group": [3]}, "coords": None}, "past the end.*labels in `coords`"),
        (iid, None, {"data": {}}, "'group' still picks groups by their old positions"),
        (iid, lambda a, g: a[[0, 1, 2, 0]], {}, "a constant of the model still picks"),
        (iid, lambda a, g: a[g] + pt.arange(3.0)[g], {}, "a constant of the model has a value"),
        (iid, lambda a, g: a[g] + pm.Normal("b", shape=3)[g], {}, "'b' has a value for each"),
        (lambda s: iid(s) + s * np.arange(3.0), None, {}, "has a value for each of the old"),
        (lambda s: pm.Normal("a", [1, 2, 3], s, dims="g"), None, {}, "has a value for each"),
        (lambda s: iid(s) + pm.Data("u", [1.0, 2, 3], dims="g"), None, {}, "must give 'u'"),
        (lambda s: pm.Flat("a", dims="g"), None, {}, "'a' for g 99, and its flat prior"),
        (lambda s: s * pm.Normal("b", shape=3), None, {}, "no free variable.*has the dim 'g'"),
        (iid, None, {"coords": {"g": [10, 99, 99]}}, "each group once"),
        (iid, None, {"coords": {"g": [10, None]}}, "none may be missing"),
        (
            lambda s: pm.Normal("a", 0, s, shape=3, dims="g"),
            None,
            {"coords": {"g": [99, 10]}},
            "`dims` alone",
        ),
    ],
)
def test_nothing_is_paired_by_position(effects, index, arguments, message):
    model = one_factor(effects, index=index or (lambda a, g: a[g]))
    idata = fixed(one_factor(iid)).copy()
    idata["posterior"]["b"] = ("chain", "draw", "b_0"), np.zeros((1, 1, 3))
    arguments = {"data": {"group": [0, 1, 0, 1]}, "coords": {"g": [99, 10, 20]}} | arguments
    with pytest.raises(ValueError, match=message):
        bd.predict(idata, model=model, **arguments)


def test_unlabelled_draws_and_unlabelled_rows_are_not_paired_by_position():
    with one_factor(iid) as model:
        bare = result(fixed(model)["posterior"].to_dataset().drop_vars("g"))
        with pytest.raises(ValueError, match="no labels for 'g'"):
            bd.predict(bare, data={"group": [0]}, coords={"g": [30, 20, 10]})
    with one_factor(lambda s: iid(s) + pm.Data("u", [1.0, 2, 3], dims="g"), range(3)) as model:
        numbered = result(fixed(model)["posterior"].to_dataset().assign_coords(g=range(3)))
        with pytest.raises(ValueError, match="labels in `coords`"):
            bd.predict(numbered, data={"group": [0], "u": [1.0, 2.0]})

    def labelled_late(s):
        return pm.Deterministic("a", s * pm.Normal("z", shape=3), dims="g")

    with pytest.raises(ValueError, match="'z' does not have that dim"):
        bd.predict(
            from_prior(one_factor(labelled_late)), model=one_factor(labelled_late, [1, 2, 3])
        )


def test_fixed_effects_are_drawn_from_their_prior_with_a_warning():
    with one_factor(lambda s: pm.Normal("a", 50, 0.01, dims="g")) as model:
        options = {"data": {"group": [0]}, "coords": {"g": [99]}, "var_names": "mu"}
        with pytest.warns(DropoutWarning, match="'a' for g 99, and learnt no population"):
            drawn = bd.predict(fixed(model), **options, random_seed=0)
    assert drawn.predictions["mu"].item() == pytest.approx(50, abs=0.05)


def test_the_predictors_spread_is_scaled_but_not_the_populations():
    with one_factor(iid) as model:
        pm.Normal("z", model["mu"], pm.HalfNormal("sigma"), observed=np.zeros(4))
    values = {"s": np.ones(400), "sigma": np.full(400, 1e-6)}
    posterior = xr.Dataset(
        {k: (("chain", "draw"), [v]) for k, v in values.items()}, {"g": [10, 20, 30]}
    )
    posterior["a"] = ("chain", "draw", "g"), rng.normal(size=(1, 400, 3))
    idata = result(posterior)
    amend_record(idata, calibration=Calibration(shifts={"sigma": Shift()}, spread=0.5))
    new = {"data": {"group": [0, 1]}, "coords": {"g": [20, 99]}, "var_names": ["mu", "z"]}
    drawn = bd.predict(idata, model=bd.add_dropout(model, {"a": 0.3}), **new).predictions
    sd = drawn.to_dataset().std(("chain", "draw"))
    assert sd["z"].values[0] == pytest.approx(0.5 * posterior["a"].sel(g=20).std().item(), rel=1e-4)
    assert sd["z"].values[1] == pytest.approx(1, rel=4 / np.sqrt(800))
