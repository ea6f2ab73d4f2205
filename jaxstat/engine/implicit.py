"""The derivative of a fit, by the implicit function theorem on the observed Hessian.

The rule is built from the solution and from differentiable operations alone, so it holds to any order.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, namespace
from jaxstat.engine.designs import to_columns
from jaxstat.engine.problem import Problem, Settings, Solution, clean_rows, design_row_sizes, recentre
from jaxstat.errors import Status


def solution_tangent(settings: Settings, problem: Problem, change: Problem, solution: Solution) -> Solution:
    """How one member's solution moves when its data move by `change`."""
    family, shift = settings.family, solution.shift
    assert solution.gaps is not None
    coef, direction = recentre(solution.coef, -shift), recentre(solution.gaps.direction, -shift)

    def raw(root: Array) -> Array:
        return recentre(root.T, -shift).T

    def terms(problem: Problem, coef: Array) -> tuple[Array, Array, Array, Array, Array]:
        """The columns, predictors, responses and weights, harmless in rows that play no part, and `nobs`."""
        rows, census = clean_rows(problem, family, lax.stop_gradient(design_row_sizes(problem.X)))
        columns = to_columns(jnp.where(jnp.isfinite(problem.X), problem.X, 0), settings.intercept)
        eta = coef @ columns + (0 if rows.offset is None else rows.offset)
        # A row of weight zero stays in while its terms are finite: its weight has a derivative too.
        finite = jnp.isfinite(sum(term**2 for term in family.derivatives(lax.stop_gradient(eta), rows.y)))
        counts = ((rows.weight > 0) | finite) & family.contains(eta) & (jnp.abs(direction @ columns) < 0.5)
        counts = counts & (solution.status < Status.BOUNDARY)
        eta = jnp.where(counts, eta, family.harmless_eta)
        return columns, eta, rows.y, jnp.where(counts, rows.weight, 0), census.nobs

    def information(root: Array, bend: Callable[[Array, Array], Array], problem: Problem, coef: Array) -> Array:
        columns, eta, y, weight, _ = terms(problem, coef)
        white = root.T @ columns
        return (white * (weight * bend(eta, y))) @ white.T

    def observed(eta: Array, y: Array) -> Array:
        return family.derivatives(eta, y)[1]

    root = raw(solution.root)
    # The root has no columns for what was not estimated; these stand in for them.
    unused = jnp.diag((solution.root == 0).all(0).astype(coef.dtype))

    def score(problem: Problem, coef: Array) -> Array:
        """In the coordinates that `root` whitens."""
        columns, eta, y, weight, _ = terms(problem, coef)
        total = root.T @ (columns @ (weight * family.derivatives(eta, y)[0]))
        if not settings.firth:
            return total
        penalty = jax.grad(lambda coef: jnp.linalg.slogdet(information(root, observed, problem, coef) + unused)[1] / 2)
        return total + root.T @ penalty(coef)

    push = jax.jvp(lambda problem: score(problem, coef), (problem,), (change,))[1]
    if settings.firth:
        push = jnp.linalg.inv(unused - jax.jacfwd(score, 1)(problem, coef) @ root) @ push
    motion = ((problem, coef), (change, root @ push))

    def root_tangent(root: Array, bend: Callable[[Array, Array], Array]) -> Array:
        return -root @ jax.jvp(lambda *at: information(raw(root), bend, *at), *motion)[1] / 2

    def summaries(problem: Problem, coef: Array) -> tuple[Array, Array]:
        _, eta, y, weight, nobs = terms(problem, coef)
        if not family.has_dispersion:
            return jnp.zeros_like(nobs), nobs
        return (weight * family.distribution.pearson_residual(family.mean(eta), y) ** 2).sum(), nobs

    pearson, nobs = jax.jvp(summaries, *motion)[1]
    # A member without estimates reaches every input, so that the NaN of `withhold` does too in reverse mode.
    reach = jnp.where(solution.status < Status.BOUNDARY, 0, sum(part.sum() for part in jax.tree.leaves(change)))
    expected_root = None
    if settings.expected:
        expected_root = root_tangent(solution.expected_root, lambda eta, _: family.expected_curvature(eta)) + reach
    return jax.tree.map(jnp.zeros_like, solution)._replace(
        coef=solution.root @ push + reach,
        root=root_tangent(solution.root, observed) + reach,
        pearson=pearson + reach,
        nobs=nobs,
        expected_root=expected_root,
    )


def withhold(values: Array, missing: Array, fill: Array = jnp.nan) -> Array:
    """`fill` where `missing`, with a NaN derivative there that spoils no other entry's, forward or reverse."""
    if missing is None:
        return values
    if namespace(values, missing) is np:
        return np.where(missing, fill, values)
    return _withheld(*jnp.broadcast_arrays(values, missing, jnp.asarray(fill, values.dtype)))


@jax.custom_jvp
def _withheld(values: Array, missing: Array, fill: Array) -> Array:
    return jnp.where(missing, fill, values)


@_withheld.defjvp
def _withheld_jvp(primals: tuple[Array, Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    missing = primals[1]
    # Multiplying by NaN would reach every input in reverse mode. A linear solve may have a transpose of its own.
    return _withheld(*primals), lax.custom_linear_solve(
        lambda tangent: tangent,
        tangents[0],
        solve=lambda _, tangent: jnp.where(missing, jnp.nan, tangent),
        transpose_solve=lambda _, cotangent: jnp.where(missing & (cotangent != 0), jnp.nan, cotangent),
    )
