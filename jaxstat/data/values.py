"""The values of one of a formula's variables, and whether they depend on the other rows."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.parser.types import Factor
from formulaic.utils.cast import as_columns

from jaxstat.data.arithmetic import ROUNDING, same_values
from jaxstat.data.columns import Column, days
from jaxstat.data.evaluation import Evaluation, Setting
from jaxstat.data.expressions import read_expression
from jaxstat.data.formula import Variable
from jaxstat.data.operands import ColumnType, as_floats, distinct_values, kind_of, operand, retyped, type_of
from jaxstat.errors import DataError

_PROBE_ROWS = 3
_MOST_SORTED = 1000


class Values(NamedTuple):
    name: str
    columns: tuple[np.ndarray, ...]
    """Of float64; or a factor's one column of positions in `found`, with -1 where missing."""
    missing: np.ndarray
    labels: tuple[str, ...] = ()
    """The names of numeric columns."""
    found: Any = None
    """A factor's distinct values, in order."""
    spans_intercept: bool = False
    encoder: Any = None
    """What `C(...)` knows of levels and contrasts."""
    kind: str = "f"
    """NumPy's letter for the type that numbers had."""
    evaluation: Evaluation | None = None

    @property
    def is_factor(self) -> bool:
        return self.found is not None

    @property
    def undefined(self) -> np.ndarray:
        """The rows that are missing because arithmetic made NaN out of values that are present."""
        return self.missing & (self.evaluation is not None and self.evaluation.undefined)

    def take(self, rows: np.ndarray) -> "Values":
        columns = tuple(column[rows] for column in self.columns)
        return self._replace(columns=columns, missing=self.missing[rows], evaluation=None)

    def table(self) -> np.ndarray:
        """`(n, k)` numbers, or `(n, 1)` labels."""
        if not self.is_factor:
            return np.column_stack(self.columns)
        return np.fromiter([*self.found, np.nan], object)[self.columns[0], None]


def evaluate(
    variable: Variable, columns: Mapping[str, Column], types: Mapping[str, ColumnType], setting: Setting
) -> Values:
    """On all the rows. `columns` has those that the formula uses, and `types` those that its expressions saw."""
    if variable.code is None:
        return _of_column(columns[variable.name], variable.name)
    used = [columns[name] for name in read_expression(variable.code).values if name in columns]
    declared = factor_column(variable.code, setting.context)
    operands = {
        column.name: pd.Series(column.values, copy=False)
        if column.name == declared and column.is_categorical
        else operand(column, types.get(column.name) or type_of(column))
        for column in used
    }
    for name, series in operands.items():
        series.name = name
    evaluation = Evaluation(variable.code, operands, setting)
    try:
        with np.errstate(all="ignore"):
            values = _of_result(evaluation.value(), variable.name, setting.length)
    except DataError as error:
        raise DataError(f"in '{variable.name}': {error}") from error
    except Exception as error:  # The expression is the caller's code, and may raise anything.
        if used and setting.freq is None and np.any([column.missing for column in used], 0).all():
            return _of_result(np.nan, variable.name, setting.length)
        for column in used if declared is None else ():
            column.refuse_numbers_as_text()
        raise DataError(f"'{variable.name}' cannot be evaluated: {type(error).__name__}: {error}") from error
    return values._replace(evaluation=evaluation)


def factor_column(code: str, context: Mapping[str, Any]) -> str | None:
    """The name `x`, if this is `C(x, ...)`."""
    match read_expression(code).tree:
        case ast.Call(ast.Name("C"), [ast.Name(name), *_]) if not callable(context.get("C")):
            return name
    return None


def _of_column(column: Column, name: str) -> Values:
    if column.is_categorical:
        codes, found = distinct_values(column.values)
        return Values(name, (codes,), column.missing, found=found, spans_intercept=True)
    return Values(name, (column.numbers(),), column.missing, (name,), kind=column.values.dtype.kind)


def _of_result(result: Any, name: str, length: int) -> Values:
    metadata = getattr(result, "__formulaic_metadata__", None)
    raw = result.__wrapped__ if isinstance(result, FactorValues) else result
    if isinstance(raw, dict) or np.ndim(raw) > 1:
        labels, columns = zip(*_flattened(name, result if kind_of(raw) or metadata else _as_table(raw)), strict=True)
        for column in columns:
            _check_length(column, length)
        missing = np.any([np.isnan(column) for column in columns], 0)
        return Values(name, columns, missing, labels, spans_intercept=bool(metadata and metadata.spans_intercept))
    series = pd.Series(np.broadcast_to(raw, length) if np.ndim(raw) == 0 else raw, copy=False)
    _check_length(series, length)
    series = retyped(series) if isinstance(raw, list) else series
    if metadata is not None and metadata.kind is Factor.Kind.CATEGORICAL:
        codes, found = distinct_values(as_floats(series) if kind_of(series) == "f" else series)
        return Values(name, (codes,), codes < 0, (), found, metadata.spans_intercept, metadata.encoder)
    if kind_of(series) == "O":
        codes, found = distinct_values(series)
        return Values(name, (codes,), codes < 0, found=found, spans_intercept=True)
    numbers = _numbers(series)
    return Values(name, (numbers,), np.isnan(numbers), (name,), kind=kind_of(series))


def _as_table(raw: Any) -> Any:
    return raw if isinstance(raw, (dict, pd.DataFrame)) else np.asarray(raw)


def _check_length(column: Any, length: int) -> None:
    if len(column) != length:
        raise DataError(f"it has {len(column)} values for {length} rows")


def _numbers(values: Any) -> np.ndarray:
    if kind_of(values) == "c":
        raise DataError("it has complex numbers")
    return days(values) if kind_of(values) in ("m", "M") else np.asarray(as_floats(values), np.float64)


def _flattened(name: str, result: Any) -> Iterator[tuple[str, np.ndarray]]:
    columns = as_columns(result)
    if not isinstance(columns, dict):
        yield name, _numbers(columns)
        return
    metadata = getattr(columns, "__formulaic_metadata__", None)
    for field, column in columns.items():
        yield from _flattened(
            (metadata.format if metadata else "{name}[{field}]").format(name=name, field=field), column
        )


def as_factor(values: Values) -> Values:
    """New rows may give a factor's levels as plain numbers."""
    codes, found = distinct_values(values.columns[0])
    return values._replace(columns=(codes,), found=found)


def rows_of(columns: Mapping[str, Column], rows: np.ndarray) -> dict[str, Column]:
    return {name: c._replace(values=c.values[rows], missing=c.missing[rows]) for name, c in columns.items()}


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Two of `Values.table`."""
    return (pd.isna(first).all() and pd.isna(second).all()) or same_values(first, second, ROUNDING)


class Reach(NamedTuple):
    """Which other rows a variable's value depends on."""

    neighbours: bool
    all_rows: bool


def _ordered_sample(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Some of these rows, by their values. The least and the greatest are among them."""
    if len(rows) > _MOST_SORTED:
        among = values[rows]
        rows = np.union1d(rows[:: len(rows) // _MOST_SORTED], rows[[among.argmin(), among.argmax()]])
    return rows[np.argsort(values[rows], kind="stable")]


def reach_of(
    variable: Variable, values: Values, columns: Mapping[str, Column], types: Mapping[str, ColumnType]
) -> Reach:
    """Where the code does not tell, some rows are evaluated again by themselves."""
    evaluation = values.evaluation
    if evaluation is None or evaluation.is_transparent or evaluation.pools:
        return Reach(False, evaluation is not None and evaluation.pools)
    setting, table = evaluation.setting, values.table()
    columns = {name: columns[name] for name in evaluation.operands}

    def alone(rows: np.ndarray) -> np.ndarray | None:
        groups = None if setting.groups is None else setting.groups[rows]
        try:
            few = setting._replace(length=len(rows), freq=None, groups=groups)
            return evaluate(variable, rows_of(columns, rows), types, few).table()
        except DataError:
            return None

    present = np.flatnonzero(~values.missing)
    order = _ordered_sample(values.columns[-1], present)
    filled = present[np.any([column.missing[present] for column in columns.values()], 0)] if columns else present[:0]
    probes = [rows for rows in (order[-_PROBE_ROWS:][::-1], order[:_PROBE_ROWS], filled[:1]) if len(rows)]
    if all((found := alone(rows)) is not None and agree(found, table[rows]) for rows in probes):
        return Reach(False, False)
    if not evaluation.in_sequence:
        return Reach(False, True)
    # Lags and running sums of the first rows are the same without the last ones. Only leads need those.
    half = alone(np.arange((setting.length + 1) // 2))
    if half is None:
        return Reach(True, False)
    known = np.flatnonzero(~pd.isna(half[: len(half) // 2]).any(1))
    return Reach(True, not agree(half[known], table[known]))
