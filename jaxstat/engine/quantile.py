"""Regression quantiles. Least squares comes first: it checks the rows, finds aliased columns and whitens the design."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, namespace, run_compiled, take, while_loop
from jaxstat.engine.band import Band
from jaxstat.engine.blocks import host_arithmetic, padded_length, run_blocks, spans
from jaxstat.engine.designs import Design, Shared, Stacked, row_totals
from jaxstat.engine.devices import fair_block, kernel_elements, run_members
from jaxstat.engine.interior import Program, solve_program
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.packing import fill_out, pad
from jaxstat.engine.predictor import centred_rows, product
from jaxstat.engine.problem import Problem, Settings, Solution, clean_rows, design_row_sizes, recentre
from jaxstat.engine.products import matvec
from jaxstat.engine.withhold import without_derivative
from jaxstat.errors import Status

TALL_ROWS = 10_000
"""From this many rows, a subsample's fit picks the rows that can matter."""
COMPILE_FROM = 1 << 17
_BAND = 3.6
"""Rows further than about this many standard errors from a first fit are taken to keep their side, which is checked."""


def least_squares_of(settings: Settings) -> Settings:
    return settings._replace(quantile=False, covariance=True)


class _Regression(NamedTuple):
    """With a member axis on all but a shared `X`."""

    X: Array
    y: Array
    weight: Array
    tau: Array
    least_squares: Solution
    intercept: bool

    @classmethod
    def of(cls, settings: Settings, problem: Problem, solution: Solution) -> "_Regression":
        xp, problem = namespace(*problem, solution.coef), problem.astype(settings.dtype)
        sizes = design_row_sizes(problem.X)
        rows = clean_rows(problem, settings.family, sizes)[0]
        X = problem.X if xp is np and np.isfinite(sizes).all() else xp.where(xp.isfinite(problem.X), problem.X, 0)
        weight = xp.where(solution.status[:, None] < Status.NOT_CONVERGED, rows.weight, 0)
        y = xp.where(weight > 0, rows.y if rows.offset is None else rows.y - rows.offset, 0)
        return cls(X, y, weight, problem.parameters, solution, settings.intercept)

    def columns(self) -> Array:
        """Orthonormal under the weights."""
        return self.least_squares.root.mT @ centred_rows(self.X, self.least_squares.shift, self.intercept).mT

    def residual(self, coef: Array) -> Array:
        return self.y - product(self.X, coef, self.least_squares.shift, self.intercept)

    def solve(self, design: Design, tol: float) -> tuple[Array, Array, Array]:
        """The coefficients, the steps, and success. A gross outlier sets a coarse scale, and needs more rounds."""
        xp, weight, fit = namespace(self.y), self.weight, self.least_squares
        balance, informative = design.score((1 - self.tau) * weight), self.y != 0

        def round_of_steps(state: tuple[Array, ...]) -> tuple[Array, ...]:
            coef, steps, solved, residual, scale, wanted = state
            program = Program(design, weight * wanted[:, None], balance)
            change, more, success = solve_program(program, residual, scale, tol, 500, 1 - self.tau)
            coef = xp.where(wanted[:, None], coef + matvec(fit.root, change), coef)
            residual = self.residual(coef)
            blurred = informative & (xp.maximum(xp.abs(residual), 1e-3 * xp.abs(self.y)) < 1e-3 * scale[:, None])
            again = wanted & success & (2 * blurred.sum(-1) > informative.sum(-1))
            # Residuals far beyond the next scale cannot change sign, and are brought in to keep the start central.
            scale = scale * tol**0.6
            residual = xp.clip(residual, -1e3 * scale[:, None], 1e3 * scale[:, None])
            return coef, steps + more, xp.where(wanted, success, solved), residual, scale, again

        residual, wanted = self.residual(fit.coef), row_totals(weight) > 0
        scale = row_totals(weight * xp.abs(residual)) / xp.where(wanted, row_totals(weight), 1)
        first = (fit.coef, xp.zeros(len(wanted), xp.int32), wanted, residual, scale, wanted)
        return while_loop(lambda state: state[-1].any(), round_of_steps, first)[:3]


def _tolerance(settings: Settings) -> float:
    return float(np.finfo(settings.dtype).eps) ** 0.8


def _concluded(solution: Solution, coef: Array, steps: Array, solved: Array) -> Solution:
    xp = namespace(coef)
    status = xp.where(solved > 0, solution.status, xp.maximum(solution.status, Status.NOT_CONVERGED.value))
    return solution._replace(
        coef=xp.where(solved[:, None] > 0, coef, 0), status=status, n_iter=steps.astype(coef.dtype)
    )


def _fit_members(settings: Settings, own: tuple[Problem, Solution]) -> Array:
    """A row of the result has the coefficients, the steps taken, and 1 for success."""
    regression = _Regression.of(settings, *own)
    return _packed(*regression.solve(Stacked(regression.columns()), _tolerance(settings)))


def _packed(coef: Array, steps: Array, solved: Array) -> Array:
    xp = namespace(coef)
    return xp.concatenate([coef, xp.stack([steps, solved], -1).astype(coef.dtype)], -1)


def _unpacked(solution: Solution, packed: Array) -> Solution:
    return _concluded(solution, packed[:, :-2], packed[:, -2], packed[:, -1])


def quantile_traced(settings: Settings, problem: Problem, solution: Solution) -> Solution:
    """It has no derivative."""
    lead, source = solution.status.shape, solution.coef + problem.parameters
    members = jax.tree.map(lambda field: field.reshape(-1, *field.shape[len(lead) :]), solution)
    with jax.default_matmul_precision("highest"):
        fitted = _unpacked(members, _fit_members(settings, jax.lax.stop_gradient((problem, members))))
    fitted = jax.tree.map(lambda field: field.reshape(lead + field.shape[1:]), fitted)
    return fitted._replace(coef=without_derivative(fitted.coef, jax.numpy.nan_to_num(source)))


@host_arithmetic()
def quantile_single(settings: Settings, problem: Problem, solution: Solution, compiled: bool = False) -> Solution:
    member = jax.tree.map(lambda field: field[None], solution)
    if compiled:
        padded = pad(problem, 0, padded_length(max(len(problem.y), 64), 4), settings.dtype)
        needed = Solution._make([*member[:3], None, None, None, member.status, *[None] * 5])
        packed = run_compiled(_fit_members, settings, (padded, needed), dtype=settings.dtype, if_frequent=True)
        if packed is not None:
            return jax.tree.map(itemgetter(0), _unpacked(member, packed))
    if len(problem.y) < TALL_ROWS or solution.status >= Status.NOT_CONVERGED:
        return jax.tree.map(itemgetter(0), _unpacked(member, _fit_members(settings, (problem, member))))
    whole = _Regression.of(settings, problem, member)
    (columns,), used = whole.columns(), whole.weight[0] > 0
    p, n = columns.shape
    count = int((_BAND * n) ** (2 / 3) * p ** (1 / 3))
    few = np.sort(np.random.default_rng(0).choice(np.flatnonzero(used), min(count, used.sum()), False, shuffle=False))
    part = whole._replace(X=whole.X[few], y=whole.y[:, few], weight=whole.weight[:, few])
    start = part.solve(Shared(columns.take(few, 1), None), 0.01)[0]
    residual = whole.residual(start)[0]
    for width in (count, 2 * count, 4 * count):
        band = Band.of(columns, residual, used, width, False)
        change, steps, solved = band.solve(whole.weight, whole.tau, _tolerance(settings))
        if solved[0]:
            fitted = _concluded(member, start + matvec(member.root, change), steps, solved)
            break
    else:
        fitted = _concluded(member, *whole.solve(Shared(columns, None), _tolerance(settings)))
    return jax.tree.map(itemgetter(0), fitted)


@host_arithmetic()
def quantile_batch(
    settings: Settings, load: Callable[[Array], Problem], solution: Solution, pilot: Solution | None, may_compile: bool
) -> Solution:
    """`pilot` is least squares at unit frequencies, if the members differ in those alone and have a `start`."""
    first, (size, p) = load(slice(0, 1)), solution.coef.shape
    n, packed = first.X.shape[-2], np.zeros((size, p + 2), settings.dtype)
    if pilot is not None:
        _fit_reweighted(settings, load, pilot, packed)
        packed[:, :p] = recentre(packed[:, :p], solution.shift - pilot.shift)
    waiting = np.flatnonzero((packed[:, -1] == 0) & (solution.status < Status.NOT_CONVERGED))
    compiled, plain = may_compile and len(waiting) * n >= COMPILE_FROM, solution._replace(gaps=None)
    block = fair_block(
        floor_power((2 * kernel_elements() if compiled else 4 * block_elements()) // (n * (p + 8))), size
    )

    def load_block(at: slice) -> tuple[Problem, Solution]:
        index = np.resize(waiting[at], block) if compiled else waiting[at]
        return load(index)._replace(start=None).astype(settings.dtype), take(plain, index)

    def store(at: slice, found: np.ndarray) -> None:
        packed[waiting[at]] = found

    def fit_alone(i: int) -> None:
        found = quantile_single(settings, load(slice(i, i + 1)).members(0), jax.tree.map(itemgetter(i), plain))
        packed[i] = (*found.coef, found.n_iter, found.status < Status.NOT_CONVERGED)

    if n >= TALL_ROWS:
        run_blocks(fit_alone, waiting.tolist(), "fitting")
    else:
        blocks = spans(len(waiting), block)
        run_members(_fit_members, settings, (), load_block, store, blocks, settings.dtype, compiled=compiled)
    return _unpacked(solution, packed)


def _fit_reweighted(settings: Settings, load: Callable[[Array], Problem], pilot: Solution, packed: np.ndarray) -> None:
    first = load(slice(0, 1))._replace(freq=None).astype(settings.dtype)
    start = recentre(first.start, pilot.shift)[None]
    whole = _Regression.of(settings, first, jax.tree.map(lambda field: field[None], pilot))
    (columns,), (residual,), weight = whole.columns(), whole.residual(start), whole.weight
    p, n = columns.shape
    count = padded_length(int(1.15 * _BAND * np.sqrt(n * p)), 8)
    band, size = Band.of(columns, residual, weight[0] > 0, count, True), len(packed)
    compiled = size * n >= COMPILE_FROM
    block = fair_block(floor_power((kernel_elements() if compiled else block_elements()) // (4 * min(count, n))), size)

    def load_block(at: slice) -> np.ndarray:
        return fill_out(load(at).freq, (block, n), 0) if compiled else load(at).freq

    def store(at: slice, found: np.ndarray) -> None:
        packed[at] = np.c_[start + found[:, :p] @ pilot.root.T, found[:, p:]]

    common = (band, weight, first.parameters)
    run_members(
        _fit_in_band, settings, common, load_block, store, spans(size, block), settings.dtype, compiled=compiled
    )


def _fit_in_band(settings: Settings, freq: Array, band: Band, weight: Array, tau: Array) -> Array:
    return _packed(*band.solve(weight * freq.astype(weight.dtype), tau, _tolerance(settings)))
