"""Lloyd's iteration for k-means, for several starts at once, and the k-means++ starts themselves.

A row is looked at again only when the centres may have moved far enough to change its nearest one. It is looked at
in single precision first, and in full precision unless that proves that it stays.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.memory import block_elements, core_count
from jaxstat.engine.products import squared_distances
from jaxstat.engine.spectra import is_dwarfed

_TILE = 512
"""Rows are stored in tiles, whose products with the centres are small enough for BLAS not to copy them."""


class Points(NamedTuple):
    X: np.ndarray
    mean: np.ndarray
    """Centres are held as their differences from this."""
    squares: np.ndarray
    rough: np.ndarray
    """The centred rows in single precision and in `unit`s, with ones after them: `(tiles, p + 1, _TILE)`."""
    unit: float

    @classmethod
    def of(cls, X: np.ndarray, dtype: np.dtype, mean: np.ndarray | None = None) -> "Points":
        (n, p), X = X.shape, np.ascontiguousarray(X)
        sample = X[:: n // 256 + 1].astype(dtype)
        mean = np.median(sample, 0) if mean is None else mean
        unit = float(np.abs(sample - mean).max(initial=0)) or 1.0
        points = cls(X, mean, np.empty(n, dtype), np.empty((-(-n // _TILE), p + 1, _TILE), np.float32), unit)

        def fill(at: slice) -> None:
            rows = points.rows(at)
            points.squares[at] = np.einsum("np,np->n", rows, rows)
            points.fill(rows, points.rough[_tiles(at)])

        over_rows(fill, n, p)
        return points

    def rows(self, index: slice | np.ndarray) -> np.ndarray:
        return np.subtract(_read(self.X, index), self.mean, dtype=self.mean.dtype)

    def rough_distances(self, centres: np.ndarray, index: slice | np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """From `(runs, k, p)` centres to some rows, less the rows' own squares and in squared `unit`s.

        It yields spans of tiles, with their `(tiles, runs, k, _TILE)` distances in memory that it then uses again.
        """
        centres = centres / self.unit
        factors = np.concatenate([-2 * centres, np.vecdot(centres, centres)[..., None]], -1).astype(np.float32)
        tiles = self.rough[_tiles(index)] if isinstance(index, slice) else self.fill(self.rows(index), None)
        factors = factors.reshape(-1, factors.shape[-1])
        parts = spans(len(tiles), 4 * block_elements() // (len(factors) * _TILE))
        memory = np.empty((parts[0].stop, len(factors), _TILE), np.float32)
        for part in parts:
            distances = np.matmul(factors, tiles[part], out=memory[: part.stop - part.start])
            yield part, distances.reshape(-1, *centres.shape[:2], _TILE)

    def fill(self, rows: np.ndarray, tiles: np.ndarray | None) -> np.ndarray:
        count, p = rows.shape
        tiles = np.empty((-(-count // _TILE), p + 1, _TILE), np.float32) if tiles is None else tiles
        rows = np.concatenate([rows, np.zeros((-count % _TILE, p), rows.dtype)]) if count % _TILE else rows
        np.multiply(rows.reshape(-1, _TILE, p).mT, 1 / self.unit, out=tiles[:, :p], casting="unsafe")
        tiles[:, p] = 1
        return tiles

    def totals(self, k: int, labels: np.ndarray) -> np.ndarray:
        """`(k, p + 1)`: each cluster's sums, and its count."""
        return np.sum(over_rows(lambda at: totals(self.rows(at), k, labels[at]), *self.X.shape), 0)

    def misfits(self, centres: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each row's squared distance from its own centre, to full precision."""

        def of_rows(at: slice) -> np.ndarray:
            left = self.rows(at)
            left -= centres.take(labels[at], 0)
            return np.einsum("np,np->n", left, left)

        return np.concatenate(over_rows(of_rows, len(labels), len(self.mean)))


def nearest(centres: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`(..., m)`: for each row, the nearest of `(..., k, p)` centres."""
    squares = np.vecdot(centres, centres)[..., None, :]
    apart = squares + squares.mT - 2 * centres @ centres.mT
    if is_dwarfed(apart[..., ~np.eye(centres.shape[-2], dtype=bool)].min(initial=np.inf), squares.max()):
        return squared_distances(rows, centres).argmin(-1)
    products = rows @ centres.mT
    products -= squares / 2
    return products.argmax(-1)


def totals(rows: np.ndarray, k: int, joined: np.ndarray, left: np.ndarray | None = None) -> np.ndarray:
    """`(k, p + 1)`: the change in each cluster's sums, and in its count, as the rows join some and leave others."""
    if k * len(rows) <= 1 << 14:
        # A sparse matrix takes longer to set up than this takes to multiply.
        clusters = np.arange(k)[:, None]
        dense = np.subtract(joined == clusters, left is not None and left == clusters, dtype=rows.dtype)
        return np.concatenate([dense @ rows, dense.sum(1, keepdims=True)], 1)
    from scipy.sparse import csc_array

    sides = joined[:, None] if left is None else np.stack([joined, left], 1)
    signs = np.tile(np.array([1, -1], rows.dtype)[: sides.shape[1]], len(rows))
    moves = csc_array((signs, sides.ravel(), np.arange(len(rows) + 1) * sides.shape[1]), (k, len(rows)))
    return np.concatenate([moves @ rows, np.bincount(sides.ravel(), signs, k)[:, None]], 1, dtype=rows.dtype)


def over_rows(work: Callable[[slice], Any], count: int, width: int) -> list:
    """`work(at)` for spans of `count` rows that each bring `width` numbers."""
    return run_blocks(work, spans(count, max(4 * block_elements() // (width * _TILE), 1) * _TILE), "clustering")


def _tiles(rows: slice) -> slice:
    return slice(rows.start // _TILE, -(-rows.stop // _TILE))


def _tiled(values: np.ndarray) -> np.ndarray:
    """From `(runs, rows)` to `(tiles, runs, _TILE)`, filled out with zeros."""
    runs, count = values.shape
    values = np.concatenate([values, np.zeros((runs, -count % _TILE), values.dtype)], 1) if count % _TILE else values
    return values.reshape(runs, -1, _TILE).swapaxes(0, 1)


def _read(table: np.ndarray, index: slice | np.ndarray) -> np.ndarray:
    return table[index] if isinstance(index, slice) else table.take(index, 0)


def plus_plus(points: Points, k: int, runs: int, rng: np.random.Generator) -> np.ndarray:
    """`(runs, k, p)`. Each further centre is the best of a few rows drawn by their squared distance from the others."""
    n, trials, every = len(points.X), 2 + int(np.log(k)), np.arange(runs)
    chosen, closest = [rng.integers(n, size=runs)], np.full((runs, n), np.inf, points.mean.dtype)

    def approach(at: slice) -> None:
        # In full precision, so that a row beside a centre is not drawn for its rounding.
        latest = points.rows(chosen[-1])
        distances = np.vecdot(latest, latest)[:, None] - 2 * latest.dot(points.rows(at).T) + points.squares[at]
        np.clip(distances, 0, closest[:, at], out=closest[:, at])

    def potential(at: slice) -> np.ndarray:
        # What fills the last tile counts alike for every trial.
        limit = _tiled(((closest[:, at] - points.squares[at]) / points.unit**2).astype(np.float32))[:, :, None]
        parts, ones = points.rough_distances(points.rows(drawn), at), np.ones(_TILE, np.float32)
        return np.sum([(np.minimum(d, limit[part], out=d) @ ones).sum(0, np.float64) for part, d in parts], 0)

    for _ in range(k - 1):
        over_rows(approach, n, runs + len(points.mean))
        ends = closest.cumsum(1, dtype=np.float64)
        drawn = np.array([end.searchsorted(rng.random(trials) * end[-1], "right") for end in ends]).clip(0, n - 1)
        chosen.append(drawn[every, np.sum(over_rows(potential, n, 4 * runs), 0).argmin(1)])
    return points.rows(np.array(chosen).T)


class Runs:
    """Clusterings of the same points. `slack` is how much nearer each row's centre is than any other, at least."""

    def __init__(self, points: Points, centres: np.ndarray) -> None:
        (count, k, _), n = centres.shape, len(points.X)
        self.points, self.centres = points, centres.copy()
        self.labels, self.slack = np.empty((count, n), np.intp), np.zeros((count, n), np.float32)
        self.squares = (points.squares / points.unit**2).astype(np.float32)

        def assign(at: slice) -> np.ndarray:
            rows = points.rows(at)
            self.labels[:, at] = nearest(centres, rows)
            return np.stack([totals(rows, k, labels) for labels in self.labels[:, at]])

        self.totals = np.sum(over_rows(assign, n, (2 * count * k + len(points.mean)) // 3 + 1), 0)

    def iterate(self, max_iter: int, tol: float) -> tuple[np.ndarray, np.ndarray]:
        """Each run's number of steps, and whether it converged. `tol` bounds the centres' summed squared move."""
        steps, running = np.ones(len(self.centres), int), np.arange(len(self.centres))
        converged, squares, k = np.zeros(len(steps), bool), self.points.squares, self.centres.shape[1]
        # A row that is far out leaves its rounding in the sums of each cluster that it passes through.
        recount = is_dwarfed(np.median(squares[:: len(squares) // 256 + 1]), squares.max())
        # Steps past `max_iter` only fill empty clusters.
        for _ in range(max_iter + k):
            for run in running.tolist():
                self._fill_empty(run)
                if recount:
                    self.totals[run] = self.points.totals(k, self.labels[run])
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
            if not len(running):
                break
        for run in running.tolist():
            self._fill_empty(run)
        return steps, converged

    def _reassign(self, runs: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Give every row its nearest centre, and say which runs that changed."""
        points, centres, (count, k) = self.points, self.centres[runs], shifts.shape
        loss = (1.001 * (shifts + shifts.max(1, keepdims=True)) / points.unit).astype(np.float32)
        members, offsets = runs if count > 1 else slice(runs[0], runs[0] + 1), np.arange(count)[:, None] * k

        def doubtful(at: slice, labels: np.ndarray) -> np.ndarray:
            if self.labels.size * centres[0].size <= 2 * block_elements():
                return np.arange(labels.shape[1])  # Bounds would cost more than so few distances.
            slack = self.slack[members, at] - loss.take(labels + offsets)
            unsure = np.flatnonzero(~(slack > 0).all(0))
            if 6 * len(unsure) > slack.shape[1]:
                slack = self._margins(centres, labels + offsets, at)
            elif len(unsure):
                slack[:, unsure] = self._margins(centres, labels[:, unsure] + offsets, unsure + at.start)
            self.slack[members, at] = slack
            return np.flatnonzero(~(slack > 0).all(0))

        def of_rows(at: slice) -> tuple[np.ndarray, np.ndarray]:
            labels = self.labels[members, at]
            unsure = doubtful(at, labels)
            rows = points.rows(unsure + at.start)
            now, earlier = nearest(centres, rows), labels[:, unsure]
            member, column = np.nonzero(now != earlier)
            joined, left = (side[member, column] for side in (now, earlier))
            self.labels[runs[member], unsure[column] + at.start] = joined
            moved = totals(rows.take(column, 0), count * k, member * k + joined, member * k + left)
            return moved, np.bincount(member, minlength=count)

        # Threads take turns at the interpreter between array operations, so those are made few and long.
        tiles = len(points.rough)
        shares = core_count() * -(-tiles * count // (256 * core_count())) if tiles * count >= 64 else 1
        parts = run_blocks(of_rows, spans(len(self.squares), _TILE * -(-tiles // shares)), "clustering")
        moved, changes = (sum(field) for field in zip(*parts, strict=True))
        self.totals[runs] += np.reshape(moved, (count, k, -1))
        return np.asarray(changes) > 0

    def _margins(self, centres: np.ndarray, owners: np.ndarray, index: slice | np.ndarray) -> np.ndarray:
        """Lower bounds on `slack`, from single precision. `owners` counts the centres of all the runs."""
        squares, (runs, k, _) = self.squares[index], centres.shape
        places = _tiled(owners) * _TILE
        places += np.arange(len(places))[:, None, None] * (runs * k * _TILE) + np.arange(_TILE)
        found = np.empty((2, *places.shape), np.float32)
        for part, distances in self.points.rough_distances(centres, index):
            place, flat = places[part] - part.start * runs * k * _TILE, distances.reshape(-1)
            found[0, part], flat[place] = flat.take(place), np.inf
            distances.min(2, out=found[1, part])
        own, other = found.swapaxes(1, 2).reshape(2, runs, -1)[..., : len(squares)]
        farthest = np.float32(np.vecdot(centres, centres).max() / self.points.unit**2 + 1e-30)
        error = np.float32((centres.shape[-1] + 8) * 2.4e-7) * (squares + farthest)
        return np.sqrt(np.maximum(other + (squares - error), 0)) - np.sqrt(own + (squares + error))

    def _fill_empty(self, run: int) -> None:
        """Each empty cluster takes the row that is farthest from its centre, from a cluster that can spare it."""
        labels, sums, points = self.labels[run], self.totals[run], self.points
        if sums[:, -1].all():
            return
        misfits = points.misfits(self.centres[run], labels)
        for empty in np.flatnonzero(sums[:, -1] == 0):
            row = np.where(sums[labels, -1] > 1, misfits, -1).argmax()
            centre = points.rows(np.array([row]))
            sums[empty] = np.append(centre, 1)
            sums[labels[row]] -= sums[empty]
            labels[row] = empty
            misfits = np.minimum(misfits, points.misfits(centre, 0 * labels))
        self.slack[run] = 0
