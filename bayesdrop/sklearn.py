"""scikit-learn estimators over the same numerics as `bayesdrop.GLM`. They do not import PyMC."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from bayesdrop._builders.cross_validation import choose_rates
from bayesdrop._builders.data.encoding import Encoding, canonical_csr
from bayesdrop._builders.data.reading import feature_block, gather
from bayesdrop._builders.data.scales import check_response
from bayesdrop._families.family import FAMILIES
from bayesdrop._families.response import Response
from bayesdrop._numerics.folds import Fold, read_folds
from bayesdrop._regression.blocks import Predictor
from bayesdrop._regression.conjugate import Conjugate
from bayesdrop._regression.design import Design
from bayesdrop._regression.mode import fit_mode
from bayesdrop._regression.objective import LogPosterior
from bayesdrop._regression.precision import Curvature, Tall
from bayesdrop._regression.problem import Problem
from bayesdrop._regression.rows import LARGEST_FACTOR

__all__ = ["BayesianDropoutClassifier", "BayesianDropoutRegressor"]

_ARRAYS: dict[str, Any] = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}


class _Estimator(BaseEstimator):
    def __init__(
        self,
        rate: float | str = "cv",
        *,
        prior_scale: float | None = None,
        center: Any = "median",
        n_jobs: int | None = None,
        cv: Any = None,
    ) -> None:
        self.rate = rate
        self.prior_scale = prior_scale
        self.center = center
        self.n_jobs = n_jobs
        self.cv = cv

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _pose(
        self, X: Any, y: NDArray, weights: NDArray, folds: Any, name: str, classes: Any = None
    ) -> tuple[Problem, Predictor]:
        """The regression in the family `name`, and its predictor at the rate in force."""
        X, family = _canonical(X), FAMILIES[name]
        names = list(getattr(self, "feature_names_in_", range(X.shape[1])))
        center = Encoding(list(map(str, names)), {}, True).by_name(self.center)
        design = Design.build(X, center, weights=weights)
        predictor = Predictor([feature_block(design, X, names, family, self.prior_scale)])
        response = Response(y.astype(float), weights, np.zeros(len(y)), None, classes)
        check_response(family, response)
        problem = Problem(family, response, design)
        predictor, chosen = choose_rates(problem, predictor, [self.rate], folds, self.n_jobs, False)
        self.rate_, self.rate_selection_ = (
            predictor.features.rate,
            next(iter(chosen.values()), None),
        )
        return problem, predictor

    def _weighted_rows(
        self, X: Any, y: Any, sample_weight: Any, groups: Any
    ) -> tuple[Any, Any, Any, Any]:
        """X, y, weights and folds without the rows of weight zero, which must not move a centre."""
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        if groups is not None and self.cv is None:
            raise ValueError("groups are for a splitter: set cv, as in cv=GroupKFold(5).")
        folds = None if self.cv is None else read_folds(self.cv, len(y), y=y, groups=groups)
        if (kept := weights > 0).all():
            return X, y, weights, folds
        if folds:
            places = np.cumsum(kept) - 1
            folds = [Fold(*(places[rows[kept[rows]]] for rows in fold)) for fold in folds]
            if not (folds := [fold for fold in folds if min(map(len, fold))]):
                raise ValueError("No fold of `cv` has weight in both its train and its test rows.")
        return X[kept], y[kept], weights[kept], folds

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        X = gather({"X": X, "its predictions": []})["X"]
        return _canonical(validate_data(self, X, reset=False, **_ARRAYS))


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

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The posterior mean.
    intercept_ : float
    rate_ : float
    rate_selection_ : RateSelection or None
        With ``rate="cv"``, the score of every rate.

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
        given = {"X": X, "y": y, "sample_weight": sample_weight, "groups": groups}
        X, y, sample_weight, groups = gather(given).values()
        X, y = validate_data(self, X, y, y_numeric=True, **_ARRAYS)
        problem, predictor = self._pose(*self._weighted_rows(X, y, sample_weight, groups), "normal")
        fit = Conjugate(problem, predictor)
        self.coef_ = fit.mean[1:]
        self.intercept_ = float(fit.mean[0] - problem.design.mean @ self.coef_)
        self._noise_variance = fit.calibrated_variance()
        self._variance = fit.precision.predictor_variance()
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, if asked, its sd, calibrated on leave-one-out residuals."""
        X = self._new_rows(X)
        mean = X @ self.coef_ + self.intercept_
        if not return_std:
            return mean
        return mean, np.sqrt(self._noise_variance * (1 + self._variance(X)))


class BayesianDropoutClassifier(ClassifierMixin, _Estimator):
    """Logistic regression with dropout, by Laplace's approximation.

    With two classes the expectation over masks is exact. With more, each row's predictors are
    taken as jointly normal over the masks, as no exact form is known.

    Probabilities are averaged over the posterior for two classes and no more columns than rows.
    Otherwise they are those of the mode, which predicts better than a wide Laplace Gaussian.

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

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Every class in ``y``. One whose rows all have weight 0 gets probability 0.
    coef_ : ndarray of shape (1, n_features), or (n_classes, n_features) for more than two
        The posterior mode.
    intercept_ : ndarray of shape (1,) or (n_classes,)
    expectation_ : str
        ``"exact"``, or ``"gaussian"`` where more than two classes need that approximation.
    rate_ : float
    rate_selection_ : RateSelection or None
        With ``rate="cv"``, the score of every rate.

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

    def fit(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: Any = None
    ) -> Self:
        """Fit the model. A row of weight k counts as k rows; `groups` go to the splitter `cv`."""
        given = {"X": X, "y": y, "sample_weight": sample_weight, "groups": groups}
        X, y, sample_weight, groups = gather(given).values()
        X, y = validate_data(self, X, y, **_ARRAYS)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        X, codes, weights, folds = self._weighted_rows(X, codes, sample_weight, groups)
        weighted, codes = np.unique(codes, return_inverse=True)
        count = len(weighted)
        if count < 2:
            raise ValueError(
                "y needs two classes or more with weight, but has one class: "
                f"{self.classes_[weighted[0]]}."
            )
        family = "bernoulli" if count == 2 else "categorical"
        problem, predictor = self._pose(X, codes, weights, folds, family, list(weighted))
        density = LogPosterior(problem, predictor)
        mode = fit_mode(density)
        theta, _ = density.likelihood.split(mode.point)
        self.coef_ = theta[1:].T.copy()
        self.intercept_ = theta[0] - self.coef_ @ problem.design.mean
        if count < len(self.classes_):
            # A class without weight has probability 0; the first of two others is the baseline.
            coef, intercept = self.coef_, self.intercept_
            self.coef_ = np.zeros((len(self.classes_), X.shape[1]))
            self.intercept_ = np.full(len(self.classes_), -np.inf)
            self.intercept_[weighted] = 0.0
            fitted = weighted[-len(coef) :]
            self.coef_[fitted], self.intercept_[fitted] = coef, intercept
        self.expectation_ = "gaussian" if count > 2 and self.rate_ else "exact"
        self._variance = None
        if count == 2 and X.shape[1] <= min(weights.sum(), LARGEST_FACTOR - 1):
            curvature = Curvature(problem.design, np.maximum(mode.at.curvature[:, 0], 0.0))
            self._variance = Tall(curvature, density.odds, density.prior_sd).predictor_variance()
        return self

    def decision_function(self, X: Any) -> NDArray:
        """The log odds of the second class; with more classes, each one's predictor."""
        X = self._new_rows(X)
        scores = X @ self.coef_.T + self.intercept_
        if self._variance is not None:
            # MacKay's probit approximation to the mean of a logistic under a normal.
            scores /= np.sqrt(1 + np.pi / 8 * self._variance(X))[:, None]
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
        scores = self.decision_function(X)
        return self.classes_[
            (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        ]


def _canonical(X: Any) -> Any:
    return canonical_csr(X) if sparse.issparse(X) else X
