"""Regression quantiles by a primal-dual interior-point method with Mehrotra's corrector, for a block of members.

The dual asks for a share in [0, 1] of each row's weight, 1 above the fit and 0 below it, that balances the design.
"""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, choose, namespace, while_loop
from jaxstat.engine.designs import Design, row_totals
from jaxstat.engine.likelihood import solve_with
from jaxstat.engine.linalg import inverse_root

_TO_BOUNDARY = 0.9995


class Program(NamedTuple):
    design: Design
    """Nearly orthonormal, with zeros for aliased columns."""
    weight: Array
    balance: Array
    """What the design's product with the weighted shares must be."""


class _Point(NamedTuple):
    share: Array
    rest: Array
    """One less the share, which it keeps the digits of."""
    below: Array
    above: Array
    """The residual is `above - below`."""
    coef: Array
    gap: Array
    imbalance: Array
    """The part of the start's that is left."""


def solve_program(
    program: Program, residual: Array, scale: Array, tol: float, max_iter: int, share: Array = None
) -> tuple[Array, Array, Array]:
    """From residuals that are about `scale` from their final values: the coefficients' change, the steps, and success.

    It stops when the objective is within `tol` times `scale` times a typical weight of its least value. `share` is a
    start that is in balance, if one is known.
    """
    design, weight, balance = program
    xp, eps = namespace(weight, residual), float(np.finfo(weight.dtype).eps)
    total = row_totals(weight)
    unit = total / row_totals((weight > 0).astype(weight.dtype))
    residual = xp.where(weight > 0, residual / xp.where(scale > 0, scale, 1)[:, None], 0)
    below, above = xp.maximum(-residual, 0) + 1, xp.maximum(residual, 0) + 1
    imbalance = 0 * total + (share is None)
    share, rest = (above / (above + below), below / (above + below)) if share is None else (share, 1 - share)
    share, rest = share + 0 * residual, rest + 0 * residual
    gap = row_totals(weight * (share * below + rest * above))
    start = _Point(share, rest, below, above, 0 * balance, gap, imbalance)

    def advance(state: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        point, running, steps = state
        moved = _step(program, point, total, running)
        sound = xp.isfinite(moved.gap + moved.coef.sum(-1))
        kept = choose(sound, moved[4:], point[4:])
        done = (moved.gap <= tol * unit) & (moved.imbalance <= tol)
        return _Point(*moved[:4], *kept), running & sound & ~done & (steps + 1 < max_iter), steps + running

    end, _, steps = while_loop(lambda s: s[1].any(), advance, (start, total > 0, xp.zeros(len(total), xp.int32)))
    error = design.score(weight * end.share) - balance
    solved = (end.gap <= max(tol, eps**0.6) * total) & ((error * error).sum(-1) <= max(tol**2, eps**0.8) * total)
    return end.coef * scale[:, None], steps, solved


def _step(program: Program, point: _Point, total: Array, running: Array) -> _Point:
    (design, weight, balance), (share, rest, below, above, coef, gap, imbalance) = program, point
    xp, p = namespace(share), coef.shape[-1]
    per_share, per_rest = 1 / share, 1 / rest
    give = xp.where(weight > 0, 1 / (below * per_share + above * per_rest), 0)
    information = design.information(weight * give)
    # Where the optimum is not unique the matrix tends to a singular one.
    diagonal = xp.diagonal(information, axis1=-2, axis2=-1)
    floor = 16 * float(np.finfo(coef.dtype).eps) * diagonal.sum(-1, keepdims=True) + (diagonal == 0)
    root = inverse_root(information + floor[:, None] * xp.eye(p, dtype=coef.dtype))

    def direction(pull: Array) -> tuple[Array, Array]:
        change = solve_with(root, design.score(weight * (give * pull + share)) - balance)
        return change, give * (pull - design.predict(change))

    def length(first: Array, second: Array) -> Array:
        """From the rates at which two positive variables fall."""
        return (_TO_BOUNDARY / xp.maximum(xp.maximum(first, second).max(-1), _TO_BOUNDARY))[:, None]

    shift = direction(above - below)[1]
    gain, loss = shift * per_share, shift * per_rest
    primal, dual = length(-gain, loss), length(1 + gain, 1 - loss)
    low, high = share * below * (1 + primal * gain), rest * above * (1 - primal * loss)
    predicted = row_totals(weight * (low * (1 - dual * (1 + gain)) + high * (1 - dual * (1 - loss))))
    target = ((predicted / gap) ** 3 * gap / (2 * total))[:, None]

    push_below = target * per_share + gain * below * (1 + gain)
    push_above = target * per_rest - loss * above * (1 - loss)
    change, shift = direction(above - below + push_below - push_above)
    fall_below = xp.where(weight > 0, 1 + shift * per_share - push_below / below, 0)
    fall_above = xp.where(weight > 0, 1 - shift * per_rest - push_above / above, 0)
    primal, dual = (
        xp.where(running[:, None], length(*rates), 0)
        for rates in ((-shift * per_share, shift * per_rest), (fall_below, fall_above))
    )
    share, rest = share + primal * shift, rest - primal * shift
    below, above = below * (1 - dual * fall_below), above * (1 - dual * fall_above)
    gap = row_totals(weight * (share * below + rest * above))
    return _Point(share, rest, below, above, coef + dual * change, gap, imbalance * (1 - primal[:, 0]))
