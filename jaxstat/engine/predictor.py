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
        centred = X.ndim > 2 or coef.dtype == np.float32 or (xp is np and not _is_near_origin(X, shift))
        centre = shift if X.ndim > 2 else shift[(0,) * (shift.ndim - 1)] if centred else 0 * shift
        coef = recentre(coef, centre - shift)
        X = X - centre[..., None, 1:] if centred else X
    slopes = coef[..., int(intercept) :]
    eta = (
        X.dot(slopes)
        if xp is np and slopes.ndim == 1 == X.ndim - 1 and X.flags.forc
        else slopes @ X.T
        if X.ndim == 2
        else (X @ slopes[..., None])[..., 0]
    )
    return eta + coef[..., :1] if intercept else eta


def _is_near_origin(X: np.ndarray, shift: np.ndarray) -> bool:
    """Whether `X` is worth not copying, and its means are too small to cost more than two digits."""
    centre = shift.reshape(-1, shift.shape[-1])[0, 1:]
    if X.size < 1 << 14:
        return False
    return bool((abs(centre) <= 100 * abs(X[:: len(X) // 8 | 1] - centre).max(0)).all())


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
