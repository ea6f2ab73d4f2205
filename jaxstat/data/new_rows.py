"""New rows for prediction, coded as the fit's were."""

from typing import Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, is_traced
from jaxstat.data.arrays import for_each_row
from jaxstat.data.inputs import (
    Labels,
    check_alignment,
    check_labels,
    design_array,
    group_column,
    open_frame,
    row_option,
)
from jaxstat.data.spelling import Positions
from jaxstat.errors import DataError


class NewRows(NamedTuple):
    X: Array
    offset: Array
    codes: np.ndarray | None
    """Each row's group, in a grouped fit."""


def read_new_rows(
    new: Any, offset: Any, by: Any, labels: Labels, had_offset: bool, groups: Positions | None
) -> NewRows:
    frame, named = open_frame(new), dict(labels.options)

    def option(name: str, given: Any, needed: bool) -> Any:
        if given is not None and not needed:
            raise DataError(f"{name}= does not apply: the fit had none")
        if given is None and needed and (frame is None or name not in named):
            raise DataError(f"the fit had {name}=, so pass {name}= for the new rows too")
        return named.get(name) if given is None else given

    offset, by = option("offset", offset, had_offset), option("by", by, groups is not None)
    codes = None if groups is None else _group_codes(by, frame, groups)
    X = _new_design(new, frame, labels, codes)
    n = X.shape[-2]
    check_alignment(frame, {"offset": offset, "by": by})
    if codes is not None:
        check_labels(codes, n)
    if offset is not None:
        offset = for_each_row(row_option(offset, "offset", frame), "offset", n)
        refuse_infinite(offset[..., None], lambda _: "offset")
    return NewRows(X, offset, codes)


def _new_design(new: Any, frame: Any, labels: Labels, codes: np.ndarray | None) -> Array:
    if frame is not None and labels.coding is not None:
        if codes is not None and labels.coding.columns:
            check_labels(codes, len(frame[labels.coding.columns[0]].missing))
        return labels.coding.design(frame, codes)
    if labels.formula is not None:
        raise DataError("the fit came from a formula, so new rows must be a frame or a dict of columns")
    X = design_array(new, "new") if frame is None else frame.matrix(frame.names).T
    q = len(labels.names) - labels.intercept
    if X.shape[-1] != q:
        hint = "; for one row, pass new[None]" if np.ndim(new) == 1 else ""
        raise DataError(f"new has shape {np.shape(new)}, but the fit's X had {q} columns{hint}")
    return X


def read_new_weights(new: Any, given: Any, own: Array, labels: Labels, n: int) -> Array:
    """The precisions of new observations. `own` is the fit's weights, which serve for its own rows."""
    if given is None and (own is None or new is None):
        return np.ones(n) if own is None else own
    frame, named = None if new is None else open_frame(new), dict(labels.options).get("weights")
    if given is None and (frame is None or named is None or named not in frame):
        raise DataError("the fit had weights=, so pass weights= for the new observations too")
    check_alignment(frame, {"weights": given})
    weights = for_each_row(row_option(named if given is None else given, "weights", frame), "weights", n)
    if not is_traced(weights) and (weights < 0).any():
        raise DataError("weights must be zero or more")
    return weights


def refuse_infinite(values: Array, title: Any) -> None:
    if not is_traced(values) and np.isinf(values).any():
        *_, row, column = np.argwhere(np.isinf(values))[0]
        raise DataError(f"{title(column)} is infinite in new row {row}")


def _group_codes(by: Any, frame: Any, groups: Positions) -> np.ndarray:
    from jaxstat.data.frames import group_codes

    column = group_column(by, frame)
    found, codes = group_codes(column)
    for label in found:
        if label not in groups:
            raise DataError(f"'{column.name}' has the group {label!r}, which the fit did not have")
    return np.array([*(groups[label] for label in found), -1])[codes]
