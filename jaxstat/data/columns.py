"""One column of any library or type, in one of a few plain forms."""

import re
from numbers import Real
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd

from jaxstat.data.limits import MAX_COLUMNS
from jaxstat.errors import DataError

_NUMBER = re.compile(
    r"[<>~]?\s*\(?[-+\u2212]?\s*([A-Z]{0,2}[$£¥\u20a0-\u20bf])?\s*[-+\u2212]?(\d[\d.,'\u2019\s]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£¥]?\)?-?"
)
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T]\d.*)?")
_DIGIT = re.compile(r"\d")
MISSING_MARKS = frozenset({"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "<NA>"})
_DAY = np.timedelta64(1, "D")


class Column(NamedTuple):
    name: str
    values: Any
    """A NumPy array of numbers, booleans or durations, or a pandas `Categorical` or array of dates."""
    missing: np.ndarray
    is_text: bool = False
    """Whether it came as plain text, which unlike a categorical type does not declare a factor."""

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
        """Text that is mostly numbers or dates was misread; as a factor it would give a wrong model without a sign."""
        if not self.is_text:
            return
        levels = self.values.categories
        counts = np.bincount(self.values.codes + 1, minlength=len(levels) + 1)[1:]
        step = len(levels) // 1000 + 1
        levels, counts = levels[::step], counts[::step]
        for kind, pattern, advice in (
            ("dates", _DATE, "Convert it to dates"),
            ("numbers", _NUMBER, "Convert it to numbers"),
        ):
            matches = np.array([pattern.fullmatch(level) is not None for level in levels], bool)
            if matches.any() and (2 * matches.sum() >= len(levels) or 2 * counts[matches].sum() >= counts.sum()):
                self._refuse(kind, [*levels[matches][:2], *levels[~matches][:2]], advice)
        # Measurements with units, times of day and dates in words have digits, and hardly repeat.
        distinct = max(20, counts.sum() / 2) < len(levels) and len(self.values.categories) <= MAX_COLUMNS
        if distinct and all(_DIGIT.search(level) for level in levels[:20]):
            self._refuse("a different value in most rows,", list(levels[:3]), "Convert it to numbers or dates")

    def _refuse(self, kind: str, examples: list[str], advice: str) -> None:
        written = self.name if self.name.isidentifier() else f"`{self.name}`"
        raise DataError(
            f"column '{self.name}' holds {kind} as text ({', '.join(map(repr, examples))}). "
            f"{advice} (check the decimal "
            f"and thousands marks and the missing-value codes when reading), or write C({written}) if it is a factor"
        )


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
        array = np.asarray(values, object if isinstance(values, (list, tuple)) else None)
        if array.ndim != 1:
            raise DataError(f"'{name}' must be one column, but has shape {array.shape}")
        return _from_numpy(array, name)
    array = pd.array(values, copy=False)
    missing = np.asarray(array.isna())
    if isinstance(dtype, pd.CategoricalDtype):
        return Column(name, array, missing)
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
        return Column(name, pd.Categorical(series.cast(nw.String).to_numpy(), dtype.categories), missing)
    if dtype == nw.Categorical and series.implementation.is_pyarrow():
        return read_column(series.to_native().to_pandas(), name)
    if dtype == nw.Categorical:
        return Column(name, pd.Categorical(series.cast(nw.String).to_numpy()), missing)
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
    if content in ("boolean", "integer", "floating", "mixed-integer-float", "decimal"):
        exact = np.array(present.tolist()) if content in ("boolean", "integer") else present
        exact = exact.astype(np.float64) if exact.dtype == object else exact
        values = np.zeros(len(array), exact.dtype)
        values[~missing] = exact
        return _with_missing(values, missing, name)
    if content in ("date", "datetime", "datetime64"):
        return read_column(pd.to_datetime(pd.Series(array)), name)
    if content in ("timedelta", "timedelta64"):
        return read_column(pd.to_timedelta(pd.Series(array)), name)
    return _from_text(array, name)


def _from_text(values: Any, name: str) -> Column:
    """Spaces around a value do not make it another value, and spaces alone are a missing one."""
    try:
        codes, found = pd.factorize(values)
    except TypeError as error:
        raise DataError(f"'{name}' holds lists or other nested values") from error
    raw = [str(value) for value in found.tolist()]
    stripped = ["" if text != text.strip() and text.strip() in MISSING_MARKS else text.strip() for text in raw]
    levels = sorted(set(stripped) - {""})
    place = {level: index for index, level in enumerate(levels)}
    codes = np.array([*(place.get(text, -1) for text in stripped), -1])[codes]
    return Column(name, pd.Categorical.from_codes(codes, pd.Index(levels, object), validate=False), codes < 0, True)
