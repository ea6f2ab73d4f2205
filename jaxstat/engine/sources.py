"""Where the rows of a fit live. A source sums any function of `(design, rows)` over them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.blocks import add, in_worker, spans, sum_blocks, sum_tiles
from jaxstat.engine.designs import Design, Masked, RowBlock, Shared, tiled_from
from jaxstat.engine.devices import kernel_elements
from jaxstat.engine.memory import block_elements, core_count
from jaxstat.engine.problem import Rows
from jaxstat.engine.products import is_unit


class Source(Protocol):
    @property
    def rows(self) -> Rows: ...

    @property
    def scale(self) -> Array:
        """Each column's root mean square, so that `scale * step` measures a step in units of `eta`."""

    @property
    def dropped(self) -> Array:
        """1 for each column that is all zero because it is aliased; None if there can be none."""

    @property
    def pool(self) -> Callable[[Array], Array]:
        """Sums over the devices that share the rows."""

    @property
    def without_columns(self) -> "Source":
        """For totals that do not read the design."""

    def total[T](self, function: Callable[[Design, Rows], T]) -> T: ...


def alone[T](values: T) -> T:
    return values


class InMemory(NamedTuple):
    design: Design
    rows: Rows
    scale: Array
    dropped: Array = None

    @property
    def pool(self) -> Callable[[Array], Array]:
        return alone

    @property
    def without_columns(self) -> Source:
        return self

    def total[T](self, function: Callable[[Design, Rows], T]) -> T:
        return function(self.design, self.rows)


class Tiled(InMemory):
    """For a traced design that members share: long rows go a tile at a time, which stays in the cache."""

    def total[T](self, function: Callable[[Design, Rows], T]) -> T:
        n = self.rows.weight.shape[-1]
        if n <= tiled_from() or namespace(self.rows.weight) is np:
            return function(self.design, self.rows)

        def part(cut: Callable[..., Array], fresh: Array) -> T:
            return function(jax.tree.map(cut, self.design), _tile(self.rows, cut, fresh))

        return sum_tiles(part, n, kernel_elements() // 64)


def _tile(rows: Rows, cut: Callable[..., Array], fresh: Array) -> Rows:
    rows = rows.changed(cut)
    return rows if fresh is True else rows._replace(weight=jnp.where(fresh, rows.weight, 0))


class Streamed(NamedTuple):
    """One member, read from the caller's `X` a block of rows at a time. `X` is never copied whole."""

    X: Array
    rows: Rows
    shift: Array
    """For each column of `X`; None where there is no intercept."""
    scale: Array
    raw: bool
    """Whether blocks can be used as they are: `X` is finite, and its means are too small to cost digits."""
    dropped: Array = None
    read: Callable[[slice], Rows] | None = None
    """Cleans some rows, if `rows` has only a sample of them."""
    transform: Array = None
    """From the centred columns to those of a basis."""
    pool: Callable[[Array], Array] = alone
    near: bool = False
    rough: bool = False
    """As for a `RowBlock`."""

    def total[T](self, function: Callable[[Any, Rows], T], merge: Callable[[T, T], T] = add) -> T:
        n, q = self.X.shape
        if isinstance(self.X, np.ndarray):
            length = max(block_elements() // (1 if q <= 8 else 4 if q <= 64 else 16), 256)
            if n * (q + 4) < 16 * block_elements() and n * q * q < 512 * block_elements():
                return function(*self._block(slice(None)))
            # Few blocks are made equal, and enough for every core.
            count = -(-n // length)
            length = length if count > 4 * core_count() or in_worker() else -(-n // (count + -count % core_count()))
            return sum_blocks(lambda at: function(*self._block(at)), spans(n, length), "fitting", merge)

        def part(cut: Callable[..., Array], fresh: Array) -> T:
            rows = _tile(self.rows, cut, fresh)
            return function(self._design(cut(self.X, 0), rows), rows)

        return self.pool(sum_tiles(part, n, max(kernel_elements() // max(q, 1), 512)))

    @property
    def without_columns(self) -> "Streamed":
        return self._replace(X=self.X[:, :0], shift=None, raw=True, transform=None, dropped=None)

    def every(self, stride: int) -> "Streamed":
        """A copy of some of the rows."""
        if stride == 1:
            return self
        xp, at = namespace(self.X), slice(None, None, stride)
        return self._replace(
            X=xp.array(self.X[at]), rows=self._rows(at).changed(lambda a: a if is_unit(a) else xp.array(a)), read=None
        )

    def _rows(self, at: slice) -> Rows:
        return self.rows.changed(lambda field: field[:, at]) if self.read is None else self.read(at)

    def _block(self, at: slice) -> tuple[Design, Rows]:
        rows = self._rows(at)
        design = self._design(self.X[at].astype(rows.y.dtype, copy=False), rows)
        if self.transform is not None:
            return Shared(design.whitened(self.transform.mT)[0], None), rows
        return design if self.dropped is None else Masked(design, 1 - self.dropped), rows

    def _design(self, X: Array, rows: Rows) -> RowBlock:
        if self.raw:
            return RowBlock(X, self.shift, self.near, self.rough)
        xp = namespace(X)
        if self.shift is None:
            return RowBlock(xp.where(rows.weight.T > 0, X, 0), None, rough=self.rough)
        return RowBlock(xp.where(rows.weight.T > 0, X - self.shift, 0), xp.zeros_like(self.shift), xp is np, self.rough)
