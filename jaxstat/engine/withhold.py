"""Turning what was not estimated into NaN, last of all, so that no NaN passes through a derivative."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, namespace


def withhold(values: Array, missing: Array, fill: Array = jnp.nan) -> Array:
    """`fill` where `missing`, with a NaN derivative there that spoils no other entry's, forward or reverse."""
    if missing is None:
        return values
    if namespace(values, missing) is np:
        return np.where(missing, fill, values)
    return _withheld(*jnp.broadcast_arrays(values, missing, jnp.asarray(fill, values.dtype)))


def without_derivative(values: Array, source: Array) -> Array:
    """`values` of a search that is not differentiated, with a NaN derivative in whatever `source` depends on."""
    return values if namespace(values) is np else withhold(0 * source + values, True, values)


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
