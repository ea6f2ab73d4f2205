"""`mlm`."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.arrays import align_batches, as_numbers
from jaxstat.data.inputs import Inputs, check_alignment, open_frame, read_inputs
from jaxstat.engine.blocks import host_arithmetic, run_blocks, spans
from jaxstat.engine.hosts import fetch
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.memory import block_elements
from jaxstat.engine.predictor import centred_rows
from jaxstat.engine.problem import Problem, Settings, clean_rows, design_row_sizes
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
    dtype, form = read_precision(dtype, *inputs.given, source if not isinstance(design, str) else None)
    inputs = inputs._replace(problem=fetch(inputs.problem), given=())
    y, xp = y.astype(dtype), namespace(y, *inputs.problem)
    if xp is np and y.ndim == 2 and inputs.problem.X.ndim == 2 and np.isinf(y).any():
        problem = inputs.problem._replace(y=np.where(np.isnan(y).any(0), np.nan, 0))
        used = clean_rows(problem, get_family("gaussian"), design_row_sizes(problem.X))[0].weight > 0
        for response, row in np.argwhere(np.isinf(y) & np.atleast_2d(used).all(0))[:1]:
            raise DataError(f"the response '{names[response]}' is infinite in row {row}")
    with np.errstate(invalid="ignore"):
        flaw = xp.where(xp.isnan(y).any(-2), xp.nan, xp.where(xp.isinf(y).any(-2), xp.inf, 0)).astype(dtype)
    y = xp.where(flaw[..., None, :] == 0, y, flaw[..., None, :])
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


def _fit_all(fit: LinearFit, y: Array) -> tuple[Responses, Array]:
    """Project every response on the design that the first one's fit has whitened; and say which are fitted exactly."""
    settings = fit._static.settings

    def project(fit: LinearFit, y: Array) -> tuple[Array, ...]:
        solution, xp = fit._solution, namespace(fit._solution.coef, y)

        def rows(data: Problem, at: slice) -> tuple[Array, Array, Array]:
            data = jax.tree.map(xp.asarray, data).astype(settings.dtype)
            X, sizes = finite_part(data.X)
            weight = (
                clean_rows(data, settings.family, sizes)[0].weight * (solution.status < Status.NOT_CONVERGED)[..., None]
            )
            own = y[..., at]
            return X, weight[..., None, :], xp.where(xp.isfinite(own) & xp.isfinite(sizes)[..., None, :], own, 0)

        def sums(data: Problem, at: slice) -> tuple[Array, ...]:
            _, weight, own = rows(data, at)
            return weight.sum(-1, keepdims=True), own @ weight.mT, ((own * own) @ weight.mT)[..., 0]

        def regress(coef: Array, data: Problem, at: slice) -> tuple[Array, Array]:
            """The step from `coef` in whitened coordinates, and the residuals' products before it."""
            X, weight, own = rows(data, at)
            centred = centred_rows(X, solution.shift, settings.intercept)
            residual = own - level - coef @ centred.mT
            weighted = residual * weight
            return weighted @ centred @ solution.root, weighted @ residual.mT

        total, level, size = fit._sum_over_rows(sums)
        level = settings.intercept * level / xp.where(total > 0, total, 1)
        coef = 0 * level * solution.coef[..., None, :]
        for _ in range(2):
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
