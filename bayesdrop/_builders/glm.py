"""`GLM`: a generalised linear model with dropout on its features."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._builders.base import Builder, by_chain
from bayesdrop._builders.data.reading import read_training
from bayesdrop._builders.limits import check_classes, check_draws, check_rows
from bayesdrop._builders.mark import ATTRIBUTE
from bayesdrop._builders.request import read_cv, read_request
from bayesdrop._builders.summary import as_html, as_text, describe
from bayesdrop._families.family import FAMILIES, coords_of
from bayesdrop._graph.choices import EXPECTATIONS
from bayesdrop._inference import results
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.results import Seed
from bayesdrop._numerics.arguments import check_choice
from bayesdrop._numerics.waiting import announcing
from bayesdrop._regression.design.row_blocks import LARGEST_FACTOR
from bayesdrop._regression.drawing.collapsed import draw_collapsed
from bayesdrop._regression.drawing.laplace_draws import laplace_draws
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.objective import Likelihood
from bayesdrop._regression.fitting.shrinkage import pose, shrinkage_of
from bayesdrop._regression.model.blocks import Predictor, Variables
from bayesdrop._regression.model.problem import Problem
from bayesdrop._regression.model.setting import Setting
from bayesdrop._regression.precision.grouped import Grouped
from bayesdrop._tuning.choose import choose
from bayesdrop._tuning.rate_selection import RateSelection
from bayesdrop.exceptions import (
    ApproximationWarning,
    ConvergenceWarning,
    UnsupportedModelError,
    _warn,
)

# Its own fits first, then the rest of `bd.sample`'s.
_METHODS = tuple(dict.fromkeys(("auto", "conjugate", "collapsed", "laplace", *METHODS)))


class GLM(Builder):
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
        ``"gamma"``, ``"exponential"``, ``"ordinal"``, ``"categorical"``, ``"student_t"``,
        ``"probit"``, ``"beta"`` or ``"zero_inflated_poisson"``.
    rate : float or "cv"
        The probability of dropping a feature. ``"cv"`` chooses it by cross-validation, together
        with the prior's scale unless `prior_scale` is given.
    rates : sequence of float, optional
        The rates that ``"cv"`` tries; by default ten, from 0 to 0.9.
    never_drop : sequence of str or int, optional
        The columns of X that keep rate 0 and the default prior, such as a treatment, by name or by
        position. A categorical column's name covers all its levels.
    prior : {"auto", "normal", "sparse"}
        ``"sparse"`` suits few true features among many: each ``w`` gets a prior sd of its own,
        fitted under a heavy-tailed law. ``"auto"`` is ``"normal"``, unless a search with no
        `prior_scale` finds the sparse prior clearly better.
    prior_scale : float, optional
        The prior sd of each ``w`` in the units of the data, times σ for the normal family. The
        default is weakly informative and follows the scale of each column.
    center : "median", "mean", None or array
        The value that a dropped feature takes. None is zero.
    missing : {"raise", "center"}
        With ``"center"``, a missing value in X or an unseen level takes its column's centre, as a
        dropped feature does, in training and in prediction.
    weights : array-like, optional
        Frequency weights: a row of weight k counts as k rows, and one of weight 0 is removed.
    trials : int or array-like, optional
        For the binomial family.
    offset : float or array-like, optional
        Added to the predictor, such as the log of an exposure.
    groups : array-like, dict or data frame, optional
        One label for each row adds a varying intercept: ``group_effect``, with its ``group_sd``.
        A dict of such labels, or a frame with several columns, adds ``{factor}_effect`` and
        ``{factor}_sd`` for each factor. Factors may be crossed or nested.
    group_rate : float, "cv" or dict
        The probability of dropping a group's effect. ``"cv"`` chooses it together with `rate`.
        A dict gives either of these by factor, and leaves the factors that it omits at 0.
    cv : splitter, iterable of (train, test) rows, int or str, optional
        Which rows a search holds out. ``"groups"`` holds out whole groups, in five folds, and so
        scores predictions for new groups; with several factors, give a factor's name. By default
        single rows are held out, which scores predictions for groups that have been seen.
    n_jobs : int, optional
        How many cross-validation folds joblib fits at once.
    progressbar : bool
        Whether a long cross-validation says that it is running.
    setting : Setting, optional
        Another model's `setting`, to fit its rates and prior with no search. It takes the place
        of `rate`, `rates`, `group_rate`, `prior` and `prior_scale`.

    Raises
    ------
    ValueError
        If y is missing or lies outside the family's support, if the arguments differ in their
        numbers of rows, or if columns of X cannot be read. The message lists all such columns.

    See Also
    --------
    MLP : A small network with the same methods.
    bayesdrop.Dropout : Dropout in a PyMC model of your own.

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

    _kind = "GLM"

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        family: str = "normal",
        rate: float | str = "cv",
        rates: Any = None,
        never_drop: Any = None,
        prior: str = "auto",
        prior_scale: float | None = None,
        center: Any = "median",
        missing: str = "raise",
        weights: Any = None,
        trials: Any = None,
        offset: Any = None,
        groups: Any = None,
        group_rate: Any = 0.0,
        cv: Any = None,
        n_jobs: int | None = None,
        progressbar: bool = True,
        setting: Setting | None = None,
    ) -> None:
        self._family = FAMILIES[check_choice("family", family, tuple(FAMILIES))]
        if self._family.per_class and not (offset is None and groups is None):
            raise ValueError(
                f"family={family!r} takes no offset or groups: what is added to every class's "
                "predictor cancels. Put the groups in X as a categorical column."
            )
        given = {"weights": weights, "trials": trials, "offset": offset, "groups": groups}
        given |= {"never_drop": never_drop, "missing": missing}
        self._data = data = read_training(X, y, self._family, center, **given)
        factors = [factor.name for factor in data.predictor.factors]
        request = read_request(setting, rate, rates, prior, prior_scale, group_rate, factors)
        if request.start.gain != 1:
            raise ValueError(
                "This setting has a gain, which a posterior cannot hold. Choose one with "
                "calibrate=False, or with a GLM."
            )
        folds = read_cv(cv, data, self._family.observed(data.response))
        self._problem = pose(self._family, data.response, data.predictor)
        check_classes(self._problem)
        with announcing(progressbar):
            self._setting, self._selections = choose(self._problem, request, folds, n_jobs)
        self._shrinkage = shrinkage_of(self._problem, self._setting)

    @property
    def setting(self) -> Setting:
        """The rates and the prior in force. Pass it as `setting` to repeat them with no search."""
        return self._setting

    @property
    def rate(self) -> float:
        """The dropout rate in force."""
        return self._setting.rate

    @property
    def prior(self) -> str:
        """The prior in force: ``"normal"`` or ``"sparse"``."""
        return self._setting.prior

    @property
    def rate_selection(self) -> RateSelection | None:
        """The scores that chose the rate, with ``.table`` and ``.plot()``; None if it was given."""
        return self._selections.get(None)

    @property
    def group_rate(self) -> float | dict[str, float]:
        """The group rate in force; with several factors, a dict of them."""
        rates = {f.name: self._setting.rate_of(f.name) for f in self._data.predictor.factors}
        return rates if len(rates) > 1 else sum(rates.values(), 0.0)

    @property
    def group_rate_selection(self) -> RateSelection | dict[str, RateSelection] | None:
        """As `rate_selection`, for the group rate; with several factors, a dict of those chosen."""
        names = [factor.name for factor in self._data.predictor.factors]
        chosen = {name: self._selections[name] for name in names if name in self._selections}
        return chosen.get(names[0]) if len(names) == 1 else chosen or None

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
            Any method of `bayesdrop.sample`, or one of two for the normal family, which ``"auto"``
            picks there: ``"conjugate"`` without groups, whose draws are exact and independent,
            and ``"collapsed"`` with groups, which is MCMC on their sds alone. Those two and
            ``"laplace"`` compile no graph, and scale to large, sparse data.
        chains, expectation, random_seed, progressbar, **kwargs
            As for `bayesdrop.sample`.

        Returns
        -------
        xarray.DataTree
            With the groups ``posterior`` and ``observed_data``.

        Raises
        ------
        UnsupportedModelError
            If the method or the expectation does not apply to this model.
        """
        check_choice("method", method, _METHODS)
        check_choice("expectation", expectation, EXPECTATIONS)
        count = results.check_count("draws", draws) * results.chain_count(chains)
        check_draws(count, self._shapes)
        closed = expectation in ("auto", "exact", "gaussian")
        if direct := _direct_method(self._problem, method, closed, kwargs):
            idata = self._fit_directly(direct, expectation, count, count // draws, random_seed)
            return _with_variables(idata, kwargs.get("var_names"))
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
        groups, trials, offset : optional
            Needed with new rows if the model was built with them. The effect of a group that
            the model has not seen is drawn from the population, once for all its rows. A row
            whose label is missing is a new group of its own.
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

        Raises
        ------
        ValueError
            If `idata` belongs to another model, or the new rows lack a column or an argument
            that the model was built with.
        """
        by_row = {"groups": groups, "trials": trials, "offset": offset}
        return self._predict(idata, X, dropout, noise, random_seed, **by_row)

    def __repr__(self) -> str:
        return f"GLM({', '.join(f'{name}={value!r}' for name, value in self._summary().items())})"

    def __str__(self) -> str:
        return as_text(describe(self._problem, self._data, self._setting, self._selections))

    def _repr_html_(self) -> str:
        return as_html(describe(self._problem, self._data, self._setting, self._selections))

    def _summary(self) -> dict[str, Any]:
        rows, features = self._data.predictor.features.design.shape
        summary: dict[str, Any] = {"family": self._family.name, "rows": rows, "features": features}
        summary["rate"] = self.rate
        if sizes := {factor.name: len(factor.labels) for factor in self._data.predictor.factors}:
            summary["groups"] = sizes if len(sizes) > 1 else sum(sizes.values())
            summary["group_rate"] = self.group_rate
        return summary

    _shapes = cached_property(lambda self: self._problem.shapes())

    def _defining(self) -> tuple[Any, ...]:
        return 1e3 * self._shrinkage.rates, np.log(self._shrinkage.prior_sd)

    @cached_property
    def _conjugate(self) -> Conjugate:
        return Conjugate(self._problem, self._shrinkage)

    def _build_model(self) -> Any:
        from bayesdrop._builders.glm_model import build_model

        return build_model(self._problem, self._shrinkage, self._data.positions)

    def _fit_directly(
        self, method: str, expectation: str, count: int, chains: int, seed: Seed
    ) -> xr.DataTree:
        problem, family, rng = self._problem, self._family, results.as_generator(seed)
        gaussian = expectation == "gaussian" and not family.conjugate
        if family.per_class and self._shrinkage.rates.any() and not gaussian:
            gaussian = True
            reason = f"The {family.name} likelihood of 'y' has no exact expectation"
            if expectation == "exact":
                raise UnsupportedModelError(f"{reason}. Use expectation='gaussian' or 'auto'.")
            _warn(
                f"{reason}, so Laplace's method used the Gaussian approximation. method='step' "
                "corrects it; expectation='gaussian' accepts it.",
                ApproximationWarning,
            )
        attrs: dict[str, Any] = {}
        if method == "laplace":
            draws, attrs = laplace_draws(problem, self._shrinkage, gaussian, count, rng)
        elif method == "conjugate":
            draws = self._conjugate.draw(count, rng)
        else:
            draws, accepted = draw_collapsed(problem, self._shrinkage, chains, count // chains, rng)
        idata = results.make_result(
            draws,
            chains=chains,
            method=method,
            expectation="gaussian" if gaussian else "exact",
            observed_data={"y": family.observed(problem.response)},
            dims={name: list(dims) for name, dims in self._shapes.items()} | {"y": ["obs"]},
            coords=coords_of(self._shapes) | dict[str, Any](obs=self._data.positions),
            attrs=attrs | {ATTRIBUTE: self._mark},
        )
        if method == "collapsed":
            # It cannot diverge, but programs that check a sampler's result look for that.
            stats = {"accepted": accepted, "diverging": np.zeros_like(accepted)}
            idata["sample_stats"] = by_chain(idata, {k: v.ravel() for k, v in stats.items()})
            _check_mixing(idata, [factor.sd for factor in problem.predictor.factors])
        return idata

    def _predict_h(
        self, predictor: Predictor, draws: Variables, dropout: bool, rng: np.random.Generator
    ) -> tuple[NDArray, Any]:
        rates = np.r_[0.0, self._shrinkage.rates] * dropout
        terms = (
            b.term(draws, rates[at], rng) for b, at in zip(predictor, predictor.places, strict=True)
        )
        h, unseen = next(terms)
        for fitted, new in terms:
            h += fitted
            unseen += new
        return h, unseen

    def _pointwise(self, draws: Variables, gaussian: bool) -> list[NDArray]:
        problem, rates = self._problem, self._shrinkage.rates
        check_rows(len(draws["w"]), problem.design.shape[0], 6)
        if self.prior == "sparse":
            _warn(
                "The sparse prior's scales were fitted to all the rows, including each one that is "
                "left out, so leave-one-out flatters this model. Judge it on held-out rows.",
                ApproximationWarning,
            )
        points = problem.as_points(draws)
        return [Likelihood(problem, each, gaussian).pointwise(points) for each in (rates, None)]

    def _noise_factor(self, draws: Variables) -> float:
        problem, sigma = self._problem, draws["sigma"]
        if scales := [np.mean(draws[f.sd] / sigma) for f in problem.predictor.factors]:
            fit = Conjugate(problem, problem.with_scales(self._shrinkage, scales))
        else:
            fit = self._conjugate
        return float(np.sqrt(self._setting.noise * fit.calibrated_variance() / np.mean(sigma**2)))

    def _contents(self) -> tuple[dict[str, Any], dict[str, NDArray]]:
        problem, end = self._problem, self._problem.predictor.places[0].stop
        tables = {name or "feature": s.table.reset_index() for name, s in self._selections.items()}
        settings = {"selections": {name: table.to_dict("list") for name, table in tables.items()}}
        # The file holds what the setting came to, so that no later release need work that out.
        widths = self._shrinkage.prior_sd / problem.default_sd(self._setting.prior_scale)
        arrays = {"widths": widths[:end], "rates": self._shrinkage.rates[: end - 1]}
        own = {"setting": asdict(self._setting), "default_scale": problem.scale}
        return settings | own, arrays | {"one_row": problem.one_row}

    def _restore(self, settings: dict[str, Any], arrays: dict[str, NDArray]) -> None:
        self._setting, data = Setting(**settings["setting"]), self._data
        own = data.predictor.design(), settings["default_scale"], arrays["one_row"]
        self._problem = Problem(self._family, data.response, data.predictor, *own)
        plain = Setting(
            group_rates=self._setting.group_rates, prior_scale=self._setting.prior_scale
        )
        self._shrinkage = rates, prior_sd = shrinkage_of(self._problem, plain)
        rates[: len(arrays["rates"])] = arrays["rates"]
        prior_sd[0] = self._problem.default_sd(None)[0]
        prior_sd[: len(arrays["widths"])] *= arrays["widths"]
        self._selections = {
            None if name == "feature" else name: RateSelection(
                pd.DataFrame(t).set_index(next(iter(t)))
            )
            for name, t in settings["selections"].items()
        }


def _direct_method(problem: Problem, method: str, closed: bool, options: dict[str, Any]) -> str:
    """The method that runs on arrays, or "" for one of `bd.sample`'s."""
    is_normal, grouped = problem.family.conjugate, bool(problem.predictor.factors)
    remaining = problem.design.shape[1] - len(problem.design.largest_factor)
    applies = {
        "conjugate": closed and is_normal and not grouped,
        "collapsed": closed and is_normal and problem.form is Grouped,
        "laplace": closed and not (grouped and is_normal),
    }
    needs = {
        "conjugate": "family='normal', no groups and an exact expectation",
        "collapsed": "family='normal', groups and an exact expectation; and, besides the largest "
        "factor, fewer coefficients than rows and than 4,000",
        "laplace": "fewer than 4,000 coefficients besides the largest factor's",
    }
    given = {name for name, value in options.items() if value is not None} - {"quiet", "var_names"}
    if grouped and method in ("auto", "laplace") and given - {"cores"}:
        return ""  # With groups, an option of one of the general methods asks for that method.
    if method == "auto":
        method = next((name for name in ("conjugate", "collapsed") if applies[name]), "")
        given -= {"cores"} if grouped else set()
    if method not in applies or (method == "laplace" and not applies[method]):
        return ""
    if not applies[method] or (method == "laplace" and grouped and remaining >= LARGEST_FACTOR):
        raise UnsupportedModelError(f"method={method!r} needs {needs[method]}. Use method='auto'.")
    for name in sorted(given):
        if name not in ("tune", "cores"):
            raise TypeError(
                f"A GLM's method={method!r} takes no option {name!r}. For the general methods "
                "and their options, call bd.sample(model=glm.model)."
            )
        _warn(f"`{name}` has no effect with method={method!r}, which is not tuned or parallel.")
    return method


def _with_variables(idata: xr.DataTree, names: Any) -> xr.DataTree:
    if names is not None:
        posterior = idata["posterior"].to_dataset()
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in posterior]:
            raise ValueError(f"var_names has {unknown}, but the variables are {list(posterior)}.")
        idata["posterior"] = posterior[names]
    return idata


def _check_mixing(idata: xr.DataTree, names: list[str]) -> None:
    from arviz_stats.base import array_stats

    for name in names if idata["posterior"].sizes["draw"] >= 100 else []:
        values = idata["posterior"][name].to_numpy()
        if (effective := float(array_stats.ess(values))) < values.size / 25:
            _warn(
                f"The chains may not have converged: {name!r} has {effective:.0f} effective draws "
                f"of {values.size}. Factors may be confounded; try method='nuts'.",
                ConvergenceWarning,
            )
