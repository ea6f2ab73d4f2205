"""Searches and screens."""

from functools import partial
from typing import Any

from jaxstat.selection import stepwise, subsets
from jaxstat.selection.screen import PendingEstimates, Screen, Screening, WaldEstimates
from jaxstat.selection.space import Space
from jaxstat.selection.steps import Rule, Step
from jaxstat.storage.kinds import (
    Fields,
    Kind,
    fields_of,
    pictured,
    pictured_result,
    put_together,
    result_shape,
    same_names,
)
from jaxstat.storage.tables.regression import without_rows
from jaxstat.storage.tables.totals import LEFT_OUT, Call, LeftOut, pass_on, work_out

_WALD = same_names(WaldEstimates, "coef se")
_STEPWISE = result_shape(
    stepwise.Stepwise,
    same_names(
        stepwise.Record,
        "space chosen steps last_score",
        rule=same_names(Rule, "criterion direction from_full alpha_in alpha_out"),
        first=("first_score", "first_status"),
    ),
    "fit",
)
_SUBSETS = result_shape(subsets.Subsets, same_names(subsets.Record, "space criterion max_size max_seconds"), "fit")


def _read_stepwise(**fields: Any) -> stepwise.Stepwise:
    return pass_on(put_together(_STEPWISE, fields), lambda search: search.fit)


def _write_subsets(search: subsets.Subsets) -> Fields:
    found = {"chosen": search._static.chosen, "by_size": vars(search._static).get("by_size")}
    return fields_of(_SUBSETS, search) | found | {"table": vars(search).get("_stored_table")}


def _subsets_for_file(search: subsets.Subsets, keeps_rows: bool) -> Fields:
    """Without rows, the longer search for the best model of each size cannot be left until later."""
    table = None if keeps_rows else work_out(search, {"table": Call("table")}).get("table")
    return {} if table is None else {"table": {name: column.to_numpy() for name, column in table.reset_index().items()}}


def _read_subsets(chosen: Any, by_size: Any, table: dict[str, Any] | None, **fields: Any) -> subsets.Subsets:
    search = pass_on(put_together(_SUBSETS, fields), lambda search: search.fit)
    cache = vars(search._static)
    cache["chosen"] = chosen
    if by_size is not None:
        cache["by_size"] = by_size
    if search.fit._static.seal.refusal == LEFT_OUT:
        cache.update(candidates=LeftOut(), searcher=LeftOut())
    if table is not None:
        vars(search).update(table=partial(_as_frame, table), _stored_table=table)
    return search


def _as_frame(columns: dict[str, Any]) -> Any:
    import pandas as pd

    return pd.DataFrame(columns).set_index("size")


KINDS = (
    Kind("stepwise", stepwise.Stepwise, lambda search: fields_of(_STEPWISE, search), _read_stepwise, is_result=True),
    pictured("step", same_names(Step, "owner term adds df score stat status chosen")),
    Kind("subsets", subsets.Subsets, _write_subsets, _read_subsets, _subsets_for_file, is_result=True),
    pictured(
        "candidates",
        same_names(Space, "settings problem terms keep"),
        for_file=lambda space, keeps_rows: {} if keeps_rows else {"problem": without_rows(space.problem)},
    ),
    pictured_result(
        "screen",
        Screen,
        same_names(Screening, "test names members model estimates"),
        ("coef", "se", "stat", "pvalue", "status"),
    ),
    pictured("wald_estimates", _WALD),
    Kind(
        "wald_estimates",
        PendingEstimates,
        lambda pending: fields_of(_WALD, pending.settled()),
        WaldEstimates,
        is_shared=True,
    ),
)
