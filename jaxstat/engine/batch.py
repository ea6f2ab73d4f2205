"""A batch on concrete arrays: every member through the common path, a chunk at a time, then the hard ones again."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, namespace, take
from jaxstat.engine.blocks import host_arithmetic, padded_length, run_blocks, spans
from jaxstat.engine.careful import fit_careful
from jaxstat.engine.cone import settle_signs
from jaxstat.engine.devices import fair_block, is_one_cpu, kernel_elements, lanes, run_members
from jaxstat.engine.hosts import fetch
from jaxstat.engine.kernels import (
    fit_blocks,
    host_block_size,
    quick_block_size,
    refit_hard,
    starts_in_single,
)
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.moments import Pilot, fit_moments
from jaxstat.engine.narrow import Origin, about_origin
from jaxstat.engine.packing import fill_out, pack, pad, unpack
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution, recentre, unfitted
from jaxstat.engine.projection import Projector, project
from jaxstat.engine.quantile import COMPILE_FROM, least_squares_of, quantile_batch
from jaxstat.engine.quick import SharedDesign, fit_stacked, share_design
from jaxstat.engine.single import fit_single
from jaxstat.errors import Status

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
            if target is not None and values is not None:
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
    """Only the common path reads arrays on a device where they lie."""
    first, resident = members.load(slice(0, 1)), members
    if any(isinstance(field, jax.Array) for field in first):
        members = members._replace(load=lambda index: fetch(resident.load(index)))
    if settings.quantile:
        plain, near = least_squares_of(settings)._replace(single=False), members.reweighted and first.start is not None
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
        results.store(i, fit_single(settings, resident.load(slice(i, i + 1)).members(0), False))

    def fit_on_host(at: slice) -> None:
        results.store(at, fit_stacked(settings, members.load(at).astype(settings.dtype), at.stop - at.start))

    if n * p > _TALL_MEMBER_ELEMENTS * (1 if first.batched[0] else 4):
        run_blocks(fit_alone, range(members.size), "fitting", parallel=False)
        return results.solution
    only_responses = first.batched[1] and sum(first.batched) == 1 and first.ridge is None
    if (
        settings.family.is_least_squares
        and only_responses
        and (projector := Projector.of(settings, fetch(first.split()[1])))
    ):
        _fit_by_projection(settings, resident, projector, results)
    elif members.compiled and members.reweighted and settings.family.is_least_squares and first.ridge is None:
        _fit_by_moments(settings, members, first, results)
    elif members.compiled and not settings.firth:
        _fit_compiled(settings, resident, first, results)
    elif not settings.firth:
        run_blocks(fit_on_host, spans(members.size, host_block_size(n, p)), "fitting")
    _fit_hard(settings, members, first, results)
    return results.solution


def _fit_compiled(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    (n, q), own_designs, inner = first.X.shape[-2:], first.batched[0], settings.for_kernels()
    p, length = q + settings.intercept, padded_length(max(n, 8), 16)
    rough, shared, origins = starts_in_single(inner, members.size * n), None, {}
    if not own_designs:
        shared = share_design(pad(fetch(first.split()[1]), 0, length, settings.dtype), settings, rough, members.ridge)
        if not shared.basis.kept.all():
            results.store_gaps(slice(None), shared.basis.gaps)

    def for_kernel(problem: Problem) -> tuple[Problem, Origin]:
        if shared is not None:
            start = None if problem.start is None else recentre(problem.start, shared.basis.shift[0])
            problem = problem._replace(X=None, start=start)
        return about_origin(settings, problem) if settings.single else (problem, Origin())

    own, common = for_kernel(first)[0].split()
    block = fair_block(quick_block_size(length, p, not own_designs), members.size)
    member_bytes = sum(a.size * (4 if np.can_cast(a.dtype, np.float32) else 8) for a in jax.tree.leaves(own))
    blocks = min(64 * block_elements() // (block * member_bytes), -(-members.size // (4 * block * lanes())))
    chunk = block * floor_power(blocks)

    def load(at: slice) -> Problem:
        problem, origins[at.start] = for_kernel(members.load(at))
        return pad(problem.split()[0], chunk, length, inner.dtype)

    def store(at: slice, packed: np.ndarray) -> None:
        solution, origin = unpack(packed, settings, p, length - n), origins.pop(at.start, None)
        if settings.single:
            # Another host may have loaded these members.
            solution = fetch(origin or for_kernel(members.load(at))[1]).restore(solution, settings.dtype)
        results.store(at, solution if shared is None else solution._replace(shift=shared.basis.shift))

    arguments = (pad(common, 0, length, inner.dtype), shared and shared._replace(basis=shared.basis.uncentred()))
    run_members(_quick_kernel, (inner, block, rough), arguments, load, store, spans(members.size, chunk), inner.dtype)


def _quick_kernel(static: tuple[Settings, int, bool], own: Problem, common: Problem, shared: SharedDesign) -> Array:
    settings, block, rough = static
    return pack(fit_blocks(settings, own, common, shared, block, rough))


def _fit_by_moments(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    n, p, inner = len(first.y), results.solution.coef.shape[-1], settings.for_kernels()
    length = padded_length(max(n, 8), 16)
    block = fair_block(
        max(2 * quick_block_size(length, p, True), floor_power(min(64, 64 * kernel_elements() // length))), members.size
    )
    pilot, centre = Pilot.of(settings, first, length)
    if not pilot.basis.kept.all():
        results.store_gaps(slice(None), pilot.basis.gaps)

    def load(at: slice) -> np.ndarray:
        freq = members.load(at).freq
        return fill_out(freq, (block, length), 0, inner.dtype if freq.dtype.kind == "f" else None)

    def store(at: slice, packed: np.ndarray) -> None:
        change = unpack(packed, settings, p, 0)
        results.store(at, change._replace(coef=centre + change.coef, shift=pilot.basis.shift))

    run_members(
        _moments_kernel,
        inner,
        (pilot._replace(basis=pilot.basis.uncentred()),),
        load,
        store,
        spans(members.size, block),
        inner.dtype,
    )


def _fit_by_projection(settings: Settings, members: Members, projector: Projector, results: Results) -> None:
    (p, n), first, size = projector.white.shape, members.load(slice(0, 1)), members.size
    compiled = isinstance(first.y, jax.Array) or (not is_one_cpu() and members.compiled)
    unit = kernel_elements() if compiled else block_elements()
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
    if not projector.basis.kept.all():
        results.store_gaps(slice(None), projector.basis.gaps)
    left = np.flatnonzero(results.solution.status == Status.NOT_CONVERGED)
    if settings.covariance and not len(left):
        results.solution = results.solution._replace(root=np.broadcast_to(projector.root, (size, p, p)))
    elif settings.covariance:
        results.solution.root[:] = projector.root
    if members.compiled and len(left) * n * p >= 1 << 18:
        part, rest = Results(settings, len(left), p), Members(len(left), lambda index: members.load(left[index]))
        _fit_compiled(settings, rest, first, part)
        results.store(left, part.solution)


def _moments_kernel(settings: Settings, freq: Array, pilot: Pilot) -> Array:
    return pack(fit_moments(settings, pilot, freq))


def _fit_hard(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    (n, q), own_designs = first.X.shape[-2:], first.batched[0]
    p = q + settings.intercept
    hard = np.flatnonzero(results.solution.status == Status.NOT_CONVERGED)
    compiled = len(hard) >= 32 and len(hard) * n * p >= _COMPILE_CAREFUL_FROM[members.repeated]
    chunk, length = host_block_size(n, p), padded_length(max(n, 8), 16)
    if compiled:
        # The shape must not depend on how many members are hard.
        chunk = (1 if own_designs else 4) * floor_power(chunk * min(kernel_elements() // block_elements(), 16))

    common = results.solution._replace(gaps=None)

    def load(at: slice) -> tuple[Problem, Solution]:
        index = hard[at]
        problem = members.load(index).astype(settings.dtype)
        if not compiled:
            return problem, take(common, index)
        earlier = take(common, np.resize(index, chunk))
        earlier.status[len(index) :] = Status.INVALID
        return pad(problem, chunk, length, settings.dtype), earlier

    def store(at: slice, found: Any) -> None:
        index = hard[at]
        solution: Any = unpack(found.copy(), settings, p, length - n) if compiled else found
        if np.isnan(solution.gaps.limits).any():
            solution = settle_signs(settings, members.load(index).astype(settings.dtype), solution)
        results.store(index, solution)

    blocks = spans(len(hard), chunk)
    run_members(_careful_kernel, settings, (), load, store, blocks, settings.dtype, "fitting hard members", compiled)


def _careful_kernel(settings: Settings, own: tuple[Problem, Solution]) -> Array | Solution:
    problem, earlier = own
    if isinstance(earlier.coef, np.ndarray):
        return fit_careful(settings, problem, earlier)
    return pack(refit_hard(settings, problem, earlier._replace(gaps=Gaps.none(earlier.coef))))
