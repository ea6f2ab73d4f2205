"""Fitting concrete arrays: a block at a time through the compiled common path, then the hard members on the host."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, aligned_empty, run_compiled
from jaxstat.engine.blocks import core_count, padded_length, run_blocks, spans
from jaxstat.engine.careful import fit_careful
from jaxstat.engine.designs import to_columns
from jaxstat.engine.gaps import coefficient_rows, limits_in_cone
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution, clean_rows, design_row_sizes
from jaxstat.engine.quick import SharedDesign, fit_stacked, share_design
from jaxstat.engine.tall import fit_tall
from jaxstat.engine.traced import SMALL_FIT_ELEMENTS, careful_block_size, fit_blocks, members_per_block, unfitted
from jaxstat.errors import Status

_CHUNK_BYTES = 1 << 22
_TALL_MEMBER_ELEMENTS = 1 << 22


class Members(NamedTuple):
    """A batch whose members are made on demand."""

    size: int
    load: Callable[[Array], Problem]
    """From a slice or an array of positions to those members."""
    compiled: bool = True
    """If not, the common path runs on the host as well: slower, but with no compilation to wait for."""


@np.errstate(all="ignore")
def fit_single(settings: Settings, problem: Problem, compiled: bool) -> Solution:
    """One fit. `compiled` suits a small problem whose shape will come again."""
    n, q = problem.X.shape
    if settings.firth:
        solution = unfitted(settings, 1, q + settings.intercept, np)
    elif compiled and n * (q + 4) <= SMALL_FIT_ELEMENTS:
        solution = _fit_small(settings, problem)
        if solution.status != Status.NOT_CONVERGED:
            return solution
        solution = jax.tree.map(lambda field: field[None], solution)
    else:
        start = None if problem.start is None else problem.start.astype(settings.dtype)
        solution = fit_tall(settings, problem._replace(start=start))
    if solution.status[0] == Status.NOT_CONVERGED:
        solution = _refit(settings, problem, solution)
    return jax.tree.map(lambda field: field[0], solution)


def _fit_small(settings: Settings, problem: Problem) -> Solution:
    # One array in and one out: each further one costs as much as a Newton step.
    n, q = problem.X.shape
    given = tuple(index for index in range(1, 6) if problem[index] is not None)
    table = np.zeros((q + len(given), padded_length(max(n, 64), 4)), settings.dtype)
    table[:q, :n] = problem.X.T
    for row, index in enumerate(given, q):
        table[row, :n] = problem[index]
    table[q, n:] = np.nan
    start = None if problem.start is None else problem.start.astype(settings.dtype)
    packed = np.asarray(run_compiled(_small_kernel, (settings, given), table, start))
    return _unpack(packed, settings, q + settings.intercept, table.shape[1] - n)


def _small_kernel(static: tuple[Settings, tuple[int, ...]], table: Array, start: Array) -> Array:
    settings, given = static
    q = len(table) - len(given)
    vectors = {Problem._fields[index]: row for index, row in zip(given, table[q:], strict=True)}
    return _pack(fit_stacked(settings, Problem(table[:q].T, start=start, **vectors), 1))[0]


def _pack(solution: Solution) -> Array:
    return jnp.concatenate([field.reshape(len(field), -1) for field in solution if field is not None], axis=1)


def _unpack(packed: np.ndarray, settings: Settings, p: int, padding: int) -> Solution:
    lead, at = packed.shape[:-1], 2 * p
    root = pearson = expected_root = None
    if settings.covariance:
        root, pearson = packed[..., at : at + p * p].reshape(*lead, p, p), packed[..., at + p * p]
        at += p * p + 1
    if settings.expected:
        expected_root = packed[..., at + 4 :].reshape(*lead, p, p)
    nobs, n_missing, status, n_iter = packed[..., at : at + 4].T
    coef, shift = packed[..., :p], packed[..., p : 2 * p]
    return Solution(coef, shift, root, pearson, nobs, n_missing - padding, status, n_iter, expected_root)


@np.errstate(all="ignore")
def fit_batch(settings: Settings, members: Members) -> Solution:
    first = members.load(slice(0, 1))
    n, q = first.X.shape[-2:]
    p = q + settings.intercept
    results = Results(settings, members.size, p)
    shared_design = not first.batched[0]
    if n * p > _TALL_MEMBER_ELEMENTS * (4 if shared_design else 1):

        def fit_member(i: int) -> None:
            results.store(i, fit_single(settings, members.load(slice(i, i + 1)).members(0), False))

        run_blocks(fit_member, range(members.size), "fitting", parallel=False)
        return results.solution

    if not settings.firth:
        (_fit_compiled if members.compiled else _fit_on_host)(settings, members, first, results)
    hard = np.flatnonzero(results.solution.status == Status.NOT_CONVERGED)
    length = min(careful_block_size(settings, n, p), max(-(-len(hard) // core_count()), 16))

    def refit(at: slice) -> None:
        earlier = jax.tree.map(lambda field: field[hard[at]], results.solution._replace(gaps=None))
        results.store(hard[at], _refit(settings, members.load(hard[at]), earlier))

    if len(hard):
        results.allow_gaps()
        run_blocks(refit, spans(len(hard), length), "fitting hard members")
    return results.solution


class Results:
    """The solutions of a batch, filled in as blocks finish."""

    def __init__(self, settings: Settings, size: int, p: int) -> None:
        self.solution = unfitted(settings, size, p, np)

    def allow_gaps(self) -> None:
        if self.solution.gaps is None:
            self.solution = self.solution._replace(gaps=Gaps.none(self.solution.coef))

    def store(self, index: Array, part: Solution) -> None:
        pairs = list(zip(self.solution[:-1], part[:-1], strict=True))
        if part.gaps is not None:
            self.allow_gaps()
            pairs += zip(self.solution.gaps or (), part.gaps, strict=True)
        for target, values in pairs:
            if target is not None:
                target[index] = values


def _fit_on_host(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    def fit(at: slice) -> None:
        results.store(at, fit_stacked(settings, members.load(at).astype(settings.dtype), at.stop - at.start))

    n, q = first.X.shape[-2:]
    run_blocks(fit, spans(members.size, careful_block_size(settings, n, q + 1)), "fitting")


def _fit_compiled(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    n, q = first.X.shape[-2:]
    p, batched = q + settings.intercept, first.batched
    length = padded_length(max(n, 8), 16)
    block = min(members_per_block(length, p, not batched[0]), padded_length(members.size, 1))
    member_bytes = settings.dtype.itemsize * length * (q * batched[0] + sum(batched[1:]) or 1)
    blocks_per_chunk = min(
        max(_CHUNK_BYTES // (block * member_bytes), 1), -(-members.size // (4 * block * core_count()))
    )
    chunk = block << blocks_per_chunk.bit_length() - 1

    def padded(problem: Problem, count: int | None) -> Problem:
        fields = zip(Problem._fields, problem, strict=True)
        return Problem(*(None if a is None else _pad(name, a, count, length, settings.dtype) for name, a in fields))

    common = padded(first.split()[1], None)
    shared = None
    if not batched[0]:
        shared = share_design(common, settings)
        common = common._replace(X=None)
        if not shared.basis.kept.all():
            results.store(slice(None), results.solution._replace(gaps=shared.basis.gaps))
    on_device = jax.tree.map(lambda field: jax.device_put(field), (common, shared))

    def fit(at: slice) -> None:
        packed = run_compiled(_batch_kernel, (settings, block), padded(members.load(at).split()[0], chunk), *on_device)
        results.store(at, _unpack(np.asarray(packed)[: at.stop - at.start], settings, p, length - n))

    run_blocks(fit, spans(members.size, chunk), "fitting")


def _pad(name: str, field: np.ndarray, count: int | None, length: int, dtype: np.dtype) -> np.ndarray:
    """A field with `count` members, if it is batched, and `length` rows. What is added counts as missing."""
    shape = list(field.shape)
    if name != "start":
        shape[-2 if name == "X" else -1] = length
    if count is not None:
        shape[0] = count
    padded = aligned_empty(tuple(shape), dtype)
    padded[tuple(slice(size) for size in field.shape)] = field
    for axis, size in enumerate(field.shape):
        padded[(slice(None),) * axis + (slice(size, None),)] = np.nan
    return padded


def _batch_kernel(static: tuple[Settings, int], own: Problem, common: Problem, shared: SharedDesign | None) -> Array:
    settings, block = static
    return _pack(fit_blocks(settings, own, common, shared, block))


def _refit(settings: Settings, problem: Problem, earlier: Solution) -> Solution:
    problem = problem.astype(settings.dtype)
    solution = fit_careful(settings, problem, earlier)
    assert solution.gaps is not None
    for i in np.flatnonzero(np.isnan(solution.gaps.limits).any(-1)):
        gaps, shift = Gaps(*(field[i] for field in solution.gaps)), solution.shift[i]
        unknown = np.isnan(gaps.limits)
        design = rows_in_use(settings, problem.members(i), shift)
        gaps.limits[unknown] = limits_in_cone(gaps, design, coefficient_rows(shift)[unknown])
    return solution


def rows_in_use(settings: Settings, problem: Problem, shift: np.ndarray) -> np.ndarray:
    """The centred design of one member, on its rows of positive weight."""
    used = clean_rows(problem, settings.family, design_row_sizes(problem.X))[0].weight > 0
    return to_columns(problem.X[used], settings.intercept).T - shift
