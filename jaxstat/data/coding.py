"""How a frame becomes a design, learnt from the fit's data and applied again to new rows."""

import pickle
import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor

from jaxstat.data.columns import Column
from jaxstat.data.expressions import read_expression
from jaxstat.data.formula import Side, parse
from jaxstat.data.frames import Frame
from jaxstat.data.limits import check_design_size
from jaxstat.data.materialize import Materializer, check_levels
from jaxstat.errors import DataError


class Scope(dict):
    """What a formula takes from its caller. Modules are stored by name, and lambdas by value."""

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        modules = {key: value.__name__ for key, value in self.items() if isinstance(value, ModuleType)}
        return _restore_scope, (cloudpickle.dumps({key: self[key] for key in self.keys() - modules}), modules)


def _restore_scope(values: Any, modules: dict[str, str]) -> Scope:
    values = pickle.loads(values) if isinstance(values, bytes) else values
    return Scope(values | {key: import_module(name) for key, name in modules.items()})


@dataclass(frozen=True, eq=False)
class Coding:
    names: tuple[str, ...]
    """Of the design's columns, the intercept's included."""
    intercept: bool
    columns: tuple[str, ...]
    spec: ModelSpec | None
    """None where the design is just the numeric `columns`."""
    context: Mapping[str, Any]
    in_days: tuple[str, ...]
    """The terms that are dates or durations."""
    times: tuple[str, ...]
    """The columns that are."""

    @classmethod
    def plain(cls, columns: tuple[str, ...], intercept: bool, times: list[str]) -> "Coding":
        return cls(("Intercept",) * intercept + columns, intercept, columns, None, {}, tuple(times), tuple(times))

    def factor_of(self, name: str) -> str | None:
        """The factor, `g` or `C(g, ...)`, whose levels are this column's values."""
        spellings = (f"C({name})", f"C({name},", f"C(`{name}`")
        factors = () if self.spec is None else self.spec.encoder_state.items()
        coded = (expr for expr, (_, state) in factors if "categories" in state)
        return next((expr for expr in coded if expr == name or expr.startswith(spellings)), None)

    def is_factor(self, column: Column) -> bool:
        return self.factor_of(column.name) is not None or column.is_categorical or column.values.dtype.kind == "b"

    def design(self, frame: Frame) -> np.ndarray:
        """`(n, q)`, without the intercept's column. A row with a missing value is NaN."""
        for name in self.columns:
            column = frame[name]
            if column.is_time != (name in self.times) and not (column.is_categorical or column.missing.all()):
                raise DataError(
                    f"'{name}' must hold {'dates or durations' if name in self.times else 'numbers'}, as in the fit"
                )
        if self.spec is None:
            return frame.matrix(self.columns).T
        complete = _complete(frame, self.columns, None)
        if not complete.any():
            return np.full((len(complete), len(self.names) - self.intercept), np.nan)
        return _materialize(self.spec, frame, self.columns, self.context, complete)[0][int(self.intercept) :].T


def learn_coding(
    side: Side, frame: Frame, scope: Mapping[str, Any], usable: np.ndarray | None, weightless: np.ndarray | None = None
) -> tuple[Coding, np.ndarray]:
    """The coding and the design. Levels and transforms are learnt from complete, `usable` rows that have weight."""
    columns, context = side.resolve(frame, scope)
    if side.plain is not None and not any(frame[name].is_categorical for name in columns):
        check_design_size(len(frame), dict.fromkeys(columns, 1))
        coding = Coding.plain(side.plain, side.intercept, [name for name in columns if frame[name].is_time])
        return coding, coding.design(frame)
    complete = _complete(frame, columns, usable)
    if not complete.any():
        raise no_rows_error({name: frame[name].missing for name in columns})
    idle = complete & (weightless is not None and weightless)
    idle &= (complete & ~idle).any()
    matrix, spec, in_days = _materialize(side.terms, frame, columns, context, complete & ~idle)
    times = tuple(name for name in columns if frame[name].is_time)
    coding = Coding(tuple(spec.column_names), side.intercept, columns, spec, Scope(context), in_days, times)
    design = matrix[int(side.intercept) :].T
    if idle.any():
        # Rows of weight zero get fitted values if the coding can reach them all. If not, they count as missing.
        with suppress(DataError):
            design[idle] = _materialize(spec, frame, columns, context, idle)[0][int(side.intercept) :].T[idle]
    return coding, design


def recode(coding: Coding, frame: Frame, terms: list[Any], usable: np.ndarray, sum_coded: bool) -> list[np.ndarray]:
    """Each term's columns in a model of these `terms` alone. Transforms keep what they learnt, and factors do not."""
    assert coding.spec is not None
    formula = SimpleFormula([*list(parse("1", [])[1].terms) * coding.intercept, *terms])
    source = ModelSpec(formula, transform_state=deepcopy(coding.spec.transform_state))
    complete = _complete(frame, coding.columns, usable)
    matrix, spec, _ = _materialize(source, frame, coding.columns, coding.context, complete, sum_coded)
    return [matrix[spec.term_indices[term]].T for term in terms]


def check_rowwise(coding: Coding, frame: Frame, design: np.ndarray, rows: np.ndarray | None) -> None:
    """Refuse to code new rows if a term gives the fit's own `rows` other values when they stand alone."""
    assert coding.spec is not None
    complete = np.flatnonzero(np.isfinite(design).all(-1))
    for term, indices in coding.spec.term_indices.items():
        if any(
            factor.eval_method is Factor.EvalMethod.PYTHON and read_expression(factor.expr).may_pool
            for factor in term.factors
        ):
            columns = np.array(indices) - coding.intercept
            order = complete[np.argsort(design[complete][:, columns] @ np.arange(1.0, len(columns) + 1))]
            for probe in (order[-3:], order[:3]):
                try:
                    alone = coding.design(frame.rows(probe if rows is None else rows[probe], coding.columns))[
                        :, columns
                    ]
                except DataError:
                    alone = np.array(np.nan)
                if not np.allclose(alone, design[probe][:, columns], 1e-9, 0):
                    raise DataError(
                        f"the term '{term}' depends on all the rows at once, so it would mean something else on new "
                        "ones. Use center(), scale() or bs(), which remember the fit's values, or make it a column"
                    )


def no_rows_error(missing: Mapping[str, np.ndarray]) -> DataError:
    empty = [f"'{name}'" for name, mask in missing.items() if len(mask) and mask.all()]
    cause = f"{', '.join(empty)} is missing in every row" if empty else "every row has a missing value or weight zero"
    return DataError(f"there are no rows to fit: {cause}")


def _complete(frame: Frame, columns: tuple[str, ...], usable: np.ndarray | None) -> np.ndarray:
    masks = [frame[name].missing for name in columns]
    complete = np.ones(len(frame), bool) if usable is None else usable.copy()
    for missing in masks:
        complete &= ~missing
    return complete


def _materialize(
    source: Any,
    frame: Frame,
    columns: tuple[str, ...],
    context: Mapping[str, Any],
    complete: np.ndarray,
    sum_coded: bool = False,
) -> tuple[np.ndarray, ModelSpec, tuple[str, ...]]:
    fitted = source if isinstance(source, ModelSpec) else None
    materializer = Materializer([frame[name] for name in columns], np.flatnonzero(complete), context, fitted, sum_coded)
    faults: list[str] = []
    try:
        with (
            np.errstate(all="ignore", invalid="call", call=lambda kind, _: faults.append(kind)),
            warnings.catch_warnings(),
        ):
            # Levels are checked below, as errors.
            warnings.filterwarnings("ignore", category=DataMismatchWarning)
            warnings.filterwarnings("ignore", "Constructing a Categorical")
            built: Any = materializer.get_model_matrix(source, output="numpy", na_action="ignore")
    except (FormulaicError, ValueError, TypeError) as error:
        cause = error if isinstance(error, DataError) else error.__cause__
        raise DataError(str(cause if isinstance(cause, DataError) else error)) from error
    matrix, spec = built.__wrapped__, built.model_spec
    for expr, found in materializer.found_levels.items():
        check_levels(expr, found, spec.encoder_state[expr][1].get("categories", found))
    if faults and np.isnan(matrix).any():
        _refuse_undefined(matrix, spec, frame, columns, complete)
    matrix[:, materializer.absent] = np.nan
    if not complete.all():
        part, matrix = matrix, np.full((len(matrix), len(complete)), np.nan)
        for whole, values in zip(matrix, part, strict=True):
            whole[complete] = values
    return matrix, spec, tuple(materializer.uses_days)


def _refuse_undefined(
    matrix: np.ndarray, spec: ModelSpec, frame: Frame, columns: tuple[str, ...], complete: np.ndarray
) -> None:
    """Arithmetic made NaN out of values that are present. Dropping those rows would lose data unasked."""
    for name in columns:
        values = frame[name].values
        if values.dtype.kind == "f" and np.isinf(values[complete]).any():
            raise DataError(f"'{name}' is infinite in row {np.flatnonzero(np.isinf(values) & complete)[0]}")
    column, row = np.argwhere(np.isnan(matrix))[0]
    raise DataError(
        f"'{spec.column_names[column]}' is undefined in row {np.flatnonzero(complete)[row]} "
        "(the logarithm or root of a negative number, or 0 / 0?). Mend or drop such rows"
    )
