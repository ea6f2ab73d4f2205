"""The labels in a regression's input: the members' names and the levels' spellings."""

from typing import Any

from jaxstat.data.inputs import ROW_OPTIONS, Inputs, group_column
from jaxstat.data.matching import labels_of, match_labels, shares_labels
from jaxstat.data.spelling import warn_of_letter_case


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
