"""A coefficient table, printed and as a frame."""

from typing import TYPE_CHECKING

import numpy as np

from jaxstat.errors import Status
from jaxstat.results.tables import MAX_PRINTED_MEMBERS, Summary, number

if TYPE_CHECKING:
    import pandas as pd

    from jaxstat.results.inference import Inference


def _columns(result: "Inference", level: float) -> dict[str, np.ndarray]:
    limits = result.confint(level)
    values = (result.coef, result.se, result.stat, result.pvalue, limits[..., 0], limits[..., 1])
    return dict(zip(("coef", "se", "stat", "pvalue", "lower", "upper"), map(np.ravel, values), strict=True))


def _members(result: "Inference") -> list:
    shape = result.coef.shape[:-1]
    return list(result._member_labels or (range(shape[0]) if len(shape) == 1 else np.ndindex(shape)))


def frame_of(result: "Inference", level: float) -> "pd.DataFrame":
    import pandas as pd

    columns = _columns(result, level)
    if result.coef.ndim == 1:
        return pd.DataFrame(columns, pd.Index(result.names, name="term"))
    if hasattr(result, "status"):
        columns["status"] = np.repeat(result.status, len(result.names))
    members = pd.Index(_members(result), tupleize_cols=False)
    return pd.DataFrame(columns, pd.MultiIndex.from_product([members, result.names], names=["member", "term"]))


def _why_untested(result: "Inference") -> list[str]:
    estimate, notes = result._for_tests(result._marginal), []
    has_error = np.ones(estimate.value.shape, bool) if estimate.no_error is None else ~estimate.no_error
    if estimate.exact is not None and (exact := np.count_nonzero(estimate.exact & has_error.any(-1))):
        subject = "The fit is" if estimate.value.ndim == 1 else f"{exact:,} of the fits are"
        notes.append(f"{subject} exact: errors are only rounding, so there are no tests or limits")
    lost = estimate._replace(exact=None).lacks_test()
    if lost is not None and (lost := lost & has_error).any():
        names = np.array(result.names, object)[lost.reshape(-1, lost.shape[-1]).any(0)]
        shown = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
        notes.append(
            f"No tests or limits for {shown}{' in some members' * (lost.ndim > 1)}: the variance of a cluster or a row "
            "that has a column to itself, as with one cluster in an arm, is zero by construction"
        )
    return notes


def describe(result: "Inference") -> Summary:
    p, notes = len(result.names), [*result._notes(), *_why_untested(result)]
    cells = [
        [number(value, {"stat": 4, "pvalue": 3}.get(name, 5)) for value in values[: p * MAX_PRINTED_MEMBERS]]
        for name, values in _columns(result, 0.95).items()
    ]
    header = ["", "coef", "se", "z" if result._marginal.df is None else "t", "p-value", "2.5%", "97.5%"]
    if result.coef.ndim == 1:
        return Summary(result._title(), header, list(zip(result.names, *cells, strict=True)), notes)

    def once_each(labels: list) -> list[str]:
        return [str(label) if row == 0 else "" for label in labels[:MAX_PRINTED_MEMBERS] for row in range(p)]

    members = _members(result)
    columns = [once_each(members), result.names * min(len(members), MAX_PRINTED_MEMBERS), *cells]
    if hasattr(result, "status"):
        header.append("status")
        columns.append(once_each([Status(code).name for code in np.ravel(result.status)[:MAX_PRINTED_MEMBERS]]))
    if len(members) > MAX_PRINTED_MEMBERS:
        notes.append(f"The first {MAX_PRINTED_MEMBERS} members are shown; table() has them all")
    return Summary(result._title(), ["member", *header], list(zip(*columns, strict=True)), notes, 2)
