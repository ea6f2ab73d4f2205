"""Average marginal effects of a regression, with the Jacobian that gives their errors."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, as_host, namespace
from jaxstat.engine.predictor import product
from jaxstat.engine.problem import Settings, recentre
from jaxstat.errors import DataError
from jaxstat.results.members import FitMembers
from jaxstat.results.rows import Block, at_estimate, finite_part


def average_effects(fit: FitMembers, names: list[str]) -> tuple[Array, Array]:
    """`(..., m)` effects and their `(..., m, p + k)` derivatives in the raw coefficients and extras. Sets `names`."""
    settings, solution, coding, origin = (
        fit._static.settings,
        fit._solution,
        fit._static.labels.coding,
        fit._static.origin,
    )
    xp = namespace(solution.coef, *fit._unchecked_data)
    data = jax.tree.map(xp.asarray, fit._unchecked_data).astype(settings.dtype)
    at = at_estimate(Block(data, solution, ()), settings)
    share = xp.where(at.used, 1.0 if data.freq is None else data.freq, 0).astype(settings.dtype)
    share = share / xp.maximum(share.sum(-1, keepdims=True), np.finfo(settings.dtype).tiny)
    coef, zero = recentre(solution.coef, -solution.shift), xp.zeros((*solution.coef.shape[:-1], 0), settings.dtype)
    point = xp.concatenate([coef, zero if solution.extra is None else solution.extra], axis=-1)
    fixed = zero if data.parameters is None else data.parameters

    def average(order: int, design: Array, direction: Array = None) -> tuple[Array, Array]:
        offset = xp.zeros(1, settings.dtype) if at.rows.offset is None else at.rows.offset
        with as_host(settings.dtype) if xp is np else nullcontext():
            value, gradient = _average(settings, order, point, fixed, share, offset + 0 * share, design, direction)
        return (np.asarray(value), np.asarray(gradient)) if xp is np else (value, gradient)

    X = finite_part(data.X)[0]
    if coding is None or coding.spec is None:
        columns = [j for j, name in enumerate(fit.names) if name != "Intercept"]
        names[:] = [fit.names[j] for j in columns]
        slope, gradient = average(1, X)
        unit = np.eye(point.shape[-1], dtype=settings.dtype)[columns]
        return coef[..., columns] * slope[..., None], unit * slope[..., None, None] + coef[
            ..., columns, None
        ] * gradient[..., None, :]

    from jaxstat.data.effects import design_changes

    assert origin is not None
    complete = np.flatnonzero(np.isfinite(fit._unchecked_data.X).all(-1))
    frame, found = origin.frame.rows(origin.take(complete).rows, coding.columns), {}

    def whole(design: np.ndarray) -> np.ndarray:
        values = np.zeros(X.shape, settings.dtype)
        values[complete] = design
        return values

    for name, design, reference in design_changes(coding, frame):
        if reference is None:
            found[name] = average(1, X, whole(design))
        else:
            found[name] = jax.tree.map(xp.subtract, average(0, whole(design)), average(0, whole(reference)))
    if not found:
        raise DataError("the model has no variable to take a marginal effect of")
    names[:] = found
    values, gradients = zip(*found.values(), strict=True)
    return xp.stack(values, axis=-1), xp.stack(gradients, axis=-2)


@partial(jax.jit, static_argnums=(0, 1))
def _average(
    settings: Settings,
    order: int,
    point: Array,
    fixed: Array,
    share: Array,
    offset: Array,
    design: Array,
    direction: Array,
) -> tuple[Array, Array]:
    """The average mean (order 0) or its slope in the predictor (1), times the predictor's own along `direction`."""
    p = design.shape[-1] + settings.intercept

    def total(point: Array) -> tuple[Array, Array]:
        coef, family = point[..., :p], settings.family.given(fixed, point[..., p:])
        eta = product(design, coef, 0 * coef, settings.intercept) + offset
        terms = family.mean_derivatives(jnp.where(share > 0, eta, family.harmless_eta))[order]
        if direction is not None:
            terms = terms * (coef[..., int(settings.intercept) :] @ direction.T)
        values = (share * terms).sum(-1)
        return values.sum(), values

    return jax.grad(total, has_aux=True)(point)[::-1]
