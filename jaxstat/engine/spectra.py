"""Eigenvalues and singular values, with derivatives that stay finite at ties. XLA is given one matrix at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxstat.backend import Array, namespace


def balanced_eigen(matrix: Array) -> tuple[Array, ...]:
    """Each symmetric matrix as `scale * vectors @ diag(values) @ vectors.T * scale`, with a unit diagonal inside."""
    xp = namespace(matrix)
    matrix = xp.where(xp.isfinite(matrix).all((-2, -1), keepdims=True), matrix, 0)
    scale = xp.sqrt(xp.abs(xp.diagonal(matrix, axis1=-2, axis2=-1)))
    scale = xp.where(scale > 0, scale, 1)
    return scale, *eigen(matrix / scale[..., None] / scale[..., None, :])


def is_dwarfed(small: Array, large: Array) -> Array:
    """Whether the rounding of `large` would cost `small` over a third of its digits."""
    return small < float(np.finfo(large.dtype).eps) ** 0.35 * large


def is_graded(matrix: Array) -> Array:
    """Whether the diagonal's sizes differ so much that `eigen` works from a square root."""
    diagonal = namespace(matrix).diagonal(matrix, axis1=-2, axis2=-1)
    return is_dwarfed(diagonal.min(-1), diagonal.max(-1))


def eigen(matrix: Array) -> tuple[Array, ...]:
    """Of finite symmetric matrices, smallest first. Those that are graded must be positive semidefinite."""
    if not isinstance(matrix, np.ndarray):
        return _traced_eigen(matrix)
    graded = is_graded(matrix)
    if graded.all():
        return _eigen_by_root(matrix)
    values, vectors = np.linalg.eigh(matrix)
    if graded.any():
        values[graded], vectors[graded] = _eigen_by_root(matrix[graded])
    return values, vectors


def spectral_rounding(values: Array) -> float:
    """The error of a decomposition's values, as a share of the largest."""
    return 32 * float(np.finfo(values.dtype).eps)


def _eigen_by_root(matrix: Array) -> tuple[Array, Array]:
    """The root's singular values keep the small variables' digits, which the matrix's own eigenvalues lose."""
    xp = namespace(matrix)
    scale = xp.sqrt(xp.maximum(xp.diagonal(matrix, axis1=-2, axis2=-1), 0))[..., None]
    divisor = xp.where(scale > 0, scale, 1)
    values, vectors = xp.linalg.eigh(matrix / divisor / divisor.mT)
    values = xp.where(values > spectral_rounding(values) * values[..., -1:], values, 0)
    left, lengths, _ = xp.linalg.svd(scale * vectors * xp.sqrt(values)[..., None, :])
    return lengths[..., ::-1] ** 2, left[..., ::-1]


def singular(matrix: Array) -> tuple[Array, ...]:
    """Each finite matrix's singular values, largest first, and its left vectors as columns."""
    return (
        np.linalg.svd(matrix, full_matrices=False)[1::-1]
        if isinstance(matrix, np.ndarray)
        else _traced_singular(matrix)
    )


def _one_at_a_time(decompose: Callable[[Array], tuple[Array, ...]], matrix: Array) -> tuple[Array, Array]:
    values, vectors = lax.map(sequential_vmap(decompose), matrix.reshape(-1, *matrix.shape[-2:]))
    return values.reshape(*matrix.shape[:-2], -1), vectors.reshape(*matrix.shape[:-1], -1)


def _eigen_tangents(values: Array, vectors: Array, change: Array) -> tuple[Array, Array]:
    """The vectors of values that tie are held still."""
    moved = change @ vectors
    inner, gaps = vectors.mT @ moved, values[..., None, :] - values[..., None]
    # A fused multiply-add can leave a gap even between a value and itself.
    tied = abs(gaps) <= spectral_rounding(values) * (abs(values)[..., None, :] + abs(values)[..., None])
    turn = vectors @ (inner / jnp.where(tied, jnp.inf, gaps))
    if vectors.shape[-2] > vectors.shape[-1]:
        turn = turn + (moved - vectors @ inner) / jnp.where(values == 0, jnp.inf, values)[..., None, :]
    return jnp.diagonal(inner, axis1=-2, axis2=-1), turn


@jax.custom_jvp
def _traced_eigen(matrix: Array) -> tuple[Array, Array]:
    return _one_at_a_time(
        lambda one: lax.cond(is_graded(one), _eigen_by_root, lambda m: tuple(jnp.linalg.eigh(m)), one), matrix
    )


@_traced_eigen.defjvp
def _eigen_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    found = _traced_eigen(*primals)
    return found, _eigen_tangents(*found, (tangents[0] + tangents[0].mT) / 2)


@jax.custom_jvp
def _traced_singular(matrix: Array) -> tuple[Array, Array]:
    return _one_at_a_time(lambda one: tuple(jnp.linalg.svd(one, full_matrices=False))[1::-1], matrix)


@_traced_singular.defjvp
def _singular_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, vectors = _traced_singular(*primals)
    half = tangents[0] @ primals[0].mT
    squares, turn = _eigen_tangents(values**2, vectors, half + half.mT)
    return (values, vectors), (squares / jnp.where(values > 0, 2 * values, jnp.inf), turn)


def orient(vectors: Array) -> Array:
    """Each column with its largest entry positive; of entries that tie within rounding, the first."""
    xp, size = namespace(vectors), abs(vectors)
    near = size >= size.max(-2, keepdims=True) * (1 - float(np.finfo(vectors.dtype).eps) ** 0.5)
    return vectors * xp.where(xp.take_along_axis(vectors, xp.argmax(near, -2)[..., None, :], -2) < 0, -1, 1)


def absolute_root(matrix: Array, floor: float) -> Array:
    """An inverse root as if every balanced eigenvalue were positive and at least `floor`."""
    xp = namespace(matrix)
    scale, values, vectors = balanced_eigen(matrix)
    return vectors / scale[..., None] / xp.sqrt(xp.maximum(xp.abs(values), floor))[..., None, :]
