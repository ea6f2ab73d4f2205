"""The Newton solver, for a block of members at once."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxstat.backend import Array, assign, branch, choose, namespace, while_loop
from jaxstat.engine.products import matvec, vecmat

RUNNING, CONVERGED, STUCK = 0, 1, 2
_DIVIDE_FROM = 8
_JAMMED_FROM, _SLIVER = 30, 1e-6
"""After this many steps, one that is cut to this share of its length and gains nothing ends the search."""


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
    """What a step's squared length in the Hessian's metric is measured against; None if there is no such scale."""
    curvature: Curvature | None


class Objective(Protocol):
    @property
    def has_value(self) -> bool: ...

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation: ...

    def measure(self, point: Array, step: Array, slope: Array, reference: Array) -> tuple[Array, Array]:
        """A step's size, free of units, and the share of it to try first. `slope` is the squared Newton decrement."""


class Policy(NamedTuple):
    tol: float
    max_iter: Array
    """A number, or one for each member."""
    persistent: bool = False
    """Whether to carry on through poor curvature and many halvings. If not, hard members are left for a second pass."""
    reuse_curvature: bool = False
    """Whether to keep a Hessian for as long as the steps shrink quickly."""
    final_curvature: bool = True
    """Whether the last step must be taken with the Hessian at the solution."""
    max_drift: Array = 0.25
    """How far the iterate may move before a kept Hessian is formed again."""
    extrapolate: bool = False
    """Whether `tol` applies to the step that is expected next, not to the last one."""
    divisible: bool = False
    """Whether every array of the objective leads with the member axis, or with one of length 1."""


class Guess(NamedTuple):
    """A Hessian from a cheaper fit. `drift` and `rate` are as in `Iterate`; an infinite drift marks it useless."""

    curvature: Curvature
    drift: Array
    rate: Array


class Iterate(NamedTuple):
    point: Array
    step: Array
    """The full Newton step from `point`."""
    whitened: Array
    """The gradient, times the curvature's root."""
    value: Array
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


def newton(objective: Objective, start: Array, policy: Policy, guess: Guess | None = None) -> Iterate:
    """Maximise from `start`, `(B, p)`."""
    xp = namespace(start)
    zero = xp.zeros(len(start), start.dtype)
    count = xp.zeros(len(start), xp.int32)
    if guess is None:
        guess = Guess(Curvature(xp.zeros(start.shape + start.shape[-1:], start.dtype), count > 0), zero + xp.inf, zero)
    phase = xp.where(count < policy.max_iter, count + RUNNING, STUCK)
    first = Iterate(start, xp.zeros_like(start), xp.zeros_like(start), zero, zero, *guess, zero + 1, count, phase)
    return _iterate(objective, policy, first)


def _iterate(objective: Objective, policy: Policy, state: Iterate) -> Iterate:
    """On the host, the last few members go on by themselves, so that a hard one costs its own time and no more."""
    step, size = partial(_try, objective, policy), len(state.phase)
    if not (policy.divisible and namespace(state.point) is np and size >= _DIVIDE_FROM):
        return while_loop(lambda state: (state.phase == RUNNING).any(), step, state)
    state = while_loop(lambda state: np.count_nonzero(state.phase == RUNNING) > size // 4, step, state)
    running = state.phase == RUNNING
    if not running.any():
        return state

    def of_running(leaf: Any) -> Any:
        return leaf[running] if isinstance(leaf, np.ndarray) and leaf.shape[:1] == (size,) else leaf

    rest = _iterate(*jax.tree.map(of_running, (objective, policy, state)))
    return jax.tree.map(lambda whole, part: assign(whole.copy(), running, part), state, rest)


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
            lambda: _with_secant_curvature(objective.evaluate(trial, False), state),
        )
    else:
        fresh, at = True, objective.evaluate(trial, True)
    assert at.curvature is not None

    whitened = vecmat(at.gradient, at.curvature.root)
    step, slope = matvec(at.curvature.root, whitened), (whitened * whitened).sum(-1)
    size, fraction = objective.measure(trial, step, slope, at.reference)

    value = state.value
    promised = (state.whitened * state.whitened).sum(-1)
    better = (at.gradient * state.step).sum(-1) >= -0.9 * promised
    if objective.has_value:
        value = at.value
        # Rounding can hide the gain in value, close to the maximum or beside huge counts, but not the fall in slope.
        level = (state.size < eps**0.25) | (value >= state.value - 64 * eps * xp.abs(state.value))
        better = (value > state.value) | (level & (better | (promised < eps**1.5 * xp.abs(value))))
    accepted = running & xp.isfinite(slope + size + value) & (first | better | (state.size < eps**0.375))

    ratio = xp.where(first, 0, size / xp.maximum(state.size, eps))
    rate = xp.where(fresh, xp.minimum(size, 0.1), xp.where(first, state.rate, ratio * xp.where(state.drift == 0, 2, 1)))
    settled = ((size * rate if policy.extrapolate else size) <= policy.tol) | (
        (size <= eps**0.375) & (ratio > 0.7) & fresh
    )
    if policy.final_curvature:
        settled = settled & fresh
    n_iter = state.n_iter + 1
    spent = n_iter >= policy.max_iter
    if not policy.persistent:
        # A few members still far from their maximum must not hold up the whole block.
        straggling = (n_iter >= 4) & (size > 0.1) & (ratio > 0.6) & (4 * running.sum() <= len(size))
        spent = spent | straggling | ~at.curvature.proper
    elif objective.has_value:
        # Against an edge, or in a direction that is only rounding, slivers of steps gain nothing however many they are.
        gains_nothing = value - state.value <= 64 * eps * xp.abs(value)
        spent = spent | ((n_iter >= _JAMMED_FROM) & (state.fraction < _SLIVER) & gains_nothing)
    phase = xp.where(settled & at.curvature.proper, CONVERGED, xp.where(settled | spent, STUCK, RUNNING))
    drift = xp.where(fresh, 0, drift)
    moved = Iterate(
        trial, step, whitened, value, size, at.curvature, drift, rate, fraction, n_iter, phase.astype(xp.int32)
    )

    exhausted = first | (
        state.fraction * xp.minimum(state.size, 1e30) < (eps if policy.persistent else state.size / 16)
    )
    halved = state._replace(fraction=state.fraction / 2, phase=xp.where(running & exhausted, STUCK, state.phase))
    return choose(accepted, moved, halved)


def _with_secant_curvature(at: Evaluation, state: Iterate) -> Evaluation:
    """The kept Hessian, corrected along the last step by the BFGS formula."""
    xp = namespace(state.point)
    root = state.curvature.root
    taken = state.fraction[:, None] * state.whitened
    change = state.whitened - vecmat(at.gradient, root)
    length, bend = (taken * taken).sum(-1, keepdims=True), (taken * change).sum(-1, keepdims=True)
    # A large correction means rounding noise or a Hessian that is about to be formed again.
    mild = xp.abs(bend - length) < length / 2
    update = xp.where(mild, taken / xp.sqrt(length) / xp.sqrt(bend) - change / bend, 0)
    root = root + (state.fraction[:, None] * state.step)[..., None] * update[:, None]
    return at._replace(curvature=state.curvature._replace(root=root))


def _needs_curvature(policy: Policy, state: Iterate, drift: Array) -> Array:
    idle = state.phase != RUNNING
    stale = (~idle & ((drift > policy.max_drift) | (state.rate > 0.25))).any()
    if not policy.final_curvature:
        return stale
    return stale | (idle | ((state.n_iter > 0) & (state.size * state.rate <= policy.tol))).all()
