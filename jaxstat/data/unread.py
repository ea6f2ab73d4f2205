"""The columns of a frame that a fit did not read, and that `cluster=`, `strata=` or `folds=` may name later.

To copy them all would cost every fit of a loop the whole frame, so numbers are hashed where they lie.
"""

from copy import copy
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd

from jaxstat.data.kept import Watched
from jaxstat.errors import DataError

_MOST_WATCHED = 64
"""A frame that copies on write can change only through a NumPy array that it was made of without a copy. A wider one
than this is trusted, since to go through its columns would take longer than the fit."""


class Unread(NamedTuple):
    values: Any
    watched: Watched | None

    def as_it_was(self, name: str) -> Any:
        if self.watched is not None and not self.watched.is_intact():
            raise DataError(
                f"column '{name}' was changed after the fit, which did not read it and so kept no copy. "
                "Pass the labels as an array"
            )
        return self.values


def set_aside(native: Any, keys: dict[str, Any]) -> tuple[Any, dict[str, Unread]]:
    """The frame, as one that later changes to its layout do not reach; and its columns with these names and keys."""
    if isinstance(native, pd.DataFrame):
        native = native.copy(deep=False)
    elif isinstance(frame := nw.from_native(native, pass_through=True), nw.DataFrame):
        native = frame.clone().to_native()
    elif not isinstance(native, np.ndarray):
        native = dict(native)
    copies_on_write = not isinstance(native, (np.ndarray, dict))
    if copies_on_write and len(keys) > _MOST_WATCHED:
        return native, {}
    return native, {name: _set_aside(native[key]) for name, key in keys.items()}


def _set_aside(values: Any) -> Unread:
    buffer = _buffer(values)
    return Unread(copy(values), None) if buffer is None else Unread(values, Watched(buffer))


def _buffer(values: Any) -> np.ndarray | None:
    """The NumPy array that a column may share with its maker."""
    if isinstance(values, (np.ndarray, pd.Series)):
        is_plain = isinstance(values.dtype, np.dtype) and not values.dtype.hasobject and values.ndim == 1
        if not is_plain or np.ma.isMaskedArray(values):
            return None
        return values.values if isinstance(values, pd.Series) else values
    series = nw.from_native(values, series_only=True, pass_through=True) if hasattr(values, "to_numpy") else None
    is_plain = isinstance(series, nw.Series) and (series.dtype.is_integer() or series.dtype.is_float())
    return series.to_numpy() if series is not None and is_plain and not series.null_count() else None
