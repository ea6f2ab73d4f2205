"""Parsing a formula, and finding the columns and the caller's names that it uses."""

import builtins
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor

from jaxstat.data.expansion import PARSER
from jaxstat.data.expressions import read_expression
from jaxstat.data.frames import Frame
from jaxstat.data.transforms import NAMESPACES, TRANSFORMS, is_built_in
from jaxstat.errors import DataError
from jaxstat.snapshots import imported, snapshot

_ENCLOSED = re.compile(r"`[^`]*`|(?<=[\w\]])\([^()]*\)|\{[^{}]*\}")
_COLOUR = re.compile("\x1b\\[[0-9;]*m")
_HINTS = {"offset": "; pass it as offset=", "cbind": "; write the successes left of '~', and pass trials="}
_SETTINGS = (int, float, str, list, tuple, dict, set, np.ndarray, np.generic, FunctionType)


class Variable(NamedTuple):
    """A column, or a Python expression, that is a term or a factor of one."""

    name: str
    code: str | None
    """None for a column."""


class Term(NamedTuple):
    name: str
    variables: tuple[str, ...]
    scale: float = 1
    """The 2 of `2:x`."""


class Side(NamedTuple):
    """One side of a formula."""

    terms: tuple[Term, ...]
    """All but the intercept."""
    variables: tuple[Variable, ...]
    intercept: bool
    lookups: tuple[str, ...]
    """Names that stand alone as variables. They must be columns."""
    values: tuple[str, ...]
    """Names read inside Python expressions: columns, or the caller's variables."""
    plain: tuple[str, ...] | None
    """The columns, if every term is just one of them."""

    @classmethod
    def of(cls, terms: Sequence[Term], variables: Iterable[Variable], intercept: bool) -> "Side":
        """`variables` may have some that the terms do not use."""
        known = {variable.name: variable for variable in variables}
        used = tuple(dict.fromkeys(known[name] for term in terms for name in term.variables))
        lookups = tuple(variable.name for variable in used if variable.code is None)
        values = (name for variable in used if variable.code for name in read_expression(variable.code).values)
        is_plain = len(lookups) == len(used) and all(len(term.variables) == 1 == term.scale for term in terms)
        return cls(tuple(terms), used, intercept, lookups, tuple(dict.fromkeys(values)), lookups if is_plain else None)

    def columns_in(self, frame: Frame) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.lookups, *(name for name in self.values if name in frame)]))

    def context_in(self, frame: Frame, scope: Mapping[str, Any]) -> dict[str, Any]:
        """Private copies of what it takes from the caller's scope."""
        taken: dict[str, Any] = {}
        for expression in (read_expression(variable.code) for variable in self.variables if variable.code):
            for name in expression.functions:
                if callable(function := imported(scope.get(name))):
                    taken[name] = function
                elif name not in TRANSFORMS and not hasattr(builtins, name):
                    fault = "is not a function" if name in scope else "is not defined"
                    raise DataError(f"the formula calls '{name}', which {fault}{_HINTS.get(name, '')}")
            for name in (name for name in expression.values if name not in frame):
                if name in scope:
                    taken[name] = _constant(name, imported(scope[name]), frame)
                elif name not in TRANSFORMS and not hasattr(builtins, name):
                    raise frame.absence(name)
            for name, attribute in expression.attributes:
                # A module or a class is not copied, so what is read from it must be.
                path = f"{name}.{attribute}"
                owner = None if name in frame or name in NAMESPACES else imported(scope.get(name))
                if isinstance(owner, (ModuleType, type)) and isinstance(getattr(owner, attribute, None), _SETTINGS):
                    taken[path] = _constant(path, scope.get(path, getattr(owner, attribute)), frame)
        return snapshot({name: value for name, value in taken.items() if not is_built_in(name, value)})


def _constant(name: str, value: Any, frame: Frame) -> Any:
    shape = (len(value),) if isinstance(value, (list, tuple, range)) else getattr(value, "shape", None)
    if isinstance(shape, tuple) and shape[:1] == (len(frame),):
        raise DataError(f"{frame.absence(name)} A variable with a value for each row belongs in the data")
    return value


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
        context = {"__formulaic_variables_available__": list(available)}
        parsed: Any = Formula.from_spec(formula, parser=PARSER, context=context)
    except (FormulaicError, SyntaxError) as error:
        raise DataError(f"the formula {formula!r} cannot be read: {_COLOUR.sub('', str(error))}") from error
    left, right = (getattr(parsed, "lhs", SimpleFormula([])), getattr(parsed, "rhs", parsed))
    if not (isinstance(left, SimpleFormula) and isinstance(right, SimpleFormula)):
        raise DataError(f"the formula {formula!r} has several parts; '|' is not supported")
    return tuple(side_of([term]) for term in left), side_of(right)


def side_of(parsed: Iterable[Any]) -> Side:
    """From formulaic's terms."""
    terms, variables, intercept = [], [], False
    for term in parsed:
        constants = [factor for factor in term.factors if factor.eval_method is Factor.EvalMethod.LITERAL]
        own = [
            Variable(factor.expr, factor.expr if factor.eval_method is Factor.EvalMethod.PYTHON else None)
            for factor in term.factors
            if factor not in constants
        ]
        if own:
            scale = math.prod(float(factor.expr) for factor in constants)
            terms.append(Term(str(term), tuple(variable.name for variable in own), scale))
        variables += own
        intercept |= not own
    return Side.of(terms, variables, intercept)
