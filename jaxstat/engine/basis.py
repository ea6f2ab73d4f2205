"""An orthonormal basis of a design's columns on a set of rows, with the aliased columns found and set aside."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, assign, for_loop, namespace
from jaxstat.engine.designs import Stacked
from jaxstat.engine.linalg import condition, inverse_root, invert_upper, qr_triangle, vecmat
from jaxstat.engine.problem import Gaps, recentre


class Basis(NamedTuple):
    """Every field leads with the member axis."""

    columns: Array
    """`(p, n)`, orthogonal with mean square 1 on the rows in use. Zero on other rows and for aliased columns."""
    shift: Array
    transform: Array
    """Row `k` holds the centred coefficients of basis column `k`."""
    inverse: Array
    """Row `j` holds the basis coordinates of centred column `j`."""
    kept: Array
    null: Array
    slack: Array

    def coordinates(self, coef: Array, shift: Array) -> Array:
        """The basis coordinates of the predictor `(x - shift) @ coef`."""
        return with_tail(lambda head: vecmat(recentre(head, self.shift - shift), self.inverse), coef, self.shift)

    def coefficients(self, coordinates: Array) -> Array:
        return with_tail(lambda head: vecmat(head, self.transform), coordinates, self.shift)

    def uncentred(self) -> "Basis":
        """For a kernel, which then need not hold large means."""
        return self._replace(shift=0 * self.shift)

    @property
    def dropped(self) -> Array:
        return (~self.kept).astype(self.shift.dtype)

    @property
    def gaps(self) -> Gaps:
        zero = namespace(self.shift).zeros_like(self.shift)
        return Gaps(self.dropped, self.null, self.slack, zero, zero)


def with_tail(change: Callable[[Array], Array], point: Array, like: Array) -> Array:
    """Apply `change` to the coefficients of `point`, as many as `like` has, and keep any extras after them."""
    p = like.shape[-1]
    head = change(point[..., :p])
    return head if point.shape[-1] == p else namespace(head).concatenate([head, point[..., p:]], axis=-1)


def orthonormalise(columns: Array, used: Array, intercept: bool, allowed: Array = None, ridge: Array = None) -> Basis:
    """`columns` is finite, `(B or 1, p, n)`, and `used` `(B, n)`. Columns that are not `allowed` count as aliased."""
    xp = namespace(columns, used)
    count = xp.maximum(used.sum(-1), 1).astype(columns.dtype)[:, None, None]
    centred, shift = columns, xp.zeros((len(used), columns.shape[1]), columns.dtype)
    # The second pass makes the mean of a constant column exact.
    for _ in range(2 * intercept):
        mean = Stacked(centred).score(used / count[:, 0])
        shift = shift + xp.where(np.arange(shift.shape[1]) > 0, mean, 0)
        centred = columns - shift[..., None]
    centred = centred if xp is np and used.all() and len(centred) == len(used) else centred * used[:, None]
    basis = _by_products(centred, shift, count) if xp is np and allowed is None and ridge is None else None
    basis = basis or basis_of(qr_triangle(centred), shift, count[:, 0, 0], allowed, ridge)
    return basis._replace(columns=basis.transform @ centred)


def _by_products(centred: np.ndarray, shift: np.ndarray, count: np.ndarray) -> Basis | None:
    """From a Gram matrix, which is several times quicker, if its conditioning shows that nothing is lost."""
    gram, eps = centred @ centred.mT / count, float(np.finfo(centred.dtype).eps)
    spread, root = np.sqrt(np.einsum("bpp->bp", gram)), inverse_root(gram)
    varies = (spread > eps**0.5 * np.abs(shift) + np.finfo(centred.dtype).tiny ** 0.4).all()
    if not (varies and (condition(gram, root, spread) < eps**-0.2).all()):
        return None
    return Basis(None, shift, root.mT, gram @ root, spread > 0, np.zeros_like(gram), np.zeros_like(shift))


def basis_of(triangle: Array, shift: Array, count: Array, allowed: Array, ridge: Array) -> Basis:
    """All but the `columns`, from the R factor of `count` centred rows.

    A column is aliased when what earlier columns leave of it is no more than rounding could leave: rounding of the
    data as given, uncentred, and of this factorisation. So no tolerance depends on units or on origin.
    A `ridge` penalty identifies its coefficients, as would a row for each with the penalty's root in its column.
    """
    xp, triangle = namespace(triangle), triangle.mT
    if ridge is not None:
        penalty = xp.sqrt(xp.where(ridge > 0, ridge, 0))[..., None] * xp.eye(ridge.shape[-1], dtype=ridge.dtype)
        triangle = xp.concatenate([triangle, xp.broadcast_to(penalty, (len(shift), *penalty.shape[-2:]))], axis=-1)
    triangle = triangle / xp.sqrt(count)[:, None, None]
    size = xp.abs(triangle).max(-1)
    size = xp.where(size > 0, size, 1)
    triangle = triangle / size[..., None]

    eps = float(np.finfo(size.dtype).eps)
    spread = xp.sqrt((triangle * triangle).sum(-1))
    rounding = column_rounding(spread, shift / size)
    allowed = xp.ones(size.shape, bool) if allowed is None else allowed
    relations, inverse, length, kept = gram_schmidt(triangle, rounding, allowed)

    transform = xp.where(kept[..., None], relations / xp.where(kept, length, 1)[..., None], 0)
    noise = (xp.abs(relations) * rounding[:, None]).sum(-1)
    # Entries of a null vector within their own rounding error are exactly zero.
    error = noise[..., None] * xp.sqrt((transform * transform).sum(-2))[:, None]
    null = xp.where(~kept[..., None] & (xp.abs(relations) > error), relations, 0)
    slack = (xp.abs(null) * (eps**0.5 * spread + rounding)[:, None]).sum(-1)
    # Each null vector is scaled to 1 at its own column.
    ratio = size[..., None] / size[:, None]
    return Basis(None, shift, transform / size[:, None], inverse * size[..., None], kept, null * ratio, slack * size)


def column_rounding(spread: Array, shift: Array) -> Array:
    """The error in a centred column of length `spread`, from its factorisation and from its origin."""
    eps = float(np.finfo(spread.dtype).eps)
    return eps**0.8 * spread + 16 * eps * abs(shift)


def _leading_rows(vectors: np.ndarray, rounding: np.ndarray, allowed: np.ndarray, state: tuple[Array, ...]) -> int:
    """Fill in `gram_schmidt`'s state by LAPACK's QR, up to the first row that is not kept; and return its position."""
    basis, upper = np.linalg.qr(vectors[0].T)
    diagonal = upper.diagonal()
    count = int(np.append(allowed[0, : len(diagonal)] & (abs(diagonal) > rounding[0, : len(diagonal)]), False).argmin())
    signs, length = np.sign(diagonal[:count]), abs(diagonal[:count])
    upper = upper[:count, :count] * signs[:, None]
    relations = (invert_upper(upper) * length).T
    kept = int(np.append(length > abs(relations) @ rounding[0, :count], False).argmin())
    state[0][0, :kept], state[3][0, :kept] = (basis[:, :kept] * signs[:kept]).T, length[:kept]
    state[1][0, :kept, :kept], state[2][0, :kept, :kept] = relations[:kept, :kept], upper.T[:kept, :kept]
    return kept


def gram_schmidt(vectors: Array, rounding: Array, allowed: Array) -> tuple[Array, Array, Array, Array]:
    """Orthogonalise the rows of `vectors` in order, passing over those that earlier ones explain.

    Row `j` of the results: the combination of rows that is left of row `j`, row `j`'s coordinates in the basis, the
    length of what is left, and whether it was kept.
    """
    xp = namespace(vectors)
    count, p, _ = vectors.shape
    position = xp.arange(p)

    def add(j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        basis, relations, _, length = state
        left, coordinates = vectors[:, j], xp.zeros((count, p), vectors.dtype)
        for _ in range(2):
            part = (basis @ left[..., None])[..., 0]
            left, coordinates = left - (part[:, None] @ basis)[:, 0], coordinates + part
        unit = (position == j).astype(vectors.dtype)
        relation = unit - ((coordinates / xp.where(length > 0, length, 1))[:, None] @ relations)[:, 0]
        norm = xp.sqrt((left * left).sum(-1))
        norm = xp.where(allowed[:, j] & (norm > (xp.abs(relation) * rounding).sum(-1)), norm, 0)
        row = (left / xp.where(norm > 0, norm, xp.inf)[:, None], relation, coordinates + unit * norm[:, None], norm)
        return tuple(assign(table, (slice(None), j), values) for table, values in zip(state, row, strict=True))

    shapes = (vectors.shape, (count, p, p), (count, p, p), (count, p))
    state: tuple[Array, ...] = tuple(xp.zeros(shape, vectors.dtype) for shape in shapes)
    done = _leading_rows(vectors, rounding, allowed, state) if xp is np and count == 1 else 0
    _, relations, inverse, length = (
        for_loop(p - done, lambda j, state: add(done + j, state), state) if done < p else state
    )
    return relations, inverse, length, length > 0
