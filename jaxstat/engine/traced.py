"""Fitting inside the caller's `jit`, `vmap` or `grad`."""

from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxstat.backend import Array, call_jitted
from jaxstat.engine.devices import devices, kernel_elements
from jaxstat.engine.implicit import solution_tangent
from jaxstat.engine.kernels import fit_blocks, quick_block_size, refit_hard, starts_in_single
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution, unfitted
from jaxstat.engine.quick import fit_stacked, share_design
from jaxstat.engine.tall import TALL_ELEMENTS, fit_tall


def _fit(settings: Settings, problem: Problem) -> Solution:
    size, (n, q) = problem.size, problem.X.shape[-2:]
    p = q + settings.intercept
    gaps = Gaps.none(jnp.zeros((size or 1, p), settings.dtype))
    if settings.firth:
        solution = unfitted(settings, size or 1, p, jnp)
    elif size is None:
        streamed = (n * q > TALL_ELEMENTS or n > 1 << 16) and devices()[0].platform == "cpu"
        solution = fit_tall(settings, problem) if streamed else fit_stacked(settings, problem, 1)
    else:
        own, common = problem.split()
        rough = starts_in_single(settings, size * n)
        shared = None if common.X is None else share_design(common, settings, rough, problem.largest_ridge)
        if shared is not None:
            gaps = jax.tree.map(jnp.add, gaps, shared.basis.gaps)
        solution = fit_blocks(settings, own, common, shared, quick_block_size(n, p, shared is not None), rough)
    solution = refit_hard(settings, problem, solution._replace(gaps=gaps))
    return solution if size is not None else jax.tree.map(lambda field: field[0], solution)


@lru_cache(maxsize=64)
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


def fit_traced(settings: Settings, problem: Problem) -> Solution:
    return call_jitted(_in_own_precision, (settings, kernel_elements()), problem)


def _in_own_precision(static: tuple[Settings, int], problem: Problem) -> Solution:
    """The block size is part of what is compiled."""
    settings, _ = static
    return _differentiable(settings, problem.astype(settings.dtype))
