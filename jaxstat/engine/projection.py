"""Least squares for members that differ only in their responses: one factorisation, and one product for them all."""

from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, branch, namespace
from jaxstat.engine.basis import Basis
from jaxstat.engine.blocks import spans
from jaxstat.engine.careful import careful_likelihood, prepare
from jaxstat.engine.devices import fair_block, is_one_cpu, kernel_elements, run_members
from jaxstat.engine.members import Members, Results
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.moments import LEAST_SHARE_LEFT
from jaxstat.engine.packing import fill_out
from jaxstat.engine.predictor import whitened
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.errors import Status


class Projector(NamedTuple):
    """On the rows that the members' common fields leave in use."""

    rows: slice | np.ndarray
    basis: Basis
    root: np.ndarray
    """Of the centred coefficients' covariance at unit dispersion."""
    white: np.ndarray
    """`(p, n)`: columns that are orthonormal under the weights."""
    weight: np.ndarray | None
    offset: np.ndarray | None
    nobs: float
    n_missing: float

    @classmethod
    def of(cls, settings: Settings, common: Problem) -> "Projector | None":
        """None if the design itself is a hard case."""
        problem = common._replace(y=np.zeros(len(common.X))).astype(settings.dtype)
        _, rows, census, partition = prepare(settings, problem, 1)
        root, proper = careful_likelihood(settings.family, rows, partition).curvature(lambda *_: 1)
        if not (census.valid[0] and proper[0]):
            return None
        basis, used = partition.basis, slice(None) if partition.active.all() else np.flatnonzero(partition.active)
        weight, offset = rows.weight[0, used], None if rows.offset is None else rows.offset[0, used]
        white, root = (
            whitened(basis.columns[0].T[used], root[0], 0 * basis.shift[0], False),
            basis.transform[0].T @ root[0],
        )
        return cls(used, basis, root, white, None if (weight == 1).all() else weight, offset, *(c[0] for c in census))

    def solution(self, settings: Settings, projected: np.ndarray) -> Solution:
        """From `project`'s rows. Members with a value that is not finite are left `NOT_CONVERGED`."""
        coef, level, rss = projected[:, :-2] @ self.root.T, projected[:, -2], projected[:, -1]
        coef[:, 0] += level
        good = np.isfinite(projected).all(1)
        status = np.where(good, Status.OK if self.basis.kept.all() else Status.RANK_DEFICIENT, Status.NOT_CONVERGED)
        coef[~good], pearson = 0, np.where(good, rss, 0) if settings.covariance else None
        return Solution(coef, self.basis.shift, None, pearson, self.nobs, self.n_missing, status, 1)


def project(static: tuple[bool, bool], y: Array, white: Array, weight: Array, offset: Array) -> Array:
    """For each response: its coordinates in `white`, the level taken off it first, and the residual sum of squares."""
    (intercept, with_rss), xp = static, namespace(y, white)
    y = y.astype(white.dtype, copy=False) if offset is None else y.astype(white.dtype, copy=False) - offset
    level = y[:, :: y.shape[1] // 16 | 1].mean(1, keepdims=True) * intercept
    y = y - level
    weighted = y if weight is None else y * weight
    coordinates, rss = weighted.dot(white.T), 0 * level[:, 0]
    if with_rss:
        total = xp.vecdot(weighted, y)
        rss = total - xp.vecdot(coordinates, coordinates)

        def refined() -> tuple[Array, Array]:
            left = y - coordinates.dot(white)
            weighted = left if weight is None else left * weight
            more = weighted.dot(white.T)
            return coordinates + more, xp.maximum(xp.vecdot(weighted, left) - xp.vecdot(more, more), 0)

        coordinates, rss = branch((rss < LEAST_SHARE_LEFT * total).any(), refined, lambda: (coordinates, rss))
    return xp.concatenate([coordinates, level, rss[:, None]], 1)


def fit_by_projection(settings: Settings, members: Members, projector: Projector, results: Results) -> None:
    (p, n), first, size = projector.white.shape, members.load(slice(0, 1)), members.size
    compiled = isinstance(first.y, jax.Array) or (not is_one_cpu() and members.compiled)
    unit = kernel_elements() if compiled else 2 * block_elements()
    block = fair_block(floor_power(max(unit // n, min(p, 16 * unit // n))), size)
    projected = np.empty((size, p + 2))

    def load(at: slice) -> Array:
        y = members.load(at).y
        own = y[:, projector.rows]
        if own.shape != y.shape and y.dtype.kind == "f":
            # A response that is missing in a row of weight zero counts as missing, which takes the general path.
            holed = namespace(y).isnan(y).any(1, keepdims=True)
            own = namespace(y).where(holed, np.nan, own)
        return fill_out(own, (block, n), 0, settings.dtype) if compiled else own

    static, common = (settings.intercept, settings.covariance), (projector.white, projector.weight, projector.offset)
    run_members(
        project, static, common, load, projected.__setitem__, spans(size, block), settings.dtype, compiled=compiled
    )
    results.store(slice(None), projector.solution(settings, projected))
    results.store_aliasing(projector.basis)
    if settings.covariance and not len(results.waiting):
        results.solution = results.solution._replace(root=np.broadcast_to(projector.root, (size, p, p)))
    elif settings.covariance:
        results.solution.root[:] = projector.root
