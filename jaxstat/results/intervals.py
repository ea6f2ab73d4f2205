"""Limits for the mean and for new observations, row by row."""

from collections.abc import Callable

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.new_rows import NewRows
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.memory import block_elements
from jaxstat.engine.predictor import centred_rows, whitened
from jaxstat.engine.withhold import withhold
from jaxstat.families import CustomFamily
from jaxstat.results.estimates import FitEstimates
from jaxstat.results.rows import finite_part


def _in_blocks(fit: FitEstimates, X: Array, of_rows: Callable[[slice], Array]) -> Array:
    """`of_rows` answers with the rows last."""
    if namespace(X, fit._solution.coef) is not np:
        return of_rows(slice(None))
    blocks = spans(X.shape[-2], 4 * block_elements() // fit._solution.coef.size) or [slice(0)]
    return np.concatenate(run_blocks(of_rows, blocks, "evaluating"), axis=-1)


def predictor_errors(fit: FitEstimates, X: Array) -> Array:
    """The standard error of the linear predictor at each row; NaN where there is none."""
    settings, xp = fit._static.settings, namespace(X, fit._solution.coef)

    def of_rows(at: slice) -> Array:
        rows = finite_part(xp.asarray(X[..., at, :], settings.dtype))[0]
        if fit._line is not None and xp is np and rows.ndim == 2:
            solution = fit._solution
            root = whitened(rows, fit._covariance_root[: len(fit.names)], solution.shift, settings.intercept).T
            estimate = fit._with_errors(np.zeros(len(rows)), root, lambda: (np.zeros(len(rows), bool), None))
            return fit._sandwiched(estimate).tested_se()
        return fit._combine(
            centred_rows(rows, xp.zeros(len(fit.names), settings.dtype), settings.intercept)
        ).tested_se()

    return _in_blocks(fit, X, of_rows)


def _joint_steps(fit: FitEstimates, X: Array, eta: Array) -> Array:
    """The changes in the predictor, and then in each extra, that together raise the mean by one standard error.

    With `V` their covariance and `g` the mean's gradient, they are `V g / sqrt(g' V g)`. Limits that move along them
    stay in the mean's range, and are the predictor's own limits if the extras do not move the mean.
    """
    settings, xp = fit._static.settings, namespace(X, eta, fit._solution.coef)
    p, k = len(fit.names), len(settings.family.extra)
    of_extras = fit._combine(np.eye(k, p + k, p, dtype=settings.dtype))

    def of_rows(at: slice) -> Array:
        rows = finite_part(xp.asarray(X[..., at, :], settings.dtype))[0]
        rows = centred_rows(rows, xp.zeros(p, settings.dtype), settings.intercept)
        of_eta = fit._combine(xp.concatenate([rows, xp.zeros((*rows.shape[:-1], k), rows.dtype)], -1))
        roots = [of_eta.root, *(of_extras.root[..., j, None, :] for j in range(k))]
        derivatives = fit._family.mean_derivatives(eta[..., at])
        slopes = (derivatives[1], *derivatives[3::2])
        of_mean = sum(slope[..., None] * root for slope, root in zip(slopes, roots, strict=True))
        weighted = of_mean if of_eta.meat is None else of_mean @ of_eta.meat
        variance = xp.vecdot(weighted, of_mean)
        return xp.stack([xp.vecdot(weighted, root) for root in roots]) / xp.sqrt(xp.where(variance > 0, variance, 1))

    return _in_blocks(fit, X, of_rows)


def row_limits(fit: FitEstimates, rows: NewRows, eta: Array, precision: Array, level: float, method: str) -> Array:
    """For the mean at predictors `eta`; or, given their `precision`, for new observations."""
    if rows.codes is not None:
        limits = np.full((len(eta), 2), np.nan, eta.dtype)
        order = np.argsort(rows.codes, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(rows.codes[order])) + 1):
            if len(own) and rows.codes[own[0]] >= 0:
                part, weights = NewRows(rows.X[own], None, None), None if precision is None else precision[own]
                limits[own] = row_limits(fit[rows.codes[own[0]]], part, eta[own], weights, level, method)
        return limits

    error, family = predictor_errors(fit, rows.X), fit._family
    xp = namespace(eta, error, precision, level)
    missing = ~xp.isfinite(eta + error) | (False if precision is None else ~(precision > 0))
    missing = missing | (family.room(eta) < 0)
    if (exact := fit._for_tests(fit._estimate).exact) is not None:
        missing = missing | exact[..., None]
    eta, error = xp.where(missing, family.harmless_eta, eta), xp.where(missing, 0, error)
    count, dimension = xp.maximum((~missing).sum(-1), 1), xp.maximum(fit.rank, 1)
    if precision is not None:
        error = xp.sqrt(error**2 + fit._scale[0][..., None] / xp.where(missing, 1, precision).astype(error.dtype))
        # Each new observation brings an error of its own, so that they span as many directions as there are of them.
        dimension = xp.maximum(dimension, count)
    multiple = fit._estimate.multiple(level, method, count, dimension)[..., None]
    if isinstance(family, CustomFamily) and family.extra:
        family.require("mean", "an interval")
        steps = multiple * xp.where(missing, 0, _joint_steps(fit, rows.X, eta))
        low, high = eta - steps[0], eta + steps[0]
        first, second = family.moved(-steps[1:]).mean_value(low), family.moved(steps[1:]).mean_value(high)
    else:
        low, high = (xp.clip(eta + side * multiple * error, *sorted(family.ends)) for side in (-1, 1))
        first, second = family.mean_value(low), family.mean_value(high)
    limits = xp.stack([xp.minimum(first, second), xp.maximum(first, second)], axis=-1)
    if not family.is_custom and family.link.name in ("inverse", "sqrt") and not family.is_bounded:
        # The mean has a pole, or its minimum, at zero.
        across = ((low < 0) & (high > 0))[..., None]
        beyond = np.array([-np.inf, np.inf]) if family.link.name == "inverse" else limits * np.array([0, 1])
        limits = xp.where(across, beyond, limits).astype(limits.dtype)
    return withhold(limits, missing[..., None])
