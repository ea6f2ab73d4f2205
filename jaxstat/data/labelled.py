"""Rows with class labels, from a formula and a frame or from arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.arrays import check_rows
from jaxstat.data.inputs import check_alignment, group_column, integer_codes, open_frame
from jaxstat.data.spelling import Positions, sorted_labels, warn_of_letter_case
from jaxstat.data.variables import Variables, read_table
from jaxstat.errors import DataError


class Labelled(NamedTuple):
    X: Array
    codes: Array
    """Each row's position in `classes`; -1 if its label is missing, and -2 if a traced one is not among them."""
    variables: Variables
    classes: tuple
    response: str


def read_labelled(design: Any, source: Any, data: Any, classes: Any, scope: Mapping[str, Any]) -> Labelled:
    if source is not None and data is not None:
        raise DataError("data was given twice, or with arrays")
    if isinstance(design, str):
        X, variables, labels, response = _from_formula(design, open_frame(data if source is None else source), scope)
    else:
        if source is None:
            raise DataError("the labels are missing: pass X and labels, or a formula and a frame")
        (X, variables), labels, response = (
            read_table(design, True),
            source,
            str(getattr(source, "name", None) or "class"),
        )
        frame = open_frame(source)
        if frame is not None and len(frame.names) != 1:
            raise DataError(f"labels must be one column, but has {len(frame.names)}")
        check_alignment(None, {"X": design, "labels": source})
        labels, response = (labels, response) if frame is None else (frame[frame.names[0]], frame.names[0])
    if isinstance(labels, (list, tuple)) and len(labels) == X.shape[-2] and isinstance(labels[0], tuple):
        labels = np.fromiter(labels, object)
    found, codes = _codes(labels, classes)
    check_rows(codes, "labels", X.shape[-2])
    X = X[0] if X.ndim > 2 and len(X) == 1 and codes.ndim > 1 else X
    codes = codes[0] if codes.ndim > 1 and len(codes) == 1 and X.ndim > 2 else codes
    if codes.ndim > 1 and X.ndim > 2 and len(codes) != len(X):
        raise DataError(f"the batch sizes differ: X has {len(X)}, labels has {len(codes)}")
    if len(found) < 2:
        raise DataError(f"'{response}' must have two or more classes, but has {len(found)}")
    if len(found) > max(X.shape[-2] // 2, 20):
        raise DataError(f"'{response}' has {len(found):,} classes in {X.shape[-2]:,} rows; is it a measurement?")
    warn_of_letter_case({response: found}, 4)
    return Labelled(X, codes, variables, found, response)


def _from_formula(formula: str, frame: Any, scope: Mapping[str, Any]) -> tuple[Array, Variables, Any, str]:
    from jaxstat.data.formula import parse
    from jaxstat.data.learning import learn_coding
    from jaxstat.data.responses import formula_response
    from jaxstat.data.values import factor_column

    if frame is None:
        raise DataError("a formula needs data: a pandas, Polars or PyArrow frame, or a dict of columns")
    left, right = parse(formula, frame.names)
    if len(left) != 1:
        raise DataError("the formula must have the one column of labels left of its '~'")
    # `C(label)` only declares the column a factor, and the column has the caller's own labels.
    codes = [variable.code for variable in left[0].variables]
    declared = factor_column(codes[0], {}) if len(codes) == 1 and codes[0] else None
    labels = frame[declared] if declared else formula_response(left[0], frame, scope)
    for name in right.lookups:
        if frame[name].is_categorical:
            raise DataError(
                f"'{name}' holds text or categories, and the predictors must be numeric; C({name}) codes it"
            )
    coding, X = learn_coding(right, frame, scope, ~labels.missing)
    if not X.shape[1]:
        raise DataError("the formula has no predictors")
    return X, Variables(X.shape[1], coding.names[coding.intercept :], coding), labels, labels.name


def _codes(labels: Any, classes: Any) -> tuple[tuple, Array]:
    wanted = (
        None if classes is None else sorted_labels(np.asarray(classes) if namespace(classes) is not np else classes)
    )
    if is_traced(labels):
        if wanted is None:
            raise DataError("traced labels need classes=, the list of their values")
        matches, xp = labels[..., None] == np.array(wanted), namespace(labels)
        return wanted, xp.where(matches.any(-1), matches.argmax(-1), xp.where(xp.isnan(labels), -1, -2))
    found, codes = _distinct(labels)
    if wanted is None:
        return tuple(found), codes
    positions = Positions(wanted)
    for label in found:
        if label not in positions:
            raise DataError(f"the label {label!r} is not among classes={list(wanted)}")
    return wanted, np.array([*(positions[label] for label in found), -1])[codes]


def _distinct(labels: Any) -> tuple[list, np.ndarray]:
    """In sorted order, or in a categorical's own."""
    array = np.asarray(labels) if namespace(labels) is not np else labels
    if (found := integer_codes(array)) is not None:
        return found

    from jaxstat.data.columns import Column
    from jaxstat.data.frames import group_codes

    if isinstance(array, Column):
        return group_codes(array)
    array = np.asarray(array, object) if isinstance(array, (list, tuple)) else array
    shape = np.shape(array) if np.ndim(array) > 1 else (-1,)
    names, codes = group_codes(group_column(np.ravel(array) if len(shape) > 1 else array, None, "labels"))
    return names, codes.reshape(shape)
