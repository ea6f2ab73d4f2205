"""How a regression result goes over its data again: by members, by groups and by blocks of rows."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from jaxstat.backend import Array, every, join, namespace, take
from jaxstat.data.kept import UNSEALED
from jaxstat.engine.blocks import run_blocks, spans, sum_blocks
from jaxstat.engine.memory import block_elements, floor_power, refuse_oversized
from jaxstat.engine.problem import Problem, recentre
from jaxstat.families.base import RowFamily
from jaxstat.results.base import HOST, TRACED
from jaxstat.results.members import FitMembers
from jaxstat.results.rows import TAKE_FEWER, Block, Fitted, at_estimate, over_rows

_MOST_EXTRAPOLATION = 100.0
"""In spreads of the columns: an origin this far from the data costs raw coefficients two digits of a prediction."""


class FitPasses(FitMembers):
    def _checked(self) -> Self:
        """For the rest of one call: its members may be views of the caller's arrays."""
        self._static.seal.check(self._held_data)
        return type(self)(self._static._replace(seal=UNSEALED), self._arrays)

    def _by_parts(self, function: Callable[[Self], Any], stack_groups: bool = False) -> Any:
        """`function` of the whole, a group or a block of members at a time: it needs `n * p` numbers each.

        With `stack_groups`, it may be given several groups as a batch whose rows are padded with missing ones.
        """
        (n, q), groups = self._held_data.X.shape[-2:], self._static.groups
        if self._place == TRACED or self._solution.status.ndim == 0:
            return function(self)
        checked = self._checked()

        def blocks(count: int, length: int) -> list[slice]:
            return spans(count, 8 * block_elements() // (length * (q + 4)))

        if groups is None:
            return join(run_blocks(lambda at: function(checked[at]), blocks(len(self), n), "evaluating"))

        def of_groups(part: tuple[np.ndarray, int | None]) -> Any:
            positions, length = part
            if length is None:
                return jax.tree.map(lambda value: np.asarray(value)[None], function(checked[positions[0]]))
            model = checked._static._replace(groups=None, origin=None, constants=None)
            data = groups.stacked(self._data, positions, length)
            return function(self._of(model, take(self._solution, positions), data))

        batches = groups.batches() if stack_groups else [(position, None) for position in np.arange(len(self))[:, None]]
        parts = [(some[at], length) for some, length in batches for at in blocks(len(some), length or n)]
        found = join(run_blocks(of_groups, parts, "evaluating", parallel=stack_groups))
        return take(found, np.argsort(np.concatenate([positions for positions, _ in parts])))

    @cached_property
    def _line(self) -> tuple[RowFamily, float, np.ndarray] | None:
        """Of one fit on the host with every estimate: its family, intercept and slopes, if these lose no digits."""
        solution, first = self._solution, int(self._static.settings.intercept)
        if self._place != HOST or solution.status.ndim or solution.status or solution.coef.dtype != np.float64:
            return None
        # The intercept's error grows with the distance from the columns' means.
        at_means, at_origin = solution.root[0], recentre(solution.root.T, -solution.shift).T[0]
        if not (every(solution.coef) and at_origin @ at_origin <= _MOST_EXTRAPOLATION**2 * (at_means @ at_means)):
            return None
        return self._family, first * recentre(solution.coef, -solution.shift)[0], solution.coef[first:]

    def _at_estimate(self, data: Problem) -> Fitted:
        """For some of its own rows. Those of a small fit are kept, since most of what follows asks for them all."""
        if data is self._small_data:
            return self._small_rows
        return at_estimate(data, self._solution, self._static.settings)

    @cached_property
    def _small_data(self) -> Problem | None:
        is_one = self._place == HOST and self._solution.status.ndim == 0
        return self._data if is_one and self._held_data.X.size <= block_elements() // 2 else None

    @cached_property
    def _small_rows(self) -> Fitted:
        return at_estimate(self._data, self._solution, self._static.settings)

    def _over_rows(
        self, function: Callable[..., Array], *values: Array, total: bool = False, with_design: bool = True
    ) -> Array:
        """`function(rows, *values)` in every row, or its total, given some numbers that each member has one of."""
        settings, solution, data = self._static.settings, self._solution, self._data
        if self._small_data is not None:
            result = function(self._small_rows, *(np.asarray(value)[..., None] for value in values))
            return result.sum(-1) if total else result
        if not with_design and self._place == HOST and not solution.n_missing.any():
            # The design has no say in which rows are used.
            data, lead = data._replace(X=data.X[..., :0]), slice(int(settings.intercept))
            solution = solution._replace(coef=solution.coef[..., lead], shift=solution.shift[..., lead], gaps=None)

        def of_block(block: Block) -> Array:
            return function(at_estimate(block.problem, block.solution, settings, total), *block.values)

        return over_rows(of_block, data, solution, self._codes, values, total=total)

    def _total(self, term: Callable[..., Array], *values: Array, with_design: bool = True) -> Array:
        """The sum of `term(rows, *values)` over each member's rows in use. Only `with_design` may it read `eta`."""

        def terms(at: Fitted, *values: Array) -> Array:
            return namespace(at.eta).where(at.used, term(at, *values), 0)

        total = self._over_rows(terms, *values, total=True, with_design=with_design)
        # A failed member has no rows in use; this gives `withhold` a route to its data.
        return total + 0 * self._solution.pearson

    def _row_blocks(self, least: int = 0) -> list[slice]:
        """Within `_by_parts`: one fit on the host takes its rows a few at a time, and any other all at once."""
        if self._place == TRACED or self._solution.status.ndim:
            return [slice(None)]
        n, q = self._held_data.X.shape
        length = max(floor_power(6 * block_elements() // (q + 4)), min(2 * q, block_elements() // 64), least)
        return spans(n, length) if n > length else [slice(None)]

    def _sum_over_rows(self, function: Callable[[Problem, slice], Any], least: int = 0) -> Any:
        data = self._data
        return sum_blocks(lambda at: function(data.rows(at), at), self._row_blocks(least), "evaluating")

    def _by_rows(self, function: Callable[[Self], Any], *shape: int) -> Any:
        """`_by_parts`, for a function with a value of `shape` in each row. Groups' rows keep the input's order."""
        groups = self._static.groups
        if groups is None:
            count = self._solution.status.size * self._held_data.X.shape[-2] * math.prod(shape)
            refuse_oversized(8 * count, f"the {count:,} numbers that were asked for", TAKE_FEWER)
            return self._by_parts(function)
        values = np.full((len(groups.codes), *shape), np.nan, self._static.settings.dtype)
        for i, member in enumerate(self._checked()):
            values[groups.rows(i)] = function(member)  # type: ignore[arg-type]
        return values
