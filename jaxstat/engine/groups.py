"""One fit for each group of rows. Groups of similar size are padded to one length and fitted as a batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.batch import fit_batch
from jaxstat.engine.blocks import padded_length, run_blocks
from jaxstat.engine.members import Members, Results, refuse_too_many
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.engine.single import fit_single

_ALONE_FROM = 1 << 15
"""A group with this many rows is streamed by itself."""
_COMPILE_FROM = 1 << 18
"""Groups of one length earn a compilation once they have this many rows between them."""


@dataclass(frozen=True, eq=False)
class Groups:
    labels: list
    codes: np.ndarray
    """Each row's position in `labels`, or -1."""

    @cached_property
    def order(self) -> np.ndarray:
        # Narrow integers are sorted by radix.
        return np.argsort(self.codes.astype(np.min_scalar_type(-len(self.labels))), kind="stable")

    @cached_property
    def bounds(self) -> np.ndarray:
        """Group `i` has the rows `order[bounds[i] : bounds[i + 1]]`."""
        return np.bincount(self.codes + 1, minlength=len(self.labels) + 1).cumsum()

    def rows(self, i: int) -> np.ndarray:
        return self.order[self.bounds[i] : self.bounds[i + 1]]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    def batches(self) -> list[tuple[np.ndarray, int | None]]:
        """The groups of each padded length, and then each that is to go alone."""
        distinct, which = np.unique(self.sizes, return_inverse=True)
        lengths = np.array([padded_length(max(int(size), 16), 2) for size in distinct])[which]
        alone = self.sizes >= _ALONE_FROM
        alike = [(np.flatnonzero((lengths == length) & ~alone), int(length)) for length in np.unique(lengths[~alone])]
        return [*alike, *((position, None) for position in np.flatnonzero(alone)[:, None])]

    def stacked(self, problem: Problem, positions: np.ndarray, length: int) -> Problem:
        """Some groups as a batch. The rows that fill each out count as missing."""
        sizes = self.sizes[positions, None]
        part = problem.rows(self.order[self.bounds[positions, None] + np.minimum(np.arange(length), sizes - 1)])
        return part._replace(y=np.where(np.arange(length) < sizes, part.y, np.nan))

    def subset(self, index: Array) -> tuple[np.ndarray, "Groups | None"]:
        """The rows of one group, or of several with their grouping."""
        if np.ndim(index) == 0:
            return self.rows(index), None
        if len(set(index)) < len(index):
            raise IndexError("a group cannot be taken twice")
        place = np.full(len(self.labels) + 1, -1)
        place[index] = np.arange(len(index))
        rows = np.flatnonzero(place[self.codes] >= 0)
        return rows, Groups([self.labels[i] for i in index], place[self.codes[rows]])


def fit_groups(settings: Settings, problem: Problem, groups: Groups) -> Solution:
    size, p = len(groups.labels), problem.X.shape[1] + settings.intercept
    # A group with fewer rows than columns has a null space to keep too.
    refuse_too_many(settings, size, p, "groups", 1 + bool(groups.sizes.min() < p))
    results = Results(settings, size, p)

    def fit(batch: tuple[np.ndarray, int | None]) -> None:
        positions, length = batch
        if length is None:
            results.store(positions, fit_single(settings, problem.rows(groups.rows(positions[0])), False))
            return

        def load(index: Array) -> Problem:
            return groups.stacked(problem, positions[index], length)

        part = fit_batch(settings, Members(len(positions), load, compiled=len(positions) * length >= _COMPILE_FROM))
        padding = length - groups.sizes[positions]
        results.store(positions, part._replace(n_missing=np.maximum(part.n_missing - padding, 0)))

    run_blocks(fit, groups.batches(), "fitting groups", parallel=False)
    return results.solution
