"""Responses that come as columns: expressions, and two-valued text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstat.data.coding import learn_coding
from jaxstat.data.columns import MISSING_MARKS, Column
from jaxstat.data.formula import Side
from jaxstat.data.frames import Frame
from jaxstat.errors import DataError


def formula_response(side: Side, frame: Frame, scope: Mapping[str, Any]) -> Column:
    if side.plain:
        return frame[side.plain[0]]
    name = str(side.terms)
    _, values = learn_coding(side, frame, scope, None)
    if values.shape[1] != 1:
        raise DataError(f"the response '{name}' must be one column of numbers, but makes {values.shape[1]}")
    return Column(name, values[:, 0], np.isnan(values[:, 0]))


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
