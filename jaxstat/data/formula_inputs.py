"""Both sides of a regression's formula, on the rows that they and the row options leave in use."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstat.backend import Array, is_traced
from jaxstat.data.formula import parse
from jaxstat.data.frames import Frame
from jaxstat.data.inputs import Labels, check_labels, given_response
from jaxstat.data.learning import learn_coding
from jaxstat.data.responses import formula_response, read_responses
from jaxstat.data.rows_in_use import Sample, no_rows_error
from jaxstat.engine.groups import Groups
from jaxstat.errors import DataError


def read_formula(
    formula: str,
    frame: Frame,
    y: Any,
    named: tuple[tuple[str, str], ...],
    fields: dict[str, Array],
    groups: Groups | None,
    binary: bool,
    scope: Mapping[str, Any],
    several: bool,
) -> tuple[Array, Array, Labels]:
    """The design, the response and their labels. `named` has the options that name a column."""
    taken = {column for _, column in named}
    left, right = parse(formula, [name for name in frame.names if name not in taken])
    if bool(left) == (y is not None):
        raise DataError("give the response once: left of the formula's '~', or as y=")
    # A dict's length is that of the first column that is read.
    used = [frame[name] for side in (*left, right) for name in side.columns_in(frame)]
    n = len(used[0].missing) if used else len(frame)
    if n == 0:
        raise DataError("there are no rows to fit")
    codes, freq = None if groups is None else groups.codes, row_counts(fields, n)
    if codes is not None:
        check_labels(codes, n)

    def responses(usable: np.ndarray, provisional: bool) -> tuple[Array, Labels]:
        sample = Sample(usable, freq, codes)
        values, labels = read_responses(
            [formula_response(side, frame, scope, sample, provisional) for side in left], binary
        )
        return np.where(np.isnan(values).any(0), np.nan, values) if several and values.ndim > 1 else values, labels

    usable = _present(fields, np.ones(n, bool) if codes is None else codes >= 0, bool(left))
    response, labels = responses(usable, True) if left else given_response(y, binary)
    answered = _present({labels.response: response}, usable, bool(left))
    coding, X = learn_coding(right, frame, scope, answered, freq, codes)
    if not all(side.plain for side in left):
        # Only now are the rows known from which an expression on the left learns, and in which it must be defined.
        in_use = answered & ~np.isnan(X).any(1)
        if in_use.any() and ((in_use != usable).any() or np.isinf(response).any()):
            response, labels = responses(in_use, False)
    return X, response, labels._replace(names=coding.names, intercept=coding.intercept, formula=formula, coding=coding)


def _present(fields: dict[str, Array], usable: np.ndarray, of_batches: bool) -> np.ndarray:
    """The `usable` rows in which every field has a value, for some member if batches count."""
    for name, values in fields.items():
        if not is_traced(values) and values.shape[-1:] == usable.shape and (values.ndim == 1 or of_batches):
            missing = np.isnan(values).reshape(-1, len(usable)).all(0)
            usable = usable & ~missing
            if not usable.any():
                raise no_rows_error({name: missing})
    return usable


def row_counts(fields: dict[str, Array], n: int) -> np.ndarray | None:
    """How many rows each stands for when a formula learns its levels, centres and knots; None if all count once.

    A batch has one coding, so its rows count once if any member uses them. Traced values cannot be seen.
    """
    counts = None
    for name in ("weights", "trials", "freq"):
        values = fields.get(name)
        if values is None or is_traced(values) or values.shape[-1:] not in ((), (1,), (n,)):
            continue
        members = np.broadcast_to(values, (*values.shape[:-1], n)).reshape(-1, n)
        own = (members != 0).any(0).astype(np.float64)
        if name == "freq" and (members == members[0]).all(where=~np.isnan(members)):
            # The fit itself refuses a negative or infinite frequency.
            own = np.where(np.isfinite(members[0]) & (members[0] > 0), members[0], own)
        counts = own if counts is None else counts * own
    return counts
