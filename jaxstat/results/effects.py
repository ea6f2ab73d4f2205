"""Average marginal effects of a regression, with the Jacobian that gives their errors."""

import jax
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.predictor import product
from jaxstat.engine.problem import recentre
from jaxstat.errors import DataError
from jaxstat.results.passes import FitPasses


def average_effects(fit: FitPasses, names: list[str]) -> tuple[Array, Array]:
    """`(..., m)` effects and their `(..., m, p + k)` derivatives in the raw coefficients and extras. Sets `names`."""
    settings, solution, coding, origin = (
        fit._static.settings,
        fit._solution,
        fit._static.labels.coding,
        fit._static.origin,
    )
    xp = namespace(solution.coef, *fit._data)
    at = fit._at_estimate(fit._data)
    data = at.data
    share = xp.where(at.used, 1.0 if data.freq is None else data.freq, 0).astype(settings.dtype)
    share = share / xp.maximum(share.sum(-1, keepdims=True), np.finfo(settings.dtype).tiny)
    coef, first = recentre(solution.coef, -solution.shift), int(settings.intercept)

    def mean_of(values: Array, design: Array, constant: bool) -> Array:
        """The average of `values` times each column."""
        weighted = share * values
        lead = weighted.sum(-1, keepdims=True)[..., :first] * constant
        return xp.concatenate([lead, (weighted[..., None, :] @ design)[..., 0, :]], -1)

    def average(order: int, design: Array, direction: Array = None) -> tuple[Array, Array]:
        """The average mean (order 0) or its slope in the predictor (1), times the predictor's own along `direction`."""
        eta = product(design, solution.coef, solution.shift, settings.intercept) + (
            0 if at.rows.offset is None else at.rows.offset
        )
        terms = at.family.mean_derivatives(xp.where(share > 0, eta, at.family.harmless_eta))
        factor = 1 if direction is None else coef[..., first:] @ direction.T
        gradient = mean_of(terms[order + 1] * factor, design, True)
        gradient = gradient if direction is None else gradient + mean_of(terms[order], direction, False)
        extras = ((share * factor * term).sum(-1, keepdims=True) for term in terms[3 + order :: 2])
        return (share * factor * terms[order]).sum(-1), xp.concatenate([gradient, *extras], -1)

    X = data.X
    if coding is None or coding.spec is None:
        columns = [j for j, name in enumerate(fit.names) if name != "Intercept"]
        names[:] = [fit.names[j] for j in columns]
        slope, gradient = average(1, X)
        unit = np.eye(gradient.shape[-1], dtype=settings.dtype)[columns]
        slopes = coef[..., columns]
        return slopes * slope[..., None], unit * slope[..., None, None] + slopes[..., None] * gradient[..., None, :]

    from jaxstat.data.effects import design_changes

    assert origin is not None
    complete = np.flatnonzero(np.isfinite(fit._data.X).all(-1))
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
