"""Least squares for members that differ only in their responses: one factorisation, and one product for them all."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, branch, namespace
from jaxstat.engine.basis import Basis
from jaxstat.engine.careful import careful_likelihood, prepare
from jaxstat.engine.moments import LEAST_SHARE_LEFT
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.engine.quick import least_squares, leave_basis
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
        fit = least_squares(careful_likelihood(settings.family, rows, partition), settings)
        if not (census.valid[0] and fit.certified[0]):
            return None
        basis, used = partition.basis, slice(None) if partition.active.all() else np.flatnonzero(partition.active)
        weight, offset = rows.weight[0, used], None if rows.offset is None else rows.offset[0, used]
        white, root = fit.root[0].T.dot(basis.columns[0][:, used]), leave_basis(fit, basis).root[0]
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
