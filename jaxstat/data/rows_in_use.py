"""One side of a formula on the fit's rows: which of them it leaves in use, and which it must refuse."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jaxstat.data.columns import Column
from jaxstat.data.evaluation import IN_SEQUENCE, Setting, undefined_error
from jaxstat.data.formula import Side, Variable
from jaxstat.data.frames import Frame
from jaxstat.data.operands import ColumnType, type_of
from jaxstat.data.transforms import State
from jaxstat.data.values import Values, evaluate
from jaxstat.errors import DataError


class Sample(NamedTuple):
    """What decides the rows in use, besides the formula's own terms."""

    usable: np.ndarray
    """Where the response and the row options are present."""
    freq: np.ndarray | None = None
    """How many rows each stands for; zero if it has no weight."""
    groups: np.ndarray | None = None


class Evaluated(NamedTuple):
    """One side of a formula on the fit's rows."""

    values: dict[str, Values]
    complete: np.ndarray
    candidates: np.ndarray
    """The rows that have weight, and that only an expression could drop."""
    columns: dict[str, Column]
    types: dict[str, ColumnType]
    setting: Setting


def evaluate_side(side: Side, frame: Frame, context: Mapping[str, Any], sample: Sample) -> Evaluated:
    """Every variable on all the rows, having learnt from those that turn out to be in use."""
    columns = {name: frame[name] for name in side.columns_in(frame)}
    types = {name: type_of(columns[name]) for name in side.values if name in columns}
    freq = np.ones(len(frame)) if sample.freq is None else sample.freq
    candidates = sample.usable & (freq > 0)
    for name in side.lookups:
        columns[name].refuse_numbers_as_text()
        candidates = candidates & ~columns[name].missing
    values: dict[str, Values] = {}
    learners: list[Variable] = []
    learnt: dict[str, State] = {}
    setting = Setting(len(frame), context, learnt, np.where(candidates, freq, 0), sample.groups)
    if not candidates.any():
        raise no_rows_error({name: column.missing for name, column in columns.items()})
    for variable in side.variables:
        try:
            values[variable.name] = found = evaluate(variable, columns, types, setting)
        except DataError as error:
            if any(column.missing.all() for column in columns.values()):
                raise no_rows_error({name: column.missing for name, column in columns.items()}) from error
            raise
        learners += [variable] * bool(found.evaluation and found.evaluation.learns)
    complete = complete_rows(values, sample.usable)
    if learners and (candidates & ~complete).any() and (candidates & complete).any():
        kept = {key: state for key, state in learnt.items() if key.endswith(IN_SEQUENCE)}
        setting = setting._replace(learnt=kept, freq=np.where(candidates & complete, freq, 0))
        values |= {variable.name: evaluate(variable, columns, types, setting) for variable in learners}
        complete &= complete_rows(values, sample.usable)
    return Evaluated(values, complete, candidates, columns, types, setting)


def no_rows_error(missing: Mapping[str, np.ndarray]) -> DataError:
    empty = [f"'{name}'" for name, mask in missing.items() if len(mask) and mask.all()]
    cause = f"{', '.join(empty)} is missing in every row" if empty else "every row has a missing value or weight zero"
    return DataError(f"there are no rows to fit: {cause}")


def complete_rows(values: Mapping[str, Values], usable: np.ndarray) -> np.ndarray:
    complete = usable.copy()
    for found in values.values():
        complete &= ~found.missing
    return complete


def refuse_undefined(side: Evaluated) -> None:
    """Dropping a row in which a term is undefined, and which nothing else drops, would lose data unasked."""
    undefined = {name: found.undefined for name, found in side.values.items()}
    if not any(rows.any() for rows in undefined.values()):
        return
    kept = side.candidates.copy()
    for name, found in side.values.items():
        kept &= ~found.missing | undefined[name]
    for name, rows in undefined.items():
        refuse_infinite_data(list(side.columns.values()), rows & kept, "row")
        for row in np.flatnonzero(rows & kept)[:1]:
            raise undefined_error(name, row)


def infinite_rows(values: Values) -> np.ndarray:
    return reduce(np.logical_or, map(np.isinf, values.columns))


def refuse_infinite_data(columns: list[Column], rows: np.ndarray, title: str) -> None:
    for column in columns if rows.any() else ():
        if column.values.dtype.kind == "f":
            for row in np.flatnonzero(rows & np.isinf(column.values))[:1]:
                raise DataError(f"'{column.name}' is infinite in {title} {row}")
