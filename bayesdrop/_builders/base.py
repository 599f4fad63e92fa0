"""What every builder shares: one path to predictions, one to leave-one-out, and saving."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._builders import storage
from bayesdrop._builders.data.reading import Data, read_inputs
from bayesdrop._builders.data.values import Label
from bayesdrop._builders.digest import check_mark, make_mark
from bayesdrop._builders.limits import check_rows
from bayesdrop._builders.packing import pack, unpack
from bayesdrop._families.family import FAMILIES, Family, Shapes, as_coordinate
from bayesdrop._graph.turns import own_turn
from bayesdrop._inference.results import Seed, as_generator
from bayesdrop._numerics.arguments import check_choice
from bayesdrop._regression.model.blocks import Predictor, Variables
from bayesdrop._workflow.elpd import leave_one_out, leave_one_out_pit

if TYPE_CHECKING:
    import pymc as pm

# The builders that a file may name, and the module of each.
_KINDS = {"GLM": "bayesdrop._builders.glm", "MLP": "bayesdrop._builders.mlp"}


class Builder(ABC):
    """A model built from a table and a response. A subclass supplies what is declared here."""

    _kind: str
    _family: Family
    _data: Data

    @cached_property
    def _mark(self) -> str:
        """By which it knows its own draws."""
        return make_mark(self._data, self._kind, self._family.name, *self._defining())

    @property
    @abstractmethod
    def _shapes(self) -> Shapes: ...

    @abstractmethod
    def _defining(self) -> tuple[Any, ...]:
        """What its posterior depends on, besides its data and family."""

    @abstractmethod
    def _build_model(self) -> "pm.Model": ...

    @abstractmethod
    def _predict_h(
        self, predictor: Predictor, draws: Variables, dropout: bool, rng: np.random.Generator
    ) -> tuple[NDArray, NDArray | float]:
        """h as (draws, rows): what was fitted, and what new groups add."""

    @abstractmethod
    def _pointwise(self, draws: Variables, gaussian: bool) -> Sequence[NDArray]:
        """Each row's expected and test-stage log-likelihoods, as (draws, rows)."""

    @abstractmethod
    def _noise_factor(self, draws: Variables) -> float:
        """The size of the leave-one-out residuals, over the size that σ implies."""

    @abstractmethod
    def _contents(self) -> tuple[dict[str, Any], dict[str, NDArray]]:
        """What it holds besides its data: values for JSON, and arrays."""

    @abstractmethod
    def _restore(self, settings: dict[str, Any], arrays: dict[str, NDArray]) -> None: ...

    @property
    def classes(self) -> list[Label] | None:
        """The label that each code of ``y`` stands for, in the families that have classes."""
        classes = self._data.response.classes
        return None if classes is None else list(classes)

    @cached_property
    @own_turn()
    def model(self) -> "pm.Model":
        """The generative PyMC model."""
        model = self._build_model()
        model._builder_mark = self._mark
        return model

    def loo(self, idata: xr.DataTree) -> Any:
        """Leave-one-out cross-validation of the test-stage model.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`.

        Returns
        -------
        arviz.ELPDData
            Pointwise, with Pareto k; ``az.compare`` accepts it. With weights, one of a row's
            copies is left out, and its score counts as often as the row does.

        Raises
        ------
        ValueError
            If `idata` belongs to another model, or has fewer than 25 draws.

        See Also
        --------
        bayesdrop.loo : The same score for any PyMC model, and how it is estimated.
        """
        scores = self._likelihoods(idata)
        return leave_one_out(scores["expected"], scores["y"], self._weights)

    def loo_pit(
        self, idata: xr.DataTree, *, noise: str = "posterior", random_seed: Seed = None
    ) -> xr.DataTree:
        """Check the calibration of the test-stage model, by leaving out each row in turn.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`.
        noise : {"posterior", "loo"}
            Which predictions of the normal family to check: those that `loo` scores, with σ as
            it was fitted, or the rescaled ones that `predict` gives by default.
        random_seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.DataTree
            Each row's probability integral transform, which is uniform if the predictions are
            calibrated. Plot it with ``az.plot_ecdf_pit(result, group="loo_pit")``. With
            weights, a row appears as often as it counts.

        Raises
        ------
        ValueError
            As `loo` does.

        See Also
        --------
        bayesdrop.loo_pit : The same check for any PyMC model.
        """
        rng, expected = as_generator(random_seed), self._likelihoods(idata)["expected"]
        drawn = self._predict(idata, None, False, noise, rng)["posterior_predictive"]
        predicted, observed = drawn.to_dataset()["y"], self._data.response.y
        return leave_one_out_pit(expected, predicted, observed, rng, self._weights)

    def save(self, path: storage.StrPath, idata: xr.DataTree) -> None:
        """Write the model, its training data and its draws to one netCDF file.

        An existing file is replaced only once the new one is complete.

        Parameters
        ----------
        path : str or path-like
            Where to write. `bayesdrop.load` reads it back.
        idata : xarray.DataTree
            The result of `fit`.

        Raises
        ------
        ValueError
            If `idata` belongs to another model, or X is a Dask collection.
        """
        self._check_own(idata)
        (settings, arrays), (own, own_arrays) = pack(self._data), self._contents()
        settings |= {"family": self._family.name, "mark": self._mark} | own
        storage.write(path, self._kind, settings, arrays | own_arrays, idata)

    @classmethod
    def _from_file(cls, settings: dict[str, Any], arrays: dict[str, NDArray]) -> Self:
        self = cls.__new__(cls)
        self._family, self._data = FAMILIES[settings["family"]], unpack(settings, arrays)
        self._restore(settings, arrays)
        if "mark" in settings:  # Kept, so that another release is free to digest in another way.
            self._mark = settings["mark"]
        return self

    @property
    def _weights(self) -> NDArray | None:
        return self._data.response.weights if self._data.response.is_weighted else None

    @own_turn()
    def _sample(self, draws: int, **options: Any) -> xr.DataTree:
        from bayesdrop._inference.sample import sample

        return sample(draws, model=self.model, **options)

    def _predict(
        self, idata: xr.DataTree, X: Any, dropout: bool, noise: str, seed: Seed, **by_row: Any
    ) -> xr.DataTree:
        check_choice("noise", noise, ("loo", "posterior"))
        draws, rng = self._draws(idata), as_generator(seed)
        predictor, trials, index = read_inputs(self._data, X, **by_row)
        family, classes = self._family, self.classes or []
        width = len(classes) if len(classes) > 2 or family.per_class else 1
        check_rows(len(draws["w"]), predictor.features.design.shape[0], 2 * width)
        h, unseen = self._predict_h(predictor, draws, dropout, rng)
        values = self._responses(h, unseen, trials, draws, noise == "loo" and not dropout, rng)
        group = by_chain(idata, values, self._data.positions if X is None else None)
        if index is not None:
            group = group.assign_coords(index=("obs", index.to_numpy()))
        if "class" in group.dims:
            group = group.assign_coords({"class": np.array(as_coordinate(classes))})
        return xr.DataTree.from_dict(
            {"posterior_predictive" if X is None else "predictions": group}
        )

    def _responses(
        self, h: NDArray, unseen: Any, trials: Any, draws: Variables, by_loo: bool, rng: Any
    ) -> Variables:
        family, rescaled = self._family, by_loo and self._family.conjugate
        middle = h.mean(axis=0) + unseen if rescaled else None
        h += unseen
        names = [parameter.argument for parameter in family.parameters(self._data.response)]
        params = {name: draws[name][:, None] for name in names}
        params |= {} if trials is None else {"trials": trials}
        m = family.link.inverse(h)
        y = family.draw(rng, m, **params)
        if rescaled:  # Both σ, and the part of y's spread that the fitted mean brings.
            y -= middle
            y *= self._noise_factor(draws)
            y += middle
        return {"y": y} | family.means(m, **params)

    def _likelihoods(self, idata: xr.DataTree) -> xr.Dataset:
        draws = self._draws(idata)
        # A row is removed by the same factor that put it in.
        gaussian = idata["posterior"].attrs.get("expectation") == "gaussian"
        expected, test_stage = self._pointwise(draws, gaussian)
        return by_chain(idata, {"expected": expected, "y": test_stage}, self._data.positions)

    def _check_own(self, idata: Any) -> None:
        if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
            raise TypeError("idata must be the result of fit(): a DataTree with a posterior group.")
        check_mark(idata, self._mark, self._data.response.y)

    def _draws(self, idata: xr.DataTree) -> Variables:
        self._check_own(idata)
        posterior = idata["posterior"].to_dataset()
        return {name: _flat_draws(posterior, name, dims) for name, dims in self._shapes.items()}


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

    Raises
    ------
    ValueError
        If the file is damaged, is another program's, or has a newer format.

    Examples
    --------
    >>> glm.save("model.nc", idata)  # doctest: +SKIP
    >>> glm, idata = bd.load("model.nc")  # doctest: +SKIP
    """
    kind, settings, arrays, idata = storage.read(path)
    if kind not in _KINDS:
        raise ValueError(f"{path} holds a {kind!r}, which this release lacks. Upgrade bayesdrop.")
    try:
        return getattr(import_module(_KINDS[kind]), kind)._from_file(settings, arrays), idata
    except KeyError as error:
        raise ValueError(f"{path} is damaged: its model lacks {error}.") from error


def _flat_draws(posterior: xr.Dataset, name: str, coords: dict[str, Any]) -> NDArray:
    """A variable with chain and draw as one first axis, and `coords` as the others, in order."""
    if name not in posterior or set(posterior[name].dims) != {"chain", "draw", *coords}:
        raise ValueError(
            f"idata has no {name!r} with the dims {('chain', 'draw', *coords)}. Pass the result "
            "of this model's fit()."
        )
    values = posterior[name].transpose("chain", "draw", *coords)
    for dim, labels in coords.items():
        if values[dim].to_numpy().tolist() != list(as_coordinate(labels)):
            raise ValueError(
                f"idata's {dim!r} labels differ from the model's. Pass the result of this "
                "model's fit()."
            )
    # One layout, so that sums round alike for fresh draws and for those from a file.
    return np.ascontiguousarray(values).reshape(
        values.shape[0] * values.shape[1], *values.shape[2:]
    )


def by_chain(idata: xr.DataTree, values: Variables, obs: NDArray | None = None) -> xr.Dataset:
    """Arrange arrays of (draws[, rows[, classes]]) with the posterior's chains."""
    coords = {dim: idata["posterior"].dataset[dim].to_numpy() for dim in ("chain", "draw")}
    dims, samples = (*coords, "obs", "class"), tuple(map(len, coords.values()))
    arrays = {k: (dims[: v.ndim + 1], v.reshape(*samples, *v.shape[1:])) for k, v in values.items()}
    group = xr.Dataset(arrays, coords)
    if "obs" not in group.dims:
        return group
    return group.assign_coords(obs=np.arange(group.sizes["obs"]) if obs is None else obs)
