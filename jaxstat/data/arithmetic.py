"""Operations on a formula's operands in which integers cannot wrap and a missing value decides nothing."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxstat.data.operands import (
    EXACT_IN_FLOAT,
    as_floats,
    as_integers,
    blanked,
    is_whole,
    kind_of,
    retyped,
    spelt_as_in,
)

REFUSALS = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)
"""How a function turns down the type of its arguments, or a missing value among them."""

ROUNDING = 1e-9
"""The relative difference within which two evaluations of a term agree."""

_FITS_INT64 = 0.999 * 2.0**63
"""With room for the rounding of the float that is compared with it."""
_BITWISE = (operator.and_, operator.or_)


def calculate(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Whole numbers stay integers as long as they fit in 64 bits. Booleans add up as numbers."""
    kinds = {kind_of(left), kind_of(right)}
    if operation is operator.mul and "O" in kinds:
        raise TypeError("text and categories cannot be multiplied")
    if operation in _BITWISE or kinds == {""}:
        return operation(left, right)
    if operation in (operator.lshift, operator.rshift):
        shift = operator.mul if operation is operator.lshift else operator.floordiv
        return calculate(shift, left, calculate(operator.pow, 2, right))
    if _cannot_wrap(operation, left, right):
        return operation(left, right)
    result = operation(as_floats(left), as_floats(right))
    if operation is operator.truediv or not (_is_integer(left) and _is_integer(right)):
        return result
    numbers = np.asarray(result)
    sizes = [np.nanmax(np.abs(np.asarray(as_floats(side), float)), initial=0) for side in (left, right, result)]
    if max(sizes) >= _FITS_INT64 or not is_whole(numbers % 1):
        return result
    if max(sizes) >= EXACT_IN_FLOAT:
        return operation(*(side.astype(_integer_type(side)) if kind_of(side) else side for side in (left, right)))
    if isinstance(result, pd.Series):
        return as_integers(numbers).set_axis(result.index)
    return result if np.isnan(numbers).any() else result.astype(np.int64)


def _cannot_wrap(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> bool:
    """A quick bound, for the usual case of small integers without gaps."""
    if not all(type(side) is int or getattr(side, "dtype", None) == np.int64 for side in (left, right)):
        return False
    first, second = (
        max(-float(np.min(side, initial=0)), float(np.max(side, initial=0))) for side in map(np.asarray, (left, right))
    )
    if operation is operator.pow:
        return type(right) is int and right >= 0 and bool(np.float64(first) ** second < _FITS_INT64)
    return operation in (operator.add, operator.sub, operator.mul) and (first + 1) * (second + 1) < _FITS_INT64


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or kind_of(value) in ("b", "i", "u")


def _integer_type(values: Any) -> Any:
    return np.int64 if isinstance(values.dtype, np.dtype) else "Int64"


def call_without_wrapping(call: Callable[[Callable[[Any], Any] | None], Any]) -> Any:
    """The result of a function of integers, whose own arithmetic is out of sight.

    `call(convert)` calls it with its integers converted. Its result on integers stands if floats give the same. If
    they do not, either the integers wrapped or the floats rounded, and Python's unbounded integers decide.
    """
    try:
        rounded = call(as_floats)
    except REFUSALS:
        return call(None)
    try:
        exact = call(None)
        if not kind_of(rounded):
            return rounded if isinstance(rounded, (pd.api.typing.SeriesGroupBy, pd.DataFrame, dict)) else exact
        if same_values(exact, rounded, 0):
            return exact
        if kind_of(rounded) == "f" and np.isinf(rounded).any():
            return rounded
        return call(as_objects)
    except REFUSALS:
        return rounded


def as_objects(values: Any) -> Any:
    objects = values.astype(object)
    return objects.where(values.notna(), np.nan) if isinstance(values, pd.Series) else objects


def same_values(first: Any, second: Any, tolerance: float) -> bool:
    first, second = np.asarray(as_floats(first)), np.asarray(as_floats(second))
    if first.shape != second.shape:
        return False
    if first.dtype.kind == second.dtype.kind == "f":
        if np.array_equal(first, second):
            return True
        rounding = tolerance * 1e-3 * np.abs(first).max(initial=0, where=np.isfinite(first))
        return bool(np.allclose(first, second, tolerance, rounding, equal_nan=True))
    present = ~pd.isna(first)
    return np.array_equal(present, ~pd.isna(second)) and np.array_equal(first[present], second[present])


def compare(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Unordered categories are compared as their labels, as text is."""
    if isinstance(left, str) or isinstance(right, str):
        left, right = (spelt_as_in(right, left), right) if isinstance(left, str) else (left, spelt_as_in(left, right))
    left, right = (as_objects(side) if _is_unordered(side) else side for side in (left, right))
    return operation(left, right)


def _is_unordered(values: Any) -> bool:
    return isinstance(getattr(values, "dtype", None), pd.CategoricalDtype) and not values.dtype.ordered


def select(conditions: list, choices: list, default: Any = 0) -> Any:
    """`np.select`, but missing where the choice rests on a condition that is."""
    undecided: Any = np.True_
    unknown: Any = np.False_
    certain = []
    for condition in conditions:
        holds, missing = _decided(condition)
        unknown = unknown | (undecided & missing)
        undecided = undecided & ~holds
        certain.append(holds)
    if len(conditions) != len(choices):
        raise ValueError("np.select needs a choice for each condition")
    chosen = _as_branch(default)
    for holds, choice in zip(certain[::-1], choices[::-1], strict=True):
        chosen = np.where(holds, _as_branch(choice), chosen)
    if chosen.ndim != 1:
        return chosen
    return blanked(retyped(chosen), np.broadcast_to(unknown, chosen.shape))


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return select([condition], [if_true], if_false)


def replace_where(method: Callable[..., Any], cond: Any, *args: Any, **options: Any) -> Any:
    """A series's `where` or `mask`, but missing where the condition is."""
    holds, missing = _decided(cond)
    return blanked(method(holds, *args, **options), missing)


def _decided(condition: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where it holds, and where it is missing."""
    numbers = np.asarray(as_floats(condition), np.float64)
    return np.abs(numbers) > 0, np.isnan(numbers)


def _as_branch(values: Any) -> Any:
    if isinstance(values, str):
        return np.array(values, object)
    if kind_of(values) in ("b", "i") and not isinstance(values.dtype, np.dtype):
        return as_objects(values)
    return as_floats(values) if kind_of(values) == "f" else values
