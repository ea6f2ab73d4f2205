"""Arguments with an entry for each coefficient, class, variable or member, matched to them by label.

A Series, a dict and a frame have labels. Arrays and lists have none, and nor has pandas' default index 0, 1, 2, ...
unless those are the very labels that are wanted. What has no labels is read by position.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.arrays import as_numbers, is_pandas
from jaxstat.data.inputs import open_frame
from jaxstat.data.spelling import Positions
from jaxstat.errors import DataError

_MOST_SHOWN = 8


def labels_of(values: Any, wanted: Sequence[Any] = ()) -> list | None:
    """Those along the last axis: a Series' index, a dict's keys or a frame's columns."""
    if is_pandas(values):
        return _unless_default(values.axes[-1], wanted)
    if isinstance(values, Mapping):
        return list(values)
    frame = open_frame(values) if hasattr(values, "columns") else None
    if frame is None or frame.names == [f"column_{j}" for j in range(len(frame.names))]:
        return None
    return frame.names


def row_labels_of(values: Any, wanted: Sequence[Any] = ()) -> list | None:
    """The index of a pandas frame, or that which the Series in a dict share."""
    if isinstance(values, Mapping):
        return next((labels_of(column, wanted) for column in values.values() if is_pandas(column)), None)
    return _unless_default(values.index, wanted) if is_pandas(values) and values.ndim == 2 else None


def _unless_default(index: Any, wanted: Sequence[Any]) -> list | None:
    is_default = index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
    if is_default and not (len(index) == len(wanted) and None not in _find(index.tolist(), wanted)):
        return None
    return index.tolist()


def _find(given: Sequence[Any], wanted: Sequence[Any]) -> list[int | None]:
    """Each given label's position among those wanted. A frame's columns are named by text, so 1 and '1' match."""
    by_value, by_text = Positions(wanted), Positions(map(str, wanted))
    return [by_value.get(label, by_text.get(str(label))) for label in given]


def shares_labels(values: Any, wanted: Sequence[Any]) -> bool:
    """Whether any of its labels is one of those wanted."""
    given = labels_of(values, wanted)
    return given is not None and any(position is not None for position in _find(given, wanted))


def match_labels(
    given: Sequence[Any], wanted: Sequence[Any], argument: str, *, some: bool = False, more: bool = False
) -> np.ndarray:
    """Each wanted label's position among those given, or -1. Only `some` need be given, or there may be `more`."""
    if list(given) == list(wanted):
        return np.arange(len(wanted))
    order, unknown = np.full(len(wanted), -1), []
    for at, (label, position) in enumerate(zip(given, _find(given, wanted), strict=True)):
        if position is None:
            unknown.append(label)
        elif order[position] >= 0:
            raise DataError(f"{argument} has the label {label!r} twice")
        else:
            order[position] = at
    absent = [label for label, at in zip(wanted, order, strict=True) if at < 0]
    faults = [f"has {_listed(unknown)}"] if unknown and not more else []
    faults += [f"lacks {_listed(absent)}"] if absent and not some else []
    if faults:
        raise DataError(f"{argument} is matched by label to {_listed(wanted)}, but {' and '.join(faults)}")
    return order


def _listed(labels: Sequence[Any]) -> str:
    rest = f" and {len(labels) - _MOST_SHOWN:,} more" if len(labels) > _MOST_SHOWN else ""
    return ", ".join(map(repr, labels[:_MOST_SHOWN])) + rest


def entries_by_label(values: Any, wanted: Sequence[Any], argument: str) -> list:
    """The entries of a dict, a Series or a list, whatever they are, in the order of `wanted`."""
    given, entries = labels_of(values, wanted), list(values.values() if isinstance(values, Mapping) else values)
    return entries if given is None else [entries[at] for at in match_labels(given, wanted, argument)]


def numbers_by_label(
    values: Any, wanted: Sequence[Any], argument: str, *, fill: float | None = None, more: bool = False
) -> Array:
    """With the last axis in the order of `wanted`. `fill` stands for a label left out, and `more` ignores others."""
    if type(values) is np.ndarray:
        return as_numbers(values, argument)
    if isinstance(values, (list, tuple)) and any(map(_has_entries, values[:1])):
        rows = [numbers_by_label(row, wanted, argument, fill=fill, more=more) for row in values]
        return as_numbers(rows, argument)
    given = labels_of(values, wanted)
    if given is None:
        return as_numbers(values, argument)
    order = match_labels(given, wanted, argument, some=fill is not None, more=more)
    if is_pandas(values) and len(given) == len(wanted) and order.min(initial=0) >= 0:
        return as_numbers(values.to_numpy() if _is_plain(values) else values, argument)[..., order]
    entry = (lambda at: values.iloc[at]) if is_pandas(values) and values.ndim == 1 else lambda at: values[given[at]]
    return _side_by_side([fill if at < 0 else entry(at) for at in order], argument)


def _has_entries(values: Any) -> bool:
    return is_pandas(values) or isinstance(values, Mapping)


def _is_plain(values: Any) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in np.atleast_1d(values.dtypes))


def _side_by_side(entries: list, argument: str) -> Array:
    if any(isinstance(entry, Mapping) for entry in entries):
        raise DataError(f"{argument} is a dict of dicts, whose keys could be its rows or its columns; pass a DataFrame")
    indexes = [entry.index for entry in entries if is_pandas(entry)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise DataError(f"the Series in {argument} have different indexes; pass a DataFrame")
    columns = [as_numbers(entry, argument) for entry in entries]
    if len({column.shape for column in columns} - {()}) > 1:
        raise DataError(f"the entries of {argument} have different lengths")
    xp = namespace(*columns)
    return xp.stack(xp.broadcast_arrays(*columns), -1)


def rows_by_label(numbers: Array, values: Any, wanted: Sequence[Any] | None, argument: str) -> Array:
    """`numbers`, which were read from `values`, with a frame's rows in the order of `wanted` if there are such."""
    given = None if wanted is None else row_labels_of(values, wanted)
    if wanted is None or given is None:
        return numbers
    return numbers[match_labels(given, wanted, f"the index of {argument}")]


def square_by_label(values: Any, wanted: Sequence[Any], argument: str) -> Array:
    """A matrix with a row and a column for each label."""
    columns, rows = labels_of(values, wanted), row_labels_of(values, wanted)
    numbers = rows_by_label(numbers_by_label(values, wanted, argument), values, wanted, argument)
    one_side = rows if columns is None else columns if rows is None else None
    if one_side is not None and (np.diff(match_labels(one_side, wanted, argument)) < 0).any():
        # The other side could follow these labels' order, or the wanted one.
        raise DataError(f"{argument} must label its rows and its columns, or be in the order {_listed(wanted)}")
    return numbers


def as_rows(new: Any, names: Sequence[str], named: bool) -> Any:
    """New rows as a frame if they are to be read by name, and else as they are or as an array.

    `named` says that the caller chose the `names`. Those that were made up, x0, x1, ..., match only all together.
    """
    given = None if type(new) is np.ndarray else labels_of(new, names)
    if given is None:
        is_table = named and is_pandas(new) and new.ndim == 2 and new.shape[1] == len(names)
        return as_numbers(new.to_numpy() if _is_plain(new) else new, "new") if is_table else new
    is_series = is_pandas(new) and new.ndim == 1
    if is_series and len(names) == 1 and names[0] not in new.index:
        return new
    has_all = set(names) <= set(map(str, given))
    if is_series and (named or has_all):
        match_labels(given, names, "the new row", more=True)
        new = {label: [value] for label, value in new.items()}
    frame = open_frame(new) if has_all and not named else None
    return new if frame is None else frame.matrix(tuple(names)).T
