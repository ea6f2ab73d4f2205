"""Evaluating one expression of a formula on all the rows as they were supplied.

The value is pandas's, with three differences. Integers cannot wrap. What is computed from a missing value is missing,
as in R and Polars, unless the call is one that fills or flags it. And lags stay within their groups.
"""

import ast
import builtins
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstat.data import arithmetic, probes, vocabulary
from jaxstat.data.callees import function_call, method_call
from jaxstat.data.calls import Call, Rows, perform, tidy
from jaxstat.data.expressions import compiled, names_in, read_expression, source_of
from jaxstat.data.operands import blanked, is_whole, kind_of
from jaxstat.data.transforms import NAMESPACES, TRANSFORMS, CallersLearner, Learner, State, hashed, lag
from jaxstat.errors import DataError

_ARITHMETIC = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.LShift: operator.lshift, ast.RShift: operator.rshift},
}
_COMPARISONS = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt},
    **{ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_ACCESSORS = ("str", "dt", "cat")
_JOINING = frozenset({"r_", "append", "concatenate", "concat", "hstack", "insert", "pad"})
"""A lag is written by hand with these, out of pieces that have too few rows to be evaluated by themselves."""
_MOST_REPEATED = 10**7
"""Rows that `freq` may expand to for a summary. Beyond that, or if it is fractional, each row counts once."""
IN_SEQUENCE = " #in sequence"
"""Ends the key of a call that the fit found to read its rows in order. It learns nothing else."""


class Setting(NamedTuple):
    """What all of a formula's expressions are evaluated with."""

    length: int
    context: Mapping[str, Any]
    learnt: dict[str, State]
    """By the code of the call that learnt it."""
    freq: np.ndarray | None = None
    """What each row counts for in learning; None once all is learnt."""
    groups: np.ndarray | None = None


class Evaluation:
    """Walks an expression's tree, and notes how its value came about."""

    def __init__(self, code: str, operands: Mapping[str, pd.Series], setting: Setting) -> None:
        self.expression, self.operands, self.setting = read_expression(code), operands, setting
        self.undefined = np.zeros(setting.length, bool)
        """Where arithmetic made NaN out of values that are present."""
        self.pools = False
        """Whether it reduces a column to a summary, which other rows would change."""
        self.in_sequence = False
        self.learns = False
        self.is_transparent = True
        """Whether every step is known to read one row."""
        self._rows = Rows(setting.length, setting.groups)
        self._in_options = False
        self._site, self._turn = "", 0

    def value(self) -> Any:
        return self._visit(self.expression.tree)

    def _visit(self, node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Attribute(ast.Name("np" | "pd"), name)) | ast.Subscript(
                ast.Attribute(ast.Name("np"), name)
            ) if name in _JOINING and self._reads_rows(node) and not self._in_options:
                return self._python(node)
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._named(name)
            case ast.List(items) | ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return (list if isinstance(node, ast.List) else tuple)(map(self._visit, items))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self._visit(part) for part in (lower, upper, step)))
            case ast.BinOp(left, op, right):
                sides = self._visit(left), self._visit(right)
                result = arithmetic.calculate(_ARITHMETIC[type(op)], *sides)
                self._note_undefined(result, sides)
                if isinstance(op, ast.MatMult) and self._reads_rows(node):
                    self._note_summary(result)
                return result
            case ast.UnaryOp(ast.USub(), inner):
                value = self._visit(inner)
                return arithmetic.calculate(operator.sub, 0, value) if kind_of(value) in ("b", "u") else -value
            case ast.UnaryOp(ast.Invert(), inner):
                return ~self._visit(inner)
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                return self._compare(_COMPARISONS[type(op)], left, right)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript(whole, index):
                return self._subscript(node, self._visit(whole), self._visit(index))
            case ast.Call(_, args, keywords) if all(k.arg for k in keywords) and ast.Starred not in map(type, args):
                return self._call(node)
        return self._python(node)

    def _named(self, name: str) -> Any:
        if name in self.operands:
            return self.operands[name]
        return self.setting.context[name] if name in self.setting.context else self._function(name)

    def _function(self, name: str) -> Any:
        own = self.setting.context.get(name)
        return own if callable(own) else TRANSFORMS[name] if name in TRANSFORMS else getattr(builtins, name)

    def _reads_rows(self, node: ast.expr) -> bool:
        return not names_in(node).isdisjoint(self.operands)

    def _note_undefined(self, result: Any, inputs: Any) -> None:
        outputs = list(result.values()) if isinstance(result, dict) else [result]
        if (lacking := self._rows.missing_in(outputs)).any():
            self.undefined |= lacking & ~self._rows.missing_in(inputs)

    def _note_summary(self, result: Any) -> None:
        if not (self._in_options or self._rows.fit(result)):
            self.pools |= np.isscalar(result) or isinstance(result, (np.ndarray, pd.Timestamp, pd.Timedelta))

    def _compare(self, operation: Callable[[Any, Any], Any], left: ast.expr, right: ast.expr) -> Any:
        sides = self._visit(left), self._visit(right)
        if source_of(left) == source_of(right) and self._rows.fit(sides[0]) and operation in (operator.eq, operator.ne):
            return operation(pd.isna(sides[0]), False)  # `x != x` flags a missing value.
        result = arithmetic.compare(operation, *sides)
        return blanked(result, self._rows.missing_in(sides)) if self._rows.fit(result) else result

    def _owner(self, node: ast.Attribute) -> tuple[Any, tuple[str, ...]]:
        """What has this attribute, and the path to it: `x` and `("str", "upper")` for `x.str.upper`."""
        match node.value:
            case ast.Name(name) if name in NAMESPACES and (name == "np" or name not in self.operands):
                return TRANSFORMS[name], (node.attr,)
            case ast.Name(name) if f"{name}.{node.attr}" in self.setting.context and name not in self.operands:
                return self.setting.context[f"{name}.{node.attr}"], ()
            case ast.Attribute(inner, accessor) if accessor in _ACCESSORS:
                return self._visit(inner), (accessor, node.attr)
        return self._visit(node.value), (node.attr,)

    def _attribute(self, node: ast.Attribute) -> Any:
        owner, path = self._owner(node)
        result = reduce(getattr, path, owner)
        if not (self._reads_rows(node) and self._rows.fit(owner)):
            return result
        self.is_transparent &= path[0] in ("dt", "values")
        if path[0] != "cat":
            self._note_summary(result)
        if len(path) == 1 or not self._rows.fit(result):
            return result
        return blanked(tidy(result, [owner], self._rows), self._rows.missing_in([owner]))

    def _subscript(self, node: ast.Subscript, whole: Any, index: Any) -> Any:
        if not self._reads_rows(node):
            return whole[index]
        self.is_transparent = False
        if self._reads_rows(node.value) or not self._rows.fit(index):
            self._note_summary(whole[index])
            return whole[index]
        return self._perform(node, Call("map", lambda at: np.asarray(whole[at]), [index], [True], set()))

    def _python(self, node: ast.expr) -> Any:
        """Syntax that the walk does not enter, such as a lambda, a dict or a comprehension."""
        names = {f"{name}()": self._remembering(self._function(name)) for name in self.expression.functions}
        names |= {name: self._named(name) for name in self.expression.values}
        columns = [name for name in sorted(names_in(node)) if name in self.operands]

        def run(*operands: Any) -> Any:
            result = eval(compiled(node), names | dict(zip(columns, operands, strict=True)))
            return list(result) if isinstance(node, ast.GeneratorExp) else result

        if isinstance(node, ast.Lambda) or not columns:
            self.is_transparent &= not columns
            return run(*map(names.get, columns))
        words = set(vocabulary.words_in_code(compiled(node))).difference(columns)
        words = words.union(*map(vocabulary.words_of, map(names.get, compiled(node).co_names)))
        inputs = [names[name] for name in columns]
        return self._perform(node, Call("", run, inputs, [True] * len(inputs), words, is_opaque=True))

    def _remembering(self, function: Any) -> Any:
        """A learner that is called out of the walk's sight keeps what it learns by the order of its calls."""
        if not isinstance(function, Learner):
            return function

        def learn(values: Any, *args: Any, **options: Any) -> Any:
            if not self._rows.fit(values):
                return function(values, *args, **options)
            self._turn += 1
            return self._learn(f"{self._site} #{self._turn}", function, values, args, options)

        return learn

    def _learn(self, key: str, learner: Learner, values: Any, args: Any, options: dict[str, Any]) -> Any:
        setting, self.learns = self.setting, True
        if setting.freq is None and key not in setting.learnt:
            raise DataError(f"'{key}' learnt nothing in the fit, so it cannot be applied to new rows")
        result = learner.apply(values, setting.freq, setting.learnt.setdefault(key, {}), args, options)
        inputs = list(values.values()) if isinstance(values, dict) else [values]
        if options.get("extrapolation") != "na":
            self._note_undefined(result, inputs)
        return result

    def _call(self, node: ast.Call) -> Any:
        function, owner, path = self._callee(node.func)
        if getattr(function, "__is_stateful_transform__", False):
            function, self.is_transparent = CallersLearner(function), False
        if isinstance(function, Learner) or function is TRANSFORMS["C"] or function is hashed:
            return self._transform(node, function)
        args = [self._remembering(self._visit(arg)) for arg in node.args]
        options = {str(keyword.arg): self._visit(keyword.value) for keyword in node.keywords}
        if function is TRANSFORMS["I"] or not self._reads_rows(node):
            return function(*args, **options)
        if function is np.select or (function is np.where and len(args) == 3):
            choose: Any = arithmetic.select if function is np.select else arithmetic.where
            return choose(*args, **options)
        from_rows = [self._reads_rows(part) for part in (*node.args, *(keyword.value for keyword in node.keywords))]
        if function is lag and args and isinstance(args[0], pd.Series):
            owner, path, args, options = args[0], ("shift",), [*args[1:], *options.values()], {}
            from_rows = from_rows[1:]
        if path:
            call = method_call(owner, path, args, options, from_rows, self._rows)
        else:
            call = function_call(function, args, options, from_rows)
        return self._perform(node, call)

    def _callee(self, node: ast.expr) -> tuple[Any, Any, tuple[str, ...]]:
        """A function; or, for a method of something made from the rows, its owner and the path to it."""
        if isinstance(node, ast.Name):
            return self._function(node.id), None, ()
        if not isinstance(node, ast.Attribute):
            return self._visit(node), None, ()
        owner, path = self._owner(node)
        if self._reads_rows(node) and owner is not np:
            return None, owner, path
        return reduce(getattr, path, owner), None, ()

    def _transform(self, node: ast.Call, function: Any) -> Any:
        """One that learns, or that declares a factor."""
        keywords = {str(keyword.arg): keyword.value for keyword in node.keywords}
        first, *others = node.args or [keywords.pop("data" if "data" in keywords else "x")]
        values = self._visit(first)
        read = self._learners_option if isinstance(function, Learner) else self._visit
        outer, self._in_options = self._in_options, True
        args, options = list(map(read, others)), {key: read(part) for key, part in keywords.items()}
        self._in_options = outer
        if isinstance(function, Learner) and self._reads_rows(first):
            return self._learn(source_of(node), function, values, args, options)
        return function(values, *args, **options)

    def _learners_option(self, node: ast.expr) -> Any:
        """A summary, such as knots at quantiles, is learnt with the rest: from the rows in use, `freq` times each."""
        value, freq = self._visit(node), self.setting.freq
        if freq is None or not self._reads_rows(node) or self._rows.fit(value):
            return value
        operands = {name: self.operands[name] for name in names_in(node) if name in self.operands}
        counts = np.where(self._rows.missing_in(operands.values()), 0, freq)
        if not (is_whole(counts) and counts.sum() <= max(_MOST_REPEATED, len(counts))):
            counts = counts > 0
        rows = np.repeat(np.arange(len(counts)), counts.astype(np.intp))
        if not len(rows) or (counts == 1).all():
            return value
        operands = {name: values.iloc[rows].reset_index(drop=True) for name, values in operands.items()}
        in_use = Evaluation(source_of(node), operands, Setting(len(rows), self.setting.context, self.setting.learnt))
        return in_use.value()

    def _perform(self, node: ast.expr, call: Call) -> Any:
        """It is missing where an operand is, unless the call sees to missing values or reads other rows."""
        site, function, rows = source_of(node), call.function, self._rows

        def from_the_start(*inputs: Any) -> Any:
            self._site, self._turn = site, 0
            return function(*inputs)

        call = call._replace(function=from_the_start)
        if site + IN_SEQUENCE in self.setting.learnt:
            call = call._replace(words=call.words | {"lag"})
        in_sequence, is_fit = vocabulary.runs_in_sequence(call.words), self.setting.freq is not None
        is_callers, sees_to_missing = vocabulary.CALLERS in call.words, vocabulary.handles_missing(call.words)
        missing = rows.missing_in(call.operands(rows))
        if in_sequence and is_fit and not sees_to_missing:
            # A lag would carry an undefined value to another row, where it would pass for a missing one.
            for row in np.flatnonzero(self.undefined & missing)[:1]:
                raise undefined_error(site, row)

        faults: list[str] = []
        with np.errstate(invalid="call", call=lambda kind, _: faults.append(kind)):
            result = perform(call, rows)
        if is_callers and is_fit and not in_sequence and probes.follows_row_order(call, rows, result):
            self.setting.learnt[site + IN_SEQUENCE] = {}
            return self._perform(node, call)
        self.in_sequence |= in_sequence
        self.is_transparent &= not call.is_opaque and vocabulary.reads_one_row(call.words)
        self._note_summary(result)

        is_arithmetic = not vocabulary.ARITHMETIC.isdisjoint(call.words)
        if (faults and call.is_opaque) if in_sequence else (faults or is_arithmetic):
            self._note_undefined(result, call.operands(rows))
        elif is_fit and vocabulary.POWER_OR_QUOTIENT in call.words and (rows.missing_in([result]) & ~missing).any():
            self.undefined |= probes.undefined_rows(call, rows)
        if in_sequence or sees_to_missing or not (missing.any() and rows.fit(result)):
            return result
        missing = call.lacking(rows)
        if is_callers and not faults and vocabulary.FALLS_THROUGH not in call.words:
            missing &= ~probes.filled_rows(call, rows, result, missing)
        return blanked(result, missing)


def undefined_error(name: str, row: int | np.integer) -> DataError:
    return DataError(
        f"'{name}' is undefined in row {row} (the logarithm or root of a negative number, 0 / 0, or a value outside "
        "a spline's bounds?). Mend or drop such rows"
    )
