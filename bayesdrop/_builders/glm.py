"""`GLM`: a generalised linear model with dropout on its features."""

from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import xarray as xr

from bayesdrop._builders import glm_draws, glm_predict
from bayesdrop._builders.base import prediction_tree
from bayesdrop._builders.cross_validation import choose_setting, read_rate, read_rate_or_cv
from bayesdrop._builders.data.reading import read_inputs, read_training
from bayesdrop._builders.data.values import Label
from bayesdrop._builders.glm_state import GLMState
from bayesdrop._builders.limits import check_classes, check_draws, check_size
from bayesdrop._graph.choices import EXPECTATIONS
from bayesdrop._graph.turns import own_turn
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.results import (
    Seed,
    as_generator,
    chain_count,
    check_choice,
    check_count,
)
from bayesdrop._regression.objective import Likelihood
from bayesdrop._regression.problem import FAMILIES, Setting, check_prior_scale
from bayesdrop._workflow.elpd import leave_one_out
from bayesdrop._workflow.rate_selection import RateSelection
from bayesdrop.exceptions import UnsupportedModelError, _warn

if TYPE_CHECKING:
    import pymc as pm

# Its own fits first, then the rest of `bd.sample`'s.
_METHODS = tuple(dict.fromkeys(("auto", "conjugate", "laplace", *METHODS)))


class GLM(GLMState):
    """A generalised linear model whose features are dropped at random.

    The test-stage predictor is ``intercept + X @ w``, in the units of the data.

    Parameters
    ----------
    X : array, sparse matrix, data frame or Dask collection
        Rows × features. A text or categorical column becomes one feature for each level, and
        they are dropped together.
    y : array-like
        One response for each row, paired by position.
    family : str
        ``"normal"``, ``"bernoulli"``, ``"binomial"``, ``"poisson"``, ``"negative_binomial"``,
        ``"gamma"``, ``"ordinal"`` or ``"categorical"``.
    rate : float or "cv"
        The probability of dropping a feature. ``"cv"`` chooses it by cross-validation, together
        with the prior's scale unless `prior_scale` is given.
    prior_scale : float, optional
        The prior sd of each ``w`` in the units of the data, times σ for the normal family. The
        default is weakly informative and gives the same predictions in any units.
    center : "median", "mean", None or array
        The value that a dropped feature takes. None is zero.
    trials : int or array-like, optional
        For the binomial family.
    offset : float or array-like, optional
        Added to the predictor, such as the log of an exposure.
    groups : array-like, optional
        One label for each row; adds a varying intercept.
    group_rate : float
        The probability of dropping a group's effect.
    n_jobs : int, optional
        How many cross-validation folds joblib fits at once.
    progressbar : bool
        Whether a long cross-validation shows its progress.

    Examples
    --------
    >>> import bayesdrop as bd
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> glm = bd.GLM(X[:400], y[:400])
    >>> idata = glm.fit(chains=2, random_seed=0)
    >>> glm.predict(idata, X[400:]).predictions["y"].shape
    (2, 1000, 42)
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        family: str = "normal",
        rate: float | str = "cv",
        prior_scale: float | None = None,
        center: Any = "median",
        trials: Any = None,
        offset: Any = None,
        groups: Any = None,
        group_rate: float = 0.0,
        n_jobs: int | None = None,
        progressbar: bool = True,
    ) -> None:
        check_choice("family", family, FAMILIES)
        fixed_rate = read_rate_or_cv(rate)
        self._prior_scale = check_prior_scale(prior_scale)
        self._group_rate = read_rate(group_rate, "group_rate")
        if self._group_rate and groups is None:
            raise ValueError("group_rate needs groups: one label for each row of X.")
        if family == "categorical" and not (offset is None and groups is None):
            raise ValueError(
                "family='categorical' takes no offset or groups: what is added to every class's "
                "predictor cancels. Put the groups in X as a categorical column."
            )
        self._family = family
        self._data = read_training(
            X,
            y,
            family,
            center,
            trials=trials,
            offset=offset,
            groups=groups,
            prior_scale=self._prior_scale,
        )
        self._selection = None
        check_classes(self._problem)
        if fixed_rate is None:
            linear = self._linear if family == "normal" else None
            self._setting, self._selection = choose_setting(self._flat, linear, n_jobs, progressbar)
        else:
            self._setting = Setting(fixed_rate, self._problem.default_scale)

    @property
    def rate(self) -> float:
        """The dropout rate in force."""
        return self._setting.rate

    @property
    def rate_selection(self) -> RateSelection | None:
        """The scores that chose the rate, with ``.table`` and ``.plot()``; None if it was given."""
        return self._selection

    @property
    def classes(self) -> list[Label] | None:
        """The label that each code of ``y`` stands for, in the families that have classes."""
        return None if self._classes is None else list(self._classes)

    @cached_property
    @own_turn()
    def model(self) -> "pm.Model":
        """The generative PyMC model."""
        from bayesdrop._builders.glm_model import build_model

        if not self._design.rows.in_memory:
            raise UnsupportedModelError(
                "A PyMC model would gather the Dask collection X. Use method='conjugate' or "
                "'laplace', without groups, or pass X.compute()."
            )
        model = build_model(
            self._problem, self._setting, self._coords, self._groups, self._group_rate
        )
        model._builder_mark = self._mark
        return model

    def fit(
        self,
        draws: int = 1000,
        *,
        method: str = "auto",
        chains: int | None = None,
        expectation: str = "auto",
        random_seed: Seed = None,
        progressbar: bool = True,
        **kwargs: Any,
    ) -> xr.DataTree:
        """Draw from the dropout posterior.

        Parameters
        ----------
        draws : int
            For each chain.
        method : str
            Any method of `bayesdrop.sample`, or ``"conjugate"``: independent, exact draws for
            the normal family without groups, which ``"auto"`` picks there. That and
            ``"laplace"`` (without groups) compile no graph and scale to large, sparse data.
        chains, expectation, random_seed, progressbar, **kwargs
            As for `bayesdrop.sample`.

        Returns
        -------
        xarray.DataTree
        """
        check_choice("method", method, _METHODS)
        check_choice("expectation", expectation, EXPECTATIONS)
        count = check_count("draws", draws) * chain_count(chains)
        dims = glm_draws.variable_dims(self._family, grouped=self._groups is not None)
        check_draws(count, dims, self._coords)
        direct = self._groups is None and expectation in ("auto", "exact", "gaussian")
        conjugate = direct and self._family == "normal"
        if method == "conjugate" and not conjugate:
            raise UnsupportedModelError(
                "method='conjugate' needs family='normal', no groups and an exact expectation. "
                "Use method='auto' or 'laplace'."
            )
        if method == "auto" and conjugate:
            method = "conjugate"
        if method == "conjugate" or (method == "laplace" and direct):
            _refuse_options(method, kwargs)
            return self._fit_directly(method, expectation, count, count // draws, random_seed)

        kwargs |= {"chains": chains, "random_seed": random_seed, "progressbar": progressbar}
        return self._sample(draws, method=method, expectation=expectation, **kwargs)

    def predict(
        self,
        idata: xr.DataTree,
        X: Any = None,
        *,
        groups: Any = None,
        trials: Any = None,
        offset: Any = None,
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
        groups, trials, offset : array-like, optional
            Needed with new rows if the model was built with them. The effect of a group that
            the model has not seen is drawn from the population.
        dropout : bool
            False predicts with the single test-stage model; True draws a mask for each draw.
        noise : "loo" or "posterior"
            A fitted σ absorbs the variance of dropout, which the test stage lacks. For the
            normal family with ``dropout=False``, ``"loo"`` rescales the spread of ``y`` to match
            the leave-one-out residuals. ``"posterior"`` uses σ as it is.
        random_seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.DataTree
            The group ``predictions``, or ``posterior_predictive`` without `X`. It holds ``y``
            and its mean ``mu``. Classes are coded by their place in `classes`; their
            probabilities are ``mu`` for the categorical family and ``p`` for the ordinal.
        """
        check_choice("noise", noise, ("loo", "posterior"))
        posterior, rng = self._own_posterior(idata), as_generator(random_seed)
        inputs = read_inputs(self._data, X, groups=groups, trials=trials, offset=offset)
        design, groups, trials, offset = inputs.design, inputs.groups, inputs.trials, inputs.offset
        variables = glm_draws.read_variables(posterior, self._family, self._coords)
        rows, draws = design.shape[0], len(variables["w"])
        check_size(
            f"{draws:,} predictions for each of {rows:,} rows",
            2 * draws * rows * max(self._problem.classes, 1),
            "Predict fewer rows at a time, or thin the draws: idata.isel(draw=slice(100)).",
        )
        h = glm_predict.feature_predictor(design, variables, self.rate * dropout, rng)
        h += 0.0 if offset is None else offset
        unseen: Any = 0.0
        if groups is not None:
            rate = self._group_rate * dropout
            seen, unseen = glm_predict.group_predictors(groups, variables, rate, rng)
            h += seen
        if self._family == "normal":
            factor = self._noise_factor(variables) if noise == "loo" and not dropout else 1.0
            values = glm_predict.normal_response(h, unseen, variables["sigma"], factor, rng)
        else:
            values = glm_predict.other_response(self._family, h + unseen, variables, trials, rng)
        return prediction_tree(
            posterior, values, new_rows=X is not None, classes=self._classes, index=inputs.index
        )

    def loo(self, idata: xr.DataTree) -> Any:
        """Leave-one-out cross-validation of the test-stage model, as `bayesdrop.loo`.

        Parameters
        ----------
        idata : xarray.DataTree
            The result of `fit`.

        Returns
        -------
        arviz.ELPDData
            Pointwise, with Pareto k; ``az.compare`` accepts it.
        """
        posterior = self._own_posterior(idata)
        variables = glm_draws.read_variables(posterior, self._family, self._coords)
        points, rows = glm_draws.as_points(self._flat, variables), len(self._y)
        check_size(
            f"Leave-one-out for {len(points):,} draws and {rows:,} rows",
            6 * len(points) * rows,
            "Thin the draws, or read the held-out scores in .rate_selection of rate='cv'.",
        )
        # A row is removed by the same factor that put it in.
        gaussian = posterior.attrs.get("expectation") == "gaussian"
        expected, test_stage = (
            prediction_tree(
                posterior,
                {"y": Likelihood(self._flat, rate, gaussian).pointwise(points)},
                new_rows=True,
            )["predictions"].to_dataset()["y"]
            for rate in (self.rate, None)
        )
        return leave_one_out(expected, test_stage)

    def __repr__(self) -> str:
        return f"GLM({', '.join(f'{name}={value!r}' for name, value in self._summary().items())})"

    def _repr_html_(self) -> str:
        summary = self._summary()
        if self._selection is not None:
            summary["rate"] = f"{self.rate:g}, chosen by cross-validation"
        rows = (f"<tr><th>{k}</th><td>{escape(str(v))}</td></tr>" for k, v in summary.items())
        return f"<table><caption>bayesdrop GLM</caption>{''.join(rows)}</table>"

    def _summary(self) -> dict[str, Any]:
        rows, features = self._design.shape
        summary = {"family": self._family, "rows": rows, "features": features, "rate": self.rate}
        if self._groups is not None:
            summary |= {"groups": len(self._group_labels), "group_rate": self._group_rate}
        return summary


def _refuse_options(method: str, options: dict[str, Any]) -> None:
    for name in (name for name, value in options.items() if value is not None and name != "quiet"):
        if name not in ("tune", "cores"):
            raise TypeError(
                f"A GLM's method={method!r} takes no option {name!r}. For the general methods "
                "and their options, call bd.sample(model=glm.model)."
            )
        _warn(f"`{name}` has no effect with method={method!r}, whose draws are independent.")
