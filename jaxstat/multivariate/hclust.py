"""`hclust`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.backend import Array, is_traced
from jaxstat.data.arrays import is_pandas
from jaxstat.data.matching import labels_of, match_labels, row_labels_of
from jaxstat.data.variables import read_table
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.memory import refuse_oversized
from jaxstat.errors import DataError, check_choice, is_whole
from jaxstat.results.base import Result
from jaxstat.results.tables import Summary, count, number

if TYPE_CHECKING:
    import pandas as pd

_LINKAGES = ("complete", "single", "average", "centroid", "ward")
_METRICS = (
    *("euclidean", "sqeuclidean", "manhattan", "cityblock", "chebyshev", "canberra", "braycurtis", "cosine"),
    *("correlation", "seuclidean", "mahalanobis", "hamming", "jaccard", "precomputed"),
)


def hclust(X: Any, *, linkage: str = "complete", metric: str = "euclidean") -> "Tree":
    """Merge the rows of `X` into ever larger clusters, the nearest two at a time.

    Args:
        linkage: "complete", "single", "average", or for Euclidean distances "centroid" or "ward".
        metric: One of SciPy's, or "manhattan"; or "precomputed" if `X` is a square matrix of distances.
    """
    from scipy.cluster import hierarchy
    from scipy.spatial.distance import squareform

    check_choice("linkage", linkage, _LINKAGES)
    check_choice("metric", metric, _METRICS)
    if linkage in ("centroid", "ward") and metric not in ("euclidean", "precomputed"):
        raise DataError(f"linkage={linkage!r} is defined for Euclidean distances, not for metric={metric!r}")
    values, variables = read_table(X)
    if is_traced(values) or values.ndim != 2 or len(values) < 2:
        raise DataError("hclust takes one table of two rows or more, outside jit, vmap and grad")
    n = len(values)
    # SciPy works on a copy of the distances.
    refuse_oversized(8 * n * (n - 1), f"the distances between {n:,} rows", "Cluster a sample, or use kmeans")
    variables.refuse_not_finite(values)
    if metric == "precomputed":
        values = _in_order_of_rows(values, X)
        _check_distances(values)
        distances = squareform(values, checks=False).astype(np.float64, copy=False)
        distances.clip(0, out=distances)
    else:
        try:
            with np.errstate(all="ignore"):
                distances = _distances(values, "cityblock" if metric == "manhattan" else metric)
        except (ValueError, np.linalg.LinAlgError) as error:
            raise DataError(f"the {metric} distance is not defined for these data: {error}") from error
        if not np.isfinite(distances.sum()):
            raise DataError(f"the {metric} distance is not defined for every pair: is a row or a column constant?")
    labels = X.index if is_pandas(X) else None
    merges = hierarchy.linkage(distances, linkage)
    return Tree((linkage, metric, None if labels is None else tuple(map(str, labels))), merges)


def _distances(values: np.ndarray, metric: str) -> np.ndarray:
    """SciPy's `pdist`, on every core where that pays and the metric learns nothing from the other rows."""
    from scipy.spatial.distance import cdist, pdist

    n, p = values.shape
    if p < 40 or n * n * p < 1 << 24 or metric not in ("euclidean", "sqeuclidean", "cityblock", "chebyshev"):
        return pdist(values, metric)
    values, distances = np.ascontiguousarray(values, np.float64), np.empty(n * (n - 1) // 2)

    def fill(at: slice) -> None:
        # With the later rows outermost, the block's own stay in the cache.
        for i, row in enumerate(cdist(values[at.start :], values[at], metric).T, at.start):
            first = i * n - i * (i + 1) // 2
            distances[first : first + n - 1 - i] = row[i + 1 - at.start :]

    run_blocks(fill, spans(n, 32), "measuring")
    return distances


def _in_order_of_rows(matrix: np.ndarray, X: Any) -> np.ndarray:
    """A frame of distances may list its columns in another order than its rows."""
    if not is_pandas(X) or X.ndim != 2:
        return matrix
    has_one_side = labels_of(X) is None or row_labels_of(X) is None
    rows, columns = (list(map(str, axis)) for axis in X.axes)
    if rows == columns or (has_one_side and (set(rows) != set(columns) or not matrix.diagonal().any())):
        return matrix
    return matrix[:, match_labels(columns, rows, "each row of the precomputed matrix")]


def _check_distances(matrix: np.ndarray) -> None:
    start = "a precomputed matrix must hold distances, but this"
    if matrix.shape[0] != matrix.shape[1]:
        raise DataError(f"{start} is not square: it has shape {matrix.shape}")
    slack = 1e-7 * float(np.abs(matrix.max()))
    if matrix.min() < -slack:
        raise DataError(f"{start} has a negative value in column {matrix.min(0).argmin()}")
    if matrix.diagonal().max() > slack:
        raise DataError(f"{start} is not zero on its diagonal, in column {matrix.diagonal().argmax()}")
    for at in spans(len(matrix), 128):
        gaps = np.abs(np.subtract(matrix[at, at.start :], matrix[at.start :, at].T, dtype=float))
        if gaps.max() > slack:
            row, column = np.add(np.unravel_index(gaps.argmax(), gaps.shape), at.start)
            raise DataError(f"{start} is not symmetric, in row {row} and column {column}")


class Tree(Result):
    """The result of `hclust`."""

    _static: tuple[str, str, tuple[str, ...] | None]

    @property
    def merges(self) -> Array:
        """SciPy's linkage matrix: for each merge its two clusters, its height and its size."""
        return np.array(self._arrays)

    @property
    def heights(self) -> Array:
        """The distance at which each merge was made."""
        return self.merges[:, 2]

    def cut(self, k: int) -> Array:
        """Each row's cluster once the last `k - 1` merges are undone, numbered from 0 in order of first appearance."""
        n = len(self._arrays) + 1
        if not (is_whole(k, 1) and k <= n):
            raise DataError(f"k must be a whole number from 1 to the {n} rows; got {k!r}")
        parent = np.arange(2 * n - 1)
        parent[self.merges[: n - k, :2].astype(int)] = np.arange(n, 2 * n - k)[:, None]
        for _ in range(n.bit_length()):
            parent = parent[parent]
        _, first, labels = np.unique(parent[:n], return_index=True, return_inverse=True)
        return first.argsort().argsort()[labels]

    def table(self) -> "pd.DataFrame":
        """By merge. A cluster under `n` is that row, and `n + i` is what merge `i` made."""
        import pandas as pd

        table = pd.DataFrame(self.merges, columns=["first", "second", "height", "size"]).rename_axis("merge")
        return table.astype({"first": int, "second": int, "size": int})

    def _describe(self) -> Summary:
        linkage, metric, _ = self._static
        rows = [(str(i), number(height), count(size)) for i, (*_, height, size) in enumerate(self.merges[:-11:-1], 1)]
        title = f"Hierarchical clustering of {len(self._arrays) + 1:,} rows ({linkage} linkage, {metric} distances)"
        return Summary(title, ["clusters left", "height", "rows merged"], rows, ["The last merges are shown"])
