"""The compiled loops over a batch's members, and the block sizes that suit them."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxstat.backend import Array
from jaxstat.engine.careful import fit_careful
from jaxstat.engine.devices import kernel_elements
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.engine.quick import SharedDesign, fit_shared, fit_stacked
from jaxstat.errors import Status


def quick_block_size(n: int, p: int, shared_design: bool) -> int:
    """A power of two. A shared design is read once for each block, so its blocks are not let shrink too far."""
    budget = kernel_elements()
    count = budget // ((n + p) * p)
    if shared_design:
        count = max(budget // (n + p * p), min(32, max(8 * budget // (n + p * p), min(128 * budget // (n + p * p), p))))
    return floor_power(count)


def host_block_size(n: int, p: int) -> int:
    """How many members, each with its own copy of the design, are stepped on the host at once."""
    return max(4 * block_elements() // ((n + p) * p), 1)


def starts_in_single(settings: Settings, elements: int) -> bool:
    """Whether a batch is large enough for early steps in single precision to repay their compilation."""
    family = settings.family
    return settings.dtype == jnp.float64 and not (family.needs_value or family.is_least_squares) and elements >= 1 << 20


def fit_blocks(
    settings: Settings, own: Problem, common: Problem, shared: SharedDesign | None, block: int, rough: bool
) -> Solution:
    """The common path over a batch, `block` members at a time. `own` has the batched fields and `common` the others."""
    size = len(jax.tree.leaves(own)[0])
    block = min(block, size)

    def fit(start: Array) -> Solution:
        part = jax.tree.map(lambda field: lax.dynamic_slice_in_dim(field, start, block).astype(settings.dtype), own)
        problem = Problem(*(mine if mine is not None else theirs for mine, theirs in zip(part, common, strict=True)))
        return (
            fit_stacked(settings, problem, block, rough)
            if shared is None
            else fit_shared(settings, problem, shared, block)
        )

    if block == size:
        return fit(0)
    # The last block overlaps the one before it, which saves padding the input.
    parts = lax.map(fit, jnp.minimum(jnp.arange(0, size, block), size - block))
    tail = (size - 1) % block + 1
    return jax.tree.map(lambda a: jnp.concatenate([a[:-1].reshape(-1, *a.shape[2:]), a[-1, block - tail :]]), parts)


def refit_hard(settings: Settings, problem: Problem, solution: Solution) -> Solution:
    """Gather the hard members, a few at a time, so that the rest do not pay for them."""
    size, p = solution.coef.shape
    hard = solution.status == Status.NOT_CONVERGED
    block = min(size, max(kernel_elements() // (3 * (problem.X.shape[-2] + p) * p), 1))

    def refit_all() -> Solution:
        if size == 1:
            return fit_careful(settings, problem, solution)
        order, count = jnp.flatnonzero(hard, size=size), hard.sum()

        def refit(index: Array, solution: Solution) -> Solution:
            at = order[jnp.minimum(index * block + jnp.arange(block), count - 1)]
            part = fit_careful(settings, problem.members(at), jax.tree.map(lambda field: field[at], solution))
            return jax.tree.map(lambda whole, new: whole.at[at].set(new), solution, part)

        return lax.fori_loop(0, -(-count // block), refit, solution)

    # Without the condition XLA would hoist the second path's preparations out of a loop that never runs.
    return lax.cond(hard.any(), refit_all, lambda: solution)
