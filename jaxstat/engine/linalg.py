"""Small dense factorisations, for every member of a block at once.

Nothing here calls a batched LAPACK kernel inside XLA: on JAX 0.10 two of them at once can deadlock a two-core machine.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, for_loop, namespace
from jaxstat.engine.blocks import run_blocks, spans

_ELIMINATION_MAX = 24


def matvec(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[..., None, :]).sum(-1)


def vecmat(vector: Array, matrix: Array) -> Array:
    return (matrix * vector[..., :, None]).sum(-2)


def inverse_root(matrix: Array) -> Array:
    """`root` with `root @ root.T` the inverse of each `(p, p)` matrix; not finite where that is not positive definite."""
    if matrix.shape[-1] <= _ELIMINATION_MAX and (len(matrix) > 1 or not isinstance(matrix, np.ndarray)):
        return _by_elimination(matrix)
    if isinstance(matrix, np.ndarray):
        return np.stack([_by_numpy(member) for member in matrix])
    return lax.map(_by_lapack, matrix)


def _by_elimination(matrix: Array) -> Array:
    # Cholesky's column operations, applied to the identity too. Members lie along the vectorised axis.
    xp = namespace(matrix)
    count, p, _ = matrix.shape
    identity = xp.broadcast_to(xp.eye(p, dtype=matrix.dtype)[:, :, None], (p, p, count))
    position = xp.arange(p)[:, None]

    def eliminate(k: Array, table: Array) -> Array:
        row = table[k]
        multiplier = xp.where(position > k, row[:p] / row[k], 0)
        return table - multiplier[:, None] * row

    table = for_loop(p - 1, eliminate, xp.concatenate([matrix.transpose(1, 2, 0), identity], axis=1))
    pivots = (table[:, :p] * identity).sum(1)
    return (table[:, p:] / xp.sqrt(pivots)[:, None]).transpose(2, 1, 0)


def _by_numpy(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.inv(np.linalg.cholesky(matrix, upper=True))
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def _by_lapack(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True).T


def condition(matrix: Array, root: Array, scale: Array) -> Array:
    """Within a factor `p` of the condition number of `matrix` once its variables are divided by `scale`."""
    xp = namespace(matrix, root)
    strength = (xp.diagonal(matrix, axis1=-2, axis2=-1) / scale**2).mean(-1)
    return strength * ((root * scale[..., None]) ** 2).sum((-2, -1)) / matrix.shape[-1]


def qr_triangle(columns: Array) -> Array:
    """The R factor of each member's design, given as `(B, p, n)`."""
    if not isinstance(columns, np.ndarray):
        return lax.map(lambda member: jnp.linalg.qr(member.T, mode="r"), columns)
    _, p, n = columns.shape
    pieces = run_blocks(
        lambda rows: np.linalg.qr(columns[:, :, rows].mT, mode="r"), spans(n, max(2048, 8 * p)), "factorising"
    )
    return pieces[0] if len(pieces) == 1 else qr_triangle(np.concatenate(pieces, axis=1).mT)
