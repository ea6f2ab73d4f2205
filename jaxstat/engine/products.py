"""Matrix products, each in the form that suits NumPy or XLA."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, namespace

_RUN = 2048


def matvec(matrix: Array, vector: Array) -> Array:
    if _is_for_blas(matrix, vector):
        return (matrix @ vector[..., None])[..., 0]
    return (matrix * vector[..., None, :]).sum(-1)


def vecmat(vector: Array, matrix: Array) -> Array:
    if _is_for_blas(matrix, vector):
        return (vector[..., None, :] @ matrix)[..., 0, :]
    return (matrix * vector[..., :, None]).sum(-2)


def _is_for_blas(matrix: Array, vector: Array) -> bool:
    return type(matrix) is type(vector) is np.ndarray and matrix.shape[-1] * matrix.shape[-2] > 1024


def thin_product(first: Array, second: Array) -> Array:
    """`first @ second`, where one is a vector or has one column.

    NumPy's `dot` lets other threads run, where its `@` holds the interpreter if the result is small. Pinned to the
    highest precision, which only single precision needs, newer XLA would add a CPU's terms one by one.
    """
    if namespace(first, second) is np:
        return first.dot(second) if max(first.ndim, second.ndim) < 3 else first @ second
    return jnp.matmul(first, second, precision="default" if jnp.result_type(first, second) == np.float64 else None)


def column_squares(matrix: Array) -> Array:
    return np.einsum("...pn,...pn->...n", matrix, matrix) if type(matrix) is np.ndarray else (matrix**2).sum(-2)


def is_long(values: Array) -> bool:
    """XLA adds a narrow product's terms one by one, and in single precision very many of them lose digits."""
    return values.shape[-1] > 16 * _RUN and values.dtype == np.float32


def long_product(first: Array, second: Array) -> Array:
    """`first @ second.mT`, over a last axis of rows, in runs if it `is_long`."""
    n = first.shape[-1]
    if type(first) is type(second) is np.ndarray and first.ndim == second.ndim == 2 and not is_long(first):
        # Unlike `@`, this lets other threads run when the result is small.
        return first.dot(second.T)
    if not is_long(first):
        return first @ second.mT
    xp, whole = namespace(first, second), n - n % _RUN
    left, right = (a[..., :whole].reshape(*a.shape[:-1], -1, _RUN).swapaxes(-2, -3) for a in (first, second))
    runs = left @ right.mT
    runs = runs if xp is np else lax.optimization_barrier(runs)
    return runs.sum(-3) + first[..., whole:] @ second[..., whole:].mT


def unit_weights(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Ones that take no memory, and that `is_unit` knows at a glance so that nothing is multiplied by them."""
    return np.ndarray(shape, dtype, np.ones(1, dtype).tobytes(), 0, (0,) * len(shape))


def is_unit(weight: Array) -> bool:
    return type(weight) is np.ndarray and not any(weight.strides) and weight.size > 0 and weight.item(0) == 1


def weighted_products(columns: Array, weight: Array) -> Array:
    """`(columns * weight) @ columns.mT`. BLAS forms a matrix's product with itself in half the operations."""
    if is_unit(weight):
        return long_product(columns, columns) + np.zeros((*weight.shape[:-1], 1, 1), weight.dtype)
    if namespace(columns, weight) is np and columns.shape[-2] > 8 and weight.min(initial=0) >= 0:
        scaled = columns * np.sqrt(weight)[..., None, :]
        return long_product(scaled, scaled)
    return symmetric_product(columns * weight[..., None, :], columns)


def symmetric_product(first: Array, second: Array) -> Array:
    """`long_product`, where that is symmetric. XLA does not know it, so a wide one's lower corner is copied."""
    half = first.shape[-2] // 2
    if half < 64 or namespace(first, second) is np:
        return long_product(first, second)
    top, corner = long_product(first[..., :half, :], second), long_product(first[..., half:, :], second[..., half:, :])
    return jnp.concatenate([top, jnp.concatenate([top[..., half:].mT, corner], -1)], -2)


def squared_distances(rows: Array, centres: Array) -> Array:
    """`(..., m, k)`, by differences: slower than by products, but right for centres far from the origin."""
    xp, gaps = namespace(rows, centres), (rows - centres[..., k, None, :] for k in range(centres.shape[-2]))
    return xp.stack([xp.vecdot(gap, gap) for gap in gaps], -1)
