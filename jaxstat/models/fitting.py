"""From checked input to a result, raising or warning as its status calls for."""

import warnings
from typing import Any, TypeVar

import jax
import numpy as np

from jaxstat.backend import is_traced
from jaxstat.data.arrays import align_batches, as_numbers, retain
from jaxstat.data.faults import raise_first_fault
from jaxstat.data.inputs import Inputs
from jaxstat.engine.problem import Problem, Settings
from jaxstat.engine.solve import solve
from jaxstat.errors import ConvergenceError, DataError, FitWarning, Status, is_whole
from jaxstat.families import GLMFamily, get_family
from jaxstat.results.base import to_device
from jaxstat.results.fit import Fit
from jaxstat.results.members import Model
from jaxstat.results.report import explain_status
from jaxstat.results.tables import status_counts

F = TypeVar("F", bound=Fit)

_DOUBLE, _SINGLE = np.dtype(np.float64), np.dtype(np.float32)


def make_settings(
    family: GLMFamily,
    intercept: bool,
    dtype: Any,
    tol: Any = None,
    max_iter: Any = 100,
    firth: bool = False,
    expected: bool = False,
) -> Settings:
    double = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    if dtype is None:
        dtype = _DOUBLE if double else _SINGLE
    elif dtype not in (_DOUBLE, _SINGLE):
        raise DataError(f"dtype must be 'float64' or 'float32'; got {dtype!r}")
    elif dtype == _DOUBLE and not double:
        raise DataError("dtype='float64' needs JAX's 64-bit mode, which is turned off")
    dtype = np.dtype(dtype)
    if tol is None:
        tol = 1e-8 if dtype == _DOUBLE else 1e-4
    elif not (isinstance(tol, (float, np.floating)) and 0 < tol < 1):
        raise DataError(f"tol must be a number between 0 and 1; got {tol!r}")
    if not is_whole(max_iter, 1):
        raise DataError(f"max_iter must be a whole number, 1 or more; got {max_iter!r}")
    # A separated fit never takes a short step, so the tolerance is kept short enough to be a proof.
    return Settings(family, intercept, dtype, min(float(tol), 1e-3), int(max_iter), firth, expected)


def fit_model(result_type: type[F], settings: Settings, inputs: Inputs, start: Any) -> F:
    problem, labels, groups = inputs.problem, inputs.labels, inputs.groups
    if start is not None:
        problem = _with_start(problem, start, inputs)
    problem, seal = retain(problem, inputs.owned)
    solution = solve(settings, problem, groups, repeated=labels.coding is None)
    pinned = None if groups is None or solution.gaps is None else _identified_columns(settings, problem, groups.codes)
    fit = result_type._of(Model(settings, labels, groups, pinned, None, seal), solution, problem)
    if type(solution.coef) is not np.ndarray:
        return fit
    if np.count_nonzero(solution.status):
        _report(fit, problem)
    return result_type(fit._static, (to_device(solution), fit._arrays[1])) if inputs.on_device else fit


def _with_start(problem: Problem, start: Any, inputs: Inputs) -> Problem:
    start, p = as_numbers(start, "start"), len(inputs.labels.names)
    if start.shape[-1:] != (p,) or start.ndim > (2 if problem.size else 1):
        raise DataError(f"start has shape {start.shape}, but needs a value for each of the {p} coefficients")
    if not is_traced(start) and not np.isfinite(start).all():
        raise DataError("start must be finite")
    return align_batches(problem._replace(start=start))


def _identified_columns(settings: Settings, problem: Problem, codes: np.ndarray) -> tuple[bool, ...]:
    """The columns that are not aliased in all the groups' rows together."""
    y = np.where(np.isnan(problem.y) | (codes < 0) | np.isinf(problem.X).any(-1), np.nan, 0)
    for factor in (problem.weights, problem.freq, problem.trials):
        y = y if factor is None else np.where(factor > 0, y, np.nan)
    y = y if problem.offset is None else y + 0 * problem.offset
    gaps = solve(make_settings(get_family("gaussian"), settings.intercept, settings.dtype), Problem(problem.X, y)).gaps
    return (True,) * (problem.X.shape[1] + settings.intercept) if gaps is None else tuple((gaps.aliased == 0).tolist())


def _report(fit: Fit, problem: Problem) -> None:
    status, model = fit._solution.status, fit._static
    invalid = status == Status.INVALID
    # A fault in what all the members share is the caller's, not one member's.
    if invalid.all() or (invalid.any() and model.groups is None):
        common = problem.split()[1]
        if problem.trials is not None and common.trials is None:
            common = common._replace(y=None)
        if invalid.all() or not any(problem.batched[2:5]):
            raise_first_fault(common, model.labels, model.settings.family)
    if status.ndim:
        message = f"not every member fitted cleanly: {status_counts(status)}. See fit.status"
    elif invalid:
        raise DataError(f"the data cannot be fitted in {model.settings.dtype}: a value is too large")
    elif status == Status.NOT_CONVERGED:
        raise ConvergenceError(f"{explain_status(fit)}; try a larger max_iter, other start values or another link")
    else:
        message = explain_status(fit)
    warnings.warn(message, FitWarning, stacklevel=4)
