"""`MLP`: a small network whose hidden units are dropped at random."""

from dataclasses import asdict
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse, special

from bayesdrop._builders import glm_predict
from bayesdrop._builders.base import Builder, State, flat_draws, posterior_of, prediction_tree
from bayesdrop._builders.cross_validation import read_rate
from bayesdrop._builders.data.reading import read_inputs, read_training
from bayesdrop._builders.data.values import Label, is_dask
from bayesdrop._builders.limits import check_draws, check_size
from bayesdrop._builders.mark import make_mark
from bayesdrop._builders.network import Draw, Network
from bayesdrop._families.likelihood import expected_loglik
from bayesdrop._graph.turns import own_turn
from bayesdrop._inference.results import Seed, as_generator, chain_count, check_choice, check_count
from bayesdrop._kernel.terms import Terms
from bayesdrop._regression.problem import check_prior_scale
from bayesdrop._workflow.elpd import leave_one_out
from bayesdrop.exceptions import ApproximationWarning, _warn

if TYPE_CHECKING:
    import pymc as pm

_MAX_TREEDEPTH = 8
_EARLY_LAYER_MASKS = 16
_ROWS_CHECKED = 20
_WORKING_COPIES = 50  # of the weights, which a sampler holds however few its draws


class MLP(Builder):
    """A network of tanh units with unit dropout.

    With one hidden layer the output is affine in the mask, so its expectation is exact. Deeper
    networks are sampled by the step, on fresh masks.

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
    ) -> None:
        check_choice("family", family, ("normal", "bernoulli"))
        widths = tuple(check_count("each of hidden", n) for n in np.atleast_1d(hidden).tolist())
        rate, scale = read_rate(rate), check_prior_scale(prior_scale)
        if not widths or scale is None:
            raise ValueError("MLP needs a width in `hidden`, such as (50,), and a `prior_scale`.")
        if is_dask(X):
            raise TypeError("MLP needs X in memory; pass X.compute().")
        self._family, self._data = family, read_training(X, y, family)
        rows, features = self._design.shape
        weights = sum(a * b for a, b in pairwise((features, *widths, 1)))
        check_size(
            f"Fitting a network of {weights:,} weights to {rows:,} rows",
            _WORKING_COPIES * weights + rows * sum(widths),
            "Use narrower layers in `hidden`.",
        )
        units = (self._y.mean(), self._y.std() or 1.0) if family == "normal" else (0, 1)
        self._network = Network(widths, family, rate, scale, float(units[0]), float(units[1]))

    @property
    def rate(self) -> float:
        """The dropout rate in force."""
        return self._network.rate

    @property
    def classes(self) -> list[Label] | None:
        """The labels that 0 and 1 stand for, in the Bernoulli family."""
        return None if self._classes is None else list(self._classes)

    @cached_property
    @own_turn()
    def model(self) -> "pm.Model":
        """The generative PyMC model."""
        model = self._network.model(self._inputs(None), self._y, self._features.names)
        model._builder_mark = self._mark
        return model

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
        coords = self._network.coords(self._features.names)
        check_draws(count, self._network.dims(), coords)
        if method == "auto" and self._is_sampled and kwargs.get("expectation", "auto") == "auto":
            method = "step"
        if method not in ("auto", "nuts", "step"):
            return self._sample(draws, method=method, **kwargs)
        check = kwargs.pop("compute_convergence_checks", True)
        options = {"max_treedepth": _MAX_TREEDEPTH, "compute_convergence_checks": False, **kwargs}
        idata = self._sample(draws, method=method, **options)
        if check:
            inputs = self._inputs(None)[:: max(1, len(self._y) // _ROWS_CHECKED)]
            fitted = {"predictions": self._predictor(inputs, self._draws(idata))}
            group = prediction_tree(posterior_of(idata), fitted, new_rows=True)["predictions"]
            tree = xr.DataTree.from_dict(
                {"posterior": group, "sample_stats": idata["sample_stats"]}
            )
            warn_if_unconverged(tree, list(fitted))
        return idata

    def predict(
        self,
        idata: xr.DataTree,
        X: Any = None,
        *,
        dropout: bool = False,
        noise: str = "loo",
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
        noise : {"loo", "posterior"}
            As for `GLM.predict`, with the leave-one-out residuals from importance sampling.
        random_seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.DataTree
            The group ``predictions``, or ``posterior_predictive`` without `X`. It holds ``y``
            and its mean ``mu``.
        """
        check_choice("noise", noise, ("loo", "posterior"))
        draws, rng = self._draws(idata), as_generator(random_seed)
        h = self._predictor(self._inputs(X), draws, rng if dropout else None)
        if self._family == "normal":
            sigma = np.array([draw["sigma"] for draw in draws])
            factor = self._noise_factor(draws, sigma) if noise == "loo" and not dropout else 1.0
            values = glm_predict.normal_response(h, 0.0, sigma, factor, rng)
        else:
            values = glm_predict.other_response(self._family, h, {}, None, rng)
        return prediction_tree(posterior_of(idata), values, new_rows=X is not None)

    def loo(self, idata: xr.DataTree) -> Any:
        """Leave-one-out cross-validation of the test-stage network, as `bayesdrop.loo`.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`.

        Returns
        -------
        arviz.ELPDData
        """
        draws = self._draws(idata)
        fitted = self._predictor(self._inputs(None), draws)
        plain = np.array([self._loglik(h, draw) for h, draw in zip(fitted, draws, strict=True)])
        if self._is_sampled:
            _warn(
                "A deep network has no exact expectation, so the leave-one-out weights average "
                f"its earlier layers over {_EARLY_LAYER_MASKS} fixed masks.",
                ApproximationWarning,
            )
        # A row is removed by the same factor that put it in.
        gaussian = idata["posterior"].attrs.get("expectation") == "gaussian"
        scores = {"expected": self._expected(draws, gaussian), "y": plain}
        group = prediction_tree(posterior_of(idata), scores, new_rows=True).predictions
        return leave_one_out(group["expected"], group["y"])

    def __repr__(self) -> str:
        rows, features = self._design.shape
        return (
            f"MLP(family={self._family!r}, rows={rows}, features={features}, "
            f"hidden={self._network.hidden}, rate={self.rate:g})"
        )

    @cached_property
    def _mark(self) -> str:  # type: ignore[override]
        settings = (self._family, self._network.hidden, self.rate, self._network.prior_scale)
        return make_mark((self._kind, self._features.names, *settings), self._design, [self._y])

    @property
    def _is_sampled(self) -> bool:
        return len(self._network.hidden) > 1 and self.rate > 0

    def _inputs(self, X: Any) -> Any:
        if is_dask(X):
            raise TypeError("MLP needs X in memory; pass X.compute().")
        return read_inputs(self._data, X).design.matrix() @ sparse.diags_array(
            1 / self._design.scale
        )

    def _draws(self, idata: xr.DataTree) -> list[Draw]:
        posterior, coords = self._own_posterior(idata), self._network.coords(self._features.names)
        stacked = {
            name: flat_draws(posterior, name, {dim: coords[dim] for dim in dims})
            for name, dims in self._network.dims().items()
        }
        return [dict(zip(stacked, one, strict=True)) for one in zip(*stacked.values(), strict=True)]

    def _predictor(self, inputs: Any, draws: list[Draw], rng: Any = None) -> NDArray:
        check_size(
            f"{len(draws):,} predictions for each of {inputs.shape[0]:,} rows",
            (4 * len(draws) + max(self._network.hidden)) * inputs.shape[0],
            "Use fewer rows at a time, or thin the draws: idata.isel(draw=slice(100)).",
        )
        return np.array([self._network.predictor(inputs, draw, rng) for draw in draws])

    def _loglik(
        self, h: NDArray, draw: Draw, terms: Terms | None = None, gaussian: bool = False
    ) -> NDArray:
        params = {"sigma": draw["sigma"]} if self._family == "normal" else {}
        w = self._network.y_scale * draw["w"]
        return expected_loglik(self._family, self._y, h, params, terms, w, gaussian=gaussian).rows

    def _expected(self, draws: list[Draw], gaussian: bool = False) -> NDArray:
        """Each row's expected log-likelihood, exact in the last layer's mask."""
        network, inputs = self._network, self._inputs(None)
        seeds = range(_EARLY_LAYER_MASKS if self._is_sampled else 1)
        total = np.zeros((len(draws), len(self._y)))
        for rows, draw in zip(total, draws, strict=True):
            for seed in seeds:
                units = network.last_layer(inputs, draw, np.random.default_rng(seed))
                rows += self._loglik(
                    network.output(units, draw), draw, Terms.build(units, self.rate), gaussian
                )
        return total / len(seeds)

    def _noise_factor(self, draws: list[Draw], sigma: NDArray) -> float:
        """The leave-one-out residuals' size, over the size that the model expects of them."""
        fitted = self._predictor(self._inputs(None), draws)
        # Truncated importance sampling (Ionides 2008), which needs no minimum of draws.
        weights = np.minimum(special.softmax(-self._expected(draws), axis=0), len(draws) ** -0.5)
        mean = np.average(fitted, 0, weights)
        variance = np.average((fitted - mean) ** 2 + sigma[:, None] ** 2, 0, weights)
        return float(np.sqrt(np.mean((self._y - mean) ** 2) / variance.mean()))

    def _state(self) -> State:
        return {"network": asdict(self._network)}, {}

    def _restore(self, settings: dict[str, Any], arrays: dict[str, NDArray]) -> None:
        saved = settings["network"]
        self._network = Network(**saved | {"hidden": tuple(saved["hidden"])})
