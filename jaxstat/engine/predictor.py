"""A solution's linear predictor at rows of a design, with its limits under aliasing and separation."""

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.gaps import depends_on_null, free_directions, limits_along_one
from jaxstat.engine.problem import Solution, recentre


def product(X: Array, coef: Array, shift: Array, intercept: bool) -> Array:
    """`(x - shift) @ coef` for each row of a finite `X`, `(..., n, q)`, which lacks the intercept's column."""
    xp = namespace(X, coef)
    if intercept:
        # A design shared by many members is centred once, not once for each. Traced code may be under such a vmap.
        centred = X.ndim > 2 or xp is np or coef.dtype == np.float32
        centre = shift if X.ndim > 2 else shift[(0,) * (shift.ndim - 1)] if centred else 0 * shift
        coef = recentre(coef, centre - shift)
        X = X - centre[..., None, 1:] if centred else X
    slopes = coef[..., int(intercept) :]
    eta = slopes @ X.T if X.ndim == 2 else (X @ slopes[..., None])[..., 0]
    return eta + coef[..., :1] if intercept else eta


def centred_rows(X: Array, shift: Array, intercept: bool) -> Array:
    xp = namespace(X, shift)
    return xp.concatenate([xp.ones((*X.shape[:-1], int(intercept)), X.dtype), X], axis=-1) - shift[..., None, :]


def limits_at(X: Array, solution: Solution, intercept: bool) -> tuple[Array, Array, Array]:
    """For new rows: whose predictor aliasing leaves open, whose diverges, and its limit if that is plain."""
    gaps = solution.gaps
    assert gaps is not None
    involved = depends_on_null(gaps, centred_rows(X, solution.shift, intercept), intercept)
    unidentified = (involved & (gaps.aliased[..., None, :] > 0)).any(-1)
    diverges = (involved & free_directions(gaps)[..., None, :]).any(-1) & ~unidentified
    return unidentified, diverges, limits_along_one(gaps, product(X, gaps.direction, solution.shift, intercept))
