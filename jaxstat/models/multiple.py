"""`mlm`."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, every, fetch, is_traced, namespace
from jaxstat.data.arrays import align_batches, as_numbers
from jaxstat.data.input_labels import check_spelling
from jaxstat.data.inputs import Inputs, check_alignment, open_frame, read_inputs
from jaxstat.engine.blocks import host_arithmetic, run_blocks, spans
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.memory import block_elements
from jaxstat.engine.predictor import centred_sums, whitened
from jaxstat.engine.problem import Problem, Settings, clean_rows, design_row_sizes
from jaxstat.engine.products import long_product
from jaxstat.errors import DataError, FitWarning, Status
from jaxstat.families import get_family
from jaxstat.models.fitting import fit_model
from jaxstat.models.options import given, read_precision, read_stopping
from jaxstat.models.regression import callers_scope
from jaxstat.results.linear import LinearFit
from jaxstat.results.multiple import MultivariateFit, Responses
from jaxstat.results.rows import finite_part
from jaxstat.results.tables import status_counts


def mlm(
    design: Any,
    source: Any = None,
    /,
    *,
    data: Any = None,
    intercept: bool | None = None,
    weights: Any = None,
    freq: Any = None,
    dtype: Any = None,
) -> MultivariateFit:
    """Fit several responses on one design: `mlm("y1 + y2 ~ x", frame)`, or `mlm(X, Y)` with `Y (n, m)`.

    A row that lacks any response is dropped. Leading axes of `X`, `Y`, `weights` and `freq` are a batch.
    """
    scope = callers_scope(design)
    inputs, y, names = _read(design, source, data, intercept, given(weights=weights, freq=freq), scope)
    check_spelling(inputs, None, 2)
    dtype, form = read_precision(dtype, *inputs.given, source if not isinstance(design, str) else None)
    inputs = inputs._replace(problem=fetch(inputs.problem), given=())
    y = _with_shared_flaws(y, inputs.problem, names, dtype)
    labels = inputs.labels._replace(response=names[0], members=None)
    first = inputs._replace(problem=align_batches(inputs.problem._replace(y=y[..., 0, :])), labels=labels)
    fit = fit_model(
        LinearFit,
        Settings(get_family("gaussian"), labels.intercept, dtype, *read_stopping(None, 1, dtype)),
        first,
        None,
    )
    with host_arithmetic(), jax.default_matmul_precision("highest"):
        responses, exact = _fit_all(fit, y[None] if y.ndim <= fit._solution.coef.ndim else y)
        fit = _with_status(fit, responses.error, exact, names)
    # The responses are kept once, and are the result's own.
    fit = LinearFit(fit._static, (fit._solution, fit._arrays[1]._replace(y=responses.y[..., 0, :])))
    result = MultivariateFit(names, (fit, responses))
    return form.deliver(result)


def _read(
    design: Any, source: Any, data: Any, intercept: bool | None, options: dict[str, Any], scope: Any
) -> tuple[Inputs, Array, tuple[str, ...]]:
    """The input but for its response; the responses, `(..., m, n)`; and their names."""
    if isinstance(design, str):
        inputs = read_inputs(design, source, data, None, intercept, options, False, scope, several=True)
        y, labels = inputs.problem.y, inputs.labels
        return inputs, y.reshape(-1, y.shape[-1]), labels.members or (labels.response,)
    if source is None:
        raise DataError("the responses Y are missing")
    frame = open_frame(source)
    y = as_numbers(source, "Y") if frame is None else frame.matrix(frame.names).T
    y, rows = y[:, None] if y.ndim == 1 else y, open_frame(design)
    n = len(rows) if rows is not None else np.shape(design)[-min(2, np.ndim(design))]
    if y.ndim not in (2, 3) or y.shape[-2] != n or not y.size:
        fix = "; transpose it" if y.shape[-1:] == (n,) else ""
        raise DataError(
            f"Y has shape {y.shape}, but must have the design's {n} rows and a column for each response{fix}"
        )
    inputs = read_inputs(design, y[..., 0], data, None, intercept, options, False, scope)
    check_alignment(rows, {"X": None if rows is not None else design, "Y": source, **options})
    names = tuple(f"y{j}" for j in range(y.shape[-1])) if frame is None else tuple(frame.names)
    names = (str(source.name),) if frame is None and getattr(source, "name", None) else names
    return inputs, y.mT, names


def _with_shared_flaws(y: Array, problem: Problem, names: tuple[str, ...], dtype: np.dtype) -> Array:
    """A copy in which a row that is missing or infinite in one response is so in all."""
    xp = namespace(y, *problem)
    y = np.array(y, dtype, order="C") if xp is np else y.astype(dtype)
    if xp is np and every(np.isfinite(y)):
        return y
    if xp is np and y.ndim == 2 and problem.X.ndim == 2 and np.isinf(y).any():
        problem = problem._replace(y=np.where(np.isnan(y).any(0), np.nan, 0))
        used = clean_rows(problem, get_family("gaussian"), design_row_sizes(problem.X))[0].used
        for response, row in np.argwhere(np.isinf(y) & np.atleast_2d(used).all(0))[:1]:
            raise DataError(f"the response '{names[response]}' is infinite in row {row}")
    flaw = xp.where(xp.isnan(y).any(-2), xp.nan, xp.where(xp.isinf(y).any(-2), xp.inf, 0)).astype(dtype)
    return xp.where(flaw[..., None, :] == 0, y, flaw[..., None, :])


def _fit_all(fit: LinearFit, y: Array) -> tuple[Responses, Array]:
    """Project every response on the design that the first one's fit has whitened; and say which are fitted exactly."""
    settings = fit._static.settings

    def project(fit: LinearFit, y: Array) -> tuple[Array, ...]:
        solution, xp = fit._solution, namespace(fit._solution.coef, y)
        fitted = (solution.status < Status.NOT_CONVERGED.value)[..., None]
        weight = fit._over_rows(lambda at: at.rows.weight + 0 * at.eta, with_design=False) * fitted
        is_clean = xp is np and every(weight > 0)
        y, weight = y if is_clean else xp.where(xp.isfinite(y), y, 0), weight[..., None, :]

        def regress(coef: Array, data: Problem, at: slice) -> tuple[Array, Array]:
            """The step from `coef` in whitened coordinates, and the residuals' products before it."""
            X, residual = xp.asarray(data.X, settings.dtype), y[..., at] - level
            X = X if is_clean else finite_part(X)[0]
            if coef is not None:
                residual = residual - whitened(X, coef.mT, solution.shift, settings.intercept)
            weighted = residual * weight[..., at]
            step = centred_sums(weighted, X, solution.shift, settings.intercept) @ solution.root
            return step, long_product(weighted, residual)

        total, size = weight.sum(-1, keepdims=True), ((y * y) @ weight.mT)[..., 0]
        level = settings.intercept * (y @ weight.mT) / xp.where(total > 0, total, 1)
        coef = fit._sum_over_rows(partial(regress, None))[0] @ solution.root.mT
        step, error = fit._sum_over_rows(partial(regress, coef))
        coef = coef + step @ solution.root.mT
        coef, error = coef + level * (np.arange(coef.shape[-1]) == 0), error - step @ step.mT
        size = size + total[..., 0] * ((coef * solution.shift[..., None, :]) ** 2).sum(-1)
        return coef, error, xp.diagonal(error, axis1=-2, axis2=-1) <= (16 * np.finfo(y.dtype).eps) ** 2 * size

    if namespace(fit._solution.coef, y) is not np or fit._solution.status.ndim == 0:
        coef, error, exact = project(fit, y)
    else:
        blocks = spans(len(fit), 4 * block_elements() // (y.shape[-1] * (len(fit.names) + y.shape[-2])))
        parts = run_blocks(lambda at: project(fit[at], y[at] if len(y) > 1 else y), blocks, "fitting")
        coef, error, exact = map(np.concatenate, zip(*parts, strict=True))
    return Responses(y, coef, error), exact


def _with_status(fit: LinearFit, error: Array, exact: Array, names: tuple[str, ...]) -> LinearFit:
    """A singular residual covariance is an error in one fit, and makes a batch's member invalid."""
    solution, m = fit._solution, len(names)
    short = solution.nobs - fit.rank < m
    invalid = balanced_root(error, short | exact.any(-1))[2]
    if not is_traced(invalid) and invalid.ndim == 0 and invalid:
        if short:
            raise DataError(f"{m} responses need as many residual degrees of freedom, and the fit has {fit.df_resid}")
        j = next(j for j in range(m) if exact[j] or balanced_root(error[: j + 1, : j + 1])[2])
        others = "" if exact[j] else f" and of {', '.join(map(repr, names[:j]))}"
        raise DataError(f"the responses are collinear: '{names[j]}' is a linear function of the predictors{others}")
    status = namespace(invalid).where(invalid, Status.INVALID.value, solution.status).astype(solution.status.dtype)
    if not is_traced(invalid) and (status > solution.status).any():
        message = f"some members' responses are collinear or too many: {status_counts(status)}. See fit.status"
        warnings.warn(message, FitWarning, stacklevel=3)
    return LinearFit(fit._static, (solution._replace(status=status), fit._arrays[1]))
