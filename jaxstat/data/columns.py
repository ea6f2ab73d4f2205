"""One column of any library or type, in one of a few plain forms."""

import sys
from collections import Counter
from datetime import date
from enum import Enum
from numbers import Real
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd

from jaxstat.data.misread import refuse_misread
from jaxstat.data.spelling import are_clean, label_key, one_encoding
from jaxstat.errors import DataError

MISSING_MARKS = frozenset({"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "<NA>"})
_DAY = np.timedelta64(1, "D")


class Column(NamedTuple):
    name: str
    values: Any
    """A NumPy array of numbers, booleans or durations, or a pandas `Categorical` or array of dates."""
    missing: np.ndarray
    is_text: bool = False
    """Whether it came as plain text, which unlike a categorical type does not declare a factor."""
    originals: tuple[tuple[Any, Any], ...] = ()
    """Each of `values` that the caller wrote otherwise (with spaces, as a tuple, as an enum), and the caller's own."""

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.values, pd.Categorical)

    @property
    def is_time(self) -> bool:
        return self.values.dtype.kind in "mM"

    def numbers(self) -> np.ndarray:
        """As float64, with NaN where missing. Dates count days from 1970, and durations days."""
        if self.is_categorical:
            self.refuse_numbers_as_text()
            shown = ", ".join(map(repr, self.values.categories[:3]))
            raise DataError(f"'{self.name}' must be numeric, but holds categories or text ({shown})")
        if self.is_time:
            return days(self.values)
        numbers = self.values.astype(np.float64, copy=False)
        return (
            np.where(self.missing, np.nan, numbers) if self.values.dtype.kind != "f" and self.missing.any() else numbers
        )

    def refuse_numbers_as_text(self) -> None:
        """Text that is mostly numbers or dates was misread."""
        # A tuple's text could pass for a negative number in an accountant's brackets.
        if self.is_text and not any(isinstance(original, tuple) for _, original in self.originals[:1]):
            refuse_misread(self.name, self.values.categories, self._level_counts())

    def levels(self) -> list:
        """The categories that some row has. A column of numbers or dates has none."""
        return self.values.categories[self._level_counts() > 0].tolist() if self.is_categorical else []

    def _level_counts(self) -> np.ndarray:
        return np.bincount(self.values.codes.astype(np.intp) + 1, minlength=len(self.values.categories) + 1)[1:]


def days(values: Any) -> np.ndarray:
    if values.dtype.kind == "m":
        return np.asarray(values) / _DAY
    dates = pd.DatetimeIndex(values)
    return ((dates if dates.tz is None else dates.tz_convert(None)).to_numpy() - np.datetime64(0, "D")) / _DAY


def read_column(values: Any, name: str) -> Column:
    try:
        return _read(values, name)
    except DataError:
        raise
    except (ValueError, TypeError, nw.exceptions.NarwhalsError) as error:
        raise DataError(f"'{name}' cannot be read as numbers, dates or text: {error}") from error


def _read(values: Any, name: str) -> Column:
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], tuple):
        values = np.fromiter(values, object)
    if (pyarrow := sys.modules.get("pyarrow")) is not None and isinstance(values, pyarrow.Array):
        values = pyarrow.chunked_array([values])
    if not isinstance(values, (pd.Series, pd.Index, np.ndarray, list, tuple, range)):
        series = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):
            return _from_narwhals(series, name)
    if np.ma.isMaskedArray(values):
        values = pd.Series(values)
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pd.ArrowDtype):
        return _from_narwhals(nw.from_native(pd.array(values).__arrow_array__(), series_only=True), name)
    if dtype is None or isinstance(dtype, np.dtype):
        values = values.values if isinstance(values, pd.Series) else values  # NumPy would search its index for names.
        array = np.asarray(values, object if isinstance(values, (list, tuple)) else None)
        if array.ndim != 1:
            raise DataError(f"'{name}' must be one column, but has shape {array.shape}")
        return _from_numpy(array, name)
    array = pd.array(values, copy=False)
    missing = np.asarray(array.isna())
    if isinstance(dtype, pd.CategoricalDtype):
        return _from_categorical(array, name)
    if dtype.kind == "M":
        return Column(name, array, missing)
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return _with_missing(array.to_numpy(dtype.numpy_dtype, na_value=0), missing, name)
    return _from_text(array, name) if isinstance(dtype, pd.StringDtype) else _from_numpy(np.asarray(array), name)


def _from_narwhals(series: Any, name: str) -> Column:
    dtype, missing = series.dtype, series.is_null().to_numpy()
    if dtype.is_integer() or dtype == nw.Boolean:
        return _with_missing(series.fill_null(False if dtype == nw.Boolean else 0).to_numpy(), missing, name)
    if dtype.is_numeric():
        return _from_numpy(series.cast(nw.Float64).to_numpy(), name)
    if dtype == nw.Enum:
        return _from_categorical(pd.Categorical(series.cast(nw.String).to_numpy(), dtype.categories, True), name)
    if dtype == nw.Categorical and series.implementation.is_pyarrow():
        return read_column(series.to_native().to_pandas(), name)
    if dtype == nw.Categorical:
        return _from_categorical(pd.Categorical(series.cast(nw.String).to_numpy()), name)
    column = _from_numpy(series.to_numpy(), name)
    if getattr(dtype, "time_zone", None) and isinstance(column.values, np.ndarray):
        return column._replace(values=pd.DatetimeIndex(column.values, tz="UTC").tz_convert(dtype.time_zone).array)
    return column


def _with_missing(values: np.ndarray, missing: np.ndarray, name: str) -> Column:
    if values.dtype.kind == "f":
        return _from_numpy(np.where(missing, np.nan, values), name)
    return Column(name, values, missing)


def _from_numpy(array: np.ndarray, name: str) -> Column:
    kind = array.dtype.kind
    if kind in "biu":
        return Column(name, array, np.zeros(len(array), bool))
    if kind == "m" and np.datetime_data(array.dtype)[0] in ("Y", "M"):
        raise DataError(f"'{name}' counts months or years, which are no fixed number of days; convert it to numbers")
    if kind in "fmM":
        return Column(name, array, np.isnan(array))
    if kind == "c":
        raise DataError(f"'{name}' holds complex numbers")
    missing = pd.isna(array)
    present = array[~missing]
    content = pd.api.types.infer_dtype(present) if len(present) else "floating"
    if content.startswith("mixed") and all(isinstance(value, (Real, np.bool_)) for value in present):
        content = "floating"
    if content in ("boolean", "integer"):
        return _from_integers(array, missing, name)
    if content in ("floating", "mixed-integer-float", "decimal"):
        return _with_missing(_spread(present.astype(np.float64), missing), missing, name)
    if content == "date" and all(type(value) is date for value in present):
        return _from_numpy(pd.to_datetime(pd.Series(array)).to_numpy("M8[D]"), name)
    if content in ("date", "datetime", "datetime64"):
        return read_column(pd.to_datetime(pd.Series(array)), name)
    if content in ("timedelta", "timedelta64"):
        return read_column(pd.to_timedelta(pd.Series(array)), name)
    return _from_text(array, name)


def _spread(present: np.ndarray, missing: np.ndarray) -> np.ndarray:
    values = np.zeros(len(missing), present.dtype)
    values[~missing] = present
    return values


def _from_integers(array: np.ndarray, missing: np.ndarray, name: str) -> Column:
    """From Python's own, which may be members of an enum, or too large for any of NumPy's types."""
    present = array[~missing]
    exact = np.array(present.tolist())
    if exact.dtype.kind in "biu" and not isinstance(present[0], Enum):
        return Column(name, _spread(exact, missing), missing)
    number = int if exact.dtype.kind in "iu" else float
    distinct = set(present)
    originals = {number(label): label for label in distinct}
    if len(originals) < len(distinct):
        # Integers that differ only beyond a float's digits are identifiers.
        return _from_text(array, name)
    column = _with_missing(_spread(present.astype(number), missing), missing, name)
    return column._replace(originals=tuple(sorted(originals.items())))


def _from_text(values: Any, name: str) -> Column:
    """Neither spaces around a value nor its encoding make it another value, and spaces alone are a missing one."""
    try:
        codes, found = pd.factorize(values)
    except TypeError as error:
        raise DataError(f"'{name}' holds lists or other nested values") from error
    labels = found.tolist()
    texts = labels if are_clean(labels) else [_level_of(str(label)) for label in labels]
    levels = pd.Index(sorted(set(texts) - {""}), object)
    return _merged(name, codes, labels, texts, levels, ordered=False)._replace(is_text=True)


def _level_of(text: str) -> str:
    level = one_encoding(text.strip())
    # A reader would have taken the mark for a missing value, but for the spaces.
    return "" if level != text and level in MISSING_MARKS else level


def _from_categorical(values: pd.Categorical, name: str) -> Column:
    """Its categories keep their order and their spaces, but the spellings of one word become one."""
    labels = values.categories.tolist() if values.categories.dtype.kind == "O" else []
    if not labels or are_clean(labels):
        return Column(name, values, values.codes < 0)
    spellings = Counter(label_key(label) for label in labels if isinstance(label, str))

    def level_of(label: Any) -> Any:
        if not isinstance(label, str):
            return label
        return label_key(label) if spellings[label_key(label)] > 1 else one_encoding(label)

    renamed = list(map(level_of, labels))
    if renamed == labels:
        return Column(name, values, values.codes < 0)
    levels = pd.Index(list(dict.fromkeys(renamed)), object, tupleize_cols=False)
    return _merged(name, values.codes, labels, renamed, levels, bool(values.ordered))


def _merged(name: str, codes: np.ndarray, labels: list, renamed: list, levels: pd.Index, ordered: bool) -> Column:
    """`codes` count in the caller's `labels`. Each of those is `renamed` to one of the `levels`, or is missing."""
    place = {level: index for index, level in enumerate(levels.tolist())}
    codes = np.array([*(place.get(level, -1) for level in renamed), -1])[codes]
    originals: dict[Any, Any] = {}
    if renamed != labels:
        # Of several spellings the level's own is preferred, and then the least, whatever the rows' order.
        plain = {level for level, label in zip(renamed, labels, strict=True) if level == label}
        for level, label in sorted(zip(renamed, labels, strict=True), key=lambda pair: repr(pair[1])):
            if level in place and level not in plain:
                originals.setdefault(level, label)
    values = pd.Categorical.from_codes(codes, levels, ordered, validate=False)
    return Column(name, values, codes < 0, originals=tuple(originals.items()))
