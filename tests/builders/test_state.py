"""A builder knows its own draws, refuses what is too large, and shares nothing with its caller."""

import os
import stat

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from arviz_base import from_dict
from dask.callbacks import Callback
from scipy import sparse, special

import bayesdrop as bd
from bayesdrop._builders.mlp import _inputs
from bayesdrop._graph.provenance import provenance_of
from bayesdrop._stage.elpd import LeaveOneOut
from bayesdrop._stage.record import FitRecord, amend_record

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
X -= X.mean(axis=0)  # Its means are then rounding noise.
Y = X @ [2, -1] + RNG.normal(size=60)
LABELS = (Y > 0).astype(int)
ORDER = RNG.permutation(60)


def glm(X=X, y=Y, **options):
    return bd.GLM(X, y, **{"rate": 0.3} | options)


@pytest.fixture(scope="module")
def idata():
    return glm().fit(40, chains=2, random_seed=0)


def uses(builder, idata, folder):
    return (
        lambda: builder.predict(idata),
        lambda: builder.loo(idata),
        lambda: builder.save(folder / "model.nc", idata),
    )


def nudged(values):
    values = values.copy()
    values.flat[7] += 0.01
    return values


@pytest.mark.parametrize(
    "change",
    [
        {"rate": 0.31},
        {"prior_scale": 10.0},
        {"center": "mean"},
        {"offset": 1.0},
        {"groups": np.arange(60) % 3},
        {"y": nudged(Y)},
        {"y": Y[ORDER]},
        {"X": nudged(X)},
        {"X": X[ORDER]},
        {"X": X[:, ::-1]},
        {"X": 2 * X},
        {"X": X + 1},
        {"X": da.from_array(nudged(X), 25)},
        {"X": X[1:], "y": Y[1:]},
    ],
    ids=lambda change: "+".join(change),
)
def test_another_models_draws_are_refused(change, idata, tmp_path):
    for use in uses(glm(**change), idata, tmp_path):
        with pytest.raises(ValueError, match="another model"):
            use()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "same",
    [
        {},
        {"X": X[ORDER], "y": Y[ORDER]},
        {"X": sparse.csr_array(X)},
        {"X": da.from_array(X, 25)},
        {"X": X.tolist(), "center": np.median(X, axis=0)},
    ],
    ids=["again", "reordered", "sparse", "dask", "lists"],
)
def test_an_equal_builder_takes_thinned_draws(same, idata):
    thinned = idata.isel(draw=slice(None, None, 2), chain=[1])
    found, expected = (b.predict(thinned, X[:3]).predictions["mu"] for b in (glm(**same), glm()))
    np.testing.assert_allclose(found, expected)


def test_the_mark_survives_a_file(idata, tmp_path):
    glm().save(tmp_path / "model.nc", idata)
    loaded, draws = bd.load(tmp_path / "model.nc")
    mark = FitRecord.of(idata).builder
    assert FitRecord.of(loaded.fit(2)).builder == provenance_of(loaded.model).builder == mark
    assert glm().loo(draws).elpd == loaded.loo(idata).elpd
    with pytest.raises(ValueError, match="another model"):
        glm(rate=0.5).loo(draws)


def test_the_mark_costs_no_pass_over_dask():
    builder, passes = glm(da.from_array(X, 25)), []
    with Callback(start=passes.append):
        assert builder._mark
    assert not passes


def test_unmarked_draws_are_known_by_their_observations(idata, tmp_path):
    unmarked = idata.copy(deep=True)
    amend_record(unmarked, builder=None)
    for own, other in zip(*(uses(glm(y=y), unmarked, tmp_path) for y in (Y, -Y)), strict=True):
        own()
        with pytest.raises(ValueError, match="another model"):
            other()
    assert glm().loo(unmarked.drop_nodes("observed_data")).elpd == glm().loo(idata).elpd


def made_up(shapes, dims, coords, **attrs):
    rng = np.random.default_rng(1)
    draws = {name: 1 + 0.3 * rng.normal(size=(2, 40, *shape)) for name, shape in shapes.items()}
    return from_dict({"posterior": draws}, dims=dims, coords=coords, attrs={"posterior": attrs})


def network_draws(**attrs):
    shapes = {"w_1": (2, 3), "b_1": (3,), "w": (3,), "intercept": ()}
    dims = {"w_1": ["feature", "unit_1"], "b_1": ["unit_1"], "w": ["unit_1"]}
    return made_up(shapes, dims, {"feature": glm()._data.encoding.names}, **attrs)


def test_another_networks_draws_are_refused(tmp_path):
    options = {"hidden": (3,), "family": "bernoulli"}
    draws = network_draws(builder_mark=bd.MLP(X, LABELS, **options)._mark)
    for use in uses(bd.MLP(X, LABELS, **options), draws, tmp_path):
        use()
    for change in ({"rate": 0.5}, {"prior_scale": 1.0}):
        for use in uses(bd.MLP(X, LABELS, **options | change), draws, tmp_path):
            with pytest.raises(ValueError, match="another model"):
                use()


def gaussian_loo(draws, mean, terms):
    """Of a Bernoulli model at rate 0.5, whose predictor is taken as normal. By quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(150)
    h = mean[..., None] + np.linalg.norm(terms, axis=-1)[..., None] * nodes
    sign = 2 * LABELS - 1
    expected = special.log_expit(sign[:, None] * h) @ weights / weights.sum()
    rows = LeaveOneOut(draws, xr.DataArray(expected, dims=("chain", "draw", "obs"), name="y"))
    return rows.score(special.log_expit(sign * mean)).elpd_i


def test_glm_loo_removes_a_row_by_the_gaussian_expectation_of_its_fit():
    builder = glm(y=LABELS, family="bernoulli", rate=0.5, center=None)
    coords = {"feature": builder._data.encoding.names}
    draws = made_up(
        {"w": (2,), "intercept": ()}, {"w": ["feature"]}, coords, expectation="gaussian"
    )
    terms = draws.posterior["w"].values[:, :, None] * X
    expected = gaussian_loo(
        draws, draws.posterior["intercept"].values[..., None] + terms.sum(-1), terms
    )
    np.testing.assert_allclose(builder.loo(draws, noise="posterior").elpd_i, expected, atol=1e-5)
    draws["posterior"].attrs["expectation"] = "exact"
    assert abs(builder.loo(draws, noise="posterior").elpd_i.values - expected.values).max() > 1e-3


def test_mlp_loo_removes_a_row_by_the_gaussian_expectation_of_its_fit():
    builder = bd.MLP(X, LABELS, hidden=(3,), family="bernoulli", rate=0.5)
    draws = network_draws(expectation="gaussian")
    at = {name: values.values for name, values in draws.posterior.data_vars.items()}
    units = np.tanh(at["b_1"][:, :, None] + _inputs(builder._data.predictor) @ at["w_1"])
    terms = units * at["w"][:, :, None]
    expected = gaussian_loo(draws, at["intercept"][..., None] + terms.sum(-1), terms)
    np.testing.assert_allclose(builder.loo(draws, noise="posterior").elpd_i, expected, atol=1e-5)
    draws["posterior"].attrs["expectation"] = "exact"
    assert abs(builder.loo(draws, noise="posterior").elpd_i.values - expected.values).max() > 1e-4


@pytest.mark.parametrize(
    "too_large",
    [
        lambda: bd.MLP(X, Y).fit(10**8),
        lambda: bd.MLP(X, Y).fit(1000, chains=10**5, method="laplace"),
        lambda: bd.MLP(X, Y, hidden=(10**5, 10**5)),
        lambda: bd.MLP(X, Y, hidden=10**10),
        lambda: bd.MLP(X, Y, hidden=(1000, 1000)).fit(),
        lambda: glm(groups=np.arange(60)).fit(10**7, chains=1),
        lambda: glm(y=np.arange(60), family="ordinal").fit(10**7, chains=1, method="laplace"),
    ],
)
def test_the_limit_counts_every_variable(too_large):
    with pytest.raises(ValueError, match=r"GB.*(fewer draws|narrower)"):
        too_large()


@pytest.mark.parametrize("container", [np.array, sparse.csr_array, sparse.csc_matrix])
def test_a_builder_and_its_caller_share_no_array(container):
    given = {"y": Y, "offset": X[:, 0], "center": np.zeros(2)}
    mine = {"X": container(X)} | {name: values.copy() for name, values in given.items()}
    builder = glm(**mine)
    draws = builder.fit(20, random_seed=0)
    assert all(np.array_equal(mine[name], given[name]) for name in given)
    assert abs(mine["X"] - X).max() == 0
    for values in (*mine.values(), draws["observed_data"]["y"].values):
        values *= 0
    again, fresh = (b.fit(20, random_seed=0) for b in (builder, glm(container(X), **given)))
    xr.testing.assert_equal(again, fresh)
    assert builder.loo(again).elpd == glm(container(X), **given).loo(fresh).elpd


@pytest.mark.skipif(os.name != "posix", reason="file modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_mode(mode, idata, tmp_path):
    path = tmp_path / "model.nc"
    path.touch()
    path.chmod(mode)
    glm().save(path, idata)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert bd.load(path)[0].rate == 0.3


def test_a_failed_save_names_its_target(idata, tmp_path):
    for path, kind in ((tmp_path / "no/a.nc", FileNotFoundError), (tmp_path, IsADirectoryError)):
        with pytest.raises(kind) as caught:
            glm().save(path, idata)
        assert str(path) in str(caught.value)
        assert ".bayesdrop" not in str(caught.value)
