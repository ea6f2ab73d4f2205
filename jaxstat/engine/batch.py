"""A batch on concrete arrays: every member through the common path, a chunk at a time, then the hard ones again."""

import threading
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, run_compiled
from jaxstat.engine.blocks import core_count, floor_power, host_arithmetic, padded_length, run_blocks, spans
from jaxstat.engine.careful import fit_careful
from jaxstat.engine.cone import settle_signs
from jaxstat.engine.kernels import (
    fit_blocks,
    host_block_size,
    quick_block_size,
    refit_hard,
    starts_in_single,
)
from jaxstat.engine.moments import Pilot, fit_moments
from jaxstat.engine.packing import fill_out, pack, pad, to_device, unpack
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution, unfitted
from jaxstat.engine.quantile import COMPILE_FROM, least_squares_of, quantile_batch
from jaxstat.engine.quick import SharedDesign, fit_stacked, share_design
from jaxstat.engine.single import fit_single
from jaxstat.errors import Status

_CHUNK_BYTES = 1 << 22
_TALL_MEMBER_ELEMENTS = 1 << 22
_COMPILE_CAREFUL_FROM = {True: 1 << 18, False: 1 << 25}
"""The hard members' design elements at which the second path is compiled, which takes seconds; by `repeated`."""


class Members(NamedTuple):
    """A batch whose members are made on demand."""

    size: int
    load: Callable[[Array], Problem]
    """From a slice or an array of positions to those members."""
    repeated: bool = False
    """Whether batches of this shape are likely to come again."""
    ridge: Array = None
    """`Problem.largest_ridge` of the whole batch."""
    compiled: bool = True
    """If not, the common path is stepped on the host: slower, but with no compilation to wait for."""
    reweighted: bool = False
    """Whether the rows are complete, and the members differ only in frequencies that are finite and not negative."""


class Results:
    """The solutions of a batch, filled in as blocks finish."""

    def __init__(self, settings: Settings, size: int, p: int) -> None:
        self.solution = unfitted(settings, size, p, np)
        self._lock = threading.Lock()

    def store(self, index: Array, part: Solution) -> None:
        for target, values in zip(self.solution[:-1], part[:-1], strict=True):
            if target is not None:
                target[index] = values
        if part.gaps is not None:
            self.store_gaps(index, part.gaps)

    def store_gaps(self, index: Array, part: Gaps) -> None:
        with self._lock:
            gaps = self.solution.gaps or Gaps.none(self.solution.coef)
            self.solution = self.solution._replace(gaps=gaps)
        for target, values in zip(gaps, part, strict=True):
            target[index] = values


def gather(settings: Settings, members: list[Solution]) -> Solution:
    results = Results(settings, len(members), len(members[0].coef))
    for i, member in enumerate(members):
        results.store(i, member)
    return results.solution


@host_arithmetic()
def fit_batch(settings: Settings, members: Members) -> Solution:
    first = members.load(slice(0, 1))
    if settings.quantile:
        plain, near = least_squares_of(settings), members.reweighted and first.start is not None
        pilot = fit_single(plain, first._replace(freq=None), False) if near else None
        small = members.size * first.X.shape[-2] < COMPILE_FROM
        if near and members.size * len(first.y) < 1 << 23:
            # Both stages read the frequencies, which cost more to draw than to keep.
            parts = run_blocks(lambda at: members.load(at).freq, spans(members.size, 256), "drawing")
            members = members._replace(load=first._replace(freq=np.concatenate(parts)).members)
        solution = fit_batch(plain, members._replace(compiled=members.compiled and not small))
        return quantile_batch(settings, members.load, solution, pilot, members.compiled)
    n, q = first.X.shape[-2:]
    p = q + settings.intercept
    results = Results(settings, members.size, p)

    def fit_alone(i: int) -> None:
        results.store(i, fit_single(settings, members.load(slice(i, i + 1)).members(0), False))

    def fit_on_host(at: slice) -> None:
        results.store(at, fit_stacked(settings, members.load(at).astype(settings.dtype), at.stop - at.start))

    if n * p > _TALL_MEMBER_ELEMENTS * (1 if first.batched[0] else 4):
        run_blocks(fit_alone, range(members.size), "fitting", parallel=False)
        return results.solution
    if members.compiled and members.reweighted and settings.family.is_least_squares and first.ridge is None:
        _fit_by_moments(settings, members, first, results)
    elif members.compiled and not settings.firth:
        _fit_compiled(settings, members, first, results)
    elif not settings.firth:
        run_blocks(fit_on_host, spans(members.size, host_block_size(n, p)), "fitting")
    _fit_hard(settings, members, first, results)
    return results.solution


def _fit_compiled(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    n, q = first.X.shape[-2:]
    p, batched = q + settings.intercept, first.batched
    length = padded_length(max(n, 8), 16)
    block = min(quick_block_size(length, p, not batched[0]), padded_length(members.size, 1))
    member_bytes = sum(
        field.size * (4 if np.can_cast(field.dtype, np.float32) else 8) for field in jax.tree.leaves(first.split()[0])
    )
    blocks = min(max(_CHUNK_BYTES // (block * member_bytes), 1), -(-members.size // (4 * block * core_count())))
    chunk = block * floor_power(blocks)
    static = (settings, block, starts_in_single(settings, members.size * n))

    common, shared = pad(first.split()[1], 0, length, settings.dtype), None
    if not batched[0]:
        common, shared = common._replace(X=None), share_design(common, settings, static[2], members.ridge)
        if not shared.basis.kept.all():
            results.store_gaps(slice(None), shared.basis.gaps)
    on_device = to_device((common, shared))

    def fit(at: slice) -> None:
        own = pad(members.load(at).split()[0], chunk, length, settings.dtype)
        packed = run_compiled(_quick_kernel, static, own, *on_device)
        results.store(at, unpack(packed[: at.stop - at.start], settings, p, length - n))

    run_blocks(fit, spans(members.size, chunk), "fitting")


def _quick_kernel(static: tuple[Settings, int, bool], own: Problem, common: Problem, shared: SharedDesign) -> Array:
    settings, block, rough = static
    return pack(fit_blocks(settings, own, common, shared, block, rough))


def _fit_by_moments(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    n, p = len(first.y), results.solution.coef.shape[-1]
    length = padded_length(max(n, 8), 16)
    block = min(2 * quick_block_size(length, p, True), padded_length(members.size, 1))
    pilot = Pilot.of(settings, first, length)
    if not pilot.basis.kept.all():
        results.store_gaps(slice(None), pilot.basis.gaps)
    on_device = to_device(pilot)

    def fit(at: slice) -> None:
        freq = fill_out(members.load(at).freq, (block, length), 0)
        packed = run_compiled(_moments_kernel, settings, on_device, freq)
        results.store(at, unpack(packed[: at.stop - at.start], settings, p, 0))

    run_blocks(fit, spans(members.size, block), "fitting")


def _moments_kernel(settings: Settings, pilot: Pilot, freq: Array) -> Array:
    return pack(fit_moments(settings, pilot, freq))


def _fit_hard(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    (n, q), own_designs = first.X.shape[-2:], first.batched[0]
    p = q + settings.intercept
    hard = np.flatnonzero(results.solution.status == Status.NOT_CONVERGED)
    compiled = len(hard) >= 32 and len(hard) * n * p >= _COMPILE_CAREFUL_FROM[members.repeated]
    chunk, length = host_block_size(n, p), padded_length(max(n, 8), 16)
    if compiled:
        # The shape must not depend on how many members are hard.
        chunk = (1 if own_designs else 4) * floor_power(chunk)

    def refit(at: slice) -> None:
        index = hard[at]
        problem = members.load(index).astype(settings.dtype)
        earlier = jax.tree.map(itemgetter(np.resize(index, chunk) if compiled else index), common)
        if compiled:
            earlier.status[len(index) :] = Status.INVALID
            packed = run_compiled(_careful_kernel, settings, pad(problem, chunk, length, settings.dtype), earlier)
            solution = unpack(packed[: len(index)].copy(), settings, p, length - n)
        else:
            solution = fit_careful(settings, problem, earlier)
        results.store(index, settle_signs(settings, problem, solution))

    common = results.solution._replace(gaps=None)
    run_blocks(refit, spans(len(hard), chunk), "fitting hard members")


def _careful_kernel(settings: Settings, problem: Problem, earlier: Solution) -> Array:
    return pack(refit_hard(settings, problem, earlier._replace(gaps=Gaps.none(earlier.coef))))
