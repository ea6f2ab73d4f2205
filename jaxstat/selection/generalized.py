"""GLM candidates: masked fits on the common path, and the careful path for those that it cannot certify."""

import numpy as np

from jaxstat.backend import Array, take
from jaxstat.engine.blocks import padded_length, run_blocks, spans
from jaxstat.engine.careful import fit_careful
from jaxstat.engine.designs import Shared, Stacked
from jaxstat.engine.devices import lanes, replicate, run_members
from jaxstat.engine.kernels import host_block_size, quick_block_size
from jaxstat.engine.likelihood import Likelihood
from jaxstat.engine.masked import Common, fit_masked, longest_row
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.packing import fill_out, pad_rows
from jaxstat.engine.problem import unfitted
from jaxstat.engine.sources import InMemory
from jaxstat.engine.starts import default_start
from jaxstat.engine.triangle import Standardized, Triangle
from jaxstat.errors import Status
from jaxstat.results.rows import at_estimate
from jaxstat.selection.candidates import Candidates
from jaxstat.selection.space import Fits, Space

_COMPILE_FROM = 1 << 19
"""The rows in all the fits of a search at which it earns a compilation."""


class Workbench:
    """What all weightings of the rows share. `fits` is about how many models will be fitted, `batch` at a time."""

    def __init__(self, space: Space, design: Standardized, fits: float, batch: int) -> None:
        settings, (p, n) = space.settings, design.columns.shape
        self.compiled = fits * n >= _COMPILE_FROM
        self.length = padded_length(max(n, 8), 16) if self.compiled else n
        largest = max(quick_block_size(self.length, p, True), floor_power(min(8, 128 * block_elements() // n)))
        self.block = min(largest, max(-(-batch // lanes()), 4)) if self.compiled else 2 * largest

        rows, y = pad_rows(space.rows, self.length, settings.dtype), space.rows.y
        columns = fill_out(design.columns, (p, self.length), 0, settings.dtype)
        # A table of products pays for itself only if it is small or many Hessians are formed.
        tabulate = fits > p * p or n * p * p < 1 << 19
        self.common = Common(Shared.of(columns) if tabulate else Shared(columns, None), rows, longest_row(columns))
        self.common = replicate(self.common, settings.dtype) if self.compiled else self.common

        self.cold = np.zeros((1, p), settings.dtype)
        if settings.intercept and settings.family.is_concave:
            constant = InMemory(Stacked(columns[None, :1]), rows, np.ones((1, 1), settings.dtype))
            self.cold[:, :1] = default_start(Likelihood(constant, settings.family.first), True)
        self.static = (settings, settings.family.is_binomial and bool(((y == 0) | (y == 1)).all()))
        # Columns that are aliased in the whole data are taken out beforehand, which keeps them on the common path.
        self.triangle = None
        if p >= n or not np.linalg.eigvalsh(design.columns @ design.columns.T / n)[0] > 1e-7:
            self.triangle = Triangle.of(design, np.zeros(n), np.ones((1, n)))


class GeneralizedCandidates(Candidates):
    def __init__(self, space: Space, bench: Workbench, freq: np.ndarray) -> None:
        super().__init__(space, freq)
        self.bench, rows = bench, space.rows
        size = rows.weight[0] * (rows.y[0] ** 2 if space.settings.family.name == "gaussian" else 1)
        self.least_loss = freq @ size * (64 * float(np.finfo(space.settings.dtype).eps)) ** 2
        self._freq = fill_out(freq, (len(freq), bench.length), 0)

    def fit(self, owner: np.ndarray, sets: np.ndarray, parent: Fits | None = None, spread: bool = False) -> Fits:
        bench, asked = self.bench, self.terms.columns(sets)
        mask = asked
        if bench.triangle is not None:
            parts = spans(len(sets), (1 << 19) // (asked.shape[1] * (1 + asked.sum(1).max())))
            mask = np.concatenate([bench.triangle.fit(0 * owner[at], asked[at]).kept for at in parts])
        start = bench.cold if parent is None else parent.coef
        # The kernel's shapes must not depend on the step.
        start = np.broadcast_to(start, mask.shape) if spread or len(self.freq) > 1 else start
        coef, variance, (loss, pearson, certain) = self._quickly(owner, mask, start, spread or len(self.freq) > 1)
        rank, status, hard = mask.sum(1), np.zeros(len(sets), int), np.flatnonzero(certain == 0)

        def refit(at: slice) -> None:
            index = hard[at]
            loss[index], rank[index], pearson[index], status[index] = self._carefully(owner[index], mask[index])

        if len(hard):
            size = host_block_size(self.freq.shape[1], rank[hard].max() + 1)
            run_blocks(refit, spans(len(hard), size), "fitting hard members")
            coef[hard], variance[hard] = bench.cold, 1
        status = np.where((status == Status.OK) & (rank < asked.sum(1)), Status.RANK_DEFICIENT.value, status)
        return Fits(loss, rank, pearson, status, coef, variance, None, np.zeros(len(sets)))

    def neighbours(self, owner: np.ndarray, sets: np.ndarray, fits: Fits, member: np.ndarray, term: np.ndarray) -> Fits:
        parent = fits if len(self.freq) == 1 else take(fits, member)
        return self.fit(owner[member], self.toggled(sets, member, term), parent)

    def drop(self, sets: np.ndarray, parents: Fits, member: np.ndarray, term: np.ndarray) -> Fits:
        return self.fit(np.zeros(len(sets), int), sets, take(parents, member), True)

    def _quickly(self, owner: np.ndarray, mask: np.ndarray, start: np.ndarray, own_start: bool) -> tuple[Array, ...]:
        bench, (count, p) = self.bench, mask.shape
        block, order, width = bench.block, None, max(2 * floor_power(int(mask.sum(1).max()) - 1), 16)
        # Small models among very many columns are fitted on copies of their own.
        if 4 * width < p:
            order = np.argsort(~mask, 1, kind="stable")[:, :width]
            mask, block = np.take_along_axis(mask, order, 1), 4 * quick_block_size(bench.length, width, False)

        def load(at: slice) -> tuple[Array, ...]:
            index = np.arange(at.start, at.stop)
            index = np.resize(index, block) if bench.compiled else index
            freq = self._freq[owner[index] if len(self.freq) > 1 else [0]]
            return None if order is None else order[index], mask[index], start[index] if own_start else start, freq

        dtype, blocks = self.space.settings.dtype, spans(count, block)
        packed = np.empty((count, 2 * mask.shape[1] + 3), dtype)
        run_members(
            fit_masked, bench.static, (bench.common,), load, packed.__setitem__, blocks, dtype, compiled=bench.compiled
        )
        spread = np.zeros((2, count, p), packed.dtype)
        for whole, part in zip(spread, np.split(packed[:, :-3], 2, axis=1), strict=True):
            whole[slice(None) if order is None else (np.arange(count)[:, None], order)] = part
        return *spread, packed[:, -3:].T.astype(np.float64)

    def _carefully(self, owner: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, ...]:
        settings, problem = self.space.settings, self.space.problem
        mask = mask[:, int(settings.intercept) :]
        order = np.argsort(~mask, 1, kind="stable")[:, : max(mask.sum(1).max(), 1)]
        # A narrower member is filled with columns of zeros, which are found to be aliased.
        X = (problem.X.T[order] * np.take_along_axis(mask, order, 1)[..., None]).mT
        problem = problem._replace(X=X, freq=self.freq[owner]).astype(settings.dtype)
        p = X.shape[-1] + settings.intercept
        solution = fit_careful(settings, problem, unfitted(settings, len(X), p, np))
        assert solution.gaps is not None
        at = at_estimate(problem, solution, settings)
        loss = np.where(at.used, at.rows.weight * at.family.loss(at.eta, at.rows.y), 0).sum(-1)
        rank, status = p - solution.gaps.aliased.sum(-1), solution.status
        failed = (status >= Status.NOT_CONVERGED) | np.isnan(loss)
        rank = np.where(failed, mask.sum(1) + settings.intercept, rank)
        status = np.where(status == Status.RANK_DEFICIENT, Status.OK.value, status)
        return np.where(failed, np.nan, loss), rank, solution.pearson, np.where(failed, Status.NOT_CONVERGED, status)
