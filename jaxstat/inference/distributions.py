"""Upper tails and quantiles of F, and through it of t, chi-squared and the normal, on NumPy or traced arrays.

An infinite denominator `df2` gives chi-squared divided by `df1`; with `df1 = 1` the variable is a squared t or z.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, every, namespace, special

_CHI_SQUARED_FROM = 1e6
"""Past this `df2` JAX's incomplete beta function loses digits, and Bartlett's correction has few left to lose."""


def f_tail(x: Array, df1: Array, df2: Array) -> Array:
    """The chance that F exceeds `x`."""
    if namespace(x, df1, df2) is jnp:
        return _traced_tail(*_as_floats(x, df1, df2))
    if every(np.isinf(df2)):
        return special(np).erfc(np.sqrt(x / 2)) if np.all(df1 == 1) else special(np).chdtrc(df1, df1 * x)
    return special(np).fdtrc(df1, df2, x)


def f_critical(tail: Array, df1: Array, df2: Array) -> Array:
    """The value that F exceeds with probability `tail`."""
    if namespace(tail, df1, df2) is jnp:
        return _traced_critical(*_as_floats(tail, df1, df2))
    # The members of a batch mostly share their degrees of freedom.
    tail, df1, df2 = (
        np.ravel(value)[0] if np.size(value) and every(value == np.ravel(value)[0]) else value
        for value in (tail, df1, df2)
    )
    if np.all(np.isinf(df2)):
        return special(np).chdtri(df1, tail) / df1
    # The reciprocal's lower tail keeps a small probability's digits.
    return 1 / special(np).fdtri(df2, df1, tail)


def _as_floats(*values: Array) -> tuple[Array, ...]:
    dtype = jnp.result_type(float, *values)
    return jnp.broadcast_arrays(*(jnp.asarray(value, dtype) for value in values))


def _with_smooth_df(function: Callable[..., Array]) -> Callable[..., Array]:
    """Differentiate in the degrees of freedom, which JAX's special functions cannot, by a five-point difference."""
    smooth = jax.custom_jvp(function)

    def in_df(position: int) -> Callable[..., Array]:
        def rule(tangent: Array, _: Array, *at: Array) -> Array:
            def moved(by: float) -> Array:
                return smooth(*at[:position], at[position] * (1 + by), *at[position + 1 :])

            h = float(jnp.finfo(at[0].dtype).eps) ** 0.2
            return tangent * ((8 * (moved(h) - moved(-h)) - moved(2 * h) + moved(-2 * h)) / (12 * h * at[position]))

        return rule

    def in_x(tangent: Array, _: Array, x: Array, df1: Array, df2: Array) -> Array:
        inside = (x > 0) & jnp.isfinite(x)
        return tangent * jnp.where(inside, -_density(jnp.where(inside, x, 1), df1, df2), 0)

    smooth.defjvps(in_x, in_df(1), in_df(2))
    return smooth


def _bartlett(x: Array, df1: Array, df2: Array) -> Array:
    """A nearly chi-squared function of F, for a large `df2`."""
    finite = jnp.where(jnp.isinf(df2), _CHI_SQUARED_FROM, df2)
    return jnp.where(jnp.isinf(df2), df1 * x, (finite + df1 / 2 - 1) * jnp.log1p(df1 * x / finite))


def _density(x: Array, df1: Array, df2: Array) -> Array:
    large = df2 > _CHI_SQUARED_FROM
    value, slope = jax.jvp(lambda x: _bartlett(x, df1, jnp.where(large, df2, jnp.inf)), (x,), (jnp.ones_like(x),))
    a, b = df1 / 2, jnp.where(large, 1, df2) / 2
    log_beta = lax.lgamma(a) + lax.lgamma(b) - lax.lgamma(a + b)
    exact = jnp.exp(a * jnp.log(a * x / b) - (a + b) * jnp.log1p(a * x / b) - log_beta) / x
    limit = slope * jnp.exp(a * jnp.log(value / 2) - value / 2 - lax.lgamma(a)) / value
    return jnp.where(large, limit, exact)


@_with_smooth_df
def _tail(x: Array, df1: Array, df2: Array) -> Array:
    large = df2 > _CHI_SQUARED_FROM
    a, b = df1 / 2, jnp.where(large, 1, df2) / 2
    # Near x = 0 the argument would round to 1, so the other tail is taken.
    low = x < 1
    share = jnp.where(low, a * x, b) / (b + a * x)
    beta = lax.betainc(jnp.where(low, a, b), jnp.where(low, b, a), share)
    limit = lax.igammac(a, _bartlett(x, df1, df2) / 2)
    return jnp.where(jnp.isinf(x), 0, jnp.where(large, limit, jnp.where(low, 1 - beta, beta)))


_traced_tail = jax.jit(_tail)


@jax.jit
def _traced_critical(tail: Array, df1: Array, df2: Array) -> Array:
    def excess(log_x: Array) -> Array:
        return jnp.log(_tail(jnp.exp(log_x), df1, df2) / tail)

    def find_root(function: Callable[[Array], Array], start: Array) -> Array:
        # The log of the tail is concave in log x, so Newton's method converges; short steps keep it from underflow.
        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, point, _ = state
            value, slope = jax.jvp(function, (point,), (jnp.ones_like(point),))
            change = jnp.where(jnp.isinf(value), -1, jnp.clip(-value / slope, -3, 1 + jnp.abs(point) / 2))
            return count + 1, point + change, change

        small = float(jnp.finfo(start.dtype).eps) ** 0.6
        first = (0, start, jnp.ones_like(start))
        return lax.while_loop(lambda state: (state[0] < 200) & (jnp.abs(state[2]) > small).any(), step, first)[1]

    root = lax.custom_root(excess, jnp.zeros_like(tail), find_root, lambda linear, y: y / linear(jnp.ones_like(y)))
    return jnp.exp(root)
