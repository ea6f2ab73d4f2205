"""Formulaic's materializer, with checks where it would go wrong in silence."""

import builtins
import math
from collections import UserString
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import SumContrasts
from formulaic.utils.cast import as_columns
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval
from interface_meta import override

from jaxstat.data.columns import Column, days
from jaxstat.data.expressions import AS_NUMBER, Expression, as_number, read_expression
from jaxstat.data.limits import check_design_size
from jaxstat.errors import DataError


class Materializer(PandasMaterializer):
    """Builds a design from the complete rows `positions` of some columns. `fitted` is the spec of an earlier build."""

    REGISTER_NAME = None

    @override
    def __init__(
        self,
        columns: Sequence[Column],
        positions: np.ndarray,
        context: Mapping[str, Any],
        fitted: ModelSpec | None,
        sum_coded: bool = False,
    ) -> None:
        self.sum_coded = sum_coded
        self.columns = {column.name: column for column in columns}
        self.fitted = fitted
        self.absent = np.zeros(len(positions), bool)
        self.found_levels: dict[str, pd.Index] = {}
        self.uses_days: list[str] = []
        whole = all(len(column.missing) == len(positions) for column in columns)
        index = pd.RangeIndex(len(positions)) if whole else pd.Index(positions)
        data = {column.name: _exact(column, slice(None) if whole else positions) for column in columns}
        super().__init__(pd.DataFrame(data, index, copy=False), {**_TRANSFORMS, **context})

    @override
    def _lookup(self, name: str) -> tuple[Any, set]:
        values, variables = super()._lookup(name)
        if self.fitted is None:
            self.columns[name].refuse_numbers_as_text()
        return self._settle(name, values), variables

    @override
    def _evaluate(self, expr: str, metadata: Any, spec: ModelSpec) -> tuple[Any, set]:
        expression = read_expression(expr)
        used = {name: self.columns[name] for name in expression.values if name in self.columns}
        # Functions come from outside the data, so a column may share its name with one.
        outside = {**vars(builtins), **TRANSFORMS, **self.context, AS_NUMBER: as_number}
        names = {expression.aliases[name]: self._plain(column, expression) for name, column in used.items()}
        names |= {
            alias: outside[name] for name, alias in expression.aliases.items() if name not in used and name in outside
        }
        scope = LayeredMapping(names, outside)
        try:
            values = stateful_eval(expression.code, scope, {}, spec.transform_state, spec)
        except (TypeError, ValueError, AttributeError):
            for column in used.values() if expression.factor_of is None else ():
                column.refuse_numbers_as_text()
            raise
        declared, values = isinstance(values, FactorValues), self._settle(expr, values)
        if self.fitted is None and not declared and expr in self.found_levels and any(c.is_text for c in used.values()):
            texts = values.cat.rename_categories(str).array
            Column(
                next(name for name, c in used.items() if c.is_text), texts, self.absent, True
            ).refuse_numbers_as_text()
        return values, set()

    def _plain(self, column: Column, expression: Expression) -> pd.Series:
        """Text is coded for speed, but must act as text in an expression."""
        values = self.data[column.name]
        return values.astype(object) if column.is_text and expression.factor_of != column.name else values

    def _settle(self, expr: str, values: Any) -> Any:
        """Make a factor's values categorical with the right levels, or float64."""
        metadata = getattr(values, "__formulaic_metadata__", None)
        raw = values.__wrapped__ if isinstance(values, FactorValues) else values
        if isinstance(raw, dict) or np.ndim(raw) > 1:
            return values
        raw = pd.Series(np.broadcast_to(raw, self.nrows) if np.ndim(raw) == 0 else raw, copy=False)
        if len(raw) != self.nrows:
            raise DataError(f"the term '{expr}' has {len(raw)} values for {self.nrows} rows")
        declared = metadata is not None and metadata.kind is Factor.Kind.CATEGORICAL
        encoders: dict[str, Any] = {} if self.fitted is None else self.fitted.encoder_state
        kind, state = encoders.get(expr, (None, {}))
        if kind is Factor.Kind.NUMERICAL and raw.dtype.kind == "O":
            raise DataError(f"'{expr}' was numeric in the fit, but holds text or categories here")
        if declared or raw.dtype.kind == "O" or kind is Factor.Kind.CATEGORICAL:
            factor = pd.Series(self._categorical(expr, raw, state.get("categories")), copy=False)
            if self.sum_coded:
                return TRANSFORMS["C"](factor, SumContrasts())
            return FactorValues(factor, metadata=metadata) if declared else factor
        if raw.dtype.kind in "mM":
            self.uses_days.append(expr)
            return days(raw)
        if self.sum_coded and raw.dtype.kind == "b":
            return 2.0 * raw.to_numpy() - 1
        return raw.to_numpy(np.float64, na_value=np.nan)

    def _categorical(self, expr: str, values: pd.Series, levels: list | None) -> pd.Categorical:
        codes, found = pd.factorize(values, sort=True)
        found = self.found_levels[expr] = pd.Index(found.tolist(), object)
        self.absent |= codes < 0
        if levels is not None:
            # Text arrives stripped of spaces, which a categorical's own levels may have had.
            spaced = {
                level.strip(): level for level in levels if isinstance(level, str) and level.strip() not in levels
            }
            found = pd.Index([spaced.get(level, level) for level in found], object)
            self.found_levels[expr] = found
            check_levels(expr, found, levels)
            codes, found = np.append(pd.Index(levels, object).get_indexer(found), 0)[codes], pd.Index(levels, object)
        return pd.Categorical.from_codes(np.maximum(codes, 0), found, validate=False)

    @override
    def _build_model_matrix(self, spec: ModelSpec, drop_rows: Sequence[int]) -> Any:
        def width(factor: Factor) -> int:
            if factor.expr in self.found_levels:
                return max(len(self.found_levels[factor.expr]) - 1, 1)
            columns = as_columns(self.factor_cache[factor.expr].values)
            return len(columns) if isinstance(columns, dict) else 1

        terms: Any = spec.formula
        check_design_size(self.nrows, {str(term): math.prod(map(width, term.factors)) for term in terms})
        return super()._build_model_matrix(spec, drop_rows)

    @override
    def _flatten_encoded_evaled_factor(self, name: str, values: Any) -> dict[str, Any]:
        # Formulaic skips a column whose key is a string that starts with "__", even if it is a factor's level.
        if name in self.found_levels and isinstance(values, dict):
            keyed = {UserString(key) if isinstance(key, str) else key: column for key, column in values.items()}
            values = FactorValues(keyed, metadata=values.__formulaic_metadata__)  # type: ignore[attr-defined]
        return super()._flatten_encoded_evaled_factor(name, values)

    @override
    def _combine_columns(self, cols: Sequence[tuple[str, Any]], spec: ModelSpec, drop_rows: Sequence[int]) -> Any:
        # Whole columns are copied far faster than formulaic's row-major stack.
        return np.array([values for _, values in cols], np.float64).reshape(len(cols), self.nrows)


def check_levels(expr: str, found: pd.Index, levels: list) -> None:
    unseen = found[pd.Index(levels, object).get_indexer(found) < 0]
    if len(unseen):
        shown, known = (", ".join(map(repr, values[:8])) for values in (unseen, levels))
        raise DataError(f"'{expr}' has the level {shown}, which is not among the fit's ({known})")


def _exact(column: Column, rows: Any) -> Any:
    values = column.values[rows]
    if values.dtype.kind == "f":
        values = values.astype(np.float64, copy=False)
        # NumPy has no missing integer, so a column of codes with a gap arrives as floats.
        if column.missing.any() and (np.abs(values) < 2**53).all() and (values == np.round(values)).all():
            return values.astype(np.int64)
    return values.astype(np.int64) if values.dtype.kind in "iu" and values.itemsize < 8 else values


def _lag(values: pd.Series, offset: int = 1) -> pd.Series:
    """By the rows' original positions, so that a lag never reaches across a dropped row."""
    return values.reindex(values.index - offset).set_axis(values.index)


def _taking_days(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Formulaic's numeric transforms would fail on dates, or count them in whatever unit they are stored in."""

    @wraps(transform)
    def wrapped(values: Any, *args: Any, **options: Any) -> Any:
        is_time = getattr(getattr(values, "dtype", None), "kind", "") in ("m", "M")
        return transform(days(values) if is_time else values, *args, **options)

    return wrapped


_NUMERIC = ("center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc", "log", "log2", "log10")
_TRANSFORMS = {"lag": _lag, **{name: _taking_days(TRANSFORMS[name]) for name in _NUMERIC}}
