"""Evaluating one expression of a formula on all the rows as they were supplied.

The value is pandas's, with three differences. Integers cannot wrap. What is computed from a missing value is missing,
as in R and Polars, unless the call is one that fills or flags it. And lags stay within their groups.
"""

import ast
import builtins
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues

from jaxstat.data import arithmetic, calls
from jaxstat.data.arithmetic import REFUSALS
from jaxstat.data.columns import days
from jaxstat.data.expressions import compiled, names_in, read_expression, source_of
from jaxstat.data.operands import as_floats, as_integers, blanked, is_whole, kind_of, retyped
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
_LOGARITHMS = ("log", "log2", "log10")
_BY_NAME = ("transform", "apply", "agg", "aggregate")
"""These take the name of a method."""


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
        self._in_options = False
        self._site, self._turn = "", 0

    def value(self) -> Any:
        return self._visit(self.expression.tree)

    def _visit(self, node: ast.expr) -> Any:
        match node:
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

    def _is_rows(self, value: Any) -> bool:
        is_array = isinstance(value, (pd.Series, pd.DataFrame, pd.Categorical, np.ndarray))
        return is_array and value.shape[:1] == (self.setting.length,)

    def _missing(self, values: Any) -> np.ndarray:
        """The rows that any of these lacks."""
        masks = (np.asarray(pd.isna(getattr(value, "__wrapped__", value))) for value in values if self._is_rows(value))
        rows = (mask if mask.ndim == 1 else mask.reshape(len(mask), -1).any(1) for mask in masks)
        return reduce(operator.or_, rows, np.zeros(self.setting.length, bool))

    def _note_undefined(self, result: Any, inputs: Any) -> None:
        outputs = list(result.values()) if isinstance(result, dict) else [result]
        if (lacking := self._missing(outputs)).any():
            self.undefined |= lacking & ~self._missing(inputs)

    def _note_summary(self, result: Any) -> None:
        if not (self._in_options or self._is_rows(result)):
            self.pools |= np.isscalar(result) or isinstance(result, (np.ndarray, pd.Timestamp, pd.Timedelta))

    def _compare(self, operation: Callable[[Any, Any], Any], left: ast.expr, right: ast.expr) -> Any:
        sides = self._visit(left), self._visit(right)
        if source_of(left) == source_of(right) and self._is_rows(sides[0]) and operation in (operator.eq, operator.ne):
            return operation(pd.isna(sides[0]), False)  # `x != x` flags a missing value.
        result = arithmetic.compare(operation, *sides)
        return blanked(result, self._missing(sides)) if self._is_rows(result) else result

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
        if not (self._reads_rows(node) and self._is_rows(owner)):
            return result
        self.is_transparent &= path[0] in ("dt", "values")
        if path[0] != "cat":
            self._note_summary(result)
        if len(path) == 1 or not self._is_rows(result):
            return result
        return blanked(self._tidy(result, [owner]), self._missing([owner]))

    def _subscript(self, node: ast.Subscript, whole: Any, index: Any) -> Any:
        if not self._reads_rows(node):
            return whole[index]
        self.is_transparent = False
        if self._reads_rows(node.value) or not self._is_rows(index):
            self._note_summary(whole[index])
            return whole[index]
        return self._apply(node, "isin", lambda at: np.asarray(whole[at]), [index], [True], set(), False)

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
        words = calls.words_in_code(compiled(node)).difference(columns)
        words = words.union(*map(calls.words_of, map(names.get, compiled(node).co_names)))
        return self._apply(node, "", run, [names[name] for name in columns], [True] * len(columns), words, True)

    def _remembering(self, function: Any) -> Any:
        """A learner that is called out of the walk's sight keeps what it learns by the order of its calls."""
        if not isinstance(function, Learner):
            return function

        def learn(values: Any, *args: Any, **options: Any) -> Any:
            if not self._is_rows(values):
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
        declares = function is TRANSFORMS["C"] or function is hashed
        if (declares or isinstance(function, Learner)) and node.args and self._reads_rows(node.args[0]):
            values = self._visit(node.args[0])
            # A summary among the options, such as knots at quantiles, is learnt with the rest.
            outer, self._in_options = self._in_options, True
            args, options = list(map(self._visit, node.args[1:])), self._keywords(node)
            self._in_options = outer
            if declares:
                return function(values, *args, **options)
            return self._learn(source_of(node), function, values, args, options)

        args, options = [self._remembering(self._visit(arg)) for arg in node.args], self._keywords(node)
        if function is TRANSFORMS["I"] or not self._reads_rows(node):
            return function(*args, **options)
        name = path[-1] if path else getattr(function, "__name__", "")
        given = [value for value in (*args, *options.values()) if callable(value) and not isinstance(value, type)]
        is_opaque = bool(given) or not (path or function is abs or function in (*TRANSFORMS.values(), *_NUMPY_CHOICES))
        is_opaque &= bool(given) or not isinstance(function, np.ufunc)
        words = self._words(node, name, given if path else [function, *given], args)
        nodes = [*node.args, *(keyword.value for keyword in node.keywords)]
        inputs = [owner, *args, *options.values()]
        are_rows = [bool(path), *map(self._reads_rows, nodes)]
        if isinstance(node.func, ast.Name) and name in _LOGARITHMS and kind_of(args[0]) in ("m", "M"):
            inputs[1] = days(args[0])
        if function is np.select or (function is np.where and len(args) == 3):
            return self._tidy(_NUMPY_CHOICES[function](*args, **options), list(self._rows_in(inputs, are_rows)))
        if function is lag and isinstance(args[0], pd.Series):
            inputs, are_rows, path = [args[0], *args[1:], *options.values()], are_rows[1:], ("shift",)
            options = {}

        def run(owner: Any, *values: Any) -> Any:
            split = len(values) - len(options)
            args, keywords = values[:split], dict(zip(options, values[split:], strict=True))
            return self._method(owner, path, args, keywords) if path else function(*args, **keywords)

        is_ufunc = isinstance(function, np.ufunc)
        if (is_ufunc and not name.startswith(("logical", "bitwise", "invert"))) or name in calls.ADDING:
            inputs = [value * 1 if kind_of(value) == "b" else value for value in inputs]
        if is_ufunc and not any(types.startswith("l") for types in function.types):
            inputs = list(map(as_floats, inputs))
        if not is_opaque and (is_ufunc or name in calls.ROW_BY_ROW or path[:1] in (("str",), ("dt",))):
            transparent = self.is_transparent
        else:
            transparent = False
        result = self._apply(node, name, run, inputs, are_rows, words, is_opaque, bool(path))
        self.is_transparent = transparent
        return result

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

    def _keywords(self, node: ast.Call) -> dict[str, Any]:
        return {str(keyword.arg): self._visit(keyword.value) for keyword in node.keywords}

    def _words(self, node: ast.Call, name: str, functions: list[Any], args: list[Any]) -> set[str]:
        words = {name}.union(*map(calls.words_of, functions))
        words.update(str(keyword.arg) for keyword in node.keywords if calls.handles_missing([str(keyword.arg)]))
        if name in _BY_NAME:
            words.update(arg for arg in args if isinstance(arg, str))
        looks_up = name in ("map", "replace") and not functions
        if looks_up or (name == "isin" and np.ndim(args[:1]) == 2 and pd.isna(list(args[0])).any()):
            words.add("fillna")  # These keep a missing value, unless it is among their keys.
        return words

    def _method(self, owner: Any, path: tuple[str, ...], args: Any, options: dict[str, Any]) -> Any:
        name, groups = path[-1], self.setting.groups
        if isinstance(owner, pd.Series) and len(path) == 1:
            if name in ("fillna", "where", "mask") and isinstance(owner.dtype, pd.CategoricalDtype):
                labels = [value for value in (*args, *options.values()) if np.isscalar(value) and pd.notna(value)]
                owner = owner.cat.add_categories([label for label in labels if label not in owner.dtype.categories])
            if name in ("where", "mask") and args and not callable(args[0]):
                return arithmetic.replace_where(getattr(owner, name), *args, **options)
            if groups is not None and self._is_rows(owner):
                if name in calls.GROUPED_IN_PANDAS:
                    owner = owner.groupby(groups)
                elif name == "groupby" and args:
                    args = ([groups, *(args[0] if isinstance(args[0], list) else args[:1])], *args[1:])
        return reduce(getattr, path, owner)(*args, **options)

    def _rows_in(self, inputs: list[Any], are_rows: list[bool]) -> Iterator[Any]:
        for value, is_rows in zip(inputs, are_rows, strict=True):
            parts = value if isinstance(value, (list, tuple)) else [value]
            yield from (part for part in parts if is_rows and self._is_rows(part))

    def _apply(
        self,
        node: ast.expr,
        name: str,
        function: Callable[..., Any],
        inputs: list[Any],
        are_rows: list[bool],
        words: set[str],
        is_opaque: bool,
        is_method: bool = False,
    ) -> Any:
        """`function(*inputs)`. An opaque one runs code of the caller's, or of a library that is not known here."""
        rows = list(self._rows_in(inputs, are_rows))
        in_sequence = calls.runs_in_sequence(words)
        self.in_sequence |= in_sequence
        self.is_transparent = False
        if in_sequence and self.setting.freq is not None and not calls.handles_missing(words):
            self._refuse_to_spread(node, rows)
        faults: list[str] = []

        def converted(value: Any, convert: Callable[[Any], Any]) -> Any:
            if isinstance(value, (list, tuple)):
                return type(value)(converted(part, convert) for part in value)
            return convert(value) if self._is_rows(value) else value

        def call(positions: np.ndarray | None, convert: Callable[[Any], Any]) -> Any:
            def prepare(values: Any) -> Any:
                values = convert(_widened(_taken(values, positions), name in calls.COMPARING and not is_opaque))
                return values.copy() if is_opaque else values

            self._site, self._turn = source_of(node), 0
            given = (converted(value, prepare) if own else value for value, own in zip(inputs, are_rows, strict=True))
            with np.errstate(invalid="call", call=lambda kind, _: faults.append(kind)):
                result = function(*given)
            return retyped(result) if kind_of(result) and np.ndim(result) == 1 and name != "astype" else result

        def attempt(positions: np.ndarray | None = None) -> Any:
            if not any(kind_of(values) in ("i", "u") for values in rows):
                return call(positions, lambda values: values)
            if is_opaque or name not in calls.WITHOUT_ARITHMETIC:
                return arithmetic.call_without_wrapping(partial(call, positions))
            try:
                return call(positions, lambda values: values)
            except TypeError:  # Nullable integers cannot be filled with a fraction.
                return call(positions, arithmetic.integers_as_floats)

        keeps_gaps = in_sequence or calls.handles_missing(words) or (name in ("where", "mask") and not is_opaque)
        missing = self._missing(values for values in rows if values.ndim == 1)
        grouped_by_pandas = is_method and name in calls.GROUPED_IN_PANDAS and isinstance(inputs[0], pd.Series)
        if in_sequence and rows and self.setting.groups is not None and not grouped_by_pandas:
            members = pd.Series(self.setting.groups).groupby(self.setting.groups).indices.values()
            result = self._joined([(attempt(positions), positions) for positions in members])
        else:
            try:
                result = attempt()
            except REFUSALS:
                if in_sequence or not missing.any():
                    raise
                complete = np.flatnonzero(~missing)
                result = self._joined([(attempt(complete), complete)])
        result = self._tidy(result, rows)
        self._note_summary(result)
        if not in_sequence and (faults or name in calls.DIVIDING or isinstance(getattr(np, name, None), np.ufunc)):
            self._note_undefined(result, rows)
        return result if keeps_gaps or not self._is_rows(result) else self._blanked(result, missing)

    def _refuse_to_spread(self, node: ast.expr, rows: list[Any]) -> None:
        """A lag would carry an undefined value to another row, where it would pass for a missing one."""
        for row in np.flatnonzero(self.undefined & self._missing(rows))[:1]:
            raise undefined_error(source_of(node), row)

    def _blanked(self, result: Any, missing: np.ndarray) -> Any:
        if not isinstance(result, FactorValues):
            return blanked(result, missing)
        return FactorValues(blanked(result.__wrapped__, missing), metadata=result.__formulaic_metadata__)

    def _joined(self, parts: list[tuple[Any, np.ndarray]]) -> Any:
        """Results on some rows, as one on all of them."""
        pieces = []
        for result, positions in parts:
            table = pd.DataFrame(result) if isinstance(result, dict) or np.ndim(result) > 1 else pd.Series(result)
            if len(table) != len(positions):
                raise DataError(f"it has {len(table)} values for {len(positions)} rows")
            pieces.append(table.set_axis(positions))
        return pd.concat(pieces).reindex(pd.RangeIndex(self.setting.length))

    def _tidy(self, result: Any, rows: list[Any]) -> Any:
        """In the rows' order, and in the type that it would have without gaps."""
        if isinstance(result, FactorValues):
            return result
        if isinstance(result, list) and len(result) == self.setting.length and all(map(np.isscalar, result)):
            result = pd.Series(result)
        elif hasattr(result, "__array__") and not isinstance(result, _ARRAYS):
            result = np.asarray(result)
        if not self._is_rows(result) or result.ndim > 1:
            return result
        if isinstance(result, pd.Series) and not result.index.equals(index := pd.RangeIndex(len(result))):
            # A window within groups has the groups first in its index.
            labels = result.index.get_level_values(-1)
            in_order = labels.is_unique and labels.isin(index).all()
            result = result.set_axis(labels).reindex(index) if in_order else result.set_axis(index)
        if kind_of(result) == "f" and rows and not any(kind_of(values) == "f" for values in rows):
            numbers = np.asarray(as_floats(result))
            if np.isnan(numbers).any() and is_whole(numbers):
                return as_integers(numbers)
        return result if result.dtype != "Float64" else as_floats(result)


_ARRAYS = (pd.Series, pd.DataFrame, pd.Categorical, np.ndarray, np.generic)
_NUMPY_CHOICES: dict[Any, Any] = {np.where: arithmetic.where, np.select: arithmetic.select}


def _taken(values: Any, positions: np.ndarray | None) -> Any:
    if positions is None:
        return values
    if not isinstance(values, (pd.Series, pd.DataFrame)):
        return values[positions]
    return values.iloc[positions].reset_index(drop=True)


def _widened(values: Any, keep_floats: bool) -> Any:
    """In 64 bits, and in NumPy's own type if nothing is missing."""
    kind = kind_of(values)
    if kind == "f":
        return values if keep_floats else as_floats(values)
    if kind not in ("b", "i", "u") or values.dtype in (np.int64, np.uint64, np.bool_):
        return values
    if pd.isna(values).any():
        return values if kind == "b" else values.astype("Int64")
    return values.astype(bool if kind == "b" else np.int64)


def undefined_error(name: str, row: int) -> DataError:
    return DataError(
        f"'{name}' is undefined in row {row} (the logarithm or root of a negative number, 0 / 0, or a value outside "
        "a spline's bounds?). Mend or drop such rows"
    )
