"""Ways to hold a design. Each forms the same three things for a block of `B` members; the solver sees nothing else."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, aligned_empty, namespace
from jaxstat.engine.blocks import run_blocks, spans, sum_tiles
from jaxstat.engine.devices import kernel_elements
from jaxstat.engine.memory import block_elements
from jaxstat.engine.products import is_long, long_product, thin_product, weighted_products

NEAR_ORIGIN = 3.0
"""In spreads: a column whose mean is within this of zero costs its products at most one digit if it is not centred."""


WIDE_FROM = 64
"""From this many columns, a CPU's time goes on the information, which BLAS forms in half the time that XLA does."""

_NARROW_TO = 12
"""Up to this many columns, XLA's matrix product spends longer on packing its operands than on multiplying them."""


def tiled_from() -> int:
    """With more rows than this, a block of members on one design does not stay in the cache."""
    return kernel_elements() // 8


class Design(Protocol):
    def predict(self, coef: Array) -> Array:
        """`X @ coef`: from `(B, p)` to `(B, n)`."""

    def score(self, slope: Array) -> Array:
        """`X' slope`: from `(B, n)` to `(B, p)`."""

    def information(self, curvature: Array) -> Array:
        """`X' diag(curvature) X`: from `(B, n)` to `(B, p, p)`."""


class Stacked(NamedTuple):
    """A design for each member, as `(B, p, n)`."""

    columns: Array

    def predict(self, coef: Array) -> Array:
        if isinstance(self.columns, np.ndarray):
            return (coef[:, None] @ self.columns)[:, 0]
        return namespace(coef).einsum("bpn,bp->bn", self.columns, coef)

    def score(self, slope: Array) -> Array:
        if not isinstance(self.columns, np.ndarray) and is_long(self.columns):
            return long_product(self.columns, slope[..., None, :])[..., 0]
        return thin_product(self.columns, slope[..., None])[..., 0]

    def information(self, curvature: Array) -> Array:
        if namespace(self.columns, curvature) is np or is_long(curvature) or self.columns.shape[-2] >= 2 * WIDE_FROM:
            return weighted_products(self.columns, curvature)
        # Without the barrier XLA works out the curvature again for each column.
        weighted = self.columns * lax.optimization_barrier(curvature)[:, None]
        if self.columns.shape[-2] > _NARROW_TO:
            return _all_at_once(weighted, self.columns)
        return lax.platform_dependent(weighted, self.columns, cpu=_column_by_column, default=_all_at_once)

    def whitened(self, root: Array) -> Array:
        """`root' X'`: from `(B, p, p)` to `(B, p, n)`."""
        return root.mT @ self.columns


def _all_at_once(weighted: Array, columns: Array) -> Array:
    return lax.dot_general(weighted, columns, (((2,), (2,)), ((0,), (0,))))


def _column_by_column(weighted: Array, columns: Array) -> Array:
    """A CPU's products keep every digit, and are vectorised only if their precision is left unpinned."""

    def of_column(j: Array) -> Array:
        column = lax.dynamic_index_in_dim(weighted, j, 1, keepdims=False)
        return jnp.matmul(columns, column[..., None], precision="default")[..., 0]

    return lax.map(of_column, np.arange(columns.shape[-2])).swapaxes(0, 1)


class Shared(NamedTuple):
    """One design for all members. Their information matrices are one product with the rows' pairwise products."""

    columns: Array
    products: Array

    @classmethod
    def of(cls, columns: Array) -> "Shared":
        p, n = columns.shape
        if n > tiled_from() or n * p * (p + 1) // 2 > 32 * kernel_elements():
            return cls(columns, None)
        return cls.tabulated(columns)

    @classmethod
    def tabulated(cls, columns: Array) -> "Shared":
        p, n = columns.shape
        if not isinstance(columns, np.ndarray):
            first, second = np.triu_indices(p)
            return cls(columns, columns[first] * columns[second])
        products = aligned_empty((p * (p + 1) // 2, n), columns.dtype)
        for i, part in enumerate(np.split(products, np.arange(p, 1, -1).cumsum())):
            np.multiply(columns[i], columns[i:], out=part)
        return cls(columns, products)

    def predict(self, coef: Array) -> Array:
        return coef @ self.columns

    def score(self, slope: Array) -> Array:
        if namespace(self.columns, slope) is np:
            return slope.dot(self.columns.T)
        return lax.optimization_barrier(lax.dot_general(self.columns, slope, (((1,), (1,)), ((), ())))).T

    def information(self, curvature: Array) -> Array:
        (p, n), xp = self.columns.shape, namespace(self.columns, curvature)
        if self.products is None and (p > 3 * len(curvature) or len(curvature) < 4):
            if xp is np:
                return np.stack([self._of_member(row) for row in curvature])
            return lax.map(lambda row: (self.columns * row) @ self.columns.T, curvature.astype(self.columns.dtype))
        place = np.zeros((p, p), np.int32)
        place[np.triu_indices(p)] = np.arange(p * (p + 1) // 2)
        place = np.maximum(place, place.T)
        # A table too large to keep costs little to form again, a few rows at a time.
        length = (
            n if self.products is not None else max(min(kernel_elements() // 256, 16 * kernel_elements() // p**2), 48)
        )

        def of_rows(cut: Callable[[Array], Array], fresh: Array = True) -> Array:
            products = self.products if self.products is not None else Shared.tabulated(cut(self.columns)).products
            weight = (cut(curvature) if fresh is True else cut(curvature) * fresh).astype(products.dtype)
            # XLA's product is a third faster with the members last.
            return products.dot(weight.T) if xp is np else lax.dot_general(products, weight, (((1,), (1,)), ((), ())))

        if xp is np:
            pairs: Array = sum(of_rows(itemgetter((..., at))) for at in spans(n, 4 * length))
        else:
            pairs = lax.optimization_barrier(sum_tiles(of_rows, n, length))
        return pairs[place].transpose(2, 0, 1)

    def _of_member(self, weight: np.ndarray) -> np.ndarray:
        """A resample leaves out over a third of the rows."""
        used = np.flatnonzero(weight)
        if len(used) > 0.8 * len(weight):
            return weighted_products(self.columns, weight.astype(self.columns.dtype, copy=False))
        return weighted_products(self.columns.take(used, 1), weight[used].astype(self.columns.dtype, copy=False))


class Masked(NamedTuple):
    """A design of which each member has some columns. Its other coefficients stay at zero."""

    design: Design
    mask: Array

    def predict(self, coef: Array) -> Array:
        return self.design.predict(coef)

    def score(self, slope: Array) -> Array:
        return self.design.score(slope) * self.mask

    def information(self, curvature: Array) -> Array:
        return self.design.information(curvature) * self.mask[:, None] * self.mask[..., None]


class Bordered(NamedTuple):
    """A shared design, and after it a column of each member's own, `(B, n)`."""

    design: Shared
    own: Array

    def predict(self, coef: Array) -> Array:
        return self.design.predict(coef[:, :-1]) + coef[:, -1:] * self.own

    def score(self, slope: Array) -> Array:
        xp, head = namespace(self.own), self.design.score(slope)
        head = xp.broadcast_to(head, (len(self.own), head.shape[-1]))
        return xp.concatenate([head, xp.vecdot(self.own, slope)[:, None]], -1)

    def information(self, curvature: Array) -> Array:
        xp, border = namespace(self.own), self.score(curvature * self.own)
        inner = self.design.information(curvature)
        inner = xp.broadcast_to(inner, (len(border), *inner.shape[1:]))
        return xp.concatenate([xp.concatenate([inner, border[:, None, :-1]], -2), border[..., None]], -1)


class RowBlock(NamedTuple):
    """Some rows of one member's `X`, as the caller stores them. The intercept and the centring are implied."""

    X: Array
    shift: Array
    """What is yet to be taken from each column of `X`; None where there is no intercept."""
    near: bool = False
    """Whether the shift is so small that it can be taken from the products, not from the rows."""
    rough: bool = False
    """Whether `information` and `whitened` may work in single precision."""

    def predict(self, coef: Array) -> Array:
        if self.shift is None:
            return thin_product(self.X, coef[0])[None]
        slopes = coef[0, 1:]
        return (thin_product(self.X, slopes) + (coef[0, 0] - self.shift @ slopes))[None]

    def score(self, slope: Array) -> Array:
        product = thin_product(slope[0], self.X)
        if self.shift is None:
            return product[None]
        total = slope.sum(-1)
        return namespace(slope).concatenate([total, product - total * self.shift])[None]

    def information(self, curvature: Array) -> Array:
        xp, weight = namespace(self.X, curvature), curvature[0]
        rows = self.X if self.near or self.shift is None else self.X - self.shift
        if self.rough:
            scaled = np.multiply(rows, np.sqrt(weight)[:, None], out=np.empty_like(rows, np.float32))
            inner = scaled.T.dot(scaled).astype(rows.dtype)
        else:
            inner = weighted_products(rows.T, weight)
        if self.shift is None:
            return inner[None]
        total, border = weight.sum(keepdims=True), thin_product(weight, rows)
        if self.near:
            half = border - total / 2 * self.shift
            inner, border = (
                inner - xp.stack([half, self.shift], 1) @ xp.stack([self.shift, half]),
                border - total * self.shift,
            )
        top = xp.concatenate([total, border])[None]
        return xp.concatenate([top, xp.concatenate([border[:, None], inner], axis=1)])[None]

    def whitened(self, root: Array) -> Array:
        """`root' X'` on the host: from `(1, p, r)` to `(1, r, n)`. A triangular root's zeros are passed over."""
        slopes = root[0, int(self.shift is not None) :]
        rows = self.X if self.near or self.shift is None else self.X - self.shift
        constant = 0 if self.shift is None else root[0, 0] - self.shift @ slopes if self.near else root[0, 0]
        rows, slopes = (a.astype(np.float32 if self.rough else root.dtype, copy=False) for a in (rows, slopes))
        white = np.empty((slopes.shape[1], len(rows)), rows.dtype)
        for at in spans(len(white), max(len(white) // 4 + 1, 48)):
            used = len(slopes) if slopes[at.stop :, at].any() else at.stop
            np.matmul(slopes[:used, at].T, rows[:, :used].T, out=white[at])
        white += np.reshape(constant, (-1, 1)).astype(white.dtype)
        return white[None]


def to_columns(X: Array, intercept: bool) -> Array:
    """From `(..., n, q)` to `(..., p, n)`, with the intercept's row of ones first."""
    xp = namespace(X)
    ones = xp.ones((*X.shape[:-2], int(intercept), X.shape[-2]), X.dtype)
    if xp is np:
        columns = np.empty((*X.shape[:-2], X.shape[-1] + intercept, X.shape[-2]), X.dtype)
        blocks = spans(X.shape[-2], max(2 * block_elements() // max(X[..., :1, :].size, 1), 512))
        run_blocks(lambda at: np.concatenate([ones[..., at], X.mT[..., at]], -2, columns[..., at]), blocks, "reading")
        return columns
    return xp.concatenate([ones, X.mT], axis=-2)


def row_totals(values: Array) -> Array:
    """The sum over the last axis. As a product it is one operation for XLA, where a long sum is three."""
    if isinstance(values, np.ndarray):
        return values.sum(-1)
    return thin_product(values, np.ones(values.shape[-1], values.dtype))


def centre(columns: Array, used: Array, intercept: bool) -> tuple[Array, Array]:
    """Zero the rows that are not used and, where there is an intercept, take the other columns' means off."""
    xp = namespace(columns, used)
    used = used[:, None]
    kept = xp.where(used, columns, 0)
    if not intercept:
        return kept, xp.zeros(kept.shape[:2], kept.dtype)
    totals = row_totals(kept)
    shift = xp.where(np.arange(kept.shape[1]) > 0, totals / xp.maximum(totals[:, :1], 1), 0)
    return xp.where(used, kept - shift[..., None], 0), shift
