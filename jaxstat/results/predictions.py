"""Predictions: finite wherever the data determine them, the limit under separation, and otherwise NaN."""

import jax
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.cone import limits_in_cone
from jaxstat.engine.implicit import withhold
from jaxstat.engine.predictor import centred_rows, limits_at, product
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.errors import Status
from jaxstat.results.rows import Block, at_estimate, finite_part


def predict_block(block: Block, settings: Settings, on_link_scale: bool) -> Array:
    """Where the block has a response, its rows are the fit's own, and those that were dropped are NaN."""
    problem, solution = block.problem, block.solution
    xp = namespace(problem.X, solution.coef)
    X, sizes = finite_part(problem.X)
    unknown = ~xp.isfinite(sizes) | (solution.status >= Status.NOT_CONVERGED)[..., None]
    eta = product(X, solution.coef, solution.shift, settings.intercept)
    for values in problem[1:-1]:
        unknown = unknown if values is None else unknown | ~xp.isfinite(values)
    if problem.offset is not None:
        eta = eta + xp.where(xp.isfinite(problem.offset), problem.offset, 0)

    limit: Array = xp.zeros((), eta.dtype)
    if solution.gaps is not None:
        unidentified, diverges, limit = limits_at(X, solution, settings.intercept)
        limit = xp.where(unidentified, xp.nan, xp.where(diverges, limit, 0))
        if problem.y is not None:
            own = at_estimate(block, settings)
            limit = xp.where(own.used, xp.where(xp.isinf(own.eta), own.eta, 0), limit)
        unknown = unknown | xp.isnan(limit)
    infinite = xp.isinf(limit) & ~unknown
    if on_link_scale:
        return withhold(eta, unknown | infinite, xp.where(infinite, limit, xp.nan).astype(eta.dtype))
    family = settings.family
    mean = family.mean(xp.where(unknown | infinite, family.harmless_eta, eta)).value
    if solution.gaps is not None and family.can_separate:
        mean = xp.where(infinite, xp.where(limit == family.ends[0], *family.means), mean)
    return withhold(mean, unknown)


def open_limits(X: np.ndarray, solution: Solution, data: Problem, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """For one member that separates along several directions: the new rows that diverge, and their limits."""
    assert solution.gaps is not None
    X, sizes = finite_part(X.astype(settings.dtype))
    rows = np.flatnonzero(limits_at(X, solution, settings.intercept)[1] & np.isfinite(sizes))
    targets, which = np.unique(centred_rows(X[rows], solution.shift, settings.intercept), axis=0, return_inverse=True)
    member = jax.tree.map(lambda field: field[None], solution)
    return rows, limits_in_cone(settings, data.astype(settings.dtype), member, targets[None])[0, which]
