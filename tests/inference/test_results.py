import numpy as np
import pytest
import xarray as xr

from bayesdrop._inference.results import as_generator, make_result


def test_draws_are_split_into_labelled_chains_that_survive_netcdf(tmp_path):
    w, y = np.arange(12.0).reshape(6, 2), np.ones(4)
    result = make_result(
        {"w": w, "sigma": np.ones(6)},
        chains=2,
        method="laplace",
        expectation="exact",
        observed_data={"y": y},
        dims={"w": ["feature"]},
        coords={"feature": ("größe", "a/b"), "row": None},
        attrs={"pareto_k": 0.1},
    )
    assert not np.shares_memory(result.observed_data["y"].values, y)
    result.to_netcdf(tmp_path / "result.nc")
    posterior = xr.load_datatree(tmp_path / "result.nc").posterior
    assert posterior["w"].sel(chain=1, feature="a/b").values.tolist() == [7, 9, 11]
    assert (posterior.attrs["method"], posterior.attrs["pareto_k"]) == ("laplace", 0.1)


@pytest.mark.parametrize("seed", [-1, 0.5, "1"])
def test_a_bad_seed_is_named(seed):
    with pytest.raises((TypeError, ValueError), match="random_seed"):
        as_generator(seed)
