"""`kmeans`."""

import warnings
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, is_traced
from jaxstat.data.inputs import check_alignment, open_frame
from jaxstat.data.matching import labels_of
from jaxstat.data.variables import Variables, read_table
from jaxstat.engine.blocks import host_arithmetic, run_blocks, spans
from jaxstat.engine.memory import block_elements
from jaxstat.errors import DataError, FitWarning, Status, is_whole
from jaxstat.models.options import read_precision
from jaxstat.models.seeds import settle_seed
from jaxstat.multivariate.base import Analysis, check_members, concluded
from jaxstat.multivariate.lloyd import Points, Runs, nearest, over_rows, plus_plus
from jaxstat.results.base import computed, derived
from jaxstat.results.tables import Summary, count, member_index, number

if TYPE_CHECKING:
    import pandas as pd


class Clusters(NamedTuple):
    centers: Array
    labels: Array
    within: Array
    total: Array
    n_iter: Array
    status: Array


def kmeans(
    X: Any,
    k: int,
    *,
    seed: Any = None,
    n_init: int | None = None,
    init: Any = None,
    max_iter: int = 1000,
    tol: float = 0.0,
    dtype: Any = None,
) -> "KMeans":
    """Split the rows of `X` into `k` clusters with the least sum of squared distances that Lloyd's method finds.

    Args:
        n_init: How many k-means++ starts to try; 10 by default.
        init: `(k, p)` centres, or a label from 0 for each row, to start from instead.
        max_iter: The most steps of each start.
        tol: Stop once the centres' summed squared move is under this times the columns' mean variance. By default
            it runs until no row changes.
    """
    values, variables = read_table(X)
    if is_traced(values):
        raise DataError("kmeans cannot be traced")
    for name, value in (("k", k), ("n_init", 1 if n_init is None else n_init), ("max_iter", max_iter)):
        if not is_whole(value, 1):
            raise DataError(f"{name} must be a whole number, 1 or more; got {value!r}")
    if not (isinstance(tol, Real) and 0 <= float(tol) < np.inf):
        raise DataError(f"tol must be a number, zero or more; got {tol!r}")
    start = None if isinstance(init, str) and init == "k-means++" else init
    init = None if start is None else _read_init(start, variables, values.shape[-2], k)
    if init is not None and init.ndim == 1:
        check_alignment(None, {"X": X, "init": start})
    if init is not None and (n_init or 1) > 1:
        raise DataError("init= is one start, so n_init must be 1")
    (seed, entropy), (dtype, form) = settle_seed(seed), read_precision(dtype, X)

    def fit(rows: np.ndarray) -> Clusters:
        return _fit(rows, variables, k, init, n_init or 10, max_iter, tol, np.random.default_rng(entropy), dtype)

    def fit_member(rows: np.ndarray) -> Clusters:
        try:
            return fit(rows)
        except DataError:
            shapes = ((k, variables.count), None, (k,), (), ())
            fields = [np.full(len(rows), -1) if shape is None else np.zeros(shape, dtype) for shape in shapes]
            return Clusters._make([*fields, np.array(Status.INVALID, dtype)])

    with host_arithmetic():
        found = (
            fit(values)
            if values.ndim == 2
            else jax.tree.map(lambda *a: np.stack(a), *run_blocks(fit_member, values, "clustering"))
        )
    if values.ndim == 2 and found.status:
        warnings.warn(f"the clusters were still changing after max_iter={max_iter} steps", FitWarning, 2)
    return concluded(KMeans(Setup(variables, seed), (found,)), form, lambda: None)


def _read_init(init: Any, variables: Variables, n: int, k: int) -> np.ndarray:
    """Centres, or labels."""
    if isinstance(init, str):
        raise DataError(f"init must be centres or labels, or be left out for k-means++; got {init!r}")
    is_vector = open_frame(init) is None and not (isinstance(init, (list, tuple)) and any(map(labels_of, init[:1])))
    if is_vector and np.shape(init) == (n,) and not (variables.count == 1 and n == k):
        labels = np.asarray(init)
        if labels.dtype.kind not in "iufb" or not np.array_equal(np.unique(labels), np.arange(k)):
            raise DataError(f"the labels in init must be the numbers 0 to {k - 1}, each at least once")
        return labels.astype(np.intp)
    centres = variables.read(init, "init")
    if centres.shape != (k, variables.count) or not np.isfinite(centres).all():
        raise DataError(
            f"init must be {k} finite centres, or a label for each of {n} rows; it has shape {np.shape(init)}"
        )
    return centres


def _fit(
    X: np.ndarray,
    variables: Variables,
    k: int,
    init: Any,
    n_init: int,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    dtype: np.dtype,
) -> Clusters:
    points, (n, p) = Points.of(X, dtype), X.shape
    if not np.isfinite(points.squares.sum()):
        variables.refuse_not_finite(X)
        raise DataError(f"the data cannot be clustered in {dtype}: a value is too large")
    is_varied = len(set(map(tuple, points.rows(slice(4 * k)).tolist()))) >= k
    if not is_varied and (distinct := len(np.unique(points.rows(slice(n)), axis=0))) < k:
        raise DataError(f"k={k} is more clusters than the {distinct} distinct rows")
    if init is None:
        starts = plus_plus(points, k, n_init, rng)
    elif init.ndim == 1:
        sums = points.totals(k, init)
        starts = (sums[:, :-1] / sums[:, -1:])[None]
    else:
        starts = (init - points.mean).astype(dtype)[None]

    def run(at: slice) -> Clusters:
        runs = Runs(points, starts[at])
        sums = runs.totals[0, :, :-1].sum(0)
        total = points.squares.sum() - sums @ sums / n
        steps, converged = runs.iterate(max_iter, tol * total / (n * p))
        within = np.array(
            [np.bincount(a, points.misfits(c, a), k) for c, a in zip(runs.centres, runs.labels, strict=True)]
        )
        best = within.sum(1).argmin()
        status = Status.OK if converged[best] else Status.NOT_CONVERGED
        numbers = (np.array(value, dtype) for value in (within[best], total, steps[best], status))
        return Clusters(runs.centres[best] + points.mean, runs.labels[best].copy(), *numbers)

    # On many rows each start goes alone, as it can then pass over its own settled rows.
    groups = spans(len(starts), 8 * block_elements() // (n * k))
    return min(run_blocks(run, groups, "clustering"), key=lambda found: found.within.sum())


@dataclass(frozen=True, eq=False)
class Setup:
    variables: Variables
    seed: Any


class KMeans(Analysis):
    """The best of the starts. No cluster is empty, and each row is in that of its nearest centre."""

    _static: Setup
    _arrays: tuple[Clusters]

    @derived
    def centers(self) -> Array:
        """`(k, p)`."""
        return self._unless_failed(self._arrays[0].centers)

    @derived
    def labels(self) -> Array:
        """Each row's cluster, from 0."""
        return self._arrays[0].labels

    @derived
    def sizes(self) -> Array:
        """The rows in each cluster."""
        k = self.centers.shape[-2]
        return np.apply_along_axis(lambda labels: np.bincount(labels + 1, minlength=k + 1)[1:], -1, self.labels)

    @derived
    def inertia(self) -> Array:
        """The sum of the rows' squared distances from their centres."""
        return self._unless_failed(self._arrays[0].within.sum(-1))

    @derived
    def n_iter(self) -> Array:
        """The steps of the best start."""
        return self._arrays[0].n_iter.astype(int)

    @property
    def seed(self) -> Any:
        """It gives the same starts again."""
        return self._static.seed

    @computed
    def predict(self, new: Any) -> Array:
        """The cluster of each new row's nearest centre."""
        rows = self._static.variables.read(new)
        if is_traced(rows):
            raise DataError("kmeans cannot be traced")
        if self._failed.ndim:
            check_members(rows, self._failed.shape)
            rows = np.broadcast_to(rows, (len(self), *rows.shape[-2:]))
            return np.stack([member.predict(own) for member, own in zip(self, rows, strict=True)])
        if self._failed:
            return np.full(rows.shape[:-1], -1)
        middle, flat = np.median(self.centers, 0), rows.reshape(-1, rows.shape[-1])
        points = Points.of(flat, middle.dtype, middle)
        if not np.isfinite(points.squares.sum()):
            self._static.variables.refuse_not_finite(flat)
        found = over_rows(lambda at: nearest(self.centers - middle, points.rows(at)), len(flat), 2 * len(self.centers))
        return np.concatenate([np.zeros(0, np.intp), *found]).reshape(rows.shape[:-1])

    def table(self) -> "pd.DataFrame":
        """By cluster: its size, its sum of squared distances, and its centre."""
        import pandas as pd

        fit = self._on_host
        cells = np.concatenate([fit.sizes[..., None], fit._arrays[0].within[..., None], fit.centers], -1)
        index = member_index(self._failed.shape, pd.RangeIndex(cells.shape[-2], name="cluster"))
        return pd.DataFrame(cells.reshape(-1, cells.shape[-1]), index, ["size", "inertia", *self.names])

    def _describe_one(self) -> Summary:
        found = self._arrays[0]
        fields = enumerate(zip(self.sizes, found.within, self.centers, strict=True))
        rows = [(str(i), count(size), number(within), *map(number, centre[:8])) for i, (size, within, centre) in fields]
        share = number(self.inertia / found.total, 3) if found.total > 0 else "all"
        notes = [f"Inertia {number(self.inertia, 6)}, {share} of the total sum of squares, after {self.n_iter} steps"]
        return Summary(f"k-means, {len(rows)} clusters", ["", "rows", "inertia", *self.names[:8]], rows[:50], notes)
