"""What a caller's function does with missing values and with other rows, found by trying it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxstat.data.arithmetic import REFUSALS, ROUNDING, same_values
from jaxstat.data.calls import Call, Rows, on_rows, perform, with_operands
from jaxstat.data.operands import as_floats, kind_of

_REFUSALS = (*REFUSALS, AssertionError, RuntimeError)
_SAMPLE_ROWS = 48
_UNSEEN_LABEL = "\N{REPLACEMENT CHARACTER}"
_EXTREMES: dict[str, tuple[Any, Any]] = {
    "b": (False, True),
    "i": (-(10**15), 10**15 + 1),
    "f": (-1e15, 1e15 + 1),
    "m": (-pd.Timedelta(days=100_000), pd.Timedelta(days=100_001)),
    "M": (pd.Timestamp("1700-01-01"), pd.Timestamp("2250-08-15")),
}
"""By NumPy's letter for a type. The two of a pair also differ in parity, or in season."""
_MISSING_AS_TEXT = r"(?<![^\W_])(?:(?i:nan)|None|NaT|NA)(?![^\W_])"


@np.errstate(all="ignore")
def follows_row_order(call: Call, rows: Rows, result: Any) -> bool:
    """Whether shuffling the rows changes its values, as it does a lag's. A centring or a rank would not change."""
    operands = call.operands(rows)
    complete = np.flatnonzero(~rows.missing_in(operands))
    # Given all the rows, it could pair them with values of its own.
    complete = complete[: rows.length - 1]
    if len(complete) < 2 or not rows.fit(result):
        return False
    spread = np.linspace(0, len(complete) - 1, _SAMPLE_ROWS).astype(np.intp)
    # A column that is nearly constant must show its other value.
    unlike = [_first_unlike(np.asarray(values)[complete]) for values in operands if values.ndim == 1]
    sample = complete[np.union1d(spread, unlike).astype(np.intp)]
    shuffle = np.roll(np.argsort(np.arange(len(sample)) % 3, kind="stable"), 1)
    try:
        shuffled = _table(on_rows(call, rows, sample[shuffle]))
        if same_values(_table(result, sample[shuffle]), shuffled, ROUNDING):
            return False
        ordered = _table(on_rows(call, rows, sample))
    except _REFUSALS:
        return False
    return len(ordered) == len(sample) and not same_values(ordered[shuffle], shuffled, ROUNDING)


def _first_unlike(values: np.ndarray) -> int:
    return int(np.argmax(values != values[0]))


@np.errstate(all="ignore")
def filled_rows(call: Call, rows: Rows, result: Any, missing: np.ndarray) -> np.ndarray:
    """The `missing` rows to which it gives a value on purpose.

    A missing value that falls through a test gets what a huge number or an unseen label would get.
    """
    filled, table = missing & ~rows.missing_in([result]), _table(result)
    if table.dtype == object and filled.any():
        filled &= ~pd.Series(table[:, 0]).astype(str).str.contains(_MISSING_AS_TEXT).to_numpy(bool, na_value=True)
    for side in (0, 1):
        if not filled.any():
            break
        try:
            other = _table(perform(with_operands(call, rows, _with_stand_in(side)), rows))
        except _REFUSALS:
            continue
        filled &= other.shape == table.shape and (other != table).any(1)
    return filled


def _with_stand_in(side: int) -> Callable[[Any], Any]:
    def filled(values: Any) -> Any:
        if values.ndim > 1 or not pd.isna(values).any():
            return values
        series = pd.Series(values, copy=False)
        if isinstance(series.dtype, pd.CategoricalDtype):
            series = series.cat.add_categories([_UNSEEN_LABEL])
        stand_in: Any = _EXTREMES[kind_of(series)][side] if kind_of(series) in _EXTREMES else _UNSEEN_LABEL
        if kind_of(series) == "M":
            stand_in = stand_in.tz_localize(series.dt.tz)
        series = as_floats(series) if kind_of(series) == "f" else series
        return series.fillna(stand_in) if isinstance(values, pd.Series) else series.fillna(stand_in).array

    return filled


def _table(result: Any, positions: np.ndarray | slice = slice(None)) -> np.ndarray:
    """`(n, k)` numbers or labels, with NaN where missing."""
    result = getattr(result, "__wrapped__", result)
    table = np.atleast_1d(np.asarray(as_floats(result)))[positions]
    if table.dtype.kind != "f":
        table = np.where(pd.isna(table), np.nan, table.astype(object))
    return table[:, None] if table.ndim == 1 else table


def undefined_rows(call: Call, rows: Rows) -> np.ndarray:
    """Where a power or a quotient of series makes NaN. pandas silences NumPy's own report of these."""
    undefined = np.zeros(rows.length, bool)

    def watching(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def watched(left: Any, right: Any) -> Any:
            result = operation(left, right)
            undefined[rows.missing_in([result]) & ~rows.missing_in([left, right])] = True
            return result

        return watched

    class Watched(pd.Series):
        _constructor = property(type)
        __pow__, __rpow__ = watching(pd.Series.__pow__), watching(pd.Series.__rpow__)
        __truediv__, __rtruediv__ = watching(pd.Series.__truediv__), watching(pd.Series.__rtruediv__)

    def function(*inputs: Any) -> Any:
        return call.function(*(Watched(value) if isinstance(value, pd.Series) else value for value in inputs))

    with np.errstate(all="ignore"):
        perform(call._replace(function=function), rows)
    return undefined
