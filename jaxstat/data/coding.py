"""How a frame becomes a design, learnt from the fit's data and applied again to new rows."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstat.data.columns import Column
from jaxstat.data.evaluation import Setting
from jaxstat.data.expressions import read_expression
from jaxstat.data.formula import Side, Variable
from jaxstat.data.frames import Frame
from jaxstat.data.limits import check_design_size
from jaxstat.data.materialize import Block, build, lay_out, level_codes
from jaxstat.data.operands import ColumnType, unseen_level_error
from jaxstat.data.rows_in_use import (
    Sample,
    complete_rows,
    evaluate_side,
    infinite_rows,
    no_rows_error,
    refuse_infinite_data,
    refuse_undefined,
)
from jaxstat.data.transforms import State
from jaxstat.data.values import Values, agree, as_factor, evaluate, factor_column, reach_of, rows_of
from jaxstat.errors import DataError

_WITNESS_ROWS = 256


class Scope(dict):
    """What a formula takes from its caller. Modules are stored by name, and lambdas by value."""

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        modules = {key: value.__name__ for key, value in self.items() if isinstance(value, ModuleType)}
        return _restore_scope, (cloudpickle.dumps({key: self[key] for key in self.keys() - modules}), modules)


def _restore_scope(values: Any, modules: dict[str, str]) -> Scope:
    values = pickle.loads(values) if isinstance(values, bytes) else values
    return Scope(values | {key: import_module(name) for key, name in modules.items()})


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


def learn_coding(
    side: Side,
    frame: Frame,
    scope: Mapping[str, Any],
    usable: np.ndarray,
    freq: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> tuple[Coding, np.ndarray]:
    """The coding and the design. The last three arguments are the fields of a `Sample`."""
    sample, context = Sample(usable, freq, groups), side.context_in(frame, scope)
    if side.plain is not None and not any(frame[name].is_categorical for name in side.plain):
        check_design_size(len(frame), dict.fromkeys(side.plain, 1))
        coding = Coding.plain(side.plain, side.intercept, [name for name in side.plain if frame[name].is_time])
        return coding, coding.design(frame)
    if sample.freq is not None and not (sample.freq[usable] > 0).any():
        sample = sample._replace(freq=None)  # The fit will name the weights as the cause.
    evaluated = evaluate_side(side, frame, context, sample)
    refuse_undefined(evaluated)
    values, complete, candidates, columns, types, setting = evaluated
    in_use = complete & candidates
    if not in_use.any():
        raise no_rows_error({name: found.missing for name, found in (values | columns).items()})
    for found in values.values():
        _refuse_numbers_as_text(found, columns)
        if found.evaluation is not None and found.evaluation.learns:
            refuse_infinite_data(
                [columns[name] for name in found.evaluation.operands], in_use & infinite_rows(found), "row"
            )
    blocks, names, levels = lay_out(side.terms, side.intercept, values, in_use)
    codes = level_codes(values, levels)
    for positions in codes.values():
        complete = complete & (positions >= 0)  # A row of weight zero may have a level of its own.
    design = build(blocks, values, codes, complete)
    if any(len(block.term.variables) > 1 for block in blocks):
        # An infinite value times zero would pass for a missing one.
        spoilt = in_use & np.isnan(design).any(1)
        refuse_infinite_data(list(columns.values()), spoilt, "row")
        for row in np.flatnonzero(spoilt)[:1]:
            raise DataError(f"'{names[side.intercept + np.isnan(design[row]).argmax()]}' is infinite in row {row}")
    reaches = {v.name: reach_of(v, values[v.name], columns, types) for v in side.variables}
    coding = Coding(
        names=names,
        intercept=side.intercept,
        columns=tuple(columns),
        in_days=tuple(name for name, found in values.items() if found.kind in "mM"),
        times=tuple(name for name, column in columns.items() if column.is_time),
        blocks=blocks,
        variables=side.variables,
        levels=levels,
        types=types,
        learnt=setting.learnt,
        lagged=tuple(name for name, reach in reaches.items() if reach.neighbours),
        pooled=tuple(name for name, reach in reaches.items() if reach.all_rows),
        grouped=sample.groups is not None,
        context=Scope(context),
        witnesses=tuple(_witnesses(side.variables, columns, types, setting, in_use)),
    )
    return coding, design


def _witnesses(
    variables: Sequence[Variable],
    columns: Mapping[str, Column],
    types: Mapping[str, ColumnType],
    setting: Setting,
    in_use: np.ndarray,
) -> list[Witness]:
    """A copy of a function still shares modules, classes and files with the caller, who may change them."""
    shared = {name for name, value in setting.context.items() if _may_change(value)}
    if not shared:
        return []
    rows = np.flatnonzero(in_use)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _WITNESS_ROWS)).astype(np.intp)]
    few, witnesses = Setting(len(rows), setting.context, setting.learnt), []
    for variable in variables:
        expression = variable.code and read_expression(variable.code)
        if expression and not shared.isdisjoint((*expression.values, *expression.functions)):
            kept = rows_of({name: columns[name] for name in expression.values if name in columns}, rows)
            try:
                witnesses.append(Witness(variable, kept, evaluate(variable, kept, types, few).table()))
            except DataError:
                continue  # It needs all the rows, and so will code no new ones.
    return witnesses


def _may_change(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] not in ("numpy", "pandas", "scipy", "math", "jax")
    if isinstance(value, (list, tuple, dict)):
        return any(map(_may_change, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, (int, float, str, date, np.generic, np.ndarray, np.ufunc, pd.Series))


def recode(
    coding: Coding, values: Mapping[str, Values], terms: Sequence[Any], in_use: np.ndarray, sum_coded: bool
) -> list[np.ndarray]:
    """Each term's columns in a model of these `terms` alone. Transforms keep what they learnt, and factors do not."""
    if sum_coded:
        values = {n: v._replace(columns=(2 * v.columns[0] - 1,)) if v.kind == "b" else v for n, v in values.items()}
    complete = complete_rows(values, in_use)
    blocks, _, levels = lay_out(terms, coding.intercept, values, complete, sum_coded)
    codes = level_codes(values, levels)
    return [build([block], values, codes, complete) for block in blocks]


def _refuse_numbers_as_text(values: Values, columns: Mapping[str, Column]) -> None:
    """Text that an expression only tidies is as suspect as the column itself, unless `C` declares it a factor."""
    if values.evaluation is None or not values.is_factor or values.encoder is not None:
        return
    for name in [name for name in values.evaluation.operands if columns[name].is_text][:1]:
        texts = pd.Categorical(np.array([*map(str, values.found), None], object)[values.columns[0]])
        Column(name, texts, values.missing, True).refuse_numbers_as_text()
