"""Single precision. Large means come off the data before they are rounded, and each fit checks that it was enough."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.linalg import inverse_root
from jaxstat.engine.problem import Problem, Settings, Solution, recentre

_EPS = float(np.finfo(np.float32).eps)
_ALLOWED_ERROR = 0.005
"""In standard errors."""
_LEAST_SQUARE = 1e-30
"""Below this, the terms of a sum of squares underflow."""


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


def is_resolved(fit: Any, shift: Array, nobs: Array, settings: Settings) -> Array:
    """Whether the rounding of some `Estimates`, of their data and of each row's predictor is lost in their errors.

    `shift` is how far each column's mean was from zero when it was rounded.
    """
    xp, root, p = namespace(fit.root), fit.root, shift.shape[-1]
    cov, identity = root @ root.mT, xp.eye(root.shape[-1], dtype=root.dtype)
    variance = xp.diagonal(cov, axis1=-2, axis2=-1)
    scale = xp.sqrt(xp.where(variance > 0, variance, 1))
    correlation = cov / scale[..., None] / scale[..., None, :] + (variance == 0)[..., None] * identity
    # The root of each coefficient's information: one over the error that it would have if the others were known.
    strength = xp.where(variance > 0, xp.sqrt((inverse_root(correlation) ** 2).sum(-1)) / scale, 0)[:, :p]
    coef, first, nobs = fit.coef[:, :p], int(settings.intercept), xp.maximum(nobs, 1)
    squares, moved = (coef * strength) ** 2, shift * strength[:, :1] * settings.single
    level = (fit.level * strength[:, :1] * settings.single)[:, 0]
    # Errors that differ from row to row average out. The intercept's own moves no other coefficient.
    spread = squares[:, first:].sum(-1) + (squares.sum(-1) + level**2 + ((moved * coef) ** 2).sum(-1)) / nobs
    if fit.rounding is not None:
        scattered, common = fit.rounding
        spread = spread + scattered + xp.where(common > 2 * abs(coef[:, 0]) * first, (common * strength[:, 0]) ** 2, 0)
    dispersion, excused = 1, False
    if settings.family.has_dispersion:
        dispersion = fit.pearson / xp.maximum(nobs - p, 1)
        # Data that came in single precision and are fitted to their last digits have no error to measure by.
        noise = (8 * _EPS) ** 2 * squares.sum(-1)
        is_exact = (fit.pearson <= noise) & (noise > _LEAST_SQUARE) & (not settings.single)
        excused = (nobs <= p) | is_exact | ((fit.pearson == 0) & (coef == 0).all(-1))
    blurred = ((moved / xp.where(strength > 0, strength, xp.inf)) ** 2).sum(-1)
    error = (_EPS / 2) ** 2 * (spread / dispersion + blurred)
    return excused | ((error <= _ALLOWED_ERROR**2) & (dispersion > _LEAST_SQUARE))
