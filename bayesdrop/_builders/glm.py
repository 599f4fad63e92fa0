"""`GLM`: a generalised linear model with dropout on its features."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._builders.base import Builder, by_chain
from bayesdrop._builders.cross_validation import choose_rates, read_cv, read_group_rates
from bayesdrop._builders.data.reading import read_training
from bayesdrop._builders.data.settings import read_grid
from bayesdrop._builders.data.weights import kept_folds
from bayesdrop._builders.limits import check_draws, check_rows
from bayesdrop._builders.mark import ATTRIBUTE, make_mark
from bayesdrop._builders.summary import as_html, as_text, describe
from bayesdrop._families.family import FAMILIES, coords_of
from bayesdrop._graph.choices import EXPECTATIONS
from bayesdrop._inference import results
from bayesdrop._inference.methods import METHODS
from bayesdrop._inference.results import Seed
from bayesdrop._numerics.arguments import check_choice
from bayesdrop._numerics.folds import read_folds
from bayesdrop._regression.blocks import Predictor, Variables
from bayesdrop._regression.collapsed import draw_collapsed
from bayesdrop._regression.conjugate import Conjugate
from bayesdrop._regression.grouped import Grouped
from bayesdrop._regression.laplace import laplace_draws
from bayesdrop._regression.objective import Likelihood
from bayesdrop._regression.problem import Problem
from bayesdrop._workflow.rate_selection import RateSelection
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
        The columns of X that keep rate 0, such as a treatment, by name or by position. A
        categorical column's name covers all its levels.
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
        Whether a long cross-validation shows its progress.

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
    ) -> None:
        self._family = FAMILIES[check_choice("family", family, tuple(FAMILIES))]
        if self._family.per_class and not (offset is None and groups is None):
            raise ValueError(
                f"family={family!r} takes no offset or groups: what is added to every class's "
                "predictor cancels. Put the groups in X as a categorical column."
            )
        grid = read_grid(rates, rate)
        given = {"weights": weights, "trials": trials, "offset": offset, "groups": groups}
        given |= {"prior": prior, "never_drop": never_drop, "missing": missing}
        data = read_training(X, y, self._family, center, prior_scale, **given)
        self._problem = problem = Problem(self._family, data.response, data.predictor.design())
        by_block = [rate, *read_group_rates(group_rate, data.predictor.factors)]
        if data.kept is not None and _lists_rows(cv):
            cv = kept_folds(read_folds(cv, len(data.kept)), data.kept)
        folds = read_cv(cv, self._family.observed(data.response), data.predictor.factors)
        predictor, self._selections, *_ = choose_rates(
            problem, data.predictor, by_block, folds, n_jobs, progressbar, grid=grid
        )
        self._data = data._replace(predictor=predictor)

    @property
    def prior(self) -> str:
        """The prior in force: ``"normal"`` or ``"sparse"``."""
        return self._data.predictor.features.prior

    @property
    def rate_selection(self) -> RateSelection | None:
        """The scores that chose the rate, with ``.table`` and ``.plot()``; None if it was given."""
        return self._selections.get(self._data.predictor.features.name)

    @property
    def group_rate(self) -> float | dict[str, float]:
        """The group rate in force; with several factors, a dict of them."""
        rates = {factor.name: factor.rate for factor in self._data.predictor.factors}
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
        closed, grouped = expectation in ("auto", "exact", "gaussian"), self._data.predictor.factors
        conjugate = closed and self._family.conjugate and not grouped
        collapsed = closed and self._family.conjugate and self._problem.form is Grouped
        if method == "conjugate" and not conjugate:
            raise UnsupportedModelError(
                "method='conjugate' needs family='normal', no groups and an exact expectation. "
                "Use method='auto' or 'laplace'."
            )
        if method == "collapsed" and not collapsed:
            raise UnsupportedModelError(
                "method='collapsed' needs family='normal', groups and an exact expectation; and, "
                "besides the largest factor, fewer coefficients than rows and than 4,000. Use "
                "method='auto'."
            )
        # With groups, an option of one of the general methods asks for that method.
        plain = closed and self._problem.form is Grouped and set(kwargs) <= {"quiet", "cores"}
        if method == "auto" and (conjugate or (collapsed and plain)):
            method, kwargs = ("conjugate", kwargs) if conjugate else ("collapsed", {})
        by_arrays = plain and not self._family.conjugate if grouped else closed
        if method in ("conjugate", "collapsed") or (method == "laplace" and by_arrays):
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
        return as_text(describe(self._family, self._data, self._selections))

    def _repr_html_(self) -> str:
        return as_html(describe(self._family, self._data, self._selections))

    def _summary(self) -> dict[str, Any]:
        rows, features = self._data.predictor.features.design.shape
        summary: dict[str, Any] = {"family": self._family.name, "rows": rows, "features": features}
        summary["rate"] = self.rate
        if sizes := {factor.name: len(factor.labels) for factor in self._data.predictor.factors}:
            summary["groups"] = sizes if len(sizes) > 1 else sum(sizes.values())
            summary["group_rate"] = self.group_rate
        return summary

    _shapes = cached_property(lambda self: self._problem.shapes(self._data.predictor))
    _mark = cached_property(lambda self: make_mark(self._data, self._kind, self._family.name))

    @cached_property
    def _conjugate(self) -> Conjugate:
        return Conjugate(self._problem, self._data.predictor)

    def _build_model(self) -> Any:
        from bayesdrop._builders.glm_model import build_model

        return build_model(self._problem, self._data.predictor, self._data.positions)

    def _fit_directly(
        self, method: str, expectation: str, count: int, chains: int, seed: Seed
    ) -> xr.DataTree:
        problem, family, rng = self._problem, self._family, results.as_generator(seed)
        gaussian = expectation == "gaussian" and not family.conjugate
        if family.per_class and self._data.predictor.rates.any() and not gaussian:
            gaussian = True
            reason = f"The {family.name} likelihood of 'y' has no exact expectation"
            if expectation == "exact":
                raise UnsupportedModelError(f"{reason}. Use expectation='gaussian' or 'auto'.")
            _warn(
                f"{reason}, so Laplace's method used the Gaussian approximation. method='step' "
                "corrects it; expectation='gaussian' accepts it.",
                ApproximationWarning,
            )
        if method == "laplace":
            draws, attrs = laplace_draws(problem, self._data.predictor, gaussian, count, rng)
        elif method == "conjugate":
            draws, attrs = self._conjugate.draw(count, rng), {}
        else:
            predictor, attrs = self._data.predictor, {}
            draws, accepted = draw_collapsed(problem, predictor, chains, count // chains, rng)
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
            _check_mixing(idata, [factor.sd for factor in predictor.factors])
        return idata

    def _predict_h(self, predictor: Predictor, *how: Any) -> tuple[NDArray, Any]:
        h, unseen = predictor.features.term(*how)
        for fitted, new in (block.term(*how) for block in predictor[1:]):
            h += fitted
            unseen += new
        return h, unseen

    def _pointwise(self, draws: Variables, gaussian: bool) -> list[NDArray]:
        problem, predictor = self._problem, self._data.predictor
        check_rows(len(draws["w"]), problem.design.shape[0], 6)
        points = problem.as_points(predictor, draws)
        return [Likelihood(problem, r, gaussian).pointwise(points) for r in (predictor.rates, None)]

    def _noise_factor(self, draws: Variables) -> float:
        predictor, sigma = self._data.predictor, draws["sigma"]
        predictor = predictor.with_scales([np.mean(draws[f.sd] / sigma) for f in predictor.factors])
        fit = Conjugate(self._problem, predictor) if predictor.factors else self._conjugate
        return float(np.sqrt(fit.calibrated_variance() / np.mean(sigma**2)))

    def _settings(self) -> dict[str, Any]:
        tables = {name: each.table.reset_index() for name, each in self._selections.items()}
        return {"selections": {name: table.to_dict("list") for name, table in tables.items()}}

    def _restore(self, settings: dict[str, Any]) -> None:
        self._problem = Problem(self._family, self._data.response, self._data.predictor.design())
        self._selections = {
            name: RateSelection(pd.DataFrame(table).set_index(next(iter(table))))
            for name, table in settings["selections"].items()
        }


def _lists_rows(cv: Any) -> bool:
    """Whether its folds are fixed positions in X, as in scikit-learn's ``PredefinedSplit``."""
    return hasattr(cv, "test_fold") or (np.iterable(cv) and not hasattr(cv, "split"))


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


def _refuse_options(method: str, options: dict[str, Any]) -> None:
    for name in (name for name, value in options.items() if value is not None and name != "quiet"):
        if name not in ("tune", "cores"):
            raise TypeError(
                f"A GLM's method={method!r} takes no option {name!r}. For the general methods "
                "and their options, call bd.sample(model=glm.model)."
            )
        _warn(f"`{name}` has no effect with method={method!r}, which is not tuned or parallel.")
