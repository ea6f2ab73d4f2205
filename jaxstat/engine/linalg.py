"""Triangular factorisations, for every member of a block at once."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, every, for_loop, namespace
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.products import column_squares

_ELIMINATION_MAX = 24


def inverse_root(matrix: Array) -> Array:
    """For each `(p, p)` matrix, a triangular `root` with inverse `root @ root.T`. NaN if not positive definite."""
    if matrix.shape[-1] <= _ELIMINATION_MAX and len(matrix) > 1:
        return _by_elimination(matrix)
    if isinstance(matrix, np.ndarray):
        return _by_numpy(matrix[0])[None] if len(matrix) == 1 else np.stack([_by_numpy(member) for member in matrix])
    return _by_lapack(matrix)


def _by_elimination(matrix: Array) -> Array:
    """Gaussian elimination that writes the inverse of `L` over the columns it clears, vectorised along members."""
    xp = namespace(matrix)
    p = matrix.shape[-1]
    position = xp.arange(p)[:, None]

    def prepare(table: Array, pivots: Array, k: Array) -> tuple[Array, ...]:
        # The pivot's row is carried beside the table, so that XLA can update the table in place.
        row, here = table[k], position == k
        multipliers = xp.where(position > k, row / row[k], 0)
        return table, xp.where(here, row, pivots), xp.where(here, 1, row), multipliers, (~here).astype(table.dtype)

    def eliminate(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        table, pivots, row, multipliers, keep = state
        return prepare(table * keep - multipliers[:, None] * row, pivots, k + 1)

    table = matrix.transpose(1, 2, 0)
    table, pivots, *_ = for_loop(p - 1, eliminate, prepare(table, xp.zeros_like(table[0]), 0))
    lower = xp.where(position[:, None] > position, table, position[:, None] == position)
    return (lower / xp.sqrt(pivots)[:, None]).transpose(2, 1, 0)


def _by_numpy(matrix: np.ndarray) -> np.ndarray:
    try:
        return invert_upper(np.linalg.cholesky(matrix.T).T)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def invert_upper(upper: np.ndarray) -> np.ndarray:
    """By halves. NumPy has no inverse for a triangle, and its general one takes eight times the work."""
    half = len(upper) // 2
    if half < 14:
        return np.linalg.inv(upper)
    inverse = np.zeros_like(upper)
    inverse[:half, :half] = first = invert_upper(upper[:half, :half])
    inverse[half:, half:] = second = invert_upper(upper[half:, half:])
    inverse[:half, half:] = -(first @ upper[:half, half:]) @ second
    return inverse


def _by_lapack(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).mT


def is_false(flag: Array) -> bool:
    return flag is False or flag is np.False_


def balanced_root(matrix: Array, excused: Array = False) -> tuple[Array, Array, Array]:
    """For covariances with any leading axes: their scales, `inverse_root` of their correlations, and the singular ones.

    The singular and the `excused` get the identity, so that no NaN passes through a derivative.
    """
    xp, q = namespace(matrix), matrix.shape[-1]
    variance = xp.diagonal(matrix, axis1=-2, axis2=-1)
    if xp is np and matrix.ndim == 2 and is_false(excused) and (root := trusted_root(matrix, 0.5)) is not None:
        return np.sqrt(variance), root * np.sqrt(variance)[:, None], np.False_
    lost = excused | ~((variance > 0).all(-1) & xp.isfinite(matrix).all((-2, -1)))
    scale = xp.sqrt(xp.where(lost[..., None], 1, variance))

    def factor(lost: Array) -> Array:
        correlation = matrix / scale[..., None] / scale[..., None, :]
        sound = xp.where(lost[..., None, None], xp.eye(q, dtype=matrix.dtype), correlation)
        return inverse_root(sound.reshape(-1, q, q)).reshape(sound.shape)

    root = factor(lost)
    singular = ~((root**2).sum((-2, -1)) < float(np.finfo(matrix.dtype).eps) ** -0.85)
    return scale, root if xp is np and not singular.any() else factor(lost | singular), lost | singular


def condition(matrix: Array, root: Array, scale: Array) -> Array:
    """Within a factor `p` of the condition number of `matrix` once its variables are divided by `scale`."""
    xp = namespace(matrix, root)
    strength = (xp.diagonal(matrix, axis1=-2, axis2=-1) / scale**2).sum(-1)
    return strength * (column_squares(root.mT) * scale**2).sum(-1) / matrix.shape[-1] ** 2


@np.errstate(all="ignore")
def trusted_root(gram: np.ndarray, digits: float = 0.2) -> np.ndarray | None:
    """`inverse_root` of Gram matrices; None unless forming them cost at most this share of the digits that a QR
    factorisation, which is several times slower, would keep.
    """
    limits, spread = np.finfo(gram.dtype), np.sqrt(gram.diagonal(0, -2, -1))
    if not every(spread > limits.tiny**0.4):
        return None
    root = inverse_root(gram.reshape(-1, *gram.shape[-2:])).reshape(gram.shape)
    return root if every(condition(gram, root, spread) < float(limits.eps) ** -digits) else None


def is_definite(matrix: Array) -> Array:
    if isinstance(matrix, np.ndarray) and matrix.ndim == 2:
        try:
            return np.isfinite(np.linalg.cholesky(matrix)[-1, -1])
        except np.linalg.LinAlgError:
            return np.False_
    root = inverse_root(matrix.reshape(-1, *matrix.shape[-2:])).reshape(matrix.shape)
    return namespace(matrix).isfinite(root).all((-2, -1))


def stacked_triangle(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The R factor of two sets of rows, from their own."""
    return qr_triangle(np.concatenate([first, second], 1).mT)


def qr_triangle(columns: Array) -> Array:
    """The R factor of each member's design, given as `(B, p, n)`."""
    if not isinstance(columns, np.ndarray):
        return jnp.linalg.qr(columns.mT, mode="r")
    _, p, n = columns.shape
    pieces = run_blocks(
        lambda rows: np.linalg.qr(columns[:, :, rows].mT, mode="r"), spans(n, max(2048, 8 * p)), "factorising"
    )
    return pieces[0] if len(pieces) == 1 else qr_triangle(np.concatenate(pieces, axis=1).mT)
