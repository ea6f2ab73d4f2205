"""Fitting inside the caller's `jit`, `vmap` or `grad`."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxstat.backend import Array
from jaxstat.engine.blocks import block_elements
from jaxstat.engine.careful import fit_careful
from jaxstat.engine.implicit import solution_tangent
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution
from jaxstat.engine.quick import SharedDesign, fit_shared, fit_stacked, share_design
from jaxstat.engine.tall import fit_tall
from jaxstat.errors import Status

SMALL_FIT_ELEMENTS = 1 << 19
"""A single design with more numbers than this is streamed."""


def members_per_block(n: int, p: int, shared_design: bool) -> int:
    """A power of two. A shared design is read once for each block, so its blocks are not let shrink too far."""
    budget = block_elements()
    count = (
        max(budget // (n + p * p), min(32, 32 * budget // (n + p * p))) if shared_design else budget // ((n + p) * p)
    )
    return 1 << max(count, 1).bit_length() - 1


def careful_block_size(settings: Settings, n: int, p: int) -> int:
    return max(4 * block_elements() // ((n + p) * p * (p // 4 + 1 if settings.firth else 1)), 1)


def unfitted(settings: Settings, size: int, p: int, xp: Any) -> Solution:
    def zeros(*shape: int, wanted: bool = True) -> Array:
        return xp.zeros((size, *shape), settings.dtype) if wanted else None

    root, pearson = zeros(p, p, wanted=settings.covariance), zeros(wanted=settings.covariance)
    status = xp.full(size, Status.NOT_CONVERGED.value, settings.dtype)
    return Solution(
        zeros(p), zeros(p), root, pearson, zeros(), zeros(), status, zeros(), zeros(p, p, wanted=settings.expected)
    )


def fit_blocks(settings: Settings, own: Problem, common: Problem, shared: SharedDesign | None, block: int) -> Solution:
    """The common path over a batch, `block` members at a time. `own` has the batched fields and `common` the others."""
    size = len(jax.tree.leaves(own)[0])
    block = min(block, size)

    def fit(start: Array) -> Solution:
        part = jax.tree.map(lambda field: lax.dynamic_slice_in_dim(field, start, block), own)
        problem = Problem(*(mine if mine is not None else theirs for mine, theirs in zip(part, common, strict=True)))
        return fit_stacked(settings, problem, block) if shared is None else fit_shared(settings, problem, shared, block)

    if block == size:
        return fit(0)
    # The last block overlaps the one before it, which saves padding the input.
    parts = lax.map(fit, jnp.minimum(jnp.arange(0, size, block), size - block))
    tail = (size - 1) % block + 1
    return jax.tree.map(lambda a: jnp.concatenate([a[:-1].reshape(-1, *a.shape[2:]), a[-1, block - tail :]]), parts)


def _fit(settings: Settings, problem: Problem) -> Solution:
    size, (n, q) = problem.size, problem.X.shape[-2:]
    p = q + settings.intercept
    gaps = Gaps.none(jnp.zeros((size or 1, p), settings.dtype))
    if settings.firth:
        solution = unfitted(settings, size or 1, p, jnp)
    elif size is None:
        streamed = n * q > SMALL_FIT_ELEMENTS and jax.default_backend() == "cpu"
        solution = fit_tall(settings, problem) if streamed else fit_stacked(settings, problem, 1)
    else:
        own, common = problem.split()
        shared = None if common.X is None else share_design(common, settings)
        if shared is not None:
            gaps = jax.tree.map(jnp.add, gaps, shared.basis.gaps)
        solution = fit_blocks(settings, own, common, shared, members_per_block(n, p, shared is not None))
    solution = _refit_hard(settings, problem, solution._replace(gaps=gaps))
    return solution if size is not None else jax.tree.map(lambda field: field[0], solution)


def _refit_hard(settings: Settings, problem: Problem, solution: Solution) -> Solution:
    """Gather the hard members, a few at a time, so that the rest do not pay for them."""
    size, p = solution.coef.shape
    hard = solution.status == Status.NOT_CONVERGED
    block = min(size, 64 if settings.firth else 8, careful_block_size(settings, problem.X.shape[-2], p))
    order, count = jnp.flatnonzero(hard, size=size) if size > 1 else jnp.zeros(1, int), hard.sum()

    def refit(index: Array, solution: Solution) -> Solution:
        at = order[jnp.minimum(index * block + jnp.arange(block), count - 1)]
        part = fit_careful(settings, problem.members(at), jax.tree.map(lambda field: field[at], solution))
        return jax.tree.map(lambda whole, new: whole.at[at].set(new), solution, part)

    return lax.fori_loop(0, -(-count // block), refit, solution)


@cache
def _batchable(settings: Settings) -> Any:
    @custom_vmap
    def fit(problem: Problem) -> Solution:
        with jax.default_matmul_precision("highest"):
            return _fit(settings, problem)

    @fit.def_vmap
    def fit_as_batch(outer: int, in_batched: list[Problem], problem: Problem) -> tuple[Solution, Solution]:
        mapped = [bool(flag) for flag in in_batched[0]]
        if not any(mapped):
            solution = fit(problem)
            return solution, jax.tree.map(lambda _: False, solution)
        member = Problem(*(field[0] if flag else field for field, flag in zip(problem, mapped, strict=True)))
        inner = member.size
        if inner is None:
            solution = fit(problem)
        elif mapped[0] and not member.batched[0]:
            # Each design is shared by a whole inner batch, and is better not repeated for it.
            varying = {name: field for name, field, flag in zip(Problem._fields, problem, mapped, strict=True) if flag}
            solution = lax.map(lambda fields: fit(problem._replace(**fields)), varying)
        else:
            fields = map(partial(_merge_axes, outer, inner), problem, mapped, member.batched)
            solution = jax.tree.map(lambda a: a.reshape(outer, inner, *a.shape[1:]), fit(Problem(*fields)))
        return solution, jax.tree.map(lambda _: True, solution)

    return fit


def _merge_axes(outer: int, inner: int, field: Array, has_outer: bool, has_inner: bool) -> Array:
    if not (has_outer or has_inner):
        return field
    field = field if has_outer else field[None]
    field = field if has_inner else field[:, None]
    return jnp.broadcast_to(field, (outer, inner, *field.shape[2:])).reshape(outer * inner, *field.shape[2:])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(settings: Settings, problem: Problem) -> Solution:
    return _batchable(settings)(problem)


@_differentiable.defjvp
def _differentiate(settings: Settings, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Solution, Solution]:
    (problem,), (change,) = primals, tangents
    solution = _differentiable(settings, problem)
    rule = partial(solution_tangent, settings)
    if problem.size is not None:
        axes = Problem(*(0 if batched else None for batched in problem.batched))
        rule = jax.vmap(rule, (axes, axes, 0))
    with jax.default_matmul_precision("highest"):
        return solution, rule(problem, change, solution)


@partial(jax.jit, static_argnums=0)
def fit_traced(settings: Settings, problem: Problem) -> Solution:
    return _differentiable(settings, jax.tree.map(lambda field: field.astype(settings.dtype), problem))
