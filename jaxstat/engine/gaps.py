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
    """`Gaps.limits`. Where several directions separate they are NaN here, and `cone.limits_in_cone` can do better."""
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
        return unknown, None
    unknown = unknown | (gaps.aliased > 0)
    if pinned is not None:
        lost = (gaps.aliased > 0) & np.array(pinned)
        unknown = unknown | (
            depends_on_null(gaps, coefficient_rows(solution.shift), intercept) & lost[..., None, :]
        ).any(-1)
    return unknown | (gaps.limits != 0), xp.where(unknown, xp.nan, gaps.limits)


def missing_combinations(
    solution: Solution, pinned: tuple[bool, ...] | None, intercept: bool, raw: Array, centred: Array
) -> tuple[Array, Array]:
    """`missing_coefficients`, for linear combinations given as rows, both raw and centred."""
    xp = namespace(solution.coef, centred)
    gaps, unknown = solution.gaps, (solution.status >= Status.NOT_CONVERGED)[..., None] | (centred[..., 0] * 0 != 0)
    if gaps is None:
        return unknown, None
    involved, aliased = depends_on_null(gaps, centred, intercept), (gaps.aliased > 0)[..., None, :]
    # A combination that leaves the aliased columns alone is read in the model without them, as coefficients are.
    names_aliased = ((raw != 0) & aliased).any(-1, keepdims=True)
    binding = aliased & (names_aliased | (False if pinned is None else np.array(pinned)))
    unknown = unknown | (involved & binding).any(-1)
    diverges = (involved & free_directions(gaps)[..., None, :]).any(-1)
    limits = limits_along_one(gaps, (centred * gaps.direction[..., None, :]).sum(-1))
    return unknown | diverges, xp.where(unknown, xp.nan, limits)
