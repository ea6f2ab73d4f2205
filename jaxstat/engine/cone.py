"""Which way a predictor diverges when several directions separate the rows. On the host only.

By Farkas's lemma, every separating direction raises a predictor exactly when it is a nonnegative mixture of the
separated rows, each signed by the way that it runs off. That is decided by projecting it on their cone.
"""

import jax
import numpy as np

from jaxstat.engine.blocks import spans
from jaxstat.engine.designs import to_columns
from jaxstat.engine.gaps import coefficient_rows, free_directions
from jaxstat.engine.linalg import inverse_root
from jaxstat.engine.problem import Problem, Settings, Solution, clean_rows, design_row_sizes


def settle_signs(settings: Settings, problem: Problem, solution: Solution) -> Solution:
    """Fill in the coefficients' limits that `gaps.coefficient_limits` left open."""
    assert solution.gaps is not None
    limits = solution.gaps.limits
    unsettled = np.flatnonzero(np.isnan(limits).any(-1))
    if len(unsettled):
        part = jax.tree.map(lambda field: field[unsettled], solution)
        wanted = np.isnan(limits[unsettled])
        targets = np.where(wanted[..., None], coefficient_rows(part.shift), 0)[:, wanted.any(0)]
        found = np.zeros_like(part.coef)
        found[:, wanted.any(0)] = limits_in_cone(settings, problem.members(unsettled), part, targets)
        limits[unsettled] = np.where(wanted, found, limits[unsettled])
    return solution


def limits_in_cone(settings: Settings, problem: Problem, solution: Solution, targets: np.ndarray) -> np.ndarray:
    """For each member's centred rows `targets`, `(B, m, p)`: +inf, -inf, or NaN where the directions disagree."""
    gaps = solution.gaps
    assert gaps is not None
    free = free_directions(gaps)
    order = np.argsort(~free, axis=-1, kind="stable")[:, : free.sum(-1).max()]
    free = np.take_along_axis(free, order, 1)
    null = np.take_along_axis(gaps.null, order[..., None], 1) * free[..., None]

    used = clean_rows(problem, settings.family, design_row_sizes(problem.X))[0].weight > 0
    columns = np.where(used[..., None, :], to_columns(problem.X, settings.intercept) - solution.shift[..., None], 0)
    movement = gaps.direction[:, None] @ columns
    separated = np.abs(movement) > 0.5
    some = separated.any((0, 1))
    # Dividing each row by its margin, and then whitening, makes the thinnest cone round.
    rays = (null @ columns[..., some] / np.where(separated, movement, np.inf)[..., some]).astype(np.float64)
    signs = np.sign(targets @ gaps.direction[..., None])
    targets = (signs * targets) @ null.mT
    for ridge in (1e-13, 0):
        gram = rays @ rays.mT
        diagonal = np.einsum("bkk->bk", gram)
        diagonal += ridge * diagonal + ~free
        root = inverse_root(gram)
        rays, targets = root.mT @ rays, targets @ root
    rays, targets = _unit(rays, 1), _unit(targets, 2)

    count, m, k = targets.shape
    tolerance = float(np.finfo(settings.dtype).eps) ** 0.45
    inside = np.zeros((count, m), bool)
    for at in spans(m, (1 << 21) // (count * (k * k + rays.shape[-1]))):
        inside[:, at] = _in_cone(rays, targets[:, at], tolerance)
    return np.where(inside & (signs[..., 0] != 0), np.copysign(np.inf, signs[..., 0]), np.nan)


def _unit(vectors: np.ndarray, axis: int) -> np.ndarray:
    length = np.sqrt((vectors * vectors).sum(axis, keepdims=True))
    return vectors / np.where(length > 0, length, 1)


def _in_cone(rays: np.ndarray, targets: np.ndarray, tolerance: float) -> np.ndarray:
    """Nonnegative least squares of each of `(B, m, k)` targets on `(B, k, n)` rays, by Goldfarb and Idnani's method.

    SciPy's solver takes one problem at a time, which is most of a batch's time. Here problems lie along the last axis.
    """
    count, m, k = targets.shape
    inside = np.zeros(count * m, bool)
    problems = np.arange(count * m)
    residual = targets.reshape(-1, k).T.copy()
    entering, amount = np.zeros_like(residual), np.zeros(len(problems))
    # Up to k rays are held, with their multipliers and the rows of their pseudo-inverse.
    multipliers, held, dual = np.zeros_like(residual), np.zeros((k, *residual.shape)), np.zeros((k, *residual.shape))
    ready = np.ones(len(problems), bool)
    for _ in range(20 * k + 20):
        size = np.sqrt((residual * residual).sum(0))
        inside[problems[size < tolerance]] = True
        going = size >= tolerance
        priced = np.flatnonzero(ready & going)
        members, slots = np.unique(problems[priced] // m, return_inverse=True)
        grid = np.zeros((len(members), m, k))
        grid[slots, problems[priced] % m] = residual[:, priced].T
        best = (grid @ (rays if len(members) == count else rays[members])).argmax(-1)[slots, problems[priced] % m]
        entering[:, priced], amount[priced] = rays[members[slots], :, best].T, 0
        gain = (entering * residual).sum(0)
        going &= gain > 1e-3 * tolerance * size
        if not going.all():
            state = (problems, residual, entering, amount, multipliers, held, dual, gain)
            problems, residual, entering, amount, multipliers, held, dual, gain = (a[..., going] for a in state)
        if not len(problems):
            break

        each = np.arange(len(problems))
        mixture = np.einsum("ijp,jp->ip", dual, entering)
        across = entering - np.einsum("ijp,ip->jp", held, mixture)
        square = (across * across).sum(0)
        vacant = ~held.any(1)
        full_step = np.where(vacant.any(0) & (square > 1e-22), gain / square, np.inf)
        ratios = np.where(mixture > 1e-13, multipliers / mixture, np.inf)
        blocking = ratios.argmin(0)
        ready = full_step <= ratios[blocking, each]
        step = np.nan_to_num(np.minimum(full_step, ratios[blocking, each]), posinf=0)
        residual, multipliers, amount = residual - step * across, multipliers - step * mixture, amount + step
        # Either the entering ray takes a vacant slot, or the blocking ray gives up its own.
        slot = np.where(ready, vacant.argmax(0), blocking)
        vector = np.where(ready, across, dual[blocking, :, each].T)
        scaled = np.nan_to_num(vector / (vector * vector).sum(0))
        dual -= np.where(ready, mixture, np.einsum("ijp,jp->ip", dual, vector))[:, None] * scaled
        dual[slot, :, each], held[slot, :, each] = (scaled * ready).T, (entering * ready).T
        multipliers[slot, each] = amount * ready
    return inside.reshape(count, m)
