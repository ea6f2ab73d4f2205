"""What a call in a formula does with missing values and with other rows, judged by the names that it uses."""

import dis
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

_LIBRARIES = frozenset({"numpy", "pandas", "scipy", "jax", "formulaic", "sklearn", "statsmodels", "jaxstat"})
_EMPTY_CELL = CellType()

_ABOUT_MISSING = re.compile(
    r"(is|not)_?(na|nan|nat|null)|isfinite|na|nat|nan(?!me(di)?an|std|var|percentile|quantile).*|na_.*|fm(ax|in)"
    r"|combine_first|[bf]?fill(na|_.*)?|.*(impute|missing).*",
    re.I,
)
WINDOWS = frozenset({"rolling", "expanding", "ewm"})
GROUPED_IN_PANDAS = frozenset(
    {"shift", "diff", "pct_change", "cumsum", "cumprod", "cummax", "cummin", "ffill", "bfill", *WINDOWS}
)
_IN_SEQUENCE = GROUPED_IN_PANDAS | {
    *("lag", "cumcount", "interpolate", "nancumsum", "nancumprod", "cumulative_sum", "accumulate"),
    *("roll", "ediff1d", "gradient", "convolve", "lfilter"),
}
COMPARING = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "between", "isin", "cut", "replace", "map"})
"""These take their operands as they are, since a wider type could change which values are equal."""
WITHOUT_ARITHMETIC = COMPARING | {
    *("astype", "isna", "notna", "isnull", "notnull", "fillna", "where", "mask", "clip"),
    *("lag", "shift", "ffill", "bfill", "select", "to_numpy", "copy"),
}
"""Integers are safe in these, unless they are given a function."""
ADDING = frozenset({"add", "sub", "mul", "radd", "rsub", "rmul", "diff", "cumsum", "pow"})
TAKING_NAMES = frozenset({"transform", "apply", "agg", "aggregate"})
"""These may be given the name of a method."""

UFUNC = "<ufunc>"
KEEPS_GAPS = "<keeps missing values>"
"""Said of a call whose value at a missing one is either missing too, or asked for."""
CALLERS = "<the caller's code>"
POWER_OR_QUOTIENT = "<** or />"
FALLS_THROUGH = "<falls through>"
"""A missing value fails every comparison, and so lands in a branch that was not meant for it. Its code is -1."""
_FALLING_THROUGH = re.compile(r"lt|le|gt|ge|eq|ne|less|greater|.*equal|isclose|between|isin|codes|factorize")

ARITHMETIC = frozenset({UFUNC, "div", "divide", "truediv", "floordiv", "rdiv", "rtruediv", "mod", "pow", "rpow"})
"""NaN from these is undefined, though they raise no floating-point error."""
_ROW_BY_ROW = (WITHOUT_ARITHMETIC | ADDING | ARITHMETIC | {"abs", "round", "exp10", "str", "dt"}) - {"astype"}


def reads_one_row(words: set[str]) -> bool:
    """Whether a call of a known function surely does."""
    return not (_ROW_BY_ROW.isdisjoint(words) or runs_in_sequence(words) or words & {"cat", "get_dummies"})


def handles_missing(words: Iterable[str]) -> bool:
    """Whether it fills or flags missing values. Any other call's value at one, such as `False`, is an accident."""
    return any(map(_ABOUT_MISSING.fullmatch, words))


def runs_in_sequence(words: Iterable[str]) -> bool:
    """Whether it reads the rows before or after each row."""
    return not _IN_SEQUENCE.isdisjoint(words)


def words_of_call(keywords: Iterable[str], functions: list[Any]) -> set[str]:
    """`functions` are those that it runs. Of its keywords, only such as `fill_value` tell anything."""
    return set(filter(_ABOUT_MISSING.fullmatch, keywords)).union(*map(words_of, functions))


def words_of(function: Any, seen: set[int] | None = None) -> set[str]:
    """Its name or, if the caller wrote it, the words in its code and in the functions that it uses."""
    seen = set() if seen is None else seen
    if id(function) in seen or not callable(function):
        return set()
    seen.add(id(function))
    if isinstance(function, partial):
        return words_of(function.func, seen) | set(function.keywords)
    words = {getattr(function, "__name__", "")}
    if isinstance(function, MethodType):
        return words | words_of(function.__func__, seen)
    if not isinstance(function, FunctionType):
        inner = getattr(function, "pyfunc", None) or getattr(function, "__wrapped__", type(function).__call__)
        return words | words_of(inner, seen) if isinstance(inner, FunctionType) else words
    if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
        return words
    names = words_in_code(function.__code__)
    words = set()  # What the caller has called it tells nothing.
    closure = (cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY_CELL)
    for used in (*map(function.__globals__.get, names), *closure):
        words |= words_of(used, seen)
    return words.union(names)


@lru_cache(maxsize=1024)
def words_in_code(code: CodeType) -> frozenset[str]:
    words = {CALLERS, *_operators_in(code), *(name.removesuffix("()") for name in code.co_names)}
    if any(map(_FALLING_THROUGH.fullmatch, code.co_names)):
        words.add(FALLS_THROUGH)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= words_in_code(constant)
        elif isinstance(constant, tuple):  # The names of a call's keywords
            words |= {"fill_value", "na"}.intersection(word for word in constant if isinstance(word, str))
    return frozenset(words)


def _operators_in(code: CodeType) -> Iterator[str]:
    loaded: tuple[Any, ...] = ()
    for step in dis.get_instructions(code):
        if step.opname == "BINARY_OP" and step.argrepr.rstrip("=") in ("**", "/"):
            yield POWER_OR_QUOTIENT
        elif step.opname == "COMPARE_OP" and len(loaded) > 1 and loaded[-1] == loaded[-2]:
            yield "isna"  # `x != x`
        elif step.opname in ("COMPARE_OP", "CONTAINS_OP"):
            yield FALLS_THROUGH
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # One step may load two.
        loaded = (*loaded, *names) if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")) else ()
