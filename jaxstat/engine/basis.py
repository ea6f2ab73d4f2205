"""An orthonormal basis of a design's columns on a set of rows, with the aliased columns found and set aside."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, assign, every, for_loop, namespace
from jaxstat.engine.designs import Stacked
from jaxstat.engine.linalg import inverse_root, invert_upper, qr_triangle, trusted_root
from jaxstat.engine.problem import Gaps, recentre
from jaxstat.engine.products import long_product, vecmat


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
    basis = None
    if xp is np and ridge is None:

        def misfit(relations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            left = relations @ centred[0]
            return np.vecdot(left, left) / count.item(), left @ centred[0].T / count.item()

        basis = basis_by_products(long_product(centred, centred) / count, shift, misfit)
        basis = basis if basis is None or allowed is None or every(allowed | ~basis.kept) else None
    basis = basis or basis_of(qr_triangle(centred), shift, count[:, 0, 0], allowed, ridge)
    return basis._replace(columns=basis.transform @ centred)


def basis_by_products(gram: np.ndarray, shift: np.ndarray, misfit: Callable[[np.ndarray], Any]) -> Basis | None:
    """`basis_of`, from the centred columns' mean products; None unless each column is plainly kept or plainly aliased.

    Products can only suggest that a column is aliased. `misfit` settles it on the rows: for some combinations of the
    columns, it gives their mean squares and their mean products with every column.
    """
    eps, spread = float(np.finfo(gram.dtype).eps), np.sqrt(gram.diagonal(0, 1, 2))
    varies = spread > eps**0.5 * np.abs(shift) + np.finfo(gram.dtype).tiny ** 0.4
    if every(varies) and (root := trusted_root(gram)) is not None:
        return Basis(None, shift, root.mT, gram @ root, varies, np.zeros_like(gram), np.zeros_like(shift))
    size, identity = np.where(spread > 0, spread, 1), np.eye(gram.shape[-1])
    balanced = gram / size[..., None] / size[:, None]
    if len(gram) > 1 or gram.dtype != np.float64 or not every(np.isfinite(balanced) & (size > 1e-120)):
        return None
    # A little on the diagonal lets the factorisation pass over an aliased column.
    kept = inverse_root(balanced + 1e-11 * identity).diagonal(0, 1, 2) < 1e3
    root = None if every(kept) else trusted_root(np.where(kept[..., None] & kept, balanced, identity))
    if root is None or not every(varies | ~kept):
        return None
    root, lost = root[0] * kept, np.flatnonzero(~kept)
    inverse = balanced[0] @ root
    found = identity[lost] - inverse[lost] @ root.T
    squares, products = misfit(found / size)
    change = products / size @ root
    found -= change @ root.T
    rounding = column_rounding(spread / size, shift / size)
    # What is left must be no more than rounding, and must not rest on later columns.
    noise = np.abs(found) @ rounding[0]
    later = np.where(np.arange(len(identity)) > lost[:, None], np.abs(found), 0).max(-1)
    if not every((squares - np.vecdot(change, change) <= noise**2 / 4) & (later <= noise)):
        return None
    length = np.where(kept, 1 / np.where(kept, root.diagonal(), 1), 0)
    relations = root.T * length.T
    relations[lost] = found
    return _from_relations((relations[None], inverse[None], length, kept), shift, size, spread / size)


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

    spread = xp.sqrt((triangle * triangle).sum(-1))
    allowed = xp.ones(size.shape, bool) if allowed is None else allowed
    return _from_relations(gram_schmidt(triangle, column_rounding(spread, shift / size), allowed), shift, size, spread)


def _from_relations(found: tuple[Array, ...], shift: Array, size: Array, spread: Array) -> Basis:
    """From `gram_schmidt`'s results for the columns over `size`, whose lengths are then `spread`."""
    (relations, inverse, length, kept), xp = found, namespace(spread)
    eps, rounding = float(np.finfo(size.dtype).eps), column_rounding(spread, shift / size)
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
