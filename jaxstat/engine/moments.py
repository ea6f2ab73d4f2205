"""Least squares for members that differ only in their row frequencies: all that they need is one matrix product."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.basis import Basis
from jaxstat.engine.blocks import padded_length, spans
from jaxstat.engine.careful import careful_likelihood, prepare
from jaxstat.engine.curvature import plain_curvature
from jaxstat.engine.designs import Shared
from jaxstat.engine.devices import fair_block, kernel_elements, run_members
from jaxstat.engine.kernels import quick_block_size
from jaxstat.engine.likelihood import LEAST_SQUARES_DIGITS, solve_with
from jaxstat.engine.members import Members, Results
from jaxstat.engine.memory import floor_power
from jaxstat.engine.packing import fill_out, pack, unpack
from jaxstat.engine.problem import Census, Problem, Settings
from jaxstat.engine.quick import Estimates, conclude, leave_basis
from jaxstat.errors import Status

LEAST_SHARE_LEFT = 1e-3
"""A member that leaves less of the pilot's sum of squares than this has lost digits to cancellation."""


class Pilot(NamedTuple):
    """The fit with every frequency 1. Members regress its residuals on an orthonormal basis, which costs no digits."""

    basis: Basis
    table: Shared
    """The basis columns and then the residuals, times the roots of the weights."""
    used: Array

    @classmethod
    def of(cls, settings: Settings, problem: Problem, length: int) -> tuple["Pilot", Array]:
        """With its centred coefficients. `problem` has complete rows, and the table is padded to `length`."""
        _, rows, _, partition = prepare(settings, problem._replace(freq=None).astype(settings.dtype), 1)
        basis, likelihood = partition.basis, careful_likelihood(settings.family, rows, partition)
        level, coef, *_ = likelihood.least_squares(settings.intercept)
        residual = rows.y - level - (0 if rows.offset is None else rows.offset) - coef @ basis.columns[0]
        table = np.vstack([np.vstack([basis.columns[0], residual]) * np.sqrt(rows.weight), rows.weight > 0])
        table = np.pad(table, [(0, 0), (0, length - table.shape[1])])
        centre = basis.coefficients(coef) + level * (np.arange(coef.shape[-1]) == 0)
        return cls(basis._replace(columns=None), Shared.of(table[:-1]), table[-1]), centre


def _moments_kernel(settings: Settings, freq: Array, pilot: Pilot) -> Array:
    """The change from the pilot's coefficients, packed. `freq` is finite and not negative.

    Members that this cannot certify are `NOT_CONVERGED`.
    """
    basis = pilot.basis
    xp, moments = namespace(freq), pilot.table.information(freq)
    information, score, total = moments[:, :-1, :-1], moments[:, :-1, -1], moments[:, -1, -1]
    root, proper = plain_curvature(information, xp.ones_like(basis.shift), basis.dropped, LEAST_SQUARES_DIGITS)
    step = solve_with(root, score)
    rss = total - (score * step).sum(-1)
    nobs = xp.where(pilot.used > 0, freq, 0).sum(-1, dtype=total.dtype if freq.dtype.kind == "f" else np.int32)
    certified = proper & (rss >= LEAST_SHARE_LEFT * total)
    fit = Estimates(step, root, None, rss, xp.ones(len(rss), xp.int32), certified)
    status = xp.where(basis.kept.all(), Status.OK, Status.RANK_DEFICIENT)
    fit = fit if settings.covariance or settings.dtype == np.float32 else fit._replace(root=root[..., :0])
    return pack(conclude(leave_basis(fit, basis), basis.shift, Census(nobs, 0 * nobs), status, settings))


def fit_by_moments(settings: Settings, members: Members, first: Problem, results: Results, compiled: bool) -> None:
    n, p, inner = len(first.y), results.solution.coef.shape[-1], settings.for_kernels() if compiled else settings
    length, block = n, 4
    if compiled:
        length = padded_length(max(n, 8), 16)
        least = floor_power(min(64, 64 * kernel_elements() // length))
        block = fair_block(max(2 * quick_block_size(length, p, True), least), members.size)
    pilot, centre = Pilot.of(settings, first, length)
    results.store_aliasing(pilot.basis)

    def load(at: slice) -> np.ndarray:
        freq = members.load(at).freq
        return fill_out(freq, (block, length), 0, inner.dtype if freq.dtype.kind == "f" else None) if compiled else freq

    def store(at: slice, packed: np.ndarray) -> None:
        change = unpack(packed, settings, p, 0)
        results.store(at, change._replace(coef=centre + change.coef, shift=pilot.basis.shift))

    common, blocks = (pilot._replace(basis=pilot.basis.uncentred()),), spans(members.size, block)
    run_members(_moments_kernel, inner, common, load, store, blocks, inner.dtype, compiled=compiled)
