"""How a frame becomes a design: what the fit learnt, and its use on new rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxstat.data.columns import Column
from jaxstat.data.evaluation import Setting
from jaxstat.data.formula import Variable
from jaxstat.data.frames import Frame
from jaxstat.data.materialize import Block, build, level_codes
from jaxstat.data.operands import ColumnType, unseen_level_error
from jaxstat.data.rows_in_use import (
    complete_rows,
    infinite_rows,
    refuse_infinite_data,
)
from jaxstat.data.transforms import State
from jaxstat.data.values import Values, agree, as_factor, evaluate, factor_column, reach_of
from jaxstat.errors import DataError


class Witness(NamedTuple):
    """Some of the fit's rows, and what a variable that runs the caller's code made of them."""

    variable: Variable
    columns: dict[str, Column]
    table: np.ndarray


@dataclass(frozen=True, eq=False)
class Coding:
    """Apart from `context`, it is plain data. Each variable is known by its name in the formula."""

    names: tuple[str, ...]
    """Of the design's columns, the intercept's included."""
    intercept: bool
    columns: tuple[str, ...]
    in_days: tuple[str, ...]
    """The variables that are dates or durations."""
    times: tuple[str, ...]
    """The columns that are."""
    blocks: tuple[Block, ...] | None = None
    """One for each term but the intercept; None where the design is just the numeric `columns`."""
    variables: tuple[Variable, ...] = ()
    levels: Mapping[str, tuple] = field(default_factory=dict)
    """Of each variable that is a factor."""
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    """Of the columns that expressions read."""
    learnt: Mapping[str, State] = field(default_factory=dict)
    """Centres, scales and knots, by the code of the call that learnt them."""
    lagged: tuple[str, ...] = ()
    """The variables that read the rows before or after a row."""
    pooled: tuple[str, ...] | None = ()
    """The variables that depend on all the rows at once, and so cannot code new ones; None if that is not known."""
    grouped: bool = False
    """Whether lags were taken within groups."""
    context: Mapping[str, Any] = field(default_factory=dict)
    """Private copies of the caller's values and functions."""
    witnesses: tuple[Witness, ...] = ()

    @classmethod
    def plain(cls, columns: tuple[str, ...], intercept: bool, times: list[str]) -> "Coding":
        return cls(("Intercept",) * intercept + columns, intercept, columns, tuple(times), tuple(times))

    @property
    def is_plain(self) -> bool:
        return self.blocks is None

    def factor_of(self, name: str) -> str | None:
        """The factor, `g` or `C(g, ...)`, whose levels are this column's values."""
        for variable in self.variables:
            column = variable.name if variable.code is None else factor_column(variable.code, self.context)
            if column == name and variable.name in self.levels:
                return variable.name
        return None

    def is_factor(self, column: Column) -> bool:
        return self.factor_of(column.name) is not None or column.is_categorical or column.values.dtype.kind == "b"

    def design(self, frame: Frame, groups: np.ndarray | None = None) -> np.ndarray:
        """`(n, q)`, without the intercept's column. A row is NaN if a term is missing, undefined or out of range there.

        Lags are taken among these rows, and within any `groups`.
        """
        for name in self.columns:
            column = frame[name]
            if column.is_time != (name in self.times) and not (column.is_categorical or column.missing.all()):
                raise DataError(
                    f"'{name}' must hold {'dates or durations' if name in self.times else 'numbers'}, as in the fit"
                )
        if self.blocks is None:
            return frame.matrix(self.columns).T
        check_rowwise(self, frame)
        values = self.values(frame, groups)
        complete = complete_rows(values, np.ones(len(frame), bool))
        if not complete.any():
            return np.full((len(frame), len(self.names) - self.intercept), np.nan)
        codes = level_codes(values, self.levels)
        for name, positions in codes.items():
            if (unseen := np.unique(values[name].columns[0][complete & (positions < 0)])).size:
                raise unseen_level_error(name, [values[name].found[i] for i in unseen], self.levels[name])
        return build(self.blocks, values, codes, complete & ~self._overflowing(values, frame))

    def values(self, frame: Frame, groups: np.ndarray | None = None) -> dict[str, Values]:
        """Each variable on these rows, with what it learnt in the fit."""
        self._check_witnesses()
        columns = {name: frame[name] for name in self.columns}
        setting = Setting(len(frame), self.context, dict(self.learnt), None, groups)
        return {v.name: self._as_in_fit(evaluate(v, columns, self.types, setting)) for v in self.variables}

    def _as_in_fit(self, values: Values) -> Values:
        if values.name in self.levels and not values.is_factor:
            return as_factor(values)
        if values.name not in self.levels and values.is_factor and not values.missing.all():
            raise DataError(f"'{values.name}' was numeric in the fit, but holds text or categories here")
        return values

    def _overflowing(self, values: Mapping[str, Values], frame: Frame) -> np.ndarray:
        """The rows that an expression makes infinite, as `log(0)` does. An infinite value in the data is an error."""
        infinite = np.zeros(len(frame), bool)
        for found in values.values():
            infinite |= infinite_rows(found)
        refuse_infinite_data([frame[name] for name in self.columns], infinite, "new row")
        return infinite

    def _check_witnesses(self) -> None:
        for variable, columns, table in self.witnesses:
            setting = Setting(len(table), self.context, dict(self.learnt))
            if not agree(table, evaluate(variable, columns, self.types, setting).table()):
                raise DataError(
                    f"'{variable.name}' no longer gives the values that it gave in the fit: something that it reads "
                    "has changed since, and could not be copied (a module, a class, a file?). Restore it, or fit again"
                )


def check_rowwise(coding: Coding, frame: Frame) -> None:
    """Refuse to code new rows if a term depends on all the rows at once. If that is not known, `frame` is tried."""
    pooled = coding.pooled
    if pooled is None:
        columns, values = {name: frame[name] for name in coding.columns}, coding.values(frame)
        pooled = tuple(v.name for v in coding.variables if reach_of(v, values[v.name], columns, coding.types).all_rows)
    for name in pooled:
        raise DataError(
            f"the term '{name}' depends on all the rows at once, so it would mean something else on new "
            "ones. Use center(), scale() or bs(), which remember the fit's values, or make it a column"
        )
