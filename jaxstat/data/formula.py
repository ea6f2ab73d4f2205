"""Parsing a formula, and finding the columns and the caller's names that it uses."""

import builtins
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS

from jaxstat.data.expressions import read_expression
from jaxstat.data.frames import Frame
from jaxstat.errors import DataError

_ENCLOSED = re.compile(r"`[^`]*`|(?<=[\w\]])\([^()]*\)|\{[^{}]*\}")
_COLOUR = re.compile("\x1b\\[[0-9;]*m")
_HINTS = {"offset": "; pass it as offset=", "cbind": "; write the successes left of '~', and pass trials="}


class Side(NamedTuple):
    """One side of a formula."""

    terms: SimpleFormula
    lookups: tuple[str, ...]
    """Names that stand alone as factors. They must be columns."""
    values: tuple[str, ...]
    """Names read inside Python expressions: columns, or the caller's variables."""
    functions: tuple[str, ...]
    plain: tuple[str, ...] | None
    """The columns, if every term but the intercept is just one of them."""
    intercept: bool

    def resolve(self, frame: Frame, scope: Mapping[str, Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
        """The columns that are used, and what is taken from the caller's scope."""
        columns = dict.fromkeys([*self.lookups, *(name for name in self.values if name in frame)])
        context = {}
        for name in (*self.functions, *(name for name in self.values if name not in frame)):
            # A variable that happens to be called `scale` or `C` must not hide the transform.
            if name in TRANSFORMS:
                continue
            if name in scope:
                context[name] = scope[name]
                if hasattr(scope[name], "__len__") and np.shape(scope[name])[:1] == (len(frame),):
                    raise DataError(f"{frame.absence(name)} A variable with a value for each row belongs in the data")
            elif name in self.functions and not hasattr(builtins, name):
                raise DataError(f"the formula calls '{name}', which is not defined{_HINTS.get(name, '')}")
            elif not hasattr(builtins, name):
                raise frame.absence(name)
        return tuple(columns), context


def parse(formula: str, available: list[str]) -> tuple[tuple[Side, ...], Side]:
    """The responses and the right-hand side. A `.` stands for the `available` columns that are not responses."""
    return _parse(formula, tuple(available) if "." in formula else ())


@lru_cache(maxsize=256)
def _parse(formula: str, available: tuple[str, ...]) -> tuple[tuple[Side, ...], Side]:
    bare = formula.partition("~")[0] * ("~" in formula)
    while (shorter := _ENCLOSED.sub("", bare)) != bare:
        bare = shorter
    if set(bare) & set("-*/:^"):
        raise DataError(
            f"left of '~' in {formula!r}, arithmetic must be inside I(...); '+' separates several responses"
        )
    if "`1`" in formula or ("1" in available and re.search(r"(?<![\w.)`])\.(?![\w.])", formula)):
        raise DataError("a column named '1' would be read as the intercept; rename it, or write Q('1')")
    try:
        parsed: Any = Formula.from_spec(formula, context={"__formulaic_variables_available__": list(available)})
    except (FormulaicError, SyntaxError) as error:
        raise DataError(f"the formula {formula!r} cannot be read: {_COLOUR.sub('', str(error))}") from error
    left, right = (getattr(parsed, "lhs", SimpleFormula([])), getattr(parsed, "rhs", parsed))
    if not (isinstance(left, SimpleFormula) and isinstance(right, SimpleFormula)):
        raise DataError(f"the formula {formula!r} has several parts; '|' is not supported")
    return tuple(side_of(SimpleFormula([term])) for term in left), side_of(right)


def side_of(terms: SimpleFormula) -> Side:
    lookups = []
    values: list[str] = []
    functions: list[str] = []
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            lookups.append(factor.expr)
        elif factor.eval_method is Factor.EvalMethod.PYTHON:
            expression = read_expression(factor.expr)
            values += expression.values
            functions += expression.functions
    others = [term for term in terms if str(term) != "1" or term.degree]
    simple = all(len(term.factors) == 1 and term.factors[0].expr in lookups for term in others)
    plain = tuple(term.factors[0].expr for term in others) if simple else None
    return Side(terms, tuple(lookups), tuple(values), tuple(functions), plain, len(others) < len(terms))
