"""Separation, decided by proof: a direction that moves some rows toward their limits and leaves the rest alone.

A Newton step shows which rows to suspect. With `g` and `-h` a row's first two derivatives and `m` the step's change in
its predictor, `X'(g - h m) = 0`; if that keeps the sign of `g` in every row that could run off, nothing separates.
"""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, choose, namespace, update_members, while_loop
from jaxstat.engine.basis import Basis, orthonormalise
from jaxstat.engine.likelihood import Likelihood, weigh
from jaxstat.engine.newton import Iterate
from jaxstat.engine.problem import recentre
from jaxstat.engine.products import vecmat
from jaxstat.engine.sources import InMemory


class Partition(NamedTuple):
    """The rows not yet proved to be separated, and a direction that separates those that are."""

    active: Array
    basis: Basis
    direction: Array
    """In the coordinates of `basis.shift`."""


def suspect_rows(likelihood: Likelihood, end: Iterate, signs: Array) -> Array:
    """The rows that could run off and fail the test, or whose score is lost in the others' rounding."""
    source, (coef, family) = likelihood.source, likelihood.split(end.point)
    assert isinstance(source, InMemory)
    rows = source.rows
    xp = namespace(coef)
    eta = source.design.predict(coef)
    terms = family.terms(eta if rows.offset is None else eta + rows.offset, rows.y)
    slope, bend = weigh(rows, terms.slopes[0]), weigh(rows, terms.bends[0][0])
    lost = float(np.finfo(slope.dtype).eps) ** 0.6 * (xp.abs(slope) + xp.abs(bend)).sum(-1, keepdims=True)
    passes = signs * (slope / 2 - bend * source.design.predict(end.step[:, : coef.shape[-1]])) > lost
    # An iterate that has every row on its own side is a separating direction already.
    complete = ((signs * eta > 0) | (rows.weight == 0)).all(-1, keepdims=True)
    return (rows.weight > 0) & (signs != 0) & (complete | ~passes)


def remove_separated(
    intercept: bool, partition: Partition, columns: Array, suspects: Array, signs: Array, end: Iterate, ridge: Array
) -> Partition:
    """Take out the suspects that a direction in the other rows' null space moves their own way, if it harms none.

    If there are none, and the Hessian has lost the suspects in rounding, the basis is changed for one that keeps them.
    """
    xp = namespace(suspects)
    old = partition.basis
    guesses = xp.stack([old.coefficients(end.step), old.coefficients(end.point)], axis=1)[..., : old.shift.shape[-1]]
    eps = float(np.finfo(guesses.dtype).eps)

    def attempt(
        state: tuple[Array, ...],
        columns: Array,
        signs: Array,
        guesses: Array,
        partition: Partition,
        ridge: Array,
        persist: Array,
    ) -> tuple[Array, ...]:
        suspects, old = state[1], partition.basis
        rest = partition.active & ~suspects
        basis = orthonormalise(columns, rest, intercept, old.kept, ridge)
        null = xp.where((old.kept & ~basis.kept)[..., None], basis.null, 0)
        moves = null @ (columns - basis.shift[..., None])
        gains = xp.where(suspects[:, None], signs[:, None] * moves, 0)
        # Three mixtures of the null vectors: the step's, the iterate's, and each vector's own best multiple.
        squares = (gains * gains).sum(-1)
        own = gains.sum(-1) / xp.where(squares > 0, squares, 1)
        mixtures = xp.concatenate([recentre(guesses, (basis.shift - old.shift)[:, None]), own[:, None]], axis=1)
        gain = mixtures @ gains
        leak = xp.where(rest[:, None], xp.abs(mixtures @ moves), 0).max(-1, keepdims=True)
        noise = eps**0.65 * xp.abs(gain).max(-1, keepdims=True) + 16 * leak
        moved = (gain > noise) & (gain >= -noise).all(-1, keepdims=True)
        best = xp.arange(3) == xp.argmax(moved.sum(-1), axis=-1)[:, None]
        proved = (moved & best[..., None]).any(1)
        least = xp.where(moved & best[..., None], gain, xp.inf).min((1, 2))
        direction = vecmat(xp.where(best[..., None], mixtures, 0).sum(1), null) / least[:, None]
        # Suspects that do not move go back, and the proof is made again with them among the rest.
        # Where Newton's method has no more to tell, the same goes for those that the least harmful mixture harms.
        harmed = gain < -noise
        mildest = xp.arange(3) == xp.argmin(xp.where(harmed.any(-1), harmed.sum(-1), harmed.shape[-1] + 1), -1)[:, None]
        unharmed = suspects & ~(harmed & mildest[..., None]).any(1) & (persist & harmed.any((1, 2)))[:, None]
        remaining = choose(proved.any(-1), proved, unharmed)
        again = (remaining != suspects).any(-1) & remaining.any(-1)
        graded = update_members(state[-1], _graded, state[-2], columns, partition, rest, basis)
        return again, remaining, basis, direction, graded, xp.zeros_like(again)

    unsound = ~end.curvature.proper & suspects.any(-1)
    _, proved, basis, direction, graded, _ = while_loop(
        lambda state: state[0].any(),
        lambda state: update_members(state[0], attempt, state, columns, signs, guesses, partition, ridge, unsound),
        (suspects.any(-1), suspects, old, partition.direction, old, unsound),
    )
    kept = Partition(partition.active, graded, recentre(partition.direction, graded.shift - old.shift))
    kept = choose(unsound, kept, partition)
    # Rows taken out earlier must still move their own way, so their direction is made to dominate.
    earlier = recentre(partition.direction, basis.shift - old.shift)
    centred = columns - basis.shift[..., None]
    before, now = (xp.abs((vector[:, None] @ centred)[:, 0]) for vector in (earlier, direction))
    factor = 1 + xp.where(before > 0.5, now / xp.maximum(before, 0.5), 0).max(-1, keepdims=True)
    return choose(proved.any(-1), Partition(partition.active & ~proved, basis, factor * earlier + direction), kept)


def _graded(_: Basis, columns: Array, partition: Partition, rest: Array, basis: Basis) -> Basis:
    """A basis for all the active rows: `basis`, that of the `rest`, and its null vectors, exactly zero there."""
    xp, old = namespace(columns, rest), partition.basis
    free, centred = old.kept & ~basis.kept, columns - basis.shift[..., None]
    moves = xp.where((partition.active & ~rest)[:, None] & free[..., None], basis.null @ centred, 0)
    size = xp.where(free, xp.abs(moves).max(-1), 1)[..., None]
    moves = xp.where(xp.abs(moves) > float(np.finfo(size.dtype).eps) ** 0.65 * size, moves / size, 0)
    return old._replace(
        columns=xp.where(partition.active[:, None], basis.transform @ centred, 0) + moves,
        shift=basis.shift,
        transform=xp.where(free[..., None], basis.null / size, basis.transform),
        inverse=basis.inverse + free[..., None] * size * xp.eye(free.shape[-1], dtype=size.dtype),
        null=recentre(old.null, (basis.shift - old.shift)[:, None]),
    )
