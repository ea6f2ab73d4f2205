"""What the multivariate results share: members, status, their data, and work over many rows."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jaxstat.backend import Array, is_traced, namespace, take
from jaxstat.data.kept import UNSEALED, Seal, retain
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.memory import block_elements
from jaxstat.engine.problem import Problem
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, FitWarning, Status
from jaxstat.results.base import HOST, Form, WithData, computed, derived
from jaxstat.results.tables import Summary, status_counts


@dataclass(frozen=True, eq=False)
class Kept:
    """The data that all members share. Those of each member are among a result's arrays."""

    fields: tuple[Array, ...] = ()
    seal: Seal = UNSEALED


def keep(X: Array, codes: Array, owned: bool) -> tuple[Kept, tuple[Array, ...]]:
    """A result's data, copied or sealed: the shared fields, and the others."""
    (X, *_), seal = retain(Problem(X, None), ("X",) * owned)
    fields = [
        (field, field is not None and (is_traced(field) or field.ndim > axes)) for field, axes in ((X, 2), (codes, 1))
    ]
    return Kept(tuple(None if own else a for a, own in fields), seal), tuple(a if own else None for a, own in fields)


class Analysis(WithData):
    """Its static part has `variables`. Its arrays are its estimates, with `status`, and then its data."""

    @property
    def names(self) -> list[str]:
        """Of the variables."""
        return self._static.variables.names

    @derived
    def status(self) -> Any:
        """A `Status`, or an array of its codes."""
        status = self._arrays[0].status
        return Status(int(status)) if self._place == HOST and status.ndim == 0 else status.astype(np.int32)

    @property
    def _failed(self) -> Array:
        return self._arrays[0].status == Status.INVALID.value

    def _unless_failed(self, values: Array) -> Array:
        failed = self._failed
        if self._place == HOST and not failed.any():
            return values
        return withhold(values, failed.reshape(failed.shape + (1,) * (values.ndim - failed.ndim)))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self._failed.ndim == 0:
            raise TypeError("a single result has no members")
        return len(self._failed)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    @computed
    def __getitem__(self, index: Any) -> Self:
        index = range(len(self))[index] if isinstance(index, (int, np.integer)) else np.arange(len(self))[index]
        return self._take(index)

    def _take(self, index: Any) -> Self:
        return take(self, index)

    def _describe_one(self) -> Summary:
        raise NotImplementedError

    def _describe(self) -> Summary:
        if self._failed.ndim == 0:
            return self._describe_one()
        first = self[0]._describe()
        members = f"{self.status.size:,} members: {status_counts(self.status)}. The first is shown"
        return replace(first, notes=[*first.notes, members])


class AnalysisWithRows(Analysis):
    """One that needs its rows again. Its static part has `kept`."""

    def _own_data(self, purpose: str) -> tuple[Array, ...]:
        """The one way to the rows: it raises if they are not as the analysis saw them."""
        if not self._static.kept.fields:
            raise DataError(f"{purpose} needs the data, and this result came from a covariance matrix")
        self._static.kept.seal.check(self._held_rows)
        return self._at_hand(self._held_fields)

    @property
    def _held_fields(self) -> tuple[Array, ...]:
        pairs = zip(self._static.kept.fields, self._arrays[1], strict=True)
        return tuple(shared if own is None else own for shared, own in pairs)

    @property
    def _held_rows(self) -> Problem:
        return Problem(next(iter(self._held_fields), None), None)

    def _check_shared(self) -> None:
        if self._static.kept.seal.watched:
            self._static.kept.seal._replace(refusal=None).check(self._held_rows)

    def _take(self, index: Any) -> Self:
        static, (estimates, fields) = self._static, take(self._arrays, index)
        if static.kept.seal.watched and fields[0] is not None:
            rows, seal = static.kept.seal.take(self._held_rows, Problem(fields[0], None), index)
            static, fields = static._replace(kept=replace(static.kept, seal=seal)), (rows.X, *fields[1:])
        return type(self)(static, (estimates, fields), self._single)


def concluded[A: Analysis](result: A, form: Form, explain: Callable[[], None], depth: int = 3) -> A:
    """`explain` raises the cause for one result that is invalid."""
    status = result._arrays[0].status
    if is_traced(status):
        return form.deliver(result)
    if status.ndim == 0 and status == Status.INVALID:
        explain()
        raise DataError(f"the data cannot be analysed in {status.dtype}: a value is too large")
    if status.ndim and status.any():
        warnings.warn(f"not every member could be analysed: {status_counts(status)}. See .status", FitWarning, depth)
    return form.deliver(result)


def check_members(rows: Array, lead: tuple[int, ...]) -> None:
    if rows.ndim > 2 and lead and rows.shape[:-2] not in (lead, (1,)):
        raise DataError("the batch axis of the new rows does not match the result's")


def map_rows(function: Callable[..., Array], X: Array, members: Any, *by_row: Array) -> Array:
    """`function(rows, members, *by_row)`, in blocks on the host. The result has the rows before its last axis."""
    leaves = jax.tree.leaves(members)
    xp, dtype, lead = namespace(X, *leaves, *by_row), leaves[0].dtype, members.status.shape
    check_members(X, lead)
    if xp is not np or len(lead) > 1 or (X.ndim > 2 and X.shape[:-2] != lead):
        return function(xp.asarray(X, dtype), members, *by_row)
    n, p = X.shape[-2:]
    if not lead:

        def of_rows(at: slice) -> Array:
            return function(X[at].astype(dtype, copy=False), members, *(field[at] for field in by_row))

        return np.concatenate(
            run_blocks(of_rows, spans(n, max(4 * block_elements() // p, 256)) or [slice(0)], "evaluating")
        )

    def of_members(at: slice) -> Array:
        rows, own = (X[at] if X.ndim > 2 else X).astype(dtype, copy=False), (a[at] if a.ndim > 1 else a for a in by_row)
        return function(rows, take(members, at), *own)

    return np.concatenate(run_blocks(of_members, spans(lead[0], 2 * block_elements() // max(n * p, 1)), "evaluating"))
