"""A function or a method that a formula names, as a `Call` that is ready to perform."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from formulaic import FactorValues

from jaxstat.data import arithmetic, vocabulary
from jaxstat.data.calls import Call, Rows
from jaxstat.data.operands import as_floats, kind_of, spelt_as_in
from jaxstat.data.transforms import exp10, in_days, lag


def function_call(function: Any, args: list[Any], options: dict[str, Any], from_rows: list[bool]) -> Call:
    name, inputs = getattr(function, "__name__", ""), [*args, *options.values()]
    given = _functions_among(inputs)
    words = vocabulary.words_of_call(options, [function, *given])
    if function is np.log or function is np.log2 or function is np.log10:
        inputs = list(map(in_days, inputs))
    if function is np.isin and isinstance(inputs[-1], (list, tuple)) and len(inputs) == 2:
        inputs[1] = spelt_as_in(*inputs)
    if isinstance(function, np.ufunc) or function is getattr(jnp, name, None):
        words.add(vocabulary.UFUNC)
    if isinstance(function, np.ufunc) and not name.startswith(("logical", "bitwise", "invert")):
        takes_integers = any(types.startswith("l") for types in function.types)
        inputs = list(map(_counted if takes_integers else as_floats, inputs))
    is_known = isinstance(function, np.ufunc) or any(function is known for known in (abs, exp10, lag))
    return Call(name, _by_position(function, len(args), options), inputs, from_rows, words, not is_known)


def method_call(
    owner: Any, path: tuple[str, ...], args: list[Any], options: dict[str, Any], from_rows: list[bool], rows: Rows
) -> Call:
    name, inputs = path[-1], [owner, *args, *options.values()]
    given = _functions_among(inputs[1:])
    words = vocabulary.words_of_call(options, given) | set(path)
    if name in vocabulary.TAKING_NAMES:
        words.update(arg for arg in args if isinstance(arg, str))
    chooses = name in ("map", "replace", "where", "mask") and len(path) == 1 and not given
    if chooses or (name == "isin" and _lists_missing(*args, **options)):
        words.add(vocabulary.KEEPS_GAPS)
    if name in vocabulary.ADDING:
        inputs = list(map(_counted, inputs))

    def method(owner: Any, /, *args: Any, **options: Any) -> Any:
        return _call_method(owner, path, rows, *args, **options)

    function = _by_position(method, len(args) + 1, options)
    keeps_groups = isinstance(owner, pd.Series) and name in vocabulary.GROUPED_IN_PANDAS
    return Call(name, function, inputs, [True, *from_rows], words, bool(given), keeps_groups)


def _by_position(function: Callable[..., Any], count: int, keywords: Iterable[str]) -> Callable[..., Any]:
    """Takes the keywords' values after the `count` others."""
    return lambda *inputs: function(*inputs[:count], **dict(zip(keywords, inputs[count:], strict=True)))


def _functions_among(values: list[Any]) -> list[Any]:
    return [value for value in values if callable(value) and not isinstance(value, (type, FactorValues))]


def _counted(values: Any) -> Any:
    """Booleans would add up to at most 1."""
    return values * 1 if kind_of(values) == "b" else values


def _call_method(owner: Any, path: tuple[str, ...], rows: Rows, /, *args: Any, **options: Any) -> Any:
    """`path` is such as `("shift",)` or `("str", "upper")`."""
    name = path[0]
    if not isinstance(owner, pd.Series):
        return reduce(getattr, path, owner)(*args, **options)
    if args and (name == "map" or (name in ("isin", "eq", "ne", "replace") and not isinstance(args[0], pd.Series))):
        args = (args[0] if options.get("regex") else spelt_as_in(owner, args[0]), *args[1:])
    if name in ("fillna", "where", "mask") and isinstance(owner.dtype, pd.CategoricalDtype):
        # As text would, a categorical takes a new label for its missing values.
        labels = [value for value in (*args, *options.values()) if np.isscalar(value) and pd.notna(value)]
        owner = owner.cat.add_categories([label for label in labels if label not in owner.dtype.categories])
    if name in ("where", "mask") and not callable(args[0] if args else options.get("cond")):
        return arithmetic.replace_where(getattr(owner, name), *args, **options)
    if name == "isin" and _lists_missing(*args, **options):
        return owner.isin(*args, **options) | owner.isna()
    if rows.groups is not None and rows.fit(owner):
        if name in vocabulary.GROUPED_IN_PANDAS:
            owner = owner.groupby(rows.groups)
        elif name == "groupby" and args:
            keys = args[0] if isinstance(args[0], list) else [args[0]]
            args = ([rows.groups, *keys], *args[1:])
    return reduce(getattr, path, owner)(*args, **options)


def _lists_missing(values: Any) -> bool:
    return isinstance(values, (list, tuple, set)) and any(pd.isna(value) is True for value in values)
