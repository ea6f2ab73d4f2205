"""A batch on concrete arrays: every member through the common path, a chunk at a time, then the hard ones again."""

from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, fetch, take
from jaxstat.engine.blocks import host_arithmetic, padded_length, run_blocks, spans
from jaxstat.engine.careful import fit_careful
from jaxstat.engine.chunks import fit_compiled, fit_stepped
from jaxstat.engine.cone import settle_signs
from jaxstat.engine.designs import WIDE_FROM
from jaxstat.engine.devices import is_one_cpu, kernel_elements, run_members
from jaxstat.engine.kernels import (
    host_block_size,
    refit_hard,
)
from jaxstat.engine.members import Members, Results, refuse_too_many
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.moments import fit_by_moments
from jaxstat.engine.packing import pack, pad, unpack
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution
from jaxstat.engine.projection import Projector, fit_by_projection
from jaxstat.engine.quantile import COMPILE_FROM, least_squares_of, quantile_batch
from jaxstat.engine.single import fit_single
from jaxstat.errors import Status

_LARGE_MEMBER, _HUGE_MEMBER = 1 << 18, 1 << 22
"""The elements of a design from which its member is streamed: on a core of its own, and on all the cores."""
_COMPILE_CAREFUL_FROM = {True: 1 << 18, False: 1 << 25}
"""The hard members' design elements at which the second path is compiled, which takes seconds; by `repeated`."""


@host_arithmetic()
def fit_batch(settings: Settings, members: Members) -> Solution:
    """Only the common path reads arrays on a device where they lie."""
    first, resident = members.load(slice(0, 1)), members
    if any(isinstance(field, jax.Array) for field in first):
        members = members._replace(load=lambda index: fetch(resident.load(index)))
    if settings.quantile:
        return _fit_quantiles(settings, members, first)
    n, q = first.X.shape[-2:]
    p = q + settings.intercept
    is_linear = settings.family.is_least_squares and first.ridge is None
    only_responses = first.batched[1] and sum(first.batched) == 1
    # Projections on one design share their factor.
    refuse_too_many(settings, members.size, p, matrices=0 if is_linear and only_responses else 1)
    results = Results(settings, members.size, p)

    def fit_alone(i: int) -> None:
        results.store(i, fit_single(settings, resident.load(slice(i, i + 1)).members(0), False))

    on_host = is_one_cpu() and members is resident
    is_huge = n * p > _HUGE_MEMBER * (1 if first.batched[0] else 4)
    if is_huge or (first.batched[0] and on_host and n * p > _LARGE_MEMBER):
        run_blocks(fit_alone, range(members.size), "fitting", parallel=not is_huge)
        return results.solution
    compiled = members.compiled and not (on_host and p >= WIDE_FROM and not first.batched[0])
    if is_linear and only_responses and (projector := Projector.of(settings, fetch(first.split()[1]))):
        fit_by_projection(settings, resident, projector, results)
        if compiled and len(left := results.waiting) * n * p >= 1 << 18:
            part = Results(settings, len(left), p)
            fit_compiled(settings, Members(len(left), lambda index: resident.load(left[index])), first, part)
            results.store(left, part.solution)
    elif is_linear and members.compiled and members.reweighted:
        fit_by_moments(settings, members, first, results, compiled)
    elif compiled and not settings.firth:
        fit_compiled(settings, resident, first, results)
    elif not settings.firth:
        fit_stepped(settings, members, fetch(first), results)
    _fit_hard(settings, members, first, results)
    return results.solution


def _fit_quantiles(settings: Settings, members: Members, first: Problem) -> Solution:
    plain, near = least_squares_of(settings)._replace(single=False), members.reweighted and first.start is not None
    pilot = fit_single(plain, first._replace(freq=None), False) if near else None
    small = members.size * first.X.shape[-2] < COMPILE_FROM
    if near and members.size * len(first.y) < 1 << 23:
        # Both stages read the frequencies, which cost more to draw than to keep.
        parts = run_blocks(lambda at: members.load(at).freq, spans(members.size, 256), "drawing")
        members = members._replace(load=first._replace(freq=np.concatenate(parts)).members)
    solution = fit_batch(plain, members._replace(compiled=members.compiled and not small))
    return quantile_batch(settings, members.load, solution, pilot, members.compiled)


def _fit_hard(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    (n, q), own_designs = first.X.shape[-2:], first.batched[0]
    p = q + settings.intercept
    hard = results.waiting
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

    kernel = _careful_kernel if compiled else lambda settings, own: fit_careful(settings, *own)
    run_members(
        kernel, settings, (), load, store, spans(len(hard), chunk), settings.dtype, "fitting hard members", compiled
    )


def _careful_kernel(settings: Settings, own: tuple[Problem, Solution]) -> Array:
    problem, earlier = own
    return pack(refit_hard(settings, problem, earlier._replace(gaps=Gaps.none(earlier.coef))))
