"""Calling a function or a method on a formula's operands, whatever their gaps, groups and integer types."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues

from jaxstat.data import arithmetic, vocabulary
from jaxstat.data.operands import as_floats, as_integers, is_whole, kind_of, retyped
from jaxstat.errors import DataError

_ARRAYS = (pd.Series, pd.DataFrame, pd.Categorical, np.ndarray)


class Rows(NamedTuple):
    """Those that an expression is evaluated on."""

    length: int
    groups: np.ndarray | None

    def fit(self, value: Any) -> bool:
        """Whether it is an array with an entry for each."""
        return isinstance(value, _ARRAYS) and value.shape[:1] == (self.length,)

    def missing_in(self, values: Any) -> np.ndarray:
        """Those that any of these lacks."""
        missing = np.zeros(self.length, bool)
        for value in filter(self.fit, values):
            mask = np.asarray(pd.isna(value.__wrapped__ if isinstance(value, FactorValues) else value))
            missing |= mask.any(tuple(range(1, mask.ndim)))
        return missing


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: list[Any]
    from_rows: list[bool]
    """Which inputs were made from columns. Another may have as many entries by chance."""
    words: set[str]
    """The names that tell what it does."""
    is_opaque: bool = False
    """Whether it runs code of the caller's, or of a library that is not known here."""
    keeps_groups: bool = False
    """Whether it stays within the groups by itself."""

    def operands(self, rows: Rows) -> list[Any]:
        """The inputs that have an entry for each row, those in lists too."""
        made = [value for value, own in zip(self.inputs, self.from_rows, strict=True) if own]
        return list(filter(rows.fit, _flat(made)))

    def lacking(self, rows: Rows) -> np.ndarray:
        """The rows in which an operand of one column is missing."""
        return rows.missing_in(values for values in self.operands(rows) if values.ndim == 1)


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for part in value:
            yield from _flat(part)
    else:
        yield value


def perform(call: Call, rows: Rows) -> Any:
    """Within groups, if it reads other rows. If it cannot bear missing values, on the rows that have none."""
    operands = call.operands(rows)
    in_sequence = vocabulary.runs_in_sequence(call.words)
    if in_sequence and operands and rows.groups is not None and not call.keeps_groups:
        members = pd.Series(rows.groups).groupby(rows.groups).indices.values()
        result = _in_parts(call, rows, list(members))
    else:
        try:
            result = on_rows(call, rows, None)
        except arithmetic.REFUSALS:
            missing = call.lacking(rows)
            if in_sequence or not missing.any():
                raise
            result = _in_parts(call, rows, [np.flatnonzero(~missing)])
        else:
            if call.is_opaque and not in_sequence and _is_spoilt(result, call, rows):
                complete = np.flatnonzero(~call.lacking(rows))
                result = _in_parts(call, rows, [complete]) if rows.fit(result) else on_rows(call, rows, complete)
    return tidy(result, operands, rows)


def _is_spoilt(result: Any, call: Call, rows: Rows) -> bool:
    """NumPy's medians, and SciPy's ranks and z-scores, are all NaN if one value is."""
    if kind_of(result) != "f" or not np.asarray(pd.isna(result)).all():
        return False
    return 0 < call.lacking(rows).sum() < rows.length


def with_operands(call: Call, rows: Rows, change: Callable[[Any], Any]) -> Call:
    """With each operand changed."""

    def changed(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(changed, value))
        return change(value) if rows.fit(value) else value

    pairs = zip(call.inputs, call.from_rows, strict=True)
    return call._replace(inputs=[changed(value) if own else value for value, own in pairs])


def _in_parts(call: Call, rows: Rows, parts: list[np.ndarray]) -> Any:
    """Its results on some sets of rows, joined; missing in any other row."""
    pieces = []
    for positions in parts:
        result = on_rows(call, rows, positions)
        piece = pd.DataFrame(result) if isinstance(result, dict) or np.ndim(result) > 1 else pd.Series(result)
        if len(piece) != len(positions):
            raise DataError(f"it has {len(piece)} values for {len(positions)} rows")
        pieces.append(piece.set_axis(positions))
    joined = pd.concat(pieces).reindex(pd.RangeIndex(rows.length))
    return retyped(joined) if joined.ndim == 1 else joined


def on_rows(call: Call, rows: Rows, positions: np.ndarray | None) -> Any:
    """On the rows at some `positions`, or on all."""
    run = partial(_run, call, rows, positions)
    if not any(kind_of(values) in ("i", "u") for values in call.operands(rows)):
        return run(None)
    if call.is_opaque or call.name not in vocabulary.WITHOUT_ARITHMETIC:
        return arithmetic.call_without_wrapping(run)
    try:
        return run(None)
    except TypeError:  # Nullable integers cannot be filled with a fraction.
        return run(as_floats)


def _run(call: Call, rows: Rows, positions: np.ndarray | None, convert_integers: Callable[[Any], Any] | None) -> Any:
    def prepared(value: Any) -> Any:
        value = _widened(_taken(value, positions), call.name in vocabulary.COMPARING and not call.is_opaque)
        if convert_integers is not None and kind_of(value) in ("i", "u"):
            value = convert_integers(value)
        return value.copy() if call.is_opaque else value  # It may write to its argument.

    inputs = with_operands(call, rows, prepared).inputs
    result = call.function(*inputs)
    if isinstance(result, pd.Series):
        result = _in_row_order(result, rows.length if positions is None else len(positions), inputs)
    return retyped(result) if kind_of(result) and np.ndim(result) == 1 and call.name != "astype" else result


def _taken(values: Any, positions: np.ndarray | None) -> Any:
    if positions is None:
        return values
    if isinstance(values, (pd.Series, pd.DataFrame)):
        return values.iloc[positions].reset_index(drop=True)
    return values[positions]


def _widened(values: Any, keep_floats: bool) -> Any:
    """In 64 bits, and in NumPy's own type if nothing is missing."""
    kind = kind_of(values)
    if kind == "f":
        return values if keep_floats else as_floats(values)
    if kind not in ("b", "i", "u") or values.dtype in (np.int64, np.uint64, np.bool_):
        return values
    if pd.isna(values).any():
        return values if kind == "b" else values.astype("Int64")
    return values.astype(bool if kind == "b" else np.int64)


def _in_row_order(result: pd.Series, length: int, inputs: list[Any]) -> pd.Series:
    """pandas returns a window within groups sorted by group, with each row's position last in the index."""
    index = pd.RangeIndex(length)
    if result.index.equals(index) or not (len(result) == length or result.index.nlevels > 1):
        return result
    labels = result.index.get_level_values(-1)
    # A lookup, such as `table.loc[k]`, is in order already, and is labelled with its keys.
    is_lookup = any(isinstance(keys, pd.Series) and labels.equals(pd.Index(keys)) for keys in inputs)
    if labels.is_unique and labels.isin(index).all() and not is_lookup:
        return result.set_axis(labels).reindex(index)
    return result.set_axis(index) if len(result) == length else result


def tidy(result: Any, operands: list[Any], rows: Rows) -> Any:
    """As an array, of the type that it would have without gaps."""
    if isinstance(result, FactorValues):
        return result
    if isinstance(result, list) and len(result) == rows.length and all(map(np.isscalar, result)):
        result = pd.Series(result)
    elif hasattr(result, "__array__") and not isinstance(result, (*_ARRAYS, np.generic)):
        result = np.asarray(result)
    if not rows.fit(result) or kind_of(result) != "f" or result.ndim > 1:
        return result
    if operands and not any(kind_of(values) == "f" for values in operands):
        numbers = np.asarray(as_floats(result))
        if np.isnan(numbers).any() and is_whole(numbers):
            return as_integers(numbers)
    return result if isinstance(result.dtype, np.dtype) else as_floats(result)
