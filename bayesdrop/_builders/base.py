"""What every builder shares: reading data, the form of predictions, and saving."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import import_module
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders import storage
from bayesdrop._builders.data.features import Features
from bayesdrop._builders.data.reading import Inputs, Training
from bayesdrop._builders.data.values import Label
from bayesdrop._builders.mark import check_mark
from bayesdrop._graph.turns import own_turn
from bayesdrop._regression.design import Design
from bayesdrop._regression.rows import Rows

# The builders that a file may name, and the module of each.
_KINDS = {"GLM": "bayesdrop._builders.glm", "MLP": "bayesdrop._builders.mlp"}

State = tuple[dict[str, Any], dict[str, NDArray]]


class Builder:
    """A model built from a table and a response.

    A subclass sets `_family` and `_data` in its constructor. To be saved, it gives what it holds
    besides the data from `_state`, and takes that back in `_restore`.
    """

    _kind: str
    _family: str
    _data: Training
    _mark: str  # by which it knows its own draws
    model: Any

    _features = property(lambda self: self._data.features)
    _design = property(lambda self: self._data.inputs.design)
    _y = property(lambda self: self._data.y)
    _classes = property(lambda self: self._data.classes)

    @own_turn()
    def _sample(self, draws: int, **options: Any) -> xr.DataTree:
        from bayesdrop._inference.sample import sample

        return sample(draws, model=self.model, **options)

    def _own_posterior(self, idata: xr.DataTree) -> xr.Dataset:
        posterior = posterior_of(idata)
        check_mark(idata, self._mark, self._y)
        return posterior

    def _state(self) -> State:
        """Settings that JSON can hold, and numeric arrays."""
        raise NotImplementedError

    def _restore(self, settings: dict[str, Any], arrays: dict[str, NDArray]) -> None:
        raise NotImplementedError

    def save(self, path: storage.StrPath, idata: xr.DataTree) -> None:
        """Write the model, its training data and its draws to one netCDF file.

        An existing file is replaced only once the new one is complete.

        Parameters
        ----------
        path : str or path-like
            Where to write. `bayesdrop.load` reads it back.
        idata : xarray.DataTree
            The result of `fit`.
        """
        self._own_posterior(idata)
        design = self._design
        if not design.rows.in_memory:
            raise ValueError(
                "A model built on a Dask collection cannot be saved, as the file holds X. Keep "
                "the draws with idata.to_netcdf(path)."
            )
        settings, arrays = self._state()
        settings |= {
            "family": self._family,
            "features": asdict(self._features),
            "classes": self._classes,
            "mark": self._mark,
        }
        arrays |= {
            "y": self._y,
            "center": design.center,
            "mean": design.mean,
            "scale": design.scale,
        }
        Z = design.matrix()
        if sparse.issparse(Z):
            arrays |= {"Z_data": Z.data, "Z_indices": Z.indices, "Z_indptr": Z.indptr}
        else:
            arrays["Z"] = Z
        storage.write(path, self._kind, settings, arrays, idata)

    @classmethod
    def _from_state(cls, settings: dict[str, Any], arrays: dict[str, NDArray]) -> Self:
        self = cls.__new__(cls)
        self._family = settings["family"]
        features, y = Features(**settings["features"]), arrays["y"]
        Z: Any = arrays.get("Z")
        if Z is None:
            parts = (arrays["Z_data"], arrays["Z_indices"], arrays["Z_indptr"])
            Z = sparse.csr_array(parts, shape=(len(y), len(arrays["center"])))
            Z.check_format()
        summaries = (arrays["center"], arrays["mean"], arrays["scale"])
        design = Design(Rows.split(Z), *summaries, features.entries)
        inputs = Inputs(design, arrays.get("trials"), arrays.get("offset"), arrays.get("groups"))
        labels = settings.get("group_labels", [])
        self._data = Training(features, inputs, y, settings["classes"], labels)
        self._restore(settings, arrays)
        if "mark" in settings:  # Kept, so that another release is free to digest in another way.
            self._mark = settings["mark"]
        return self


def load(path: storage.StrPath) -> tuple[Any, xr.DataTree]:
    """Read a file written by a builder's ``save``. No code in the file is run.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    builder : GLM or MLP
        With the rate and priors that it had; nothing is cross-validated again.
    idata : xarray.DataTree

    Examples
    --------
    >>> glm.save("model.nc", idata)  # doctest: +SKIP
    >>> glm, idata = bd.load("model.nc")  # doctest: +SKIP
    """
    kind, settings, arrays, idata = storage.read(path)
    if kind not in _KINDS:
        raise ValueError(f"{path} holds a {kind!r}, which this release lacks. Upgrade bayesdrop.")
    try:
        return getattr(import_module(_KINDS[kind]), kind)._from_state(settings, arrays), idata
    except KeyError as error:
        raise ValueError(f"{path} is damaged: its model lacks {error}.") from error


def posterior_of(idata: Any) -> xr.Dataset:
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("idata must be the result of fit(): a DataTree with a posterior group.")
    return idata["posterior"].to_dataset()


def flat_draws(posterior: xr.Dataset, name: str, coords: Mapping[str, Sequence[Any]]) -> NDArray:
    """A variable with chain and draw as one first axis, and `coords` as the others, in order."""
    if name not in posterior or set(posterior[name].dims) != {"chain", "draw", *coords}:
        raise ValueError(
            f"idata has no {name!r} with the dims {('chain', 'draw', *coords)}. Pass the result "
            "of this model's fit()."
        )
    values = posterior[name].transpose("chain", "draw", *coords)
    for dim, labels in coords.items():
        if values[dim].to_numpy().tolist() != list(labels):
            raise ValueError(
                f"idata's {dim!r} labels differ from the model's. Pass the result of this "
                "model's fit()."
            )
    # One layout, so that sums round alike for fresh draws and for those from a file.
    return np.ascontiguousarray(values).reshape(
        values.shape[0] * values.shape[1], *values.shape[2:]
    )


def prediction_tree(
    posterior: xr.Dataset,
    values: Mapping[str, NDArray],
    *,
    new_rows: bool,
    classes: Sequence[Label] | None = None,
    index: Any = None,
) -> xr.DataTree:
    """Arrange arrays of (draws, rows) or (draws, rows, classes) with the posterior's chains."""
    samples = (posterior.sizes["chain"], posterior.sizes["draw"])
    dims = ("chain", "draw", "obs", "class")
    group = xr.Dataset(
        {
            name: (dims[: v.ndim + 1], v.reshape(*samples, *v.shape[1:]))
            for name, v in values.items()
        }
    )
    coords = {dim: posterior[dim].to_numpy() for dim in ("chain", "draw")}
    coords["obs"] = np.arange(group.sizes["obs"])
    if index is not None:
        group = group.assign_coords(index=("obs", index.to_numpy()))
    if "class" in group.dims:
        coords["class"] = np.array(classes)
    name = "predictions" if new_rows else "posterior_predictive"
    return xr.DataTree.from_dict({name: group.assign_coords(coords)})
