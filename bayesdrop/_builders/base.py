"""What every builder shares: one path to predictions, one to leave-one-out, and saving."""

from abc import ABC, abstractmethod
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from bayesdrop._builders import storage
from bayesdrop._builders.data.reading import Data, read_inputs
from bayesdrop._builders.data.values import Label
from bayesdrop._builders.digest import check_mark, make_mark
from bayesdrop._builders.limits import check_rows
from bayesdrop._builders.packing import pack, unpack
from bayesdrop._builders.responses import Nudge, Responses, row_blocks
from bayesdrop._families.family import FAMILIES, Family, Shapes, as_coordinate
from bayesdrop._graph.turns import own_turn
from bayesdrop._inference.results import Seed, own_stream, posterior_of
from bayesdrop._regression.model.blocks import Predictor, Variables
from bayesdrop._workflow.calibration import Calibration, check_noise, one_copy
from bayesdrop._workflow.elpd import LeaveOneOut, as_log_likelihood
from bayesdrop._workflow.predictions import row_labels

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
        self, predictor: Predictor, draws: Variables, dropout: bool, rng: Any
    ) -> NDArray:
        """As (draws, rows), or with classes last."""

    @abstractmethod
    def _expected(self, draws: Variables, gaussian: bool) -> NDArray:
        """Each row's log-likelihood averaged over the masks, as (draws, rows)."""

    @abstractmethod
    def _calibration(self, idata: xr.DataTree, noise: str) -> Calibration: ...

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

    def loo(self, idata: xr.DataTree, *, noise: str = "loo") -> Any:
        """Leave-one-out cross-validation of the test-stage model.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`.
        noise : {"loo", "posterior"}
            Which predictions to score, as in `predict`.

        Returns
        -------
        arviz.ELPDData
            Pointwise, with Pareto k; ``az.compare`` accepts it. With weights, one of a row's
            copies is left out, and its score counts as often as the row does. Under the sparse
            prior, which has seen every row, the scores come from refits to folds, and k is 0.

        Raises
        ------
        ValueError
            If `idata` belongs to another model, or has fewer than 25 draws.

        See Also
        --------
        bayesdrop.loo : The same score for any PyMC model, and how it is estimated.
        """
        rows, test_stage, refitted = self._scoring(idata, noise)
        return rows.score(test_stage) if refitted is None else rows.refitted(refitted, test_stage)

    def loo_pit(
        self, idata: xr.DataTree, *, noise: str = "loo", random_seed: Seed = None
    ) -> xr.DataTree:
        """Check the calibration of the test-stage model, by leaving out each row in turn.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`.
        noise : {"loo", "posterior"}
            Which predictions to check, as in `predict`.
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
        rng, rows, observed = (
            own_stream(random_seed, "loo_pit"),
            self._left_out(idata),
            self._data.response.y,
        )
        draws, calibration = self._draws(idata), self._calibration(idata, noise)
        if folds := self._folds(draws, noise):
            y = np.empty((len(draws["w"]), len(observed)))
            for test, _, own in folds:
                own = {k: np.resize(v, (len(y), *v.shape[1:])) for k, v in own.items()}
                y[:, test] = self._left_out_y(own, calibration, 0.0, rng)[:, test]
            return rows.refitted_pit(y, observed, rng)
        return rows.pit(self._left_out_y(draws, calibration, rows.log_weights, rng), observed, rng)

    def compute_log_likelihood(self, idata: xr.DataTree, *, noise: str = "loo") -> xr.DataTree:
        """Add the ``log_likelihood`` group, after which `az.loo` equals `loo`.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`. It is changed in place.
        noise : {"loo", "posterior"}
            Which predictions to score, as in `predict`.

        Returns
        -------
        xarray.DataTree
            `idata` itself.

        See Also
        --------
        bayesdrop.compute_log_likelihood : The same for any PyMC model, and what the group holds.
        """
        rows, test_stage, refitted = self._scoring(idata, noise)
        scores = rows.scores(test_stage) if refitted is None else refitted
        idata["log_likelihood"] = as_log_likelihood([rows.for_arviz(scores)], noise)
        idata["observed_data"] = self._observed_data
        return idata

    @own_turn()
    def compute_log_prior(self, idata: xr.DataTree) -> xr.DataTree:
        """Add the ``log_prior`` group, with which `az.psense_summary` scales the prior.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`. It is changed in place.

        Returns
        -------
        xarray.DataTree
            `idata` itself.

        See Also
        --------
        bayesdrop.compute_log_prior : The same for any PyMC model.
        """
        from bayesdrop._workflow.log_densities import compute_log_prior

        self._check_own(idata)
        return compute_log_prior(idata, model=self.model)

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

    @property
    def _observed_data(self) -> xr.Dataset:
        y = self._family.observed(self._data.response)
        return xr.Dataset({"y": ("obs", y.copy())}, {"obs": self._data.obs})

    def _predict(
        self,
        idata: xr.DataTree,
        X: Any,
        dropout: bool,
        noise: str,
        extend: bool,
        seed: Seed,
        **by_row: Any,
    ) -> xr.DataTree:
        draws, rng, classes = self._draws(idata), own_stream(seed, "predict"), self.classes or []
        predictor, trials, index = read_inputs(self._data, X, **by_row)
        self._check_rows(draws, predictor, 0)
        calibration = self._calibration(
            idata, "posterior" if check_noise(noise) and dropout else noise
        )
        nudge = _scaling(calibration)
        if noise == "loo" and not dropout:
            nudge = self._nudge(predictor, draws, calibration)
        h = self._predict_h(predictor, draws, dropout, rng)
        values = self._responses.draw(h, nudge, trials, calibration.applied(draws), rng)
        group = by_chain(idata, values, self._data.obs if X is None else row_labels(X))
        if index is not None:
            group = group.assign_coords(index=("obs", index.to_numpy()))
        if "class" in group.dims:
            group = group.assign_coords({"class": np.array(as_coordinate(classes))})
        if X is None:
            # As variables, ArviZ would take the means for responses, and refuse or plot them.
            group = group.set_coords([name for name in values if name != "y"])
            groups = {"posterior_predictive": group, "observed_data": self._observed_data}
        else:
            groups = {"predictions": group}
        for name in groups if extend else ():
            idata[name] = groups[name]
        return idata if extend else xr.DataTree.from_dict(groups)

    def _nudge(self, predictor: Predictor, draws: Variables, calibration: Calibration) -> Nudge:
        return _scaling(calibration)

    def _folds(self, draws: Variables, noise: str) -> list[tuple[NDArray, NDArray, Variables]]:
        """Where weights cannot leave a row out: each fold's test rows, their weights, and draws."""
        return []

    @property
    def _responses(self) -> Responses:
        return Responses(self._family, self._data.response)

    def _left_out_y(self, draws: Any, calibration: Calibration, log_weights: Any, rng: Any) -> Any:
        h = self._predict_h(self._data.predictor, draws, False, rng)
        nudge, trials = _scaling(calibration, log_weights), self._data.response.trials
        return self._responses.draw(h, nudge, trials, calibration.applied(draws), rng)["y"]

    def _left_out(self, idata: xr.DataTree) -> LeaveOneOut:
        self._check_rows(draws := self._draws(idata), self._data.predictor, 4)
        # A row is removed by the same factor that put it in.
        expected = self._expected(draws, is_gaussian(idata))
        labelled, response = by_chain(idata, {"y": expected}, self._data.obs), self._data.response
        removed = one_copy(response.weights, response.are_counts)
        return LeaveOneOut(idata, labelled["y"], self._weights, removed)

    def _scoring(self, idata: xr.DataTree, noise: str) -> tuple[LeaveOneOut, NDArray, Any]:
        """The weights, the test stage's log densities, and the rows' scores if folds give them."""
        rows, draws, calibration = (
            self._left_out(idata),
            self._draws(idata),
            self._calibration(idata, noise),
        )
        weights, totals = self._data.response.weights, None
        for test, tested, own in self._folds(draws, noise):
            terms = self._log_densities(own, calibration, 0.0, test)
            scores = special.logsumexp(terms, axis=0) - np.log(len(terms))
            share = np.bincount(test, tested * scores, len(weights)) / weights
            totals = share if totals is None else totals + share
        return rows, self._log_densities(draws, calibration, rows.log_weights), totals

    def _log_densities(
        self, draws: Any, calibration: Calibration, log_weights: Any, rows: Any = slice(None)
    ) -> NDArray:
        """Of the training rows at the test stage, as (draws, rows)."""
        h = self._predict_h(self._data.predictor, draws, False, np.random.default_rng(0))[:, rows]
        nudge = _scaling(calibration, log_weights)
        for some in row_blocks(h):
            h[:, some] += nudge(h[:, some], some)
        return self._responses.log_densities(h, calibration.applied(draws), rows)

    def _check_rows(self, draws: Variables, predictor: Predictor, others: int) -> None:
        """Besides these `others`, two arrays of draws × rows are held for each class."""
        classes = len(self.classes or [])
        width = classes if classes > 2 or self._family.per_class else 1
        check_rows(len(draws["w"]), predictor.features.design.shape[0], 2 * width + others)

    def _check_own(self, idata: Any) -> None:
        posterior_of(idata)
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


def _scaling(calibration: Calibration, log_weights: Any = 0.0) -> Nudge:
    """Of the predictor's spread. The weights are 0, or by (draw, row)."""
    if not np.ndim(log_weights):
        return lambda h, rows: calibration.nudge(h)
    return lambda h, rows: calibration.nudge(h, log_weights[:, rows])


def is_gaussian(idata: xr.DataTree) -> bool:
    return idata["posterior"].attrs.get("expectation") == "gaussian"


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
