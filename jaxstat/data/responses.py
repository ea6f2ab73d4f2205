"""Responses that come as columns: expressions, and two-valued text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxstat.data.columns import MISSING_MARKS, Column
from jaxstat.data.formula import Side
from jaxstat.data.frames import Frame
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
    numbers = np.where(values.undefined, np.inf, values.columns[0]) if provisional else values.columns[0]
    return Column(name, numbers, np.isnan(numbers))


def response_numbers(column: Column, binary: bool) -> tuple[np.ndarray, tuple]:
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
