"""Responses that come as columns: expressions, and two-valued text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxstat.data.columns import MISSING_MARKS, Column
from jaxstat.data.formula import Side
from jaxstat.data.frames import Frame
from jaxstat.data.inputs import Labels
from jaxstat.data.rows_in_use import Sample, evaluate_side, refuse_undefined
from jaxstat.errors import DataError


def formula_response(
    side: Side, frame: Frame, scope: Mapping[str, Any], sample: Sample | None = None, provisional: bool = False
) -> Column:
    """An expression learns from the `sample`'s rows, and must be defined in them.

    While the sample is `provisional`, an undefined number is infinite instead, so that its row is not dropped.
    """
    if side.plain:
        return frame[side.plain[0]]
    if len(side.variables) != 1:
        raise DataError("each response left of '~' must be a column, or an expression that makes one")
    sample = sample or Sample(np.ones(len(frame), bool))
    found = evaluate_side(side, frame, side.context_in(frame, scope), sample)
    ((name, values),) = found.values.items()
    if values.is_factor or not provisional:
        refuse_undefined(found)
    if len(values.columns) != 1:
        raise DataError(f"the response '{name}' must be one column of numbers, but makes {len(values.columns)}")
    if values.is_factor:
        return Column(name, pd.Categorical.from_codes(values.columns[0], values.found), values.missing)
    if provisional and values.undefined.any():
        return Column(name, np.where(values.undefined, np.inf, values.columns[0]), values.missing & ~values.undefined)
    return Column(name, values.columns[0] == 1 if values.kind == "b" else values.columns[0], values.missing)


def read_responses(columns: list[Column], binary: bool) -> tuple[np.ndarray, Labels]:
    """`(n,)` numbers for one column, and else `(B, n)`. `binary` allows two-valued text."""
    if not columns:
        raise DataError("y is a frame with no columns")
    values, levels = zip(*(_response_numbers(column, binary) for column in columns), strict=True)
    names = tuple(column.name for column in columns)
    events = tuple((name, str(pair[1])) for name, pair in zip(names, levels, strict=True) if pair)
    classes, *others = map(_own_classes, columns, levels) if binary else [()]
    labels = Labels((), False, events=events, levels=classes if all(other == classes for other in others) else ())
    if len(columns) == 1:
        return values[0], labels._replace(response=names[0])
    return np.stack(values), labels._replace(members=names)


def _own_classes(column: Column, levels: tuple) -> tuple:
    """A binomial response's two values as the caller has them; empty if they are plain numbers."""
    if column.values.dtype.kind == "b":
        return False, True
    originals = dict(column.originals)
    return tuple(originals.get(level, level) for level in levels or (0, 1)) if levels or originals else ()


def _response_numbers(column: Column, binary: bool) -> tuple[np.ndarray, tuple]:
    """The response as numbers and, if it was two-valued text, the values that count as 0 and as 1."""
    if not (binary and column.is_categorical):
        return column.numbers(), ()
    levels = column.values.remove_unused_categories().categories
    if len(levels) == 1 and len(column.values.categories) == 2:
        levels = column.values.categories
    for mark in MISSING_MARKS.intersection(levels) - {"None"}:
        raise DataError(f"the response '{column.name}' has the value {mark!r}; make it a missing value when reading")
    if len(levels) != 2:
        column.refuse_numbers_as_text()
        shown = ", ".join(map(repr, levels[:5]))
        raise DataError(f"the binomial response '{column.name}' must have two values, but has {len(levels)} ({shown})")
    return np.where(column.missing, np.nan, np.asarray(column.values == levels[1], np.float64)), tuple(levels.tolist())
