"""`screen`."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, is_traced
from jaxstat.data.arrays import as_numbers, is_pandas
from jaxstat.data.inputs import open_frame
from jaxstat.data.kept import Seal, hashing_once, retain
from jaxstat.engine.blocks import host_arithmetic
from jaxstat.engine.hosts import across_hosts
from jaxstat.engine.problem import Problem
from jaxstat.errors import DataError, FitWarning, Status, check_choice
from jaxstat.results.base import TRACED, Result, derived
from jaxstat.results.fit import Fit
from jaxstat.results.tables import Summary, labelled_members, number, status_counts
from jaxstat.selection.additions import add_each

if TYPE_CHECKING:
    import pandas as pd

_PRINTED = 10
_TITLES = {"wald": "Wald", "lrt": "likelihood-ratio", "score": "score"}


@hashing_once
def screen(fit: Fit, candidates: Any, *, test: str = "wald") -> "Screen":
    """Add each column of `candidates` to a fitted model in turn, and test it.

    Args:
        fit: An `lm` or `glm` fit, or a batch of them.
        candidates: An `(n, M)` array of any real type, or a frame. A column with NaN is fitted on its other rows.
        test: "wald", "lrt" or "score". The score test refits nothing, and is by far the quickest. Of a
            binomial or Poisson fit, its small p-values are the saddlepoint approximation's.
    """
    check_choice("test", test, _TITLES)
    _check_fit(fit, test)
    form, fit = fit._form, fit._on_host
    columns, names = _read_candidates(candidates, fit)
    estimates = None
    if test == "score" and not fit._static.settings.family.is_least_squares:
        estimates = PendingEstimates(fit, *retain(Problem(columns, None)))
    with form.working(), across_hosts(fit._held_data, fit.coef, fit.se, columns, test):
        found = _findings(fit, columns, test)
    _warn_of_faults(*found[-2:])
    result = Screen(Screening(test, names, fit._member_labels, fit._title(), estimates), found)
    return form.deliver(result)


def _warn_of_faults(pvalue: np.ndarray, status: np.ndarray) -> None:
    problems = [f"not every candidate fitted cleanly: {status_counts(status)}. See .status"] * bool(status.any())
    problems += _explain_untested(pvalue, status)
    if problems:
        warnings.warn(". ".join(problems), FitWarning, 4)


def _explain_untested(pvalue: np.ndarray, status: np.ndarray) -> list[str]:
    untested = np.count_nonzero(np.isnan(pvalue) & (status == Status.OK))
    cause = "their variance is zero by construction or only rounding, as in an exact fit"
    return [f"No test for {untested:,} candidates: {cause}"] if untested else []


def _check_fit(fit: Any, test: str) -> None:
    if not isinstance(fit, Fit):
        raise DataError(f"fit must be the result of lm or glm, which have a linear predictor; got {type(fit).__name__}")
    if fit._place == TRACED or fit._solution.status.ndim > 1:
        raise DataError("fit must be one fit or one batch, outside jit, vmap and grad")
    ridge = fit._fixed.ridge
    if test != "wald" and fit._static.sandwich is not None:
        raise DataError(f"test={test!r} trusts the likelihood, and a sandwich covariance says not to; use 'wald'")
    if test != "wald" and (fit._static.settings.firth or ridge is not None):
        raise DataError(f"test={test!r} is not defined for a penalised fit; use 'wald'")
    if ridge is not None and fit.names == ["Intercept"]:
        raise DataError("a ridge fit with no slopes has no penalty to give the candidates")


def _read_candidates(candidates: Any, fit: Fit) -> tuple[np.ndarray, tuple[str, ...] | None]:
    names: tuple[str, ...] | None
    frame = open_frame(candidates)
    if frame is None:
        columns = as_numbers(candidates, "candidates", True)
        names = (str(candidates.name),) if getattr(candidates, "name", None) else None
    else:
        # One block of plain numbers is read where it lies.
        plain = is_pandas(candidates) and all(
            isinstance(kind, np.dtype) and kind.kind in "fiub" for kind in set(candidates.dtypes)
        )
        plain = plain and len({kind.kind == "b" for kind in set(candidates.dtypes)}) == 1
        columns, names = candidates.to_numpy() if plain else frame.matrix(frame.names).T, tuple(frame.names)
    if is_traced(columns):
        raise DataError("candidates cannot be traced")
    fit._check_index(candidates=candidates)
    columns, n = columns[:, None] if columns.ndim == 1 else columns, fit._held_data.X.shape[-2]
    if columns.ndim != 2 or len(columns) != n or not columns.size:
        fix = "; transpose it" if columns.shape[1:] == (n,) else ""
        raise DataError(f"candidates has shape {columns.shape}, but must have the fit's {n} rows and some columns{fix}")
    return columns, names


@host_arithmetic()
def _findings(fit: Fit, columns: np.ndarray, test: str) -> tuple[np.ndarray, ...]:
    found = add_each(fit, columns, test)
    for field in found:
        field.flags.writeable = False
    return tuple(field if fit._solution.status.ndim else field[0] for field in found)


class WaldEstimates(NamedTuple):
    """Of the larger models, which score tests do not fit."""

    coef: np.ndarray
    se: np.ndarray

    def settled(self) -> "WaldEstimates":
        return self


@dataclass(frozen=True, eq=False)
class PendingEstimates:
    """The inputs of `WaldEstimates`."""

    fit: Fit
    candidates: Problem
    seal: Seal

    def settled(self) -> WaldEstimates:
        """The values, which are fitted on first use. They are what is stored."""
        return self._fitted

    @cached_property
    def _fitted(self) -> WaldEstimates:
        self.seal.check(self.candidates, "candidates")
        return WaldEstimates(*_findings(self.fit, self.candidates.X, "wald")[:2])


@dataclass(frozen=True, eq=False)
class Screening:
    test: str
    names: tuple[str, ...] | None
    members: tuple | None
    model: str
    estimates: WaldEstimates | PendingEstimates | None


class Screen(Result):
    """For each candidate, `(M,)`; with a batch of fits, `(B, M)`."""

    _static: Screening
    _arrays: tuple[Array, ...]

    @derived
    def coef(self) -> Array:
        """The candidate's coefficient in the larger model. After score tests, the first use fits those models."""
        return self._arrays[0] if self._static.estimates is None else self._static.estimates.settled().coef

    @derived
    def se(self) -> Array:
        """Of `coef`."""
        return self._arrays[1] if self._static.estimates is None else self._static.estimates.settled().se

    @derived
    def stat(self) -> Array:
        """z or t for Wald tests, else chi-squared on one degree of freedom."""
        return self._arrays[2]

    @derived
    def pvalue(self) -> Array:
        """Not adjusted for their number; see `adjust`."""
        return self._arrays[3]

    @property
    def status(self) -> Array:
        """Each larger model's `Status` code."""
        return self._arrays[4]

    @property
    def names(self) -> list[str]:
        """Of the candidates."""
        return list(self._static.names or (f"x{j}" for j in range(self.status.shape[-1])))

    def table(self) -> "pd.DataFrame":
        """By `candidate`; for a batch, by `(member, candidate)`."""
        import pandas as pd

        index = pd.Index(self.names, name="candidate")
        if self.status.ndim > 1:
            index = pd.MultiIndex.from_product([labelled_members(self._static.members, len(self.status)), index])
        fields = ("coef", "se", "stat", "pvalue", "status")
        return pd.DataFrame({name: np.ravel(getattr(self, name)) for name in fields}, index)

    def _describe(self) -> Summary:
        about, count = self._static, self.status.shape[-1]
        fields = ("coef", "se", "stat", "pvalue")[2 * (about.estimates is not None) :]
        order = np.lexsort((-np.abs(self.stat).ravel(), self.pvalue.ravel()))[:_PRINTED]
        labels = [[about.names[j] if about.names else f"x{j}" for j in order % count]]
        if self.status.ndim > 1:
            labels.insert(0, [str(about.members[i] if about.members else i) for i in order // count])
        cells = [list(map(number, getattr(self, name).ravel()[order])) for name in fields]
        notes = [f"Candidates: {status_counts(self.status)}", "The p-values are not adjusted; see js.adjust"]
        notes += _explain_untested(self.pvalue, self.status)
        notes += [f"The {_PRINTED} smallest are shown; table() has them all"] * (self.status.size > _PRINTED)
        header = [*["member"] * (len(labels) - 1), "", *fields[:-1], "p-value"]
        title = f"{count:,} columns added in turn, by {_TITLES[about.test]} tests, to {about.model}"
        return Summary(title, header, list(zip(*labels, *cells, strict=True)), notes, len(labels))
