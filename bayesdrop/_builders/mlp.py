"""`MLP`: a small network whose hidden units are dropped at random."""

from dataclasses import asdict
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders.base import Builder, by_chain
from bayesdrop._builders.data.containers import is_dask
from bayesdrop._builders.data.reading import read_training
from bayesdrop._builders.limits import check_draws, check_rows, check_size
from bayesdrop._builders.network import Draw, Network
from bayesdrop._families.family import FAMILIES
from bayesdrop._families.likelihood import expected_loglik
from bayesdrop._graph.turns import own_turn
from bayesdrop._inference.results import Seed, chain_count
from bayesdrop._kernel.laws import read_rate
from bayesdrop._kernel.terms import Terms
from bayesdrop._numerics.arguments import check_choice, check_count
from bayesdrop._regression.model.blocks import Predictor, Variables
from bayesdrop._regression.model.setting import read_positive
from bayesdrop._stage.calibration import Calibration, gain_factor
from bayesdrop.exceptions import ApproximationWarning, _warn

_MAX_TREEDEPTH = 8
_EARLY_LAYER_MASKS = 16
_ROWS_CHECKED = 20
_WORKING_COPIES = 50  # of the weights, which a sampler holds however few its draws


class MLP(Builder):
    """A network of tanh units with unit dropout.

    With one hidden layer the output is affine in the mask, so its expectation is exact. Deeper
    networks are sampled by the step, on fresh masks.

    Layer k has the weights ``w_k`` and biases ``b_k``. The output has ``w`` and ``intercept``, in
    sds of y for the normal family, whose ``sigma`` is in the units of y.

    Parameters
    ----------
    X : array, sparse matrix or data frame
        Rows × features, as for `GLM`. They are centred and scaled inside the model.
    y : array-like
        One response for each row, paired by position.
    hidden : tuple of int
        The width of each hidden layer.
    family : {"normal", "bernoulli"}
    rate : float
        The probability of dropping a hidden unit.
    prior_scale : float
        A hidden unit's weights have the prior sd ``prior_scale / sqrt(number of inputs)``, and
        the output's have twice that.
    missing : {"raise", "center"}
        With ``"center"``, a missing value or an unseen level takes its column's median, or its
        commonest level.

    Raises
    ------
    TypeError
        If X is a Dask collection.

    See Also
    --------
    GLM : A linear predictor, with more families and a built-in choice of rate.
    bayesdrop.select_rate : Choosing a network's rate.

    Examples
    --------
    >>> import bayesdrop as bd, numpy as np
    >>> x = np.linspace(-2, 2, 50)[:, None]
    >>> mlp = bd.MLP(x, np.sin(2 * x), hidden=(10,), rate=0.05)
    >>> bd.average_masks(mlp.model).expectations
    {'y': 'exact'}
    """

    _kind = "MLP"

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        hidden: Any = (50,),
        family: str = "normal",
        rate: float = 0.05,
        prior_scale: float = 2.0,
        missing: str = "raise",
    ) -> None:
        self._family = FAMILIES[check_choice("family", family, ("normal", "bernoulli"))]
        widths = tuple(check_count("each of hidden", n) for n in np.atleast_1d(hidden).tolist())
        rate, scale = read_rate(rate), read_positive(prior_scale, "prior_scale")
        if not widths:
            raise ValueError("MLP needs a width in `hidden`, such as (50,).")
        self._data = read_training(_in_memory(X), y, self._family, missing=missing)
        y, (rows, features) = self._data.response.y, self._data.predictor.features.design.shape
        weights = sum(a * b for a, b in pairwise((features, *widths, 1)))
        check_size(
            f"Fitting a network of {weights:,} weights to {rows:,} rows",
            _WORKING_COPIES * weights + rows * sum(widths),
            "Use narrower layers in `hidden`.",
        )
        units = (y.mean(), y.std() or 1.0) if self._family.link.in_units_of_y else (0, 1)
        self._network = Network(widths, family, rate, scale, float(units[0]), float(units[1]))

    @property
    def rate(self) -> float:
        """The dropout rate in force."""
        return self._network.rate

    def fit(self, draws: int = 1000, *, method: str = "auto", **kwargs: Any) -> xr.DataTree:
        """Draw from the dropout posterior, as `bayesdrop.sample` does.

        Units can swap places and signs, so R-hat of a weight means nothing, and the chains are
        compared by their predictions instead. ``max_treedepth`` is 8 by default.

        Parameters
        ----------
        draws : int
            For each chain.
        method : str
            Any method of `bayesdrop.sample`.
        **kwargs
            Passed to `bayesdrop.sample`.

        Returns
        -------
        xarray.DataTree
        """
        from bayesdrop._inference.mcmc import warn_if_unconverged

        count = check_count("draws", draws) * chain_count(kwargs.get("chains"))
        check_draws(count, self._shapes)
        if method == "auto" and self._is_sampled and kwargs.get("expectation", "auto") == "auto":
            method = "step"
        if method not in ("auto", "nuts", "step"):
            return self._sample(draws, method=method, **kwargs)
        check = kwargs.pop("compute_convergence_checks", True)
        options = {"max_treedepth": _MAX_TREEDEPTH, "compute_convergence_checks": False, **kwargs}
        idata = self._sample(draws, method=method, **options)
        if check:
            inputs = _inputs(self._data.predictor)
            inputs = inputs[:: max(1, inputs.shape[0] // _ROWS_CHECKED)]
            fitted = by_chain(idata, {"predictions": self._forward(inputs, self._draws(idata))})
            groups = {"posterior": fitted, "sample_stats": idata["sample_stats"]}
            warn_if_unconverged(xr.DataTree.from_dict(groups), ["predictions"])
        return idata

    def predict(
        self,
        idata: xr.DataTree,
        X: Any = None,
        *,
        dropout: bool = False,
        noise: str = "loo",
        extend_inferencedata: bool = False,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """Draw responses for new rows, or for the training rows.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`.
        X : array, sparse matrix or data frame, optional
            New rows. A frame's columns are matched by name.
        dropout : bool
            False predicts with the single test-stage network; True draws masks for each draw.
        noise, extend_inferencedata
            As for `GLM.predict`.
        random_seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.DataTree
            As from `GLM.predict`, with ``y`` and its mean ``mu``.
        """
        return self._predict(
            idata, _in_memory(X), dropout, noise, extend_inferencedata, random_seed
        )

    def score(self, idata: xr.DataTree, X: Any, y: Any, *, noise: str = "loo") -> Any:
        """Score the predictions for rows that the fit never saw, as `GLM.score` does.

        Parameters
        ----------
        idata, X, noise
            As in `predict`.
        y : array-like
            The response of each row.

        Returns
        -------
        arviz.ELPDData
        """
        return self._score(idata, _in_memory(X), y, None, noise, 0)

    def __repr__(self) -> str:
        rows, features = self._data.predictor.features.design.shape
        return (
            f"MLP(family={self._family.name!r}, rows={rows}, features={features}, "
            f"hidden={self._network.hidden}, rate={self.rate:g})"
        )

    _shapes = cached_property(lambda self: self._network.shapes(self._data.encoding.names))
    _is_sampled = property(lambda self: len(self._network.hidden) > 1 and self.rate > 0)

    def _defining(self) -> tuple[Any, ...]:
        return self._network.hidden, self.rate, self._network.prior_scale

    def _build_model(self) -> Any:
        data = self._data
        return self._network.model(_inputs(data.predictor), data.response.y, self._shapes, data.obs)

    @own_turn()
    def _sample(self, draws: int, **options: Any) -> xr.DataTree:
        from bayesdrop._workflow.sample import sample

        return sample(draws, model=self.model, **options)

    @own_turn()
    def _calibrate(self, idata: xr.DataTree) -> Calibration:
        from bayesdrop._workflow.model_calibration import find_calibration

        return find_calibration(idata, self.model)

    def _gained(self, draws: Variables, calibration: Calibration) -> Variables:
        """A layer's gain multiplies the weights that read it."""
        layers, gained = len(self._network.hidden), dict(draws)
        for k in range(1, layers + 1):
            name = "w" if k == layers else f"w_{k + 1}"
            gain = calibration.gains.get(f"h_{k}_tilde", 0.0)
            gained[name] = draws[name] * gain_factor(gain, self.rate)
        return gained

    def _predict_h(
        self, predictor: Predictor, draws: Variables, dropout: bool, rng: Any
    ) -> NDArray:
        return self._forward(_inputs(predictor), draws, rng if dropout else None)

    def _forward(self, inputs: Any, draws: Variables, rng: Any = None) -> NDArray:
        check_rows(
            len(draws["w"]), inputs.shape[0], 4 + max(self._network.hidden) / len(draws["w"])
        )
        return np.array([self._network.predictor(inputs, draw, rng) for draw in _each(draws)])

    def _expected(self, draws: Variables, gaussian: bool) -> NDArray:
        """Exact in the last layer's mask."""
        if self._is_sampled:
            _warn(
                "A deep network has no exact expectation, so the leave-one-out weights average "
                f"its earlier layers over {_EARLY_LAYER_MASKS} fixed masks.",
                ApproximationWarning,
            )
        network, inputs = self._network, _inputs(self._data.predictor)
        at = partial(expected_loglik, self._family, self._data.response.y, gaussian=gaussian)
        seeds = range(_EARLY_LAYER_MASKS if self._is_sampled else 1)
        total = np.zeros((len(draws["w"]), inputs.shape[0]))
        for rows, draw in zip(total, _each(draws), strict=True):
            for seed in seeds:
                units = network.last_layer(inputs, draw, np.random.default_rng(seed))
                terms, w = Terms.build(units, self.rate), network.y_scale * draw["w"]
                rows += at(network.output(units, draw), self._responses.params(draw), terms, w).rows
        return total / len(seeds)

    def _contents(self) -> tuple[dict[str, Any], dict[str, NDArray]]:
        return {"network": asdict(self._network)}, {}

    def _restore(self, settings: dict[str, Any], arrays: dict[str, NDArray]) -> None:
        saved = settings["network"]
        self._network = Network(**saved | {"hidden": tuple(saved["hidden"])})


def _in_memory(X: Any) -> Any:
    if is_dask(X):
        raise TypeError("MLP needs X in memory; pass X.compute().")
    return X


def _inputs(predictor: Predictor) -> Any:
    design = predictor.features.design
    return design.matrix() @ sparse.diags_array(1 / design.scale)


def _each(draws: Variables) -> list[Draw]:
    return [dict(zip(draws, one, strict=True)) for one in zip(*draws.values(), strict=True)]
