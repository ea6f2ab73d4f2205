"""What a formula's marginal effects are effects of, and how its design changes with each of those.

A column changes every variable that reads it. But a variable that moves only by jumps, such as `I(x > 3)`, has no
slope in its column, and one that reads other rows, such as `lag(x)`, does not follow the row's own value. Each of those
has an effect of its own, as if it had been a column.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstat.data.coding import Coding
from jaxstat.data.columns import Column
from jaxstat.data.evaluation import Setting
from jaxstat.data.expressions import read_expression
from jaxstat.data.formula import Variable
from jaxstat.data.frames import Frame
from jaxstat.data.materialize import build, level_codes
from jaxstat.data.operands import ColumnType, distinct_values, is_whole
from jaxstat.data.slopes import is_flat, slopes
from jaxstat.data.values import Values, as_factor, evaluate, rows_of
from jaxstat.errors import DataError

_NANOSECONDS_A_DAY = 86_400e9


class Slope(NamedTuple):
    name: str
    rates: dict[str, np.ndarray]
    """`(k, n)` for each variable that changes: its columns' derivatives."""


class Contrasts(NamedTuple):
    """Of each of some levels with the first."""

    names: list[str]
    levels: list
    variable: str | None
    """The variable that takes these levels, if one does."""
    column: str | None = None
    """The column that takes them, if one does."""


class Change(NamedTuple):
    """For a slope, the design's derivative. For contrasts, the design at the reference and at the other levels."""

    design: np.ndarray
    others: Iterator[np.ndarray] | None = None


class FormulaEffects:
    """`used` marks the rows of `frame` that the fit may have used, and `groups` those within which lags were taken."""

    def __init__(self, coding: Coding, frame: Frame, used: np.ndarray, groups: np.ndarray | None) -> None:
        self._coding, self._values = coding, coding.values(frame, groups)
        self._columns = {name: frame[name] for name in coding.columns}
        self._used = used & ~np.any([values.missing for values in self._values.values()], 0)
        self._apart = {*coding.lagged, *(coding.pooled or ())}
        """The variables that do not follow a change in one row."""
        for name in coding.pooled or ():
            if not (self._has_levels(name) or self._is_indicator(name)):
                raise DataError(f"the term '{name}' depends on all the rows at once, so it has no slope in any one")
        effects: list[Slope | Contrasts] = []
        own = set(self._apart)
        for name, column in self._columns.items():
            readers = self._readers(name)
            if coding.is_factor(column):
                effects += [self._of_factor(column)] if readers else []
                continue
            steps = [variable for variable in readers if self._is_step(variable, column)]
            own.update(variable.name for variable in steps)
            rates = {variable.name: self._rates(variable, column) for variable in readers if variable not in steps}
            effects += [Slope(name, rates)] if rates else []
        own_effects = (self._of_variable(variable.name) for variable in coding.variables if variable.name in own)
        self._effects = [*effects, *(effect for some in own_effects for effect in some)]

    @property
    def names(self) -> list[str]:
        return [name for e in self._effects for name in ([e.name] if isinstance(e, Slope) else e.names)]

    def changes(self, rows: Any) -> Iterator[Change]:
        """In the order of `names`, on some of the rows. The designs are zero in a row that is not used."""
        values = {name: found.take(rows) for name, found in self._values.items()}
        columns, used = rows_of(self._columns, rows), self._used[rows]

        def design_at(effect: Contrasts, level: Any) -> np.ndarray:
            return self._design(values | self._at(effect, level, values, columns), used)

        for effect in self._effects:
            if isinstance(effect, Slope):
                yield Change(self._derivative(values, {name: r[:, rows] for name, r in effect.rates.items()}, used))
            else:
                designs = map(partial(design_at, effect), effect.levels)
                yield Change(next(designs), designs)

    def _readers(self, column: str) -> list[Variable]:
        """The variables that follow a change in one row of this column."""
        return [
            variable
            for variable in self._coding.variables
            if variable.name not in self._apart
            and column in ((variable.name,) if variable.code is None else read_expression(variable.code).values)
        ]

    def _has_levels(self, variable: str) -> bool:
        return self._values[variable].is_factor or self._values[variable].kind == "b"

    def _is_indicator(self, variable: str) -> bool:
        columns = self._values[variable].columns
        return len(columns) == 1 and bool(np.isin(columns[0][self._used], (0, 1)).all())

    def _is_step(self, variable: Variable, column: Column) -> bool:
        if variable.code is None:
            return False
        # Between whole numbers a remainder, such as `year % 4`, would seem to have a slope of 1.
        has_remainder = any(isinstance(node, ast.Mod) for node in ast.walk(read_expression(variable.code).tree))
        if has_remainder and is_whole(self._values[variable.name].columns[0]):
            return True
        shifted = partial(self._shifted, variable, column)
        return self._has_levels(variable.name) or is_flat(shifted, column.numbers(), self._used)

    def _rates(self, variable: Variable, column: Column) -> np.ndarray:
        if variable.code is None:
            return np.ones((1, len(self._used)))
        values = np.array(self._values[variable.name].columns)
        rates = slopes(partial(self._shifted, variable, column), values, column.numbers(), self._used)
        for row in np.flatnonzero(np.isnan(rates).any(0))[:1]:
            raise DataError(
                f"'{variable.name}' has no finite slope where '{column.name}' is {column.values[row]}, "
                f"so '{column.name}' has no average marginal effect"
            )
        return rates

    def _shifted(self, variable: Variable, column: Column, step: np.ndarray) -> np.ndarray:
        types = dict(self._coding.types)
        if column.is_time:
            moved = column.values + pd.to_timedelta((step * _NANOSECONDS_A_DAY).round().astype("m8[ns]")).to_numpy()
        else:
            moved, types[column.name] = column.numbers() + step, ColumnType("float64")
        columns = self._columns | {column.name: column._replace(values=moved)}
        try:
            return np.array(self._evaluate(variable, columns, types).columns)
        except DataError:
            # It takes only the values that there are, as `prices[code]` does.
            return np.full((len(self._values[variable.name].columns), len(step)), np.nan)

    def _evaluate(self, variable: Variable, columns: Mapping[str, Column], types: Mapping[str, ColumnType]) -> Values:
        length = len(next(iter(columns.values())).missing)
        values = evaluate(variable, columns, types, Setting(length, self._coding.context, dict(self._coding.learnt)))
        return as_factor(values) if variable.name in self._coding.levels and not values.is_factor else values

    def _of_factor(self, column: Column) -> Contrasts:
        variable = self._coding.factor_of(column.name)
        if variable is not None:
            return self._of_levels(variable)._replace(column=column.name)
        if column.values.dtype.kind == "b":
            return Contrasts([column.name], [False, True], None, column.name)
        codes, found = distinct_values(column.values)
        levels = [found[code] for code in np.unique(codes[self._used & (codes >= 0)])]
        return Contrasts([f"{column.name}[T.{level}]" for level in levels[1:]], levels, None, column.name)

    def _of_levels(self, variable: str) -> Contrasts:
        """The reference is the level that the design leaves out, or else the first."""
        levels = list(self._coding.levels[variable])
        parts = (part for block in self._coding.blocks or () for parts in block.products for part in parts)
        coded = (part.positions for part in parts if part.variable == variable and part.contrasts is None)
        base = min((i for positions in coded for i in set(range(len(levels))).difference(positions)), default=0)
        levels.insert(0, levels.pop(base))
        return Contrasts([f"{variable}[T.{level}]" for level in levels[1:]], levels, variable)

    def _of_variable(self, name: str) -> Sequence[Slope | Contrasts]:
        values = self._values[name]
        if values.is_factor:
            return [self._of_levels(name)]
        # The lag of a numeric column has a slope, as the column has, even if its values are 0 and 1.
        if values.kind == "b" or (name not in self._coding.lagged and self._is_indicator(name)):
            return [Contrasts([name], [0.0, 1.0], name)]
        units = np.eye(len(values.columns))[..., None] * np.ones(len(self._used))
        return [Slope(label, {name: unit}) for label, unit in zip(values.labels, units, strict=True)]

    def _at(
        self, effect: Contrasts, level: Any, values: Mapping[str, Values], columns: dict[str, Column]
    ) -> dict[str, Values]:
        """The variables that change when every row is given this level."""
        changed, n = {}, len(next(iter(values.values())).missing)
        if effect.variable is not None:
            own = values[effect.variable]
            as_level = own._replace(columns=(np.zeros(n, np.intp),), found=[level])
            changed[own.name] = as_level if own.is_factor else own._replace(columns=(np.full(n, level),))
        for variable in self._readers(effect.column) if effect.column is not None else ():
            if variable.name not in changed:
                column = columns[str(effect.column)]
                one = pd.Categorical(np.fromiter([level], object)) if column.is_categorical else np.array([level])
                constant = column._replace(values=one.repeat(n), missing=np.zeros(n, bool))
                changed[variable.name] = self._evaluate(variable, columns | {column.name: constant}, self._coding.types)
        return changed

    def _design(self, values: Mapping[str, Values], used: np.ndarray) -> np.ndarray:
        codes = level_codes(values, self._coding.levels)
        design = build(self._coding.blocks or (), values, codes, np.ones(len(used), bool))
        # A level may take some row out of an expression's domain, or make a combination that the fit did not have.
        design[np.any([found.missing for found in values.values()] + [c < 0 for c in codes.values()], 0)] = np.nan
        design[~used] = 0
        return design

    def _derivative(self, values: dict[str, Values], rates: Mapping[str, np.ndarray], used: np.ndarray) -> np.ndarray:
        """By the product rule: a column of the design is a product in which each variable occurs at most once."""
        blocks, codes = self._coding.blocks or (), level_codes(values, self._coding.levels)
        derivative, start = np.zeros((sum(block.width for block in blocks), len(used))), 0
        for block in blocks:
            for parts in block.products:
                product = block._replace(products=(parts,))
                for name in rates.keys() & {part.variable for part in parts}:
                    changed = values | {name: values[name]._replace(columns=tuple(rates[name]))}
                    derivative[start : start + product.width] += build([product], changed, codes, used).T
                start += product.width
        derivative[:, ~used] = 0
        return derivative.T
