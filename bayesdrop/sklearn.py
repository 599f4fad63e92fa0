"""scikit-learn estimators over the same numerics as `bayesdrop.GLM`. They do not import PyMC."""

import inspect
from dataclasses import replace
from typing import Any, Self

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special

from bayesdrop._builders.data.containers import as_array, is_categorical
from bayesdrop._builders.data.reading import gather, read_training
from bayesdrop._builders.data.survey import Survey
from bayesdrop._builders.data.table import Table
from bayesdrop._builders.data.values import as_vector, factorise, refuse_missing, warn_of_case
from bayesdrop._builders.data.weights import kept_folds, read_weights, warn_of_scale
from bayesdrop._builders.limits import check_classes
from bayesdrop._builders.request import read_request
from bayesdrop._families.family import FAMILIES
from bayesdrop._families.response import LOGIT
from bayesdrop._numerics.arguments import check_choice
from bayesdrop._numerics.extras import needs_extra
from bayesdrop._numerics.labels import as_pandas
from bayesdrop._regression.design.gaps import fill_gaps, find_gaps
from bayesdrop._regression.drawing.centring import centred
from bayesdrop._regression.fitting.averaging import averaged_log_odds
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.mode import fit_mode
from bayesdrop._regression.fitting.objective import LogPosterior
from bayesdrop._regression.fitting.shrinkage import pose, shrinkage_of
from bayesdrop._regression.model.problem import Problem, Shrinkage
from bayesdrop._regression.model.setting import Setting
from bayesdrop._routes.estimates import EstimatorRoute
from bayesdrop._tuning.choose import choose
from bayesdrop._tuning.folds import is_count, read_folds
from bayesdrop._tuning.rule import read_caution

with needs_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.metrics import accuracy_score
    from sklearn.utils import Tags
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        validate_data,
    )

__all__ = ["BayesianDropoutClassifier", "BayesianDropoutRegressor"]

_ARRAYS = {"accept_sparse": "csr", "dtype": (np.float64, np.float32), "ensure_all_finite": False}


class _Estimator(BaseEstimator):
    def __init__(
        self,
        rate: float | str = "cv",
        *,
        prior_scale: float | None = None,
        center: Any = "median",
        n_jobs: int | None = None,
        cv: Any = None,
        rates: Any = None,
        never_drop: Any = None,
        prior: str = "auto",
        missing: str = "raise",
        calibrate: bool | str = "auto",
        setting: Setting | None = None,
        caution: float = 0.0,
    ) -> None:
        self.rate = rate
        self.prior_scale = prior_scale
        self.center = center
        self.n_jobs = n_jobs
        self.cv = cv
        self.rates = rates
        self.never_drop = never_drop
        self.prior = prior
        self.missing = missing
        self.calibrate = calibrate
        self.setting = setting
        self.caution = caution

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing == "center"
        return tags

    def get_metadata_routing(self) -> MetadataRequest:
        """Unless told otherwise, `fit` asks for ``groups`` just if its `cv` uses them."""
        request = super().get_metadata_routing()
        if request.fit.requests.get("groups") is None:
            is_used = get_routing_for_object(self.cv).consumes("split", ["groups"])
            request.fit.add_request(param="groups", alias=bool(is_used))
        return request

    @property
    def coef_(self) -> NDArray:
        """One for each of `coef_names_`."""
        # scikit-learn's selectors take each entry for a column of X, and offer no hook to say
        # otherwise. Without `coef_` they use `feature_importances_`.
        frame: Any = inspect.currentframe()
        caller = frame.f_back.f_globals.get("__name__", "")
        if caller.startswith("sklearn.feature_selection") and self._encoding.levels:
            raise AttributeError(
                "coef_ has an entry for each level of a categorical column, so it cannot select "
                "columns. Use importance_getter='feature_importances_'."
            )
        return self._coef

    @coef_.setter
    def coef_(self, values: NDArray) -> None:
        self._coef = values

    @property
    def feature_importances_(self) -> NDArray:
        """For each column of X, its coefficient's size or the widest gap between its levels'."""
        coef, encoding = np.atleast_2d(self.coef_), self._encoding
        starts = np.searchsorted(encoding.entries, np.arange(len(encoding.columns)))
        high, low = (pick.reduceat(coef, starts, axis=1) for pick in (np.maximum, np.minimum))
        has_levels = [name in encoding.levels for name in encoding.columns]
        return np.where(has_levels, high - low, abs(high)).sum(axis=0)

    def _read_y(self, y: Any) -> NDArray:
        return validate_data(self, y=y, y_numeric=True)

    def _training_rows(
        self, X: Any, y: Any, sample_weight: Any, groups: Any
    ) -> tuple[Table, NDArray, NDArray, Any]:
        given = {"X": as_pandas(X), "y": y, "sample_weight": sample_weight, "groups": groups}
        X, y, sample_weight, groups = gather(given).values()
        if groups is not None and self.cv is None:
            raise ValueError("groups are for a splitter: set cv, as in cv=GroupKFold(5).")
        y = self._read_y(y)
        if _is_frame(X):
            table = _open_frame(validate_data(self, X, skip_check_array=True))
            table.named = hasattr(self, "feature_names_in_")
        else:
            table = Table(validate_data(self, X, **_ARRAYS))
        check_consistent_length(range(table.rows), y)
        if groups is not None:
            groups = factorise(as_vector(groups, "groups", len(y)), "groups")[0]
        weights = read_weights(sample_weight, len(y), "sample_weight")
        warn_of_scale(weights, "sample_weight")
        return table, y, weights, groups

    def _pose(
        self, table: Table, y: NDArray, weights: NDArray, groups: Any, family: str, stress: Any = 1
    ) -> tuple[Problem, Shrinkage, Any]:
        """The regression, with its setting chosen, and its folds. `stress` is as in `pose`."""
        caution = read_caution(self.caution, 0.0)
        request = read_request(
            self.setting, self.rate, self.rates, self.prior, self.prior_scale, caution
        )
        calibrate = self.calibrate
        if not isinstance(calibrate, bool | np.bool_):
            calibrate = check_choice("calibrate, unless True or False,", calibrate, ["auto"])
        if self.setting is None:
            calibrate = calibrate if request.grids or calibrate != "auto" else False
            request = request._replace(
                calibrate=calibrate, may_average=FAMILIES[family].link is LOGIT
            )
        elif calibrate not in ("auto", self.setting.gain != 1):
            raise ValueError(f"calibrate={calibrate} contradicts setting=, which holds the gain.")
        given = {
            "never_drop": self.never_drop,
            "missing": self.missing,
            "weights": weights * stress,
        }
        data = read_training(table, y, FAMILIES[family], self.center, **given)
        folds = self.cv
        if not (folds is None or (groups is None and is_count(folds, len(y)))):
            folds = kept_folds(read_folds(folds, len(y), y=y, groups=groups), data.kept)
        stress = np.broadcast_to(stress, len(y))[data.positions]
        problem = pose(FAMILIES[family], data.response, data.predictor, stress)
        check_classes(problem)
        self.setting_, selections = choose(problem, request, folds, self.n_jobs)
        self.rate_, self.prior_ = self.setting_.rate, self.setting_.prior
        self.gain_, self.rate_selection_ = self.setting_.gain, selections.get(None)
        self.coef_names_ = np.array(data.encoding.names, dtype=object)
        self._encoding, self._center = data.encoding, problem.design.center
        return problem, shrinkage_of(problem, self.setting_), folds

    def _has_stage(self, shrinkage: Shrinkage) -> bool:
        """Whether the test stage fits the gain, since the setting holds none."""
        return bool(self.calibrate) and self.setting_.gain == 1 and bool(shrinkage.rates.any())

    def _new_rows(self, X: Any) -> Any:
        """As a matrix of the features, with no gaps."""
        return self._filled(self._encoded(X))

    def _filled(self, X: Any) -> Any:
        encoding = self._encoding
        return fill_gaps(X, self._center, encoding.entries) if encoding.missing == "center" else X

    def _encoded(self, X: Any) -> Any:
        check_is_fitted(self)
        X, encoding = gather({"X": as_pandas(X), "its predictions": []})["X"], self._encoding
        if not _is_frame(X):
            how = {"skip_check_array": True} if encoding.levels else _ARRAYS
            table = Table(validate_data(self, X, reset=False, **how))
        else:
            if not (encoding.named and all(isinstance(name, str) for name in _names(X))):
                validate_data(self, X, reset=False, skip_check_array=True)
            table = _open_frame(X)
            table.named = all(isinstance(name, str) for name in _names(X))
        Survey(table, encoding).conclude()
        return encoding.encode(table)


class BayesianDropoutRegressor(RegressorMixin, _Estimator):
    """Linear regression with dropout, by its exact conjugate posterior.

    Parameters
    ----------
    rate : float or "cv"
        The probability of dropping a feature. ``"cv"`` chooses it by leave-one-out, together
        with the prior's scale unless `prior_scale` is given.
    prior_scale : float, optional
        The prior sd of each coefficient, as a multiple of σ. By default it follows each column's
        own scale.
    center : "median", "mean", None or array
        The value that a dropped feature takes. None is zero.
    n_jobs : int, optional
        How many folds of `cv` joblib fits at once.
    cv : splitter, iterable of (train, test) rows or int, optional
        Which rows the search holds out, in place of leave-one-out.
    rates : sequence of float, optional
        The rates that ``"cv"`` tries.
    never_drop : sequence of str or int, optional
        The columns of X that keep rate 0 and the default prior, by name or by position.
    prior : {"auto", "normal", "sparse"}
        ``"sparse"`` suits few true features among many. ``"auto"`` is ``"normal"``, unless a
        search with no `prior_scale` finds the sparse prior clearly better.
    missing : {"raise", "center"}
        With ``"center"``, a missing value or an unseen level takes its column's centre.
    calibrate : "auto" or bool
        Dropout shrinks the coefficients. ``"auto"`` undoes that as `bayesdrop.calibrated` does,
        unless a search finds that a plain multiple of the predictor clearly pays. True always
        fits such a multiple to held-out rows, at rate 0 too, and False fits neither.
    setting : Setting, optional
        Another fit's `setting_`, to repeat it with no search. It takes the place of `rate`,
        `rates`, `prior` and `prior_scale`.
    caution : float
        The search takes the setting nearest to the plain model, of those that score within so many
        standard errors of the best. Raise it to 2 if you read the coefficients.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The posterior mean, times `gain_`; or at a positive rate, the calibrated coefficients.
    intercept_ : float
    coef_names_ : ndarray of shape (n_features,)
        The feature that each coefficient belongs to. A text or categorical column has one for
        each level, named ``column[level]``.
    feature_importances_ : ndarray of shape (n_features_in_,)
        One for each column of X, for ``SelectFromModel``.
    gain_ : float
        1 if there is none.
    prior_ : str
        ``"normal"`` or ``"sparse"``.
    rate_ : float
    rate_selection_ : RateSelection or None
        With ``rate="cv"``, the score of every rate.
    setting_ : Setting
        All that was chosen.

    See Also
    --------
    bayesdrop.GLM : The same model, with draws from its posterior.

    Examples
    --------
    >>> from bayesdrop.sklearn import BayesianDropoutRegressor
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> mean, sd = BayesianDropoutRegressor().fit(X, y).predict(X[:3], return_std=True)
    >>> sd.shape
    (3,)
    """

    def fit(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: Any = None
    ) -> Self:
        """Fit the model. A row of weight k counts as k rows; `groups` go to the splitter `cv`."""
        table, y, weights, groups = self._training_rows(X, y, sample_weight, groups)
        problem, shrinkage, folds = self._pose(table, y.astype(float), weights, groups, "normal")
        fit, level = Conjugate(problem, shrinkage), problem.intercept_mean
        self._variance = fit.precision.predictor_variance()
        self._noise_variance = self.setting_.noise * fit.calibrated_variance()
        self._gap_variances = np.zeros(0)
        self.coef_ = self.gain_ * fit.mean[1:]
        self.intercept_ = float(
            level + self.gain_ * (fit.mean[0] - level) - problem.design.mean @ self.coef_
        )
        if self._has_stage(shrinkage) or (self.calibrate and self.missing == "center"):
            route = EstimatorRoute(problem, self.setting_, shrinkage, cv=folds)
            found = route.estimate(fit.mean, np.sqrt(self._noise_variance))
            self.coef_, self.intercept_ = found.coefficients[:, 0], float(found.intercepts[0])
            self.gain_, self._gap_variances = found.gain, found.gap_variances
            self._noise_variance *= found.variance
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, if asked, its sd, calibrated on leave-one-out residuals."""
        X = self._filled(encoded := self._encoded(X))
        mean = X @ self.coef_ + self.intercept_
        if not return_std:
            return mean
        variance = self._noise_variance * (1 + self._variance(X))
        gaps = find_gaps(encoded, self._encoding.entries) if self._gap_variances.size else None
        return mean, np.sqrt(variance if gaps is None else variance + gaps @ self._gap_variances)


class BayesianDropoutClassifier(ClassifierMixin, _Estimator):
    """Logistic regression with dropout, by Laplace's approximation.

    With two classes the expectation over masks is exact. With more, all but each row's two
    largest terms are taken as normal, as no exact form is known.

    Two classes' probabilities are averaged over the posterior, unless the setting holds a gain,
    or the search finds the mode better, as it is for separable classes.

    Parameters
    ----------
    rate : float or "cv"
        The probability of dropping a feature. ``"cv"`` chooses it by stratified folds, together
        with the prior's scale unless `prior_scale` is given.
    prior_scale : float, optional
        The prior sd of each coefficient. By default it follows each column's own scale.
    center : "median", "mean", None or array
        The value that a dropped feature takes. None is zero.
    n_jobs : int, optional
        How many folds joblib fits at once.
    cv : splitter, iterable of (train, test) rows or int, optional
        Which rows the search holds out, in place of its stratified folds.
    rates : sequence of float, optional
        The rates that ``"cv"`` tries.
    never_drop : sequence of str or int, optional
        The columns of X that keep rate 0 and the default prior, by name or by position.
    prior : {"auto", "normal", "sparse"}
        ``"sparse"`` suits few true features among many. ``"auto"`` is ``"normal"``, unless a
        search with no `prior_scale` finds the sparse prior clearly better.
    missing : {"raise", "center"}
        With ``"center"``, a missing value or an unseen level takes its column's centre.
    calibrate : "auto" or bool
        Dropout shrinks the coefficients. ``"auto"`` undoes that as `bayesdrop.calibrated` does,
        unless a search finds that a plain multiple of the predictor clearly pays. True always
        fits such a multiple to held-out rows, at rate 0 too, and False fits neither.
    setting : Setting, optional
        Another fit's `setting_`, to repeat it with no search. It takes the place of `rate`,
        `rates`, `prior` and `prior_scale`.
    class_weight : dict or "balanced", optional
        Multiplies each row's weight, as in scikit-learn, after the search has split the rows.
    caution : float
        The search takes the setting nearest to the plain model, of those that score within so many
        standard errors of the best. Raise it to 2 if you read the coefficients.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Every class in ``y``. One whose rows all have weight 0 gets probability 0.
    coef_ : ndarray of shape (1, n_features), or (n_classes, n_features) for more than two
        The posterior mode, times `gain_`; or at a positive rate, the calibrated coefficients.
    intercept_ : ndarray of shape (1,) or (n_classes,)
    expectation_ : str
        ``"exact"``, or ``"gaussian"`` where more than two classes need that approximation.
    coef_names_ : ndarray of shape (n_features,)
        The feature that each coefficient belongs to. A text or categorical column has one for
        each level, named ``column[level]``.
    feature_importances_ : ndarray of shape (n_features_in_,)
        One for each column of X, for ``SelectFromModel``.
    gain_ : float
        1 if there is none.
    prior_ : str
        ``"normal"`` or ``"sparse"``.
    rate_ : float
    rate_selection_ : RateSelection or None
        With ``rate="cv"``, the score of every rate.
    setting_ : Setting
        All that was chosen.

    See Also
    --------
    bayesdrop.GLM : The same model, with draws from its posterior.

    References
    ----------
    MacKay (1992), The evidence framework applied to classification networks.

    Examples
    --------
    >>> from bayesdrop.sklearn import BayesianDropoutClassifier
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> BayesianDropoutClassifier(rate=0.1).fit(X, y).predict_proba(X[:3]).shape
    (3, 2)
    """

    def __init__(
        self,
        rate: float | str = "cv",
        *,
        prior_scale: float | None = None,
        center: Any = "median",
        n_jobs: int | None = None,
        cv: Any = None,
        rates: Any = None,
        never_drop: Any = None,
        prior: str = "auto",
        missing: str = "raise",
        calibrate: bool | str = "auto",
        setting: Setting | None = None,
        class_weight: Any = None,
        caution: float = 0.0,
    ) -> None:
        shared = {"prior_scale": prior_scale, "center": center, "n_jobs": n_jobs, "cv": cv}
        shared |= {"rates": rates, "never_drop": never_drop, "prior": prior, "missing": missing}
        super().__init__(rate, **shared, calibrate=calibrate, setting=setting, caution=caution)
        self.class_weight = class_weight

    def fit(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: Any = None
    ) -> Self:
        """Fit the model. A row of weight k counts as k rows; `groups` go to the splitter `cv`."""
        table, codes, weights, groups = self._training_rows(X, y, sample_weight, groups)
        with np.errstate(divide="ignore"):  # A class may have no weight to balance.
            by_class = compute_class_weight(
                self.class_weight,
                classes=self.classes_,
                y=self.classes_[codes],
                sample_weight=weights,
            )
        stress = read_weights(np.where(weights > 0, by_class[codes], 0), len(codes), "class_weight")
        weighted = np.unique(codes[stress > 0])
        count = len(weighted)
        if count < 2:
            raise ValueError(
                "y needs two classes or more with weight, but has one class: "
                f"{self.classes_[weighted[0]]}."
            )
        family = "bernoulli" if count == 2 else "categorical"
        problem, shrinkage, folds = self._pose(table, codes, weights, groups, family, stress)
        order, width = np.zeros(1, int), problem.design.shape[1]
        if count > 2:  # The rule for their expectation sees the order of the classes.
            order, response = _class_ranks(problem), problem.response
            y = order[response.y.astype(int)].astype(float)
            problem = replace(problem, response=replace(response, y=y))
        density = LogPosterior(problem, shrinkage)
        mode = fit_mode(density)
        theta = density.likelihood.split(self.gain_ * mode.point)[0][:, order]
        self.coef_ = theta[1:].T.copy()
        self.intercept_ = theta[0] - self.coef_ @ problem.design.mean
        is_averaged = count == 2 and self.setting_.averaged
        self._variance, self._variance_factor, centre = None, 1.0, mode
        if is_averaged:
            density, centre = centred(density, mode)
            self._variance = density.precision(centre.at).predictor_variance()
        step = self.gain_ * (centre.point - mode.point)
        if self._has_stage(shrinkage):
            route = EstimatorRoute(
                problem,
                self.setting_,
                shrinkage,
                is_averaged=is_averaged,
                cv=folds,
                whole_fit=(density.likelihood, centre.point),
            )
            found, step = route.estimate(centre.point), 0 * step
            self.coef_, self.intercept_ = found.coefficients.T[order], found.intercepts[order]
            self.gain_, self._variance_factor = found.gain, found.variance
        if count < len(self.classes_):
            # A class without weight has probability 0; the first of two others is the baseline.
            coef, intercept = self.coef_, self.intercept_
            self.coef_ = np.zeros((len(self.classes_), width))
            self.intercept_ = np.full(len(self.classes_), -np.inf)
            self.intercept_[weighted] = 0.0
            fitted = weighted[-len(coef) :]
            self.coef_[fitted], self.intercept_[fitted] = coef, intercept
        self.expectation_ = "gaussian" if count > 2 and shrinkage.rates.any() else "exact"
        self._centring = np.zeros((width + 1, len(self.coef_)))
        if is_averaged:
            step[0] -= step[1:] @ problem.design.mean
            self._centring[:, weighted[1] if len(self.classes_) > 2 else 0] = step
        return self

    def _read_y(self, y: Any) -> NDArray:
        """Each row's place in `classes_`."""
        exact = as_array(y)  # scikit-learn would turn nullable integers into floats.
        values = validate_data(self, y=exact if exact.dtype.kind in "iu" else y)
        check_classification_targets(values)
        codes, labels = factorise(values, "y")
        refuse_missing("y", int(np.sum(codes < 0)))
        if not is_categorical(y):
            warn_of_case(labels, "y")
        # Metrics compare labels as they are typed, so each class keeps its commonest spelling.
        _, first, counts = np.unique(values, return_index=True, return_counts=True)
        rows = first[np.argsort(-counts, kind="stable")]
        self.classes_, order = np.unique(
            values[rows[np.unique(codes[rows], return_index=True)[1]]], return_inverse=True
        )
        return order[codes]

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of rows whose class is predicted, with `y` read as `fit` reads it."""
        predicted = self.predict(X)
        known = factorise(self.classes_, "y")[1]
        found, wanted = (
            factorise(as_vector(labels, "y", len(predicted)), "y", known)[0]
            for labels in (predicted, y)
        )
        return accuracy_score(wanted, found, sample_weight=sample_weight)

    def decision_function(self, X: Any) -> NDArray:
        """The log odds of the second class; with more classes, each one's predictor."""
        X = self._new_rows(X)
        scores = self._predictor(X)
        if self._variance is not None:
            scores = averaged_log_odds(scores, self._variance_factor * self._variance(X)[:, None])
        return scores if len(self.classes_) > 2 else scores[:, 0]

    def predict_log_proba(self, X: Any) -> NDArray:
        """The log of `predict_proba`."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return special.log_expit(np.column_stack([-scores, scores]))
        return special.log_softmax(scores, axis=1)

    def predict_proba(self, X: Any) -> NDArray:
        """The probability of each of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> NDArray:
        """The most probable class."""
        h = self._predictor(self._new_rows(X))  # Averaging changes no sign.
        return self.classes_[h.argmax(axis=1) if h.shape[1] > 1 else (h[:, 0] > 0).astype(int)]

    def _predictor(self, X: Any) -> NDArray:
        """At the centre of the normal, if probabilities are averaged over it; else at the mode."""
        return X @ (self.coef_.T + self._centring[1:]) + self.intercept_ + self._centring[0]


def _class_ranks(problem: Problem) -> NDArray:
    """An order for the classes by their rows alone, and not by their labels."""
    design, response = problem.design, problem.response
    sums = design.tdot(np.eye(problem.outputs)[response.y.astype(int)] * response.weights[:, None])
    return np.sum((sums / np.r_[1.0, design.scale][:, None]) ** 2, axis=0).argsort().argsort()


def _is_frame(X: Any) -> bool:
    return nw.dependencies.is_into_dataframe(X)


def _names(frame: Any) -> list[Any]:
    return nw.from_native(frame, eager_only=True).columns


def _open_frame(frame: Any) -> Table:
    """A frame of sparse columns stays sparse."""
    kinds = list(frame.dtypes) if isinstance(frame, pd.DataFrame) else []
    if not (kinds and all(isinstance(k, pd.SparseDtype) and k.fill_value == 0 for k in kinds)):
        return Table(frame)
    table = Table(check_array(frame, **_ARRAYS))
    table.names = list(map(str, frame.columns))
    return table
