"""What a fit with aliased columns or separated rows still determines."""

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.problem import Gaps, Solution, recentre
from jaxstat.errors import Status


def depends_on_null(gaps: Gaps, centred: Array, intercept: bool) -> Array:
    """For centred rows `(..., m, p)`: whether each one's predictor changes along each null vector, `(..., m, p)`."""
    xp = namespace(centred, gaps.null)
    tolerance = float(np.finfo(centred.dtype).eps) ** 0.5 * (xp.abs(centred) @ xp.abs(gaps.null).mT)
    if intercept:
        tolerance = tolerance + xp.abs(centred[..., :1]) * gaps.slack[..., None, :]
    return xp.abs(centred @ gaps.null.mT) > tolerance


def coefficient_rows(shift: Array) -> Array:
    """The centred rows whose predictors are the raw coefficients."""
    identity = namespace(shift).eye(shift.shape[-1], dtype=shift.dtype)
    return identity - identity[:, :1] * shift[..., None, :]


def free_directions(gaps: Gaps) -> Array:
    """Which null vectors come from separation, not from aliasing."""
    return (gaps.null != 0).any(-1) & (gaps.aliased == 0)


def limits_along_one(gaps: Gaps, movement: Array) -> Array:
    """The limits of predictors that move by `movement` along `gaps.direction`, if no other direction separates."""
    xp = namespace(movement)
    single = free_directions(gaps).sum(-1, keepdims=True) == 1
    return xp.where(single & (movement != 0), xp.where(movement > 0, xp.inf, -xp.inf), xp.nan).astype(movement.dtype)


def coefficient_limits(gaps: Gaps, shift: Array, intercept: bool) -> Array:
    """`Gaps.limits`. Where several directions separate they are NaN here, and `limits_in_cone` can do better."""
    xp = namespace(shift)
    involved = depends_on_null(gaps, coefficient_rows(shift), intercept)
    diverges = (involved & free_directions(gaps)[..., None, :]).any(-1)
    return xp.where(diverges, limits_along_one(gaps, recentre(gaps.direction, -shift)), 0)


def missing_coefficients(solution: Solution, pinned: tuple[bool, ...] | None, intercept: bool) -> tuple[Array, Array]:
    """Which raw coefficients have no finite estimate, and what stands for each: an infinity or NaN."""
    xp = namespace(solution.coef)
    gaps = solution.gaps
    unknown = xp.broadcast_to((solution.status >= Status.NOT_CONVERGED)[..., None], solution.coef.shape)
    if gaps is None:
        return unknown, xp.nan
    unknown = unknown | (gaps.aliased > 0)
    if pinned is not None:
        lost = (gaps.aliased > 0) & np.array(pinned)
        unknown = unknown | (
            depends_on_null(gaps, coefficient_rows(solution.shift), intercept) & lost[..., None, :]
        ).any(-1)
    return unknown | (gaps.limits != 0), xp.where(unknown, xp.nan, gaps.limits)


def limits_in_cone(gaps: Gaps, design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The limits of one separated member's predictors at the centred rows `targets`; `design` holds its rows in use.

    By Farkas's lemma, every separating direction raises a predictor exactly when it is a nonnegative mixture of the
    separated rows, each signed by the way that it runs off.
    """
    from scipy.optimize import nnls

    null = gaps.null[free_directions(gaps)].T
    movement = design @ gaps.direction
    separated = np.abs(movement) > 0.5
    # In an orthonormal basis of the separated rows, one tolerance serves any units.
    cone, triangle = np.linalg.qr(np.sign(movement[separated])[:, None] * (design[separated] @ null))
    signs = np.sign(targets @ gaps.direction)
    wanted = np.linalg.solve(triangle.T, (signs[:, None] * (targets @ null)).T).T
    wanted /= np.maximum(np.linalg.norm(wanted, axis=1, keepdims=True), np.finfo(wanted.dtype).tiny)
    tolerance = np.finfo(wanted.dtype).eps ** 0.45
    determined = [sign != 0 and nnls(cone.T, row)[1] < tolerance for sign, row in zip(signs, wanted, strict=True)]
    return np.where(determined, np.copysign(np.inf, signs), np.nan)
