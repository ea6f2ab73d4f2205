"""A batch's members, which are made on demand, and their solutions, which are filled in."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.basis import Basis
from jaxstat.engine.memory import refuse_oversized
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution, unfitted
from jaxstat.errors import Status


class Members(NamedTuple):
    """A batch whose members are made on demand."""

    size: int
    load: Callable[[Array], Problem]
    """From a slice or an array of positions to those members."""
    repeated: bool = False
    """Whether batches of this shape are likely to come again."""
    ridge: Array = None
    """`Problem.largest_ridge` of the whole batch."""
    compiled: bool = True
    """If not, the common path is stepped on the host: slower, but with no compilation to wait for."""
    reweighted: bool = False
    """Whether the rows are complete, and the members differ only in frequencies that are finite and not negative."""


class Results:
    """The solutions of a batch, filled in as blocks finish."""

    def __init__(self, settings: Settings, size: int, p: int) -> None:
        self.solution = unfitted(settings, size, p, np)
        self._lock = threading.Lock()

    @property
    def waiting(self) -> np.ndarray:
        """The members that no path has certified yet."""
        return np.flatnonzero(self.solution.status == Status.NOT_CONVERGED)

    def store(self, index: Array, part: Solution) -> None:
        for target, values in zip(self.solution[:-1], part[:-1], strict=True):
            if target is not None and values is not None:
                target[index] = values
        if part.gaps is not None:
            self.store_gaps(index, part.gaps)

    def store_aliasing(self, basis: Basis) -> None:
        """Of a design that all the members share."""
        if not basis.kept.all():
            self.store_gaps(slice(None), basis.gaps)

    def store_gaps(self, index: Array, part: Gaps) -> None:
        with self._lock:
            gaps = self.solution.gaps or Gaps.none(self.solution.coef)
            self.solution = self.solution._replace(gaps=gaps)
        for target, values in zip(gaps, part, strict=True):
            target[index] = values


def refuse_too_many(settings: Settings, size: int, p: int, what: str = "members", matrices: int = 1) -> None:
    """Each member has a `p` by `p` factor of its covariance, and perhaps further `matrices` of that size."""
    numbers = 2 * p + settings.covariance * (matrices + settings.expected) * p * p
    advice = "Fit fewer at a time, or with fewer columns"
    refuse_oversized(size * numbers * settings.dtype.itemsize, f"{size:,} {what} of {p:,} coefficients", advice)


def gather(settings: Settings, members: list[Solution]) -> Solution:
    results = Results(settings, len(members), len(members[0].coef))
    for i, member in enumerate(members):
        results.store(i, member)
    return results.solution
