"""The Newton solver, for a block of members at once."""

from typing import NamedTuple, Protocol

from jaxstat.backend import Array, branch, choose, namespace, while_loop
from jaxstat.engine.linalg import matvec, vecmat

RUNNING, CONVERGED, STUCK = 0, 1, 2


class Curvature(NamedTuple):
    root: Array
    """`root @ root.T` is the inverse of minus the Hessian, or of a positive definite stand-in for it."""
    proper: Array
    """Whether it is the Hessian's own, and accurate."""


class Evaluation(NamedTuple):
    value: Array
    """None where the objective is concave and smooth enough for its gradient alone to control the steps."""
    gradient: Array
    reference: Array
    """What a step's squared length in the Hessian's metric is measured against; None if `scale` measures steps."""
    curvature: Curvature | None


class Objective(Protocol):
    @property
    def scale(self) -> Array: ...

    @property
    def has_value(self) -> bool: ...

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation: ...


class Policy(NamedTuple):
    tol: float
    max_iter: Array
    """A number, or one for each member."""
    persistent: bool = False
    """Whether to carry on through poor curvature and many halvings. If not, hard members are left for a second pass."""
    reuse_curvature: bool = False
    """Whether to keep a Hessian for as long as the steps shrink quickly."""
    final_curvature: bool = True
    """Whether the Hessian at the solution is wanted."""


class Iterate(NamedTuple):
    point: Array
    step: Array
    """The full Newton step from `point`."""
    value: Array
    slope: Array
    size: Array
    curvature: Curvature
    drift: Array
    """How far the iterate has moved since its Hessian was formed."""
    rate: Array
    """The factor by which the next step is expected to be smaller."""
    fraction: Array
    n_iter: Array
    phase: Array

    @property
    def converged(self) -> Array:
        return self.phase == CONVERGED

    @property
    def estimate(self) -> Array:
        return choose(self.converged, self.point + self.step, self.point)


def newton(objective: Objective, start: Array, policy: Policy, curvature: Curvature | None = None) -> Iterate:
    """Maximise from `start`, `(B, p)`. `curvature` may give an approximate Hessian to begin with."""
    xp = namespace(start)
    zero = xp.zeros(len(start), start.dtype)
    count = xp.zeros(len(start), xp.int32)
    drift = zero
    if curvature is None:
        curvature = Curvature(xp.zeros(start.shape + start.shape[-1:], start.dtype), count > 0)
        drift = zero + xp.inf
    phase = xp.where(count < policy.max_iter, count + RUNNING, STUCK)
    first = Iterate(start, xp.zeros_like(start), zero, zero, zero, curvature, drift, zero, zero + 1, count, phase)
    return while_loop(lambda state: (state.phase == RUNNING).any(), lambda state: _try(objective, policy, state), first)


def _try(objective: Objective, policy: Policy, state: Iterate) -> Iterate:
    """Evaluate the next trial point, then move there or halve the step."""
    xp = namespace(state.point)
    eps = float(xp.finfo(state.point.dtype).eps)
    running, first = state.phase == RUNNING, state.n_iter == 0
    trial = state.point + state.fraction[:, None] * state.step
    drift = state.drift + state.fraction * state.size
    if policy.reuse_curvature:
        fresh = _needs_curvature(policy, state, drift)
        at = branch(
            fresh,
            lambda: objective.evaluate(trial, True),
            lambda: objective.evaluate(trial, False)._replace(curvature=state.curvature),
        )
    else:
        fresh, at = True, objective.evaluate(trial, True)
    assert at.curvature is not None

    whitened = vecmat(at.gradient, at.curvature.root)
    step, slope = matvec(at.curvature.root, whitened), (whitened * whitened).sum(-1)
    if at.reference is None:
        size = xp.sqrt(((step * objective.scale) ** 2).sum(-1))
        # A step from a flat stretch of the likelihood can be astronomically long.
        fraction = xp.minimum(1, (10 + xp.sqrt(((trial * objective.scale) ** 2).sum(-1))) / size)
    else:
        size = xp.sqrt(slope / xp.where(slope > 0, at.reference, 1))
        fraction = xp.ones_like(size)

    value = state.value
    better = (at.gradient * state.step).sum(-1) >= -0.9 * state.slope
    if objective.has_value:
        value = at.value
        # Close to the maximum, rounding hides the gain in value but not the fall in slope.
        better = (value > state.value) | (better & (state.size < eps**0.25))
    accepted = running & xp.isfinite(slope + size + value) & (first | better | (state.size < eps**0.375))

    ratio = xp.where(first, 0, size / xp.maximum(state.size, eps))
    settled = (size <= policy.tol) | ((size <= eps**0.375) & (ratio > 0.7) & fresh)
    if policy.final_curvature:
        settled = settled & fresh
    n_iter = state.n_iter + 1
    spent = n_iter >= policy.max_iter
    if not policy.persistent:
        # A few members still far from their maximum must not hold up the whole block.
        spent = spent | ~at.curvature.proper | ((n_iter >= 6) & (size > 0.1) & (4 * running.sum() <= len(size)))
    phase = xp.where(settled & at.curvature.proper, CONVERGED, xp.where(settled | spent, STUCK, RUNNING))
    rate = xp.where(fresh, xp.minimum(size, 0.1), xp.where(state.drift == 0, 2, 1) * ratio)
    drift = xp.where(fresh, 0, drift)
    moved = Iterate(
        trial, step, value, slope, size, at.curvature, drift, rate, fraction, n_iter, phase.astype(xp.int32)
    )

    exhausted = first | (
        state.fraction * xp.minimum(state.size, 1e30) < (eps if policy.persistent else state.size / 16)
    )
    halved = state._replace(fraction=state.fraction / 2, phase=xp.where(running & exhausted, STUCK, state.phase))
    return choose(accepted, moved, halved)


def _needs_curvature(policy: Policy, state: Iterate, drift: Array) -> Array:
    idle = state.phase != RUNNING
    stale = (~idle & ((drift > 0.25) | (state.rate > 0.25))).any()
    if not policy.final_curvature:
        return stale
    return stale | (idle | ((state.n_iter > 1) & (state.size * state.rate <= policy.tol))).all()
