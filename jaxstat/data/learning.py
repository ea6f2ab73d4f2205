"""Learning a formula's coding from the fit's rows."""

from collections.abc import Mapping, Sequence
from datetime import date
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from jaxstat.data.coding import Coding, Witness
from jaxstat.data.columns import Column
from jaxstat.data.evaluation import Setting
from jaxstat.data.expressions import read_expression
from jaxstat.data.formula import Side, Variable
from jaxstat.data.frames import Frame
from jaxstat.data.limits import check_design_size
from jaxstat.data.materialize import build, lay_out, level_codes
from jaxstat.data.operands import ColumnType
from jaxstat.data.rows_in_use import (
    Sample,
    evaluate_side,
    infinite_rows,
    no_rows_error,
    refuse_infinite_data,
    refuse_undefined,
)
from jaxstat.data.values import Values, evaluate, reach_of, rows_of
from jaxstat.errors import DataError

_WITNESS_ROWS = 256


def learn_coding(
    side: Side,
    frame: Frame,
    scope: Mapping[str, Any],
    usable: np.ndarray,
    freq: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> tuple[Coding, np.ndarray]:
    """The coding and the design. The last three arguments are the fields of a `Sample`."""
    sample, context = Sample(usable, freq, groups), side.context_in(frame, scope)
    if side.plain is not None and not any(frame[name].is_categorical for name in side.plain):
        check_design_size(len(frame), dict.fromkeys(side.plain, 1))
        coding = Coding.plain(side.plain, side.intercept, [name for name in side.plain if frame[name].is_time])
        return coding, coding.design(frame)
    if sample.freq is not None and not (sample.freq[usable] > 0).any():
        sample = sample._replace(freq=None)  # The fit will name the weights as the cause.
    evaluated = evaluate_side(side, frame, context, sample)
    refuse_undefined(evaluated)
    values, complete, candidates, columns, types, setting = evaluated
    in_use = complete & candidates
    if not in_use.any():
        raise no_rows_error({name: found.missing for name, found in (values | columns).items()})
    for found in values.values():
        _refuse_numbers_as_text(found, columns)
        if found.evaluation is not None and found.evaluation.learns:
            refuse_infinite_data(
                [columns[name] for name in found.evaluation.operands], in_use & infinite_rows(found), "row"
            )
    blocks, names, levels = lay_out(side.terms, side.intercept, values, in_use)
    codes = level_codes(values, levels)
    for positions in codes.values():
        complete = complete & (positions >= 0)  # A row of weight zero may have a level of its own.
    design = build(blocks, values, codes, complete)
    if any(len(block.term.variables) > 1 for block in blocks):
        # An infinite value times zero would pass for a missing one.
        spoilt = in_use & np.isnan(design).any(1)
        refuse_infinite_data(list(columns.values()), spoilt, "row")
        for row in np.flatnonzero(spoilt)[:1]:
            raise DataError(f"'{names[side.intercept + np.isnan(design[row]).argmax()]}' is infinite in row {row}")
    reaches = {v.name: reach_of(v, values[v.name], columns, types) for v in side.variables}
    coding = Coding(
        names=names,
        intercept=side.intercept,
        columns=tuple(columns),
        in_days=tuple(name for name, found in values.items() if found.kind in "mM"),
        times=tuple(name for name, column in columns.items() if column.is_time),
        blocks=blocks,
        variables=side.variables,
        levels=levels,
        types=types,
        learnt=setting.learnt,
        lagged=tuple(name for name, reach in reaches.items() if reach.neighbours),
        pooled=tuple(name for name, reach in reaches.items() if reach.all_rows),
        grouped=sample.groups is not None,
        context=context,
        witnesses=tuple(_witnesses(side.variables, columns, types, setting, in_use)),
    )
    return coding, design


def _witnesses(
    variables: Sequence[Variable],
    columns: Mapping[str, Column],
    types: Mapping[str, ColumnType],
    setting: Setting,
    in_use: np.ndarray,
) -> list[Witness]:
    """A copy of a function still shares modules, classes and files with the caller, who may change them."""
    shared = {name for name, value in setting.context.items() if _may_change(value)}
    if not shared:
        return []
    rows = np.flatnonzero(in_use)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _WITNESS_ROWS)).astype(np.intp)]
    few, witnesses = Setting(len(rows), setting.context, setting.learnt), []
    for variable in variables:
        expression = variable.code and read_expression(variable.code)
        if expression and not shared.isdisjoint((*expression.values, *expression.functions)):
            kept = rows_of({name: columns[name] for name in expression.values if name in columns}, rows)
            try:
                witnesses.append(Witness(variable, kept, evaluate(variable, kept, types, few).table()))
            except DataError:
                continue  # It needs all the rows, and so will code no new ones.
    return witnesses


def _may_change(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] not in ("numpy", "pandas", "scipy", "math", "jax")
    if isinstance(value, (list, tuple, dict)):
        return any(map(_may_change, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, (int, float, str, date, np.generic, np.ndarray, np.ufunc, pd.Series))


def _refuse_numbers_as_text(values: Values, columns: Mapping[str, Column]) -> None:
    """Text that an expression only tidies is as suspect as the column itself, unless `C` declares it a factor."""
    if values.evaluation is None or not values.is_factor or values.encoder is not None:
        return
    for name in [name for name in values.evaluation.operands if columns[name].is_text][:1]:
        texts = pd.Categorical(np.array([*map(str, values.found), None], object)[values.columns[0]])
        Column(name, texts, values.missing, True).refuse_numbers_as_text()
