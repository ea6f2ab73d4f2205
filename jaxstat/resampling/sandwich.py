"""The sandwich errors of the t limits that a wild or clustered bootstrap must match."""

import numpy as np

from jaxstat.errors import Status
from jaxstat.resampling.rows import Resampled, RowsNeeded
from jaxstat.resampling.statistic import Evaluator, as_floats
from jaxstat.results.fit import Fit
from jaxstat.results.model import ModelFit

_DOUBLE_STEP, _SINGLE_STEP = 1e-3, 0.1
"""Of central differences, in standard errors."""
_FAINT = 0.01
"""An entry that the coefficients move by less than this share of its draws' spread does not rest on them."""
_UNSEEN = 0.05
"""The share of an entry's variance, by the model, that may come from units whose own effects no draw shows."""


def with_sandwich(fit: ModelFit, sandwich: str | None, cluster: np.ndarray | None) -> ModelFit:
    model = fit._static._replace(sandwich=sandwich)
    model = model._replace(constants=None) if isinstance(fit, Fit) else model
    return type(fit)(model, (fit._solution, fit._data._replace(cluster=cluster)))


def errors_of_statistic(fit: ModelFit, robust: ModelFit, evaluate: Evaluator, draws: np.ndarray) -> np.ndarray | None:
    """By the delta method, on the sandwich of `robust`. NaN where that supports no test, and 0 where it says nothing.

    The slopes are differences, since a statistic need not be traceable. One that reads each row's values is more than a
    function of the coefficients, and gets None.
    """
    whole, single = robust._estimate, fit.coef.dtype == np.float32
    if fit.status > Status.RANK_DEFICIENT or len(fit.names) > len(draws):
        return None
    field = "coef" if isinstance(fit, Fit) else "point"
    centre = getattr(fit._solution, field)
    axes = robust._covariance_root[: len(centre)] if isinstance(robust, Fit) else robust._solution.root
    error = np.sqrt(whole.meat.diagonal().max(initial=0))
    step = (_SINGLE_STEP if single else _DOUBLE_STEP) * error
    if not step > 0:
        return None

    def moved_by(change: np.ndarray) -> np.ndarray:
        solution = fit._solution._replace(**{field: (centre + change).astype(centre.dtype)})
        moved = type(fit)(fit._static, (solution, fit._data))
        if fit._static.sandwich:
            # Away from the maximum the scores would give other errors, which no replicate has.
            vars(moved)["_meat"] = fit._meat
        return as_floats(evaluate.statistic(Resampled(moved))).ravel()

    try:
        slopes = np.stack([moved_by(step * axis) - moved_by(-step * axis) for axis in axes.T], -1) / (2 * step)
    except RowsNeeded:
        return None
    slopes = np.where(np.isfinite(slopes).all(-1, keepdims=True), slopes, 0).astype(centre.dtype)
    linear = whole._replace(value=evaluate.estimate.ravel(), root=slopes, no_value=None, fill=None, no_error=None)
    errors = linear._replace(blind=None).tested_se()
    if whole.blind is not None:
        errors[np.vecdot(slopes @ whole.blind, slopes) > _UNSEEN * np.vecdot(slopes, slopes)] = np.nan
    reach = np.linalg.norm(slopes, axis=-1) * error
    spread = np.where(np.isfinite(draws), abs(draws - evaluate.estimate), 0).mean(0).ravel()
    return np.where(reach > _FAINT * spread, errors, 0).reshape(evaluate.estimate.shape)
