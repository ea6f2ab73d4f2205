"""First-order optimizers from Optax, which bring a fit near enough to its maximum for Newton's method to check it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstat.backend import Array

_NEAR = 0.01
"""The distance from the maximum, in standard errors, at which an optimizer hands over."""
_STEPS_BETWEEN_HESSIANS = 25


def approach(objective: Any, optimizer: Any, start: Array, max_iter: int) -> tuple[Array, Array, Array]:
    """Minimise the mean negative log-likelihood. Returns the point, the steps taken, and whether it came near."""
    import optax

    optimizer = optax.lbfgs() if optimizer == "lbfgs" else optax.with_extra_args_support(optimizer)
    total = objective.weight.sum().astype(start.dtype)

    def loss(point: Array) -> Array:
        value = -objective.value(point) / total
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    def is_near(gradient: Array, root: Array) -> Array:
        return jnp.linalg.norm(total * gradient @ root) < _NEAR

    def round_of_steps(state: tuple) -> tuple:
        count, point, memory, _ = state
        at = objective.evaluate(point[None], True)
        root, stop = at.curvature.root[0], jnp.minimum(count + _STEPS_BETWEEN_HESSIANS, max_iter)

        def step(state: tuple) -> tuple:
            count, point, memory, value, gradient = state
            change, memory = optimizer.update(gradient, memory, point, value=value, grad=gradient, value_fn=loss)
            point = point + change.astype(point.dtype)
            return count + 1, point, memory, *jax.value_and_grad(loss)(point)

        # Within a round an old Hessian says when to look again; only a fresh one decides.
        first = (count, point, memory, -at.value[0] / total, -at.gradient[0] / total)
        count, point, memory, *_ = lax.while_loop(lambda s: (s[0] < stop) & ~is_near(s[4], root), step, first)
        return count, point, memory, is_near(first[4], root)

    def unfinished(state: tuple) -> Array:
        return (state[0] < max_iter) & ~state[3] & jnp.isfinite(state[1]).all()

    first = (jnp.zeros((), jnp.int32), start, optimizer.init(start), jnp.zeros((), bool))
    count, point, _, arrived = lax.while_loop(unfinished, round_of_steps, first)
    return point, count, arrived
