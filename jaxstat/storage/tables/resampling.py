"""Bootstraps and cross-validation."""

from typing import Any, NamedTuple

from jaxstat.backend import Array
from jaxstat.errors import DataError
from jaxstat.multivariate.bootstrap import ComponentBootstrap
from jaxstat.resampling.records import Corrections, Counts, PendingCorrections, Resampling
from jaxstat.resampling.result import Bootstrap
from jaxstat.resampling.units import Units
from jaxstat.resampling.validation import CrossValidation, Validation
from jaxstat.selection.bootstrap import Searches, SelectionBootstrap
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
from jaxstat.storage.tables.totals import LEFT_OUT, LeftOut

_REPLICATES = ("estimate", "draws", "status")
_RESAMPLING = same_names(
    Resampling, "seed names counts corrections df least_se doubts", kind="scheme", method="limits", single="single_fits"
)
_CORRECTIONS = same_names(Corrections, "acceleration pivots errors")
_VALIDATION = result_shape(
    CrossValidation, same_names(Validation, "plan seed members"), ("loss", "se", "status", "row_loss", "folds")
)


def _leave_out_counts(result: Any, keeps_rows: bool) -> Fields:
    return {} if keeps_rows or result._static.counts is None else {"counts": LeftOut()}


class LossesAlone(NamedTuple):
    """Stands for a cross-validation's arrays, of which the last two have a value for each row."""

    loss: Array
    se: Array
    status: Array
    row_loss: None = None
    folds: None = None

    def __getitem__(self, position: Any) -> Any:
        if position >= self._fields.index("row_loss"):
            raise DataError(LEFT_OUT)
        return tuple.__getitem__(self, position)


def _read_validation(**fields: Any) -> CrossValidation:
    result = put_together(_VALIDATION, fields)
    if fields["row_loss"] is not None:
        return result
    return CrossValidation(result._static, LossesAlone(*result._arrays), result._single)


KINDS = (
    pictured_result("bootstrap", Bootstrap, _RESAMPLING, _REPLICATES, for_file=_leave_out_counts),
    pictured_result("component_bootstrap", ComponentBootstrap, _RESAMPLING, _REPLICATES, for_file=_leave_out_counts),
    pictured_result(
        "selection_bootstrap",
        SelectionBootstrap,
        same_names(Searches, "seed names counts", kind="scheme"),
        _REPLICATES,
        for_file=_leave_out_counts,
    ),
    pictured(
        "counts",
        same_names(Counts, "entropy used rescaled", kind="scheme", units=same_names(Units, "n freq cluster strata")),
    ),
    pictured("corrections", _CORRECTIONS),
    Kind(
        "corrections",
        PendingCorrections,
        lambda pending: fields_of(_CORRECTIONS, pending.settled()),
        Corrections,
        is_shared=True,
        has_subclasses=True,
    ),
    Kind(
        "cross_validation",
        CrossValidation,
        lambda result: fields_of(_VALIDATION, result),
        _read_validation,
        lambda _, keeps_rows: {} if keeps_rows else {"row_loss": None, "folds": None},
        is_result=True,
    ),
)
