"""Where the rows of a fit live. A source sums any function of `(design, rows)` over them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, namespace
from jaxstat.engine.blocks import block_elements, core_count, run_blocks, spans
from jaxstat.engine.designs import Design, RowBlock
from jaxstat.engine.problem import Rows

T = TypeVar("T")


class Source(Protocol):
    @property
    def rows(self) -> Rows: ...

    @property
    def scale(self) -> Array:
        """Each column's root mean square, so that `scale * step` measures a step in units of `eta`."""

    @property
    def dropped(self) -> Array:
        """1 for each column that is all zero because it is aliased; None if there can be none."""

    def total(self, function: Callable[[Design, Rows], T]) -> T: ...


class InMemory(NamedTuple):
    design: Design
    rows: Rows
    scale: Array
    dropped: Array = None

    def total(self, function: Callable[[Design, Rows], T]) -> T:
        return function(self.design, self.rows)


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

    def total(self, function: Callable[[Design, Rows], T]) -> T:
        n, q = self.X.shape
        length = min(n, 65536 if q <= 8 else 16384 if q <= 64 else 4096)
        if isinstance(self.X, np.ndarray):
            blocks = spans(n, length)
            runs = [blocks[run] for run in spans(len(blocks), -(-len(blocks) // (4 * core_count())))]
            return _sum(run_blocks(lambda run: _sum([function(*self._block(at)) for at in run]), runs, "fitting"))

        length = min(n, max(block_elements() // q, 512))

        def part(index: Array) -> T:
            # The last block overlaps the one before it, and gives the rows that they share no weight.
            start = jnp.minimum(index * length, n - length)
            rows = self.rows.changed(lambda field: lax.dynamic_slice_in_dim(field, start, length, -1))
            rows = rows._replace(weight=jnp.where(start + jnp.arange(length) >= index * length, rows.weight, 0))
            return function(self._design(lax.dynamic_slice_in_dim(self.X, start, length), rows), rows)

        return jax.tree.map(lambda parts: parts.sum(0), lax.map(part, jnp.arange(-(-n // length))))

    def _block(self, at: slice) -> tuple[Design, Rows]:
        rows = self.rows.changed(lambda field: field[:, at])
        return self._design(self.X[at].astype(rows.y.dtype, copy=False), rows), rows

    def _design(self, X: Array, rows: Rows) -> Design:
        if self.raw:
            return RowBlock(X, self.shift)
        xp = namespace(X)
        if self.shift is None:
            return RowBlock(xp.where(rows.weight.T > 0, X, 0), None)
        return RowBlock(xp.where(rows.weight.T > 0, X - self.shift, 0), xp.zeros_like(self.shift))


def _sum(parts: list[T]) -> T:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts)
