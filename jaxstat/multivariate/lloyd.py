"""Lloyd's iteration for k-means, for several starts at once, and the k-means++ starts themselves.

A row is looked at again only when the centres may have moved far enough to change its nearest one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxstat.engine.blocks import block_elements, core_count, run_blocks, spans


class Points(NamedTuple):
    table: np.ndarray
    """The centred rows, and a last column of ones."""
    squares: np.ndarray
    mean: np.ndarray

    @classmethod
    def of(cls, X: np.ndarray, dtype: np.dtype, mean: np.ndarray | None = None) -> "Points":
        n, p = X.shape
        mean = np.median(X[:: n // 1024 + 1], 0).astype(dtype) if mean is None else mean
        table, squares = np.empty((n, p + 1), dtype), np.empty(n, dtype)

        def fill(at: slice) -> None:
            rows = np.subtract(X[at], mean, out=table[at, :p], casting="unsafe")
            table[at, p], squares[at] = 1, np.einsum("np,np->n", rows, rows)

        run_blocks(fill, spans(n, 8 * block_elements() // p), "reading")
        return cls(table, squares, mean)

    def distances(self, centres: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        """From `(..., p)` centres to some rows, less the rows' own squares: `(..., m)`."""
        factors = np.concatenate([-2 * centres, np.vecdot(centres, centres)[..., None]], -1)
        table = self.table[rows] if isinstance(rows, slice) else self.table.take(rows, 0)
        return factors.reshape(-1, table.shape[1]).dot(table.T).reshape(*centres.shape[:-1], -1)

    def over_rows(self, work: Callable[[slice], Any], count: int, width: int) -> list:
        """`work(at)` for cache-sized spans of `count` rows that each bring `width` numbers."""
        blocks = spans(count, max(block_elements() // width, 128))
        runs = spans(len(blocks), max(-(-len(blocks) // (2 * core_count())), 4))
        parts = run_blocks(lambda run: [work(at) for at in blocks[run]], runs, "clustering")
        return [result for part in parts for result in part]

    def nearest(self, centres: np.ndarray) -> np.ndarray:
        found = self.over_rows(lambda at: self.distances(centres, at).argmin(0), len(self.table), len(centres))
        return np.concatenate([np.zeros(0, np.intp), *found])

    def totals(self, labels: np.ndarray, k: int, rows: np.ndarray | None = None) -> np.ndarray:
        """`(k, p + 1)`: each cluster's sums, and last its count."""
        from scipy.sparse import csc_array

        table = self.table if rows is None else self.table.take(rows, 0)
        return (
            csc_array((np.ones(len(labels), table.dtype), labels, np.arange(len(labels) + 1)), (k, len(labels))) @ table
        )

    def misfits(self, centres: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each row's squared distance from its own centre, to full precision."""

        def of_rows(at: slice) -> np.ndarray:
            left = self.table[at, :-1] - centres.take(labels[at], 0)
            return np.einsum("np,np->n", left, left)

        return np.concatenate(self.over_rows(of_rows, len(labels), centres.shape[1]))


def plus_plus(points: Points, k: int, runs: int, rng: np.random.Generator) -> np.ndarray:
    """`(runs, k, p)`. Each further centre is the best of a few rows drawn by their squared distance from the others."""
    n, trials, every = len(points.table), 2 + int(np.log(k)), np.arange(runs)
    chosen, closest = [rng.integers(n, size=runs)], np.full((runs, n), np.inf, points.table.dtype)

    def approach(at: slice) -> None:
        np.minimum(closest[:, at], points.distances(points.table[chosen[-1], :-1], at), out=closest[:, at])

    def potential(at: slice) -> np.ndarray:
        distances = points.distances(points.table[drawn, :-1], at)
        return np.minimum(distances, closest[:, None, at], out=distances).sum(-1)

    for _ in range(k - 1):
        points.over_rows(approach, n, runs)
        ends = np.maximum(closest + points.squares, 0).cumsum(1, dtype=np.float64)
        drawn = np.array([end.searchsorted(rng.random(trials) * end[-1], "right") for end in ends]).clip(0, n - 1)
        chosen.append(drawn[every, np.sum(points.over_rows(potential, n, runs * trials), 0).argmin(1)])
    return points.table[np.array(chosen).T, :-1]


class Runs:
    """Clusterings of the same points. `slack` is how much nearer each row's centre is than any other, at least."""

    def __init__(self, points: Points, centres: np.ndarray) -> None:
        (count, k, _), n = centres.shape, len(points.table)
        self.points, self.centres = points, centres.copy()
        self.labels, self.slack = np.zeros((count, n), np.intp), np.zeros((count, n), centres.dtype)
        self.doubt = np.sqrt(64 * np.finfo(centres.dtype).eps * points.squares)
        self._assign(np.arange(count), None)
        self.totals = np.stack([points.totals(labels, k) for labels in self.labels])

    def iterate(self, max_iter: int, tol: float) -> tuple[np.ndarray, np.ndarray]:
        """Each run's number of steps, and whether it converged. `tol` bounds the centres' summed squared move."""
        steps, running = np.ones(len(self.centres), int), np.arange(len(self.centres))
        converged = np.zeros(len(steps), bool)
        while len(running):
            for run in running[(self.totals[running, :, -1] == 0).any(1)]:
                self._fill_empty(run)
            moved = self.totals[running, :, :-1] / self.totals[running, :, -1:]
            shifts = np.sqrt(((moved - self.centres[running]) ** 2).sum(-1))
            self.centres[running] = moved
            changed = self._reassign(running, shifts)
            empty = (self.totals[running, :, -1] == 0).any(1)
            settled = ((shifts**2).sum(1) <= tol) & ~empty
            # As usual, the step that finds nothing to change is counted.
            converged[running] = settled | ~changed
            spent = steps[running] >= max_iter
            steps[running] += ~settled & ~spent
            running = running[~converged[running] & ~(spent & ~empty)]
        return steps, converged

    def _reassign(self, runs: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        loss = shifts + shifts.max(1, keepdims=True)
        for run, own in zip(runs, loss, strict=True):
            self.slack[run] -= own.take(self.labels[run])
        rows = np.flatnonzero(self.slack[runs[0]] <= 0 if len(runs) == 1 else (self.slack[runs] <= 0).any(0))
        member, row, before = self._assign(runs, None if 3 * len(rows) > 2 * len(self.doubt) else rows)
        if len(row):
            count, k = self.centres.shape[:2]
            labels = np.concatenate([member * k + self.labels[member, row], (count + member) * k + before])
            gained, lost = self.points.totals(labels, 2 * count * k, np.tile(row, 2)).reshape(2, count, k, -1)
            self.totals += gained - lost
        return np.bincount(member, minlength=len(self.centres))[runs] > 0

    def _assign(self, runs: np.ndarray, rows: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Give some rows their nearest centres. Returns the run, the row and the earlier label of each change."""
        centres, points = self.centres[runs], self.points
        count, k = centres.shape[:2]
        index = runs[:, None] if count > 1 else slice(runs[0], runs[0] + 1)

        def of_rows(at: slice) -> tuple[np.ndarray, ...]:
            own = np.arange(at.start, at.stop) if rows is None else rows[at]
            part = at if rows is None else own
            cell = (index, own if count > 1 else part)
            distances, labels = points.distances(centres, part), self.labels[cell]
            place = (np.arange(count)[:, None] * k + labels) * len(own) + np.arange(len(own))
            current, flat = distances.take(place), distances.reshape(-1)
            flat[place] = np.inf
            other = distances.min(1)
            member, column = np.nonzero(other < current)
            before = labels[member, column]
            self.labels[runs[member], own[column]] = distances[member, :, column].argmin(1)
            # A row that has just changed gets no slack, and so is looked at again.
            near, far = (np.sqrt(np.maximum(values + points.squares[part], 0)) for values in (current, other))
            self.slack[cell] = far - near - self.doubt[part]
            return runs[member], own[column], before

        parts = points.over_rows(of_rows, len(self.doubt) if rows is None else len(rows), count * k)
        return tuple(map(np.concatenate, zip((runs[:0],) * 3, *parts, strict=True)))

    def _fill_empty(self, run: int) -> None:
        """Each empty cluster takes the row that is farthest from its centre, from a cluster that can spare it."""
        labels, totals, table = self.labels[run], self.totals[run], self.points.table
        misfits = self.points.misfits(self.centres[run], labels)
        for empty in np.flatnonzero(totals[:, -1] == 0):
            row = np.where(totals[labels, -1] > 1, misfits, -1).argmax()
            totals[labels[row]] -= table[row]
            totals[empty], labels[row] = table[row], empty
            misfits = np.minimum(misfits, ((table - table[row]) ** 2).sum(1))
        self.slack[run] = 0
