"""A frame of any library, read a column at a time."""

import difflib
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jaxstat.data.columns import Column, read_column
from jaxstat.data.spelling import label_order
from jaxstat.data.unread import Unread, set_aside
from jaxstat.errors import DataError


class Frame:
    _unread: dict[str, Unread] | None = None
    """In a snapshot, the columns that had not been read."""

    def __init__(self, native: Any, keys: list[Any], length: int | None) -> None:
        self._native = native
        self._length = length
        self._columns: dict[str, Column] = {}
        self.names = [str(key) for key in keys]
        self._keys = dict(zip(self.names, keys, strict=True))

    @classmethod
    def open(cls, data: Any) -> "Frame | None":
        """None if `data` is not a frame."""
        if isinstance(data, pd.DataFrame):
            return cls(data, _column_labels(data.columns), len(data))
        if isinstance(data, Mapping):
            return cls(data, list(data), None)
        if isinstance(data, np.ndarray) and data.dtype.names:
            return cls(data, list(data.dtype.names), len(data))
        frame = nw.from_native(data, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            raise DataError("the frame is lazy: collect it first")
        return cls(data, frame.columns, len(frame)) if isinstance(frame, nw.DataFrame) else None

    def __len__(self) -> int:
        if self._length is None and self.names:
            self[self.names[0]]
        return self._length or 0

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            column = self._read(name)
            # A snapshot's columns are its own.
            self._columns[name] = column if self._unread is None else column._replace(values=column.values.copy())
        return self._columns[name]

    def peek(self, name: str) -> Column:
        """A column, without counting it among those that a result will keep."""
        return self._columns[name] if name in self._columns else self._read(name)

    def snapshot(self) -> "Frame":
        """For a result to keep: the columns read so far are copied, and later changes to the frame do not reach it."""
        twin = self._with(
            {name: column._replace(values=column.values.copy()) for name, column in self._columns.items()}
        )
        if self._unread is None and self._native is not None:
            unread = {name: key for name, key in self._keys.items() if name not in self._columns}
            twin._native, twin._unread = set_aside(self._native, unread)
        return twin

    def rows(self, index: np.ndarray, names: tuple[str, ...]) -> "Frame":
        columns = (self[name] for name in names)
        twin = self._with({c.name: c._replace(values=c.values[index], missing=c.missing[index]) for c in columns})
        twin._length = len(index)
        return twin

    def replacing(self, column: Column) -> "Frame":
        return self._with({**self._columns, column.name: column})

    def _with(self, columns: dict[str, Column]) -> "Frame":
        twin = object.__new__(Frame)
        twin.__dict__.update(self.__dict__, _columns=columns)
        return twin

    def indexes(self) -> dict[str, pd.Index]:
        """The pandas indexes behind the columns read so far."""
        if isinstance(self._native, pd.DataFrame):
            return {"the frame": self._native.index}
        if self._native is None:
            return {}
        sources = {name: self._native[self._keys[name]] for name in self._columns}
        return {f"'{name}'": values.index for name, values in sources.items() if isinstance(values, pd.Series)}

    def _read(self, name: str) -> Column:
        if name not in self._keys:
            raise self.absence(name)
        if len(self._keys) < len(self.names) and self.names.count(name) > 1:
            raise DataError(f"the data have more than one column named '{name}'")
        aside = (self._unread or {}).get(name)
        values = self._native[self._keys[name]] if aside is None else aside.as_it_was(name)
        column = read_column([values] if np.isscalar(values) or isinstance(values, (date, timedelta)) else values, name)
        if self._length is None:
            self._length = len(column.missing)
        if len(column.missing) != self._length:
            raise DataError(f"column '{name}' has {len(column.missing)} rows, but the others have {self._length}")
        return column

    def absence(self, name: str) -> DataError:
        near = difflib.get_close_matches(name, self.names, 3)
        near = near or [other for other in self.names if other.strip().lower() == name.lower()]
        if name.partition(".")[0] in self._keys:
            return DataError(f"the data have no column '{name}'; in a formula, write an attribute as I({name})")
        shown = ", ".join(map(repr, near or self.names[:8])) + (", ..." if not near and len(self.names) > 8 else "")
        return DataError(
            f"the data have no column '{name}'; "
            + (f"did you mean {shown}?" if near else f"they have {shown or 'none'}")
        )

    def matrix(self, names: list[str] | tuple[str, ...]) -> np.ndarray:
        """Numeric columns, as `(len(names), n)`."""
        columns = [self[name] for name in names]
        matrix = np.empty((len(names), len(self)))
        for row, column in zip(matrix, columns, strict=True):
            row[:] = column.numbers()
        return matrix


def _column_labels(columns: pd.Index) -> list:
    # Text's own `tolist` first looks for missing values, which is a fifth of a small prediction's time.
    return np.asarray(columns.array).tolist() if isinstance(columns.dtype, pd.StringDtype) else columns.tolist()


def check_indexes(indexes: dict[str, pd.Index]) -> None:
    (first, index), *others = indexes.items()
    for name, other in others:
        if not index.equals(other):
            raise DataError(
                f"{name} and {first} have different pandas indexes, but rows pair by position. "
                "Align them, or pass plain arrays (.to_numpy())"
            )


def group_codes(column: Column) -> tuple[list, np.ndarray]:
    """The caller's distinct labels in sorted order, and each row's position among them; -1 where missing."""
    codes = np.full(len(column.missing), -1)
    codes[~column.missing], found = pd.factorize(column.values[~column.missing], sort=True)
    labels = found.tolist() if found.dtype == "M8[D]" else pd.Index(found).tolist()
    if not column.originals:
        return labels, codes
    originals = dict(column.originals)
    labels = [originals.get(label, label) for label in labels]
    if not column.is_text:
        return labels, codes
    # They are in the order of their text, which puts (1, 10) before (1, 2).
    order = label_order(labels)
    return [labels[i] for i in order], np.append(np.argsort(order), -1)[codes]
