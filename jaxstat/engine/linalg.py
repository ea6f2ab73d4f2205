"""Small dense factorisations, for every member of a block at once.

Nothing here calls a batched LAPACK kernel inside XLA: on JAX 0.10 two of them at once can deadlock a two-core machine.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxstat.backend import Array, every, for_loop, namespace
from jaxstat.engine.blocks import run_blocks, spans

_ELIMINATION_MAX = 24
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


def inverse_root(matrix: Array) -> Array:
    """For each `(p, p)` matrix, a triangular `root` with inverse `root @ root.T`. NaN if not positive definite."""
    if matrix.shape[-1] <= _ELIMINATION_MAX and len(matrix) > 1:
        return _by_elimination(matrix)
    if isinstance(matrix, np.ndarray):
        return _by_numpy(matrix[0])[None] if len(matrix) == 1 else np.stack([_by_numpy(member) for member in matrix])
    return lax.map(_by_lapack, matrix)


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
    return jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True).T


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


def squared_distances(rows: Array, centres: Array) -> Array:
    """`(..., m, k)`, by differences: slower than by products, but right for centres far from the origin."""
    xp, gaps = namespace(rows, centres), (rows - centres[..., k, None, :] for k in range(centres.shape[-2]))
    return xp.stack([xp.vecdot(gap, gap) for gap in gaps], -1)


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
    turn = vectors @ (inner / jnp.where(gaps == 0, jnp.inf, gaps))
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


def absolute_root(matrix: Array, floor: float) -> Array:
    """An inverse root as if every balanced eigenvalue were positive and at least `floor`."""
    xp = namespace(matrix)
    scale, values, vectors = balanced_eigen(matrix)
    return vectors / scale[..., None] / xp.sqrt(xp.maximum(xp.abs(values), floor))[..., None, :]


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
        return lax.map(lambda member: jnp.linalg.qr(member.T, mode="r"), columns)
    _, p, n = columns.shape
    pieces = run_blocks(
        lambda rows: np.linalg.qr(columns[:, :, rows].mT, mode="r"), spans(n, max(2048, 8 * p)), "factorising"
    )
    return pieces[0] if len(pieces) == 1 else qr_triangle(np.concatenate(pieces, axis=1).mT)
