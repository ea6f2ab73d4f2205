"""Single precision. Large means come off the data before they are rounded, and each fit checks that it was enough."""

from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.linalg import inverse_root
from jaxstat.engine.problem import Problem, Settings, Solution, recentre

_EPS = float(np.finfo(np.float32).eps)
_ALLOWED_ERROR = 0.005
"""In standard errors."""


class Origin(NamedTuple):
    """What was taken from each column, and from the response."""

    shift: Array = 0
    level: Array = 0

    def restore(self, solution: Solution, dtype: np.dtype) -> Solution:
        solution = jax.tree.map(lambda field: field.astype(dtype), solution)
        first = np.arange(solution.coef.shape[-1]) == 0
        xp = namespace(solution.coef, *self)
        coef, shift = solution.coef + xp.where(first, self.level, 0), solution.shift + self.shift
        return solution._replace(coef=coef.astype(dtype), shift=shift.astype(dtype))


def about_origin(settings: Settings, problem: Problem) -> tuple[Problem, Origin]:
    """The same model, on data that single precision holds better. `problem.X` may be None."""
    origin = Origin()
    if settings.family.is_least_squares and problem.offset is not None:
        xp = namespace(problem.offset)
        known = xp.where(xp.isfinite(problem.offset), problem.offset, 0)
        problem = problem._replace(y=problem.y - known, offset=problem.offset - known)
    if settings.intercept and settings.family.is_least_squares:
        y, level = less_typical_row(problem.y[..., None])
        problem, origin = problem._replace(y=y[..., 0]), origin._replace(level=level)
    if settings.intercept and problem.X is not None:
        X, typical = less_typical_row(problem.X)
        xp = namespace(typical)
        shift = xp.concatenate([xp.zeros((*typical.shape[:-1], 1), typical.dtype), typical], -1)
        start = None if problem.start is None else recentre(problem.start, shift)
        problem, origin = problem._replace(X=X, start=start), origin._replace(shift=shift)
    return problem, origin


def less_typical_row(table: Array) -> tuple[Array, Array]:
    """`table` less the medians of a few of its rows, and those. They are values of its own, so little is rounded."""
    xp = namespace(table)
    table = table if table.dtype.kind in "fi" and table.dtype.itemsize >= 4 else table.astype(float)
    few = table[..., :: table.shape[-2] // 16 | 1, :]
    few = few if xp is np else jax.lax.stop_gradient(few)
    middle = xp.isfinite(few).sum(-2, keepdims=True) // 2
    typical = xp.take_along_axis(xp.sort(few, -2), middle, -2)
    typical = xp.where(xp.isfinite(typical), typical, 0)
    return table - typical, typical[..., 0, :]


def is_resolved(point: Array, root: Array, pearson: Array, nobs: Array, settings: Settings) -> Array:
    """Whether the rounding of centred coefficients `point`, and of each row's predictor, is lost in their errors."""
    xp, p = namespace(root), root.shape[-1]
    cov = root @ root.mT
    variance = xp.diagonal(cov, axis1=-2, axis2=-1)
    scale = xp.sqrt(xp.where(variance > 0, variance, 1))
    correlation = cov / scale[..., None] / scale[..., None, :] + (variance == 0)[..., None] * xp.eye(p, dtype=cov.dtype)
    inflation = (inverse_root(correlation) ** 2).sum(-1)
    # Each coefficient's square in units of the error that it would have if the others were known.
    squares = xp.where(variance > 0, inflation * (point / scale) ** 2, 0)
    # The intercept's own rounding moves no other coefficient.
    spread = squares[:, int(settings.intercept) :].sum(-1) + squares.sum(-1) / xp.maximum(nobs, 1)
    dispersion, excused = 1, False
    if settings.family.has_dispersion:
        dispersion = pearson / xp.maximum(nobs - p, 1)
        # Data that came in single precision and are fitted to their last digits have no error to measure by.
        excused = (nobs <= p) | ((pearson <= (8 * _EPS) ** 2 * squares.sum(-1)) & (not settings.single))
    return excused | ((_EPS / 2) ** 2 * spread <= _ALLOWED_ERROR**2 * dispersion)
