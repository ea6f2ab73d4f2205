"""The derivative of a fit, by the implicit function theorem on the observed Hessian.

The rule is built from the solution and from differentiable operations alone, so it holds to any order.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstat.backend import Array
from jaxstat.engine.basis import with_tail
from jaxstat.engine.designs import to_columns
from jaxstat.engine.problem import Problem, Settings, Solution, clean_rows, design_row_sizes, joint_root, recentre
from jaxstat.errors import Status
from jaxstat.families import RowFamily

Function = Callable[[Any, Array], Array]
"""Of the data and a point."""


def point_tangent(score: Function, data: Any, change: Any, point: Array, root: Array, exact_root: bool = True) -> Array:
    """How a zero of `score` moves with the data, in the coordinates that `root` whitens, as `score` itself is.

    `root` must invert the score's derivative, unless `exact_root` is false.
    """
    push = jax.jvp(lambda data: score(data, point), (data,), (change,))[1]
    if exact_root:
        return push
    return jnp.linalg.inv(_unused(root) - jax.jacfwd(score, 1)(data, point) @ root) @ push


def root_tangent(information: Function, motion: tuple[tuple, tuple], root: Array) -> Array:
    """How `root` moves, given the information that it whitens. A triangular root stays triangular."""
    change = jax.jvp(information, *motion)[1]
    return -root @ (jnp.triu(change) - jnp.diag(jnp.diagonal(change)) / 2)


def reach(alive: Array, change: Any) -> Array:
    """Makes a member without estimates depend on every input, so that `withhold`'s NaN does too in reverse mode."""
    return jnp.where(alive, 0, sum(part.sum() for part in jax.tree.leaves(change) if part.dtype != jax.float0))


def _unused(root: Array) -> Array:
    """The root has no columns for what was not estimated; these stand in for them."""
    return jnp.diag((root == 0).all(0).astype(root.dtype))


def solution_tangent(settings: Settings, problem: Problem, change: Problem, solution: Solution) -> Solution:
    """How one member's GLM solution moves when its data move by `change`."""
    assert solution.gaps is not None
    p, back = len(solution.coef), -solution.shift
    alive = (solution.status < Status.NOT_CONVERGED) & (solution.root != 0).any()
    direction = recentre(solution.gaps.direction, back)

    def raw(values: Array) -> Array:
        """From centred coordinates, along the first axis."""
        return with_tail(lambda head: recentre(head, back), values.T, back).T

    def rows_at(problem: Problem, point: Array) -> tuple[Array, RowFamily, Array, Array, Array, Array]:
        """The columns, the family, and each row's predictor, response and weight; and `nobs`."""
        rows, census = clean_rows(problem, settings.family, lax.stop_gradient(design_row_sizes(problem.X)))
        columns = to_columns(jnp.where(jnp.isfinite(problem.X), problem.X, 0), settings.intercept)
        family = rows.family(settings.family, point[p:])
        eta = point[:p] @ columns + (0 if rows.offset is None else rows.offset)
        # A row of weight zero stays in while its terms are finite: its weight has a derivative too.
        finite = jnp.isfinite(sum(term**2 for term in family.derivatives(lax.stop_gradient(eta), rows.y)))
        counts = ((rows.weight > 0) | finite) & family.contains(eta) & (jnp.abs(direction @ columns) < 0.5) & alive
        # The others get a sound row's values, and no weight.
        sound = jnp.argmax(jnp.where(counts, rows.weight, -1))
        harmless = (jnp.where(alive, lax.stop_gradient(a[sound]), family.harmless_eta) for a in (eta, rows.y))
        eta, y = (jnp.where(counts, a, stand_in) for a, stand_in in zip((eta, rows.y), harmless, strict=True))
        return columns, family, eta, y, jnp.where(counts, rows.weight, 0), census.nobs

    def information(root: Array, expected: bool) -> Function:
        def whitened(problem: Problem, point: Array) -> Array:
            columns, family, eta, y, weight, _ = rows_at(problem, point)
            bends = [[family.expected_curvature(eta)]] if expected else family.terms(eta, y, False).bends
            parts = [root[:p].T @ columns, *(row[:, None] + 0 * weight for row in root[p:])]
            total = sum((a * (weight * bends[i][j])) @ b.T for i, a in enumerate(parts) for j, b in enumerate(parts))
            return total if problem.ridge is None else total + (root[:p].T * problem.ridge) @ root[:p]

        return whitened

    centred_root = joint_root(solution)
    root = raw(centred_root)
    point = raw(solution.coef if solution.extra is None else jnp.concatenate([solution.coef, solution.extra]))

    def score(problem: Problem, point: Array) -> Array:
        columns, family, eta, y, weight, _ = rows_at(problem, point)
        slope, *others = (weight * slope for slope in family.terms(eta, y, False, False).slopes)
        own = columns @ slope - (0 if problem.ridge is None else problem.ridge * point[:p])
        if settings.firth:
            observed = information(root, False)
            own = own + jax.grad(lambda at: jnp.linalg.slogdet(observed(problem, at) + _unused(root))[1] / 2)(point)
        return root.T @ jnp.concatenate([own, *(other.sum(keepdims=True) for other in others)])

    def summaries(problem: Problem, point: Array) -> tuple[Array, Array]:
        _, family, eta, y, weight, nobs = rows_at(problem, point)
        return (weight * family.pearson_residual(eta, y) ** 2).sum() if family.has_dispersion else 0 * nobs, nobs

    push = point_tangent(score, problem, change, point, root, exact_root=not settings.firth)
    motion = ((problem, point), (change, root @ push))
    pearson, nobs = jax.jvp(summaries, *motion)[1]
    route = reach(alive, change)
    moved, turned = centred_root @ push + route, root_tangent(information(root, False), motion, centred_root) + route
    tangent = jax.tree.map(jnp.zeros_like, solution)
    tangent = tangent._replace(coef=moved[:p], root=turned[:p, :p], pearson=pearson + route, nobs=nobs)
    if solution.extra is not None:
        tangent = tangent._replace(extra=moved[p:], extra_root=turned[:, p:])
    if settings.expected:
        expected = information(raw(solution.expected_root), True)
        tangent = tangent._replace(expected_root=root_tangent(expected, motion, solution.expected_root) + route)
    return tangent
