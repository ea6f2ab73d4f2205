"""The labels in a regression's input: the response's classes, the members' names and the levels' spellings."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from jaxstat.backend import is_traced
from jaxstat.data.inputs import ROW_OPTIONS, Inputs, group_column, open_frame
from jaxstat.data.matching import labels_of, match_labels, shares_labels
from jaxstat.data.spelling import warn_of_letter_case

if TYPE_CHECKING:
    from jaxstat.data.columns import Column


def with_own_classes(inputs: Inputs, y: Any) -> Inputs:
    """A binomial response's two values as the caller has them. `y` is None if the formula names the response."""
    labels, kind = inputs.labels, getattr(getattr(y, "dtype", None), "kind", "O")
    if kind in "iuf" or is_traced(inputs.problem.y):
        return inputs
    classes = (False, True) if kind == "b" else _shared_classes(_response_columns(inputs, y))
    return inputs._replace(labels=labels._replace(levels=classes)) if classes else inputs


def _response_columns(inputs: Inputs, y: Any) -> Iterator["Column | None"]:
    """None stands for a response that is no column, such as an expression."""
    labels, frame = inputs.labels, inputs.frame if y is None else open_frame(y)
    if frame is None:
        yield group_column(y, None, "y") if inputs.problem.y.ndim == 1 else None
        return
    for name in labels.members or (labels.response,):
        is_column = name in frame
        yield frame[name] if is_column else None


def _shared_classes(columns: Iterable["Column | None"]) -> tuple:
    """Empty if the responses are plain numbers, or differ in their values."""
    shared: tuple = ()
    for column in columns:
        classes = () if column is None else _classes(column)
        if not classes or (shared and classes != shared):
            return ()
        shared = classes
    return shared


def _classes(column: "Column") -> tuple:
    if column.values.dtype.kind == "b":
        return False, True
    if not (column.is_categorical or column.originals):
        return ()
    from jaxstat.data.responses import response_numbers

    originals = dict(column.originals)
    return tuple(originals.get(level, level) for level in response_numbers(column, True)[1] or (0, 1))


def with_members_matched(inputs: Inputs, options: dict[str, Any]) -> Inputs:
    """A row option that is a frame is matched to the responses if its columns bear their names.

    With other names, such as n1 and n2 for the trials of k1 and k2, they pair by position.
    """
    members, problem = inputs.labels.members, inputs.problem
    if members is None:
        return inputs
    for option in options.keys() & ROW_OPTIONS:
        values, given = getattr(problem, option), options[option]
        if values.ndim > 1 and shares_labels(given, members):
            problem = problem._replace(
                **{option: values[match_labels(labels_of(given, members) or (), members, option)]}
            )
    return inputs._replace(problem=problem)


def check_spelling(inputs: Inputs, cluster: Any, stacklevel: int) -> None:
    """One warning for all the factors, groups and clusters that have levels which differ only in letter case."""
    labels, frame = inputs.labels, inputs.frame
    if frame is None and inputs.groups is None and cluster is None and not labels.levels:
        return
    named = dict(labels.options)
    levels: dict[str, Any] = {labels.response: labels.levels}
    if labels.formula is not None and labels.coding is not None and frame is not None:
        levels |= {name: frame[name].levels() for name in labels.coding.columns if labels.coding.factor_of(name)}
    if inputs.groups is not None:
        levels[named.get("by", "by")] = inputs.groups.labels
    if cluster is not None and getattr(getattr(cluster, "dtype", None), "kind", "O") in "OUT":
        levels[named.get("cluster", "cluster")] = group_column(cluster, frame, "cluster").levels()
    warn_of_letter_case(levels, stacklevel + 1)
