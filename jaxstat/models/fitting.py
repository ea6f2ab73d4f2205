"""From checked input to a result, raising or warning as its status calls for."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from jaxstat.backend import fetch, is_traced
from jaxstat.data.arrays import align_batches, rows_of_any_member
from jaxstat.data.faults import raise_first_fault
from jaxstat.data.inputs import Inputs
from jaxstat.data.kept import retain
from jaxstat.engine.groups import Groups
from jaxstat.engine.hosts import across_hosts, is_distributed
from jaxstat.engine.problem import Problem, Settings, clean_rows, design_row_sizes
from jaxstat.engine.solve import solve
from jaxstat.engine.tall import TALL_ELEMENTS
from jaxstat.errors import ConvergenceError, DataError, FitWarning, Status
from jaxstat.families import CustomFamily, get_family
from jaxstat.models.options import can_widen
from jaxstat.results.base import Form
from jaxstat.results.fit import Fit
from jaxstat.results.members import Model, Origin
from jaxstat.results.tables import status_counts


def fit_model[F: Fit](
    result_type: type[F], settings: Settings, inputs: Inputs, sandwich: str | None, **members: Any
) -> F:
    """`members` may hold the fields `start`, `ridge` and `parameters`."""
    problem, labels, groups = inputs.problem, inputs.labels, inputs.groups
    if members:
        problem = align_batches(problem._replace(**members))
        if groups is not None and (problem.size is not None or is_traced(*problem)):
            raise DataError("with by=, all groups share one start, ridge and theta, and none can be traced")
    problem, seal = retain(problem, inputs.owned)
    if settings.dtype == np.float32 and can_widen(problem.X, problem.y, *filter(is_traced, problem)):
        settings = settings.widened()
    form = Form.like(*inputs.given, single=settings.single)
    with form.working(), _among_hosts(settings, problem, groups):
        solution = solve(settings, problem, groups, repeated=labels.coding is None and "X" not in inputs.owned)
    pinned = None
    # Members that share one coding must not let a name change its meaning between them.
    shares_coding = groups is not None or (labels.formula is not None and problem.y.ndim > 1)
    if shares_coding and solution.gaps is not None and not is_traced(*problem):
        pinned = _identified_columns(settings, fetch(problem), groups)
    origin = None if inputs.frame is None else Origin(inputs.frame.snapshot())
    fit = result_type._of(Model(settings, labels, groups, pinned, None, seal, sandwich, origin), solution, problem)
    if type(solution.coef) is np.ndarray and np.count_nonzero(solution.status):
        _report(fit, problem)
    return form.deliver(fit)


def _among_hosts(settings: Settings, problem: Problem, groups: Groups | None) -> AbstractContextManager:
    if not is_distributed() or is_traced(*problem) or not (problem.size or groups or problem.X.size > TALL_ELEMENTS):
        return nullcontext()
    return across_hosts(settings, problem, groups and groups.codes)


def _identified_columns(settings: Settings, problem: Problem, groups: Groups | None) -> tuple[bool, ...]:
    """The columns that are not aliased in all the members' rows together."""
    used = rows_of_any_member(problem) & np.isfinite(problem.X).all(-1) & (groups is None or groups.codes >= 0)
    y = np.where(used, 0, np.nan)
    gaps = solve(
        Settings(get_family("gaussian"), settings.intercept, settings.dtype, settings.tol, 1), Problem(problem.X, y)
    ).gaps
    return (True,) * (problem.X.shape[1] + settings.intercept) if gaps is None else tuple((gaps.aliased == 0).tolist())


def _check_likelihood_at_start(settings: Settings, problem: Problem) -> None:
    """A user's family that is not finite for some row at any of the usual predictors cannot be started."""
    family = settings.family
    if not isinstance(family, CustomFamily):
        return
    with np.errstate(all="ignore"):
        problem = problem.astype(settings.dtype)
        rows = clean_rows(problem, family, design_row_sizes(problem.X))[0]
        levels = np.array([0, -1, 1, 0.5, rows.y[rows.weight > 0].mean()], settings.dtype)[:, None]
        values = rows.family(family, np.array(family.starts, settings.dtype)).terms(levels + 0 * rows.y, rows.y).value
    for row in np.flatnonzero((rows.weight > 0) & ~np.isfinite(values).any(0))[:1]:
        raise DataError(
            f"the family's loglik is not finite at the start: "
            f"it is {values[0, row]:g} in row {row}, where y = {rows.y[row]:g}"
        )


def _report(fit: Fit, problem: Problem) -> None:
    status, model = fit._solution.status, fit._static
    invalid = status == Status.INVALID
    # A fault in what all the members share is the caller's, not one member's.
    if invalid.all() or (invalid.any() and model.groups is None):
        common = problem.split()[1]
        if problem.trials is not None and common.trials is None:
            common = common._replace(y=None)
        if invalid.all() or not problem.has_own_weights:
            raise_first_fault(fetch(common), model.labels, model.settings.family)
    if status.ndim:
        message = f"not every member fitted cleanly: {status_counts(status)}. See fit.status"
    elif invalid:
        raise DataError(f"the data cannot be fitted in {model.settings.dtype}: a value is too large")
    elif status == Status.NOT_CONVERGED:
        _check_likelihood_at_start(model.settings, fetch(problem))
        precision = ", or double precision" * (model.settings.dtype == np.float32)
        raise ConvergenceError(
            f"{fit._explain_status()}; try a larger max_iter, other start values or another link{precision}"
        )
    else:
        message = fit._explain_status()
    warnings.warn(message, FitWarning, stacklevel=4)
