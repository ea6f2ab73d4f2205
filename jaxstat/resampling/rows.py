"""A replicate as a statistic sees it: with a value for each row that was drawn, where a fit has one for each input row.

The replicate is fitted from frequencies, and all the occurrences of a row share their values. So rows are written out
only for a statistic that asks for them, by indexing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.memory import refuse_oversized
from jaxstat.errors import DataError

_ROW_PROPERTIES = frozenset({"fitted", "leverage", "cooks_distance", "scores"})
_ROW_METHODS = frozenset({"residuals", "influence"})
_METHODS_OF_NEW_ROWS = frozenset({"predict", "interval"})


class RowsNeeded(Exception):
    """The statistic asked for a value in each row, and must be called again with the rows."""


@jax.tree_util.register_pytree_node_class
class Resampled:
    """It stands in for `result`, whose values in each row it gives at `rows`."""

    def __init__(self, result: Any, rows: Array = None) -> None:
        self._result, self._resampled_rows = result, rows

    def __getattr__(self, name: str) -> Any:
        result = object.__getattribute__(self, "_result")
        if name in _ROW_PROPERTIES and hasattr(type(result), name):
            return self._at_rows(lambda: getattr(result, name))
        member = getattr(result, name)
        if name in _ROW_METHODS:
            return lambda *args, **options: self._at_rows(lambda: member(*args, **options))
        if name not in _METHODS_OF_NEW_ROWS:
            return member

        def at_new_rows(new: Any = None, *args: Any, **options: Any) -> Array:
            values = partial(member, new, *args, **options)
            return self._at_rows(values) if new is None else values()

        return at_new_rows

    def _at_rows(self, values: Callable[[], Array]) -> Array:
        """They are not worked out unless the rows are known."""
        if self._resampled_rows is None:
            raise RowsNeeded
        return values()[self._resampled_rows]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` holds, and a statistic can pass it to any function of a fit."""
        return type(self._result)

    def __repr__(self) -> str:
        return repr(self._result)

    def tree_flatten(self) -> tuple[tuple[Any, Array], None]:
        return (self._result, self._resampled_rows), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: tuple[Any, Array]) -> "Resampled":
        return cls(*parts)


@dataclass(frozen=True, eq=False)
class RowLayout:
    """From frequencies to rows, in the input's order. A row that the fit did not use keeps its one place."""

    used: np.ndarray
    freq: np.ndarray | None
    """The fit's own."""
    features: Callable[[], tuple[np.ndarray, np.ndarray]] | None
    """Two values of each row, on which statistics mostly depend."""

    def rows(self, counts: np.ndarray) -> np.ndarray:
        if self.freq is not None and (self.freq[self.used] % 1).any():
            raise DataError("a statistic of each row's values sees every repeat of a row, so freq must be whole")
        refuse_oversized(int(32 * counts[self.used].sum()), "the repeated rows that statistic reads")
        repeats = np.ones(len(counts), np.intp) if self.freq is None else (self.freq > 0).astype(np.intp)
        repeats[self.used] = self._whole(counts[self.used])
        return np.repeat(np.arange(len(repeats)), repeats)

    def _whole(self, counts: np.ndarray) -> np.ndarray:
        """Bayesian weights, each rounded up or down. What one row loses goes to a like one, and so hardly matters."""
        if not (counts % 1).any():
            return counts
        whole = np.empty(len(counts))
        whole[self._like_rows_together] = np.diff(np.rint(counts[self._like_rows_together].cumsum()), prepend=0)
        return whole

    @cached_property
    def _like_rows_together(self) -> np.ndarray:
        """In bands of the first feature, and by the second within each."""
        n = int(self.used.sum())
        if self.features is None:
            return np.arange(n)
        first, second = (values[self.used] for values in self.features())
        band = first.argsort().argsort() // int(np.sqrt(n))
        return np.lexsort((np.where(band % 2, -second, second), band))
