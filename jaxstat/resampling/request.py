"""A call of `bootstrap`, as every kind of result that can be resampled receives it."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.memory import refuse_oversized
from jaxstat.errors import DataError, FitWarning, Status
from jaxstat.resampling.doubts import explain_doubts, explain_losses
from jaxstat.resampling.records import Counts, Doubt, Resampling
from jaxstat.resampling.schemes import row_labels
from jaxstat.resampling.statistic import Statistic
from jaxstat.resampling.units import Units
from jaxstat.results.base import TRACED
from jaxstat.results.model import ModelFit
from jaxstat.results.tables import status_counts


class Request(NamedTuple):
    reps: int
    seed: Any
    entropy: tuple[int, ...]
    kind: str
    cluster: Any
    strata: Any
    statistic: Statistic | None

    def only_reweighting(self, subject: str) -> None:
        if self.kind not in ("pairs", "bayesian"):
            raise DataError(f"{subject} is resampled with kind='pairs' or 'bayesian'")

    def check_size(self, entries: int, itemsize: int = 8) -> None:
        """The draws are held twice while their blocks are joined."""
        size = 2 * int(self.reps) * (entries * itemsize + 4)
        refuse_oversized(size, f"{self.reps:,} replicates of {entries:,} values", "Lower reps")

    def counts(self, units: Units, used: np.ndarray) -> Counts | None:
        is_reweighting = self.kind in ("pairs", "bayesian")
        return Counts(self.kind, self.entropy, units, used, units.needs_rescaling) if is_reweighting else None

    def default_limits(self, units: Units) -> str:
        return "widened" if units.is_grouped or self.kind == "wild" else "percentile"

    def units(self, fit: ModelFit | None, used: np.ndarray) -> tuple[Units, Array, Array]:
        """What is drawn from the `used` rows; and the codes of every row's cluster and stratum."""
        freq, own = (None, None) if fit is None else (fit._data.freq, fit._data.cluster)
        cluster = own if self.cluster is None else _labels(fit, self.cluster, "cluster", used)
        strata = None if self.strata is None else _labels(fit, self.strata, "strata", used)
        units = Units.of(
            int(used.sum()), *(None if field is None else field[used] for field in (freq, cluster, strata))
        )
        if cluster is not None and (self.kind in ("parametric", "residual") or units.size < 2):
            raise DataError(
                f"clusters need kind='pairs', 'bayesian' or 'wild', and at least two of them; got {units.size}"
            )
        if strata is not None and self.kind in ("parametric", "wild"):
            raise DataError(f"strata= does not apply to kind={self.kind!r}, which keeps every row in its place")
        return units, cluster, strata


def check_single(fit: Any) -> None:
    if fit._place == TRACED or np.ndim(fit.status):
        raise DataError("fit must be one fit, outside jit, vmap and grad; from a batch, take a member: fit[i]")
    if fit.status >= Status.NOT_CONVERGED:
        raise DataError(f"fit has status {Status(int(fit.status)).name}, so there is nothing to resample")


def warn_of_faults(fit: Any, about: Resampling, estimate: Array, draws: Array, status: Array) -> None:
    problems = [f"not every replicate fitted cleanly: {status_counts(status)}"] * bool((status > fit.status).any())
    problems += explain_losses(estimate, draws, status)
    problems += explain_doubts(about.doubts, about.names, Doubt.CONSTANT)
    if problems:
        warnings.warn(". ".join(problems), FitWarning, stacklevel=6)


def _labels(fit: ModelFit | None, given: Any, name: str, used: np.ndarray) -> np.ndarray:
    codes = row_labels(fit, given, name, len(used))
    for row in np.flatnonzero(used & np.isnan(codes))[:1]:
        raise DataError(f"{name} is missing in row {row}, which the fit used")
    return codes
