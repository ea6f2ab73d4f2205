"""Columns as the pandas series that a formula's expressions work on, and what those expressions give back."""

from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues

from jaxstat.data.columns import Column, read_column
from jaxstat.data.spelling import Positions, are_clean, label_key
from jaxstat.errors import DataError

EXACT_IN_FLOAT = 2.0**53
"""Every whole number below this is a float64."""


class ColumnType(NamedTuple):
    """How an expression saw a column in the fit. New rows are given that type, whatever library they come from."""

    kind: str
    """One of "boolean", "integer", "float32", "float64", "text", "category" and "time"."""
    categories: tuple = ()
    ordered: bool = False
    zone: Any = None


def type_of(column: Column) -> ColumnType:
    values = column.values
    if column.is_text:
        return ColumnType("text")
    if column.is_categorical:
        return ColumnType("category", tuple(values.categories.tolist()), bool(values.ordered))
    if column.is_time:
        return ColumnType("time", zone=getattr(values, "tz", None))
    if values.dtype.kind != "f":
        return ColumnType("boolean" if values.dtype.kind == "b" else "integer")
    # NumPy has no missing integer, so a column of codes with a gap arrives as floats.
    if column.missing.any() and is_whole(values):
        return ColumnType("integer")
    return ColumnType("float32" if values.dtype == np.float32 else "float64")


def operand(column: Column, wanted: ColumnType) -> pd.Series:
    """In the `wanted` type, where that changes no value."""
    values, missing = column.values, column.missing
    if wanted.kind == "category":
        return pd.Series(_in_categories(column, wanted), copy=False)
    if column.is_categorical and wanted.kind != "text":
        column = read_column(np.asarray(values, object), column.name)
        values = column.values
    if column.is_categorical != (wanted.kind == "text") and not missing.all():
        column.refuse_numbers_as_text()
        raise DataError(f"'{column.name}' must hold {'numbers' if column.is_categorical else 'text'}, as in the fit")
    if wanted.kind == "text":
        return pd.Series(np.asarray(values, object), dtype=object, copy=False)
    if column.is_time:
        return _in_zone(pd.Series(values, copy=False), wanted.zone)
    if wanted.kind == "time" and missing.all():
        return _in_zone(pd.Series(np.full(len(missing), "NaT", "M8[us]")), wanted.zone)
    if wanted.kind == "boolean" and (values.dtype.kind == "b" or np.isin(values[~missing], (0, 1)).all()):
        return with_gaps(values != 0, missing)
    if wanted.kind == "integer" and (values.dtype.kind != "f" or is_whole(values)):
        return with_gaps(_wide_integers(np.where(missing, 0, values) if missing.any() else values), missing)
    numbers = column.numbers()
    # pandas compares single-precision numbers with a constant in single precision.
    if wanted.kind == "float32" and np.array_equal(numbers.astype(np.float32), numbers, equal_nan=True):
        numbers = numbers.astype(np.float32)
    return pd.Series(numbers, copy=False)


def _in_categories(column: Column, wanted: ColumnType) -> pd.Categorical:
    codes, found = distinct_values(column.values if column.is_categorical else operand(column, type_of(column)))
    places = level_positions(found, wanted.categories)
    unseen = [value for value, place in zip(found, places, strict=True) if place < 0]
    if unseen and wanted.ordered:
        raise unseen_level_error(column.name, unseen, wanted.categories)
    places[places < 0] = len(wanted.categories) + np.arange(len(unseen))
    categories = pd.Index([*wanted.categories, *unseen], tupleize_cols=False)
    return pd.Categorical.from_codes(np.append(places, -1)[codes], categories, wanted.ordered, validate=False)


def _in_zone(times: pd.Series, zone: Any) -> pd.Series:
    if times.dtype.kind == "m" or times.dt.tz == zone:
        return times
    return (times.dt.tz_localize("UTC") if times.dt.tz is None else times).dt.tz_convert(zone)


def _wide_integers(values: np.ndarray) -> np.ndarray:
    too_large = values.dtype == np.uint64 and values.max(initial=0) > np.iinfo(np.int64).max
    return values if too_large else values.astype(np.int64, copy=False)


def distinct_values(values: Any) -> tuple[np.ndarray, list]:
    """Each row's position among the distinct values, or -1; and those, sorted or in a categorical's own order."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = getattr(values, "array", values)
        return values.codes, values.categories.tolist()
    codes, found = pd.factorize(values, sort=True)
    return codes, found.tolist()


def level_positions(found: list, levels: tuple) -> np.ndarray:
    """Of each found value among the levels, or -1."""
    places = Positions(levels)
    # A column of mixed types is read as text, which new rows of one type are not.
    is_mixed = any(isinstance(level, str) for level in levels)
    return np.array([places.get(value, places.get(str(value), -1) if is_mixed else -1) for value in found], np.intp)


def spelt_as_in(values: Any, labels: Any) -> Any:
    """A label, a list of them or a lookup table's keys, in the spelling that these `values` were given when read."""
    if kind_of(values) != "O" or np.ndim(values) != 1:
        return labels
    if isinstance(labels, str):
        return spelt_as_in(values, [labels])[0]
    if not isinstance(labels, (list, tuple, set, dict, pd.Series)):
        return labels
    given = list(labels.keys() if isinstance(labels, (dict, pd.Series)) else labels)
    texts = [str(label) for label in given if isinstance(label, str)]
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    if not texts or (are_clean(texts) and not is_categorical):
        return labels
    found = set(values.dtype.categories if is_categorical else pd.unique(values))
    spellings = {label_key(text): text for text in found.difference(texts) if isinstance(text, str)}
    # Of several spellings of one label, the first stands for it.
    changes = {text: spellings.pop(label_key(text), text) for text in texts if text not in found}
    if isinstance(labels, pd.Series):
        return labels.rename(index=changes)
    if not isinstance(labels, dict):
        return [changes.get(label, label) if isinstance(label, str) else label for label in labels]
    table = copy(labels)  # It may have a default.
    table.update({spelling: labels[text] for text, spelling in changes.items()})
    return table


def unseen_level_error(name: str, unseen: list, levels: tuple) -> DataError:
    shown, known = (", ".join(map(repr, values[:8])) for values in (unseen, levels))
    return DataError(f"'{name}' has the level {shown}, which is not among the fit's ({known})")


def kind_of(values: Any) -> str:
    """NumPy's letter for its type; "" if it has none."""
    return getattr(getattr(values, "dtype", None), "kind", "")


def is_whole(numbers: np.ndarray) -> bool:
    """Whether all but the missing ones are whole, and small enough to be exact."""
    return not ((np.abs(numbers) >= EXACT_IN_FLOAT) | (np.abs(numbers - np.round(numbers)) > 0)).any()


def with_gaps(values: np.ndarray, missing: np.ndarray) -> pd.Series:
    """Booleans or integers, in pandas's nullable type if any is missing."""
    if not missing.any():
        return pd.Series(values, copy=False)
    nullable = pd.arrays.BooleanArray if values.dtype.kind == "b" else pd.arrays.IntegerArray
    return pd.Series(nullable(values, missing), copy=False)


def as_integers(numbers: np.ndarray) -> pd.Series:
    missing = np.isnan(numbers)
    return with_gaps(np.where(missing, 0, numbers).astype(np.int64), missing)


def as_floats(values: Any) -> Any:
    """Numbers or booleans as float64, with NaN where missing; anything else as it is."""
    if kind_of(values) not in ("b", "i", "u", "f") or values.dtype == np.float64:
        return values
    if isinstance(values, pd.Series):
        return pd.Series(values.to_numpy(np.float64, na_value=np.nan), values.index, copy=False)
    return values.astype(np.float64)


def blanked(values: Any, missing: np.ndarray) -> Any:
    """With these rows made missing."""
    if not missing.any():
        return values
    if isinstance(values, FactorValues):
        return FactorValues(blanked(values.__wrapped__, missing), metadata=values.__formulaic_metadata__)
    if np.ndim(values) > 1:
        table = values.astype(np.float64)
        table[missing] = np.nan
        return table
    series = pd.Series(values, copy=False)
    if kind_of(series) in ("b", "i"):
        series = series.astype("boolean" if kind_of(series) == "b" else "Int64")
    return series.mask(missing)


def retyped(values: Any) -> Any:
    """pandas and NumPy give booleans and numbers with gaps the type `object`, which would make them a factor."""
    if values.dtype != object:
        return values
    series = pd.Series(values, dtype=object, copy=False)
    content = pd.api.types.infer_dtype(series[series.notna()])
    if content == "boolean":
        return series.astype("boolean")
    if content == "integer" and series.dropna().abs().max() < 2**63:
        return series.astype("Int64")
    if content in ("integer", "floating", "mixed-integer-float", "decimal"):
        return series.where(series.notna(), np.nan).astype(np.float64)
    return values
