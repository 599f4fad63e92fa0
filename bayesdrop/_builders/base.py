"""What every builder shares: one path to predictions, one to leave-one-out, and saving."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from bayesdrop._builders import storage
from bayesdrop._builders.data.observations import read_fresh
from bayesdrop._builders.data.reading import Data, read_inputs
from bayesdrop._builders.data.values import Label
from bayesdrop._builders.digest import check_mark, make_mark
from bayesdrop._builders.limits import check_rows
from bayesdrop._builders.packing import pack, unpack
from bayesdrop._builders.responses import Nudge, Responses, row_blocks
from bayesdrop._families.family import FAMILIES, Family, Shapes, as_coordinate
from bayesdrop._graph.provenance import Provenance, set_provenance
from bayesdrop._graph.turns import own_turn
from bayesdrop._inference.results import Seed, own_stream, posterior_of
from bayesdrop._regression.model.blocks import Predictor, Variables
from bayesdrop._stage.calibration import (
    Calibration,
    deviations,
    warn_of_lacking_spread,
    with_values,
)
from bayesdrop._stage.elpd import FLATTERED, LeaveOneOut, as_log_likelihood, fresh_score
from bayesdrop._stage.predictions import row_labels
from bayesdrop._stage.record import FitRecord
from bayesdrop._stage.route import scale_spread
from bayesdrop._stage.staged import (
    as_fitted,
    calibration_of,
    check_noise,
    is_calibrated,
    with_stage,
)
from bayesdrop._stage.weights import one_copy
from bayesdrop.exceptions import ApproximationWarning, _warn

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
    def _calibrate(self, idata: xr.DataTree) -> Calibration:
        """For draws that hold no calibration."""

    @abstractmethod
    def _gained(self, draws: Variables, calibration: Calibration) -> Variables:
        """With the gains folded into them."""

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
        set_provenance(model, Provenance(self._mark, self._has_seen_rows))
        return model

    def calibrated(self, idata: xr.DataTree) -> xr.DataTree:
        """Return the draws that predict, with the gains folded into their coefficients.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`. It is not changed.

        Returns
        -------
        xarray.DataTree
            Its ``posterior`` holds the calibrated draws, and its ``dropout_posterior`` those of
            the fit. Calibrating it again changes nothing.

        See Also
        --------
        bayesdrop.calibrated : The same for any PyMC model, and what is corrected.
        """
        draws, calibration = self._staged(idata, "loo")
        if is_calibrated(idata):
            return idata.copy()
        warn_of_lacking_spread(calibration)
        posterior = posterior_of(idata)
        ordered = {k: posterior[k].transpose("chain", "draw", *v) for k, v in self._shapes.items()}
        staged = with_values(xr.Dataset(ordered), draws)
        return with_stage(idata, staged, calibration.remainder(has_nodes=False))

    def _score(
        self,
        idata: xr.DataTree,
        X: Any,
        y: Any,
        weights: Any,
        noise: str,
        seed: Seed,
        **by_row: Any,
    ) -> Any:
        (draws, calibration), rng = self._staged(idata, noise), own_stream(seed, "score")
        predictor, trials, _ = read_inputs(self._data, X, **by_row)
        self._check_rows(draws, predictor, 1)
        response = read_fresh(self._family, self._data.response, X, y, weights, trials, predictor)
        h = self._predict_h(predictor, draws, False, rng)
        h += self._nudge(predictor, draws, calibration, rng)(h, slice(None))
        values = Responses(self._family, self._data.response).log_densities(h, draws, response)
        return fresh_score(by_chain(idata, {"y": values}, row_labels(X))["y"], response.weights)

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
        rng, observed = own_stream(random_seed, "loo_pit"), self._data.response.y
        rows, fitted = self._left_out(idata), as_fitted(idata)
        draws, calibration = self._draws(fitted), self._calibration(fitted, noise)
        if self._has_folds(noise):
            return rows.refitted_pit(self._y_by_folds(draws, calibration, rng)["y"], observed, rng)
        y = self._left_out_y(draws, calibration, rows.log_weights, rng)["y"]
        return rows.pit(y, observed, rng)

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
        check_noise(noise)
        if dropout:
            noise = "posterior"
        (draws, calibration), classes = self._staged(idata, noise), self.classes or []
        rng, are_own_rows = own_stream(seed, "predict"), X is None
        are_own_rows &= all(values is None for values in by_row.values())
        predictor, trials, index = read_inputs(self._data, X, **by_row)
        self._check_rows(draws, predictor, 0)
        if are_own_rows and noise == "loo" and self._has_folds(noise):
            fitted = as_fitted(idata)
            values = self._y_by_folds(self._draws(fitted), FitRecord.of(fitted).calibration, rng)
        else:
            h = self._predict_h(predictor, draws, dropout, rng)
            nudge = self._nudge(predictor, draws, calibration, rng)
            values = self._responses.draw(h, nudge, trials, draws, rng)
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

    def _calibration(self, idata: xr.DataTree, noise: str) -> Calibration:
        return calibration_of(idata, noise, lambda: self._calibrate(idata))

    def _staged(self, idata: xr.DataTree, noise: str) -> tuple[Variables, Calibration]:
        """The draws that predict, and their calibration."""
        idata = as_fitted(idata) if check_noise(noise) == "posterior" else idata
        draws = self._draws(idata)
        calibration = self._calibration(idata, noise)
        return self._gained(calibration.applied(draws), calibration), calibration

    def _nudge(
        self, predictor: Predictor, draws: Variables, calibration: Calibration, rng: Any
    ) -> Nudge:
        """The part of the stage that the draws cannot hold."""
        spread, sds = calibration.predictor_spread, None
        if len(calibration.gap_variances):
            sds = np.sqrt(predictor.features.gaps @ np.asarray(calibration.gap_variances))

        def nudge(h: NDArray, rows: slice) -> Any:
            added = deviations(h, spread - 1) if spread != 1 else 0.0
            if sds is not None and sds[rows].any():
                return added + sds[rows] * rng.standard_normal(h.shape)
            return added

        return nudge

    @property
    def _has_seen_rows(self) -> bool:
        """Whether its prior was fitted to y, which no weights can undo."""
        return False

    def _has_folds(self, noise: str) -> bool:
        """Whether refits to folds must leave the rows out."""
        if self._has_seen_rows and noise == "posterior":
            _warn(FLATTERED, ApproximationWarning)
        return self._has_seen_rows and noise == "loo"

    def _folds(self, draws: Variables) -> list[tuple[NDArray, NDArray, Variables]]:
        """Each fold's test rows, their weights, and draws given the other rows."""
        raise NotImplementedError

    @property
    def _responses(self) -> Responses:
        return Responses(self._family, self._data.response)

    def _left_out_h(
        self, draws: Variables, calibration: Calibration, log_weights: Any, rng: Any
    ) -> tuple[NDArray, Variables]:
        """The training rows' predictor, spread about each one's mean without it; and the draws."""
        predictor, moved = self._data.predictor, self._gained(calibration.moved(draws), calibration)
        h = self._predict_h(predictor, moved, False, rng)
        scale_spread(h, calibration.spread, log_weights)
        nudge = self._nudge(predictor, moved, replace(calibration, spread=1.0), rng)
        for rows in row_blocks(h):
            h[:, rows] += nudge(h[:, rows], rows)
        return h, moved

    def _left_out_y(self, draws: Any, calibration: Calibration, log_weights: Any, rng: Any) -> Any:
        h, moved = self._left_out_h(draws, calibration, log_weights, rng)
        return self._responses.draw(h, lambda h, rows: 0.0, self._data.response.trials, moved, rng)

    def _y_by_folds(self, draws: Variables, calibration: Any, rng: Any) -> Variables:
        """The training rows' predictions, each from the fit that lacks it."""
        count, found = len(draws["w"]), dict[str, NDArray]()
        for test, _, own in self._folds(draws):
            own = {name: np.resize(v, (count, *v.shape[1:])) for name, v in own.items()}
            for name, values in self._left_out_y(
                own, calibration or Calibration(), 0.0, rng
            ).items():
                found.setdefault(name, values)[:, test] = values[:, test]
        return found

    def _left_out(self, idata: xr.DataTree) -> LeaveOneOut:
        fitted = as_fitted(idata)
        self._check_rows(draws := self._draws(fitted), self._data.predictor, 4)
        # A row is removed by the same factor that put it in.
        expected = self._expected(draws, is_gaussian(idata))
        labelled, response = by_chain(idata, {"y": expected}, self._data.obs), self._data.response
        removed = one_copy(response.weights, response.are_counts)
        return LeaveOneOut(idata, labelled["y"], self._weights, removed)

    def _scoring(self, idata: xr.DataTree, noise: str) -> tuple[LeaveOneOut, NDArray, Any]:
        """The weights, the test stage's log densities, and the rows' scores if folds give them."""
        rows, fitted = self._left_out(idata), as_fitted(idata)
        draws, calibration = self._draws(fitted), self._calibration(fitted, noise)
        weights, totals = self._data.response.weights, None
        for test, tested, own in self._folds(draws) if self._has_folds(noise) else ():
            terms = self._log_densities(own, calibration, 0.0)[:, test]
            scores = special.logsumexp(terms, axis=0) - np.log(len(terms))
            share = np.bincount(test, tested * scores, len(weights)) / weights
            totals = share if totals is None else totals + share
        return rows, self._log_densities(draws, calibration, rows.log_weights), totals

    def _log_densities(self, draws: Any, calibration: Calibration, log_weights: Any) -> NDArray:
        """Of the training rows at the test stage, as (draws, rows)."""
        h, moved = self._left_out_h(draws, calibration, log_weights, np.random.default_rng(0))
        return self._responses.log_densities(h, moved, self._data.response)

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

    Notes
    -----
    This is version 4 of the format. The file is netCDF-4, and holds the groups of `idata` as ArviZ
    stores them. Attributes that netCDF cannot hold become JSON text. The posterior's attributes
    ``model_mark`` and ``calibration`` are the fit's record of itself.

    One more group, ``bayesdrop``, holds the model. Its attributes are ``format_version``, ``kind``
    (``"GLM"`` or ``"MLP"``) and ``settings``, a JSON object. Its variables are:

    - ``Z``: the encoded features minus ``center``, with 0 for a missing value. If sparse, they are
      in CSR form, as ``Z_data``, ``Z_indices`` and ``Z_indptr``.
    - ``center``, ``mean``, ``scale``: each feature's centre, mean and unit.
    - ``gaps``: two rows, with the row and the column of X of each missing value, if there is any.
    - ``y``: the response. Classes are coded by their place in ``classes``.
    - ``trials``, ``offset``: one value for each row, if a GLM has them.
    - ``weights``: one value for each row, unless all are 1.
    - ``kept``: 1 or 0 for each row of the user's X, if rows of weight 0 were removed.
    - ``row_labels``: the index of the user's X, if it labels the rows.
    - ``rates`` (GLM): the rate of each feature, and then of each factor's effects.
    - ``widths`` (GLM): the prior sd of the intercept and of each of those, as a multiple of the
      default or of `prior_scale`.
    - ``one_row`` (GLM): the part of each row's weight that is held out at a time.
    - ``groups_0``, ``groups_1``, …: for each of ``factors``, every row's place among its labels.

    The keys of ``settings`` are:

    - ``family``: the family's name.
    - ``features``: an object with ``columns``, their names; ``levels``, those of each categorical
      column; ``named``, whether X had names; ``missing``, which is ``"raise"`` or ``"center"``; and
      ``empty``, the columns that held no value.
    - ``classes``: the labels of y, or null.
    - ``mark``: a digest of the data, family, rates and priors, which the draws also carry. A Dask X
      enters a mark only through its columns' summaries. Draws with no mark are checked only against
      y.
    - ``setting`` (GLM): the fields of its `Setting`.
    - ``default_scale`` (GLM): the scale of the default prior of ``w``.
    - ``sigma_floor``: the multiple of sd(y) in the normal family's prior of σ.
    - ``floors``: the lower bounds of a Student-t's ``sigma`` and ``nu``, if it has any.
    - ``are_counts``: whether the weights are counts.
    - ``never_drop``: the places of the features that keep rate 0.
    - ``factors``: a list with each factor's ``name`` and ``labels``. A lone factor without a name
      is ``"group"``.
    - ``selections`` (GLM): each search's table by column, under ``"feature"`` or a factor's name.
    - ``network`` (MLP): an object with ``hidden``, the layers' widths, and ``family``, ``rate``,
      ``prior_scale``, ``y_mean`` and ``y_scale``.

    Labels are JSON strings, numbers or booleans. Any other label, such as a date, is held as its
    text.

    Versions 1 to 3 lack some of these fields, and are converted as they are read;
    ``bayesdrop/_builders/migrations.py`` says how. Their draws' calibration has no gain, so it is
    computed again when first needed.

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
