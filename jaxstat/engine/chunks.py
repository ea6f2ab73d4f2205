"""A batch through the common path, a chunk of members at a time: compiled, or stepped on the host."""

import jax
import numpy as np

from jaxstat.backend import Array, fetch
from jaxstat.engine.blocks import padded_length, run_blocks, spans
from jaxstat.engine.designs import WIDE_FROM
from jaxstat.engine.devices import fair_block, lanes, run_members
from jaxstat.engine.kernels import fit_blocks, host_block_size, quick_block_size, starts_in_single
from jaxstat.engine.members import Members, Results
from jaxstat.engine.memory import block_elements, core_count, floor_power
from jaxstat.engine.narrow import Origin, about_origin
from jaxstat.engine.packing import pack, pad, unpack
from jaxstat.engine.problem import Problem, Settings, recentre
from jaxstat.engine.quick import SharedDesign, fit_shared, fit_stacked, share_design


def fit_compiled(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    (n, q), own_designs, inner = first.X.shape[-2:], first.batched[0], settings.for_kernels()
    p, length = q + settings.intercept, padded_length(max(n, 8), 16)
    rough, shared, origins = starts_in_single(inner, members.size * n), None, {}
    if not own_designs:
        shared = share_design(pad(fetch(first.split()[1]), 0, length, settings.dtype), settings, rough, members.ridge)
        results.store_aliasing(shared.basis)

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


def fit_stepped(settings: Settings, members: Members, first: Problem, results: Results) -> None:
    (n, q), shared = first.X.shape[-2:], None
    p = q + settings.intercept
    block, rough = host_block_size(n, p), p >= WIDE_FROM and starts_in_single(settings, n * p * p)
    if not first.batched[0]:
        shared = share_design(first.split()[1].astype(settings.dtype), settings, rough, members.ridge)
        share = max(-(-members.size // core_count()), block_elements() // (n * p))
        block = min(max(block_elements() // (n + p * p), 4), share)
        results.store_aliasing(shared.basis)

    def fit(at: slice) -> None:
        problem, count = members.load(at).astype(settings.dtype), at.stop - at.start
        if shared is None:
            results.store(at, fit_stacked(settings, problem, count, rough))
        else:
            results.store(at, fit_shared(settings, problem, shared, count))

    run_blocks(fit, spans(members.size, block), "fitting")
