"""Predictions: finite wherever the data determine them, the limit under separation, and otherwise NaN."""

from functools import reduce
from operator import getitem

import jax
import numpy as np

from jaxstat.backend import Array, every, join, namespace
from jaxstat.data.new_rows import NewRows, refuse_infinite
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.cone import limits_in_cone
from jaxstat.engine.gaps import free_directions
from jaxstat.engine.memory import block_elements
from jaxstat.engine.predictor import centred_rows, limits_at
from jaxstat.engine.problem import Problem, Settings
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, Status
from jaxstat.results.passes import FitPasses
from jaxstat.results.rows import Block, at_estimate, finite_part, finite_predictor, over_rows, take_members


def predict_block(block: Block, settings: Settings, on_link_scale: bool) -> Array:
    """Where the block has a response, its rows are the fit's own, and those that were dropped are NaN."""
    problem, solution = block.problem, block.solution
    xp = namespace(problem.X, solution.coef)
    X, sizes, eta = finite_predictor(problem.X, solution, settings.intercept)
    unknown = ~xp.isfinite(sizes) | (solution.status >= Status.NOT_CONVERGED)[..., None]
    for values in problem.vectors.values():
        unknown = unknown | ~xp.isfinite(values)
    if problem.offset is not None:
        eta = eta + xp.where(xp.isfinite(problem.offset), problem.offset, 0)

    limit: Array = xp.zeros((), eta.dtype)
    if solution.gaps is not None:
        own = None if problem.y is None else at_estimate(problem, solution, settings)
        if own is None or xp is not np or not every(own.used):
            unidentified, diverges, limit = limits_at(X, solution, settings.intercept)
            limit = xp.where(unidentified, xp.nan, xp.where(diverges, limit, 0))
        if own is not None:
            limit = xp.where(own.used, xp.where(xp.isinf(own.eta), own.eta, 0), limit)
        unknown = unknown | xp.isnan(limit)
    infinite = xp.isinf(limit) & ~unknown
    if on_link_scale:
        return withhold(eta, unknown | infinite, xp.where(infinite, limit, xp.nan).astype(eta.dtype))
    family = settings.family.given(problem.parameters, solution.extra)
    mean = family.mean_value(xp.where(infinite, limit, xp.where(unknown, family.harmless_eta, eta)))
    # The second term gives `withhold` a route to the data of a member that failed.
    return withhold(mean + 0 * solution.coef[..., :1], unknown)


def predict_new(fit: FitPasses, new: NewRows, on_link_scale: bool) -> Array:
    if (found := _predict_plainly(fit, new, on_link_scale)) is not None:
        return found
    settings, solution, codes = fit._static.settings, fit._solution, new.codes
    rows = Problem(new.X, None, offset=new.offset)
    sizes = {len(field) for field, own in zip(rows, rows.batched, strict=True) if own}
    if sizes and (codes is not None or (solution.coef.ndim > 1 and sizes - {1, len(fit)})):
        raise DataError("the batch axis of the new rows does not match the fit's")
    given = rows._replace(parameters=fit._fixed.parameters)
    result = over_rows(lambda block: predict_block(block, settings, on_link_scale), given, solution, codes)
    if not isinstance(result, np.ndarray) or np.isnan(result).any():
        refuse_infinite(new.X, lambda j: f"column '{fit.names[settings.intercept + j]}'")
    if solution.gaps is None or not isinstance(result, np.ndarray):
        return result

    # Where several directions separate a member's rows, the limits need its data.
    for index in map(tuple, np.argwhere(free_directions(solution.gaps).sum(-1) > 1)):
        member = reduce(getitem, index, fit)
        own = np.arange(new.X.shape[-2]) if codes is None else np.flatnonzero(codes == index[0])
        values = result[index] if codes is None else result
        part = (take_members(rows, index[0]) if index else rows).rows(own)
        for at in np.ndindex(values.shape[:-1]):
            found, limits = _limits(member, take_members(part, at[0]) if at else part)
            values[at][own[found]] = (
                limits if on_link_scale else np.where(np.isnan(limits), np.nan, member._family.mean_value(limits))
            )
    return result


def _predict_plainly(fit: FitPasses, new: NewRows, on_link_scale: bool) -> np.ndarray | None:
    """One product with the raw coefficients; or None, unless the fit and every row have nothing unusual."""
    (X, offset, _), line = new, fit._line
    if line is None or type(X) is not np.ndarray or X.ndim != 2 or X.dtype != np.float64:
        return None
    if not (offset is None or (type(offset) is np.ndarray and offset.ndim == 1)):
        return None
    family, constant, slopes = line

    def of_rows(at: slice) -> np.ndarray | None:
        eta = X[at] @ slopes
        eta += constant if offset is None else constant + offset[at]
        return None if not every(np.isfinite(eta)) else eta if on_link_scale else family.mean_value(eta)

    if len(X) <= block_elements():
        return of_rows(slice(None))
    parts = run_blocks(of_rows, spans(len(X), block_elements() // 2), "evaluating")
    return None if any(part is None for part in parts) else join(parts)


def _limits(member: FitPasses, rows: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The new rows whose predictors diverge, and their limits."""
    settings, solution = member._static.settings, member._solution
    X, sizes = finite_part(rows.X.astype(settings.dtype))
    complete = np.isfinite(sizes + (0 if rows.offset is None else rows.offset))
    found = np.flatnonzero(limits_at(X, solution, settings.intercept)[1] & complete)
    targets, which = np.unique(centred_rows(X[found], solution.shift, settings.intercept), axis=0, return_inverse=True)
    batch = jax.tree.map(lambda field: field[None], solution)
    return found, limits_in_cone(settings, member._data.astype(settings.dtype), batch, targets[None])[0, which]
