"""Links whose predictor has a finite range: a start inside it, and a maximum on its edge."""

import math

import numpy as np

from jaxstat.backend import Array, choose, namespace, while_loop
from jaxstat.engine.designs import Design
from jaxstat.engine.likelihood import Likelihood, predictor
from jaxstat.engine.newton import Iterate, Policy, newton
from jaxstat.engine.problem import Rows
from jaxstat.engine.sources import InMemory, Source
from jaxstat.engine.starts import working_terms
from jaxstat.families import GLMFamily

_BARRIER_STAGES = 6


def touches_edge(source: Source, family: GLMFamily, end: Iterate, start: Array = 0, digits: float = 0.85) -> Array:
    """Whether a row that pushes toward an edge is at it to that share of the digits, or is still closing on it."""
    xp = namespace(end.point)
    size = xp.ones((len(end.point), 1), end.point.dtype)
    if family.has_units and not family.is_binomial:
        size = xp.sqrt(((xp.maximum(xp.abs(end.point), xp.abs(start)) * source.scale) ** 2).sum(-1, keepdims=True))
    margin = float(np.finfo(size.dtype).eps) ** digits * size

    def count(design: Design, rows: Rows) -> Array:
        before, after = (family.room(predictor(design, rows, point)) for point in (end.point, end.point + end.step))
        return ((after <= margin + 0.75 * before) & family.at_edge(rows.y) & (rows.weight > 0)).sum(-1)

    return source.total(count) > 0


def soften(likelihood: Likelihood, amount: Array) -> Likelihood:
    """Move the responses at an edge inward. For these likelihoods that adds a logarithmic barrier."""
    source, family = likelihood.source, likelihood.family
    assert isinstance(source, InMemory) and isinstance(family, GLMFamily)
    y = source.rows.y
    inside = family.initial_mean(y, likelihood.average())
    softened = namespace(inside).where(family.at_edge(y), y + amount * (inside - y), y)
    return likelihood._replace(source=source._replace(rows=source.rows._replace(y=softened)))


def feasible_start(likelihood: Likelihood) -> Array:
    """Newton steps on the rows' predictors, each cut short of the edge, until the design can reproduce one."""
    source, family = likelihood.source, likelihood.family
    assert isinstance(source, InMemory) and isinstance(family, GLMFamily)
    xp = namespace(source.rows.weight)
    family = source.rows.family(family)
    guess = family.initial_mean(source.rows.y, likelihood.average())
    rows, used = source.rows._replace(y=guess), source.rows.weight > 0

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, feasible, eta, coef = state
        slope, bend = family.derivatives(eta, guess)
        bend = xp.maximum(bend, family.expected_curvature(eta))
        proposal = likelihood.regress(lambda *_: working_terms(rows, eta, slope, bend))[0]
        target = predictor(source.design, rows, proposal)
        outside = used & ~family.contains(target)
        room = family.room(eta)
        reach = xp.where(outside, 0.9 * room / (room - family.room(target)), 1).min(-1, keepdims=True)
        eta = xp.where(used, eta + reach * (target - eta), eta)
        return count + 1, feasible | ~outside.any(-1), eta, choose(feasible, coef, proposal)

    first = (xp.zeros((), xp.int32), ~used.any(-1), family.link.predictor(guess), xp.zeros_like(source.dropped))
    return while_loop(lambda state: (state[0] < 50) & ~state[1].all(), advance, first)[3]


def maximise_bounded(likelihood: Likelihood, start: Array, policy: Policy) -> tuple[Iterate, Array, Array]:
    """Newton's method, then for members that jam against an edge, the barrier's path and Newton's method again.

    Returns the last iterate, whether it is the maximum, and whether that lies on an edge.
    """
    family, source = likelihood.family, likelihood.source
    assert isinstance(family, GLMFamily)
    xp = namespace(start)
    shrink = math.exp(math.log(np.finfo(start.dtype).eps) * 0.7 / _BARRIER_STAGES)
    has_edge = source.total(lambda _, rows: (family.at_edge(rows.y) & (rows.weight > 0)).any(-1))

    def stage(state: tuple[Array, Iterate, Array, Array]) -> tuple[Array, Iterate, Array, Array]:
        index, last, finished, total = state
        barrier = (index > 0) & (index <= _BARRIER_STAGES)
        amount = xp.where(barrier, shrink ** index.astype(start.dtype), 0)
        budget = xp.where(has_edge, xp.minimum(policy.max_iter, xp.where(barrier, 100, 12)), policy.max_iter)
        point = xp.where(index <= 1, start, last.point)
        end = newton(soften(likelihood, amount), point, policy._replace(max_iter=xp.where(finished, 0, budget)))
        moved = ~finished & (end.converged | (index <= _BARRIER_STAGES))
        return (
            index + 1,
            choose(moved, end, last),
            finished | (~barrier & end.converged) | ~has_edge,
            total + end.n_iter,
        )

    idle = newton(likelihood, start, policy._replace(max_iter=0))
    first = (xp.zeros((), xp.int32), idle, xp.zeros(len(start), bool), idle.n_iter)
    _, end, interior, n_iter = while_loop(lambda s: (s[0] <= _BARRIER_STAGES + 1) & ~s[2].all(), stage, first)
    # The barrier stops about the square root of its weight short of an edge that is only just active.
    on_edge = xp.where(interior, *(touches_edge(source, family, end, start, digits) for digits in (0.85, 0.25)))
    leaves = source.total(
        lambda d, rows: (~family.contains(predictor(d, rows, end.estimate)) & (rows.weight > 0)).any(-1)
    )
    end = end._replace(n_iter=n_iter, step=choose(leaves, xp.zeros_like(end.step), end.step))
    return end, end.converged & (interior | on_edge), on_edge
