"""Special functions whose derivatives, to any order, stay right far out in the tails.

The textbook forms lose them: JAX's `log_sigmoid` has second derivative 0 at -40, and its `log_ndtr` has 13% error in
the second derivative at -10,000.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxstat.backend import Array, namespace, special

_NORMAL_SERIES_FROM = 12.0
_STIRLING_FROM = 15.0


@jax.custom_jvp
def sigmoids(x: Array) -> tuple[Array, Array]:
    """`sigmoid(x)` and `sigmoid(-x)`, from one exponential."""
    decay = jnp.exp(-jnp.abs(x))
    large = 1 / (1 + decay)
    small = decay * large
    return jnp.where(x > 0, large, small), jnp.where(x > 0, small, large)


@sigmoids.defjvp
def _sigmoids_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    up, down = sigmoids(*primals)
    change = up * down * tangents[0]
    return (up, down), (change, -change)


@jax.custom_jvp
def log_sigmoids(x: Array) -> tuple[Array, Array]:
    """The logarithms of `sigmoids(x)`."""
    common = jnp.log1p(jnp.exp(-jnp.abs(x)))
    return jnp.minimum(x, 0) - common, jnp.minimum(-x, 0) - common


@log_sigmoids.defjvp
def _log_sigmoids_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    up, down = sigmoids(*primals)
    return log_sigmoids(*primals), (down * tangents[0], -up * tangents[0])


def _normal_tail(size: Array) -> tuple[Array, Array, Array, Array]:
    """At `size >= 0`: the density, the upper tail, their ratio, and that ratio less `size`."""
    density = jnp.exp(-size * size / 2) / math.sqrt(2 * math.pi)
    tail = lax.erfc(size / math.sqrt(2)) / 2
    # tail / density = (1 - series / size**2) / size, by the asymptotic expansion.
    inverse_square = 1 / jnp.maximum(size, _NORMAL_SERIES_FROM) ** 2
    series = jnp.ones_like(size)
    for odd in range(29, 1, -2):
        series = 1 - odd * inverse_square * series
    far = size > _NORMAL_SERIES_FROM
    ratio = jnp.where(far, size, density) / jnp.where(far, 1 - series * inverse_square, tail)
    return density, tail, ratio, jnp.where(far, ratio * series * inverse_square, ratio - size)


@jax.custom_jvp
def _inverse_mills(x: Array) -> tuple[Array, Array, Array, Array]:
    """`r = pdf / cdf` and `r + x`, at `x` and then at `-x`. The sum is formed without cancellation."""
    size = jnp.abs(x)
    density, tail, steep, steep_excess = _normal_tail(size)
    flat = density / (1 - tail)
    low = x < 0
    return (
        jnp.where(low, steep, flat),
        jnp.where(low, steep_excess, flat + size),
        jnp.where(low, flat, steep),
        jnp.where(low, flat + size, steep_excess),
    )


@_inverse_mills.defjvp
def _inverse_mills_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    values = _inverse_mills(*primals)
    fall, rise = values[0] * values[1], values[2] * values[3]
    return values, tuple(slope * tangents[0] for slope in (-fall, 1 - fall, rise, rise - 1))


@jax.custom_jvp
def log_normal_cdfs(x: Array) -> tuple[Array, Array]:
    """The logarithm of the standard normal distribution function at `x` and at `-x`."""
    _, tail, ratio, _ = _normal_tail(jnp.abs(x))
    small = -x * x / 2 - jnp.log(ratio * math.sqrt(2 * math.pi))
    large = jnp.log1p(-tail)
    return jnp.where(x < 0, small, large), jnp.where(x < 0, large, small)


@log_normal_cdfs.defjvp
def _log_normal_cdfs_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    up, _, down, _ = _inverse_mills(*primals)
    return log_normal_cdfs(*primals), (up * tangents[0], -down * tangents[0])


def log1mexp(x: Array) -> Array:
    """`log(1 - exp(x))` for negative `x`."""
    far = x < -0.5
    return jnp.where(far, jnp.log1p(-jnp.exp(jnp.where(far, x, -1))), jnp.log(-jnp.expm1(jnp.where(far, -0.25, x))))


def capped_exp(x: Array) -> Array:
    """`exp(x)`, and every derivative, held just below overflow so that zero times it is zero."""
    fixed = lax.stop_gradient(x)
    return jnp.exp(jnp.minimum(fixed, math.log(jnp.finfo(x.dtype).max) - 8) + (x - fixed))


def half_poisson_deviance(count: Array, log_rate: Array) -> Array:
    """`count * log(count / rate) - count + rate`, without the cancellation that huge counts bring."""
    xp = namespace(count, log_rate)
    positive = count > 0
    gap = xp.where(positive, log_rate - xp.log(xp.where(positive, count, 1)), 0)
    return xp.where(positive, count * (xp.expm1(gap) - gap), xp.exp(log_rate))


def _stirling_error(x: Array) -> Array:
    """What Stirling's formula leaves of `log(x!)`, for `x` of 10 and more."""
    u = 1 / x**2
    return (1 / 12 - u * (1 / 360 - u * (1 / 1260 - u * (1 / 1680 - u * (1 / 1188 - u * 691 / 360360))))) / x


def log_rising_ratio(theta: Array, count: Array) -> Array:
    """`log(gamma(theta + count) / gamma(theta) / theta**count)`, which tends to zero as `theta` grows.

    Log-gamma functions would cancel there, and their derivatives cost ten times as much.
    """
    xp = namespace(theta, count)
    shifted = theta + 10
    total = (count + shifted - 0.5) * xp.log1p(count / shifted) + count * (xp.log1p(10 / theta) - 1)
    total = total + _stirling_error(count + shifted) - _stirling_error(shifted)
    return total - sum(xp.log1p(count / (theta + step)) for step in range(10))


def poisson_log_mass(count: Array, log_rate: Array) -> Array:
    """The Poisson log-probability at any real `count >= 0`. Binomial and gamma densities are made from it."""
    xp = namespace(count, log_rate)
    direct = count * log_rate - xp.exp(log_rate) - special(xp).gammaln(count + 1)
    large = xp.maximum(count, _STIRLING_FROM)
    saddle = -half_poisson_deviance(large, log_rate) - xp.log(2 * math.pi * large) / 2 - _stirling_error(large)
    return xp.where(count > _STIRLING_FROM, saddle, direct)
