"""A solution's linear predictor at rows of a design, with its limits under aliasing and separation."""

import numpy as np

from jaxstat.backend import Array, every, namespace
from jaxstat.engine.designs import NEAR_ORIGIN, RowBlock
from jaxstat.engine.gaps import depends_on_null, free_directions, limits_along_one
from jaxstat.engine.problem import Solution, recentre


def product(X: Array, coef: Array, shift: Array, intercept: bool) -> Array:
    """`(x - shift) @ coef` for each row of a finite `X`, `(..., n, q)`, which lacks the intercept's column."""
    xp = namespace(X, coef)
    if intercept and (X.ndim > 2 or (xp is np and coef.ndim == 1 and not is_near_origin(X, shift))):
        X = X - shift[..., None, 1:]
    elif intercept:
        # A design shared by many members is centred once, not once for each. Traced code may be under such a vmap.
        centred = coef.dtype == np.float32 or (xp is np and not is_near_origin(X, shift))
        centre = shift[(0,) * (shift.ndim - 1)] if centred else 0 * shift
        coef, X = recentre(coef, centre - shift), X - centre[1:] if centred else X
    slopes = coef[..., int(intercept) :]
    if xp is np and slopes.ndim == 1 == X.ndim - 1 and X.flags.forc:
        eta = X.dot(slopes)
    else:
        eta = slopes @ X.T if X.ndim == 2 else (X @ slopes[..., None])[..., 0]
    return eta + coef[..., :1] if intercept else eta


def whitened(X: Array, root: Array, shift: Array, intercept: bool) -> Array:
    """`(x - shift) @ root` for each row, as `product` is for a vector. The rows come last: `(..., r, n)`."""
    if namespace(X, root) is np and X.ndim == root.ndim == 2:
        return RowBlock(X, shift[1:] if intercept else None, is_near_origin(X, shift)).whitened(root[None])[0]
    return (centred_rows(X, shift, intercept) @ root).mT


def centred_sums(values: Array, X: Array, shift: Array, intercept: bool) -> Array:
    """`values @ (x - shift)`, the transpose of `product`: from `(..., m, n)` to `(..., m, p)`."""
    if not intercept:
        return values @ X
    xp, total, shift = namespace(values, X), values.sum(-1, keepdims=True), shift[..., None, 1:]
    near = xp is np and X.ndim == 2 == shift.ndim and is_near_origin(X, shift)
    return xp.concatenate([total, values @ X - total * shift if near else values @ (X - shift)], -1)


def is_near_origin(X: np.ndarray, shift: np.ndarray, least_size: int = 1 << 14) -> bool:
    """Whether `X` is worth not copying, and its means are too small to cost more than a digit or two."""
    if X.size < least_size or shift.dtype == np.float32:
        return False
    centre = shift.reshape(-1, shift.shape[-1])[0, shift.shape[-1] - X.shape[-1] :]
    return every(abs(centre) <= 4 * NEAR_ORIGIN * abs(X[:: len(X) // 8 | 1] - centre).max(0))


def centred_rows(X: Array, shift: Array, intercept: bool) -> Array:
    xp = namespace(X, shift)
    return xp.concatenate([xp.ones((*X.shape[:-1], int(intercept)), X.dtype), X], axis=-1) - shift[..., None, :]


def limits_at(X: Array, solution: Solution, intercept: bool) -> tuple[Array, Array, Array]:
    """For new rows: whose predictor aliasing leaves open, whose diverges, and its limit if that is plain."""
    gaps = solution.gaps
    assert gaps is not None
    if namespace(gaps.null) is np:
        some = np.flatnonzero(gaps.null.any(-1).reshape(-1, gaps.null.shape[-1]).any(0))
        gaps = gaps._replace(aliased=gaps.aliased[..., some], null=gaps.null[..., some, :], slack=gaps.slack[..., some])
    involved = depends_on_null(gaps, centred_rows(X, solution.shift, intercept), intercept)
    unidentified = (involved & (gaps.aliased[..., None, :] > 0)).any(-1)
    diverges = (involved & free_directions(gaps)[..., None, :]).any(-1) & ~unidentified
    return unidentified, diverges, limits_along_one(gaps, product(X, gaps.direction, solution.shift, intercept))
