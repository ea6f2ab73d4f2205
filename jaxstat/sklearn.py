"""scikit-learn estimators over jaxstat's fits. After `fit`, each has the jaxstat result as `fit_`."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxstat.data.kept import COPY_MAX_BYTES
from jaxstat.data.limits import check_design_size
from jaxstat.data.spelling import sorted_labels
from jaxstat.engine.tall import TALL_ELEMENTS
from jaxstat.errors import DataError, FitWarning, Status
from jaxstat.families import get_family
from jaxstat.models.regression import glm, lm, quantreg
from jaxstat.multivariate.discriminant import lda, qda
from jaxstat.multivariate.rules import decide, read_costs, read_priors

__all__ = [
    "GLMRegressor",
    "LinearDiscriminantAnalysis",
    "LinearRegression",
    "LogisticRegression",
    "QuadraticDiscriminantAnalysis",
    "QuantileRegressor",
]


class _Estimator(BaseEstimator):
    def _training(self, X: Any, y: Any, **checks: Any) -> tuple[Any, np.ndarray]:
        """As a frame, which names the coefficients and compiles nothing for a new shape; nor does a tall array."""
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2, accept_sparse="csr", **checks)
        if isinstance(X, np.ndarray) and X.size > TALL_ELEMENTS and not hasattr(self, "feature_names_in_"):
            return X.copy("K") if X.nbytes > COPY_MAX_BYTES else X, y
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(X.shape[1])])
        return pd.DataFrame(_dense(X), columns=names, copy=False), y

    def _labelled(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        X, y = self._training(X, y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise DataError("y has only one class")
        return X, self.classes_.searchsorted(y)

    def _rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return _dense(validate_data(self, X, dtype=np.float64, accept_sparse="csr", reset=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _keep(self, fit: Any) -> tuple[float, np.ndarray]:
        """The intercept and the slopes. An aliased column counts as zero, so that every row has a prediction."""
        self.fit_, has_intercept = fit, len(fit.names) > self.n_features_in_
        coef = np.where(np.isnan(fit.coef), 0.0, fit.coef)
        return float(coef[0]) * has_intercept, coef[int(has_intercept) :]


def _dense(X: Any) -> np.ndarray:
    if isinstance(X, np.ndarray):
        return X
    check_design_size(X.shape[0], {"X": X.shape[1]})
    return X.toarray()


def _weights(sample_weight: Any) -> Any:
    """scikit-learn pairs rows by position, whatever their index."""
    weights = None if sample_weight is None else np.asarray(sample_weight, np.float64)
    if weights is not None and (weights.ndim > 1 or np.isnan(weights).any() or not weights.any()):
        raise DataError("sample_weight must have one number for each row, and not all weights can be zero")
    return weights


class _Regressor(RegressorMixin, _Estimator):
    def _model(self, X: Any, y: np.ndarray, weights: Any) -> Any:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` is the model's `weights`."""
        self.intercept_, self.coef_ = self._keep(
            self._model(*self._training(X, y, y_numeric=True), _weights(sample_weight))
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._rows(X) @ self.coef_ + self.intercept_


class LinearRegression(_Regressor):
    """`jaxstat.lm`."""

    def __init__(self, *, fit_intercept: bool = True, cov: str = "observed") -> None:
        self.fit_intercept, self.cov = fit_intercept, cov

    def _model(self, X: Any, y: np.ndarray, weights: Any) -> Any:
        return lm(X, y, intercept=self.fit_intercept, cov=self.cov, weights=weights)


class QuantileRegressor(_Regressor):
    """`jaxstat.quantreg`."""

    def __init__(self, *, quantile: float = 0.5, fit_intercept: bool = True) -> None:
        self.quantile, self.fit_intercept = quantile, fit_intercept

    def _model(self, X: Any, y: np.ndarray, weights: Any) -> Any:
        return quantreg(X, y, quantile=float(self.quantile), intercept=self.fit_intercept, weights=weights)


class GLMRegressor(_Regressor):
    """`jaxstat.glm`, with any family. It predicts the mean."""

    def __init__(
        self,
        *,
        family: Any = "gaussian",
        link: str | None = None,
        ridge: float | None = None,
        theta: float | None = None,
        fit_intercept: bool = True,
        cov: str = "observed",
    ) -> None:
        self.family, self.link, self.ridge, self.theta = family, link, ridge, theta
        self.fit_intercept, self.cov = fit_intercept, cov

    def _model(self, X: Any, y: np.ndarray, weights: Any) -> Any:
        options = self.get_params(deep=False)
        return glm(X, y, intercept=options.pop("fit_intercept"), weights=weights, **options)

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        if self.fit_.status == Status.SEPARATED:
            return self.fit_.predict(rows)
        return self.fit_._family.mean_value(rows @ self.coef_ + self.intercept_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = isinstance(self.family, str) and get_family(self.family).means[0] == 0
        return tags


class LogisticRegression(ClassifierMixin, _Estimator):
    """`jaxstat.glm` for two classes, with no penalty unless one is given.

    Separated classes have no finite fit, and by default then get Firth's, with a warning.
    """

    def __init__(
        self, *, ridge: float | None = None, firth: bool = False, fit_intercept: bool = True, cov: str = "observed"
    ) -> None:
        self.ridge, self.firth, self.fit_intercept, self.cov = ridge, firth, fit_intercept, cov

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, codes = self._labelled(X, y)
        if len(self.classes_) > 2:
            raise DataError("Only binary classification is supported; wrap this in OneVsRestClassifier")
        options = {
            "family": "binomial",
            "intercept": self.fit_intercept,
            "cov": self.cov,
            "weights": _weights(sample_weight),
        }
        fit = glm(X, codes, ridge=self.ridge or None, firth=self.firth, **options)
        if fit.status == Status.SEPARATED:
            warnings.warn("the classes are separated, so Firth's penalty is used", FitWarning, 2)
            fit = glm(X, codes, firth=True, **options)
        intercept, slopes = self._keep(fit)
        self.intercept_, self.coef_ = np.array([intercept]), slopes[None]
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        return self._rows(X) @ self.coef_[0] + self.intercept_[0]

    def predict_proba(self, X: Any) -> np.ndarray:
        eta = self.decision_function(X)
        return np.stack([self.fit_._family.mean_value(side) for side in (-eta, eta)], 1)

    def predict(self, X: Any) -> np.ndarray:
        second = self.decision_function(X) > 0
        return self.classes_[second.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class _Discriminant(ClassifierMixin, _Estimator):
    _analyse: Any

    def __init__(self, *, priors: Any = None, costs: Any = None) -> None:
        self.priors, self.costs = priors, costs

    def fit(self, X: Any, y: Any) -> Self:
        X, codes = self._labelled(X, y)
        classes, dtype = self.classes_.tolist(), np.dtype(float)
        priors = None if self.priors is None else read_priors(self.priors, classes, dtype)
        # scikit-learn keeps apart the spellings that jaxstat would take for one class, and has its own order.
        are_distinct = len(sorted_labels(classes)) == len(classes)
        labels = pd.Categorical.from_codes(codes, classes) if are_distinct else codes
        self.fit_ = type(self)._analyse(X, labels, priors=priors, costs=read_costs(self.costs, classes, dtype))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.posterior(rows)

    def predict(self, X: Any) -> np.ndarray:
        """The class of least expected cost."""
        codes = decide(self.predict_proba(X), self.fit_.costs)
        return self.classes_[codes]


class LinearDiscriminantAnalysis(_Discriminant):
    """`jaxstat.lda`. `priors` and `costs` follow `classes_`."""

    _analyse = lda


class QuadraticDiscriminantAnalysis(_Discriminant):
    """`jaxstat.qda`. `priors` and `costs` follow `classes_`."""

    _analyse = qda
